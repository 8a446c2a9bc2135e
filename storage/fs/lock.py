"""One run at a time in a workspace. Buckets have no file locks, so the lock is a lease."""

import getpass
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace

import psutil
from filelock import FileLock

from search_spaces.errors import BadInput
from storage.fs.paths import DamagedFile, StorageError, StoragePath
from storage.fs.records import read_record, write_record

LOCK_FILE = "lock.json"
RENEW_SECONDS = 15
EXPIRY_SECONDS = 120
SETTLE_SECONDS = 1.5


@dataclass(frozen=True, kw_only=True)
class Lease:
    """`lock.json`: the process that holds a workspace, and when it last said so."""

    token: str
    user: str
    host: str
    machine: str
    pid: int
    began: float
    renewed: float

    @classmethod
    def for_this_process(cls) -> "Lease":
        return cls(
            token=uuid.uuid4().hex,
            user=getpass.getuser(),
            host=socket.gethostname(),
            machine=_this_machine(),
            pid=os.getpid(),
            began=psutil.Process().create_time(),
            renewed=time.time(),
        )

    def is_alive(self) -> bool:
        """Look for the process if it is on this machine. Elsewhere, go by the last renewal."""
        if self.machine != _this_machine():
            return time.time() - self.renewed < EXPIRY_SECONDS
        try:
            process = psutil.Process(self.pid)
            is_same_process = abs(process.create_time() - self.began) < 5
            return bool(is_same_process and process.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False


def _this_machine() -> str:
    """Name the set of processes that this one can see. Containers may share a host name."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {namespace}"


def _read_lease(workspace: StoragePath) -> Lease | None:
    try:
        return read_record(workspace / LOCK_FILE, Lease)
    except DamagedFile:  # it protects no run
        return None


def lock_holder(workspace: StoragePath) -> str | None:
    """Describe the live run that holds the workspace, if there is one."""
    lease = _read_lease(workspace)
    if not lease or not lease.is_alive():
        return None
    since = time.strftime("%Y-%m-%d %H:%M", time.localtime(lease.began))
    return f"process {lease.pid} of {lease.user} on {lease.host}, since {since}"


def _claim(workspace: StoragePath, lease: Lease) -> None:
    """Write the lease, unless a live run has one. In a bucket, of two runs that both found it free the later wins."""
    with FileLock(f"{workspace.url}/.{LOCK_FILE}.guard") if workspace.local else nullcontext():
        if not lock_holder(workspace):
            write_record(workspace / LOCK_FILE, lease)
            time.sleep(0 if workspace.local else SETTLE_SECONDS)


@contextmanager
def hold_lock(workspace: StoragePath) -> Iterator[threading.Event]:
    """Hold the workspace. The event is set if the lease ran out and another run took it."""
    file = workspace / LOCK_FILE
    lease = Lease.for_this_process()
    released = threading.Event()
    lost = threading.Event()

    def is_ours() -> bool:
        current = _read_lease(workspace)
        return current is None or current.token == lease.token

    def keep_renewing() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(StorageError):
                if not is_ours():
                    lost.set()
                    return
                write_record(file, replace(lease, renewed=time.time()))

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    try:
        _claim(workspace, lease)
        if not is_ours():
            raise BadInput(
                f"The workspace {workspace} is busy: it is held by {lock_holder(workspace)}. Wait for that run, or "
                f"stop it. If its machine is gone, the lock frees itself within {EXPIRY_SECONDS} seconds."
            )
        renewer.start()
        yield lost
    finally:
        released.set()
        if renewer.is_alive():
            renewer.join(5)
        with suppress(StorageError):
            if is_ours():
                file.remove()
