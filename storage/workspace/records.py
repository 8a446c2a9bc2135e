"""The workspace's records, as dataclasses. Their fields are the keys of its JSON files."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from search_spaces.config.families import FamilyDefaults
from search_spaces.config.keys import without_sections
from search_spaces.config.study import Split, Study
from search_spaces.related.grouping import Grouping
from search_spaces.trials import BackboneSpec, Provenance
from storage.fs.links import Link
from storage.fs.paths import StoragePath

SelectionMetric = Literal["accuracy", "class_accuracy"]
# The merit of what has no finite validation metric. JSON and Optuna take no infinity.
WORST = -1e30
TrialOutcome = Literal["complete", "pruned", "diverged"]
PruningRule = Literal["halving", "median"]
CellStatus = Literal["todo", "running", "done", "failed", "short"]


@dataclass(frozen=True, kw_only=True)
class WorkspaceRecord:
    """`workspace.json`. The first release wrote only the format, and chose everything by plain accuracy."""

    format: int
    id: str = ""
    select_by: SelectionMetric = "accuracy"


@dataclass(frozen=True, kw_only=True)
class HistoryRow:
    """A row of `history.csv`: an epoch, an SVM's penalty or a probe's candidate. What does not apply is None."""

    epoch: int | None = None
    lr: float | None = None
    shrinkage: float | None = None
    penalty: float | None = None
    train_loss: float | None = None
    val_loss: float | None = None
    val_accuracy: float | None = None
    test_error: float | None = None
    selection_score: float | None = None  # as `merit`, if `select_by` is no plain accuracy
    # The other validation metrics, such as `val_ece`, and the terms of a recipe's loss
    curves: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "HistoryRow":
        """Undo `values`."""
        own = values.keys() & (vars(cls()).keys() - {"curves"})
        curves = {name: value for name, value in values.items() if name not in own}
        return cls(**{name: values[name] for name in own}, curves=curves)

    def values(self) -> dict[str, float]:
        """Return the columns that apply."""
        own = {name: value for name, value in vars(self).items() if value is not None and name != "curves"}
        return own | self.curves

    @property
    def merit(self) -> float:
        return merit_of(self.selection_score, self.val_accuracy)


def merit_of(selection_score: float | None, val_accuracy: float | None) -> float:
    """Give the validation metric that everything is chosen by, with the sign that makes higher better."""
    value = val_accuracy if selection_score is None else selection_score
    return WORST if value is None or math.isnan(value) else value


@dataclass(frozen=True, kw_only=True)
class Timings:
    """How long a trial took, over all its attempts."""

    seconds: float
    train_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What a trial ran on."""

    device: str
    name: str
    workers: int
    threads: int
    precision: str | None = None  # `fp32`, `bf16` or `fp16`; the first release did not record it
    compiled: bool | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingSummary:
    """What a method says of its own run."""

    outcome: TrialOutcome = "complete"
    epochs: int | None = None
    best_epoch: int | None = None
    classifier: str | None = None  # which a probe chose
    shrinkage: float | None = None
    penalty: float | None = None
    penalty_at_end: bool | None = None
    val_accuracy: float | None = None
    selection_score: float | None = None
    top1_error: float | None = None  # under `last5`, the median of five epochs
    # A probe's cross-validated class accuracy when the folds take no notice of the groups
    ungrouped_class_accuracy: float | None = None
    probe_accuracy: float | None = (
        None  # of a quick probe on the starting backbone, if the trial may be far below it
    )
    search: str | None = None  # the search that pruned it
    # The trial that computed its first epochs, or its whole model. `timings` leave those out.
    reused_from: str | None = None
    reused_epochs: int | None = None
    timings: Timings


@dataclass(frozen=True, kw_only=True)
class TrialResult(TrainingSummary):
    """`result.json`. Accuracies are on the test split, in percent. A trial that trains on all images has none."""

    accuracy: float | None = None
    class_accuracy: float | None = None
    classes: int
    train_images: int
    finished: float
    versions: dict[str, str]
    hardware: Hardware
    decode: str | None = None  # as `model.decode`; the first release always decoded in full
    val_metrics: dict[str, float] | None = None  # the selected weights' other validation metrics
    provenance: Provenance | None = None

    @property
    def merit(self) -> float:
        return merit_of(self.selection_score, self.val_accuracy)

    @property
    def has_model(self) -> bool:
        """False for a trial that diverged in its first epoch, or that a user's Tuner stopped."""
        return self.outcome == "complete" or self.best_epoch is not None


@dataclass(frozen=True, kw_only=True)
class Failure:
    """`failure.json`: why a trial's last attempt failed."""

    cause: str
    details: str = ""


@dataclass(frozen=True, kw_only=True)
class RemedyTry:
    """One strength of a remedy, and how it did on validation data."""

    tau: float | None = None
    decay: float | None = None
    val_accuracy: float | None = None  # None if the trial has no validation images


@dataclass(frozen=True, kw_only=True)
class FittedRemedy(RemedyTry):
    """A remedy's `fitted.json`: the strength that validation chose, and all that were tried."""

    tried: tuple[RemedyTry, ...]


@dataclass(frozen=True, kw_only=True)
class BestRemedy:
    """The `fitted.json` of `remedy: best`: its pick, and each remedy's validation accuracy."""

    picked: str
    val_accuracy: float
    tried: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class SearchRecord:
    """`searches/<id>.json`: each candidate's values, in order, and whether the space is used up."""

    candidates: tuple[dict[str, Any], ...] = ()
    exhausted: bool = False
    rule: PruningRule = "median"  # the only one up to release 0.3
    continues: tuple[str, ...] = ()  # the ids of the searches whose candidates it took over


