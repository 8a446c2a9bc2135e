"""Trial specs and their ids. Cells whose work comes to the same thing get the same id."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal

from search_spaces.config.keys import flatten, without_sections
from search_spaces.config.references import EXPERIMENT, PLAIN_PATH, resolved_args
from search_spaces.config.settings import Adapter, Dataset, Model, Probe, Settings, Svm
from search_spaces.config.study import Report
from search_spaces.config.training import SCHEDULE_KEYS, Augment, OwnClass, Schedule, Training
from search_spaces.hashing import code_reached_by, fingerprint
from search_spaces.methods import METHOD_SECTIONS, METHODS, Method, ignored_sections
from search_spaces.metrics import (
    PARTIAL_METRICS,
    PLAIN_SELECTION,
    SHOT_METRICS,
    VALIDATION_METRICS,
    MetricCode,
)
from search_spaces.shapes.counts import keys_of_other_shapes
from search_spaces.shapes.subsets import Subset

DEFAULT_PIECE_SIZE = 32
SCHEDULE_FACTORS = {"exponential": 0.94, "step": 0.1}


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """The `model` settings, with all that they left to the backbone's library filled in."""

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    weights: str  # `pretrained`, `random`, the digest of `weights_file`, or `trial:` and an id
    image_size: int
    source_size: int | None
    eval_crop: float | Literal["full"]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    decode: Literal["reduced", "full"] = "reduced"
    pixel_range: tuple[float, ...] = ()
    layer_widths: tuple[int, ...] = ()  # of each depth's features, under `model.features: layers`
    views: Literal["one", "mirror", "turns"] = "one"
    weights_file: str | None = None
    library: str = "timm"
    revision: str | None = None  # the commit, if `name` is a Hugging Face repository
    config: str | None = None  # the library's own description of the network, as JSON; a timm name needs none

    @property
    def features(self) -> str:
        return "layers" if self.layer_widths else "last"

    @property
    def starting_trial(self) -> str | None:
        """The id of the trial whose model gives the weights."""
        return self.weights.removeprefix("trial:") if self.weights.startswith("trial:") else None

    def starting_from(self, trial_id: str) -> "BackboneSpec":
        return replace(self, weights=f"trial:{trial_id}", weights_file=None)

    def identity(self) -> dict[str, Any]:
        """Return what decides this backbone's outputs."""
        left_out = ["weights_file"] if self.config else ["weights_file", "library", "revision", "config"]
        if self.decode == "reduced":  # the default, which ids leave out
            left_out.append("decode")
        if self.views == "one":
            left_out.append("views")
        left_out += [key for key in ("pixel_range", "layer_widths") if not getattr(self, key)]
        return without_sections(vars(self), left_out)

    def frozen(self) -> "BackboneSpec":
        """Return the backbone as the feature store knows it: without what only training on images uses."""
        return replace(self, source_size=None)


@dataclass(frozen=True, kw_only=True)
class Reference:
    """A file or an experiment among a user's arguments. Its `id` is the file's digest, or that of the trial."""

    kind: str
    target: str  # as it was written
    id: str
    url: str = ""


