"""What the trials that are still to run will cost: images, disk and time."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.planning.cells import Trial
from orchestrator.planning.plan import Plan
from orchestrator.planning.reuse import Reuse
from orchestrator.planning.state import StudyState
from search_spaces.hashing import fingerprint
from search_spaces.reuse import depends_on_length
from search_spaces.splits.parts import TEST, VAL
from search_spaces.trials import TrialSpec
from storage.cache.images import Cropped, Resized
from storage.workspace.records import TrialResult
from trainables.finetune.selection import MOST_EPOCH_SCORES

JPEG_BYTES_PER_PIXEL = 0.4
USUAL_ASPECT = 4 / 3
BYTES_PER_NUMBER = 4
USUAL_FEATURES = 2048
MOST_LENGTHS_KEPT = 50
USUAL_EPOCHS = 40
SECONDS_TO_SCORE_AGAIN = 1.0


@dataclass(frozen=True, kw_only=True)
class Costs:
    """`seconds` is on one device, and covers the `timed` trials that resemble a finished one."""

    trials: int
    images_per_epoch: int
    disk_bytes: int
    state_bytes: int  # the part of that which trials may keep, so that longer ones can go on from them
    timed: int
    seconds: float
    seconds_here: float | None = None  # for all the trials on this machine, if any steps were timed


def estimate_costs(state: StudyState, reuse: Mapping[Trial, Reuse] | None = None) -> Costs:
    """Add up the remaining trials, less what they reuse."""
    reuse = reuse or state.reuse.planned(state.remaining_trials())
    estimator = TimeEstimator.from_workspace(state)
    estimates = [estimator.seconds(trial, reuse.get(trial)) for trial in state.remaining_trials()]
    times = [seconds for seconds in estimates if seconds is not None]
    training = [trial for trial in state.remaining_trials() if not reuse[trial].is_whole]
    state_bytes = sum(_state_bytes(trial, state.plan) for trial in training)
    output_bytes = sum(_output_bytes(trial, state.plan) for trial in training)
    return Costs(
        trials=len(estimates),
        images_per_epoch=sum(
            trial.subset.train_images for trial in training if trial.method.trains_on_images
        ),
        disk_bytes=int(output_bytes + state_bytes + _cache_bytes(training)),
        state_bytes=state_bytes,
        timed=len(times),
        seconds=sum(times),
    )


def _held_out_images(trial: Trial) -> int:
    return trial.index.count(trial.subset.validated_labels, VAL) + trial.index.count(
        trial.subset.labels, TEST
    )


def _trained_weights(trial: Trial, plan: Plan) -> int:
    if trial.method.freezes_backbone:
        return trial.subset.classes * USUAL_FEATURES
    return sum(parameter.numel() for parameter in plan.inputs.meta_model(trial.spec.model).parameters())


def _output_bytes(trial: Trial, plan: Plan) -> int:
    scores = _held_out_images(trial) * trial.subset.classes
    if trial.method.trains_on_images:
        of_an_epoch = trial.index.count(trial.subset.validated_labels, VAL) * trial.subset.classes
        scores += min(MOST_EPOCH_SCORES, of_an_epoch * trial.spec.training.all_epochs)
    return BYTES_PER_NUMBER * (_trained_weights(trial, plan) + scores)


def _state_bytes(trial: Trial, plan: Plan) -> int:
    """Assume that a trial runs out of epochs, and that its last one is not its best."""
    training = trial.spec.training
    copies = int(bool(training.classifier_stage))
    if trial.method.trains_on_images and not depends_on_length(training, training.max_epochs):
        has_other_weights = training.select == "best" or bool(training.ema)
        copies += (1 if training.optimizer == "sgd" else 2) + has_other_weights + bool(training.ema)
    return copies and BYTES_PER_NUMBER * copies * _trained_weights(trial, plan)


def _cache_bytes(trials: Sequence[Trial]) -> float:
    """Assume an empty cache, and images larger than `source_size`."""
    # Datasets at one seed lie inside one another, so a class costs what its largest use of a form does.
    largest: dict[tuple[object, ...], float] = defaultdict(float)
    for trial in trials:
        backbone = trial.spec.model
        if trial.method.trains_on_images:
            form: object = (Resized.of(backbone), Cropped.of(backbone))
            training_image_bytes = JPEG_BYTES_PER_PIXEL * USUAL_ASPECT * Resized.of(backbone).side ** 2
            held_out_image_bytes = 3 * backbone.image_size**2
        else:
            form = fingerprint(backbone.identity())
            training_image_bytes = held_out_image_bytes = BYTES_PER_NUMBER * USUAL_FEATURES
        held_out_per_class = _held_out_images(trial) / trial.subset.classes
        for label, count in zip(trial.subset.labels, trial.subset.counts, strict=True):
            training = (form, label, trial.spec.seed)
            largest[training] = max(largest[training], count * training_image_bytes)
            largest[form, label] = held_out_per_class * held_out_image_bytes
    return sum(largest.values())


def relative_length(trial: Trial) -> float:
    """Guess a trial's length in arbitrary units, to put the longest first."""
    if not trial.method.trains_on_images:
        return trial.subset.train_images * trial.subset.classes
    return min(trial.spec.training.max_epochs, USUAL_EPOCHS) * epoch_cost(trial)


