"""ImageNet's classes, and matching a collection's labels to a model's."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import metadata

from search_spaces.errors import BadInput
from search_spaces.wording import name_some

SYNSET = r"(?<![A-Za-z\d])n\d{8}(?!\d)"


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _lines_of_timm_file(name: str) -> list[str]:
    """Read one of timm's lists. Importing timm for them would cost seconds."""
    return metadata.distribution("timm").locate_file(f"timm/data/_info/{name}").read_text().splitlines()


def imagenet_synsets() -> list[str]:
    """List ImageNet's thousand classes."""
    return _lines_of_timm_file("imagenet_synsets.txt")


@cache
def imagenet_lemmas() -> dict[str, str]:
    """Give the words for each of ImageNet's thousand classes."""
    lemmas = dict(line.split("\t") for line in _lines_of_timm_file("imagenet_synset_to_lemma.txt"))
    return {synset: lemmas[synset] for synset in imagenet_synsets()}


def _spellings(classes: Sequence[str]) -> dict[str, set[int]]:
    """Map every way of naming a class to its index: its name and, for a synset, each of its words."""
    lemmas = imagenet_lemmas()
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
    spellings = _spellings(imagenet_synsets())
    class_number = re.compile(r"^\d+\.")  # as in CUB's 001.Black_footed_Albatross
    return [label for label in labels if _matches(class_number.sub("", label), spellings)]
