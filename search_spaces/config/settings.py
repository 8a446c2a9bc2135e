"""The settings of a cell, each declared once with its default, its limits and its help.

These are plain dataclasses, so that a trial can read them without pydantic. A default is part of the
workspace format: trial ids leave out the settings that have theirs, so one must never change.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from search_spaces.methods import METHODS, Method
from search_spaces.remedies import is_chosen_on_validation

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[*METHODS]


def setting(default: Any, description: str, **limits: Any) -> Any:
    """Declare a setting. pydantic reads the description and the limits from the field's metadata."""
    metadata = {"description": description, **limits}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


class Section:
    """A mapping in a study file."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True, kw_only=True)
class Dataset(Section):
    """The classes and training images that a cell draws."""

    shape: Literal["all", "uniform", "head_tail", "power_law", "exponential"] = setting(
        "all", "How the training images are spread over the classes."
    )
    classes: int | None = setting(
        None,
        "The number of classes, for `uniform` and `head_tail`. `exponential` takes all by default.",
        ge=2,
    )
    images: int | None = setting(None, "The training images in each class, for `uniform`.", ge=1)
    head_classes: int | None = setting(None, "How many of the first classes are the head.", ge=1)
    head_images: int | None = setting(None, "The training images in each head class, for `head_tail`.", ge=1)
    tail_images: int | None = setting(None, "The training images in each tail class, for `head_tail`.", ge=1)
    top_images: int | None = setting(
        None, "The training images in the first class, for `power_law` and `exponential`.", ge=1
    )
    ratio: float | None = setting(
        None, "How many times the last class's images the first class has, for `exponential`.", ge=1
    )
    min_images: int = setting(
        10, "A `power_law` ends before the first class that would have fewer images.", ge=1
    )
    head_exponent: float = setting(-0.3472, "The exponent of a `power_law` over the head.", le=0)
    tail_exponent: float = setting(-1.7135, "The exponent of a `power_law` over the tail.", lt=0)
    max_images: int | None = setting(None, "The most training images that a class may have, for `all`.", ge=1)
    train_on: Literal["all", "head", "tail"] = setting(
        "all", "The classes to keep, for training, validation and testing alike."
    )
    validate_on: Literal["all", "head"] = setting(
        "all", "The classes whose validation images decide when to stop and what to keep."
    )


@dataclass(frozen=True, kw_only=True)
class Model(Section):
    """The network, and how it sees an image."""

    name: str = setting(
        "inception_v3",
        "A timm name, `resnet32`, or a Hugging Face repository or folder for timm, transformers or open_clip.",
    )
    args: dict[str, Any] = setting(
        dict,
        "Arguments for `timm.create_model`, or values for another library's configuration of the network.",
    )
    weights: str = setting(
        "pretrained", "The weights to start from: `pretrained`, `random`, or a safetensors or PyTorch file."
    )
    image_size: int | None = setting(
        None, "The side of the network's square input, in pixels; by default the model's own.", ge=8, le=4096
    )
    source_size: int | None = setting(
        None,
        "Training crops come from images shrunk to this shorter side; by default 2 × `image_size`.",
        ge=8,
    )
    eval_crop: float | Literal["full"] = setting(
        0.875,
        "The share of the shorter side that the centre crop for scoring keeps. `full` squeezes the whole frame.",
    )
    decode: Literal["reduced", "full"] = setting(
        "reduced",
        "How large JPEGs are decoded for the centre crop. `reduced` is faster, at down to an eighth of their size.",
    )
    features: Literal["last", "layers"] = setting(
        "last", "A probe's features: the `last` layer's, or those of several `layers`, from the same pass."
    )
    pixel_range: tuple[float, ...] = setting(
        (),
        "The values that are black and white in images of over 8 bits, as `[low, high]`; by default the collection's.",
        max_length=2,
    )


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
    padding: int | None = setting(
        None,
        "In place of `area` and `aspect`: pad the image by this many black pixels, and crop it back.",
        ge=0,
    )
    whole: bool = setting(
        False,
        "In place of any crop: squeeze the whole frame. It is an adapter's default under `model.eval_crop: full`.",
    )
    flip: bool = setting(True, "Mirror half of the crops.")
    brightness: float = setting(
        0.125, "Brighten or darken by up to this much, where black is 0 and white is 1.", ge=0, le=1
    )
    saturation: float = setting(0.5, "Raise or lower the saturation by up to this share.", ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class OwnLoss(Section):
    """A loss that the user wrote."""

    use: str = setting("", "Your loss, as `file.py:ClassName`. The path starts from the study file.")
    args: dict[str, Any] = setting(dict, "Arguments for your loss, which come after the classes' counts.")

    @property
    def file(self) -> str:
        return self.use.rpartition(":")[0]

    @property
    def class_name(self) -> str:
        return self.use.rpartition(":")[2]


@dataclass(frozen=True, kw_only=True)
class Training(Section):
    """The recipe of a fine-tune or an adapter."""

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
    clip_norm: float | None = setting(
        None, "Shrink a batch's gradient to this length, if it is longer. With `null`, never.", gt=0
    )
    init: Literal["default", "zero", "probe", "goyal"] = setting(
        "default",
        "How the new classifier starts: as its library has it, at `zero`, or as a `probe` on the frozen features. "
        "`goyal` draws it from N(0, 0.01²), and starts residual blocks at zero scale.",
    )
    batch_norm: Literal["train", "frozen", "recomputed"] = setting(
        "train",
        "Batch norm's statistics follow the batches, stay `frozen` as they were pretrained, or are `recomputed` "
        "after each epoch.",
    )
    loss: Literal["cross_entropy", "logit_adjusted", "class_balanced"] | OwnLoss = setting(
        "cross_entropy", "The training loss: a name, or your own as `{use: file.py:ClassName, args: {...}}`."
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


@dataclass(frozen=True, kw_only=True)
class Svm(Section):
    """The penalty sweep of an SVM."""

    penalties: tuple[float, ...] = setting(
        (0.0001, 0.001, 0.01, 0.1, 1.0, 10.0),
        "The values of C to try. A larger one regularises less.",
        min_length=1,
    )
    patience: int | None = setting(
        2, "Stop after this many penalties above the lowest validation loss. With `null`, try them all.", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class Probe(Section):
    """A classifier on frozen features. What is left open is chosen by cross-validation."""

    classifier: Literal["best", "means", "logistic"] = setting(
        "best", "Whitened class `means`, `logistic` regression, or the `best` of the two by cross-validation."
    )
    shrinkage: float | None = setting(
        None, "How far `means` shrinks the covariance toward a sphere; by default it is chosen.", gt=0, le=1
    )
    penalty: float | None = setting(
        None, "The C of `logistic`, where a larger one regularises less; by default it is chosen.", gt=0
    )


@dataclass(frozen=True, kw_only=True)
class Adapter(Section):
    """The small trained modules inside a frozen vision transformer."""

    width: int | None = setting(
        None, "The width inside each adapter; by default it grows with the number of classes.", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class Settings(Section):
    """All that an experiment can override, put on a grid or search."""

    method: MethodName = setting(
        "finetune", "Train all layers, or adapters; or an SVM or a probe on frozen features."
    )
    dataset: Dataset = setting(Dataset, "The classes and training images that a cell draws.")
    model: Model = setting(Model, "The network, and how it sees an image.")
    training: Training = setting(Training, "The recipe of a fine-tune or an adapter.")
    svm: Svm = setting(Svm, "The penalty sweep of an SVM.")
    probe: Probe = setting(Probe, "The classifier of a probe.")
    adapter: Adapter = setting(Adapter, "The modules that an adapter trains.")
    remedy: Literal["none", "logit_adjust", "tau_norm", "ncm", "crt", "lws", "best", "logit_adjust_fixed"] = (
        setting("none", "An adjustment in favour of rare classes, which is made after training.")
    )

    @property
    def method_info(self) -> Method:
        return METHODS[self.method]

    @property
    def needs_validation(self) -> bool:
        """Whether the method or the remedy chooses anything on validation images."""
        if is_chosen_on_validation(self.remedy):
            return True
        if self.method_info.trains_on_images:
            return self.training.select == "best"
        return not self.method_info.cross_validates
