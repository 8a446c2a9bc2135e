"""Classes and probabilities for any number of images, as CSV or in the formats of camera-trap tools."""

import itertools
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from orchestrator.planning.loading import Overrides, load_options
from orchestrator.terminal import progress_bar
from orchestrator.workflows.pile import Pile, find_pile
from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.wording import counted
from storage.collection.samples import box_shares, sample_names
from storage.collection.writers import camtrap_dp, megadetector
from storage.collection.writers.prediction import Prediction
from storage.fs.paths import StoragePath, resolve_path
from storage.fs.tables import csv_text
from storage.progress import ProgressCallback, ignore_progress
from trainables.backbones.backbone import LoadedModel
from trainables.inference.model_folder import open_model
from trainables.inference.streaming import score_files

log = logging.getLogger("longtail.predict")

ROWS_PER_WRITE = 256
BOX_COLUMNS = ["x", "y", "width", "height"]


class Predictor:
    """Classifies a pile's samples. Unreadable files are logged, and skipped."""

    def __init__(self, model: LoadedModel, pile: Pile, top: int, by_burst: bool = False) -> None:
        self._model = model
        self._top = min(top, len(model.classes))
        self._by_burst = by_burst
        self._samples = pile.samples.sort_values("burst", kind="stable") if by_burst else pile.samples
        self._has_boxes = pile.detections is not None or bool((pile.samples["box"] != "").any())
        self.unreadable: dict[str, str] = {}
        self.classified = 0

    def predictions(self, progress: ProgressCallback = ignore_progress) -> Iterator[Prediction]:
        """Yield each sample's likeliest classes. By burst, those go by the mean probabilities of its samples."""
        scored = self._probabilities(progress)
        if not self._by_burst:
            yield from (self._predict(sample, probabilities) for sample, probabilities in scored)
            return
        for _, burst in itertools.groupby(scored, key=lambda pair: pair[0].burst):
            samples, probabilities = zip(*burst, strict=True)
            mean = np.mean(probabilities, axis=0)
            yield from (self._predict(sample, mean) for sample in samples)

    def _probabilities(self, progress: ProgressCallback) -> Iterator[tuple[Any, np.ndarray]]:
        files = map(StoragePath, sample_names(self._samples["url"], self._samples["box"]))
        all_scored = zip(self._samples.itertuples(), score_files(self._model, files), strict=True)
        for done, (sample, scored) in enumerate(all_scored, start=1):
            if done % ROWS_PER_WRITE == 0:
                progress(done, len(self._samples))
            if scored.scores is None:
                log.warning("Unreadable: %s: %s", sample.image, scored.problem)
                self.unreadable[sample.image] = scored.problem
            else:
                self.classified += 1
                yield sample, softmax(scored.scores.astype(float))

    def _predict(self, sample: Any, probabilities: np.ndarray) -> Prediction:
        best = np.argsort(-probabilities, kind="stable")[: self._top]
        return Prediction(
            image=sample.image,
            box=sample.box,
            burst=sample.burst,
            labels=[self._model.classes[index] for index in best],
            probabilities=[round(float(probabilities[index]), 6) for index in best],
        )

    def table(self, predictions: Sequence[Prediction]) -> pd.DataFrame:
        """Make rows of `image,predicted,probability`, the runners-up, and any box and burst."""
        columns = ["image", "predicted", "probability"]
        for place in range(2, self._top + 1):
            columns += [f"predicted_{place}", f"probability_{place}"]
        rows = [
            [
                prediction.image,
                *itertools.chain(*zip(prediction.labels, prediction.probabilities, strict=True)),
            ]
            for prediction in predictions
        ]
        table = pd.DataFrame(rows, columns=columns)
        if self._has_boxes:
            boxes = [box_shares(prediction.box or "0,0,1,1") for prediction in predictions]
            table = table.join(pd.DataFrame(boxes, columns=BOX_COLUMNS))
        if self._by_burst:
            table["burst"] = [prediction.burst for prediction in predictions]
        return table


def predict_options(overrides: Overrides, detections: str | None) -> Source:
    """Check the `collection` keys that `predict` was given."""
    return load_options(".", overrides, {"collection.detections": detections}).collection


def write_predictions(
    model: str,
    arguments: Sequence[str],
    output: str | None,
    top: int,
    *,
    options: Source,
    output_format: str = "csv",
    by_burst: bool = False,
) -> None:
    """Write predictions to a file or to standard output. CSV is written as it comes."""
    if output and resolve_path(output) in [*map(resolve_path, arguments), options.detections]:
        raise BadInput(f"{output} is one of the inputs, and is left as it is. Name another file with -o.")
    loaded = open_model(model)
    pile = find_pile(arguments, options, with_times=output_format == "camtrap-dp", with_bursts=by_burst)
    if output_format == "camtrap-dp":
        _check_camtrap_dp_output(pile, arguments, output)
    predictor = Predictor(loaded, pile, top, by_burst)

    with progress_bar("Classifying") as progress:
        # Without a file, the bar would mix with the rows.
        predictions = predictor.predictions(progress if output else ignore_progress)
        first = list(itertools.islice(predictions, 1))  # before the output is opened, and so emptied
        if not first and (len(pile.samples) or pile.frames.empty):
            raise BadInput(f"There is no readable image in {', '.join(arguments)}.")
        texts = _format(itertools.chain(first, predictions), predictor, pile, loaded, output_format)
        opening = next(texts)
        with StoragePath(resolve_path(output)).open_to_write() if output else nullcontext(sys.stdout) as file:
            for text in itertools.chain([opening], texts):
                file.write(text)
    log.info("%s", _describe_counts(predictor, pile))


def _check_camtrap_dp_output(pile: Pile, arguments: Sequence[str], output: str | None) -> None:
    for argument in arguments:
        package = StoragePath(resolve_path(argument)).folder()
        is_package = (package / "media.csv").exists()
        if output and is_package and resolve_path(output) == (package / "observations.csv").url:
            raise BadInput(f"{output} holds the package's own observations. Name another file with -o.")
    for note in camtrap_dp.check_times(pile.frames):
        log.warning("Note: %s", note)


def _format(
    predictions: Iterator[Prediction],
    predictor: Predictor,
    pile: Pile,
    model: LoadedModel,
    output_format: str,
) -> Iterator[str]:
    name = f"Longtail on {model.backbone.name}"
    if output_format == "megadetector":
        finished = list(predictions)
        yield megadetector.results_json(finished, predictor.unreadable, pile.detections, model.classes, name)
    elif output_format == "camtrap-dp":
        yield csv_text(camtrap_dp.observations(list(predictions), pile.frames, pile.detections, name))
    else:
        yield csv_text(predictor.table([]))
        while chunk := list(itertools.islice(predictions, ROWS_PER_WRITE)):
            yield csv_text(predictor.table(chunk), header=False)


def _describe_counts(predictor: Predictor, pile: Pile) -> str:
    parts = [f"Classified {counted(predictor.classified, 'animal' if pile.detections else 'image')}"]
    if predictor.unreadable:
        parts.append(f"{len(predictor.unreadable):,} could not be read")
    if pile.detections:
        without_animals = pile.frames["image"][~pile.frames["image"].isin(pile.samples["image"])]
        reasons = Counter(map(pile.detections.why_no_animal, without_animals))
        parts += [f"{count:,} left out ({reason})" for reason, count in reasons.items()]
    return f"{'; '.join(parts)}."
