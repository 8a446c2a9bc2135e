"""The error that a user can put right."""

import difflib
from collections.abc import Iterable


class BadInput(Exception):
    """Something that the user gave is wrong. The message names it, and says how to fix it."""


class InsufficientData(Exception):
    """The collection cannot fill a cell. The message says what is lacking."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def counted(number: int, noun: str) -> str:
    """Write `1 trial` or `1,200 trials`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_some(names: Iterable[object], most: int = 5) -> str:
    """Quote the first few names and count the rest."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")
