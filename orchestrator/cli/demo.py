"""`longtail demo`: a study of scikit-learn's digits, written out as an ordinary collection, and its model in use."""

import io
import re
import shlex

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits

from orchestrator.analysis.results.study_results import read_results
from orchestrator.cli.summaries import show_export, show_outcome
from orchestrator.execution.capacity import ComputeOptions
from orchestrator.planning.loading import load_study
from orchestrator.prediction.features import Scorer
from orchestrator.prediction.predictor import Predictor, TriageOptions
from orchestrator.prediction.unlabelled import find_unlabelled_images
from orchestrator.rendering import render
from orchestrator.terminal import show, show_table
from orchestrator.workflows.export import Export, check_export_folder, write_export
from orchestrator.workflows.run import run_study
from search_spaces.config.study import Source
from storage.fs.paths import StoragePath, resolve_path
from storage.fs.tables import write_csv
from storage.workspace.layout import Workspace
from trainables.inference.model import TrainedModel

SIDE = 32
# Every form asks for 0 to 9 three times, and then for 0955 and so on. A few digits are missing.
FORM_START = re.compile("0?1234567890123456(78)?901234567890955")


def write_digits(folder: StoragePath) -> None:
    """Write the 1,797 digits (Alpaydin and Kaynak, UCI repository, CC BY 4.0) as a folder per class."""
    digits = load_digits()
    present = {label: set((folder / str(label)).names()) for label in digits.target_names}
    for number, (values, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        name = f"{number:04}.png"
        if name not in present[label]:
            image = Image.fromarray(np.rint(values * 255 / 16).astype(np.uint8))
            encoded = io.BytesIO()
            image.resize((SIDE, SIDE), Image.Resampling.BILINEAR).save(encoded, "PNG")
            (folder / f"{label}/{name}").write(encoded.getvalue())


def list_digits() -> pd.DataFrame:
    """Name each digit's form. They come in the order of 14 forms, each filled in by one hand."""
    labels = load_digits().target
    starts = [found.start() for found in FORM_START.finditer("".join(map(str, labels)))]
    forms = np.searchsorted(starts, np.arange(len(labels)), side="right")
    images = [f"digits/{label}/{number:04}.png" for number, label in enumerate(labels)]
    return pd.DataFrame({"image": images, "label": labels, "form": [f"form {form}" for form in forms]})


def write_demo(workspace: str) -> str:
    """Put the digits and their study into the workspace, and return the study file."""
    folder = Workspace.open(resolve_path(workspace), create=True).path
    write_digits(folder / "digits")
    write_csv(folder / "digits.csv", list_digits())
    study_file = folder / "demo.yaml"
    if not study_file.exists():
        study_file.write(render("demo.yaml.j2"))
    return study_file.url


def run_demo(workspace: str) -> int:
    """Run the study, then export its best model and classify some test images. Return the run's exit status."""
    study = load_study(write_demo(workspace), workspace)
    outcome = run_study(study, ComputeOptions())
    show_outcome(outcome)
    results = read_results(study)
    if outcome.exit_status or not results.featured:
        return outcome.exit_status
    output = f"{workspace.rstrip('/')}/model"
    folder = check_export_folder(output, results.plan.workspace)
    export = write_export(results, results.featured.best_run, folder)
    show()
    show_export(export, output, register_as=None)
    _show_predictions(export)
    show(f"\nClassify more: longtail predict {shlex.quote(output)} IMAGES --triage")
    show("Your own photographs: longtail fit PHOTOS -o model")
    return 0


def _show_predictions(export: Export) -> None:
    """Triage one test image of each class, with the exported folder alone."""
    images = export.run.trial.images()
    examples = images[images["split"] == "test"].drop_duplicates("label")
    root = export.results.collection.root
    unlabelled = find_unlabelled_images([(root / image).url for image in examples["image"]], Source())
    model = TrainedModel(export.folder.url)
    triage = TriageOptions(wanted=True).open(model)
    predictions = Predictor(Scorer(model), unlabelled, top=1, triage=triage).predictions()
    rows = [
        [image, label, prediction.labels[0], f"{prediction.probabilities[0]:.2f}", prediction.decision]
        for image, label, prediction in zip(examples["image"], examples["label"], predictions, strict=True)
    ]
    show("\nIt has not seen these images:")
    show_table(["image", "label", "predicted", "probability", "decision"], rows)
