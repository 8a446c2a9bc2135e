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
        "all", "How images are spread."
    )
    classes: int | None = setting(
        None, "Number of classes (`uniform`, `head_tail`). `exponential` takes all by default.", ge=2
    )
    images: int | None = setting(None, "Training images in each class (`uniform`).", ge=1)
    head_classes: int | None = setting(None, "How many of the first classes are the head.", ge=1)
    head_images: int | None = setting(None, "Training images in each head class (`head_tail`).", ge=1)
    tail_images: int | None = setting(None, "Training images in each tail class (`head_tail`).", ge=1)
    top_images: int | None = setting(
        None, "Training images in the first class (`power_law`, `exponential`).", ge=1
    )
    ratio: float | None = setting(None, "The first class's images over the last one's (`exponential`).", ge=1)
    min_images: int = setting(10, "A `power_law` ends before the first class with fewer.", ge=1)
    head_exponent: float = setting(-0.3472, "Slope of a `power_law` over the head.", le=0)
    tail_exponent: float = setting(-1.7135, "Slope of a `power_law` over the tail.", lt=0)
    max_images: int | None = setting(None, "Most training images in a class (`all`).", ge=1)
    train_on: Literal["all", "head", "tail"] = setting("all", "Keep only these classes, in all three splits.")
    validate_on: Literal["all", "head"] = setting("all", "The classes that decide stopping and selection.")


@dataclass(frozen=True, kw_only=True)
class Model(Section):
    """The network, and how it sees an image."""

    name: str = setting(
        "inception_v3",
        "A timm name, `resnet32`, or a Hugging Face repository or folder for timm, transformers or open_clip.",
    )
    args: dict[str, Any] = setting(
        dict, "Passed to `timm.create_model`, or set in the other libraries' configuration of the network."
    )
    weights: str = setting("pretrained", "`pretrained`, `random`, or a safetensors or PyTorch weights file.")
    image_size: int | None = setting(None, "Input side in pixels; by default the model's own.", ge=8, le=4096)
    source_size: int | None = setting(
        None,
        "Training crops come from images shrunk to this shorter side; by default 2 × `image_size`.",
        ge=8,
    )
    eval_crop: float | Literal["full"] = setting(
        0.875, "Share of the shorter side in the centre crop, or `full`: the whole frame, squeezed."
    )
    decode: Literal["reduced", "full"] = setting(
        "reduced",
        "`reduced` decodes a large JPEG at down to an eighth of its size for that crop.",
    )


@dataclass(frozen=True, kw_only=True)
class Schedule(Section):
    """How the learning rate falls."""

    kind: Literal["exponential", "step", "cosine", "constant"] = setting("exponential", "Its form.")
    factor: float | None = setting(
        None, "What each drop multiplies by; by default 0.94 (`exponential`) or 0.1 (`step`).", gt=0, le=1
    )
    every: int = setting(4, "Epochs between drops (`exponential`).", ge=1)
    milestones: tuple[int, ...] = setting((30, 60, 80), "The rate drops after these epochs (`step`).")


