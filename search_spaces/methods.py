"""The methods: the ways in which a trial can learn.

A method is one module in `trainables` and one entry in `METHODS`. The module's `run(data, worker, stop, sharing)`
yields the row of each step but the last, and writes the trial's outcome.
Other code asks the entry what it needs to know, and never compares the method's name.
"""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Method:
    """A method's settings, what it needs prepared, and how it runs."""

    name: str
    # What the report calls it, and how a model's card introduces it.
    title: str
    description: str
    # The module whose `run` computes a trial. It is named rather than imported, since planning needs no torch.
    module: str
    # The sections of the settings that it reads. It ignores the sections of other methods.
    sections: tuple[str, ...]
    # Settings whose defaults differ under this method, nested as in a study file.
    defaults: dict[str, Any] = field(default_factory=dict, compare=False)
    # Whether it trains on augmented images, epoch by epoch.
    trains_on_images: bool
    # Whether the backbone's weights stay as they start. It then reads the feature store, and saves no backbone.
    freezes_backbone: bool
    # Whether it works only inside a vision transformer.
    needs_transformer: bool = False
    # Whether it cross-validates by group inside its training images, and so needs no validation part.
    cross_validates: bool = False
    # Whether it can use features from several depths of the backbone.
    reads_layers: bool = False
    # What one row of its history is.
    step: str
    # Whether its scores were trained as the logits of a softmax.
    scores_are_logits: bool = True
    # Whether it makes up for unequal classes, whatever its settings.
    balances_classes: bool = False
    # Whether the figures that the report quotes from the papers were made with it.
    has_published_figures: bool = False


FINETUNE = Method(
    name="finetune",
    title="fine-tune",
    description="A fine-tune of",
    module="trainables.finetune.loop",
    sections=("training",),
    trains_on_images=True,
    freezes_backbone=False,
    step="epoch",
    has_published_figures=True,
)
# The defaults are LIFT's recipe (Shi et al. 2024), but for its logit-adjusted loss.
ADAPTER = Method(
    name="adapter",
    title="adapter",
    description="Adapters inside",
    module="trainables.finetune.adapter",
    sections=("training", "adapter"),
    defaults={
        "training": {
            "lr": 0.01,
            "batch_size": 128,
            "weight_decay": 0.0005,
            "schedule": {"kind": "cosine"},
            "max_epochs": 10,
            "select": "last",
            "augment": {"brightness": 0.0, "saturation": 0.0},
        }
    },
    trains_on_images=True,
    freezes_backbone=True,
    needs_transformer=True,
    step="epoch",
)
PROBE = Method(
    name="probe",
    title="probe",
    description="A probe on the features of",
    module="trainables.linear.probe",
    sections=("probe",),
    trains_on_images=False,
    freezes_backbone=True,
    cross_validates=True,
    reads_layers=True,
    balances_classes=True,
    step="candidate",
)
SVM = Method(
    name="svm",
    title="SVM",
    description="A linear SVM on the features of",
    module="trainables.linear.svm",
    sections=("svm",),
    trains_on_images=False,
    freezes_backbone=True,
    step="penalty",
    scores_are_logits=False,
)

# Reports show the methods in this order.
METHODS = {method.name: method for method in (FINETUNE, SVM, PROBE, ADAPTER)}
METHOD_SECTIONS = sorted({section for method in METHODS.values() for section in method.sections})


def sections_of_other_methods(method: Method) -> list[str]:
    """Name the sections of the settings that only other methods read."""
    return [section for section in METHOD_SECTIONS if section not in method.sections]


def ignored_sections(method: Method) -> list[str]:
    """Name the dotted keys and sections that make no difference to a method."""
    ignored = set(sections_of_other_methods(method))
    if not method.trains_on_images:
        ignored.add("model.source_size")
    if not method.reads_layers:
        ignored.add("model.features")
    return sorted(ignored)
