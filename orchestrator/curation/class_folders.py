"""Labelled images, sorted into a folder for each class."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.hashing import digest, fingerprint
from search_spaces.wording import counted, name_some
from storage.fs.paths import StoragePath

# For each file that Longtail put in the folder, the digest of its bytes then. A link has none.
LIST_FILE = ".longtail-sorted.json"


def sort_into_folders(
    images: pd.DataFrame, root: StoragePath, folder: StoragePath, copy: bool, force: bool = False
) -> None:
    """Link or copy each `url` that has a `label` to `label/image`, in place of what an earlier call put there.

    Nothing changes unless every original is there, and every copy that would go is still the same as its original.
    """
    labelled = images[images["label"] != ""]
    if not copy and not (folder.local and all(StoragePath(url).local for url in labelled["url"])):
        raise BadInput("Only files on this machine can be linked. Add --copy.")
    names = _folder_names(labelled["label"].unique().tolist())
    sources = {
        f"{names[label]}/{_inside(image)}": StoragePath(url)
        for image, url, label in labelled[["image", "url", "label"]].to_numpy()
    }
    earlier = _read_list(folder)
    for name in sources.keys() - earlier.keys():
        if (folder / name).exists():
            raise BadInput(
                f"{folder / name} is not Longtail's, and is left as it is. Move it, or name another folder."
            )
    if gone := sorted({str(file) for file in sources.values() if not (file.on_the_web or file.is_file())}):
        raise BadInput(
            f"The originals of {counted(len(gone), 'image')} are gone, such as {name_some(gone, 2)}. {folder} is left "
            "as it is. Put them back, or leave out --copy and --folders."
        )
    originals = {
        _inside(image): StoragePath(url) for image, url in zip(images["image"], images["url"], strict=True)
    }
    current = _check_earlier_copies(folder, earlier, originals, root, force)

    (folder / LIST_FILE).write_json(dict.fromkeys(sources, "") | earlier)
    written = {}
    for name, source in sources.items():
        if copy:
            written[name] = current.get(name) or _copy(source, folder / name)
        else:
            written[name] = _link(source, folder / name)
    for name in earlier.keys() - sources.keys():
        _remove(folder / name, folder)
    (folder / LIST_FILE).write_json(written)


def _read_list(folder: StoragePath) -> dict[str, str]:
    listed = (folder / LIST_FILE).read_json("move its folder away") or {}
    return {_inside(name): listed[name] if isinstance(listed, dict) else "" for name in listed}


def _check_earlier_copies(
    folder: StoragePath,
    earlier: Mapping[str, str],
    originals: Mapping[str, StoragePath],
    root: StoragePath,
    force: bool,
) -> dict[str, str]:
    """Refuse to lose a copy that differs from its original. Return the digests of those that are the same."""
    current = {}
    for name, recorded in earlier.items():
        file = folder / name
        if os.path.islink(file.url) or not file.is_file():
            continue
        found = digest(file.read())
        original = None
        image = name.partition("/")[2]
        with suppress(FileNotFoundError):
            original = digest(originals.get(image, root / image).read())
        if found == original:
            current[name] = found
        elif not force:
            cause = "has been edited" if recorded and found != recorded else "no longer has the same original"
            raise BadInput(
                f"{file} {cause}, so it may be the only one. {folder} is left as it is. Name another folder with -o, "
                "or give up such copies with --force."
            )
    return current


def _copy(source: StoragePath, file: StoragePath) -> str:
    data = source.read()
    if os.path.islink(file.url):  # else the write would follow it to the original
        os.unlink(file.url)
    file.write(data)
    return digest(data)


def _link(source: StoragePath, file: StoragePath) -> str:
    with file.trying("write"):
        os.makedirs(file.parent.url, exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(file.url)
        os.symlink(source.url, file.url)
    return ""


def _remove(file: StoragePath, top: StoragePath) -> None:
    """Remove a file or a link, and the folders that this leaves empty."""
    if os.path.islink(file.url):
        os.unlink(file.url)
    elif file.is_file():
        file.remove()
    while (file := file.parent) != top and file.exists() and not file.names():
        file.remove()


def _inside(path: str) -> str:
    """Keep a path from leading out of a folder."""
    return "/".join(part for part in path.split("/") if part not in ("", ".", ".."))


def _folder_names(labels: list[str]) -> dict[str, str]:
    """Spell labels so that any system takes them for folders. Those that would share one get a few digits more."""
    safe = {label: re.sub(r'[/\\:*?"<>|\x00-\x1f]|^\.|[. ]$', "_", label[:100]) for label in labels}
    uses = Counter(name.casefold() for name in safe.values())
    return {
        label: name if uses[name.casefold()] == 1 else f"{name}-{fingerprint(label)[:6]}"
        for label, name in safe.items()
    }
