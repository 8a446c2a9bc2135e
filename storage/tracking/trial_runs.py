"""An MLflow run for each trial. A search's candidates lie under a run of the search."""

from collections.abc import Sequence
from pathlib import Path

from search_spaces.hashing import digest
from search_spaces.trials import TrialSpec
from search_spaces.wording import export_command
from storage.tracking.artifact_links import link_artifacts
from storage.tracking.runs import (
    LONGEST_NAME,
    NOTE_TAG,
    PARENT_TAG,
    LoggedDataset,
    MetricPoint,
    MirroredRun,
    MirroredRuns,
    local_folder,
)
from storage.tracking.store import Tracking
from storage.workspace.records import HistoryRow, RunRecord, SearchProgress, TrialResult
from storage.workspace.study_folder import StudyFolder
from storage.workspace.trial_folder import EXPORT_FILE, TrialFolder


def curves(spec: TrialSpec, history: Sequence[HistoryRow], first_step: int = 1) -> list[MetricPoint]:
    """Turn a history into metrics. MLflow shows a metric's last value, so settings that were only tried say so."""
    prefix = "" if spec.method_info.trains_on_images else "tried_"
    return [
        MetricPoint(prefix + name, value, step)
        for step, row in enumerate(history, start=first_step)
        for name, value in row.values().items()
        if name != "epoch"
    ]


class TrialRuns:
    """Keeps each trial's run up to date."""

    def __init__(self, runs: MirroredRuns, folder: StudyFolder, tracking: Tracking) -> None:
        self._runs = runs
        self._folder = folder
        self._datasets: dict[str, LoggedDataset] = {}
        self.is_in_workspace = tracking.folder == Path(folder.workspace.path.url)
        self._read_last_run()

    def _read_last_run(self) -> None:
        """Name each trial after its first cell, with what differs on the grid first, and a candidate by its values."""
        self._last_run = self._folder.last_run() or RunRecord()
        self._names: dict[str | None, str] = {}
        for cell in reversed(self._last_run.cells):
            for fold, trial_id in enumerate((cell.trial, *cell.folds)):
                place = [cell.at, f"fold={fold}" if fold else "", f"seed={cell.seed}", cell.experiment]
                self._names[trial_id] = " ".join(filter(None, [*place, (trial_id or "")[:8]]))
        self._searches: dict[str, SearchProgress] = {}
        for search in self._last_run.searches:
            self._names |= dict(zip(search.trials, search.places, strict=False))
            self._searches |= dict.fromkeys(search.trials, search)

    def copy(self, folder: TrialFolder, is_running: bool) -> None:
        """Bring one trial's run up to date."""
        contents = folder.result_fingerprint()
        if contents and self._runs.is_current("trial", folder.id, contents):
            return
        result = folder.result() if contents else None
        history = folder.history()
        failure = None if result else folder.failure()
        if not (result or history or failure or is_running):
            return
        spec = folder.spec()
        if is_running and spec.id not in self._names:  # a search has proposed it since
            self._read_last_run()
        name = (
            self._names.get(spec.id) or f"{spec.id[:8]} {spec.method} {spec.dataset.shape} seed={spec.seed}"
        )
        tags = {"trial": spec.id, "collection": spec.collection} | self._tags_of_candidate(spec.id)
        began = result.finished - result.timings.seconds if result else None
        run = self._runs.open("trial", spec.id, contents, name, tags, began)
        if not run.steps_logged:
            run.log_dataset(self.dataset_of(folder))
        self._copy_history(run, spec, history)
        if result:
            self._copy_result(run, folder, spec, result)
            run.set_status("FINISHED", contents, result.finished)
            return
        if failure:
            run.log(tags={"failure": failure})
        if is_running:
            run.set_status("RUNNING")
        else:
            run.set_status("FAILED" if failure else "KILLED")

    def _tags_of_candidate(self, trial_id: str) -> dict[str, str]:
        search = self._searches.get(trial_id)
        if search is None:
            return {}
        name = f"search {search.name or search.experiment}"
        parent = self._runs.open("search", name, None, name, {"collection": self._last_run.collection})
        parent.set_status("FINISHED")
        return {PARENT_TAG: parent.id} | (
            {"winner": str(search.winner == trial_id).lower()} if search.winner else {}
        )

    def update_names(self) -> None:
        """Name the runs that were made before `cells.json` had their trials, and tag the searches' winners."""
        self._read_last_run()
        for trial_id, name in self._names.items():
            if trial_id and (run := self._runs.find("trial", trial_id)):
                run.update_tags(self._tags_of_candidate(trial_id) | {"mlflow.runName": name[:LONGEST_NAME]})

    def dataset_of(self, folder: TrialFolder) -> LoggedDataset:
        if folder.id not in self._datasets:
            images = folder.images()
            training = images[images["split"] == "train"]
            name = f"{training['label'].nunique():,} classes, {len(training):,} images"
            contents = digest("\n".join(training["digest"] + training["label"].astype(str)).encode())[:8]
            self._datasets[folder.id] = LoggedDataset(name, contents, folder.spec().images_root)
        return self._datasets[folder.id]

    def _copy_history(self, run: MirroredRun, spec: TrialSpec, history: list[HistoryRow]) -> None:
        if 0 < len(history) <= run.steps_logged:
            return
        # A parameter cannot be changed, and those outside the id can differ from one attempt to the next.
        params = {} if run.params else spec.dotted_settings() | {"seed": spec.seed}
        run.log(params=params, metrics=curves(spec, history[run.steps_logged :], run.steps_logged + 1))
        run.steps_logged = len(history)

    def _copy_result(
        self, run: MirroredRun, folder: TrialFolder, spec: TrialSpec, result: TrialResult
    ) -> None:
        final = {
            name: getattr(result, name)
            for name in ("accuracy", "class_accuracy", "top1_error", "epochs", "best_epoch")
        }
        final["best_val_accuracy"] = result.val_accuracy
        final |= {f"best_{name}": value for name, value in (result.val_metrics or {}).items()}
        if not spec.method_info.trains_on_images:
            final |= {
                "val_accuracy": result.val_accuracy,
                "penalty": result.penalty,
                "shrinkage": result.shrinkage,
            }
        metrics = [MetricPoint(name, value) for name, value in final.items() if value is not None]
        tags = {"outcome": result.outcome, "stopped_by": folder.stopped_by(result)}
        if not folder.model.exists():
            run.log(metrics=metrics, tags=tags)
            return
        command = self.export_command(spec.id, "none")
        run.log(metrics=metrics, tags=tags | {NOTE_TAG: f"To get its model, run `{command}`."})
        # A frozen method's folder lacks its backbone, and would not load.
        if spec.method_info.freezes_backbone:
            run.log_text(command, EXPORT_FILE)
        elif not self.link_model(run, folder) and not self.is_in_workspace:
            run.log_folder(folder.model, "model")

    def export_command(self, trial_id: str, remedy: str) -> str:
        study = self._folder.study_as_run
        return export_command(str(study) if study.exists() else "STUDY", trial_id, remedy)

    def link_model(self, run: MirroredRun, folder: TrialFolder) -> bool:
        """Let a run show its trial's files, which costs no disk. Say whether that was possible."""
        return self.is_in_workspace and link_artifacts(local_folder(run.artifact_uri), folder)
