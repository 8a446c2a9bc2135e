"""Finished cells, as what each predicted for each test image. Every number in the report comes from these."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from orchestrator.analysis.results.learning import (
    Caveat,
    HeldOut,
    Problem,
    at_chance,
    below_probe,
    cut_short,
    divergence,
)
from orchestrator.analysis.results.trial_outputs import PooledScores, TrialOutput, TrialOutputReader
from orchestrator.planning.cells import Cell
from orchestrator.planning.state import StudyState
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.metrics import ACCURACY_METRICS, PLAIN_SELECTION, SCORE_METRICS, classes_covered
from search_spaces.splits.parts import TRAIN
from storage.workspace.records import HistoryRow
from storage.workspace.scores import Scores, reduce_rows
from trainables.data.trial_data import TrialData
from trainables.metrics import class_accuracies, percent, predict_isolated
from trainables.named_metrics import Predictions, own_value

log = logging.getLogger("longtail.report")


class ImageOutcomes(NamedTuple):
    """Whether each test image was predicted correctly, and its weight in a metric."""

    correct: np.ndarray
    weights: np.ndarray


@dataclass(eq=False, kw_only=True)
class CellResult:
    """A finished cell. Its model is its `own` trial's. Its numbers are those of its `folds`, if it has any.

    Classes are in the order of the scores' columns, and `test_rows` are rows of the collection's table.
    """

    cell: Cell
    own: TrialOutput
    folds: tuple[TrialOutput, ...] = ()
    remedy_asked: str
    edited_files: tuple[str, ...] = ()  # the user's own, which have changed since it ran
    is_superseded: bool = False
    probe_accuracy: float | None = None  # of the study's best frozen method on the same backbone and dataset

    def __post_init__(self) -> None:
        self.trial = self.own.trial
        self.folder = self.own.folder
        self.result = self.own.result
        self.subset = self.trial.subset
        self.shots = self.trial.spec.measuring.shots
        self.classes = list(self.subset.columns)
        self.test_rows = self.own.test_rows
        self.targets = self.own.test_targets
        if self.folds:
            self.test_rows = np.concatenate([fold.test_rows for fold in self.folds])
            self.targets = np.concatenate(
                [fold.columns_among(self.classes)[fold.test_targets] for fold in self.folds]
            )
        rank_of = {label: rank for rank, label in enumerate(self.subset.labels)}
        self.ranks = np.array([rank_of[label] for label in self.classes])
        self.train_counts = np.array(self.subset.counts)[self.ranks]
        self._measured: dict[str, float] = {}
        self._isolated_predictions: dict[int, np.ndarray] = {}

    @property
    def has_model(self) -> bool:
        return self.result.has_model

    @property
    def outputs(self) -> tuple[TrialOutput, ...]:
        return (self.own, *self.folds)

    @property
    def is_measured(self) -> bool:
        """Whether it has test images, and a model to score each."""
        return len(self.targets) > 0 and all(output.result.has_model for output in self.outputs)

    @property
    def has_balanced_test(self) -> bool:
        """Whether each class that is tested has as many test images, so that the two accuracies are one."""
        return len(set(np.bincount(self.targets)) - {0}) <= 1

    @property
    def headline_metric(self) -> str:
        """Plain accuracy would flatter a model wherever rare classes have fewer test images."""
        return "accuracy" if self.has_balanced_test else "class_accuracy"

    @cached_property
    def depends_on_seed(self) -> bool:
        """False for an SVM on all its classes' images, for which the seed has nothing to draw."""
        method = self.trial.method
        if method.trains_on_images or method.cross_validates:
            return True
        return self.subset.train_images < self.trial.index.count(self.subset.labels, TRAIN)

    @property
    def outcome(self) -> str:
        """`diverged` if any of its trials did."""
        has_diverged = any(output.result.outcome == "diverged" for output in self.outputs)
        return "diverged" if has_diverged else self.result.outcome

    def has_remedy(self, name: str) -> bool:
        return all(output.folder.has_remedy(name) for output in self.outputs)

    @cached_property
    def remedy(self) -> str:
        """The remedy that really applies: for `best`, the one that validation picked."""
        return self.folder.applied_remedy(self.remedy_asked) if self.has_model else "none"

    @cached_property
    def val_accuracy(self) -> float | None:
        return self.folder.val_accuracy(self.result, self.remedy)

    @cached_property
    def merit(self) -> float:
        """The validation metric that cells are chosen by, with the sign that makes higher better."""
        if self.trial.spec.select_by in PLAIN_SELECTION or not self.has_model:
            return self.val_accuracy or 0.0
        return (
            TrialData(self.folder)
            .validation_row(self.folder.scores(self.remedy)["val"][:], briefly=True)
            .merit
        )

    def with_remedy(self, remedy: str) -> "CellResult":
        """Return the same cell under another remedy, which must have been fitted."""
        return replace(self, remedy_asked=remedy)

    def history(self) -> list[HistoryRow]:
        return self.folder.history()

    @cached_property
    def training_warning(self) -> Caveat | None:
        """Why it has not learnt, if any of its trials has not."""
        for output in self.outputs:
            if caveat := divergence(output.result):
                return caveat
        trains = self.trial.method.trains_on_images
        recorded = [output.result.probe_accuracy for output in self.outputs if output.result.probe_accuracy]
        probe = float(np.mean(recorded)) if recorded else self.probe_accuracy
        caveat = at_chance(self._held_out_parts(), len(self.classes), trains)
        if trains and not caveat:
            caveat = below_probe(self.class_accuracies(), self.train_counts, probe)
        if trains and not caveat:
            caveat = cut_short(self.history(), self.trial.spec.training, len(self.classes))
        return caveat

    def _held_out_parts(self) -> list[HeldOut]:
        parts = [HeldOut(self.metric("class_accuracy") or 0.0, np.bincount(self.targets))] * self.is_measured
        if self.val_accuracy is not None and not self.subset.validates_on_head:
            counts = self.trial.index.classes["val"][self.classes].to_numpy()
            is_class_averaged = self.trial.spec.select_by != "accuracy" or len(set(counts)) == 1
            parts += [HeldOut(self.val_accuracy, counts)] * bool(counts.any() and is_class_averaged)
        return parts

    @property
    def learning(self) -> str:
        """`finished`, `unfinished`, `failed` or `diverged`."""
        return self.training_warning.word if self.training_warning else "finished"

    @property
    def caveats(self) -> list[Caveat]:
        """All that must go wherever its figures go."""
        caveats = [self.training_warning] if self.training_warning else []
        if self.edited_files:
            caveats.append(Caveat(Problem.EDITED_CODE, (" and ".join(self.edited_files),)))
        return caveats + [Caveat(Problem.SUPERSEDED, ())] * self.is_superseded

    @property
    def predictions_file(self) -> str:
        """Where in the workspace its test predictions are. Its trial's own lack remedies, folds and renames."""
        if self.remedy == "none" and not self.folds and "first_name" not in self.trial.index.table:
            return f"trials/{self.trial.id}/predictions.csv"
        folds = f"-{len(self.folds)}-folds" if self.folds else ""
        return f"report/predictions/{self.trial.id}-{self.remedy_asked}{folds}.csv"

    def scores(self) -> Scores:
        """Read the test scores. They can be large, so they are not kept."""
        return PooledScores(self.folds or [self.own], self.classes, self.remedy_asked)

    def held_out_scores(self) -> tuple[Scores, np.ndarray]:
        """Return the scores and targets to calibrate the model on: its folds', or else its validation images'."""
        if self.folds and self.is_measured:
            return self.scores(), self.targets
        images = self.folder.images()
        targets = pd.Index(self.classes).get_indexer(images["label"][images["split"] == "val"])
        return self.folder.scores(self.remedy)["val"], targets

    @cached_property
    def _predictions(self) -> Predictions:
        scores = self.scores()
        if self.subset.head_classes:  # while the scores are at hand
            self._predict_isolated(self.subset.head_classes, scores)
        return Predictions.of(scores, self.targets)

    @cached_property
    def predicted(self) -> np.ndarray:
        return self._predictions.predicted

    def measure(self, name: str) -> Callable[[np.ndarray | slice], float]:
        """Give the function from some of the test images to a metric that is no accuracy."""
        if name in SCORE_METRICS:
            return partial(self._predictions.value, name)
        (own,) = (metric for metric in self.trial.spec.measuring.own if metric.name == name)
        return partial(own_value, own, self.scores(), self.targets, self.train_counts)

    def _predict_isolated(self, head_classes: int, scores: Scores) -> None:
        is_head = self.ranks < head_classes
        self._isolated_predictions[head_classes] = predict_isolated(scores, self.targets, is_head)

    def is_head_image(self, head_classes: int) -> np.ndarray:
        return (self.ranks < head_classes)[self.targets]

    def outcomes(self, metric: str, head_classes: int | None = None) -> ImageOutcomes:
        """Break a metric down by test image. `head_classes` overrides the cell's own."""
        correct = self.predicted == self.targets
        if metric == "class_accuracy":
            return ImageOutcomes(correct, 1 / np.bincount(self.targets)[self.targets])
        head_classes = head_classes or self.subset.head_classes or 0
        if head_classes and "isolated" in metric:
            if head_classes not in self._isolated_predictions:
                self._predict_isolated(head_classes, self.scores())
            correct = self._isolated_predictions[head_classes] == self.targets
        is_covered = classes_covered(metric, self.train_counts, self.ranks < head_classes, self.shots)
        return ImageOutcomes(correct, is_covered[self.targets].astype(float))

    @property
    def median_error(self) -> float | None:
        """The trial's own top-1 error, where that is the cell's. Under `last5` it is the median of five epochs."""
        return self.result.top1_error if self.remedy == "none" and not self.folds else None

    def metric(self, name: str) -> float | None:
        """Return a metric, or nothing where it does not apply."""
        if not self.is_measured:
            return None
        if name not in ACCURACY_METRICS:
            return self._other_metric(name)
        if name == "top1_error":
            return 100 - (self.metric("accuracy") or 0.0) if self.median_error is None else self.median_error
        if name == "class_accuracy":
            return float(np.nanmean(self.class_accuracies()))
        correct, weights = self.outcomes(name)
        return percent(correct[weights > 0])

    def _other_metric(self, name: str) -> float | None:
        """A slip in a user's metric must not cost the report."""
        if name not in self._measured:
            try:
                self._measured[name] = self.measure(name)(slice(None))
            except BadInput as problem:
                log.warning("Note: %s has no figure from %s", self.cell, problem)
                self._measured[name] = math.nan
        return self._measured[name] if math.isfinite(self._measured[name]) else None

    def class_accuracies(self) -> np.ndarray:
        if not self.is_measured:
            return np.full(len(self.classes), np.nan)
        return class_accuracies(self.predicted, self.targets, len(self.classes))

    def most_confident_mistakes(self) -> np.ndarray:
        """Return the positions of the misclassified test images, by how far their own class fell behind."""

        def behind_best(block: np.ndarray, rows: slice) -> np.ndarray:
            return block[np.arange(len(block)), self.targets[rows]] - block.max(axis=1)

        mistakes = np.flatnonzero(self.predicted != self.targets)
        margins = reduce_rows(self.scores(), behind_best)[mistakes]
        return mistakes[np.argsort(margins)]