@dataclass(frozen=True, kw_only=True)
class Measuring:
    """What a trial needs for its validation metrics. Only the one that it selects by decides its result."""

    own: tuple[MetricCode, ...] = ()
    head: tuple[str, ...] = ()
    shots: tuple[int, int] = Report().shots

    @property
    def names(self) -> tuple[str, ...]:
        return (*VALIDATION_METRICS, *(metric.name for metric in self.own))


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The git commit of the study's folder, if it has one, and the name of the run's list of installed packages."""

    commit: str | None = None
    dirty: bool | None = None
    packages: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """`spec.json`: all that a trial needs besides its list of images."""

    id: str
    method: str
    seed: int
    model: BackboneSpec
    training: Training = field(default_factory=Training)
    svm: Svm = field(default_factory=Svm)
    probe: Probe = field(default_factory=Probe)
    adapter: Adapter = field(default_factory=Adapter)
    head: tuple[str, ...] | None = None  # the classes that validate, if only the head does
    # The texts of the user's files, which travel with the trial
    loss_source: str | None = None
    recipe_source: str | None = None
    references: tuple[Reference, ...] = ()
    select_by: str = "accuracy"
    measuring: Measuring = field(default_factory=Measuring)
    # These say where the trial came from, and do not decide its result.
    dataset: Dataset = field(default_factory=Dataset)
    own_hooks: tuple[str, ...] = ()  # the methods that the user's recipe has
    images_root: str = ""
    collection: str = ""
    provenance: Provenance | None = None

    @property
    def method_info(self) -> Method:
        return METHODS[self.method]

    @property
    def frozen_model(self) -> "BackboneSpec":
        """The backbone whose stored features the trial reads. One that trains only starts from them, in one view."""
        return replace(self.model, views="one") if self.method_info.trains_on_images else self.model

    @property
    def trials_needed(self) -> list[str]:
        """The ids of the trials whose models it starts from or learns from."""
        teachers = [each.id for each in self.references if each.kind == EXPERIMENT]
        return list(filter(None, [self.model.starting_trial, *teachers]))

    @property
    def selecting_metric(self) -> str | None:
        """The name of `select_by` among the validation metrics, unless that is an accuracy over all classes."""
        return (
            None
            if self.select_by in PLAIN_SELECTION
            else "nll"
            if self.select_by == "val_loss"
            else self.select_by
        )

    def reference(self, kind: str, target: str) -> Reference:
        return next(each for each in self.references if (each.kind, each.target) == (kind, target))

    def method_sections(self) -> dict[str, Any]:
        """Return each method's section of the settings. Those of other methods have their defaults."""
        return {section: getattr(self, section) for section in METHOD_SECTIONS}

    def dotted_settings(self) -> dict[str, Any]:
        """List the trial's settings by dotted key."""
        model = Model(**{key: getattr(self.model, key) for key in vars(Model())})
        settings = Settings(method=self.method, dataset=self.dataset, model=model, **self.method_sections())
        dotted = dotted_settings(settings)
        return without_sections(
            dotted, ["variant", "start_from", "remedy", "tested_folds", "training.defaults"]
        )  # these belong to a cell, and not to its trial


@dataclass(frozen=True, kw_only=True)
class StopConditions:
    """What may end training from outside: a time, and its search's next rung or completed candidates."""

    deadline: float = math.inf
    search: str | None = None
    rung: int | None = None
    completed_curves: tuple[tuple[float, ...], ...] = ()


