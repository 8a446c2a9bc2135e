"""One run at a time in a workspace. Buckets have no file locks, so the lock is a lease."""

import getpass
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from search_spaces.errors import BadInput
from storage.fs.paths import StorageError, StoragePath

RENEW_SECONDS = 15
EXPIRY_SECONDS = 120
SETTLE_SECONDS = 0.3


def _machine() -> str:
    """Name the set of processes that this one can see. Containers may share a host name."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {namespace}"


def _read(file: StoragePath) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(file.read()))
    return None


def _alive(lease: dict[str, Any]) -> bool:
    if lease.get("machine") != _machine():
        return bool(time.time() - lease.get("renewed", 0) < EXPIRY_SECONDS)
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(lease["pid"])
        return bool(
            process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - lease["began"]) < 5
        )
    return False


def holder(workspace: StoragePath) -> str | None:
    """Describe the live run that holds the workspace, if there is one."""
    lease = _read(workspace / "lock.json")
    if not lease or not _alive(lease):
        return None
    since = time.strftime("%Y-%m-%d %H:%M", time.localtime(lease["began"]))
    return f"process {lease['pid']} of {lease['user']} on {lease['host']}, since {since}"


@contextmanager
def hold(workspace: StoragePath) -> Iterator[threading.Event]:
    """Hold the workspace. The event is set if the lease ran out and another run took it."""
    file, token = workspace / "lock.json", uuid.uuid4().hex
    lease = {
        "token": token,
        "user": getpass.getuser(),
        "host": socket.gethostname(),
        "machine": _machine(),
        "pid": os.getpid(),
        "began": psutil.Process().create_time(),
    }
    done, lost = threading.Event(), threading.Event()

    def ours() -> bool:
        return (_read(file) or lease).get("token") == token

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(StorageError):
                if not ours():
                    return lost.set()
                file.write_json(lease | {"renewed": time.time()})

    renewer = threading.Thread(target=renew, daemon=True)
    try:
        if not holder(workspace):
            # Of two runs that both found it free, the later writer wins and the other sees that.
            file.write_json(lease | {"renewed": time.time()})
            time.sleep(SETTLE_SECONDS if workspace.local else 5 * SETTLE_SECONDS)
        if not ours():
            raise BadInput(
                f"The workspace {workspace} is busy: it is held by {holder(workspace)}. Wait for that run, or "
                f"stop it. If its machine is gone, the lock frees itself within {EXPIRY_SECONDS} seconds."
            )
        renewer.start()
        yield lost
    finally:
        done.set()
        if renewer.is_alive():
            renewer.join(5)
        with suppress(StorageError):
            if ours():
                file.remove()
