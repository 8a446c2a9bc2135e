"""An MLflow run for each trial. A search's candidate lies under the search's run, and shows only validation figures."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from search_spaces.hashing import digest, fingerprint
from search_spaces.trials import Provenance, TrialSpec
from search_spaces.wording import export_command
from storage.tracking.artifact_links import link_artifacts
from storage.tracking.runs import (
    CURRENT_TAG,
    EARLIER_NOTE,
    LONGEST_NAME,
    NAME_TAG,
    NOTE_TAG,
    PARENT_TAG,
    LoggedDataset,
    MetricPoint,
    MirroredRun,
    MirroredRuns,
    local_folder,
)
from storage.tracking.search_runs import describe_search, open_search
from storage.tracking.store import Tracking
from storage.workspace.records import HistoryRow, RunRecord, SearchProgress, TrialResult
from storage.workspace.result_rows import ResultRow, read_candidate_rows, read_result_rows
from storage.workspace.study_folder import StudyFolder
from storage.workspace.trial_folder import EXPORT_FILE, TrialFolder

# On a run that has never been given a test figure
CANDIDATE_TAG = "longtail.candidate"
TEST_FIGURES = ("accuracy", "class_accuracy", "top1_error")


def curves(
    spec: TrialSpec,
    history: Sequence[HistoryRow],
    first_step: int = 1,
    is_taken: Callable[[str], bool] | None = None,
) -> list[MetricPoint]:
    """Turn a history into metrics. MLflow shows the last value, so a curve whose name `is_taken` gets another."""

    def name_of(column: str) -> str:
        if not spec.method_info.trains_on_images:
            return f"tried_{column}"
        return f"{column}_by_epoch" if is_taken and is_taken(column) else column

    return [
        MetricPoint(name_of(column), value, step)
        for step, row in enumerate(history, start=first_step)
        for column, value in row.values().items()
        if column != "epoch"
    ]


def source_tags(folder: StudyFolder, provenance: Provenance | None) -> dict[str, str]:
    """Give MLflow's own tags for where a run came from."""
    tags = {"mlflow.source.name": str(folder.study_as_run), "mlflow.source.type": "LOCAL"}
    if provenance and provenance.commit:
        tags |= {
            "mlflow.source.git.commit": provenance.commit,
            "mlflow.source.git.dirty": str(provenance.dirty).lower(),
        }
    return tags


class Candidate(NamedTuple):
    """A trial's place in a search. One that several searches have has a run in each, under a `key` of its own."""

    key: str
    search: SearchProgress
    place: str


