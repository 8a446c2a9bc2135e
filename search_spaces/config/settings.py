"""The settings of a cell."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from search_spaces.config.keys import Section, setting
from search_spaces.config.training import Training
from search_spaces.methods import METHODS, Method

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[*METHODS]


# Logit adjustment at τ = 1. It has nothing to choose, so it needs no validation images, and is no rival in `best`.
FIXED_ADJUSTMENT = "logit_adjust_fixed"


def is_chosen_on_validation(remedy: str) -> bool:
    """Say whether a remedy needs validation images."""
    return remedy not in ("none", FIXED_ADJUSTMENT)


@dataclass(frozen=True, kw_only=True)
class Dataset(Section):
    """The classes and training images that a cell draws."""

    shape: Literal["all", "uniform", "head_tail", "power_law", "exponential"] = setting(
        "all", "How the training images are spread over the classes."
    )
    classes: int | None = setting(
        None,
        "The number of classes, for `uniform` and `head_tail`. `exponential` takes all that fill the split.",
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
    rank_by: Literal["images", "name"] = setting(
        "images",
        "Which classes come first, for `exponential`: the largest, or the first by name, as in CIFAR-LT.",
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
        "A timm name, `resnet32`, a Hugging Face repository or folder for timm, transformers or open_clip, or "
        "`file.py:function` for a network of your own.",
    )
    args: dict[str, Any] = setting(
        dict,
        "Arguments for `timm.create_model` or your function, or values for another library's configuration.",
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
    views: Literal["one", "mirror", "turns"] = setting(
        "one",
        "Average an image's features with those of its `mirror` image, or of all its eight quarter `turns` and flips.",
    )
    pixel_range: tuple[float, ...] = setting(
        (),
        "The values that are black and white in images of over 8 bits, as `[low, high]`; by default the collection's.",
        max_length=2,
    )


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

    variant: str | None = setting(
        None, "The name of one of the study's `variants`, whose settings then apply."
    )
    method: MethodName = setting(
        "finetune", "Train all layers, or adapters; or an SVM or a probe on frozen features."
    )
    dataset: Dataset = setting(Dataset, "The classes and training images that a cell draws.")
    model: Model = setting(Model, "The network, and how it sees an image.")
    start_from: str | None = setting(
        None,
        "Another experiment, whose model at the same seed and shared grid keys gives the starting weights.",
    )
    training: Training = setting(Training, "The recipe of a fine-tune or an adapter.")
    svm: Svm = setting(Svm, "The penalty sweep of an SVM.")
    probe: Probe = setting(Probe, "The classifier of a probe.")
    adapter: Adapter = setting(Adapter, "The modules that an adapter trains.")
    remedy: Literal["none", "logit_adjust", "tau_norm", "ncm", "crt", "lws", "best", "logit_adjust_fixed"] = (
        setting("none", "An adjustment in favour of rare classes, which is made after training.")
    )

    tested_folds: int | None = setting(
        None, "Under `split.folds`, train and test only the first this many folds; by default all.", ge=1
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
