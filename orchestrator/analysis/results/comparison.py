"""The points of one or more studies, laid out by rows and columns, with their differences from a baseline."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.differences import differences
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.statistics.intervals import Estimate, SeedSpread
from search_spaces.config.keys import as_text, last_part
from search_spaces.config.study import MAIN_TEST
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.metrics import SCORE_METRICS, SHOT_METRICS, TEST_METRICS, MetricCode
from search_spaces.trials import dotted_settings
from search_spaces.wording import did_you_mean, name_some
from trainables.named_metrics import sign_of

Place = tuple[str, ...]
SHORT_METRIC_NAMES = {
    metric.removesuffix("_accuracy").removesuffix("_shot"): metric for metric in TEST_METRICS
}


@dataclass(frozen=True)
class Entry:
    """One grid point of one study. It has no `point` if none of its seeds has a figure."""

    study: str
    test: str
    collection: str  # the id of what it was tested on
    first: CellResult
    point: SeedAggregate | None

    @cached_property
    def values(self) -> dict[str, str]:
        """The text of each key that applies to it."""
        cell = self.first.cell
        settings = dotted_settings(cell.settings) | cell.point.grid
        texts = {key: cell.shown(key, value) for key, value in settings.items() if value is not None}
        return {"study": self.study, "test": self.test, "experiment": cell.experiment} | texts

    def place(self, keys: Sequence[str]) -> Place:
        return tuple(self.values.get(key, "") for key in keys)

    @property
    def own_metrics(self) -> tuple[MetricCode, ...]:
        return self.first.trial.spec.measuring.own

    def _has(self, metric: str) -> bool:
        return metric in (*TEST_METRICS, *(own.name for own in self.own_metrics))

    def estimate(self, metric: str) -> Estimate | None:
        if self.point and metric == "top1_error":
            return self.point.error()
        return self.point.estimate(metric) if self.point and self._has(metric) else None

    def spread(self, metric: str) -> SeedSpread | None:
        return self.point.spread(metric) if self.point and self._has(metric) else None

    def minus(self, other: "Entry", metric: str) -> Estimate | None:
        """Give the paired difference. Only points with the same test images have one."""
        ours, theirs = self.estimate(metric), other.estimate(metric)
        has_same_test = self.collection == other.collection and self.first.classes == other.first.classes
        return ours - theirs if ours and theirs and has_same_test else None


def entries_of(results: StudyResults, name: str) -> list[Entry]:
    """List a study's finished points, on its own test images and on each further set."""

    def entries(
        test: str, images: str, runs: Sequence[CellResult], points: Sequence[SeedAggregate]
    ) -> list[Entry]:
        measured = {point.point.number: point for point in points}
        first_runs = {run.cell.point.number: run for run in reversed(runs)}
        return [
            Entry(name, test, images, first_runs[point], measured.get(point)) for point in sorted(first_runs)
        ]

    found = entries(MAIN_TEST, results.collection.id, results.cells, results.points)
    for test_set, runs in results.cells_on.items():
        images = fingerprint([test_set.id, test_set.is_copy.tolist()])
        found += entries(test_set.name, images, runs, results.points_on(test_set))
    return found


class Comparison:
    """Each entry has one place, by its values of the keys of the rows and of the columns."""

    def __init__(
        self,
        entries: Sequence[Entry],
        rows: Sequence[str] = (),
        columns: Sequence[str] = (),
        *,
        baseline: str | None = None,
        metrics: Sequence[str] = (),
        where: Mapping[str, object] | None = None,
    ) -> None:
        known = list(dict.fromkeys(key for entry in entries for key in entry.values))
        wanted = {_full_key(key, known): as_text(value) for key, value in (where or {}).items()}
        if "test" not in (*rows, *columns):
            wanted.setdefault("test", MAIN_TEST)
        entries = [
            entry
            for entry in entries
            if all(_reads_as(entry.values.get(key, ""), wanted[key]) for key in wanted)
        ]
        if not entries:
            raise BadInput(
                f"No finished cell{' has those values' if where else ' is there'}. Start with `longtail run`."
            )
        self.column_keys = [_full_key(key, known) for key in columns]
        self.row_keys = [_full_key(key, known) for key in rows] or _usual_rows(entries, self.column_keys)
        self.entries = self._place(entries)
        self.rows = list(dict.fromkeys(row for row, _ in self.entries))
        self.columns = list(dict.fromkeys(column for _, column in self.entries))
        self.own_metrics = [metric for entry in entries for metric in entry.own_metrics]
        self.metrics = [_full_metric(metric, self.own_metrics) for metric in metrics] or _usual_metrics(
            entries
        )
        self.baseline = None if baseline is None else self._find_row(baseline)

    def _place(self, entries: Sequence[Entry]) -> dict[tuple[Place, Place], Entry]:
        """Never average unlike cells. Those that are the same trials, under two names, count once."""
        sharing = _sharing(entries, self.row_keys, self.column_keys)
        for (row, column), alike in sharing.items():
            if _are_unlike(alike):
                shared_keys = [key for key in alike[0].values if all(key in entry.values for entry in alike)]
                differing = [key for key in shared_keys if _differ_in(key, alike)]
                raise BadInput(
                    f"Several cells would share the place {', '.join(filter(None, row + column))}. They differ in "
                    f"{name_some(differing, 6)}. Add such a key to --rows or --columns, or choose a value with --where."
                )
        return {
            place: max(alike, key=lambda entry: len(entry.point.runs) if entry.point else 0)
            for place, alike in sharing.items()
        }

    def _find_row(self, name: str) -> Place:
        for row in self.rows:
            parts = name.split(",", len(row) - 1)
            if len(parts) == len(row) and all(map(_reads_as, row, parts)):
                return row
        names = [",".join(row) for row in self.rows]
        raise BadInput(
            f"--baseline {name} is no row.{did_you_mean(name, names)} The rows are {name_some(names, 12)}."
        )

    def difference(self, row: Place, column: Place, metric: str) -> Estimate | None:
        """Compare an entry with the baseline of its column."""
        entry = self.entries.get((row, column))
        baseline = self.entries.get((self.baseline, column)) if self.baseline else None
        return entry.minus(baseline, metric) if entry and baseline and entry is not baseline else None

    def other_differences(self, row: Place, column: Place) -> dict[str, str]:
        """Give the settings that no row or column names, and in which an entry differs from the `reference`."""
        return differences(
            self.entries[row, column].first.cell,
            self.entries[self.reference].first.cell,
            self.row_keys + self.column_keys,
        )

    @property
    def reference(self) -> tuple[Place, Place]:
        """The first place of the baseline, or else of the table."""
        return next(place for place in self.entries if self.baseline in (None, place[0]))

    def is_best(self, row: Place, column: Place, metric: str) -> bool:
        """Say whether an entry beats each other of its column that has learnt, by more than chance allows."""
        entry = self.entries.get((row, column))
        others = [
            other for (_, place), other in self.entries.items() if place == column and other is not entry
        ]
        rivals = [
            other for other in others if other.point and not other.point.marks and other.estimate(metric)
        ]
        if not (entry and rivals):
            return False
        sign = sign_of(metric, self.own_metrics)
        marked = [other.minus(entry, metric) for other in others if other not in rivals]
        leads = [entry.minus(rival, metric) for rival in rivals]
        is_highest = all(sign * behind.value < 0 for behind in marked if behind)
        return is_highest and all(lead and lead.differs_from(0) and sign * lead.value > 0 for lead in leads)


