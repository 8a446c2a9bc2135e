"""What the trials that are still to run will cost: images, disk and time."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from orchestrator.cells import Cell, one_per_trial
from orchestrator.planning import Plan
from search_spaces.trials import TrialSpec
from storage.cache.images import Cropped, Resized

JPEG_BYTES_PER_PIXEL = 0.4
USUAL_ASPECT = 4 / 3
FEATURE_BYTES = 4 * 2048


@dataclass(frozen=True)
class Costs:
    """`seconds` is on one device, and covers the `timed` trials that resemble a finished one."""

    trials: int
    images_per_epoch: int
    disk_bytes: int
    timed: int
    seconds: float


def remaining(plan: Plan) -> list[Cell]:
    """List a cell for each trial still to run. A search's unknown ones are stood in for by a sample."""
    known = [cell for cell in plan.cells if cell.spec and not plan.result(cell)]
    unknown = []
    for index, search in plan.searches.items():
        known += [one for one in search.candidates if one.spec and not search.result(one, plan.results)]
        later_seeds = sum(not cell.spec and not cell.short for cell in plan.cells_of(index)[1:])
        unknown += [search.sample] * (search.to_propose + later_seeds)
    return one_per_trial(known) + unknown


def work(cell: Cell) -> float:
    """Guess a trial's length in arbitrary units, to put the longest first."""
    assert cell.spec and cell.draw
    images = sum(cell.draw.counts)
    if cell.spec.method == "svm":
        return images * len(cell.draw.counts)
    return float(images * min(cell.spec.training.max_epochs, 40) * cell.spec.model.image_size**2)


class Timings:
    """Times of the workspace's finished trials, as a guide to others with the same method and network."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._specs: dict[str, TrialSpec] = {}
        self.update()

    def update(self) -> None:
        self._known = defaultdict(list)
        for id, result in list(self._plan.results.items()):
            if id not in self._specs:
                self._specs[id] = self._plan.workspace.trial(id).spec()
            if result["outcome"] == "complete":
                self._known[self._kind(self._specs[id])].append((self._specs[id], result))

    @staticmethod
    def _kind(spec: TrialSpec) -> tuple[str, str, int]:
        return spec.method, spec.model.name, spec.model.image_size

    def epochs(self, spec: TrialSpec) -> float:
        """Expect as many epochs as similar trials took, if this one may stop early."""
        stopped = [
            result["epochs"] if result["epochs"] < other.training.max_epochs else spec.training.max_epochs
            for other, result in self._known[self._kind(spec)]
            if other.training.patience and spec.training.patience
        ]
        return min(spec.training.max_epochs, statistics.median(stopped or [spec.training.max_epochs]))

    def seconds(self, cell: Cell) -> float | None:
        """Scale from the finished trial that is nearest in size, if there is one of this kind."""
        assert cell.spec and cell.draw
        similar, images = [result for _, result in self._known[self._kind(cell.spec)]], sum(cell.draw.counts)
        if not similar:
            return None
        near = min(similar, key=lambda one: max(one["train_images"] / images, images / one["train_images"]))
        seconds = near["timings"]["seconds"] * near["hardware"]["workers"] * images / near["train_images"]
        return float(
            seconds if cell.spec.method == "svm" else seconds * self.epochs(cell.spec) / near["epochs"]
        )


def estimate_costs(plan: Plan) -> Costs:
    """Add up the remaining trials. Disk assumes an empty cache, and images larger than `source_size`."""
    cells, timings = remaining(plan), Timings(plan)
    per_epoch = disk = 0.0
    cached: dict[tuple[object, str], float] = defaultdict(float)
    for cell in cells:
        assert cell.spec and cell.draw
        network, svm, draw = cell.spec.model, cell.spec.method == "svm", cell.draw
        held_out = sum(plan.pool.held_out(draw))
        parameters = sum(one.numel() for one in plan.maker.outline(network).parameters())
        disk += 4 * parameters + 4 * held_out * len(draw.labels)
        per_epoch += 0 if svm else sum(draw.counts)
        crop = 3 * network.image_size**2 + svm * FEATURE_BYTES
        side = network.source_size or 0
        train = crop if svm else JPEG_BYTES_PER_PIXEL * USUAL_ASPECT * side**2
        for label, count in zip(draw.labels, draw.counts, strict=True):  # datasets at one seed are nested
            key = (Cropped.of(network) if svm else Resized(side), cell.seed), label
            cached[key] = max(cached[key], count * train)
            cached[Cropped.of(network), label] = held_out / len(draw.labels) * crop
    times = [seconds for cell in cells if (seconds := timings.seconds(cell)) is not None]
    return Costs(len(cells), int(per_epoch), int(disk + sum(cached.values())), len(times), sum(times))
