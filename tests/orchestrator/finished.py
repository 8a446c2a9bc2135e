"""Workspaces for tests that are not about running: planned only, or finished with made-up scores."""

import numpy as np

from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.planning.loading import load_study
from orchestrator.planning.plan import make_plan
from orchestrator.planning.recorded import record_plan
from orchestrator.planning.state import StudyState
from storage.workspace.layout import Workspace
from storage.workspace.records import HistoryRow, Timings, TrialResult
from tests.support import CPU
from trainables.data.trial_data import TrialData


def planned(file, annotations_only=False):
    study = load_study(file)
    Workspace.open(study.workspace, create=True)
    return StudyState(make_plan(study, annotations_only))


def finish_trial(folder, val_accuracy=50.0, outcome="complete", **fields):
    """Write a result, as a trial would."""
    sizes = {
        "classes": 2,
        "train_images": len(TrialData(folder).targets["train"]),
        "epochs": 1,
        "best_epoch": 1,
    }
    result = TrialResult(
        outcome=outcome,
        val_accuracy=val_accuracy,
        timings=Timings(seconds=60.0),
        finished=0.0,
        versions={},
        hardware=CPU.hardware(),
        **sizes | fields,
    )
    folder.finish(result)


def made_up(file, error, by_spec=False):
    """Give each class the error rate `error(its training images)`, with the same images hard in every trial.

    With `by_spec`, `error` is given the trial's spec too.
    """
    state = planned(file, annotations_only=True)
    record_plan(state)
    state.plan.folder.write_last_run(state.to_record())
    for trial in state.remaining_trials():
        folder = state.workspace.trial(trial.id)
        folder.write_inputs(trial.spec, trial.images())
        data = TrialData(folder)
        targets = data.targets["test"]
        classes = len(data.classes)
        ease = np.array([int(digest, 16) % 10_000 / 10_000 for digest in data.images("test")["digest"]])
        is_wrong = ease < error(data.class_counts, *[trial.spec] * by_spec)[targets]
        scores = np.eye(classes, dtype=np.float32)[(targets + is_wrong) % classes]
        val_scores = np.eye(classes, dtype=np.float32)[data.targets["val"]]
        folder.write_scores({"val": val_scores, "test": scores}, data.images("test")[:0])
        folder.write_history([HistoryRow(epoch=1, train_loss=1, val_loss=1, val_accuracy=50)])
        correct = 100 * (1 - is_wrong.mean()) if len(targets) else 0
        finish_trial(
            folder, classes=classes, accuracy=correct, class_accuracy=correct, top1_error=100 - correct
        )
    return StudyResults(StudyState(state.plan))