def _sharing(
    entries: Sequence[Entry], row_keys: Sequence[str], column_keys: Sequence[str]
) -> dict[tuple[Place, Place], list[Entry]]:
    sharing = defaultdict(list)
    for entry in entries:
        sharing[entry.place(row_keys), entry.place(column_keys)].append(entry)
    return sharing


def _are_unlike(entries: Sequence[Entry]) -> bool:
    return (
        len(
            {
                (each.test, each.first.trial.id, each.first.remedy_asked, len(each.first.folds))
                for each in entries
            }
        )
        > 1
    )


def _differ_in(key: str, entries: Sequence[Entry]) -> bool:
    return len({entry.values.get(key) for entry in entries}) > 1


def _usual_rows(entries: Sequence[Entry], column_keys: Sequence[str]) -> list[str]:
    """Start from the variant or the experiment, and add the keys that give unlike cells their own places."""
    keys = ["variant" if any("variant" in entry.values for entry in entries) else "experiment"]
    grid_keys = (key for entry in entries for key in entry.first.cell.point.grid)
    for key in dict.fromkeys(["study", "experiment", *grid_keys]):
        crowded = filter(_are_unlike, _sharing(entries, keys, column_keys).values())
        if any(_differ_in(key, alike) for alike in crowded):
            keys.append(key)
    return keys


def _reads_as(shown: str, typed: str) -> bool:
    """A ratio may be shown with the one that it really has."""
    return typed.strip() in (shown, shown.partition(" (really")[0], f"{shown}.0")


def as_number(shown: str) -> float | None:
    """Read a key's value as a number, if it is one."""
    with suppress(ValueError):
        return float(shown.partition(" (really")[0])
    return None


def _full_key(key: str, known: Sequence[str]) -> str:
    """Take a dotted key, or its last part where that is enough."""
    matches = [key] if key in known else [full for full in known if last_part(full) == key]
    if len(matches) != 1:
        hint = f" Did you mean {' or '.join(matches)}?" if matches else did_you_mean(key, known)
        raise BadInput(f"{key} is not a key of any finished cell.{hint}")
    return matches[0]


def _full_metric(name: str, own: Sequence[MetricCode]) -> str:
    known = list(dict.fromkeys([*TEST_METRICS, *(metric.name for metric in own)]))
    if (metric := name if name in known else SHORT_METRIC_NAMES.get(name)) is None:
        raise BadInput(f"--metrics {name}: choose from {', '.join(known)}.")
    return metric


def _usual_metrics(entries: Sequence[Entry]) -> list[str]:
    """Lead with the measure that suits the test images. Split it by shots if the classes' sizes call for that."""
    is_balanced = all(entry.first.has_balanced_test for entry in entries)
    shots = [metric for metric in SHOT_METRICS if any(entry.spread(metric) for entry in entries)]
    selecting = {entry.first.trial.spec.select_by for entry in entries}.intersection(SCORE_METRICS)
    own = dict.fromkeys(metric.name for entry in entries for metric in entry.own_metrics)
    return [
        "accuracy" if is_balanced else "class_accuracy",
        *(shots if len(shots) > 1 else []),
        *sorted(selecting),
        *own,
    ]
