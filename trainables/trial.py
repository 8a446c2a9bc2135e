"""Running one trial from its folder, with or without Ray: `python -m trainables.trial WORKSPACE/trials/ID`."""

import gc
import sys

import torch

from search_spaces.trials import Limits
from storage.files import Place, locate
from storage.workspace import TrialFolder
from trainables.finetune import FineTune
from trainables.svm import run_svm
from trainables.worker import Worker


def run_trial(folder: TrialFolder, worker: Worker | None = None, limits: Limits | None = None) -> None:
    """Run a trial, or go on with it, until it has a result or reaches the deadline."""
    worker = worker or Worker()
    try:
        if folder.spec().method == "svm":
            run_svm(folder, worker)
        else:
            FineTune(folder, worker).run(limits or Limits())
    finally:
        if worker.device.type == "cuda":  # this process may share its GPU, and will be given another trial
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    trial = TrialFolder(Place(locate(sys.argv[1])))
    if trial.result() is None:
        run_trial(trial)
    print((trial.place / "result.json").read().decode())