@dataclass(frozen=True, kw_only=True)
class CellRecord:
    """One cell in `cells.json`. `at` is its place on the grid."""

    experiment: str
    seed: int
    at: str
    settings: dict[str, Any]
    classes: int | None
    train_images: int | None
    trial: str | None
    status: CellStatus
    reason: str | None
    folds: tuple[str, ...] = ()  # the trials of its folds

    @property
    def name(self) -> str:
        return f"{self.experiment} {self.at}".strip()


@dataclass(frozen=True, kw_only=True)
class SearchProgress:
    """One search in `cells.json`."""

    experiment: str
    trials: tuple[str, ...]
    to_propose: int
    name: str = ""
    places: tuple[str, ...] = ()  # the values of each of `trials`
    winner: str | None = None
    id: str = ""
    space: str = ""  # in words
    epochs: int = 0
    epochs_saved: int = 0  # by pruning


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """`cells.json`: the cells of a study's last run, and the id of the collection that it ran on."""

    trials: int = 0
    cells: tuple[CellRecord, ...] = ()
    searches: tuple[SearchProgress, ...] = ()
    collection: str = ""

    @classmethod
    def of(
        cls, cells: Iterable[CellRecord], searches: Iterable[SearchProgress], collection: str
    ) -> "RunRecord":
        cells = tuple(cells)
        trials = len(cls(cells=cells).trial_ids)
        return cls(trials=trials, cells=cells, searches=tuple(searches), collection=collection)

    @property
    def trial_ids(self) -> set[str]:
        names = {name for cell in self.cells for name in (cell.trial, *cell.folds) if name}
        return names.union(*(search.trials for search in self.searches))


@dataclass(frozen=True)
class Snapshot:
    """A collection that a study ran on, and the fingerprint of its `collection` and `split` keys then."""

    collection: str
    settings: str = ""


@dataclass(frozen=True, kw_only=True)
class StudyRecord:
    """`study.json`: which study a folder belongs to, and all that its runs have used."""

    name: str = ""
    file: Link | None = None  # from the workspace; a study that is a dict has none
    contents: str = ""  # the fingerprint of its keys when it last ran
    snapshots: tuple[Snapshot, ...] = ()  # the latest last
    related_by: str = ""  # the key of the backbone in whose features related images were looked for
    trials: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CollectionRecord:
    """`collections/<id>/collection.json`: how a collection was read and split."""

    images_root: str
    read_as: str
    notes: tuple[str, ...]
    has_own_split: bool
    split: Split
    groups_are_sites: bool = False
    taxonomy: dict[str, dict[str, str]] = field(default_factory=dict)
    groupings: tuple[Grouping, ...] = ()
    images_root_from_workspace: str | None = None

    def root(self, workspace: StoragePath) -> StoragePath:
        return Link(self.images_root, self.images_root_from_workspace).follow(workspace)


@dataclass(frozen=True, kw_only=True)
class RelatedRecord:
    """`related/<id>.json`: a collection's groups once its features were looked at. `names` is empty if none changed."""

    groupings: tuple[Grouping, ...]
    notes: tuple[str, ...]
    names: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ResolvedBackbone:
    """What some `model` settings came to. `key` is their fingerprint."""

    key: str
    backbone: BackboneSpec
    # The defaults of the backbone's family. A later release's do not change what has been run.
    defaults: FamilyDefaults | None = None
    training_defaults: dict[str, dict[str, Any]] = field(
        default_factory=dict
    )  # as releases up to 0.3 wrote them


@dataclass(frozen=True, kw_only=True)
class ResolvedInputs:
    """`inputs.json`: the backbones and the texts of users' losses and recipes, as they were when last run."""

    backbones: tuple[ResolvedBackbone, ...] = ()
    losses: dict[str, str] = field(default_factory=dict)
    # The methods of each recipe, so that a report need not run its code
    hooks: dict[str, tuple[str, ...]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # the digests of those among their arguments
    tests: dict[str, str] = field(default_factory=dict)  # the id of each further test set


@dataclass(frozen=True, kw_only=True)
class PlanRecord:
    """All that one run was planned from. `study` has its keys as JSON."""

    study: str
    collection: str
    inputs: ResolvedInputs

    @classmethod
    def of(cls, study: Study, collection: str, inputs: ResolvedInputs) -> "PlanRecord":
        document = without_sections(study.document, ["workspace", "tracking_uri"])
        return cls(study=json.dumps(document), collection=collection, inputs=inputs)

    @property
    def document(self) -> dict[str, Any]:
        return dict(json.loads(self.study))


@dataclass(frozen=True)
class PlanRecords:
    """`plans.json`: a study's last run, and before it those that still have a result without a successor."""

    plans: tuple[PlanRecord, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RunningTrial:
    """One trial in `running.json`. It had `first_epochs` of its `most_epochs` when it `started`."""

    trial: str
    name: str
    started: float
    first_epochs: int = 0
    most_epochs: int | None = None


@dataclass(frozen=True)
class RunningTrials:
    """`running.json`."""

    trials: tuple[RunningTrial, ...] = ()


@dataclass(frozen=True, kw_only=True)
class FitRecord:
    """`fit.json`: the options of the last `fit` by dotted key, and the experiments (`methods`) that its study had."""

    collection: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    methods: tuple[str, ...] = ()
    # The fingerprints of the study that it wrote, and of the one before, which a kill in between leaves there.
    studies: tuple[str, ...] = ()
    # For each file of corrections, the workspace's copy of it as it was then.
    saved_corrections: dict[str, str] = field(default_factory=dict)
    # The steps that made its model better, each with its experiment
    gainful: dict[str, dict[str, Any]] | None = None
    workspace: str = ""  # where it was, since the other paths may have moved along with it
