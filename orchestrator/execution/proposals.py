"""Asking Optuna for a search's next candidate.

Several candidates run at once, and finish in any order. So that this order decides nothing, a candidate learns
only from those far enough before it that they must have ended by the time it is proposed.
"""

from dataclasses import replace
from typing import Any

from orchestrator.planning.cells import Cell
from orchestrator.planning.searches import SearchState
from search_spaces.config.study import Range
from search_spaces.hashing import fingerprint
from search_spaces.search import bounds, value_at
from storage.workspace.records import WORST, SearchRecord

FEWEST_SPREAD = 4
MOST_ATTEMPTS = 200


def candidates_known_to(search: SearchState, number: int) -> list[Cell]:
    """List the candidates whose results shape the one with this number, counted from 0."""
    known = number - search.planned.candidates_at_once + 1
    return search.candidates[: max(0, known)]


def can_propose(search: SearchState) -> bool:
    """Say whether the next candidate is wanted, and all that it learns from have ended."""
    known = candidates_known_to(search, len(search.candidates))
    return search.to_propose > 0 and all(search.is_settled(candidate) for candidate in known)


def propose(search: SearchState) -> SearchRecord:
    """Return the search's record with an untried candidate added, or else as exhausted."""
    taken = {candidate.trial.id for candidate in search.candidates if candidate.trial}
    for attempt in range(MOST_ATTEMPTS):
        is_spread = attempt == 0 and len(search.candidates) < _spread_candidates(search)
        values = _spread_evenly(search) if is_spread else _ask_optuna(search, attempt)
        trial = search.planned.candidate(values).trial
        if trial and trial.id not in taken:
            return SearchRecord(candidates=(*search.record.candidates, values))
    return replace(search.record, exhausted=True)


def _spread_candidates(search: SearchState) -> int:
    """Count the first candidates, which have too few results to learn from."""
    planned = search.planned
    return min(
        planned.settings.trials,
        max(FEWEST_SPREAD, planned.candidates_at_once + 2, len(planned.settings.space) + 2),
    )


def _spread_evenly(search: SearchState) -> dict[str, Any]:
    """Cut each range into equal stretches, and give each one's middle to one candidate: a Latin hypercube."""
    from scipy.stats import qmc

    space = search.planned.settings.space
    hypercube = qmc.LatinHypercube(
        len(space), scramble=False, optimization="random-cd", rng=int(search.id[:8], 16)
    )
    positions = hypercube.random(_spread_candidates(search))[len(search.candidates)]
    return {
        key: _rounded(value_at(key, values, float(position)), values)
        for (key, values), position in zip(space.items(), positions, strict=True)
    }


def _ask_optuna(search: SearchState, attempt: int) -> dict[str, Any]:
    """Rebuild an Optuna study from the results, seeded by this search and the candidate's number."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = search.planned.settings.space
    distributions = {key: _distribution(key, values) for key, values in space.items()}
    number = len(search.candidates)
    seed = int(fingerprint([search.id, number, attempt])[:8], 16)
    # A Gaussian process may repeat its favourite in a space of few values, so later attempts are random.
    sampler = (
        optuna.samplers.RandomSampler(seed)
        if attempt
        else optuna.samplers.GPSampler(seed=seed, n_startup_trials=2)
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    known = candidates_known_to(search, number)
    # One that diverged at once counts as the worst that its metric has given.
    scores = [each.selection_score for each in map(search.result, known) if each and each.merit > WORST]
    least = min((score for score in scores if score is not None), default=0.0)
    for candidate in search.candidates:
        params = {key: _to_optuna(value, space[key]) for key, value in candidate.searched.items()}
        if candidate not in known:  # the sampler keeps away from those that may still be running
            running = optuna.trial.TrialState.RUNNING
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=distributions, state=running)
            )
        elif result := search.result(candidate):
            value = max(result.merit, least)
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=distributions, value=value)
            )
    params = study.ask(distributions).params
    return {
        key: values.choices[params[key]] if values.choices else _rounded(params[key], values)
        for key, values in space.items()
    }


def _distribution(key: str, values: Range) -> Any:
    from optuna import distributions

    if values.choices:  # by position, since Optuna takes only plain values
        return distributions.CategoricalDistribution(range(len(values.choices)))
    low, high = bounds(key, values)
    if isinstance(low, int):
        return distributions.IntDistribution(low, high, log=values.log)
    return distributions.FloatDistribution(low, high, log=values.log)


def _to_optuna(value: Any, values: Range) -> Any:
    return values.choices.index(value) if values.choices else value


def _rounded(param: Any, values: Range) -> Any:
    if values.choices or isinstance(param, int):
        return param
    assert values.low is not None
    assert values.high is not None
    rounded = float(f"{param:.4g}")  # so that it can be typed into a study file
    return min(max(rounded, values.low), values.high)
