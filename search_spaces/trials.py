"""Trial specs and their ids. Cells whose work comes to the same thing get the same id."""

import dataclasses
import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from search_spaces.config.keys import flatten, within
from search_spaces.config.settings import Dataset, Model, OwnLoss, Schedule, Settings, Svm, Training
from search_spaces.hashing import fingerprint
from search_spaces.shapes.counts import unused_keys
from search_spaces.shapes.subsets import Subset

PIECE_SIZE = 32
SCHEDULE_KEYS = {"exponential": ("factor", "every"), "step": ("factor", "milestones")}
SCHEDULE_FACTORS = {"exponential": 0.94, "step": 0.1}


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """`model`, with all that it left to timm filled in. `weights` is a file's digest, if it was one."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    weights: str
    image_size: int
    source_size: int | None
    eval_crop: float | Literal["full"]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    weights_file: str | None = None

    def identity(self) -> dict[str, Any]:
        """Return what decides this network's outputs."""
        return {key: value for key, value in vars(self).items() if key != "weights_file"}


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """All that a trial needs besides its list of images. `head` is set if only the head validates."""

    id: str
    method: str
    seed: int
    model: BackboneSpec
    training: Training = field(default_factory=Training)
    svm: Svm = field(default_factory=Svm)
    head: tuple[str, ...] | None = None
    loss_source: str | None = None
    # These say where the trial came from, and do not decide its result.
    dataset: Dataset = field(default_factory=Dataset)
    images_root: str = ""
    collection: str = ""

    def settings(self) -> dict[str, Any]:
        """List the trial's settings by dotted key."""
        net = self.model
        model = Model(**{key: getattr(net, key) for key in vars(Model())})
        whole = Settings(dataset=self.dataset, model=model, training=self.training, svm=self.svm)
        flat = dotted(replace(whole, method=self.method))  # type: ignore[arg-type]
        return {key: value for key, value in flat.items() if key != "remedy"}


@dataclass(frozen=True, kw_only=True)
class StopConditions:
    """What may end a fine-tune early: a time, and the validation curves of its rivals in a search."""

    deadline: float = math.inf
    search: str | None = None
    completed_curves: tuple[tuple[float, ...], ...] = ()


def resolve(settings: Settings, network: BackboneSpec) -> Settings:
    """Fill in the settings whose defaults depend on others."""
    training, schedule = settings.training, settings.training.schedule
    piece = training.piece_size or min(PIECE_SIZE, training.batch_size // training.workers)
    training = replace(
        training,
        piece_size=min(piece, training.batch_size),
        schedule=replace(schedule, factor=schedule.factor or SCHEDULE_FACTORS.get(schedule.kind)),
    )
    model = replace(settings.model, image_size=network.image_size, source_size=network.source_size)
    return replace(settings, training=training, model=model)


def dotted(settings: Settings) -> dict[str, Any]:
    """List by dotted key the settings that apply to a cell's method and shape."""
    flat = flatten(dataclasses.asdict(settings))
    if "training.loss.use" in flat:
        flat["training.loss"] = flat.pop("training.loss.use")
    ignored = ["training", "model.source_size"] if settings.method == "svm" else ["svm"]
    ignored += [f"dataset.{key}" for key in unused_keys(settings.dataset.shape)]
    return {key: value for key, value in flat.items() if not any(within(key, other) for other in ignored)}


def make_spec(
    settings: Settings,
    seed: int,
    network: BackboneSpec,
    draw: Subset,
    images_hash: str,
    loss_source: str | None,
) -> TrialSpec:
    """Reduce a cell's resolved settings to the work that they ask for, and name it."""
    head = tuple(sorted(draw.validated)) if draw.head_validates else None
    spec = TrialSpec(
        id="", method=settings.method, seed=seed, model=network, head=head, dataset=settings.dataset
    )
    if settings.method == "svm":
        svm = replace(settings.svm, penalties=tuple(sorted(set(settings.svm.penalties))))
        spec = replace(spec, svm=svm, model=replace(network, source_size=None))
    else:
        training = _same_work(settings.training, balanced=len(set(draw.counts)) == 1)
        spec = replace(spec, training=training, loss_source=loss_source)
    return replace(spec, id=fingerprint(_identity(spec) | {"images": images_hash}))


def _same_work(training: Training, balanced: bool) -> Training:
    """Return settings that would change nothing to their defaults."""
    default, kind = Training(), training.schedule.kind
    kept = {key: getattr(training.schedule, key) for key in SCHEDULE_KEYS.get(kind, ())}
    training = replace(training, schedule=Schedule(kind=kind, **kept))
    if balanced:
        training = replace(training, sampling="natural")
    if training.warmup == "none" or training.batch_size <= (training.reference_batch or 0):
        training = replace(training, warmup="none", warmup_epochs=default.warmup_epochs)
    if training.select == "last5":
        training = replace(training, patience=None)
    return training


def _identity(spec: TrialSpec) -> dict[str, Any]:
    """Gather what decides a result. Leaving defaults out lets a new setting keep the old ids."""
    training = replace(spec.training, workers=1)
    if isinstance(training.loss, OwnLoss):
        training = replace(training, loss=replace(training.loss, use=training.loss.use.rpartition(":")[2]))
    chosen = flatten(dataclasses.asdict(Settings(training=training, svm=spec.svm)))
    defaults = flatten(dataclasses.asdict(Settings()))
    changed = {key: value for key, value in chosen.items() if key not in defaults or value != defaults[key]}
    return changed | {
        "method": spec.method,
        "seed": spec.seed,
        "model": spec.model.identity(),
        "head": spec.head,
        "loss_source": spec.loss_source,
    }
