"""The classes of timm's pretrained models, and matching a collection's labels to a model's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from timm.data import ImageNetInfo, infer_imagenet_subset

from search_spaces.errors import BadInput
from search_spaces.wording import name_some

SYNSET = r"(?<![A-Za-z\d])n\d{8}(?!\d)"


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def pretrained_classes(config: dict[str, object]) -> list[str]:
    """List the classes of a timm model's own classifier, in the order of its scores."""
    if names := config.get("label_names"):
        return list(names)  # type: ignore[call-overload]
    subset = infer_imagenet_subset(config)
    if subset is None:
        raise BadInput(
            f"{config.get('architecture')}.{config.get('tag')} has no classifier with known classes."
        )
    return list(ImageNetInfo(subset).label_names())


def _spellings(classes: Sequence[str]) -> dict[str, set[int]]:
    """Map every way of naming a class to its index: its name and, for a synset, each of its words."""
    lemmas = ImageNetInfo().label_descriptions(detailed=False, as_dict=True)
    spellings = defaultdict(set)
    for index, name in enumerate(classes):
        words = lemmas.get(name, "")
        for spelling in (name, words, *words.split(",")):
            spellings[_plain(spelling)].add(index)
    spellings.pop("", None)
    return spellings


def _matches(label: str, spellings: dict[str, set[int]]) -> set[int]:
    synset = re.search(SYNSET, label)
    by_synset = spellings.get(synset[0]) if synset else None
    return spellings.get(_plain(label)) or by_synset or set()


def match_labels(labels: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Find each label among a model's classes, by name or synset and never by position."""
    exact = {name: index for index, name in enumerate(classes)}
    spellings = _spellings(classes)
    found = {
        label: {exact[label]} if label in exact else _matches(label, spellings) for label in sorted(labels)
    }
    if unknown := [label for label, indices in found.items() if not indices]:
        raise BadInput(
            f"The model does not know these labels: {name_some(unknown)}. It knows {name_some(classes, 3)}."
        )
    for label, indices in found.items():
        if len(indices) > 1:
            choices = " or ".join(classes[index] for index in sorted(indices))
            raise BadInput(f"The label {label!r} could be the model's class {choices}. Use one of those.")
    return {label: indices.pop() for label, indices in found.items()}


def seen_in_imagenet(labels: Iterable[str]) -> list[str]:
    """List the labels that name one of ImageNet's thousand classes."""
    spellings = _spellings(ImageNetInfo().label_names())
    class_number = re.compile(r"^\d+\.")  # as in CUB's 001.Black_footed_Albatross
    return [label for label in labels if _matches(class_number.sub("", label), spellings)]
