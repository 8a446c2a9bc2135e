"""Starting or joining Ray, quietly, and without any connection that the user did not ask for."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import psutil

from orchestrator.execution.ray.private_api import (
    forget_auth_token,
    without_cloud_lookup,
    without_dashboard,
    without_unused_services,
)
from orchestrator.execution.ray.reaper import reaping
from orchestrator.packages import PACKAGES, own_folder
from orchestrator.terminal import error_console, keeping_error_console
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from storage.fs.paths import user_cache
from storage.machine import memory_limit, usable_cores
from storage.workspace.layout import Workspace

LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_V2_ENABLED": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}
# A socket's path may have 103 bytes on macOS, and Ray adds up to 68 to this folder's.
LONGEST_RAY_FOLDER = 35
OBJECT_STORE_BYTES = 256 << 20  # images travel through the workspace, not through Ray


def ray_log_file(workspace: Workspace) -> Path:
    """Say where Ray's own output goes. It must be on this machine."""
    if workspace.path.local:
        return Path(workspace.logs.url) / "ray.log"
    return user_cache() / "logs" / fingerprint(workspace.path.url) / "ray.log"


def free_port() -> int:
    """Return a port that nothing on 127.0.0.1 listens on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    """Set some variables for a while, leaving all others alone."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def cluster_address(address: str | None) -> str | None:
    """Name the Ray that a run will join, if any: the user's choice, a Ray job's cluster, or this process's own."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return address or "auto"
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


def _bypassing_proxy(*hosts: str) -> dict[str, str]:
    """Give variables that keep requests to these hosts and this machine, with Ray's token, from an HTTP proxy."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if listed == "*":
        return {}
    joined = ",".join(dict.fromkeys(filter(None, [*listed.split(","), "127.0.0.1", "localhost", *hosts])))
    return {"no_proxy": joined, "NO_PROXY": joined}


def _bypassing_proxy_for_head() -> dict[str, str]:
    import ray

    return _bypassing_proxy(ray.get_runtime_context().gcs_address.rpartition(":")[0])


def set_up_worker() -> None:
    """Run in each worker process of a joined cluster, since Ray Train's controller asks the head's dashboard."""
    os.environ.update(_bypassing_proxy_for_head())


@contextmanager
def ray_session(address: str | None, log_file: Path | None, for_ray_train: bool = True) -> Iterator[bool]:
    """Use this process's Ray, or the one at `address`, or start one on 127.0.0.1. Yield whether it was joined."""
    address = cluster_address(address)
    with ExitStack() as stack:
        own_variables = RAY_ENVIRONMENT | _bypassing_proxy() | ({} if address else LOOPBACK_ENVIRONMENT)
        stack.enter_context(environment(own_variables))
        import ray
        import ray.tune

        if log_file:
            stack.enter_context(_redirecting_output(log_file))
        if not ray.is_initialized():
            forget_auth_token()
            stack.callback(forget_auth_token)
            stack.callback(ray.shutdown)
            # Ray puts the current folder first on its workers' path, where a user's file could hide a module.
            empty_folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="longtail-"))
            with chdir(empty_folder), _keeping_sigterm_handler():
                if address:
                    join_cluster(address)
                else:
                    _start_local_ray(stack, for_ray_train)
        stack.enter_context(environment(_bypassing_proxy_for_head()))
        yield address is not None


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Take back SIGTERM from Ray, so that a run still frees its lock."""
    ours = signal.getsignal(signal.SIGTERM)
    yield
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, ours)


def _folder_for_sockets() -> str:
    """Choose where Ray keeps its session. A socket's path is short, and a Slurm job's TMPDIR is often too long."""
    wanted = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    return wanted if len(os.fsencode(wanted)) <= LONGEST_RAY_FOLDER else "/tmp"


def _start_local_ray(stack: ExitStack, for_ray_train: bool) -> None:
    import ray

    port = free_port()
    own_environment = {
        # Without this, Ray Train's questions could go to another Ray on this machine.
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}",
        # Else Ray makes a token of its own, leaves it in the home folder, and says so past our log.
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }
    stack.enter_context(environment(own_environment | {"RAY_TMPDIR": _folder_for_sockets()}))
    marker = stack.enter_context(reaping())
    stack.callback(ray.shutdown)  # before the reaper has anything to do
    dashboard = nullcontext() if for_ray_train else without_dashboard()
    with environment(marker), without_cloud_lookup(), without_unused_services(), dashboard:
        ray.init(
            "local",
            num_cpus=usable_cores(),
            # Ray reads only the root cgroup's limit, and so not a Slurm job's.
            _memory=int(min(psutil.virtual_memory().available, memory_limit())),
            include_dashboard=False,
            dashboard_port=port,
            object_store_memory=OBJECT_STORE_BYTES,
            log_to_driver=False,
            configure_logging=False,
        )


def join_cluster(address: str) -> None:
    """Connect to a cluster, and send it our code."""
    import ray

    if "://" in address:
        raise BadInput(
            f"--address {address}: give the head's host:port, or auto, from a machine in the cluster. "
            "From outside it, use `ray job submit`."
        )
    host, _, port = address.rpartition(":")
    code = [str(own_folder(name)) for name in PACKAGES]
    runtime_env = {
        "py_modules": code,
        "env_vars": RAY_ENVIRONMENT,
        "excludes": ["__pycache__"],
        "worker_process_setup_hook": f"{__name__}.{set_up_worker.__name__}",
    }
    try:
        if address != "auto":  # Ray itself would go on trying for many minutes
            socket.create_connection((host, int(port)), timeout=10).close()
        ray.init(address, runtime_env=runtime_env, log_to_driver=False, configure_logging=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        if "Version mismatch" in str(error):
            versions = " ".join(str(error).split())
            raise BadInput(
                f"The cluster at {address} runs another Ray or Python than this. Use the same on both. {versions}"
            ) from None
        raise BadInput(f"No Ray cluster can be joined at {address}: {error}") from None
    # Each node unpacks a job's folder anew. Where nodes share a disk, that folder is ours: let them finish.
    ready = [on_node(node, lambda: None).remote() for node in ray.nodes() if node["Alive"]]
    ray.wait(ready, num_returns=len(ready), timeout=60)


def on_node(node: dict[str, Any], function: Callable[..., Any], own_process: bool = False) -> Any:
    """Make a task that runs on this node, however busy it is."""
    import ray

    label = {"ray.io/node-id": node["NodeID"]}
    return ray.remote(num_cpus=0, label_selector=label, max_calls=1 if own_process else 0)(function)


@contextmanager
def _redirecting_output(log_file: Path) -> Iterator[None]:
    """Send all that Ray prints or logs to a file."""
    log_file.parent.mkdir(parents=True, exist_ok=True)
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train")]
    handlers_before = [logger.handlers for logger in loggers]
    with (
        keeping_error_console(error_console()),
        log_file.open("a", encoding="utf-8", buffering=1) as file,
        redirect_stdout(file),
        redirect_stderr(file),
    ):
        for logger in loggers:
            logger.handlers = [logging.StreamHandler(file)]
        try:
            yield
        finally:
            for logger, handlers in zip(loggers, handlers_before, strict=True):
                logger.handlers = handlers
