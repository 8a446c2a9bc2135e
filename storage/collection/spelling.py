"""Labels and groups as people type them: one name in several spellings, and words that mean "none"."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator

import pandas as pd

from search_spaces.wording import name_some

LOOKS_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "?", "-"}


def compared_form(text: str) -> str:
    """Return text in Unicode's composed form, with any run of spaces as one space."""
    return text if text.isascii() and "  " not in text and text.isprintable() else _compose(text)


def _compose(text: str) -> str:
    return re.sub(
        r"\s+", " ", unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "")
    ).strip()


def unify_labels(labels: pd.Series) -> pd.Series:
    """Spell labels that compare as equal in one way."""
    return _unify(labels, compared_form)


def unify_groups(groups: pd.Series) -> pd.Series:
    """Do the same for groups, whose case does not matter either."""
    return _unify(groups, lambda group: compared_form(group).casefold())


def _unify(texts: pd.Series, key: Callable[[str], str]) -> pd.Series:
    """Take the first spelling in sorted order, composed ones first. A name with one spelling stays as it is."""
    spellings = sorted(texts.unique(), key=lambda text: (text != compared_form(text), text), reverse=True)
    chosen = {key(text): text for text in spellings}
    if len(chosen) == len(spellings):
        return texts
    return texts.map({text: chosen[key(text)] for text in spellings})


def spelling_notes(table: pd.DataFrame) -> Iterator[str]:
    """Point out the labels and groups that may not be what they seem."""
    labels = pd.Series(sorted(table["label"].unique()))
    alike = labels[labels.str.casefold().duplicated(keep=False)]
    if not alike.empty:
        yield f"Labels that differ only in case are kept as separate classes: {name_some(alike, 10)}."
    for column in ("label", "group"):
        suspects = sorted(text for text in table[column].unique() if text.casefold() in LOOKS_MISSING)
        if suspects:
            yield (
                f"The {column} {name_some(suspects)} is taken as a real {column}. If it means that there is none, "
                f"set collection.missing: [{', '.join(json.dumps(text) for text in suspects)}]."
            )
