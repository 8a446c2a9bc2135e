"""`longtail evaluate`: the errors, and what would make them mislead."""

import json
import logging
from dataclasses import asdict

import pandas as pd

from orchestrator.analysis.triage.promise import Decided, PromiseCheck
from orchestrator.terminal import show, show_table
from orchestrator.workflows.evaluate import Errors, Evaluation
from search_spaces.wording import counted

log = logging.getLogger("longtail.evaluate")

MOST_CLASSES = 25


def show_evaluation(evaluation: Evaluation, as_json: bool) -> None:
    """Print the errors."""
    for image, reason in evaluation.excluded.itertuples(index=False):
        log.warning("Left out %s: %s", image, reason)
    if evaluation.seen:
        warning = f"the model was trained or chosen on {evaluation.seen:,} of these images, so the error is too low."
        if evaluation.unseen_errors:
            warning += f" Without them: {_describe(evaluation.unseen_errors)}."
        log.warning("Warning: %s", warning)
    if as_json:
        excluded = evaluation.excluded.to_dict("records")
        no_errors = {"images": 0, "class_accuracy": None, "top1_error": None, "top5_error": None}
        errors = asdict(evaluation.errors) if evaluation.errors else no_errors
        triage = {"triage": asdict(evaluation.triage)} if evaluation.triage else {}
        show(
            json.dumps(
                {
                    **errors,
                    "classes": evaluation.classes.to_dict("records"),
                    "seen": evaluation.seen,
                    "excluded": excluded,
                    **triage,
                }
            )
        )
        return
    if evaluation.triage:
        _show_promise(evaluation.triage)
    if evaluation.errors:
        show(_describe(evaluation.errors))
        _show_classes(evaluation.classes)


def _show_classes(classes: pd.DataFrame) -> None:
    show()
    show_table(
        ["class", "images", "accuracy", "most often taken for"], classes[:MOST_CLASSES].to_numpy().tolist()
    )
    if len(classes) > MOST_CLASSES:
        show(f"These are the weakest of {len(classes):,} classes. -o FILE writes them all.")


def _show_promise(check: PromiseCheck) -> None:
    if check.overall is None:
        show("The model has seen all these images, so they cannot check its triage.\n")
        return
    show(_describe_promise(check, check.overall))
    if check.other_images:
        show(
            f"Of {counted(check.other_images, 'image')} of other classes, {check.others_unknown:.1f}% were called "
            f"unknown, and {check.others_accepted:.1f}% passed the thresholds. Those count as wrong."
        )
    rows = [_row("all", check.overall)]
    if check.weighted and check.as_given:
        rows += [
            _row("of its classes", check.as_given),
            _row("at the collection's frequencies", check.weighted),
        ]
    show("\nThe images that the model has not seen, in percent:")
    show_table(["images", "accept", "review", "unknown", "precision", "interval", "among candidates"], rows)
    show()


def _describe_promise(check: PromiseCheck, overall: Decided) -> str:
    if overall.precision is None:
        return "No image was accepted, since none passed the model's thresholds."
    if check.held_back:
        return (
            f"No image is accepted: {overall.unknown:.0f}% are unknown, so they are unlike the model's collection. Of "
            f"those that pass the thresholds and are held back for review, {overall.precision:.1f}% were right."
        )
    return (
        f"Of all that was accepted, {overall.precision:.1f}% was right. "
        f"The promise of {check.promised:g}% precision is {check.verdict}."
    )


def _row(name: str, decided: Decided) -> list[object]:
    interval = (
        None
        if decided.precision_low is None
        else f"{decided.precision_low:.1f} to {decided.precision_high:.1f}"
    )
    shares = [decided.accepted, decided.review, decided.unknown]
    return [name, *shares, decided.precision, interval, decided.candidates_hold_truth]


def _describe(errors: Errors) -> str:
    images = counted(errors.images, "image")
    return (
        f"Class-averaged accuracy {errors.class_accuracy:.1f}% on {images}: "
        f"top-1 error {errors.top1_error:.2f}%, top-5 error {errors.top5_error:.2f}%"
    )
