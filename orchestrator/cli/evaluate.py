"""`longtail evaluate`: the errors, and what would make them mislead."""

import json
import logging
from dataclasses import asdict

from orchestrator.terminal import show
from orchestrator.workflows.evaluate import Errors, Evaluation
from search_spaces.wording import counted

log = logging.getLogger("longtail.evaluate")


def show_evaluation(evaluation: Evaluation, as_json: bool) -> None:
    """Print the errors."""
    for image, reason in evaluation.excluded.itertuples(index=False):
        log.warning("Left out %s: %s", image, reason)
    if evaluation.seen:
        warning = f"the model was trained or chosen on {evaluation.seen:,} of these images, so the error is too low."
        if evaluation.unseen_errors:
            warning += f" Without them, {_describe(evaluation.unseen_errors)}."
        log.warning("Warning: %s", warning)
    if as_json:
        excluded = evaluation.excluded.to_dict("records")
        show(json.dumps({**asdict(evaluation.errors), "seen": evaluation.seen, "excluded": excluded}))
    else:
        show(_describe(evaluation.errors))


def _describe(errors: Errors) -> str:
    images = counted(errors.images, "image")
    return f"{images}: top-1 error {errors.top1_error:.2f}%, top-5 error {errors.top5_error:.2f}%"
