"""How `longtail fit` ends: how good the model is, and what to do next."""

import json
import shlex
from dataclasses import asdict

from orchestrator.terminal import show
from orchestrator.workflows.fit import FitOutcome


def show_fit(fitted: FitOutcome, as_json: bool) -> None:
    """Print a few lines, or one JSON object."""
    if as_json:
        show(json.dumps(asdict(fitted)))
        return
    show()
    for sentence in fitted.summary:
        show(sentence)
    show()
    show(f"Report:  {fitted.report}")
    triage = "" if fitted.accepted_share is None else " --triage"
    show(f"Predict: longtail predict {shlex.quote(fitted.model)} NEW_IMAGES{triage}")
    show(f"Improve: {fitted.advice}")
