"""Copying a workspace's records into MLflow. Any step can be repeated, or cut off, without harm."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from search_spaces.config.keys import without_sections
from search_spaces.hashing import digest, fingerprint
from search_spaces.trials import TrialSpec
from storage.fs.paths import DamagedFile, StoragePath
from storage.tracking.cells_view import VIEW_TAG, cell_name, cells_view, varied_settings
from storage.tracking.runs import LoggedDataset, MetricPoint, MirroredRun, MirroredRuns
from storage.tracking.store import Tracking
from storage.workspace.layout import Workspace
from storage.workspace.records import HistoryRow, RunRecord, TrialResult
from storage.workspace.result_rows import read_result_rows
from storage.workspace.trial_folder import TrialFolder


class Mirror:
    """A connection to the study's MLflow experiment. After any error, make a new one."""

    def __init__(self, tracking: Tracking, study_name: str, workspace: Workspace) -> None:
        self._workspace = workspace
        record = workspace.record()
        # Two machines can have one path, and two copies of a workspace one id.
        owner = fingerprint([record.id if record else "", workspace.path.url])
        self._runs = MirroredRuns(*tracking.connect(study_name), None if tracking.folder else owner)
        self._cells = (workspace.latest_run() or RunRecord()).cells
        self._datasets: dict[str, LoggedDataset] = {}
        self._is_in_workspace = tracking.folder == Path(workspace.path.url)

    def copy_trial(self, folder: TrialFolder, is_running: bool) -> None:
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
        tags = {"trial": spec.id, "collection": spec.collection}
        run = self._runs.open("trial", spec.id, contents, self._name_of_trial(spec), tags)
        if not run.steps_logged:
            run.log_dataset(self._dataset_of(folder))
        self._copy_history(run, spec, history)
        if result:
            self._copy_result(run, folder, result)
            run.set_status("FINISHED", contents)
            return
        if failure:
            run.log(tags={"failure": failure})
        if is_running:
            run.set_status("RUNNING")
        else:
            run.set_status("FAILED" if failure else "KILLED")

    def _name_of_trial(self, spec: TrialSpec) -> str:
        """Name a trial after its first cell, with what differs on the grid first. A candidate has no cell."""
        for cell in self._cells:
            if spec.id in (cell.trial, *cell.folds):
                fold = [f"fold={cell.folds.index(spec.id) + 1}"] if spec.id in cell.folds else []
                return " ".join([cell.at, *fold, f"seed={spec.seed}", cell.experiment, spec.id[:8]]).strip()
        return f"{spec.id[:8]} {spec.method} {spec.dataset.shape} seed={spec.seed}"

    def _dataset_of(self, folder: TrialFolder) -> LoggedDataset:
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
        params = {} if run.has_params() else spec.dotted_settings() | {"seed": spec.seed}
        new_rows = enumerate(history[run.steps_logged :], start=run.steps_logged + 1)
        curves = [
            MetricPoint(name, value, step)
            for step, row in new_rows
            for name, value in row.values().items()
            if name != "epoch"
        ]
        run.log(params=params, metrics=curves)
        run.steps_logged = len(history)

    def _copy_result(self, run: MirroredRun, folder: TrialFolder, result: TrialResult) -> None:
        final = {
            "accuracy": result.accuracy,
            "class_accuracy": result.class_accuracy,
            "top1_error": result.top1_error,
            "epochs": result.epochs,
            "best_epoch": result.best_epoch,
            "best_val_accuracy": result.val_accuracy,
        }
        metrics = [MetricPoint(name, value) for name, value in final.items() if value is not None]
        run.log(metrics=metrics, tags={"outcome": result.outcome})
        if folder.model.exists() and not self._link_model(run, folder.model):
            run.log_folder(folder.model, "model")

    def _link_model(self, run: MirroredRun, model: StoragePath) -> bool:
        """Give MLflow hard links to a model's files, which cost no disk. Say whether that was possible."""
        if not self._is_in_workspace:
            return False
        target = Path(url2pathname(urlparse(run.artifact_uri()).path), "model")
        try:
            shutil.copytree(model.url, target, copy_function=os.link)
        except OSError:
            shutil.rmtree(target, ignore_errors=True)
            return False
        return True

    def copy_cells(self, collection_id: str) -> None:
        """Give each row of `results.csv` a light run, nested under one for its experiment."""
        tags = {"collection": collection_id}
        rows = read_result_rows(self._workspace.results_csv)
        self._runs.tag_experiment(VIEW_TAG, cells_view(rows))
        varied_in = {
            experiment: varied_settings([row for row in rows if row.experiment == experiment])
            for experiment in {row.experiment for row in rows}
        }
        for row in rows:
            key = fingerprint(without_sections(row.description, ["trial", "outcome"]))
            contents = fingerprint(row.texts)
            if self._runs.is_current("cell", key, contents):
                continue
            parent = self._runs.open("experiment", row.experiment, None, row.experiment, tags)
            parent.set_status("FINISHED")
            name = cell_name(row, varied_in[row.experiment])
            run = self._runs.open("cell", key, contents, name, tags | {"mlflow.parentRunId": parent.id})
            metrics = [MetricPoint(column, value) for column, value in row.measurements.items()]
            run.log(params=row.description, metrics=metrics)
            with suppress(DamagedFile):
                run.log_dataset(self._dataset_of(self._workspace.trial(row.texts["trial"])))
            run.set_status("FINISHED", contents)

    def copy_report(self, collection_id: str) -> None:
        """Keep one run with the latest report."""
        page = self._workspace.report_page
        if not page.exists():
            return
        contents = digest(page.read())
        if not self._runs.is_current("report", "report", contents):
            run = self._runs.open("report", "report", contents, "report", {"collection": collection_id})
            run.log_folder(self._workspace.report, None)
            run.set_status("FINISHED", contents)
