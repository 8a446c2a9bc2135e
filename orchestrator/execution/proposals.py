"""A search's next candidate: spread evenly at first, and then from Optuna's Gaussian process.

Several candidates run at once, and finish in any order. So that this order decides nothing, a candidate learns
only from those far enough before it that they must have been scored by the time it is proposed.
"""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from orchestrator.planning.cells import Cell
from orchestrator.planning.search_state import SearchState
from search_spaces.config.study import Range
from search_spaces.hashing import fingerprint
from search_spaces.search import position_in, value_at
from storage.workspace.records import WORST, SearchRecord

FEWEST_SPREAD = 4
MOST_ATTEMPTS = 200
# A Gaussian process knows least at the ends of a range, and keeps proposing those. This share counts as an end.
END = 0.04

Values = dict[str, Any]
Space = dict[str, Range]


def candidates_known_to(search: SearchState, number: int) -> list[Cell]:
    """List the candidates whose results shape the one with this number, counted from 0."""
    known = number - search.planned.candidates_at_once + 1
    return search.candidates[: max(0, known)]


def can_propose(search: SearchState) -> bool:
    """Say whether the next candidate is wanted, and all that it learns from have their scores."""
    return search.to_propose > 0 and all(
        map(search.is_known, candidates_known_to(search, len(search.candidates)))
    )


def propose(search: SearchState) -> SearchRecord:
    """Return the search's record with an untried candidate added, or else as exhausted."""
    taken = {candidate.trial.id for candidate in search.candidates if candidate.trial}
    record = replace(search.record, rule=search.rule or "halving")
    for values in _ideas(search):
        cell = search.planned.candidate(values)
        if cell.trial and cell.trial.id not in taken:
            return replace(record, candidates=(*record.candidates, cell.searched))
    return replace(record, exhausted=True)


def _ideas(search: SearchState) -> Iterator[Values]:
    """A Gaussian process may repeat its favourite in a space of few values, so the last ideas are random."""
    spaces = search.planned.settings.spaces()
    tried = {variant: _of_variant(search.candidates, variant) for variant in spaces}
    for variant in sorted(spaces, key=lambda variant: len(tried[variant])):
        yield from _filling_gaps(search, spaces[variant], tried[variant], len(spaces))
    known = candidates_known_to(search, len(search.candidates))
    scores = {each: score for each in known if (score := search.score_to_learn_from(each)) is not None}
    seed = int(fingerprint([search.id, len(search.candidates)])[:8], 16)
    if scores:
        variant = max(scores, key=scores.__getitem__).searched.get("variant")
        yield _ask_optuna(spaces[variant], tried[variant], known, scores, seed)
    rng = random.Random(seed)
    for attempt in range(MOST_ATTEMPTS):
        space = list(spaces.values())[attempt % len(spaces)]
        yield {key: value_at(key, values, rng.random()) for key, values in space.items()}


def _of_variant(candidates: list[Cell], variant: str | None) -> list[Cell]:
    return [candidate for candidate in candidates if candidate.searched.get("variant") == variant]


def _filling_gaps(search: SearchState, space: Space, tried: list[Cell], variants: int) -> Iterator[Values]:
    """Cut each range into equal stretches, and give the middles of the empty ones: a Latin hypercube."""
    from scipy.stats import qmc

    planned = search.planned
    spread = max(FEWEST_SPREAD, planned.candidates_at_once + 2, len(space) + 2)
    stretches = max(2, min(planned.settings.trials, spread) // variants)

    def stretches_of(values: Values) -> set[tuple[str, int]]:
        return {
            (
                key,
                min(stretches - 1, int(stretches * position_in(space[key], value)))
                if not space[key].choices
                else hash(str(value)),
            )
            for key, value in values.items()
        }

    filled = {stretch for candidate in tried for stretch in stretches_of(candidate.searched)}
    hypercube = qmc.LatinHypercube(
        len(space), scramble=False, optimization="random-cd", rng=int(search.id[:8], 16)
    )
    for positions in hypercube.random(stretches).tolist():
        values = {
            key: value_at(key, space[key], position) for key, position in zip(space, positions, strict=True)
        }
        if stretches_of(planned.candidate(values).searched) - filled:
            yield values


def _ask_optuna(
    space: Space, tried: list[Cell], known: list[Cell], scores: dict[Cell, float], seed: int
) -> Values:
    """Rebuild an Optuna study from the scores. Its parameters are positions in the ranges, and numbers of choices."""
    import optuna
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions: dict[str, Any] = {
        key: CategoricalDistribution(range(len(values.choices)))
        if values.choices
        else FloatDistribution(0, 1)
        for key, values in space.items()
    }

    def params_of(candidate: Cell) -> dict[str, Any]:
        at = {
            key: position_in(space[key], candidate.searched[key]) if key in candidate.searched else 0.5
            for key in space
        }
        return {
            key: int(at[key] * len(values.choices)) if values.choices else at[key]
            for key, values in space.items()
        }

    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.GPSampler(seed=seed, n_startup_trials=2)
    )
    # One that diverged at once counts as the worst that its metric has given.
    least = min((score for score in scores.values() if score > WORST), default=0.0)
    for candidate in tried:
        common: dict[str, Any] = {"params": params_of(candidate), "distributions": distributions}
        if candidate not in known:  # the sampler keeps away from those that may still be running
            study.add_trial(optuna.trial.create_trial(**common, state=optuna.trial.TrialState.RUNNING))
        elif candidate in scores:
            study.add_trial(optuna.trial.create_trial(**common, value=max(scores[candidate], least)))

    best = params_of(max(scores, key=scores.__getitem__))
    proposed = {}
    for key, param in study.ask(distributions).params.items():
        values = space[key]
        if values.choices:
            proposed[key] = values.choices[param]
        else:
            proposed[key] = value_at(
                key, values, (param + best[key]) / 2 if min(param, 1 - param) < END else param
            )
    return {key: proposed[key] for key in space}
