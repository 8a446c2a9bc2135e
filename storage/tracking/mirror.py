"""Copying a workspace's record into MLflow. Any step can be repeated, or cut off, without harm."""

import csv
import io
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import pandas as pd

from search_spaces.config.keys import as_text
from search_spaces.hashing import digest, fingerprint
from storage.fs.paths import StoragePath
from storage.fs.tables import unprotect
from storage.tracking.store import Tracking
from storage.workspace.layout import TrialFolder, Workspace

FINAL_METRICS = ("accuracy", "class_accuracy", "top1_error", "epochs", "best_epoch")
NAMED_SIZES = ("classes", "images", "head_images", "tail_images", "top_images")


@dataclass
class _Run:
    id: str
    began: int
    status: str
    contents: str | None
    steps: int = 0


class Mirror:
    """A connection to the study's MLflow experiment. After any error, make a new one."""

    def __init__(self, tracking: Tracking, study_name: str, workspace: Workspace) -> None:
        self.workspace, self._beside_workspace = workspace, tracking.folder == Path(workspace.place.url)
        self.client, self.experiment = tracking.connect(study_name)
        self._runs: dict[tuple[str, str], _Run] = {}
        token = None
        while True:
            page = self.client.search_runs([self.experiment], max_results=1000, page_token=token)
            for run in page:
                tags, info = run.data.tags, run.info
                if "longtail.key" in tags:
                    known = _Run(info.run_id, info.start_time, info.status, tags.get("longtail.contents"))
                    if (
                        self._runs.setdefault((tags["longtail.kind"], tags["longtail.key"]), known)
                        is not known
                    ):
                        self.client.delete_run(info.run_id)  # a request that timed out but went through
            if not (token := page.token):
                break

    def _open(self, kind: str, key: str, contents: str | None, name: str, tags: Mapping[str, str]) -> _Run:
        """Find or make a run. One that was completed with other contents is out of date, and is replaced."""
        run = self._runs.get((kind, key))
        if run and run.contents not in (None, contents):
            self.client.delete_run(run.id)
            run = None
        if run is None:
            tags = {"longtail.kind": kind, "longtail.key": key, **tags}
            info = self.client.create_run(self.experiment, tags=tags, run_name=name[:250]).info
            run = self._runs[kind, key] = _Run(info.run_id, info.start_time, info.status, None)
        return run

    def _is_current(self, kind: str, key: str, contents: str) -> bool:
        return (kind, key) in self._runs and self._runs[kind, key].contents == contents

    def _log(
        self,
        run: _Run,
        params: Mapping[str, Any],
        metrics: list[tuple[str, float, int]],
        tags: Mapping[str, str],
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        self.client.log_batch(
            run.id,
            # MLflow drops a repeated value only if its time is the same too.
            metrics=[Metric(name, float(value), run.began + step, step) for name, value, step in metrics],
            params=[Param(key, as_text(value)[:6000]) for key, value in params.items() if value is not None],
            tags=[RunTag(key, value[:5000]) for key, value in tags.items()],
        )

    def _set_status(self, run: _Run, status: str, contents: str | None = None) -> None:
        if status != run.status:
            (self.client.update_run if status == "RUNNING" else self.client.set_terminated)(
                run.id, status=status
            )
        if contents:
            self.client.set_tag(run.id, "longtail.contents", contents)
        run.status, run.contents = status, contents

    def _log_folder(self, run: _Run, folder: StoragePath, name: str | None) -> None:
        if self._beside_workspace and name:
            with suppress(OSError):  # a second name for each file costs no disk, where the disk can do that
                target = url2pathname(urlparse(self.client.get_run(run.id).info.artifact_uri).path)
                shutil.copytree(folder.url, Path(target, name), copy_function=os.link)
                return None
            shutil.rmtree(Path(target, name), ignore_errors=True)
        if folder.local:
            return self.client.log_artifacts(run.id, folder.url, name)
        with tempfile.TemporaryDirectory() as copy:
            folder.copy_into(StoragePath(copy))
            return self.client.log_artifacts(run.id, copy, name)

    def trial(self, folder: TrialFolder, running: bool) -> None:
        """Bring one trial's run up to date."""
        result = folder.result()
        contents = fingerprint(result) if result else None
        if contents and self._is_current("trial", folder.id, contents):
            return
        history, failure = folder.history(), None if result else folder.failure()
        if not (result or history or failure or running):
            return
        spec = folder.spec()
        sizes = "".join(f" {key}={size}" for key in NAMED_SIZES if (size := getattr(spec.dataset, key)))
        name = f"{spec.method} {spec.dataset.shape}{sizes} seed={spec.seed} {spec.id[:8]}"
        run = self._open("trial", spec.id, contents, name, {"trial": spec.id, "collection": spec.collection})
        if run.steps < len(history) or not run.steps:
            # A parameter cannot be changed, and those outside the id can differ from one attempt to the next.
            logged = self.client.get_run(run.id).data.params
            curves = [
                (name, value, step)
                for step, row in enumerate(history[run.steps :], run.steps + 1)
                for name, value in row.items()
                if name != "epoch"
            ]
            self._log(run, {} if logged else spec.settings() | {"seed": spec.seed}, curves, {})
            run.steps = len(history)
        if not result:
            if failure:
                self._log(run, {}, [], {"failure": failure})
            self._set_status(run, "RUNNING" if running else "FAILED" if failure else "KILLED")
            return
        final = {name: result.get(name) for name in FINAL_METRICS} | {
            "best_val_accuracy": result.get("val_accuracy")
        }
        metrics = [(name, value, 0) for name, value in final.items() if value is not None]
        self._log(run, {}, metrics, {"outcome": result["outcome"]})
        if folder.model.exists():
            self._log_folder(run, folder.model, "model")
        self._set_status(run, "FINISHED", contents)

    def cells(self, collection: str) -> None:
        """Give each row of `results.csv` a light run, nested under one for its experiment."""
        file = self.workspace.report / "results.csv"
        rows = list(csv.DictReader(io.StringIO(file.read().decode()))) if file.exists() else []
        for row in rows:
            row = {
                key: value
                for key, value in zip(row, unprotect(pd.Series(row.values())), strict=True)
                if value
            }
            names = list(rows[0])
            measured = {name: float(row[name]) for name in names[names.index("classes") :] if name in row}
            params = {name: value for name, value in row.items() if name not in measured}
            key = fingerprint(
                {name: value for name, value in params.items() if name not in ("trial", "outcome")}
            )
            if self._is_current("cell", key, fingerprint(row)):
                continue
            experiment, tags = row["experiment"], {"collection": collection}
            parent = self._open("experiment", experiment, None, experiment, tags)
            self._set_status(parent, "FINISHED")
            name = f"{experiment} {row['method']} {row['classes']} classes {row['train_images']} images"
            run = self._open("cell", key, fingerprint(row), name, tags | {"mlflow.parentRunId": parent.id})
            self._log(run, params, [(name, value, 0) for name, value in measured.items()], {})
            self._set_status(run, "FINISHED", fingerprint(row))

    def report(self, collection: str) -> None:
        """Keep one run with the latest report."""
        page = self.workspace.report / "index.html"
        if page.exists() and not self._is_current("report", "report", contents := digest(page.read())):
            run = self._open("report", "report", contents, "report", {"collection": collection})
            self._log_folder(run, self.workspace.report, None)
            self._set_status(run, "FINISHED", contents)
