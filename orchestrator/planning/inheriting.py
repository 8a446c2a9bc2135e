"""What a new search begins with: its predecessor's candidates, and every finished trial that lies in its space."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from orchestrator.planning.plan import Plan
from orchestrator.planning.reuse import ReuseFinder
from orchestrator.planning.searches import PlannedSearch
from orchestrator.planning.status import TrialStates
from search_spaces.config.clashes import active_keys
from search_spaces.config.keys import from_dict, without_sections
from search_spaces.hashing import fingerprint
from search_spaces.search import lies_in
from search_spaces.trials import TrialSpec
from storage.workspace.migrations import search_behind
from storage.workspace.records import RunRecord, SearchRecord

Values = dict[str, Any]


class Inheritance:
    """A search's predecessor is the one that had its name in the study's last run."""

    def __init__(self, plan: Plan, last_run: RunRecord, trials: TrialStates, finder: ReuseFinder) -> None:
        self._plan = plan
        self._predecessors = {search.name: search for search in last_run.searches}
        self._trials = trials
        self._finder = finder
        self._finished: dict[tuple[str, ...], dict[str, list[TrialSpec]]] = {}

    def first_record(self, search: PlannedSearch) -> SearchRecord:
        if repeated := self._plan.study.as_run.candidates.get(search.id):
            record: SearchRecord = from_dict(SearchRecord, repeated)
            return record
        progress = self._predecessors.get(search.name)
        earlier = search_behind(self._plan.workspace, progress) if progress else SearchRecord()
        by_trial: dict[str, Values] = {}
        for values, trial_id in zip(earlier.candidates, progress.trials if progress else (), strict=False):
            spec = self._finder.specs.get(trial_id)
            by_trial |= _in_space(search, (spec.dotted_settings() if spec else {}) | values, required=values)
        record = SearchRecord(rule=earlier.rule if by_trial else "halving")
        if by_trial and progress:
            record = replace(record, continues=(*earlier.continues, progress.id))
        finished = dict(self._finished_in(search))
        for trial_id in sorted(finished, key=lambda name: (-self._trials.results[name].merit, name)):
            by_trial.setdefault(trial_id, finished[trial_id])
        return replace(record, candidates=tuple(by_trial.values()))

    def _finished_in(self, search: PlannedSearch) -> Iterator[tuple[str, Values]]:
        keys = search.settings.keys
        if keys not in self._finished:
            self._finished[keys] = defaultdict(list)
            for trial_id in self._trials.results:
                if spec := self._finder.specs.get(trial_id):
                    self._finished[keys][_apart_from(keys, spec)].append(spec)
        trials = [cell.trial for cell in search.extremes if cell.trial]
        variants = search.settings.space["variant"].choices or () if "variant" in keys else [None]
        for others in {_apart_from(keys, trial.spec) for trial in trials}:
            for spec in self._finished[keys].get(others, ()):
                for variant in variants:
                    if values := _in_space(search, spec.dotted_settings() | {"variant": variant}).get(
                        spec.id
                    ):
                        yield spec.id, values


def _apart_from(keys: tuple[str, ...], spec: TrialSpec) -> str:
    """Stand for the settings that are not searched, so that few trials need be looked at closely."""
    return fingerprint([spec.seed, without_sections(spec.dotted_settings(), keys)])


def _in_space(search: PlannedSearch, settings: Values, required: Values | None = None) -> dict[str, Values]:
    """Give the candidate with these settings by its trial, if the search could have proposed it."""
    space = search.settings.space_of(settings.get("variant"))
    if not space.keys() >= (required or {}).keys():
        return {}
    values = {
        key: settings[key] for key in space if key in settings and lies_in(key, space[key], settings[key])
    }
    cell = search.candidate(values) if values else None
    lacks_a_value = cell and any(key not in values for key in active_keys(space, cell.settings))
    return {cell.trial.id: cell.searched} if cell and cell.trial and not lacks_a_value else {}
