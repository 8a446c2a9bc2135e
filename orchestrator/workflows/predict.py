"""Writing predictions, as CSV or in the formats of camera-trap tools."""

import itertools
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from orchestrator.execution.machines import THIS_PROCESS, Machines
from orchestrator.terminal import progress_bar
from orchestrator.workflows.model_origin import open_saved_model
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
from storage.fs.outputs import OutputFile, real_path
from storage.fs.paths import StoragePath, resolve_path, user_cache
from storage.fs.records import read_record, write_record
from storage.fs.tables import csv_text
from storage.progress import ignore_progress
from storage.workspace.layout import Workspace
from trainables.backbones.backbone import LoadedModel
from trainables.inference.model_features import ModelFeatures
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


@dataclass(frozen=True, kw_only=True)
class PredictOutcome:
    """What `predict` did, and how it read the images."""

    classified: int
    resumed: int
    unreadable: dict[str, str]
    decisions: dict[str, int]
    decode: str
    output: str | None


@dataclass(frozen=True, kw_only=True)
class PredictInputs:
    """What a file of predictions was made from. It is kept in the user's cache, for `review`."""

    model: str | None = None
    roots: tuple[str, ...] = ()


def _inputs_file(predictions: StoragePath) -> StoragePath:
    return (
        StoragePath(str(user_cache())) / "outputs" / f"{fingerprint(real_path(predictions).url)}-inputs.json"
    )


def recall_inputs(predictions: StoragePath) -> PredictInputs:
    """Return what `predict` noted of a file, without a model that has gone since."""
    with suppress(OSError):
        if inputs := read_record(_inputs_file(predictions), PredictInputs):
            return (
                inputs if inputs.model and StoragePath(inputs.model).exists() else replace(inputs, model=None)
            )
    return PredictInputs()


def _note_inputs(predictions: StoragePath, model: str, pile: Pile) -> None:
    folder = find_model_folder(model)
    ends = pile.frames.iloc[[0, -1]]
    roots = [url.removesuffix(image) for image, url in zip(ends["image"], ends["url"], strict=True)]
    inputs = PredictInputs(
        model=folder.url if folder else None, roots=(*filter(None, roots), resolve_path("."))
    )
    with suppress(OSError):
        write_record(_inputs_file(predictions), inputs)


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
        if all(threshold is None for threshold in thresholds.accept_from):
            log.warning(
                "Note: This model accepts nothing, since its held-out images did not show a precision of %g%%. "
                "More of them, or a lower trust.accept, may change that.",
                thresholds.precision,
            )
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


@dataclass(frozen=True)
class ComputingOptions:
    """Where the network runs, whether its features are stored in a workspace, and how JPEGs are decoded."""

    machines: Machines = THIS_PROCESS
    workspace: str | None = None
    full_decode: bool = False

    def open_model(self, name: str) -> LoadedModel:
        if self.full_decode and self.workspace:
            raise BadInput(
                "Stored features are decoded as the model's study says. Give --workspace or --full-decode."
            )
        model = open_model(name)
        return replace(model, backbone=replace(model.backbone, decode="full")) if self.full_decode else model

    def stored_features(self, name: str) -> ModelFeatures | None:
        if not self.workspace:
            return None
        saved = open_saved_model(name)
        return ModelFeatures.of(saved, Workspace.open(resolve_path(self.workspace), create=True).cache)


NO_TRIAGE = TriageOptions()
HERE = ComputingOptions()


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
    computing: ComputingOptions = HERE,
    force: bool = False,
) -> PredictOutcome:
    """Write predictions to a file, which appears only when it is whole, or to standard output as they come."""
    loaded = computing.open_model(model)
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
        saved = SavedChunks(
            file.path,
            fingerprint(
                [
                    model_fingerprint(model),
                    top,
                    by_burst,
                    rules,
                    loaded.backbone.decode,
                    bool(computing.workspace),
                ]
            ),
        )
    if output_format == "camtrap-dp":
        for note in camtrap_dp.check_times(pile.frames):
            log.warning("Note: %s", note)
    predictor = Predictor(
        loaded, pile, top, by_burst, triage, computing.machines, computing.stored_features(model)
    )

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
    if file and saved:
        saved.remove()
        _note_inputs(file.path, model, pile)
    log.info("%s", _describe_counts(predictor, pile))
    return PredictOutcome(
        classified=predictor.classified,
        resumed=predictor.resumed,
        unreadable=predictor.unreadable,
        decisions=dict(predictor.decisions),
        decode=loaded.backbone.decode,
        output=output,
    )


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
