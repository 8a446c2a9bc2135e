"""Which level of a tree of folders holds the classes, which the parts of a split, and which the camera stations."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import ExifTags

from search_spaces.errors import BadInput
from search_spaces.related.named import SITE
from search_spaces.wording import name_some
from storage.collection.bursts import exif_origin
from storage.collection.readers.proposals import Proposal, UnclearReading
from storage.fs.paths import StoragePath
from storage.runtime import open_image

PART_NAME = re.compile(
    r"(?i)(?:seg|images?|data)?[ _-]?(?P<part>train|val|test)(?:ing|id|idation)?"
    r"(?:[ _-]?(?:set|data|images?|imgs|\d+))?"
)
STATION_NAME = re.compile(
    f"(?i)(?:.*[ _-])?(?:{SITE}|stn|ct|loc|plot)"
    r"(?:[ _-]?\d\w*|[ _-][a-z]\d*|(?-i:[A-Z])\d*)"
)
# Folders inside a class that repeat from class to class, and yet are no classes.
KIND_NAME = re.compile(
    r"(?i)[\d _.-]+|\d{3}\w{5}|(?:fe)?males?|adults?|juveniles?|day|night|raw|edited|originals?|crop(?:s|ped)|masks?"
    r"|images?|imgs?|photos?|jpe?g|png|small|medium|large|old|new|[a-z]|(?:batch|part|set|day)[ _-]?\d+"
    r"|leaf|leaves|bark|flowers?|fruits?|dorsal|ventral|lateral"
)
# These may be sides of one thing, or classes of their own.
VIEW_NAME = re.compile(
    r"(?i)(?:front|back|rear|side|top|bottom|left|right|detail|close[ _-]?up|angle|view)(?:[ _-]?\w+)?"
)
BATCH_NAME = re.compile(
    r"(?i)(?:.*[ _-])?(?:part|batch|upload|download|chunk|shard|folder|archive|export|images|imgs)[ _-]?\d+(?:of\d+)?"
    r"|(?-i:\d{3}[A-Z_][A-Z\d_]{4})|\d{4}-\d\d-\d\d|group[ _-]?\d{3,}"
)
NOT_YET_LABELLED = r"unlabell?ed|no[ _-]?labels?|unsorted|to[ _-]?(?:sort|label)"
UNLABELLED_FOLDER = re.compile(
    r"(?i)(?:.*[ _-])?(?:test(?:ing)?\d*|pred(?:ict(?:ions?)?)?|" + NOT_YET_LABELLED + ")"
    r"(?:[ _-]?(?:set|data|images?|imgs))?"
)
NO_CLASS = re.compile(r"(?i)(?:jpeg)?images|imgs?|test(?:ing|1)?|val(?:id|idation)?|" + NOT_YET_LABELLED)

MOST_FILES_OPENED = 30
Path = Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Levels:
    """Positions in an image's path, counted from 0."""

    label: int
    part: int | None = None
    station: int | None = None
    note: str | None = None


def part_named(name: str) -> str | None:
    """Return `train`, `val` or `test` for a name such as `train_images` or `Validation`."""
    match = PART_NAME.fullmatch(name)
    return match["part"].lower() if match else None


def folders_at(paths: Sequence[Path], level: int) -> set[str]:
    """Name the folders at one level."""
    return {path[level] for path in paths if len(path) > level + 1}


def find_levels(paths: Sequence[Path], class_level: int | None, origin: StoragePath) -> Levels:
    """Go down past wrapping folders and parts. `class_level` is the user's, counted from 1."""
    if class_level:
        return _given_levels(paths, class_level - 1, origin)
    level = 0
    part = None
    while True:
        names = folders_at(paths, level)
        are_batches = bool(names) and all(BATCH_NAME.fullmatch(name) for name in names)
        is_wrapper = len(names) == 1 and bool(folders_at(paths, level + 1))
        if part is None and _are_parts(names):
            part = level
        elif not (is_wrapper or (are_batches and _may_hold_classes(paths, level))):
            break
        level += 1
    if part is None:
        _refuse_train_beside_classes(paths, level, origin)
    if 2 * sum(bool(BATCH_NAME.fullmatch(name)) for name in names) > max(len(names), 2):
        raise UnclearReading(
            f"The folders of {origin} look like batches ({name_some(sorted(names), 3)}), and not like classes.",
            [_classes_at(paths, level)],
        )
    if _are_sources(paths, level, origin):
        return Levels(label=level, part=part, note=_note_on_deeper_level(paths, level))
    if _are_stations(paths, level, origin):
        note = (
            f"The folders {name_some(sorted(names), 3)} are taken for camera stations, and those inside them for "
            f"classes. If they are the classes, set collection.level: {level + 1}."
        )
        return Levels(label=level + 1, part=part, station=level, note=note)
    if len(names) > 1 and all(STATION_NAME.fullmatch(name) for name in names):
        raise UnclearReading(
            f"The folders of {origin} look like camera stations ({name_some(sorted(names), 3)}), and none names a "
            "species.",
            [_classes_at(paths, level)],
            "Otherwise give a table of labels.",
        )
    _refuse_two_likely_levels(paths, level, origin)
    _refuse_unlike_folders(paths, level, origin)
    return Levels(label=level, part=part, note=_note_on_deeper_level(paths, level))


