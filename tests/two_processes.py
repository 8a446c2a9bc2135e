"""Training on two real processes, without Ray."""

import itertools
import math
import types
from dataclasses import replace

import torch

from search_spaces.trials import StopConditions
from storage.workspace.checkpoints import load_checkpoint
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.trial import trial_steps
from trainables.worker import Worker


def _train(rank, folder, scratch, backend, dtypes):
    if dtypes:
        Worker.mixed_dtype = lambda *_: dtypes[rank]
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    torch.distributed.init_process_group(backend, f"file://{scratch}/group", rank=rank, world_size=2)
    try:
        loop = TrainingLoop(TrialData(folder), Worker(device, threads=2, rank=rank, world_size=2))
        loop.train_epoch(1, loop.micro_batches(1))
        loop.stepper.broadcast_batch_norm_statistics()
        torch.save(loop.network.cpu().state_dict(), scratch / f"weights-{rank}.pt")
    finally:
        torch.distributed.destroy_process_group()


def weights_after_an_epoch(folder, scratch, backend, dtypes=()):
    """Return each process's weights. `dtypes` are those that each one's hardware would choose."""
    torch.multiprocessing.spawn(_train, (folder, scratch, backend, dtypes), nprocs=2)
    return [torch.load(scratch / f"weights-{rank}.pt") for rank in range(2)]


def _run(rank, folder, scratch, last_epochs, pauses):
    torch.distributed.init_process_group("gloo", f"file://{scratch}/group", rank=rank, world_size=2)
    worker = Worker(torch.device("cpu"), threads=1, rank=rank, world_size=2)
    try:
        for last_epoch in last_epochs:
            if pauses and rank == 1:
                asked = itertools.count()
                worker = replace(worker, is_asked_to_pause=lambda asked=asked: next(asked) > 0)
            run_until(folder, worker, last_epoch)
            torch.distributed.barrier()
            if folder.result():
                break
            if load_checkpoint(folder.checkpoint)["progress"]["updates"]:
                (scratch / "paused-within-an-epoch").touch()
    finally:
        torch.distributed.destroy_process_group()


def run_until(folder, worker, last_epoch):
    """Run a trial until its deadline passes after this epoch, which leaves a checkpoint."""
    stop = types.SimpleNamespace(deadline=math.inf, search=None, rung=None, completed_curves=())
    for row in trial_steps(folder, worker, stop):
        if row.epoch == last_epoch:
            stop.deadline = 0


def run_on_two(folder, scratch, last_epochs=(None,), pauses=False):
    """Run a trial on two workers, starting it again after each of these epochs, or whenever the second `pauses`."""
    torch.multiprocessing.spawn(_run, (folder, scratch, last_epochs, pauses), nprocs=2)


def _run_all(rank, trials, scratch):
    torch.distributed.init_process_group("gloo", f"file://{scratch}/group", rank=rank, world_size=2)
    for folder, sharing in trials:
        list(
            trial_steps(folder, Worker(torch.device("cpu"), 1, rank, world_size=2), StopConditions(), sharing)
        )
        torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def run_all_on_two(trials, scratch):
    """Run some trials in turn on two workers, each with what it shares."""
    torch.multiprocessing.spawn(_run_all, (trials, scratch), nprocs=2)
