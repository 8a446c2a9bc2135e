"""Labelled images, sorted into a folder for each class."""

import os
import re
from collections import Counter

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from storage.fs.paths import StoragePath

LIST_FILE = ".longtail-sorted.json"


def sort_into_folders(images: pd.DataFrame, folder: StoragePath, copy: bool) -> None:
    """Link or copy each `url` to `label/image`. What an earlier call put there goes, and nothing else is touched."""
    if not copy and not (folder.local and all(StoragePath(url).local for url in images["url"])):
        raise BadInput("Only files on this machine can be linked. Add --copy.")
    names = _folder_names(images["label"].unique().tolist())
    sources = {
        f"{names[label]}/{_inside(image)}": url
        for image, url, label in images[["image", "url", "label"]].to_numpy()
    }
    earlier = {_inside(name) for name in (folder / LIST_FILE).read_json("delete its folder") or []}
    for name in sources.keys() - earlier:
        if (folder / name).exists():
            raise BadInput(
                f"{folder / name} is not Longtail's, and is left as it is. Move it, or name another folder."
            )
    (folder / LIST_FILE).write_json(sorted(earlier | sources.keys()))
    for file in (folder / name for name in earlier):
        if os.path.islink(file.url):
            os.unlink(file.url)
        elif file.is_file():
            file.remove()
        while (file := file.parent) != folder and file.exists() and not file.names():
            file.remove()
    for name, url in sources.items():
        file = folder / name
        if copy:
            file.write(StoragePath(url).read())
        else:
            with file.trying("write"):
                os.makedirs(file.parent.url, exist_ok=True)
                os.symlink(url, file.url)
    (folder / LIST_FILE).write_json(sorted(sources))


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
