"""Classes and probabilities for any number of images, written as they come."""

import itertools
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from orchestrator.terminal import progress_bar
from search_spaces.config.study import Columns, Source
from search_spaces.errors import BadInput
from search_spaces.wording import counted
from storage.collection.annotations import read_annotations
from storage.collection.readers.folders import list_images
from storage.collection.readers.forms import FORM_BY_ENDING
from storage.fs.paths import StoragePath, resolve_path
from storage.fs.tables import csv_text
from trainables.backbones.backbone import LoadedModel
from trainables.inference.model_folder import open_model
from trainables.inference.streaming import score_files

log = logging.getLogger("longtail.predict")

ROWS_PER_WRITE = 256


class NamedImage(NamedTuple):
    """An image, and what the output calls it."""

    name: str
    file: StoragePath


def find_images(arguments: Sequence[str]) -> Iterator[NamedImage]:
    """Yield the images in folders, annotation files and single files. Names start from a folder that is alone."""
    for argument in arguments:
        path = StoragePath(resolve_path(argument))
        if path.is_folder():
            prefix = "" if len(arguments) == 1 else argument.rstrip("/") + "/"
            yield from (NamedImage(prefix + name, path / name) for name in list_images(path))
        elif path.ending in FORM_BY_ENDING:
            source = Source(path=path.url, columns=Columns(label="none", group="none"))
            annotations = read_annotations(source, needs_labels=False)
            yield from (
                NamedImage(name, annotations.root / name) for name in annotations.table["image"].unique()
            )
        else:
            yield NamedImage(argument, path)


class Predictor:
    """Makes rows of `image,predicted,probability` and the runners-up. Unreadable files are logged, and skipped."""

    def __init__(self, model: LoadedModel, top: int) -> None:
        self._model = model
        self._top = min(top, len(model.classes))
        self.columns = ["image", "predicted", "probability"]
        for place in range(2, self._top + 1):
            self.columns += [f"predicted_{place}", f"probability_{place}"]
        self.unreadable = 0

    def tables(self, images: Iterable[NamedImage]) -> Iterator[pd.DataFrame]:
        """Yield the predictions a few rows at a time."""
        rows = self._rows(images)
        while chunk := list(itertools.islice(rows, ROWS_PER_WRITE)):
            yield pd.DataFrame(chunk, columns=self.columns)

    def _rows(self, images: Iterable[NamedImage]) -> Iterator[list[object]]:
        for_names, for_scoring = itertools.tee(images)
        all_scored = score_files(self._model, (image.file for image in for_scoring))
        for image, scored in zip(for_names, all_scored, strict=True):
            if scored.scores is None:
                log.warning("Unreadable: %s: %s", image.name, scored.problem)
                self.unreadable += 1
                continue
            probabilities = softmax(scored.scores.astype(float))
            row: list[object] = [image.name]
            for index in np.argsort(-scored.scores, kind="stable")[: self._top]:
                row += [self._model.classes[index], round(probabilities[index], 6)]
            yield row


def write_predictions(model: str, arguments: Sequence[str], output: str | None, top: int) -> None:
    """Write predictions as CSV, to a file or to standard output."""
    if output and resolve_path(output) in map(resolve_path, arguments):
        raise BadInput(f"{output} is one of the inputs, and is left as it is. Name another file with -o.")
    predictor = Predictor(open_model(model), top)
    tables = predictor.tables(find_images(arguments))
    first = next(tables, None)  # before the output is opened, and so emptied
    if first is None:
        raise BadInput(f"There is no readable image in {', '.join(arguments)}.")
    destination = StoragePath(resolve_path(output)).open_to_write() if output else nullcontext(sys.stdout)
    with destination as file, progress_bar("Classifying") as progress:
        file.write(csv_text(first))
        done = len(first)
        for table in tables:
            file.write(csv_text(table, header=False))
            done += len(table)
            if output:  # else the bar would mix with the rows
                progress(done, None)
    unreadable = f"; {predictor.unreadable:,} could not be read" if predictor.unreadable else ""
    log.info("Classified %s%s.", counted(done, "image"), unreadable)