def resolve_defaults(settings: Settings, backbone: BackboneSpec) -> Settings:
    """Fill in the settings whose defaults depend on others."""
    training = settings.training
    piece_size = training.piece_size or min(DEFAULT_PIECE_SIZE, training.batch_size // training.workers)
    factor = training.schedule.factor or SCHEDULE_FACTORS.get(training.schedule.kind)
    training = replace(
        training,
        piece_size=min(piece_size, training.batch_size),
        schedule=replace(training.schedule, factor=factor),
    )
    model = replace(settings.model, image_size=backbone.image_size, source_size=backbone.source_size)
    return replace(settings, training=training, model=model)


def dotted_settings(settings: Settings) -> dict[str, Any]:
    """List by dotted key the settings that apply to a cell's method and shape."""
    dotted = flatten(asdict(settings))
    for key in settings.training.own_classes:
        dotted[f"training.{key}"] = dotted.pop(f"training.{key}.use")
    ignored = ignored_sections(settings.method_info)
    ignored += [f"dataset.{key}" for key in keys_of_other_shapes(settings.dataset.shape)]
    return without_sections(dotted, ignored)


def make_spec(
    settings: Settings,
    seed: int,
    backbone: BackboneSpec,
    subset: Subset,
    images_hash: str,
    sources: Mapping[str, str],
    **others: Any,
) -> TrialSpec:
    """Reduce a cell's resolved settings to the work that they ask for, and give that its id.

    `sources` has the text of the file of each of the user's classes, by its key. `others` are fields of the spec.
    """
    method = settings.method_info
    sections: dict[str, Any] = {
        "training": _simplify_training(settings.training, subset.is_uniform),
        "svm": replace(settings.svm, penalties=tuple(sorted(set(settings.svm.penalties)))),
        "probe": _simplify_probe(settings.probe),
    }
    own_sections = {name: sections.get(name) or getattr(settings, name) for name in method.sections}
    spec = TrialSpec(
        id="",
        method=method.name,
        seed=seed,
        model=backbone if method.trains_on_images else backbone.frozen(),
        head=tuple(sorted(subset.validated_labels)) if subset.validates_on_head else None,
        loss_source=sources.get("loss"),
        recipe_source=sources.get("recipe"),
        dataset=settings.dataset,
        **own_sections,
        **others,
    )
    return replace(spec, id=fingerprint(identity_of(spec) | {"images": images_hash}))


def _simplify_training(training: Training, classes_are_equal: bool) -> Training:
    """Put the settings that would change nothing back to their defaults."""
    kind = training.schedule.kind
    used = {key: getattr(training.schedule, key) for key in SCHEDULE_KEYS.get(kind, ())}
    training = replace(training, defaults=Training().defaults, schedule=Schedule(kind=kind, **used))
    if training.classifier_lr == training.lr:
        training = replace(training, classifier_lr=None)
    if classes_are_equal:
        training = replace(training, sampling="natural")
    if training.augment.padding is not None or training.augment.whole:
        usual = Augment()
        augment = replace(training.augment, area=usual.area, aspect=usual.aspect, resizer=usual.resizer)
        training = replace(training, augment=augment)
    has_nothing_to_climb = training.warmup != "from_zero" and training.batch_size <= (
        training.reference_batch or 0
    )
    if training.warmup == "none" or has_nothing_to_climb:
        training = replace(training, warmup="none", warmup_epochs=Training().warmup_epochs)
    if training.select != "best" or training.patience is None:
        training = replace(training, patience=None, min_updates=0)
    return training


def _simplify_probe(probe: Probe) -> Probe:
    if probe.classifier == "means":
        return replace(probe, penalty=None)
    if probe.classifier == "logistic":
        return replace(probe, shrinkage=None)
    return probe


def identity_of(spec: TrialSpec) -> dict[str, Any]:
    """Gather what decides a result, but for the images. Leaving defaults out lets a new setting keep the old ids."""
    training = replace(spec.training, workers=1)
    # A file's contents are in the id, so its name need not be. Nor need an experiment's.
    unnamed: dict[str, Any] = {
        key: OwnClass(use=own.class_name, args=resolved_args(own.args, partial(_id_of_reference, spec)))
        for key, own in training.own_classes.items()
    }
    training = replace(training, **unnamed)
    sections = replace(spec, training=training).method_sections()
    chosen = flatten(asdict(Settings(**sections)))
    defaults = flatten(asdict(Settings()))
    changed = {key: value for key, value in chosen.items() if key not in defaults or value != defaults[key]}
    if spec.select_by != "accuracy":
        changed["select_by"] = selection_identity(spec)
    # Release 0.3 passed over these, and so computed something else under the same settings.
    if heeded := [hook for hook in spec.own_hooks if hook in ("optimizer", "step", "views", "eval")]:
        changed["hooks"] = heeded
    if files := [each.id for each in spec.references if each.kind == PLAIN_PATH]:
        changed["files"] = files
    if spec.recipe_source:
        changed["recipe_source"] = spec.recipe_source
    return changed | {
        "method": spec.method,
        "seed": spec.seed,
        "model": spec.model.identity(),
        "head": spec.head,
        "loss_source": spec.loss_source,
    }


def _id_of_reference(spec: TrialSpec, kind: str, target: str) -> dict[str, str]:
    return {kind: spec.reference(kind, target).id}


def selection_identity(spec: TrialSpec) -> Any:
    """Give all that the selecting metric depends on."""
    measuring = spec.measuring
    for own in measuring.own:
        if own.name == spec.select_by:
            return [code_reached_by(own.source, own.use.rpartition(":")[2]), own.higher_is_better]
    if spec.select_by in PARTIAL_METRICS:
        return [spec.select_by, measuring.shots if spec.select_by in SHOT_METRICS else measuring.head]
    return spec.select_by