def _classes_at(paths: Sequence[Path], level: int) -> Proposal:
    return Proposal(
        {"level": level + 1}, f"if the classes are {name_some(sorted(folders_at(paths, level)), 3)}"
    )


def _given_levels(paths: Sequence[Path], level: int, origin: StoragePath) -> Levels:
    if not folders_at(paths, level):
        raise BadInput(
            f"collection.level is {level + 1}, but no image of {origin} lies that many folders deep."
        )
    part = next((above for above in range(level) if _are_parts(folders_at(paths, above))), None)
    # Repeated subfolders suggest stations. A taxonomic family's subfolders occur only once.
    has_stations = level > 0 and level - 1 != part and _share_repeated(_subfolders(paths, level - 1)) > 0
    return Levels(label=level, part=part, station=level - 1 if has_stations else None)


def _are_parts(names: set[str]) -> bool:
    parts = {part_named(name) for name in names}
    are_known = all(part_named(name) or UNLABELLED_FOLDER.fullmatch(name) for name in names)
    return "train" in parts and are_known


def _refuse_train_beside_classes(paths: Sequence[Path], level: int, origin: StoragePath) -> None:
    others = sorted(name for name in folders_at(paths, level) if not part_named(name))
    if others and any(len(path) > level + 2 and part_named(path[level]) == "train" for path in paths):
        folders = {"/".join(path[: level + 1]) for path in paths if len(path) > level + 1}
        parts = {
            part: (origin / name).url for name in sorted(folders) if (part := part_named(name.split("/")[-1]))
        }
        raise UnclearReading(
            f"{origin} has a train folder beside others ({', '.join(others[:5])}), so it could be a split or a class.",
            [Proposal(parts, "for a split")] + [_classes_at(paths, level)] * (len(parts) == 1),
        )


def _subfolders(paths: Sequence[Path], level: int) -> dict[str, set[str]]:
    subfolders = defaultdict(set)
    for path in paths:
        if len(path) > level + 2:
            subfolders[path[level]].add(path[level + 1])
    return subfolders


def _share_repeated(subfolders: dict[str, set[str]]) -> float:
    """Return the share of the subfolders whose name also comes under another folder."""
    uses = Counter(name for names in subfolders.values() for name in names)
    return sum(count for count in uses.values() if count > 1) / max(1, uses.total())


def _may_hold_classes(paths: Sequence[Path], level: int) -> bool:
    """Say whether most images lie in subfolders, and those are more than a second wrapping of each folder."""
    subfolders = _subfolders(paths, level)
    are_wrappers = all(inner in name for name, names in subfolders.items() for inner in names)
    return 2 * sum(len(path) > level + 2 for path in paths) > len(paths) and not are_wrappers


def _inner_names_that_could_be_classes(paths: Sequence[Path], level: int) -> set[str]:
    subfolders = _subfolders(paths, level)
    inner = set().union(*subfolders.values())
    if len(subfolders) < 2 or len(inner) < 2 or 2 * sum(len(path) > level + 2 for path in paths) < len(paths):
        return set()
    kinds = (KIND_NAME, STATION_NAME, BATCH_NAME, PART_NAME)
    return set() if all(any(kind.fullmatch(name) for kind in kinds) for name in inner) else inner


def _are_stations(paths: Sequence[Path], level: int, origin: StoragePath) -> bool:
    """Say whether this level's folders are named as stations, or repeat the same subfolders and their files agree."""
    inner = _inner_names_that_could_be_classes(paths, level)
    subfolders = _subfolders(paths, level)
    if inner and all(STATION_NAME.fullmatch(name) for name in subfolders):
        return True
    may_be_stations = (
        len(inner) > 2
        and not any(VIEW_NAME.fullmatch(name) or KIND_NAME.fullmatch(name) for name in inner)
        and subfolders.keys() == folders_at(paths, level)
        and all(names == inner for names in subfolders.values())
    )
    if not may_be_stations:
        return False
    cameras = _cameras_by_folder(paths, level, origin)
    if _are_named_after(paths, level):  # as a station's files may be, but also a class's
        return _are_camera_traps(cameras)
    return _are_named_after(paths, level + 1) or all(len(own) == 1 for own in cameras)


