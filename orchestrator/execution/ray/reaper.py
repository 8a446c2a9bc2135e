"""Ends the processes of a Ray that we started, once the driver has gone.

Most die with it. But if it is killed outright, Ray's agents spend a minute trying to report that, and those that
were still starting wait for much longer.
"""

import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

MARKER_VARIABLE = "LONGTAIL_RAY"


@contextmanager
def reaping() -> Iterator[dict[str, str]]:
    """Start a process that waits for its input to close, as it does however this one ends.

    It then ends every process that was started with the variables that this yields, and no other.
    """
    marker = secrets.token_hex()
    with subprocess.Popen(
        [sys.executable, "-P", __file__, marker], stdin=subprocess.PIPE, start_new_session=True
    ):
        # Without SPT_NOENV, a process of Ray's would overwrite its environment when it sets its title.
        yield {MARKER_VARIABLE: marker, "SPT_NOENV": "1"}


def _kill_marked_processes(marker: str) -> bool:
    """Say whether there was any."""
    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error):  # psutil checks that the id has not gone to another process
            if process.environ().get(MARKER_VARIABLE) == marker:
                process.kill()
                found = True
    return found


if __name__ == "__main__":
    sys.stdin.read()
    while _kill_marked_processes(sys.argv[1]):  # one may have started another just then
        time.sleep(0.05)
