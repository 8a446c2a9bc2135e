"""Reaching MLflow: where a study's record lives, and a client that fails fast."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from storage.fs.paths import StoragePath, redact, resolve_path, user_cache

# Without this, MLflow's UI takes an experiment to be about language models.
KIND_TAG = "mlflow.experimentKind"
MODEL_TRAINING = "custom_model_development"
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# MLflow's own retries stall each call to a dead server for minutes. The mirror simply tries again later.
FAIL_FAST = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
UPLOAD_SECONDS = "1800"
SERVER_SCHEMES = ("http://", "https://", "databricks")
SQLITE = "sqlite:///"
ARTIFACTS = "mlflow-artifacts"
NOT_JSON = "not in a valid JSON format"  # MLflow gives this error no code of its own
SET_CREDENTIALS = "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."


def follow_move(client: Any, experiment: Any, artifacts: str) -> None:
    """Register the models again at their new place, and set the experiment aside for one that the mirror fills."""
    old = experiment.artifact_location
    for model in client.search_registered_models(max_results=1000):
        versions = [version for version in client.search_model_versions() if version.name == model.name]
        if any(version.source.startswith(old) for version in versions):
            _register_again(client, client.get_registered_model(model.name), versions, old, artifacts)
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    moved = time.strftime("%Y-%m-%d %H:%M:%S")
    client.rename_experiment(experiment.experiment_id, f"{experiment.name} (before the move of {moved})")


def _register_again(client: Any, model: Any, versions: list[Any], old: str, new: str) -> None:
    """Make a copy with the same numbers, tags and aliases, and only then put it in the model's place."""
    copy = f"{model.name} {time.time_ns()}"
    client.create_registered_model(copy, model.tags, model.description)
    by_number = {int(version.version): version for version in versions}
    for number in range(1, max(by_number) + 1):
        version = by_number.get(number)
        if version is None:  # it was deleted, and later ones must keep their numbers
            client.delete_model_version(copy, client.create_model_version(copy, new).version)
            continue
        source = version.source.replace(old, new, 1)
        client.create_model_version(
            copy, source, version.run_id, version.tags, description=version.description
        )
    for alias, number in model.aliases.items():
        client.set_registered_model_alias(copy, alias, number)
    client.delete_registered_model(model.name)
    client.rename_registered_model(copy, model.name)


