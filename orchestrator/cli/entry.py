"""Running a command, and turning what a user can put right into a message and an exit status."""

import atexit
import gc
import sys

from orchestrator.cli.app import app
from search_spaces.errors import BadInput, OutOfTime, TrialsFailed

ALLOCATIONS_PER_COLLECTION = 50_000
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_OUT_OF_TIME = 3
EXIT_INTERRUPTED = 130


def main() -> None:
    """Run the command that the arguments name."""
    # Importing torch makes a million objects that live to the end. Searching them for garbage, again and again
    # and once more at exit, would cost seconds.
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    try:
        app(prog_name="longtail")
    except (BadInput, OSError, TrialsFailed) as error:
        from orchestrator.terminal import printable
        from storage.fs.paths import StorageFailedDuringRun, redact

        print(printable(f"Error: {redact(str(error))}"), file=sys.stderr)
        sys.exit(EXIT_FAILED if isinstance(error, StorageFailedDuringRun | TrialsFailed) else EXIT_BAD_INPUT)
    except OutOfTime as error:
        print(error, file=sys.stderr)
        sys.exit(EXIT_OUT_OF_TIME)
    except SystemExit as ending:
        if ending.code == EXIT_INTERRUPTED:
            print("Interrupted.", file=sys.stderr)
        raise
