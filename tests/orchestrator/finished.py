"""Finished workspaces without Ray: really trained in this process, or made up with known scores."""

import numpy as np
import torch

from orchestrator.cells import one_per_trial
from orchestrator.loading import load_study
from orchestrator.planning import Plan
from search_spaces.remedies import to_fit
from storage.workspace.layout import Workspace
from trainables.metrics import overall_metrics, targets_of
from trainables.posthoc.remedies import fit_remedies
from trainables.trial import run_trial
from trainables.worker import Worker

CPU = Worker(torch.device("cpu"), 1)


def begin(file, annotations_only=False):
    study = load_study(file)
    Workspace.open(study.workspace, create=True)
    return Plan(study, annotations_only)


def trained(file):
    plan = begin(file)
    for cell in one_per_trial(plan.cells):
        plan.write_inputs(cell)
        run_trial(plan.workspace.trial(cell.spec.id), CPU)
    for cell in plan.cells:
        if cell.spec and cell.settings.remedy != "none":
            fit_remedies(
                plan.workspace.trial(cell.spec.id), to_fit(cell.settings.remedy, cell.spec.method), CPU
            )
    plan.refresh()
    plan.record()
    return plan


def made_up(file, error):
    """Give each class the error rate `error(its training images)`, with the same images hard in every trial."""
    plan = begin(file, annotations_only=True)
    for cell in one_per_trial(plan.cells):
        plan.write_inputs(cell)
        folder = plan.workspace.trial(cell.spec.id)
        images = folder.images()
        targets, counts = targets_of(images, "test"), np.bincount(targets_of(images, "train"))
        ease = np.array(
            [int(digest, 16) % 10_000 / 10_000 for digest in images["digest"][images["split"] == "test"]]
        )
        scores = np.zeros((len(targets), len(counts)), np.float32)
        scores[np.arange(len(targets)), (targets + (ease < error(counts)[targets])) % len(counts)] = 1
        folder.write_scores({"val": scores[:0], "test": scores}, images[:0])
        folder.write_history([{"epoch": 1, "penalty": 1, "train_loss": 1, "val_loss": 1, "val_accuracy": 50}])
        about = {"versions": {}, "hardware": CPU.hardware(), "timings": {"seconds": 60.0}, "penalty": 1.0}
        sizes = {"classes": len(counts), "train_images": int(counts.sum()), "epochs": 1, "best_epoch": 1}
        folder.finish(
            {"outcome": "complete", "val_accuracy": 50.0} | overall_metrics(scores, targets) | about | sizes
        )
    plan.refresh()
    return plan