@dataclass(frozen=True)
class Tracking:
    """An MLflow store. `folder` is set if it is Longtail's own SQLite database there.

    A database has no server to keep its artifacts, and MLflow would put them under the current folder.
    """

    uri: str
    folder: Path | None = None
    artifacts: str | None = None

    @classmethod
    def in_folder(cls, folder: Path) -> "Tracking":
        return cls(_sqlite_uri((folder / "mlflow.db").as_posix()), folder, (folder / ARTIFACTS).as_uri())

    @classmethod
    def of(cls, study: Study) -> "Tracking | None":
        """Choose the store. A bucket has none by default, since SQLite cannot live in one."""
        workspace = StoragePath(study.workspace)
        uri = study.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:
            return cls.in_folder(Path(workspace.url)) if workspace.local else None
        if uri.startswith(SERVER_SCHEMES):
            return cls(uri)
        folder = workspace
        if uri.startswith(SQLITE):
            path, mark, query = uri.removeprefix(SQLITE).partition("?")
            file = StoragePath(resolve_path(unquote(path), study.folder if study.tracking_uri else "."))
            if not file.local:
                raise BadInput(f"tracking_uri: SQLite cannot live at {file}. Give a server, or a full path.")
            uri, folder = _sqlite_uri(file.url) + mark + query, file.parent
        artifacts = folder / ARTIFACTS
        return cls(uri, artifacts=Path(artifacts.url).as_uri() if artifacts.local else artifacts.url)

    @classmethod
    def copy_of(cls, workspace: StoragePath) -> "Tracking":
        """Return the store on this machine that a bucket's record is rebuilt into."""
        return cls.in_folder(user_cache() / "mlflow" / fingerprint(workspace.url))

    def __str__(self) -> str:
        return redact(self.uri)

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(SERVER_SCHEMES)

    def experiment_name(self, study_name: str) -> str:
        """Databricks keeps experiments at paths in its workspace, and refuses any other name."""
        needs_path = self.uri.startswith("databricks") and not study_name.startswith("/")
        return f"/Shared/{study_name}" if needs_path else study_name

    def _client(self) -> Any:
        """On Databricks, leave the registry to MLflow, whose default is Unity Catalog."""
        return import_mlflow().MlflowClient(self.uri, None if self.uri.startswith("databricks") else self.uri)

    def connect(self, study_name: str) -> tuple[Any, str]:
        """Return a client, and the id of the experiment that has the study's name."""
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
        client = self._client()
        experiment = client.get_experiment_by_name(self.experiment_name(study_name))
        if experiment and self.folder and self.artifacts and experiment.artifact_location != self.artifacts:
            follow_move(client, experiment, self.artifacts)
            experiment = None
        if experiment is None:
            return client, client.create_experiment(
                self.experiment_name(study_name), self.artifacts, {KIND_TAG: MODEL_TRAINING}
            )
        if experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)
        if KIND_TAG not in experiment.tags:
            client.set_experiment_tag(experiment.experiment_id, KIND_TAG, MODEL_TRAINING)
        return client, experiment.experiment_id

    def check_access(self, study_name: str) -> None:
        """Refuse a store that cannot work. One that is only down is no reason not to train."""
        if ("://" not in self.uri and not self.is_server) or self.uri.startswith("file:"):
            raise BadInput(
                f"tracking_uri: {self} is no MLflow store. Give http://host:port or sqlite:///file.db."
            )
        if not self.is_server:
            return
        client = self._client()
        try:
            experiment = client.get_experiment_by_name(self.experiment_name(study_name))
            is_mlflow = experiment is None or bool(experiment.experiment_id)
        except Exception as error:
            if status_of_refusal(error) in (401, 403):
                raise BadInput(
                    f"The MLflow server {self} rejects our credentials or this host name. {SET_CREDENTIALS}"
                ) from None
            is_foreign_json = "error_code" not in getattr(error, "json", ["error_code"])
            is_mlflow = not (
                status_of_refusal(error) in (404, 405) or is_foreign_json or NOT_JSON in str(error)
            )
        if not is_mlflow:
            raise BadInput(
                f"tracking_uri: {self} answers, but not as MLflow does. Its path may be wrong: give the address of "
                f"MLflow's own page, up to the #. Or it is a login page. {SET_CREDENTIALS}"
            )


def _sqlite_uri(path: str) -> str:
    return SQLITE + path.replace("%", "%25").replace("?", "%3F")


def status_of_refusal(error: Exception) -> int | None:
    """Give the HTTP status with which a server turned a request down. One that did not answer gave none."""
    status = error.get_http_status_code() if isinstance(error, import_mlflow().MlflowException) else 0
    return status if 400 <= status < 500 else None


@contextmanager
def time_for_uploads() -> Iterator[None]:
    """MLflow's timeout covers an upload too, and ours is meant for a server that is down. A user's own stays."""
    before = os.environ[TIMEOUT_VARIABLE]
    os.environ[TIMEOUT_VARIABLE] = UPLOAD_SECONDS if before == FAIL_FAST[TIMEOUT_VARIABLE] else before
    try:
        yield
    finally:
        os.environ[TIMEOUT_VARIABLE] = before


def import_mlflow() -> Any:
    """Import MLflow with its telemetry off."""
    for name, value in FAIL_FAST.items():
        os.environ.setdefault(name, value)
    os.environ.update(NO_TELEMETRY)
    import mlflow

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return mlflow