@dataclass(frozen=True, kw_only=True)
class Augment(Section):
    """Random changes to training images."""

    area: tuple[float, float] = setting((0.1, 1.0), "Range of the crop's share of the image.")
    aspect: tuple[float, float] = setting((0.7, 1.33), "Range of the crop's width over its height.")
    padding: int | None = setting(
        None,
        "In place of `area` and `aspect`: pad the image by this many black pixels, and crop it back.",
        ge=0,
    )
    flip: bool = setting(True, "Mirror half of the crops.")
    brightness: float = setting(0.125, "Add up to ± this, on a scale of 0 to 1.", ge=0, le=1)
    saturation: float = setting(0.5, "Multiply saturation by up to 1 ± this.", ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class OwnLoss(Section):
    """A loss that the user wrote."""

    use: str = setting("", "`file.py:ClassName`, relative to the study file.")
    args: dict[str, Any] = setting(dict, "Passed to the class, after the class counts.")

    @property
    def file(self) -> str:
        return self.use.rpartition(":")[0]

    @property
    def class_name(self) -> str:
        return self.use.rpartition(":")[2]


@dataclass(frozen=True, kw_only=True)
class Training(Section):
    """The recipe of a fine-tune or an adapter."""

    workers: int = setting(1, "Processes, with a GPU each where there are GPUs. Over 1 uses Ray Train.", ge=1)
    batch_size: int = setting(32, "Images per update, over all workers.", ge=2)
    piece_size: int | None = setting(
        None, "Images per forward pass; by default the smaller of 32 and `batch_size` / `workers`.", ge=2
    )
    optimizer: Literal["sgd", "rmsprop", "adamw"] = setting("sgd", "`rmsprop` is TensorFlow's, with ε = 1.")
    lr: float = setting(0.0045, "Learning rate.", gt=0)
    reference_batch: int | None = setting(None, "If set, the rate is `lr` × `batch_size` / this.", ge=1)
    warmup: Literal["none", "gradual", "constant", "from_zero"] = setting(
        "none",
        "For batches over `reference_batch`, `gradual` climbs from `lr` to the scaled rate, and `constant` holds `lr`. "
        "`from_zero` climbs from 0 at any batch size.",
    )
    warmup_epochs: int = setting(5, "Length of the warm-up.", ge=1)
    momentum: float = setting(0.9, "Momentum, or AdamW's β₁.", ge=0, lt=1)
    nesterov: bool = setting(False, "Nesterov momentum (`sgd`).")
    weight_decay: float = setting(0.00004, "Applies to weights, and by default not to norms or biases.", ge=0)
    decay_all: bool = setting(False, "Apply `weight_decay` to norms and biases too.")
    init: Literal["default", "goyal"] = setting(
        "default", "`goyal`: the last layer starts from N(0, 0.01²), new residual blocks from a zero scale."
    )
    loss: Literal["cross_entropy", "logit_adjusted", "class_balanced"] | OwnLoss = setting(
        "cross_entropy", "A name, or your own as `{use: file.py:ClassName, args: {...}}`."
    )
    label_smoothing: float = setting(0.0, "Applies to the built-in losses.", ge=0, lt=1)
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "`auto` is bf16 or else fp16 on a GPU. On a CPU that has bf16, networks of 5 million parameters use it.",
    )
    schedule: Schedule = setting(Schedule, "How the learning rate falls.")
    sampling: Literal["natural", "uniform", "sqrt"] = setting(
        "natural", "Shuffle the images, or draw classes equally or by the square root of their counts."
    )
    max_epochs: int = setting(150, "Most epochs.", ge=1)
    patience: int | None = setting(
        8, "Stop after this many epochs above the lowest validation loss. `null`: never.", ge=1
    )
    select: Literal["best", "last", "last5"] = setting(
        "best",
        "Keep the best epoch on validation, or the `last`. `last5` also takes the last five's median error.",
    )
    augment: Augment = setting(Augment, "Random changes to training images.")


@dataclass(frozen=True, kw_only=True)
class Svm(Section):
    """The penalty sweep of an SVM."""

    penalties: tuple[float, ...] = setting(
        (0.0001, 0.001, 0.01, 0.1, 1.0, 10.0), "Values of C.", min_length=1
    )
    patience: int | None = setting(
        2, "Stop after this many penalties above the lowest validation loss. `null`: never.", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class Probe(Section):
    """A classifier on frozen features. What is left open is chosen by cross-validation."""

    classifier: Literal["best", "means", "logistic"] = setting(
        "best", "Whitened class `means`, adjusted `logistic` regression, or the `best` of both."
    )
    shrinkage: float | None = setting(
        None, "How far `means` shrinks the covariance toward a sphere.", gt=0, le=1
    )
    penalty: float | None = setting(None, "The C of `logistic`: a larger one regularises less.", gt=0)


@dataclass(frozen=True, kw_only=True)
class Adapter(Section):
    """The small trained modules inside a frozen vision transformer."""

    width: int | None = setting(None, "Their hidden width; by default it grows with the classes.", ge=1)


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
        setting("none", "A repair for the tail, applied after training.")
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
