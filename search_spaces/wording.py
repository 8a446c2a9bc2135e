"""Phrases that many messages need."""

import difflib
import shlex
from collections.abc import Iterable


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def counted(number: int, noun: str) -> str:
    """Write `1 trial` or `1,200 trials`."""
    if number == 1:
        return f"1 {noun}"
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number:,} {plural}"


def name_some(names: Iterable[object], most: int = 5) -> str:
    """Quote the first few names and count the rest."""
    quoted = [repr(name) for name in names]
    listed = ", ".join(quoted[:most])
    if len(quoted) > most:
        return f"{listed} and {len(quoted) - most:,} more"
    return listed


def export_command(study_file: str, trial_id: str, remedy: str) -> str:
    """Write the command that exports just this cell's model."""
    return f"longtail export {shlex.quote(study_file)} {trial_id} --remedy {remedy} -o model"
