"""Writing predictions, as CSV or in the formats of camera-trap tools."""

import itertools
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import pandas as pd

from orchestrator.execution.machines import Machines
from orchestrator.prediction.features import CHUNK_SAMPLES, Scorer
from orchestrator.prediction.predictions_file import MadeFrom
from orchestrator.prediction.predictor import NO_TRIAGE, Predictor, SavedChunks, TriageOptions
from orchestrator.prediction.unlabelled import UnlabelledImages, find_unlabelled_images, is_one_file
from orchestrator.terminal import progress_bar
from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.wording import counted
from storage.collection.camera_trap_formats import (
    Prediction,
    camtrap_dp_observations,
    check_times,
    megadetector_json,
)
from storage.collection.origins import remember_origins
from storage.fs.outputs import OutputFile
from storage.fs.paths import AnyPath, resolve_path
from storage.fs.tables import check_fits_a_workbook, csv_text, xlsx_bytes
from storage.progress import ignore_progress
from storage.runtime import ACCEPT, REVIEW, UNKNOWN
from trainables.inference.model import TrainedModel
from trainables.inference.origin import find_workspace

log = logging.getLogger("longtail.predict")

CLASSIFIER_NAME = "Longtail on "


@dataclass(frozen=True, kw_only=True)
class PredictOutcome:
    """What `predict` did, and how it read the images."""

    classified: int
    resumed: int
    unreadable: dict[str, str]
    decisions: dict[str, int]
    held_back: int
    expected_accuracy: float | None
    decode: str
    output: str | None


def open_scorer(
    name: AnyPath, machines: Machines, workspace: AnyPath | None, full_decode: bool = False
) -> Scorer:
    """Open a model, with how it is to decode JPEGs and where it is to run."""
    model = TrainedModel(str(name))
    if full_decode:
        model.backbone = replace(model.backbone, decode="full")
    return Scorer(model, machines, workspace)


def write_predictions(
    scorer: Scorer,
    arguments: Sequence[str],
    output: str | None,
    top: int,
    *,
    options: Source,
    output_format: str = "csv",
    by_burst: bool = False,
    triage_options: TriageOptions = NO_TRIAGE,
    force: bool = False,
) -> PredictOutcome:
    """Write predictions to a file, which appears only when it is whole, or to standard output as they come."""
    model = scorer.model
    stdout = sys.stdout  # as it is before a cluster is joined, which sends Ray's own output elsewhere
    triage = triage_options.open(model)
    unlabelled = find_unlabelled_images(
        arguments, options, needs_times=output_format == "camtrap-dp", needs_bursts=by_burst
    )
    file = OutputFile(output) if output else None
    saved = None
    if file and not file.is_stream:
        inputs = [
            *map(resolve_path, arguments),
            *triage_options.files,
            options.detections,
            model.folder.url if model.folder else None,
        ]
        file.check([*inputs, *unlabelled.frames["url"]], force)
        rules = (
            [asdict(triage.thresholds), triage.frequencies.tolist(), triage.has_own_frequencies]
            if triage
            else None
        )
        related = asdict(model.related_thresholds) if triage and model.related_thresholds else None
        job = [model.fingerprint, top, by_burst, rules, related, model.backbone.decode, scorer.precision]
        saved = SavedChunks(file.path, fingerprint(job))
    is_workbook = bool(file and file.path.ending == "xlsx" and output_format == "csv")
    if is_workbook:
        check_fits_a_workbook(len(unlabelled.samples))
    if output_format == "camtrap-dp":
        for note in check_times(unlabelled.frames):
            log.warning("Note: %s", note)
    predictor = Predictor(scorer, unlabelled, top, by_burst, triage)

    with progress_bar("Classifying") as progress:
        # Without a file, the bar would mix with the rows.
        predictions = predictor.predictions(progress if file else ignore_progress, saved)
        first = list(itertools.islice(predictions, 1))
        if not first and (len(unlabelled.samples) or unlabelled.frames.empty):
            if saved:
                saved.remove()
            raise BadInput(f"There is no readable image in {', '.join(arguments)}.")
        made_from = None
        if triage and file and saved:
            listed = [argument for argument in arguments if not is_one_file(argument)]
            made_from = MadeFrom.of(file.path, model.folder, unlabelled.frames, listed, options)
        texts = _format(
            itertools.chain(first, predictions), predictor, unlabelled, model, output_format, made_from
        )
        if file and is_workbook:
            file.write(
                [
                    xlsx_bytes(
                        {"predictions": _with_source(predictor.table([*first, *predictions]), made_from)}
                    )
                ]
            )
        elif file:
            file.write((text.encode() for text in texts), saved.folder if saved else None)
        else:
            stdout.writelines(texts)
    if file and saved:
        saved.remove()
    if workspace := find_workspace(model.folder):
        with suppress(OSError):  # it may be read-only
            remember_origins(unlabelled.origins, workspace.origins)
    log.info("%s", _describe_counts(predictor, unlabelled))
    return PredictOutcome(
        classified=predictor.classified,
        resumed=predictor.resumed,
        unreadable=predictor.unreadable,
        decisions=dict(predictor.decisions),
        held_back=predictor.held_back,
        expected_accuracy=predictor.expected.accuracy,
        decode=model.backbone.decode,
        output=output,
    )


