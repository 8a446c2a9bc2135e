"""The `training` settings of a fine-tune or an adapter."""

from dataclasses import dataclass
from typing import Any, Literal

from search_spaces.config.keys import Section, setting

# CMO mixes no images in this many of the first epochs, and of the last.
CMO_PLAIN_EPOCHS = 3
SCHEDULE_KEYS = {"exponential": ("factor", "every"), "step": ("factor", "milestones")}


@dataclass(frozen=True, kw_only=True)
class Schedule(Section):
    """How the learning rate falls."""

    kind: Literal["exponential", "step", "cosine", "constant"] = setting(
        "exponential", "The form of the learning rate's fall."
    )
    factor: float | None = setting(
        None,
        "What each drop multiplies the rate by; by default 0.94 for `exponential`, and 0.1 for `step`.",
        gt=0,
        le=1,
    )
    every: int = setting(4, "The epochs between two drops, for `exponential`.", ge=1)
    milestones: tuple[int, ...] = setting((30, 60, 80), "The epochs after which the rate drops, for `step`.")


@dataclass(frozen=True, kw_only=True)
class Augment(Section):
    """Random changes to training images."""

    area: tuple[float, float] = setting(
        (0.1, 1.0), "The least and the greatest share of an image that a training crop covers."
    )
    aspect: tuple[float, float] = setting(
        (0.7, 1.33), "The least and the greatest ratio of a training crop's width to its height."
    )
    resizer: Literal["pillow", "torch"] = setting(
        "pillow",
        "The library that cuts such a crop. `torch` is twice as fast, and rounds it to whole pixels.",
    )
    padding: int | None = setting(
        None,
        "In place of `area` and `aspect`: pad the image by this many black pixels, and crop it back.",
        ge=0,
    )
    whole: bool = setting(
        False,
        "In place of any crop: squeeze the whole frame.",
    )
    flip: bool = setting(True, "Mirror half of the crops.")
    turns: bool = setting(
        False, "Turn each crop by a random number of quarter turns, for images that have no up."
    )
    policy: Literal["none", "randaugment", "trivial"] = setting(
        "none", "After the crop, apply torchvision's RandAugment or its TrivialAugment."
    )
    brightness: float = setting(
        0.125, "Brighten or darken by up to this much, where black is 0 and white is 1.", ge=0, le=1
    )
    saturation: float = setting(0.5, "Raise or lower the saturation by up to this share.", ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class OwnClass(Section):
    """A class that the user wrote."""

    use: str = setting("", "Your class, as `file.py:ClassName`. The path starts from the study file.")
    args: dict[str, Any] = setting(
        dict,
        "Arguments for your class, which come after the classes' counts. `{file: PATH}` is a file that it reads, and "
        "`{experiment: NAME}` another experiment's model.",
    )

    @property
    def file(self) -> str:
        return self.use.rpartition(":")[0]

    @property
    def class_name(self) -> str:
        return self.use.rpartition(":")[2]


@dataclass(frozen=True, kw_only=True)
class Mix(Section):
    """Training on mixtures of two images."""

    kind: Literal["mixup", "cutmix", "remix", "cmo"] = setting("mixup", "How two images are mixed.")
    alpha: float = setting(1.0, "The first image's share is drawn from Beta(α, α).", gt=0)


@dataclass(frozen=True, kw_only=True)
class ClassifierStage(Section):
    """More epochs in which only the classifier trains, on augmented images of all classes equally."""

    kind: Literal["crt", "lws", "mislas"] = setting(
        "crt",
        "Train a new classifier, or a scale for each class, or both the classifier and scales as MiSLAS does.",
    )
    epochs: int = setting(10, "The stage's epochs, which come after `max_epochs`.", ge=1)
    lr: float | None = setting(None, "The stage's first rate; by default `training.lr`.", gt=0)


@dataclass(frozen=True, kw_only=True)
class Training(Section):
    """The recipe of a fine-tune or an adapter."""

    defaults: Literal["backbone", "paper"] = setting(
        "backbone",
        "Where the keys that you leave out come from: the backbone's family, or the paper's recipe, as listed here.",
    )
    workers: int = setting(
        1,
        "The processes that train one model, each on a GPU if there are any. More than one uses Ray Train.",
        ge=1,
    )
    batch_size: int = setting(32, "The images in each update, over all workers.", ge=2)
    piece_size: int | None = setting(
        None,
        "The images in each forward pass; by default the smaller of 32 and `batch_size` / `workers`.",
        ge=2,
    )
    optimizer: Literal["sgd", "rmsprop", "adamw"] = setting(
        "sgd", "The optimizer. `rmsprop` is TensorFlow's, with ε = 1."
    )
    lr: float = setting(0.0045, "The learning rate.", gt=0)
    classifier_lr: float | None = setting(None, "The new classifier's learning rate; by default `lr`.", gt=0)
    layer_decay: float = setting(
        1.0,
        "Each layer's rate is this share of the next one's, from the top of the backbone down.",
        gt=0,
        le=1,
    )
    reference_batch: int | None = setting(
        None, "The batch size that `lr` is meant for. The rate is scaled by `batch_size` over this.", ge=1
    )
    warmup: Literal["none", "gradual", "constant", "from_zero"] = setting(
        "none",
        "For batches over `reference_batch`, `gradual` climbs from `lr` to the scaled rate, and `constant` holds `lr`. "
        "`from_zero` climbs from 0 at any batch size.",
    )
    warmup_epochs: int = setting(5, "The length of the warm-up, in epochs.", ge=1)
    momentum: float = setting(0.9, "The momentum, or AdamW's β₁.", ge=0, lt=1)
    nesterov: bool = setting(False, "Use Nesterov's momentum, for `sgd`.")
    weight_decay: float = setting(
        0.00004, "The weight decay. By default it does not apply to norms or biases.", ge=0
    )
    decay_all: bool = setting(False, "Apply `weight_decay` to norms and biases too.")
    clip_norm: float | None = setting(None, "Clip the gradient's norm to this. With `null`, never.", gt=0)
    ema: float | None = setting(
        None, "Validate and keep a moving average of the weights, with this decay at each update.", gt=0, lt=1
    )
    classifier: Literal["linear", "cosine"] = setting(
        "linear",
        "The new last layer. `cosine` scores by 30 times the cosine, and is the default under `loss: ldam`.",
    )
    init: Literal["default", "zero", "probe", "keep", "goyal"] = setting(
        "default",
        "How the new classifier starts: as its library has it, at `zero`, or as a `probe` on the frozen features. "
        "`keep` takes that of the starting weights. `goyal` draws it from N(0, 0.01²), and "
        "starts residual blocks at zero scale.",
    )
    batch_norm: Literal["train", "frozen", "recomputed"] = setting(
        "train",
        "Batch norm's statistics follow the batches, stay `frozen` as they were pretrained, or are `recomputed` "
        "after each epoch.",
    )
    loss: Literal["cross_entropy", "logit_adjusted", "class_balanced", "focal", "ldam"] | OwnClass = setting(
        "cross_entropy", "The training loss: a name, or your own as `{use: file.py:ClassName, args: {...}}`."
    )
    focal_gamma: float = setting(2.0, "How much the `focal` loss discounts easy images.", ge=0)
    ldam_margin: float = setting(0.5, "The rarest class's margin under `ldam`, as a cosine.", gt=0, le=2)
    reweight_from: int | None = setting(
        None, "The first epoch, counted from 1, in which a built-in loss has class-balanced weights.", ge=1
    )
    label_smoothing: float = setting(
        0.0, "The share of each target that is spread over all classes, in the built-in losses.", ge=0, lt=1
    )
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "`auto` is bf16 or else fp16 on a GPU. On a CPU that has bf16, it is bf16 from 5 million parameters up.",
    )
    schedule: Schedule = setting(Schedule, "How the learning rate falls.")
    sampling: Literal["natural", "uniform", "sqrt"] = setting(
        "natural", "Shuffle the images, or draw classes equally or by the square root of their counts."
    )
    max_epochs: int = setting(150, "The most epochs that a trial trains for.", ge=1)
    patience: int | None = setting(
        8,
        "Stop after this many epochs above the lowest validation loss. With `null`, never stop early.",
        ge=1,
    )
    min_updates: int = setting(0, "`patience` stops no trial before it has made this many updates.", ge=0)
    select: Literal["best", "last", "last5"] = setting(
        "best",
        "Which epoch to keep. `last5` keeps the last, and reports the median test error of the last five.",
    )
    augment: Augment = setting(Augment, "Random changes to training images.")
    mix: Mix | None = setting(None, "Train on mixtures of two images, as `{kind, alpha}`.")
    classifier_stage: ClassifierStage | None = setting(
        None, "Afterwards, train the classifier alone on balanced classes, as `{kind, epochs, lr}`."
    )
    recipe: OwnClass | None = setting(
        None, "A method of your own, as `{use: file.py:ClassName, args: {...}}`."
    )

    @property
    def all_epochs(self) -> int:
        """The most epochs of a trial, with those of its classifier stage."""
        return self.max_epochs + (self.classifier_stage.epochs if self.classifier_stage else 0)

    @property
    def own_classes(self) -> dict[str, OwnClass]:
        """The user's classes, by their key."""
        values = {"loss": self.loss, "recipe": self.recipe}
        return {key: value for key, value in values.items() if isinstance(value, OwnClass)}

    @property
    def balances_classes(self) -> bool:
        """Whether the loss or a later stage already makes up for unequal classes."""
        has_weights = self.loss in ("logit_adjusted", "class_balanced") or self.reweight_from is not None
        return has_weights or self.classifier_stage is not None
