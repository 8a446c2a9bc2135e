"""Writing predictions, as CSV or in the formats of camera-trap tools."""

import itertools
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from orchestrator.planning.loading import Overrides, load_options
from orchestrator.terminal import progress_bar
from orchestrator.workflows.pile import Pile, find_pile
from orchestrator.workflows.predict_progress import SavedChunks
from orchestrator.workflows.predictor import CHUNK_SAMPLES, Predictor
from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.wording import counted
from storage.collection.class_lists import read_class_list, read_frequencies
from storage.collection.writers import camtrap_dp, megadetector
from storage.collection.writers.prediction import Prediction
from storage.fs.outputs import OutputFile
from storage.fs.paths import StoragePath, resolve_path
from storage.fs.tables import csv_text
from storage.progress import ignore_progress
from trainables.backbones.backbone import LoadedModel
from trainables.inference.model_folder import (
    find_model_folder,
    model_fingerprint,
    open_model,
    read_thresholds,
)
from trainables.inference.triage import ACCEPT, REVIEW, UNKNOWN, Triage

log = logging.getLogger("longtail.predict")

CLASSIFIER_NAME = "Longtail on "
OWN_HEADER = re.compile(
    rb"image,predicted,probability(,predicted_\d+,probability_\d+)*(,x,y,width,height)?(,burst)?"
    rb"(,decision,candidates(,rank,taxon)?)?\n"
)


def predict_options(overrides: Overrides, detections: str | None) -> Source:
    """Check the `collection` keys that `predict` was given."""
    return load_options(".", overrides, {"collection.detections": detections}).collection


@dataclass(frozen=True)
class TriageOptions:
    """Whether to triage, and the files of the `classes` that occur or their `frequencies`. Either implies it."""

    wanted: bool = False
    classes: str | None = None
    frequencies: str | None = None

    @property
    def files(self) -> list[str]:
        return [resolve_path(file) for file in (self.classes, self.frequencies) if file]

    def open(self, model_name: str, model: LoadedModel) -> Triage | None:
        if not (self.wanted or self.files):
            return None
        thresholds = read_thresholds(model_name, len(model.classes))
        allowed = frequencies = None
        if self.classes:
            allowed = read_class_list(StoragePath(resolve_path(self.classes)), model.classes).tolist()
        if self.frequencies:
            frequencies = read_frequencies(
                StoragePath(resolve_path(self.frequencies)), model.classes
            ).tolist()
        try:
            return Triage(thresholds, frequencies, allowed)
        except ValueError as problem:
            raise BadInput(f"{', '.join(self.files)}: {problem}") from None


NO_TRIAGE = TriageOptions()


def write_predictions(
    model: str,
    arguments: Sequence[str],
    output: str | None,
    top: int,
    *,
    options: Source,
    output_format: str = "csv",
    by_burst: bool = False,
    triage_options: TriageOptions = NO_TRIAGE,
    force: bool = False,
) -> None:
    """Write predictions to a file, which appears only when it is whole, or to standard output as they come."""
    loaded = open_model(model)
    triage = triage_options.open(model, loaded)
    pile = find_pile(arguments, options, with_times=output_format == "camtrap-dp", with_bursts=by_burst)
    file = OutputFile(output) if output else None
    saved = None
    if file and not file.is_stream:
        folder = find_model_folder(model)
        inputs = [
            *map(resolve_path, arguments),
            *triage_options.files,
            options.detections,
            folder.url if folder else None,
        ]
        file.check([*inputs, *pile.frames["url"]], force, lambda: _looks_like_predictions(file.path))
        rules = (
            [asdict(triage.thresholds), triage.frequencies.tolist(), triage.has_own_frequencies]
            if triage
            else None
        )
        saved = SavedChunks(file.path, fingerprint([model_fingerprint(model), top, by_burst, rules]))
    if output_format == "camtrap-dp":
        for note in camtrap_dp.check_times(pile.frames):
            log.warning("Note: %s", note)
    predictor = Predictor(loaded, pile, top, by_burst, triage)

    with progress_bar("Classifying") as progress:
        # Without a file, the bar would mix with the rows.
        predictions = predictor.predictions(progress if file else ignore_progress, saved)
        first = list(itertools.islice(predictions, 1))
        if not first and (len(pile.samples) or pile.frames.empty):
            if saved:
                saved.remove()
            raise BadInput(f"There is no readable image in {', '.join(arguments)}.")
        texts = _format(itertools.chain(first, predictions), predictor, pile, loaded, output_format)
        if file:
            file.write((text.encode() for text in texts), saved.folder if saved else None)
        else:
            sys.stdout.writelines(texts)
    if saved:
        saved.remove()
    log.info("%s", _describe_counts(predictor, pile))


def _looks_like_predictions(file: StoragePath) -> bool:
    """Know our CSV by its header, and the other formats by the classifier that they name."""
    with file.open() as stream:
        header = stream.readline()
        if OWN_HEADER.fullmatch(header):
            return True
        if header.startswith(b"observationID,"):
            return all(CLASSIFIER_NAME.encode() in line for line in stream)
        return header == b"{\n" and f'"classifier": "{CLASSIFIER_NAME}'.encode() in stream.read()


def _format(
    predictions: Iterator[Prediction],
    predictor: Predictor,
    pile: Pile,
    model: LoadedModel,
    output_format: str,
) -> Iterator[str]:
    name = CLASSIFIER_NAME + model.backbone.name
    if output_format == "megadetector":
        finished = list(predictions)
        yield megadetector.results_json(finished, predictor.unreadable, pile.detections, model.classes, name)
    elif output_format == "camtrap-dp":
        yield csv_text(camtrap_dp.observations(list(predictions), pile.frames, pile.detections, name))
    else:
        yield csv_text(predictor.table([]))
        while chunk := list(itertools.islice(predictions, CHUNK_SAMPLES)):
            yield csv_text(predictor.table(chunk), header=False)


def _describe_counts(predictor: Predictor, pile: Pile) -> str:
    parts = [f"Classified {counted(predictor.classified, 'animal' if pile.detections else 'image')}"]
    if predictor.resumed:
        parts.append(f"{predictor.resumed:,} of them before an interruption")
    if predictor.decisions:
        parts.append(", ".join(f"{predictor.decisions[name]:,} {name}" for name in (ACCEPT, REVIEW, UNKNOWN)))
    if predictor.unreadable:
        parts.append(f"{len(predictor.unreadable):,} could not be read")
    if pile.detections:
        without_animals = pile.frames["image"][~pile.frames["image"].isin(pile.samples["image"])]
        reasons = Counter(map(pile.detections.why_no_animal, without_animals))
        parts += [f"{count:,} left out ({reason})" for reason, count in reasons.items()]
    return f"{'; '.join(parts)}."