def epoch_cost(trial: Trial) -> float:
    """Count an epoch's pixels."""
    return trial.subset.train_images * trial.spec.model.image_size**2


Kind = tuple[str, str, int]


def _kind(spec: TrialSpec) -> Kind:
    return spec.method, spec.model.name, spec.model.image_size


class TimeEstimator:
    """Times of finished trials, as a guide to others with the same method and backbone."""

    def __init__(self) -> None:
        # By kind: a result for each number of images, and the epochs after which the latest trials stopped early
        self._by_size: dict[Kind, dict[int, TrialResult]] = defaultdict(dict)
        self._lengths: dict[Kind, deque[float]] = defaultdict(lambda: deque(maxlen=MOST_LENGTHS_KEPT))

    @classmethod
    def from_workspace(cls, state: StudyState) -> "TimeEstimator":
        estimator = cls()
        for trial_id, result in state.trials.results.items():
            if spec := state.reuse.specs.get(trial_id):
                estimator.add(spec, result)
        return estimator

    def add(self, spec: TrialSpec, result: TrialResult) -> None:
        has_trained = not result.reused_from or (result.epochs or 0) > (result.reused_epochs or 0)
        if result.outcome == "complete" and has_trained:
            self._by_size[_kind(spec)].setdefault(result.train_images, result)
            if spec.training.patience and result.epochs:
                stopped_early = result.epochs < spec.training.max_epochs
                self._lengths[_kind(spec)].append(result.epochs if stopped_early else math.inf)

    def seconds(self, trial: Trial, reuse: Reuse | None = None) -> float | None:
        """Scale from the finished trial that is nearest in size, if there is one of this kind."""
        reuse = reuse or Reuse()
        if reuse.is_whole:
            return SECONDS_TO_SCORE_AGAIN
        images = trial.subset.train_images
        results = list(self._by_size[_kind(trial.spec)].values())
        if not results:
            return None
        nearest = min(results, key=lambda result: abs(math.log(result.train_images / images)))
        seconds = nearest.timings.seconds * nearest.hardware.workers * images / nearest.train_images
        if nearest.epochs:
            epochs_left = max(1, self._expected_epochs(trial.spec) - reuse.epochs)
            return seconds * epochs_left / (nearest.epochs - (nearest.reused_epochs or 0))
        return seconds

    def _expected_epochs(self, spec: TrialSpec) -> float:
        """Expect as many epochs as similar trials took, if this one may stop early."""
        max_epochs = spec.training.max_epochs
        lengths = list(self._lengths[_kind(spec)]) if spec.training.patience else []
        return statistics.median(min(length, max_epochs) for length in lengths or [max_epochs])
