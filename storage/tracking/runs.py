"""Longtail's runs in an MLflow experiment, found by their tags so that none is ever made twice."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from search_spaces.config.keys import as_text
from storage.fs.paths import StoragePath

KIND_TAG = "longtail.kind"
KEY_TAG = "longtail.key"
OWNER_TAG = "longtail.workspace"
# Set last, to a fingerprint of what the run was made from.
CONTENTS_TAG = "longtail.contents"
# MLflow's limits
LONGEST_NAME = 250
LONGEST_PARAM = 6000
LONGEST_TAG = 5000


class MetricPoint(NamedTuple):
    """One value of a metric."""

    name: str
    value: float
    step: int = 0


class LoggedDataset(NamedTuple):
    """What a run trained on, for MLflow's Dataset column."""

    name: str
    digest: str
    source: str


def log_folder(client: Any, run_id: str, folder: StoragePath, name: str | None) -> None:
    """Upload a folder, from a disk or a bucket, as a run's artifacts."""
    if folder.local:
        client.log_artifacts(run_id, folder.url, name)
        return
    with tempfile.TemporaryDirectory() as copy:
        folder.copy_into(StoragePath(copy))
        client.log_artifacts(run_id, copy, name)


class MirroredRun:
    """One MLflow run, and what has been sent to it."""

    def __init__(self, client: Any, info: Any, contents: str | None = None) -> None:
        self._client = client
        self._start_time: int = info.start_time
        self._status: str = info.status
        self.id: str = info.run_id
        self.contents = contents
        self.steps_logged = 0

    def has_params(self) -> bool:
        return bool(self._client.get_run(self.id).data.params)

    def artifact_uri(self) -> str:
        return str(self._client.get_run(self.id).info.artifact_uri)

    def log(
        self,
        params: Mapping[str, Any] | None = None,
        metrics: Sequence[MetricPoint] = (),
        tags: Mapping[str, str] | None = None,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        given = {key: value for key, value in (params or {}).items() if value is not None}
        self._client.log_batch(
            self.id,
            # MLflow drops a repeated value only if its time is the same too, so the time follows from the step.
            metrics=[
                Metric(name, float(value), self._start_time + step, step) for name, value, step in metrics
            ],
            params=[Param(key, as_text(value)[:LONGEST_PARAM]) for key, value in given.items()],
            tags=[RunTag(key, value[:LONGEST_TAG]) for key, value in (tags or {}).items()],
        )

    def log_dataset(self, dataset: LoggedDataset) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        source = json.dumps({"uri": dataset.source})
        entity = Dataset(dataset.name[:LONGEST_NAME], dataset.digest, "local", source)
        self._client.log_inputs(
            self.id, [DatasetInput(entity, [InputTag("mlflow.data.context", "training")])]
        )

    def log_folder(self, folder: StoragePath, name: str | None) -> None:
        log_folder(self._client, self.id, folder, name)

    def set_status(self, status: str, contents: str | None = None) -> None:
        if status != self._status and status == "RUNNING":
            self._client.update_run(self.id, status=status)
        elif status != self._status:
            self._client.set_terminated(self.id, status=status)
        if contents:
            self._client.set_tag(self.id, CONTENTS_TAG, contents)
        self._status = status
        self.contents = contents


class MirroredRuns:
    """One workspace's runs in an experiment, by their kind and key.

    On a server, other workspaces' studies may have the same name. Their runs lack our `owner` tag, and are never
    changed. With no owner, the store is the workspace's own, and so are all its runs.
    """

    def __init__(self, client: Any, experiment_id: str, owner: str | None) -> None:
        self._client = client
        self._experiment_id = experiment_id
        self._owner = owner
        self._runs: dict[tuple[str, str], MirroredRun] = {}
        self._in_others_runs: set[tuple[str, str, str | None]] = set()
        for run in self._search():
            tags = run.data.tags
            if KEY_TAG not in tags:
                continue
            key = (tags[KIND_TAG], tags[KEY_TAG])
            if owner and tags.get(OWNER_TAG) != owner:
                self._in_others_runs.add((*key, tags.get(CONTENTS_TAG)))
            elif key in self._runs:
                client.delete_run(run.info.run_id)  # a request that timed out, but went through
            else:
                self._runs[key] = MirroredRun(client, run.info, tags.get(CONTENTS_TAG))

    def _search(self) -> list[Any]:
        page = self._client.search_runs([self._experiment_id], max_results=1000)
        runs = list(page)
        while page.token:
            page = self._client.search_runs([self._experiment_id], max_results=1000, page_token=page.token)
            runs += page
        return runs

    def tag_experiment(self, key: str, value: str) -> None:
        self._client.set_experiment_tag(self._experiment_id, key, value)

    def is_current(self, kind: str, key: str, contents: str) -> bool:
        """Say whether a run has these contents: ours, or one from before the workspace was moved or upgraded."""
        run = self._runs.get((kind, key))
        return run.contents == contents if run else (kind, key, contents) in self._in_others_runs

    def open(
        self, kind: str, key: str, contents: str | None, name: str, tags: Mapping[str, str]
    ) -> MirroredRun:
        """Find or make a run. One that was completed with other contents is out of date, and is replaced."""
        run = self._runs.get((kind, key))
        if run and run.contents in (None, contents):
            return run
        if run:
            self._client.delete_run(run.id)
        all_tags = {KIND_TAG: kind, KEY_TAG: key, OWNER_TAG: self._owner or "", **tags}
        created = self._client.create_run(self._experiment_id, tags=all_tags, run_name=name[:LONGEST_NAME])
        self._runs[kind, key] = MirroredRun(self._client, created.info)
        return self._runs[kind, key]
