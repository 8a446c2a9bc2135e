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
from dataclasses import dataclass, replace

import psutil

from search_spaces.errors import BadInput
from storage.fs.paths import DamagedFile, StorageError, StoragePath
from storage.fs.records import read_record, write_record

LOCK_FILE = "lock.json"
RENEW_SECONDS = 15
EXPIRY_SECONDS = 120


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


def _read_lease(file: StoragePath) -> Lease | None:
    try:
        return read_record(file, Lease)
    except DamagedFile:  # it protects no run
        return None


def lock_holder(workspace: StoragePath) -> str | None:
    """Describe the live run that holds the workspace, if there is one."""
    lease = _read_lease(workspace / LOCK_FILE)
    if not lease or not lease.is_alive():
        return None
    since = time.strftime("%Y-%m-%d %H:%M", time.localtime(lease.began))
    return f"process {lease.pid} of {lease.user} on {lease.host}, since {since}"


def _claim(file: StoragePath, lease: Lease) -> bool:
    """Put the lease in a file, unless a live run has one there. Of several runs that try at once, one succeeds."""
    holder = _read_lease(file)
    if holder and holder.is_alive():
        return holder.token == lease.token
    if not file.exists():
        # A request that the client had to repeat finds its own file.
        return file.create(json.dumps(vars(lease)).encode()) or _read_lease(file) == lease
    # A store cannot replace a file on condition, so the right to replace a dead lease is a lock of its own.
    takeover = file.parent / f"{file.name}.takeover"
    if not _claim(takeover, lease):
        return False
    try:
        if is_unchanged := _read_lease(file) == holder:
            write_record(file, lease)
        return is_unchanged
    finally:
        takeover.remove()


@contextmanager
def hold_lock(workspace: StoragePath) -> Iterator[threading.Event]:
    """Hold the workspace. The event is set if the lease ran out and another run took it."""
    file = workspace / LOCK_FILE
    lease = Lease.for_this_process()
    released = threading.Event()
    lost = threading.Event()

    def is_ours() -> bool:
        current = _read_lease(file)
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
        if not _claim(file, lease):
            holder = lock_holder(workspace) or "a run that has just started"
            raise BadInput(
                f"The workspace {workspace} is busy: it is held by {holder}. Wait for that run, or "
                f"stop it. If its machine is gone, the lock frees itself within {EXPIRY_SECONDS} seconds."
            )
        renewer.start()
        yield lost
    finally:
        released.set()
        if renewer.is_alive():
            renewer.join(5)
        with suppress(StorageError):
            if (current := _read_lease(file)) and current.token == lease.token:
                file.remove()
