"""Longtail's runs in an MLflow experiment, found by their tags so that none is ever made twice."""

import json
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlparse
from urllib.request import url2pathname

from search_spaces.config.keys import as_text
from search_spaces.hashing import fingerprint
from storage.fs.paths import StoragePath
from storage.progress import ProgressCallback
from storage.tracking.store import SERVER_SCHEMES, time_for_uploads

KIND_TAG = "longtail.kind"
KEY_TAG = "longtail.key"
OWNER_TAG = "longtail.workspace"
# Set last, to a fingerprint of what the run was made from.
CONTENTS_TAG = "longtail.contents"
PARENT_TAG = "mlflow.parentRunId"
NOTE_TAG = "mlflow.note.content"
NAME_TAG = "mlflow.runName"
CURRENT_TAG = "current"
# Any other tag is a user's, and follows a run that has to be replaced.
OWN_TAGS = re.compile(
    r"(mlflow|longtail)\..*|current|collection|trial|winner|outcome|stopped_by|reason|failure|learning|caveat|"
    "superseded|experiment|candidate"
)
# Without this in an address, MLflow shows its view for language models.
TRAINING_VIEW = "workflowType=machine_learning"
EARLIER_NOTE = "This is from an earlier run. The study no longer has it."
OWN_NOTES = ("To get its model", "This cell's trial is")
NOTE_HASH_TAG = "longtail.note"
# Requests to a server mostly wait. A database in a file takes one writer at a time.
SERVER_THREADS = 8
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
    with tempfile.TemporaryDirectory() as copy, time_for_uploads():
        if not folder.local:
            folder.copy_into(StoragePath(copy))
        client.log_artifacts(run_id, folder.url if folder.local else copy, name)


def run_link(experiment_id: str, run_id: str) -> str:
    """Give a run's address within MLflow's page."""
    return f"#/experiments/{experiment_id}/runs/{run_id}?{TRAINING_VIEW}"


def local_folder(artifact_uri: str) -> Path:
    """Give the path of a `file:` address."""
    return Path(url2pathname(urlparse(artifact_uri).path))


