"""Refusing a collection that could be read in several ways, with the settings that would settle it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from search_spaces.config.study import Source
from search_spaces.errors import BadInput

MOST_TRIED = 12


class Proposal(NamedTuple):
    """`collection.*` settings by dotted key, and what makes them right, as in "to go by the folders"."""

    settings: Mapping[str, Any]
    condition: str = ""

    def applied_to(self, source: Source) -> Source:
        columns = {key.removeprefix("columns."): value for key, value in self.settings.items() if "." in key}
        others = {key: value for key, value in self.settings.items() if "." not in key}
        others |= {"path": None} if "train" in others else {}
        return replace(source, columns=replace(source.columns, **columns), **others)

    def __str__(self) -> str:
        keys = " and ".join(f"collection.{key}: {_as_yaml(value)}" for key, value in self.settings.items())
        return f"set {keys} {self.condition}".strip()


def _as_yaml(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(value)}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


class UnclearReading(BadInput):
    """Its message is the cause alone. `with_advice` adds the proposals under which the collection reads well."""

    def __init__(
        self, cause: str, proposals: Sequence[Proposal] = (), otherwise: str = "", key: str = ""
    ) -> None:
        super().__init__(f"{cause} {otherwise}".strip())
        self.cause = cause
        self.proposals = proposals
        self.otherwise = otherwise  # what a user can do besides setting a key
        self.key = key  # if the proposals are all the values that one key could have

    def with_advice(self, source: Source, reads_well: Callable[[Source], bool]) -> BadInput:
        working = [str(each) for each in self.proposals[:MOST_TRIED] if reads_well(each.applied_to(source))]
        advice = f"{'; or '.join(working)}." if working else ""
        if self.key and not working:
            advice = f"No choice of {self.key} gives two classes whose images are there."
        return BadInput(" ".join(filter(None, [self.cause, advice[:1].upper() + advice[1:], self.otherwise])))
