"""The methods: the ways in which a trial can learn.

A method is one module in `trainables` with a function `run(folder, worker, stop)`, and one entry in `METHODS`.
Other code asks the entry what it needs to know, and never compares the method's name.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Method:
    """A method's settings, what it needs prepared, and how it runs."""

    name: str
    # What the report calls it, and how a model's card introduces it.
    title: str
    description: str
    # The module whose `run` computes a trial. It is named rather than imported, since planning needs no torch.
    module: str
    # The section of the settings that it reads. It ignores the sections of other methods.
    section: str
    # Whether it trains on augmented images, epoch by epoch. If not, it needs only a frozen backbone's features.
    trains_on_images: bool
    # What one row of its history is.
    step: str
    # Whether its scores were trained as the logits of a softmax.
    scores_are_logits: bool = True
    # Whether the figures that the report quotes from the papers were made with it.
    has_published_figures: bool = False


FINETUNE = Method(
    name="finetune",
    title="fine-tune",
    description="A fine-tune of",
    module="trainables.finetune.loop",
    section="training",
    trains_on_images=True,
    step="epoch",
    has_published_figures=True,
)
SVM = Method(
    name="svm",
    title="SVM",
    description="A linear SVM on the features of",
    module="trainables.linear.svm",
    section="svm",
    trains_on_images=False,
    step="penalty",
    scores_are_logits=False,
)

# Reports show the methods in this order.
METHODS = {method.name: method for method in (FINETUNE, SVM)}


def ignored_sections(method: Method) -> list[str]:
    """Name the dotted keys and sections that make no difference to a method."""
    ignored = {other.section for other in METHODS.values()} - {method.section}
    if not method.trains_on_images:
        ignored.add("model.source_size")
    return sorted(ignored)
