"""The watchdog's own process: `watchdog_process.py PID [STACK_FILE]`. It imports only the standard library.

A thread would not do, since work can hang while it holds the GIL. Each line of input gives the seconds until the next
is due. If none comes by then, the watched process gets SIGUSR2, and with a STACK_FILE also SIGKILL.
"""

import os
import select
import signal
import sys
import time

TICK_SECONDS = 0.25
# Killing one worker of a trial ends them all, and the others' stacks may be the ones that tell.
SECONDS_FOR_STACKS = 3.0


def wait_for_silence() -> float | None:
    """Return the limit that ran out, or nothing if the input has closed."""
    limit = left = float("inf")
    while left > 0:
        if select.select([sys.stdin], [], [], TICK_SECONDS)[0]:
            lines = os.read(sys.stdin.fileno(), 1 << 16).split()
            if not lines:
                return None
            limit = left = float(lines[-1])
        else:
            left -= TICK_SECONDS  # not the clock, which would count the time for which a job was suspended
    return limit


def main(pid: int, stack_file: str | None) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # these are meant for the watched process
        signal.signal(number, signal.SIG_IGN)
    while (limit := wait_for_silence()) is not None and os.getppid() == pid:
        if stack_file is None:
            os.kill(pid, signal.SIGUSR2)
            continue
        with open(stack_file, "a", encoding="utf-8") as file:
            file.write(f"No progress for {limit:.0f} s in process {pid}.\n")
        os.kill(pid, signal.SIGUSR2)
        time.sleep(SECONDS_FOR_STACKS)
        if os.getppid() == pid:
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
