"""Whether a trial's further workers can pay on GPUs, going by its arithmetic and the size of its gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from orchestrator.planning.cells import Trial
from search_spaces.hashing import fingerprint
from search_spaces.trials import DEFAULT_PIECE_SIZE, TrialSpec
from trainables.backbones.libraries import open_backbone
from trainables.timing import counted_speeds

# Assumed, and not measured: a 10 Gbit/s network, and PCIe between the GPUs of one machine.
BYTES_PER_SECOND = {"across": 1.25e9, "within": 8e9}
BYTES_PER_GRADIENT = 4


def update_seconds(spec: TrialSpec, workers: int, link: str = "within") -> float:
    """Estimate an update: the busiest worker's micro-batches, and a ring all-reduce of the gradients."""
    training = spec.training
    piece_size = training.piece_size or training.batch_size
    if workers == 1:  # alone, it would not need micro-batches as small as those that its workers share
        piece_size = min(training.batch_size, max(piece_size, DEFAULT_PIECE_SIZE))
    speeds = counted_speeds(replace(spec, training=replace(training, piece_size=piece_size)))
    computing = math.ceil(training.batch_size / piece_size / workers) * piece_size * speeds.training
    if spec.method_info.freezes_backbone:
        return computing
    gradients = sum(parameter.numel() for parameter in open_backbone(spec.model).meta_model().parameters())
    return computing + 2 * (workers - 1) / workers * BYTES_PER_GRADIENT * gradients / BYTES_PER_SECOND[link]


def scaling_warnings(trials: Sequence[Trial], spans_machines: Callable[[int], bool] | None) -> Iterator[str]:
    """Say which trials would be no faster than with one worker. Without a cluster, their machines are not known."""
    kinds = {
        fingerprint([spec.model.identity(), spec.method, trial.workers, *_batch_sizes(spec)]): trial
        for trial in reversed(trials)
        if (spec := trial.spec).training.workers > 1
    }
    for trial in kinds.values():
        spec, workers = trial.spec, trial.workers
        alone = update_seconds(spec, 1)
        links = (
            ["within", "across"]
            if spans_machines is None
            else ["across" if spans_machines(workers) else "within"]
        )
        for link in links:
            if (together := update_seconds(spec, workers, link)) >= alone:
                where = "on separate machines" if link == "across" else "even in one machine"
                yield (
                    f"training.workers: {workers} cannot pay for {spec.model.name} at batch {spec.training.batch_size} "
                    f"with GPUs {where}, as in {trial.name}. An update would take about {1e3 * together:,.0f} ms, "
                    f"against {1e3 * alone:,.0f} on one GPU, by assumed speeds. Give each trial one worker, so that "
                    "more trials run at once, or raise training.batch_size."
                )
                break


def _batch_sizes(spec: TrialSpec) -> tuple[int, int | None]:
    return spec.training.batch_size, spec.training.piece_size
