"""Images that two files of corrections label differently."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from search_spaces.wording import counted, name_some


class Decision(NamedTuple):
    """One row of a file of corrections. It `settles` if it was made in view of the others."""

    image: str
    label: str
    file: str
    settles: bool


def find_disagreements(decisions: Iterable[Decision]) -> dict[str, list[Decision]]:
    """Map each image whose last decision stands alone against earlier files' to all of them. They come in order."""
    by_image: dict[str, dict[str, Decision]] = defaultdict(dict)
    for decision in decisions:
        by_image[decision.image].pop(decision.file, None)
        by_image[decision.image][decision.file] = decision
    disputed = {}
    for image, by_file in by_image.items():
        *earlier, last = by_file.values()
        # A settlement stands for all before it. So to agree with one of those is still to dispute it.
        standing = earlier[max((at for at, each in enumerate(earlier) if each.settles), default=0) :]
        if earlier and not last.settles and all(other.label != last.label for other in standing):
            disputed[image] = [*earlier, last]
    return disputed


def describe_disagreements(disputed: Mapping[str, list[Decision]]) -> str:
    """Name the images, with what each file says."""
    some = [
        f"{image}: {' or '.join(each.label or '(left out)' for each in own)}"
        for image, own in disputed.items()
    ]
    return (
        f"The files of corrections disagree on {counted(len(disputed), 'image')}, and the later applies for now: "
        f"{name_some(some, 3)}."
    )
