"""The commands that make or use one model. Like all, they import what they need only when they run."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from orchestrator.cli.options import (
    AddressOption,
    BackboneOption,
    CollectionArgument,
    CollectionOverrides,
    CorrectionsOption,
    DetectionsOption,
    Device,
    DeviceOption,
    FitWorkspaceOption,
    ForceFlag,
    Format,
    JsonFlag,
    MaxWaitOption,
    ModelArgument,
    StoreOption,
    StudyOverrides,
    VerboseFlag,
    WorkspaceOption,
    load_named_study,
    resumable,
)
from orchestrator.execution.capacity import DEFAULT_MAX_WAIT, ComputeOptions
from search_spaces.errors import BadInput

OnnxFlag = Annotated[bool, Option("--onnx", help="Add the model as ONNX. Needs the onnx extra.")]


def fit(
    collection: CollectionArgument,
    output: Annotated[str, Option("--output", "-o", metavar="MODEL", help="The model folder to write.")],
    model: BackboneOption = None,
    minutes: Annotated[float | None, Option(min=0, help="Spend up to this long on a better model.")] = None,
    corrections: CorrectionsOption = None,
    workspace: FitWorkspaceOption = None,
    overrides: StudyOverrides = None,
    forget: Annotated[
        bool, Option("--forget", help="Start without the last fit's options and corrections.")
    ] = False,
    onnx: OnnxFlag = False,
    address: AddressOption = None,
    device: DeviceOption = Device.auto,
    max_wait: MaxWaitOption = DEFAULT_MAX_WAIT,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Make the best model of a collection, and measure it."""
    from orchestrator.cli.summaries import show_fit
    from orchestrator.workflows.fit import fit_model

    with resumable():
        fitted = fit_model(
            collection,
            output,
            model=model,
            minutes=minutes,
            corrections=corrections or (),
            workspace=workspace,
            overrides=overrides,
            address=address,
            device=device.value,
            max_wait=max_wait,
            forget=forget,
            onnx=onnx,
            force=force,
        )
    show_fit(fitted, as_json)


def evaluate(
    model: ModelArgument,
    collection: CollectionArgument,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="Write a row for each class.")
    ] = None,
    resize: Annotated[int | None, Option(min=8, help="Resize the shorter side to this.")] = None,
    crop: Annotated[int | None, Option(min=8, help="Then take a centre crop of this side.")] = None,
    part: Annotated[
        str | None, Option(metavar="train|val|test|all", help="By default test, else val, else all.")
    ] = None,
    triage: Annotated[
        bool, Option("--triage", help="Also check that accepted predictions are as precise as promised.")
    ] = False,
    overrides: CollectionOverrides = None,
    workspace: StoreOption = None,
    address: AddressOption = None,
    device: DeviceOption = Device.auto,
    max_wait: MaxWaitOption = DEFAULT_MAX_WAIT,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Measure a model's accuracy, over all classes and in each."""
    from orchestrator.planning.loading import load_options

    source = load_options(collection, overrides).collection
    from orchestrator.cli.evaluate import show_evaluation
    from orchestrator.execution.machines import Machines
    from orchestrator.workflows.evaluate import evaluate_model
    from orchestrator.workflows.predict import open_scorer

    scorer = open_scorer(
        model, Machines(ComputeOptions(address=address, device=device.value, max_wait=max_wait)), workspace
    )
    show_evaluation(evaluate_model(scorer, source, resize, crop, part, triage, output, force), as_json)


def export(
    study: Annotated[str, Argument(metavar="STUDY", help="A study file, or a model folder to export again.")],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    trial: Annotated[
        str | None,
        Argument(metavar="[TRIAL]", help="A trial's id, or an experiment: its best cell on validation."),
    ] = None,
    remedy: Annotated[
        str | None, Option(metavar="R", help="Fold in this remedy; by default the cell's own.")
    ] = None,
    register: Annotated[
        str | None, Option(metavar="NAME", help="Also put it in MLflow's model registry.")
    ] = None,
    onnx: OnnxFlag = False,
    force: ForceFlag = False,
    workspace: WorkspaceOption = None,
    overrides: StudyOverrides = None,
    verbose: VerboseFlag = False,
) -> None:
    """Write a model folder that stands alone."""
    if trial is None:
        from orchestrator.cli.summaries import export_folder

        return export_folder(
            study, output, onnx, force, has_study_options=any([remedy, register, workspace, overrides])
        )
    loaded = load_named_study(study, workspace, overrides)
    from orchestrator.cli.summaries import show_export
    from orchestrator.workflows.export import export_model

    show_export(export_model(loaded, trial, output, remedy, onnx, force), output, register)


def predict(
    model: ModelArgument,
    images: Annotated[
        list[str], Argument(metavar="IMAGE_OR_FOLDER...", help="Images, folders or annotation files.")
    ],
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="The file to write.")] = None,
    output_format: Annotated[Format, Option("--format", help="What to write.")] = Format.csv,
    detections: DetectionsOption = None,
    bursts: Annotated[bool, Option("--bursts", help="Give one answer for all of a burst.")] = False,
    triage: Annotated[
        bool, Option("--triage", help="Say accept, review or unknown for each, with a list of candidates.")
    ] = False,
    classes: Annotated[
        str | None, Option(metavar="FILE", help="Triage among only these classes, such as a region's.")
    ] = None,
    frequencies: Annotated[
        str | None,
        Option(metavar="FILE", help="Triage at these frequencies: a table of label and frequency."),
    ] = None,
    overrides: CollectionOverrides = None,
    top: Annotated[int, Option(min=1, help="How many classes to give for each image.")] = 3,
    full_decode: Annotated[
        bool, Option("--full-decode", help="Decode large JPEGs at their full size, which is slower.")
    ] = False,
    workspace: StoreOption = None,
    address: AddressOption = None,
    device: DeviceOption = Device.auto,
    max_wait: MaxWaitOption = DEFAULT_MAX_WAIT,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Classify images, with probabilities."""
    if as_json and not output:
        raise BadInput("--json prints a summary, so the predictions need a file. Name one with -o.")
    from orchestrator.execution.machines import Machines
    from orchestrator.prediction.predictor import TriageOptions
    from orchestrator.prediction.unlabelled import reading_options
    from orchestrator.workflows.predict import open_scorer, write_predictions

    options = reading_options(overrides, detections)
    with resumable(output is not None):
        outcome = write_predictions(
            open_scorer(
                model,
                Machines(ComputeOptions(address=address, device=device.value, max_wait=max_wait)),
                workspace,
                full_decode,
            ),
            images,
            output,
            top,
            options=options,
            output_format=output_format,
            by_burst=bursts,
            triage_options=TriageOptions(triage, classes, frequencies),
            force=force,
        )
    if as_json:
        print(json.dumps(asdict(outcome)))
