"""Ends the processes of a Ray that we started, once the driver has gone.

Most die with it. But if it is killed outright, Ray's agents spend a minute trying to report that.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def reaping(processes: list[psutil.Process]) -> Iterator[None]:
    """Start a process that waits for its input to close, as it does however this one ends."""
    command = [sys.executable, "-P", __file__, *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _kill_when_input_closes(pids: list[str]) -> None:
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.Error):  # psutil checks that the id has not gone to another process
            process.kill()


if __name__ == "__main__":
    _kill_when_input_closes(sys.argv[1:])
