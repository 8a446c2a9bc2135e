"""`longtail export`: a model folder that stands alone, for timm, for `predict` and for MLflow."""

import inspect
import platform
import tempfile

import numpy as np
import pandas as pd
import yaml

from orchestrator.console import say, show
from orchestrator.planning import Plan
from orchestrator.rendering import render
from orchestrator.reports.measured import Measured, measure
from orchestrator.reports.table_text import shown_rows
from search_spaces.config.study import Study
from search_spaces.errors import BadInput, did_you_mean
from search_spaces.hashing import fingerprint
from search_spaces.remedies import REMEDIES, to_fit, why_not
from storage import images
from storage.fs.paths import StoragePath, resolve_path
from storage.fs.tables import write_csv
from storage.tracking.store import Tracking
from trainables.posthoc.calibration import write_calibrated
from trainables.posthoc.remedies import fit_remedies
from trainables.worker import Worker


def export_model(study: Study, trial: str, output: str, remedy: str | None, register: str | None) -> None:
    """Write the weights, with the remedy and the calibration folded in, and the card."""
    folder = StoragePath(resolve_path(output))
    if folder.kind() == "file" or (
        folder.names() and "longtail" not in ((folder / "config.json").read_json() or {})
    ):
        raise BadInput(
            f"{output} is neither empty nor an earlier export, and is left as it is. Name another with -o."
        )
    plan = Plan(study)
    if folder.url.startswith((plan.workspace.place / "trials").url):
        raise BadInput(f"{output} is inside the workspace's trials. Name another folder with -o.")
    run = _with_remedy(plan, _choose(plan, trial), remedy)
    temperature = write_calibrated(run.folder, run.remedy, folder)
    classes = pd.DataFrame({"label": run.classes, "train_images": run.counts})
    classes["test_images"], classes["accuracy"] = (
        np.bincount(run.targets, minlength=len(classes)),
        run.class_accuracies(),
    )
    write_csv(folder / "classes.csv", classes)
    values = {"plan": plan, "run": run, "temperature": temperature, "classes": shown_rows(classes)}
    (folder / "README.md").write(render("model_card.md.j2", **values))
    _write_mlflow_files(folder, run)
    show(
        f"Exported {run.cell.point.experiment} (trial {run.folder.id}, remedy {run.remedy}, test accuracy "
        f"{run.value('accuracy'):.1f}%) to {output}"
    )
    if register:
        _register(plan, folder, register)


def _choose(plan: Plan, name: str) -> Measured:
    runs = [one for one in measure(plan) if one.has_model]
    found = [one for one in runs if one.cell.point.experiment == name]
    if not found:
        found = [one for one in runs if len(name) >= 4 and one.folder.id.startswith(name)]
        if len({one.folder.id for one in found}) > 1:
            raise BadInput(f"{name} is the start of several trials' ids. Give more of it.")
        found = [one for one in found if one.remedy == "none"] or found
    if not found and any(point.experiment == name for point in plan.study.points):
        raise BadInput(
            f"The experiment {name} has no finished model yet. `longtail status` shows how far it is."
        )
    if not found:
        known = list(dict.fromkeys(one.cell.point.experiment for one in runs))
        have = f"Experiments with one: {', '.join(known)}." if known else "Start with `longtail run`."
        raise BadInput(
            f"{name} is no experiment or trial with a finished model.{did_you_mean(name, known)} {have}"
        )
    if len({one.draw.labels for one in found}) > 1:
        say(
            f"Note: the cells of {name} differ in their classes, and fewer classes are easier. Name a trial to choose."
        )
    return max(found, key=lambda one: (not one.draw.head_validates, one.val_accuracy or 0))


def _with_remedy(plan: Plan, run: Measured, remedy: str | None) -> Measured:
    if remedy is None:
        return run
    if remedy not in (known := ("none", *REMEDIES, "best")):
        raise BadInput(f"--remedy {remedy}: choose from {', '.join(known)}.")
    if reason := why_not(remedy, run.cell.settings.method):
        raise BadInput(f"The {reason}.")
    if remedy != "none" and run.folder.fitted(remedy) is None:
        if run.result.get("val_accuracy") is None:
            raise BadInput("A remedy is chosen on validation data, and this trial had none.")
        say(f"Fitting {remedy} on this machine.")
        plan.write_inputs(run.cell)
        fit_remedies(run.folder, to_fit(remedy, run.cell.settings.method), Worker())
    return run.with_remedy(remedy)


def _write_mlflow_files(folder: StoragePath, run: Measured) -> None:
    """Make the folder an MLflow model too. Its loader carries our image decoding, and so needs no Longtail."""
    loader = render("mlflow_loader.py.j2", decoding=inspect.getsource(images))
    module = f"longtail_model_{fingerprint(loader)[:8]}"
    (folder / "code").remove()
    (folder / f"code/{module}.py").write(loader)
    versions = run.result["versions"]
    needs = [f"{name}>={versions[name].partition('+')[0]}" for name in ("torch", "timm", "pillow")] + [
        "mlflow",
        "pandas",
    ]
    (folder / "requirements.txt").write("\n".join(needs) + "\n")
    python = platform.python_version()
    (folder / "python_env.yaml").write(
        yaml.safe_dump(
            {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
        )
    )
    flavor = {
        "loader_module": module,
        "code": "code",
        "data": ".",
        "python_version": python,
        "env": {"virtualenv": "python_env.yaml"},
    }
    (folder / "MLmodel").write(yaml.safe_dump({"flavors": {"python_function": flavor}}))


def _register(plan: Plan, folder: StoragePath, name: str) -> None:
    place = plan.workspace.place
    tracking = Tracking.of(plan.study.tracking_uri, place) or Tracking.copy_of(place)
    try:
        client, experiment = tracking.connect(plan.study.name)
        info = client.create_run(
            experiment, run_name=f"export {name}", tags={"collection": plan.pool.id}
        ).info
        with tempfile.TemporaryDirectory() as copy:
            folder.copy_into(StoragePath(copy))
            client.log_artifacts(info.run_id, copy, "model")
        client.set_terminated(info.run_id)
        try:
            client.create_registered_model(name)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
                raise
        version = client.create_model_version(name, f"{info.artifact_uri}/model", info.run_id).version
    except Exception as error:
        raise BadInput(
            f"The model is exported, but could not be registered as {name} at {tracking}: {error}"
        ) from None
    show(f"Registered as models:/{name}/{version} at {tracking}")
    if tracking.folder and place.local:
        say(
            "Note: that registry is inside the workspace. The exported folder also loads with mlflow.pyfunc.load_model."
        )
