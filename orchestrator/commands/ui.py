"""`longtail ui`: MLflow's own UI on a study, for this machine only."""

import os
import socket
import sys

from orchestrator.console import say, show
from orchestrator.recording import Recorder
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from storage.fs.lock import holder
from storage.tracking.store import QUIET, Tracking
from storage.workspace.layout import Workspace


def serve_ui(study: Study, port: int) -> None:
    """Bring the record up to date from the workspace, then become the MLflow server."""
    workspace = Workspace.open(study.workspace)
    if not workspace.cells.exists():
        raise BadInput(f"Nothing has run in {workspace.place} yet. Start with `longtail run`.")
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            raise BadInput(f"Port {port} is in use. Choose another with --port.")
    own = Tracking.of(study.tracking_uri, workspace.place)
    if own and own.is_server:
        say(f"This study is recorded at {own}. What follows is a copy on this machine.")
    tracking = own if own and not own.is_server else Tracking.copy_of(workspace.place)
    running = holder(workspace.place)
    if not (running and tracking == own) and (trouble := Recorder(tracking, study.name, workspace).finish()):
        say(trouble)
    experiment = tracking.connect(study.name)[1]
    show(f"MLflow for {study.name}, until Ctrl-C:")
    show(f"http://127.0.0.1:{port}/#/experiments/{experiment}/runs?workflowType=machine_learning")
    # The store goes by the environment, since a command line would show its password to every user.
    settings = {"MLFLOW_BACKEND_STORE_URI": tracking.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
        "--no-serve-artifacts",
    ]
    artifacts = (
        ["--default-artifact-root", (tracking.folder / "mlflow-artifacts").as_uri()]
        if tracking.folder
        else []
    )
    # On the first page load, MLflow's assistant panel logs long tracebacks that do no harm.
    quiet = ["--uvicorn-opts", "--log-level critical"]
    os.execve(sys.executable, [sys.executable, *command, *artifacts, *quiet], os.environ | QUIET | settings)
