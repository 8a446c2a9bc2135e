"""Running one trial from its folder, with or without Ray: `python -m trainables.trial WORKSPACE/trials/ID`."""

import gc
import importlib
import sys
from collections.abc import Generator
from contextlib import suppress

import torch

from search_spaces.reuse import Overlap, Sharing
from search_spaces.trials import StopConditions
from storage.fs.paths import DamagedFile, StoragePath, resolve_path
from storage.workspace.records import HistoryRow
from storage.workspace.trial_folder import TrialFolder
from trainables.data.trial_data import TrialData
from trainables.rescoring import ending_with_model_of, take_model
from trainables.worker import Worker


def run_trial(folder: TrialFolder, worker: Worker | None = None, stop: StopConditions | None = None) -> None:
    """Run a trial, or resume it, until it has a result or reaches the deadline."""
    for _ in trial_steps(folder, worker or Worker(), stop or StopConditions()):
        pass


def trial_steps(
    folder: TrialFolder, worker: Worker, stop: StopConditions, sharing: Sharing | None = None
) -> Generator[HistoryRow]:
    """Run a trial, pausing after each epoch or penalty but its last."""
    data, sharing = TrialData(folder), sharing or Sharing()
    try:
        if (
            sharing.source
            and worker.world_size == 1
            and _takes_whole_model(data, sharing.source, stop, worker)
        ):
            yield from folder.history()[:-1] if not data.spec.method_info.cross_validates else ()
        else:
            yield from importlib.import_module(data.spec.method_info.module).run(data, worker, stop, sharing)
    finally:
        if worker.device.type == "cuda":  # this process may share its GPU, and will be given another trial
            gc.collect()
            torch.cuda.empty_cache()


def _takes_whole_model(data: TrialData, overlap: Overlap, stop: StopConditions, worker: Worker) -> bool:
    with suppress(DamagedFile):  # it then trains by itself
        source = TrialData(data.folder.sibling(overlap.trial))
        if ending := ending_with_model_of(data, source, overlap, stop):
            take_model(data, source, *ending, worker)
            return True
    return False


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
