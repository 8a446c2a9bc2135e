"""People's decisions on a file of predictions, and a page for those on which they disagree."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import pandas as pd

from orchestrator.curation.review_page import ReviewItem
from search_spaces.errors import BadInput
from search_spaces.wording import counted, name_some
from storage.collection.corrections import read_corrections
from storage.collection.disagreements import Decision
from storage.collection.named_images import ImageFinder, in_moved_project
from storage.collection.spelling import compared_form
from storage.fs.paths import StoragePath

log = logging.getLogger("longtail.review")


def read_decisions(table: pd.DataFrame, root: StoragePath | None, files: Sequence[str]) -> list[Decision]:
    """List the files' rows in order, each under the name of a `sample` of the predictions."""
    samples_of = (
        table["sample"].groupby(table["image"]).agg(list).to_dict() if (table["box"] != "").any() else {}
    )
    samples_of |= {sample: [sample] for sample in table["sample"]}
    spellings = {compared_form(label): label for label in table["predicted"].unique()}
    decisions = []
    for file in map(StoragePath, files):
        rows = read_corrections(file)
        paths = rows["image"].map(partial(in_moved_project, table=file, root=root)) if root else rows["image"]
        names = _match(paths, samples_of, root)
        if len(rows) and not any(names):
            raise BadInput(
                f"{file} names none of the predicted images. It has {name_some(rows['image'], 2)}."
            )
        if others := [typed for typed, name in zip(rows["image"], names, strict=True) if not name]:
            log.warning(
                "Note: %s has %s of other images: %s.",
                file,
                counted(len(others), "row"),
                name_some(others, 2),
            )
        for name, label, settles in zip(names, rows["label"], rows["settles"], strict=True):
            spelt = spellings.setdefault(compared_form(label), label)
            decisions += [
                Decision(sample, spelt, file.url, bool(settles)) for sample in samples_of.get(name, ())
            ]
    return decisions


def _match(paths: pd.Series, known: Mapping[str, object], root: StoragePath | None) -> list[str]:
    """Match paths by where the images are. If that matches none, the images have moved, and their ends must do."""
    if root:
        whole = {(root / name).url: name for name in known}
        finder = ImageFinder(known, root)
        names = [
            whole.get(path) or (name if (name := finder.name_of(path)) in known else "") for path in paths
        ]
        if any(names):
            return names
    return [next((end for end in _ends(path) if end in known), "") for path in paths]


def _ends(path: str) -> list[str]:
    parts = path.split("/") if "/" in path else path.split("\\")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _short_names(files: set[str]) -> dict[str, str]:
    """Name each file by as much of its path's end as tells it from the others."""
    ends = Counter(end for file in files for end in _ends(file))
    return {
        file: min((end for end in _ends(file) if ends[end] == 1), key=len, default=file) for file in files
    }


def disputed_items(
    disputed: Mapping[str, Sequence[Decision]], url_of: Callable[[str], str]
) -> list[ReviewItem]:
    """Offer each label that someone gave, and suggest none."""
    shown = _short_names({each.file for decisions in disputed.values() for each in decisions})
    return [
        ReviewItem(
            image=url_of(image),
            url=url_of(image),
            candidates=tuple(dict.fromkeys(each.label for each in decisions if each.label)),
            reason=" ".join(f"{shown[each.file]}: {each.label or 'left out'}." for each in decisions),
            group=image,
            opinions=tuple(each.label for each in decisions),
        )
        for image, decisions in disputed.items()
    ]
