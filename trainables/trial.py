"""Running one trial from its folder, with or without Ray: `python -m trainables.trial WORKSPACE/trials/ID`."""

import gc
import importlib
import sys
from collections.abc import Generator

import torch

from search_spaces.trials import StopConditions
from storage.fs.paths import StoragePath, resolve_path
from storage.workspace.records import HistoryRow
from storage.workspace.trial_folder import TrialFolder
from trainables.worker import Worker


def run_trial(folder: TrialFolder, worker: Worker | None = None, stop: StopConditions | None = None) -> None:
    """Run a trial, or resume it, until it has a result or reaches the deadline."""
    for _ in trial_steps(folder, worker or Worker(), stop or StopConditions()):
        pass


def trial_steps(folder: TrialFolder, worker: Worker, stop: StopConditions) -> Generator[HistoryRow]:
    """Run a trial, pausing after each epoch or penalty but its last."""
    module = importlib.import_module(folder.spec().method_info.module)
    try:
        yield from module.run(folder, worker, stop)
    finally:
        if worker.device.type == "cuda":  # this process may share its GPU, and will be given another trial
            gc.collect()
            torch.cuda.empty_cache()


def main() -> None:
    """Run the trial that the command line names, unless it is finished, and print its result."""
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder = TrialFolder(StoragePath(resolve_path(sys.argv[1])))
    if folder.result() is None:
        run_trial(folder)
    print((folder.path / "result.json").read().decode())


if __name__ == "__main__":
    main()
