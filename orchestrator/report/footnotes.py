"""The marks that follow a number, and the footnote that explains each of them once."""

import re
from collections.abc import Iterable, Sequence

DIFFERS = "*"
OTHER_CLASSES = "†"
ONE_SEED = "‡"
WITHIN_GROUPS = "§"
NO_INTERVAL = "¶"
FOOTNOTES = {
    DIFFERS: "The difference's 95% interval excludes 0.",
    OTHER_CLASSES: "The two were tested on different classes, and fewer classes are an easier task.",
    ONE_SEED: "From a single seed, so there is no verdict: the interval is over the test images alone.",
    WITHIN_GROUPS: "From fewer than five test groups. It applies to more images of those groups, and not to others.",
    NO_INTERVAL: "No interval: there are too few test groups, or the results do not vary between them.",
    "[diverged]": "No verdict: a loss was not finite.",
    "[failed]": "No verdict: it did not learn.",
    "[unfinished]": "No verdict: it was still improving when its epochs ran out.",
    "[other code]": "No verdict: its code has been edited since.",
    "[superseded]": "No verdict: an earlier run's result, whose successor has not finished.",
}
# A symbol stands alone, which one in a file's name or in a pattern does not.
SYMBOL = re.compile(r"(?<!\S)[*†‡§¶](?=[).,:]*(?!\S))")
BRACKETED = re.compile(r"\[([a-z, ]+)\]")


def footnotes(texts: Iterable[str]) -> list[str]:
    """Explain the marks that these texts have."""
    text = "\n".join(texts)
    words = [f"[{word}]" for found in BRACKETED.findall(text) for word in found.split(", ")]
    present = {*SYMBOL.findall(text), *words}
    return [f"{mark} {meaning}" for mark, meaning in FOOTNOTES.items() if mark in present]


def with_footnotes(sentences: Sequence[str]) -> list[str]:
    """End some sentences with the footnotes of their marks."""
    return [*sentences, *footnotes(sentences)]
