"""Running one trial from its folder, with or without Ray: `python -m trainables.trial WORKSPACE/trials/ID`."""

import gc
import sys

import torch

from search_spaces.trials import StopConditions
from storage.fs.paths import StoragePath, resolve_path
from storage.workspace.layout import TrialFolder
from trainables.finetune.loop import FineTune
from trainables.linear.svm import run_svm
from trainables.worker import Worker


def run_trial(
    folder: TrialFolder, worker: Worker | None = None, limits: StopConditions | None = None
) -> None:
    """Run a trial, or go on with it, until it has a result or reaches the deadline."""
    worker = worker or Worker()
    try:
        if folder.spec().method == "svm":
            run_svm(folder, worker)
        else:
            FineTune(folder, worker).run(limits or StopConditions())
    finally:
        if worker.device.type == "cuda":  # this process may share its GPU, and will be given another trial
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    trial = TrialFolder(StoragePath(resolve_path(sys.argv[1])))
    if trial.result() is None:
        run_trial(trial)
    print((trial.place / "result.json").read().decode())
