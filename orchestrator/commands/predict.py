"""`longtail predict`: classes and probabilities for any number of images, written as they come."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import pandas as pd
from scipy.special import softmax

from orchestrator.console import progress_bar, say
from search_spaces.config.study import Columns, Source
from search_spaces.errors import BadInput, counted
from storage.collection.annotations import read_annotations
from storage.collection.readers.folders import list_images
from storage.collection.readers.forms import ENDINGS
from storage.fs.paths import StoragePath, resolve_path
from storage.fs.tables import csv_text
from trainables.inference.streaming import open_classifier, stream_scores

CHUNK = 256


def _images(argument: str, alone: bool) -> Iterator[tuple[str, StoragePath]]:
    """Yield each image's name and place. Names start from the folder, if only one was given."""
    place = StoragePath(resolve_path(argument))
    if place.kind() == "directory":
        prefix = "" if alone else argument.rstrip("/") + "/"
        yield from ((prefix + name, place / name) for name in list_images(place))
    elif place.name.rpartition(".")[2].lower() in ENDINGS:
        reading = read_annotations(
            Source(path=place.url, columns=Columns(label="none", group="none")), labelled=False
        )
        yield from ((name, reading.root / name) for name in reading.table["image"].unique())
    else:
        yield argument, place


def write_predictions(model: str, arguments: Sequence[str], output: str | None, top: int) -> None:
    """Write `image,predicted,probability` and the runners-up. Unreadable files are listed, and skipped."""
    if output and resolve_path(output) in map(resolve_path, arguments):
        raise BadInput(f"{output} is one of the inputs, and is left as it is. Name another file with -o.")
    names, places = itertools.tee(
        one for argument in arguments for one in _images(argument, len(arguments) == 1)
    )
    classifier = open_classifier(model)
    top, classes = min(top, len(classifier.classes)), np.array(classifier.classes, dtype=object)
    suffixes = ["", *(f"_{place}" for place in range(2, top + 1))]
    columns = ["image", *(name + suffix for suffix in suffixes for name in ("predicted", "probability"))]
    unreadable = 0

    def rows() -> Iterator[list[object]]:
        nonlocal unreadable
        for (name, _), scores in zip(
            names, stream_scores(classifier, (place for _, place in places)), strict=True
        ):
            if isinstance(scores, str):
                say(f"Unreadable: {name}: {scores}")
                unreadable += 1
            else:
                shares, best = softmax(scores.astype(float)), np.argsort(-scores, kind="stable")[:top]
                yield [name, *(value for one in best for value in (classes[one], round(shares[one], 6)))]

    stream, done = rows(), 0
    if not (chunk := list(itertools.islice(stream, CHUNK))):
        raise BadInput(f"There is no readable image in {', '.join(arguments)}.")
    with (
        StoragePath(resolve_path(output)).open_to_write() if output else nullcontext(sys.stdout) as file,
        progress_bar("Classifying") as progress,
    ):
        while chunk:
            if output and done:
                progress(done + len(chunk), None)
            file.write(csv_text(pd.DataFrame(chunk, columns=columns), header=not done))
            done, chunk = done + len(chunk), list(itertools.islice(stream, CHUNK))
    say(
        f"Classified {counted(done, 'image')}"
        + (f"; {unreadable:,} could not be read." if unreadable else ".")
    )
