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
    if evaluation.errors:
        show(_describe(evaluation.errors))
        _show_classes(evaluation.classes)
    if evaluation.triage:
        _show_promise(evaluation.triage)


def _show_classes(classes: pd.DataFrame) -> None:
    show()
    show_table(
        ["class", "images", "accuracy", "most often taken for"], classes[:MOST_CLASSES].to_numpy().tolist()
    )
    if len(classes) > MOST_CLASSES:
        show(f"These are the weakest of {len(classes):,} classes. -o FILE writes them all.")


def _show_promise(check: PromiseCheck) -> None:
    if check.weighted and check.as_given:
        show(f"\nTriage of {counted(check.images, 'image')} that the model has not seen, in percent:")
        rows = [_row("at the collection's frequencies", check.weighted), _row("as given", check.as_given)]
        show_table(
            ["classes", "accept", "review", "unknown", "precision", "interval", "among candidates"], rows
        )
        promise = f"The promise of {check.promised:g}% precision is {check.verdict}."
        show(promise if check.verdict else "No image was accepted.")
    elif not check.other_images:
        show("The model has seen all these images, so they cannot check its triage.")
    if check.other_images:
        show(
            f"Of {counted(check.other_images, 'image')} of other classes, {check.others_unknown:.1f}% were called "
            f"unknown, and {check.others_accepted:.1f}% were accepted. The promise does not cover those."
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
