"""Experiments that use the values which another experiment's search has found."""

from collections.abc import Sequence

from search_spaces.config.keys import without_sections
from search_spaces.config.study import GridPoint
from search_spaces.config.validation import with_values
from search_spaces.errors import ConfigError
from search_spaces.methods import sections_of_other_methods
from search_spaces.search import extremes
from search_spaces.wording import did_you_mean


def leader_of(point: GridPoint, points: Sequence[GridPoint]) -> GridPoint | None:
    """Find the searching point that agrees with this one on the grid keys that both have.

    There is none if `--set` has pinned all that was searched, or if this point's method ignores it.
    """
    key = f"experiments.{point.experiment}.use_winner_of"
    named = [other for other in points if other.experiment == point.leader]
    if not named:
        hint = did_you_mean(point.leader or "", [other.experiment for other in points])
        raise ConfigError(key, f"names {point.leader}, which is no experiment.{hint}")
    if point.search or named[0].leader:
        raise ConfigError(
            key, "needs another experiment with a search, and cannot stand beside a search of its own."
        )
    ignored = sections_of_other_methods(point.settings.method_info)
    searching = [other for other in named if other.search and without_sections(other.search.space, ignored)]
    agreeing = [
        other
        for other in searching
        if all(point.grid.get(name, value) == value for name, value in other.grid.items())
    ]
    if not searching:
        return None
    if len(agreeing) != 1:
        names = ", ".join(named[0].grid)
        raise ConfigError(
            key, f"must lead to one search, but {point.leader} has one for each value of {names}."
        )
    (leader,) = agreeing
    assert leader.search
    for name in leader.search.space.keys() & point.grid.keys():
        raise ConfigError(key, f"gives {name}, which is on this experiment's grid too. Keep one.")
    for extreme in extremes(leader.search):
        with_values(point.written, extreme)  # raises if the search could reach a bad value
    return leader
