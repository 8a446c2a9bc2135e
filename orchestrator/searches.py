"""One grid point's search. Its candidates are written down before they run, so it can stop at any moment."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from orchestrator.cells import Cell, CellMaker
from search_spaces.config.study import GridPoint
from search_spaces.hashing import fingerprint
from search_spaces.search import bounds, extremes
from storage.workspace.layout import Workspace

Results = Mapping[str, Mapping[str, Any]]
RANDOM_FIRST = 4
TRIES = 200


class PointSearch:
    """The candidates of one search, which all run at its first seed."""

    def __init__(self, point: GridPoint, maker: CellMaker, workspace: Workspace) -> None:
        assert point.search
        self.point, self.search, self._maker = point, point.search, maker
        # Making a cell at each end of each range finds a bad model or loss before anything runs.
        self.ends = [maker.make(point, point.seeds[0], values) for values in extremes(self.search)]
        self.sample = next((cell for cell in self.ends if cell.spec), self.ends[0])
        # Not `trials`, so that raising it goes on with the same search.
        space = {key: asdict(one) for key, one in self.search.space.items()}
        self.id = fingerprint([[cell.spec and cell.spec.id for cell in self.ends], space, self.search.prune])
        self._file = workspace.search(self.id)
        self.reload()

    def reload(self) -> None:
        """Read the candidates so far."""
        record = self._file.read_json() or {"candidates": [], "exhausted": False}
        values = record["candidates"][: self.search.trials]
        self.candidates = [self._maker.make(self.point, self.point.seeds[0], one) for one in values]
        self._exhausted: bool = record["exhausted"]

    @property
    def to_propose(self) -> int:
        """Count the candidates still to be proposed."""
        return 0 if self._exhausted or self.sample.short else self.search.trials - len(self.candidates)

    def result(self, candidate: Cell, results: Results) -> Mapping[str, Any] | None:
        """Return a candidate's result. One that another search pruned does not count."""
        result = results.get(candidate.spec.id) if candidate.spec else None
        return result if result and result.get("search", self.id) == self.id else None

    def winner(self, results: Results) -> Cell | None:
        """Return the best candidate on validation, among those that ran to their end."""

        def merit(candidate: Cell) -> float:
            result = self.result(candidate, results) or {"outcome": "pruned"}
            accuracy = result.get("val_accuracy")
            return -2 if result["outcome"] == "pruned" else -1 if accuracy is None else accuracy

        best = max(self.candidates, key=merit, default=None)
        return best if best and merit(best) > -2 else None

    def propose(self, results: Results) -> Cell | None:
        """Ask Optuna for work that no candidate has done, and write it down. None if the space is used up."""
        self.reload()  # two points can come to the same search
        if not self.to_propose:
            return None
        taken = {candidate.spec.id for candidate in self.candidates if candidate.spec}
        proposals = (self._ask(results, attempt) for attempt in range(TRIES))
        cells = (self._maker.make(self.point, self.point.seeds[0], values) for values in proposals)
        fresh = next((cell for cell in cells if cell.spec and cell.spec.id not in taken), None)
        self.candidates += [fresh] if fresh else []
        self._exhausted = fresh is None
        self._file.write_json(
            {"candidates": [one.searched for one in self.candidates], "exhausted": self._exhausted}
        )
        return fresh

    def _ask(self, results: Results, attempt: int) -> dict[str, Any]:
        """Rebuild an Optuna study from the results, seeded by this search and the candidate's number."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        space, kinds = self.search.space, optuna.distributions
        ranges: dict[str, Any] = {}
        for key, one in space.items():
            ends = bounds(key, one)
            kind = kinds.IntDistribution if isinstance(ends[0], int) else kinds.FloatDistribution
            # Choices go by position, since Optuna takes only plain values.
            ranges[key] = (
                kinds.CategoricalDistribution(range(len(ends)))
                if one.choices
                else kind(ends[0], ends[1], log=one.log)
            )
        seed = int(fingerprint([self.id, len(self.candidates), attempt])[:8], 16)
        # TPE likes to repeat its favourite in a space of few values; chance then finds what is left.
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_FIRST if attempt == 0 else 10**9, seed=seed
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for candidate in self.candidates:
            if result := self.result(candidate, results):
                params = {
                    key: choices.index(value) if (choices := space[key].choices) else value
                    for key, value in candidate.searched.items()
                }
                value = result.get("val_accuracy") or 0.0
                study.add_trial(optuna.trial.create_trial(params=params, distributions=ranges, value=value))
        params = study.ask(ranges).params
        return {
            key: one.choices[params[key]] if one.choices else _tidy(params[key], one.low, one.high)
            for key, one in space.items()
        }


def _tidy(value: Any, low: Any, high: Any) -> Any:
    """Keep four digits, so that the value can be typed into a study file."""
    return min(max(float(f"{value:.4g}"), low), high) if isinstance(value, float) else value