def _format(
    predictions: Iterator[Prediction],
    predictor: Predictor,
    unlabelled: UnlabelledImages,
    model: TrainedModel,
    output_format: str,
    made_from: MadeFrom | None,
) -> Iterator[str]:
    name = CLASSIFIER_NAME + model.backbone.name
    if output_format == "megadetector":
        finished = list(predictions)
        yield megadetector_json(finished, predictor.unreadable, unlabelled.detections, model.classes, name)
    elif output_format == "camtrap-dp":
        yield csv_text(
            camtrap_dp_observations(list(predictions), unlabelled.frames, unlabelled.detections, name)
        )
    else:
        yield csv_text(_with_source(predictor.table(list(itertools.islice(predictions, 1))), made_from))
        while chunk := list(itertools.islice(predictions, CHUNK_SAMPLES)):
            rows = predictor.table(chunk)
            yield csv_text(rows.assign(made_from="") if made_from else rows, header=False)


def _with_source(rows: pd.DataFrame, made_from: MadeFrom | None) -> pd.DataFrame:
    """Say in the first row what the file was made from. On each row, it would be most of the file."""
    if made_from is None:
        return rows
    return rows.assign(made_from=["" if row else made_from.as_text() for row in range(len(rows))])


def _describe_counts(predictor: Predictor, unlabelled: UnlabelledImages) -> str:
    parts = [f"Classified {counted(predictor.classified, 'animal' if unlabelled.detections else 'image')}"]
    if predictor.resumed:
        parts.append(f"{predictor.resumed:,} of them before an interruption")
    if predictor.decisions:
        parts.append(", ".join(f"{predictor.decisions[name]:,} {name}" for name in (ACCEPT, REVIEW, UNKNOWN)))
    if predictor.unreadable:
        parts.append(f"{len(predictor.unreadable):,} could not be read")
    if unlabelled.detections:
        without_animals = unlabelled.frames["image"][
            ~unlabelled.frames["image"].isin(unlabelled.samples["image"])
        ]
        reasons = Counter(map(unlabelled.detections.why_no_animal, without_animals))
        parts += [f"{count:,} left out ({reason})" for reason, count in reasons.items()]
    text = f"{'; '.join(parts)}."
    if predictor.expected.are_related:
        text += " They are as near to the training images as relatives are, so the thresholds of random folds apply."
    if predictor.expected.accuracy is not None:
        text += f" Expect a class-averaged accuracy of about {predictor.expected.accuracy:.0f}% on the model's classes."
    return text