def count_that_halves(counts: np.ndarray) -> int:
    """Find the largest count of a rare class: at most half the largest's. Classes of one size stay together."""
    sizes, classes = np.unique(counts, return_counts=True)
    return min(int(sizes[np.abs(classes.cumsum() - len(counts) / 2).argmin()]), int(sizes[-1]) // 2)


def read_cell_results(state: StudyState, superseded: Sequence[Cell] = ()) -> list[CellResult]:
    """List the finished cells, in the study's order; or only the `superseded` ones of an earlier run."""
    reader = TrialOutputReader(state)
    runs = [
        CellResult(
            cell=cell,
            own=reader.read(cell),
            folds=tuple(reader.read(fold) for fold in state.folds_of(cell)),
            remedy_asked=cell.settings.remedy,
            edited_files=state.plan.inputs.own_code.edited_files(cell.settings, reader.read(cell).trial.spec),
            is_superseded=bool(superseded),
        )
        for cell in superseded or state.cells()
        if state.status(cell).name == "done"
    ]
    _compare_with_frozen_methods(runs)
    return runs


def read_candidates(state: StudyState) -> list[CellResult]:
    """List the searches' candidates that have a model. They have no test images, so that none is chosen by those."""
    reader = TrialOutputReader(state)
    runs = []
    for cell in state.candidates():
        if cell.trial and (result := state.trials.results.get(cell.trial.id)) and result.has_model:
            own = reader.read(cell)
            untested = replace(own, test_rows=own.test_rows[:0], test_targets=own.test_targets[:0])
            runs.append(CellResult(cell=cell, own=untested, remedy_asked="none"))
    return runs


def _compare_with_frozen_methods(runs: list[CellResult]) -> None:
    """Tell each trained cell what the study's SVMs and probes score. Not every trial runs its own probe."""

    def key(run: CellResult) -> object:
        model = run.trial.spec.model
        return fingerprint(
            [model.name, model.weights, model.image_size, run.subset.labels, run.subset.counts]
        )

    best: dict[object, float] = {}
    for run in runs:
        if not run.trial.method.trains_on_images and run.trial.spec.model.weights != "random":
            best[key(run)] = max(best.get(key(run), 0.0), run.result.class_accuracy or 0.0)
    for run in runs:
        run.probe_accuracy = best.get(key(run)) if best else None