def _are_sources(paths: Sequence[Path], level: int, origin: StoragePath) -> bool:
    """Say whether files are named after this level's folders, and numbered afresh in each subfolder."""
    if not (_inner_names_that_could_be_classes(paths, level) and _are_named_after(paths, level)):
        return False
    names = Counter((path[level], path[-1]) for path in paths if len(path) > level + 2)
    is_station = all(map(STATION_NAME.fullmatch, folders_at(paths, level)))
    return 2 * len(names) <= names.total() and not (
        is_station or _are_camera_traps(_cameras_by_folder(paths, level, origin))
    )


def _are_named_after(paths: Sequence[Path], level: int) -> bool:
    return sum(
        len(path) > level + 1 and path[level].casefold() in path[-1].casefold() for path in paths
    ) > 0.9 * len(paths)


class _Camera(NamedTuple):
    notes_time: bool
    serial_number: str
    model: object
    size: tuple[int, int]


def _are_camera_traps(cameras: Sequence[set[_Camera]]) -> bool:
    return bool(cameras) and all(len(own) == 1 and all(each.notes_time for each in own) for own in cameras)


def _cameras_by_folder(paths: Sequence[Path], level: int, origin: StoragePath) -> list[set[_Camera]]:
    """Open a file of each subfolder. A station has one camera for all its species, where downloads have many."""
    samples = {tuple(path[: level + 2]): path for path in paths if len(path) > level + 2}
    cameras = defaultdict(set)
    for path in list(samples.values())[:MOST_FILES_OPENED]:
        try:
            image = open_image((origin / "/".join(path)).read())
        except Exception:  # a file's fault will be named when it is checked
            continue
        time, serial_number = exif_origin(image)
        cameras[path[level]].add(
            _Camera(bool(time), serial_number, image.getexif().get(ExifTags.Base.Model), image.size)
        )
    return list(cameras.values())


def _refuse_two_likely_levels(paths: Sequence[Path], level: int, origin: StoragePath) -> None:
    """Subfolders that recur under several folders may be the classes, or views or sources of them."""
    inner = _inner_names_that_could_be_classes(paths, level)
    if inner and _share_repeated(_subfolders(paths, level)) >= 0.5:
        raise UnclearReading(
            f"The classes of {origin} could be its folders, or the folders that recur inside those.",
            [_classes_at(paths, level), _classes_at(paths, level + 1)],
        )


def _refuse_unlike_folders(paths: Sequence[Path], level: int, origin: StoragePath) -> None:
    """Classes are laid out alike. Folders that are not, as in a project's own folder, may each hold a collection."""
    depths = defaultdict(set)
    for path in paths:
        if len(path) > level + 1:
            depths[path[level]].add(len(path))
    images = Counter(path[level] for path in paths if len(path) > level + 1)
    for name, inner in _subfolders(paths, level).items():
        alike = sum(not depths[name].isdisjoint(other) for other in depths.values())
        holds_most = 2 * images[name] > images.total()
        if holds_most and len(inner) > 1 and level + 2 not in depths[name] and 2 * alike <= len(depths):
            inside = next(
                path[: level + 1] for path in paths if len(path) > level + 1 and path[level] == name
            )
            raise UnclearReading(
                f"The folders of {origin} ({name_some(sorted(depths), 3)}) are not laid out alike, so they may not be "
                "classes.",
                [
                    Proposal(
                        {"path": (origin / "/".join(inside)).url}, f"if the classes are inside {name!r}"
                    ),
                    _classes_at(paths, level),
                ],
            )


def _note_on_deeper_level(paths: Sequence[Path], level: int) -> str | None:
    subfolders = _subfolders(paths, level)
    deeper = folders_at(paths, level + 1)
    lying_deeper = sum(len(path) > level + 2 for path in paths)
    if lying_deeper < 0.9 * len(paths) or all(len(names) == 1 for names in subfolders.values()):
        return None
    return (
        f"The classes are taken to be {name_some(sorted(folders_at(paths, level)), 3)}, though the images lie in "
        f"folders inside those, such as {name_some(sorted(deeper), 3)}. If these are the classes, set "
        f"collection.level: {level + 2}."
    )
