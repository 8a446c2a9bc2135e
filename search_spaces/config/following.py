"""Experiments that use another's outcome: the values that its search has found, or its model."""

from collections.abc import Sequence

from search_spaces.config.keys import without_sections
from search_spaces.config.references import experiments_needed, refuse_unknown_experiment
from search_spaces.config.study import GridPoint
from search_spaces.config.validation import with_values
from search_spaces.errors import ConfigError
from search_spaces.methods import sections_of_other_methods
from search_spaces.search import extremes


def source_of(point: GridPoint, name: str, points: Sequence[GridPoint]) -> GridPoint:
    """Find the point of another experiment whose model this one uses."""
    key = f"experiments.{point.experiment}"
    refuse_unknown_experiment(key, name, [other.experiment for other in points])
    named = [other for other in points if other.experiment == name]
    agreeing = _agreeing(point, named)
    if len(agreeing) != 1:
        raise ConfigError(
            key,
            f"needs one model of {name}, and {len(agreeing)} agree with it on the grid keys that both have. "
            f"The grid of {name} has {', '.join(named[0].grid)}.",
        )
    if agreeing[0].settings.remedy != "none":
        raise ConfigError(
            key, f"would get the model of {name} without its remedy. Name an experiment that has none."
        )
    return agreeing[0]


def leader_of(
    point: GridPoint, points: Sequence[GridPoint], waiting: tuple[str, ...] = ()
) -> GridPoint | None:
    """Find the other point whose search this one waits for: for its values, or for a model that has them."""
    key = f"experiments.{point.experiment}"
    if point.experiment in waiting:
        raise ConfigError(key, f"would need its own model: {' needs '.join([*waiting, point.experiment])}.")
    sources = [source_of(point, name, points) for name in experiments_needed(point.settings)]
    leaders = [leader_of(each, points, (*waiting, point.experiment)) for each in sources]
    leaders += [each for each in sources if each.search]
    leaders += [_named_leader(point, points)] if point.leader else []
    distinct = {leader.number: leader for leader in leaders if leader}
    if len(distinct) + bool(point.search) > 1:
        raise ConfigError(
            key, "would depend on two searches. Run the earlier one, and write its winner's values."
        )
    return next(iter(distinct.values()), None)


def _agreeing(point: GridPoint, others: Sequence[GridPoint]) -> list[GridPoint]:
    return [
        other
        for other in others
        if all(point.grid.get(name, value) == value for name, value in other.grid.items())
    ]


def _named_leader(point: GridPoint, points: Sequence[GridPoint]) -> GridPoint | None:
    """Follow `use_winner_of`. It leads nowhere if `--set` has pinned the space, or the method ignores it."""
    key = f"experiments.{point.experiment}.use_winner_of"
    refuse_unknown_experiment(key, point.leader or "", [other.experiment for other in points])
    named = [other for other in points if other.experiment == point.leader]
    if point.search or named[0].leader:
        raise ConfigError(
            key, "needs another experiment with a search, and cannot stand beside a search of its own."
        )
    ignored = sections_of_other_methods(point.settings.method_info)
    searching = [other for other in named if other.search and without_sections(other.search.space, ignored)]
    agreeing = _agreeing(point, searching)
    if not searching:
        return None
    if len(agreeing) != 1:
        names = ", ".join(named[0].grid)
        raise ConfigError(
            key, f"must lead to one search, but {point.leader} has one for each value of {names}."
        )
    (leader,) = agreeing
    assert leader.search
    for name in set(leader.search.keys) & point.grid.keys():
        raise ConfigError(key, f"gives {name}, which is on this experiment's grid too. Keep one.")
    for extreme in extremes(leader.search):
        with_values(point.written_for(extreme), extreme)  # raises if the search could reach a bad value
    return leader
