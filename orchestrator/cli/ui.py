"""`longtail ui`: MLflow's own UI on a study, for this machine only."""

import logging
import os
import socket
import sys

from orchestrator.execution.listeners.mlflow_recorder import MlflowRecorder
from orchestrator.terminal import show
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from storage.fs.lock import lock_holder
from storage.tracking.cell_runs import cells_link
from storage.tracking.search_runs import search_links
from storage.tracking.store import NO_TELEMETRY, Tracking
from storage.workspace.study_folder import StudyFolder

log = logging.getLogger("longtail.ui")

MOST_SEARCHES = 10


def serve_ui(study: Study, port: int) -> None:
    """Bring the record up to date from the workspace, then become the MLflow server."""
    folder = StudyFolder.of(study)
    workspace = folder.workspace
    last_run = folder.require_last_run()
    if last_run is None:
        raise BadInput(
            f"Nothing has run in {workspace.path} yet for {study.name}. Start with `longtail run`."
        )
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            raise BadInput(f"Port {port} is in use. Choose another with --port.")
    own_store = Tracking.of(study)
    if own_store and own_store.is_server:
        log.info("This study is recorded at %s. What follows is a copy on this machine.", own_store)
    store = own_store if own_store and not own_store.is_server else Tracking.copy_of(workspace.path)
    a_run_writes_to_it = store == own_store and lock_holder(workspace.path)
    if not a_run_writes_to_it:
        unrecorded = MlflowRecorder(store, study.name, folder).catch_up(last_run.collection)
        if unrecorded:
            raise BadInput(unrecorded)
    client, experiment_id = store.connect(study.name)
    show(f"MLflow for {study.name}, until Ctrl-C. It takes a few seconds to start:")
    show(cells_link(f"http://127.0.0.1:{port}", experiment_id))
    for name, link in sorted(search_links(client, experiment_id, last_run.searches[:MOST_SEARCHES]).items()):
        show(f"{name}: http://127.0.0.1:{port}/{link}")
    log.info("If a page opens in MLflow's GenAI view, click Model training. The browser then remembers that.")
    _become_mlflow_server(store, port)


def _become_mlflow_server(store: Tracking, port: int) -> None:
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--no-serve-artifacts"]
    if store.folder:
        command += ["--default-artifact-root", (store.folder / "mlflow-artifacts").as_uri()]
    # On the first page load, MLflow's assistant panel logs long tracebacks that do no harm.
    command += ["--uvicorn-opts", "--log-level critical"]
    # The store goes by the environment, since a command line would show its password to every user.
    settings = {"MLFLOW_BACKEND_STORE_URI": store.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, command, os.environ | NO_TELEMETRY | settings)
