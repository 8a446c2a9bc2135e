"""Masks and other renderings of a collection's photographs, which are no samples of their own."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from storage.collection.readers.levels import part_named
from storage.fs.paths import StoragePath
from storage.runtime import open_image

RENDERING = (
    r"(?:final[ _-]|binary[ _-]|pixel[ _-])?(?:mask(?:s|ed)?|gts?|ground[ _-]?truths?|labels?|annotations?|"
    r"seg(?:s|mented)?|segmentations?(?:class|object)?|(?:tri)?maps?|depths?|"
    r"thumb(?:nail)?s?|previews?|overlays?|gr[ae]yscale)"
)
RENDERING_FOLDER = re.compile(f"(?i)(?:.*[ _-])?{RENDERING}(?:[ _-]?(?:images?|imgs?))?")
RENDERING_SUFFIX = re.compile(rf"(?i)[ _.-]{RENDERING}(?:[ _-]?\d{{1,2}})?$")
PHOTO_FOLDER = re.compile(r"(?i)(?:jpe?g)?images?|imgs?|photos?|frames?|colou?r|rgb|originals?|raw")
# Files of another ending are renderings if they pair with this share of a folder's JPEGs.
LEAST_PAIRED = 0.8
PAIRS_OPENED = 5


def find_renderings(images: Sequence[str], root: StoragePath) -> set[str]:
    """Find the images that have a photograph of the same name, and are marked by their folder, suffix or ending."""
    marked: dict[str, tuple[str, str]] = {}
    photographs: dict[str, list[str]] = defaultdict(list)
    folders: dict[str, tuple[str, bool]] = {}
    for image in images:
        folder, _, name = image.rpartition("/")
        if folder not in folders:
            folders[folder] = _without_kinds(folder)
        place, is_marked = folders[folder]
        stem = name.rpartition(".")[0] or name
        bare = RENDERING_SUFFIX.sub("", stem)
        if is_marked or bare != stem:
            marked[image] = (f"{place}/{bare}", f"{place}/{stem}")
        else:
            photographs[f"{place}/{stem}"].append(image)
    found = {image for image, keys in marked.items() if not photographs.keys().isdisjoint(keys)}
    return found | set(_of_other_endings(list(photographs.values()), root))


def _without_kinds(folder: str) -> tuple[str, bool]:
    """Take from a path the folders that only say what kind of file lies in it. Say if any speaks of renderings."""
    parts = folder.split("/")
    marks = [bool(RENDERING_FOLDER.fullmatch(part)) for part in parts]
    kept = [
        part
        for part, is_marked in zip(parts, marks, strict=True)
        if not (is_marked or PHOTO_FOLDER.fullmatch(part) or (part_named(part) and part != parts[-1]))
    ]
    return "/".join(kept), any(marks)


def _of_other_endings(namesakes: list[list[str]], root: StoragePath) -> Iterator[str]:
    """Find `x.png` beside `x.jpg`. Downloads that merely share a number are few, and differ in size."""
    jpegs: dict[str, int] = defaultdict(int)
    pairs: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for names in namesakes:
        for jpeg in (name for name in names if name.lower().endswith((".jpg", ".jpeg"))):
            folder = posixpath.dirname(jpeg)
            jpegs[folder] += 1
            others = [name for name in names if name != jpeg and posixpath.dirname(name) == folder]
            pairs[folder] += [(jpeg, name) for name in others if not name.lower().endswith((".jpg", ".jpeg"))]
    for folder, own in pairs.items():
        if len(own) >= LEAST_PAIRED * jpegs[folder] and not any(
            _differ(root, *pair) for pair in own[:PAIRS_OPENED]
        ):
            yield from (other for _, other in own)


def _differ(root: StoragePath, first: str, second: str) -> bool:
    with suppress(Exception):  # such as camera raw, which is a rendering too
        sizes = [sorted(open_image((root / name).read()).size) for name in (first, second)]
        return sizes[0] != sizes[1] and second.lower().endswith((".png", ".bmp", ".gif", ".webp"))
    return False