class TrialRuns:
    """Keeps each trial's run up to date."""

    def __init__(self, runs: MirroredRuns, folder: StudyFolder, tracking: Tracking) -> None:
        self._runs = runs
        self._folder = folder
        self._datasets: dict[str, LoggedDataset] = {}
        self.is_in_workspace = tracking.folder == Path(folder.workspace.path.url)
        self.read_last_run()

    def read_last_run(self) -> None:
        """Name each trial after its first cell, with what differs on the grid first, and a candidate by its values."""
        self._last_run = self._folder.last_run() or RunRecord()
        self._names: dict[str | None, str] = {}
        for cell in reversed(self._last_run.cells):
            for fold, trial_id in enumerate((cell.trial, *cell.folds)):
                parts = [cell.at, f"fold={fold}" if fold else "", f"seed={cell.seed}", cell.experiment]
                self._names[trial_id] = " ".join(filter(None, [*parts, (trial_id or "")[:8]]))
        self._candidates: dict[str, list[Candidate]] = defaultdict(list)
        for search in self._last_run.searches:
            for trial_id, place in zip(search.trials, search.places or search.trials, strict=True):
                key = f"{trial_id} {search.name}" if self._candidates[trial_id] else trial_id
                self._candidates[trial_id].append(Candidate(key, search, place))

    def is_known(self, trial_id: str) -> bool:
        """Say whether `cells.json` has a trial yet, and so whether it is a candidate."""
        if trial_id not in self._names and not self._candidates.get(trial_id):
            self.read_last_run()
        return trial_id in self._names or bool(self._candidates.get(trial_id))

    def copy(self, folder: TrialFolder, is_running: bool) -> None:
        """Bring one trial's runs up to date."""
        finished = folder.result_fingerprint()
        candidates: Sequence[Candidate | None] = self._candidates.get(folder.id, ())
        for candidate in candidates or [None]:
            key = candidate.key if candidate else folder.id
            found = self._runs.find("trial", key)
            # An earlier candidate stays as it is, until a cell has its trial.
            is_candidate = bool(
                candidate or (found and found.tag(CANDIDATE_TAG) and folder.id not in self._names)
            )
            contents = finished and finished + " candidate" * is_candidate
            if not (contents and self._runs.is_current("trial", key, contents)):
                self._copy(folder, key, contents, candidate, is_candidate, is_running)

    def _copy(
        self,
        folder: TrialFolder,
        key: str,
        contents: str | None,
        candidate: Candidate | None,
        is_candidate: bool,
        is_running: bool,
    ) -> None:
        result = folder.result() if contents else None
        history = folder.history()
        failure = None if result else folder.failure()
        if not (result or history or failure or is_running):
            return
        spec = folder.spec()
        name = (
            self._names.get(spec.id) or f"{spec.id[:8]} {spec.method} {spec.dataset.shape} seed={spec.seed}"
        )
        tags = {
            "trial": spec.id,
            "collection": spec.collection,
            **dict.fromkeys([CANDIDATE_TAG] * is_candidate, "true"),
        }
        tags |= source_tags(self._folder, result.provenance if result else spec.provenance)
        if candidate:
            name = candidate.place
            tags |= {
                PARENT_TAG: open_search(self._runs, candidate.search, spec.collection).id,
                CURRENT_TAG: "true",
            }

        def can_stay(run: MirroredRun) -> bool:
            """Only a pruned trial goes on in the same run. Any other that has changed was trained again."""
            goes_on = run.contents in (None, contents) or run.tag("outcome") == "pruned"
            return goes_on and bool(run.tag(CANDIDATE_TAG)) == is_candidate

        began = result.finished - result.timings.seconds if result else None
        run = self._runs.open("trial", key, name, tags, began, can_stay)
        if not run.params:
            run.log_dataset(self.dataset_of(folder))
        self._copy_history(run, spec, history, is_candidate)
        if result:
            self._copy_result(run, folder, spec, result, is_candidate)
            run.set_status("FINISHED", contents, result.finished)
        elif is_running:
            run.set_status("RUNNING")
        else:
            run.update_tags({"failure": failure} if failure else {})
            run.set_status("FAILED" if failure else "KILLED")

    def mirror_searches(self) -> None:
        """Make the current candidates those of `searches.csv`, with its figures. Others leave their searches."""
        rows = {
            (row.description.get("search"), row.description["trial"]): row
            for row in read_candidate_rows(self._folder.searches_csv)
        }
        of_search: dict[str, list[tuple[ResultRow, MirroredRun]]] = defaultdict(list)
        in_searches = set()
        for trial_id, candidates in self._candidates.items():
            for candidate in candidates:
                if run := self._runs.find("trial", candidate.key):
                    row = rows.get((candidate.search.name, trial_id)) or rows.get((None, trial_id))
                    self._copy_candidate(run, candidate, trial_id, row)
                    in_searches.add(candidate.key)
                    of_search[candidate.search.name] += [(row, run)] if row else []
        for search in self._last_run.searches:
            parent = open_search(self._runs, search, self._last_run.collection)
            describe_search(self._runs, parent, search, of_search[search.name])
        standing = {row.description["trial"] for row in self.cell_rows()}
        for key, run in self._runs.of_kind("trial").items():
            if key not in in_searches:
                self._leave_search(run, self._names.get(key), is_wanted=key in self._names or key in standing)

    def cell_rows(self) -> list[ResultRow]:
        return read_result_rows(self._folder.results_csv, self._folder.test_sets_csv)

    def _copy_candidate(
        self, run: MirroredRun, candidate: Candidate, trial_id: str, row: ResultRow | None
    ) -> None:
        search = candidate.search
        tags = {
            NAME_TAG: candidate.place[:LONGEST_NAME],
            PARENT_TAG: open_search(self._runs, search, self._last_run.collection).id,
            CURRENT_TAG: str(row is not None).lower(),
            "winner": str(search.winner == trial_id).lower(),
        }
        if row:
            tags |= {name: row.description.get(name, "") for name in ("experiment", "candidate", "reason")}
            tags["longtail.row"] = fingerprint(row.measurements)
        if run.tag(NOTE_TAG) == EARLIER_NOTE:
            tags[NOTE_TAG] = self._note(trial_id)
        if not run.has_tags(tags):
            run.log(
                metrics=[MetricPoint(*pair) for pair in row.measurements.items()] if row else [], tags=tags
            )

    def _leave_search(self, run: MirroredRun, name: str | None, is_wanted: bool) -> None:
        was_candidate = run.tag(PARENT_TAG) or run.tag(CURRENT_TAG)
        run.delete_tags([PARENT_TAG, "winner"])
        tags = {NAME_TAG: name[:LONGEST_NAME]} if name else {}
        tags |= {CURRENT_TAG: "false"} if was_candidate or not is_wanted else {}
        if run.has_own_note() and (not is_wanted or run.tag(NOTE_TAG) == EARLIER_NOTE):
            tags[NOTE_TAG] = self._note(run.tag("trial")) if is_wanted else EARLIER_NOTE
        run.update_tags(tags)

    def dataset_of(self, folder: TrialFolder) -> LoggedDataset:
        if folder.id not in self._datasets:
            images = folder.images()
            training = images[images["split"] == "train"]
            name = f"{training['label'].nunique():,} classes, {len(training):,} images"
            contents = digest("\n".join(training["digest"] + training["label"].astype(str)).encode())[:8]
            self._datasets[folder.id] = LoggedDataset(name, contents, folder.spec().images_root)
        return self._datasets[folder.id]

    def _copy_history(
        self, run: MirroredRun, spec: TrialSpec, history: list[HistoryRow], is_candidate: bool
    ) -> None:
        if 0 < len(history) <= run.steps_logged:
            return
        # A parameter cannot be changed, and those outside the id can differ from one attempt to the next.
        params = {} if run.params else spec.dotted_settings() | {"seed": spec.seed}
        points = curves(
            spec,
            history[run.steps_logged :],
            run.steps_logged + 1,
            lambda name: is_candidate and name.startswith("val_"),
        )
        run.log(
            params=params,
            metrics=[point for point in points if not (is_candidate and point.name == "test_error")],
        )
        run.steps_logged = len(history)

    def _copy_result(
        self, run: MirroredRun, folder: TrialFolder, spec: TrialSpec, result: TrialResult, is_candidate: bool
    ) -> None:
        final = {
            name: getattr(result, name)
            for name in ("epochs", "best_epoch", *TEST_FIGURES * (not is_candidate))
        }
        selected = {"val_accuracy": result.val_accuracy, **(result.val_metrics or {})}
        final["best_val_accuracy"] = result.val_accuracy
        final |= selected if is_candidate else {f"best_{name}": value for name, value in selected.items()}
        if not spec.method_info.trains_on_images:
            final |= {
                "val_accuracy": result.val_accuracy,
                "penalty": result.penalty,
                "shrinkage": result.shrinkage,
            }
        metrics = [MetricPoint(name, value) for name, value in final.items() if value is not None]
        tags = {"outcome": result.outcome, "stopped_by": folder.stopped_by(result)}
        has_model = folder.model.exists()
        run.log(
            metrics=metrics,
            tags=tags | ({NOTE_TAG: self._note(spec.id)} if has_model and run.has_own_note() else {}),
        )
        # A frozen method's folder lacks its backbone, and would not load.
        if has_model and spec.method_info.freezes_backbone:
            run.log_text(self.export_command(spec.id, "none"), EXPORT_FILE)
        elif (
            has_model
            and not self.link_model(run, folder)
            and not self.is_in_workspace
            and result.outcome != "pruned"
        ):
            run.log_folder(folder.model, "model")

    def _note(self, trial_id: str) -> str:
        return f"To get its model, run `{self.export_command(trial_id, 'none')}`."

    def export_command(self, trial_id: str, remedy: str) -> str:
        study = self._folder.study_as_run
        return export_command(str(study) if study.exists() else "STUDY", trial_id, remedy)

    def link_model(self, run: MirroredRun, folder: TrialFolder) -> bool:
        """Let a run show its trial's files, which costs no disk. Say whether that was possible."""
        return self.is_in_workspace and link_artifacts(local_folder(run.artifact_uri), folder)