class MirroredRun:
    """One MLflow run, and what has been sent to it."""

    def __init__(self, client: Any, run: Any) -> None:
        self._client = client
        self._start_time: int = run.info.start_time
        self._logged_at = 0
        self._status: str = run.info.status
        self._tags: dict[str, str] = dict(run.data.tags)
        self.id: str = run.info.run_id
        self.artifact_uri: str = run.info.artifact_uri
        self.params: dict[str, str] = dict(run.data.params)
        self.metrics: set[str] = set(run.data.metrics)
        self.steps_logged = 0

    @property
    def contents(self) -> str | None:
        return self._tags.get(CONTENTS_TAG)

    def tag(self, name: str) -> str:
        return self._tags.get(name, "")

    def has_tags(self, tags: Mapping[str, str]) -> bool:
        return all(self.tag(name) == value[:LONGEST_TAG] for name, value in tags.items())

    def has_own_note(self) -> bool:
        """Say whether its description is still Longtail's, and not one that a user has written."""
        note = self.tag(NOTE_TAG)
        written = self.tag(NOTE_HASH_TAG)  # release 0.3 kept none
        return not note or (written == fingerprint(note) if written else note.startswith(OWN_NOTES))

    def users_tags(self) -> dict[str, str]:
        tags = {name: value for name, value in self._tags.items() if not OWN_TAGS.fullmatch(name)}
        return tags if self.has_own_note() else tags | {NOTE_TAG: self.tag(NOTE_TAG), NOTE_HASH_TAG: "none"}

    def delete_tags(self, names: Iterable[str]) -> None:
        for name in names:
            if self._tags.pop(name, None) is not None:
                self._client.delete_tag(self.id, name)

    def log(
        self,
        params: Mapping[str, Any] | None = None,
        metrics: Sequence[MetricPoint] = (),
        tags: Mapping[str, str] | None = None,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        given = {
            key: as_text(value)[:LONGEST_PARAM] for key, value in (params or {}).items() if value is not None
        }
        tags = {key: value[:LONGEST_TAG] for key, value in (tags or {}).items()}
        if NOTE_TAG in tags:
            note = tags.pop(NOTE_TAG)
            tags |= {NOTE_TAG: note, NOTE_HASH_TAG: fingerprint(note)} if self.has_own_note() else {}
        # MLflow drops a repeated point of a curve only if its time is the same too. Of others, the latest counts.
        now = self._logged_at = max(self._logged_at + 1, round(1000 * time.time()))
        self._client.log_batch(
            self.id,
            metrics=[
                Metric(name, float(value), self._start_time + step if step else now, step)
                for name, value, step in metrics
            ],
            params=[Param(key, value) for key, value in given.items()],
            tags=[RunTag(key, value) for key, value in tags.items()],
        )
        self.params |= given
        self.metrics |= {point.name for point in metrics}
        self._tags |= tags

    def update_tags(self, tags: Mapping[str, str]) -> None:
        if changed := {key: value for key, value in tags.items() if self.tag(key) != value}:
            self.log(tags=changed)

    def log_text(self, text: str, name: str) -> None:
        self._client.log_text(self.id, f"{text}\n", name)

    def log_dataset(self, dataset: LoggedDataset) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        source = json.dumps({"uri": dataset.source})
        entity = Dataset(dataset.name[:LONGEST_NAME], dataset.digest, "local", source)
        self._client.log_inputs(
            self.id, [DatasetInput(entity, [InputTag("mlflow.data.context", "training")])]
        )

    def log_folder(self, folder: StoragePath, name: str | None) -> None:
        log_folder(self._client, self.id, folder, name)

    def delete(self) -> None:
        """Delete it, and its link to a trial's files, which `mlflow gc` would stop at."""
        self._client.delete_run(self.id)
        if self.artifact_uri.startswith("file:") and (folder := local_folder(self.artifact_uri)).is_symlink():
            folder.unlink()

    def set_status(self, status: str, contents: str | None = None, ended: float | None = None) -> None:
        if status != self._status and status == "RUNNING":
            self._client.update_run(self.id, status=status)
        elif status != self._status:
            end_time = _milliseconds(ended)  # a short trial can end before its run has been made
            self._client.set_terminated(self.id, status, end_time and max(end_time, self._start_time))
        if contents:
            self._client.set_tag(self.id, CONTENTS_TAG, contents)
            self._tags[CONTENTS_TAG] = contents
        self._status = status


def _milliseconds(seconds: float | None) -> int | None:
    return round(1000 * seconds) if seconds and seconds > 0 else None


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
                self._runs[key] = MirroredRun(client, run)

    def _search(self) -> list[Any]:
        page = self._client.search_runs([self._experiment_id], max_results=1000)
        runs = list(page)
        while page.token:
            page = self._client.search_runs([self._experiment_id], max_results=1000, page_token=page.token)
            runs += page
        return runs

    def tag_experiment(self, key: str, value: str) -> None:
        self._client.set_experiment_tag(self._experiment_id, key, value)

    def find(self, kind: str, key: str) -> MirroredRun | None:
        return self._runs.get((kind, key))

    def link_to(self, run: MirroredRun) -> str:
        return run_link(self._experiment_id, run.id)

    def of_kind(self, kind: str) -> dict[str, MirroredRun]:
        return {key: run for (own_kind, key), run in self._runs.items() if own_kind == kind}

    def give_key(self, kind: str, old: str, new: str) -> None:
        self._runs[kind, new] = self._runs.pop((kind, old))
        self._runs[kind, new].update_tags({KEY_TAG: new})

    def for_each(self, copy: Callable[[str], None], keys: Sequence[str], progress: ProgressCallback) -> None:
        """Make many runs, several at once where the store allows."""
        is_server = self._client.tracking_uri.startswith(SERVER_SCHEMES)
        pool = ThreadPoolExecutor(SERVER_THREADS if is_server else 1)
        try:
            for done, _ in enumerate(pool.map(copy, keys), start=1):
                progress(done, len(keys))
        finally:
            pool.shutdown(cancel_futures=True)

    def is_current(self, kind: str, key: str, contents: str) -> bool:
        """Say whether a run has these contents: ours, or one from before the workspace was moved or upgraded."""
        run = self._runs.get((kind, key))
        return run.contents == contents if run else (kind, key, contents) in self._in_others_runs

    def open(
        self,
        kind: str,
        key: str,
        name: str,
        tags: Mapping[str, str],
        began: float | None = None,
        can_stay: Callable[[MirroredRun], bool] = lambda run: True,
    ) -> MirroredRun:
        """Find or make a run. MLflow takes back no parameter or metric, so one that cannot stay is replaced."""
        run = self._runs.get((kind, key))
        if run and can_stay(run):
            return run
        if run:
            run.delete()
        all_tags = {
            KIND_TAG: kind,
            KEY_TAG: key,
            OWNER_TAG: self._owner or "",
            **tags,
            **(run.users_tags() if run else {}),
        }
        created = self._client.create_run(
            self._experiment_id, _milliseconds(began), all_tags, name[:LONGEST_NAME]
        )
        self._runs[kind, key] = MirroredRun(self._client, created)
        return self._runs[kind, key]
