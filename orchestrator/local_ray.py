"""Starting or joining Ray, quietly, and without any connection that the user did not ask for."""

import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from orchestrator.reaper import reaping
from search_spaces.errors import BadInput

PACKAGES = ("orchestrator", "search_spaces", "storage", "trainables")
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_V2_ENABLED": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # the workspace is the only state that matters
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # the agenda decides how many
}


@contextmanager
def without_cloud_lookup(modules: str = "StateHead") -> Iterator[None]:
    """Keep a Ray that starts here from asking the cloud metadata addresses where it runs.

    The dashboard's usage module does that even with usage statistics off, and Ray has no switch for it.
    So the dashboard starts with only the modules named; Ray Train needs `StateHead` to free its CPUs.
    """
    from ray._private import ray_constants, services

    start = services.start_ray_process

    def start_with_fewer_modules(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [word for word in command if not word.startswith("--modules-to-load")]
            command.append(f"--modules-to-load={modules}")
        return start(command, process_type, *args, **options)

    with (
        mock.patch.object(services, "start_ray_process", start_with_fewer_modules),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # in case Ray was imported before us
    ):
        yield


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
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


@contextmanager
def ray_session(address: str | None, log: Path) -> Iterator[bool]:
    """Use this process's Ray, or the one at `address`, or start one on 127.0.0.1. Yield whether it was joined."""
    address = address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        stack.enter_context(environment(QUIET if address else QUIET | LOOPBACK))
        import ray
        import ray.tune

        stack.enter_context(_chatter_to(log))
        joined = ray.is_initialized() or address not in (None, "", "local")
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            ours = signal.getsignal(signal.SIGTERM)
            # Ray puts the current folder first on its workers' path, where a user's file could hide a module.
            with chdir(stack.enter_context(tempfile.TemporaryDirectory(prefix="longtail-"))):
                join(address) if address and joined else _start(stack)
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, ours)
        yield joined


def _start(stack: ExitStack) -> None:
    import ray

    port = free_port()
    # Without this, Ray Train's questions could go to another Ray on this machine.
    stack.enter_context(environment({"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}"}))
    # Else Ray makes a token of its own, leaves it in the home folder, and says so past our log.
    stack.enter_context(environment({"RAY_AUTH_TOKEN": secrets.token_hex()}))
    before = set(psutil.Process().children(recursive=True))
    with without_cloud_lookup():
        ray.init(
            "local",
            num_cpus=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
            include_dashboard=False,
            dashboard_port=port,
            object_store_memory=256 << 20,  # images travel through the workspace, not through Ray
            log_to_driver=False,
            configure_logging=False,
        )
    stack.enter_context(reaping([*set(psutil.Process().children(recursive=True)) - before]))
    stack.callback(ray.shutdown)  # before the reaper has anything to do


def join(address: str) -> None:
    """Connect to a cluster, and send it our code."""
    import ray

    if "://" in address:
        raise BadInput(
            f"--address {address}: give the head's host:port, or auto, from a machine in the cluster. "
            "From outside it, use `ray job submit`."
        )
    host, _, port = address.rpartition(":")
    code = [os.path.dirname(str(__import__(name).__file__)) for name in PACKAGES]
    try:
        if address != "auto":  # Ray itself would go on trying for many minutes
            socket.create_connection((host, int(port)), timeout=10).close()
        runtime = {"py_modules": code, "env_vars": QUIET, "excludes": ["__pycache__"]}
        ray.init(address, runtime_env=runtime, log_to_driver=False, configure_logging=False)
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


def on_node(node: dict[str, Any], function: Callable[..., Any]) -> Any:
    """Make a task that runs on this node, however busy it is."""
    import ray

    return ray.remote(function).options(num_cpus=0, label_selector={"ray.io/node-id": node["NodeID"]})


@contextmanager
def _chatter_to(log: Path) -> Iterator[None]:
    log.parent.mkdir(parents=True, exist_ok=True)
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train")]
    with log.open("a", encoding="utf-8", buffering=1) as file, redirect_stdout(file), redirect_stderr(file):
        before = [logger.handlers for logger in loggers]
        for logger in loggers:
            logger.handlers = [logging.StreamHandler(file)]
        try:
            yield
        finally:
            for logger, handlers in zip(loggers, before, strict=True):
                logger.handlers = handlers
