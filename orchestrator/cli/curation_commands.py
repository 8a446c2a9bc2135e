"""The commands that improve a collection. Like all, they import what they need only when they run."""

import json
from dataclasses import asdict
from enum import StrEnum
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
    JsonFlag,
    MaxWaitOption,
    StudyOverrides,
    VerboseFlag,
    resumable,
)
from orchestrator.execution.capacity import DEFAULT_MAX_WAIT

TallyFormat = StrEnum(
    "TallyFormat", {"csv": "csv", "xlsx": "xlsx", "megadetector": "megadetector", "camtrap_dp": "camtrap-dp"}
)
FolderOption = Annotated[str, Option("--output", "-o", metavar="DIR", help="The folder to write.")]
PredictionsArgument = Annotated[str, Argument(metavar="PREDICTIONS", help="The file of `predict --triage`.")]
ImagesOption = Annotated[
    str | None, Option(metavar="FOLDER", help="Where its paths start.  [default: as for predict]")
]
ModelWorkspaceOption = Annotated[
    str | None,
    Option(metavar="URL", help="The workspace that made the model.  [default: the one that it names]"),
]


def _show_page(lines: list[str], page: str, command: str = "fit") -> None:
    from orchestrator.terminal import show

    show("\n".join(["", *lines, "", f"Review: {page}"]))
    show(
        f"Then:   save corrections.csv on that page, and give it to `longtail {command}` with --corrections."
    )


def audit(
    collection: CollectionArgument,
    output: FolderOption,
    model: BackboneOption = None,
    corrections: CorrectionsOption = None,
    workspace: FitWorkspaceOption = None,
    overrides: StudyOverrides = None,
    address: AddressOption = None,
    device: DeviceOption = Device.auto,
    max_wait: MaxWaitOption = DEFAULT_MAX_WAIT,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Find wrong labels and copies, and make a page to correct them on."""
    from orchestrator.workflows.audit import audit_collection

    with resumable():
        found = audit_collection(
            collection,
            output,
            model=model,
            corrections=corrections or (),
            workspace=workspace,
            overrides=overrides,
            address=address,
            device=device.value,
            max_wait=max_wait,
            force=force,
        )
    if as_json:
        print(json.dumps(asdict(found)))
    else:
        _show_page(list(found.summary), found.page)


def select(
    model: Annotated[str, Argument(metavar="MODEL", help="A model that `fit` or `export` wrote.")],
    unlabelled: Annotated[
        list[str], Argument(metavar="IMAGES...", help="Images, folders or annotation files.")
    ],
    count: Annotated[int, Option("--number", "-n", min=1, metavar="N", help="How many images to choose.")],
    output: FolderOption,
    corrections: CorrectionsOption = None,
    detections: DetectionsOption = None,
    workspace: ModelWorkspaceOption = None,
    overrides: CollectionOverrides = None,
    address: AddressOption = None,
    device: DeviceOption = Device.auto,
    max_wait: MaxWaitOption = DEFAULT_MAX_WAIT,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Choose the images that are most worth labelling, and make a page to label them on."""
    from orchestrator.workflows.select import select_images

    with resumable():
        chosen = select_images(
            model,
            *unlabelled,
            n=count,
            output=output,
            corrections=corrections or (),
            detections=detections,
            workspace=workspace,
            overrides=overrides,
            address=address,
            device=device.value,
            max_wait=max_wait,
            force=force,
        )
    if as_json:
        print(json.dumps(asdict(chosen)))
        return
    lines = [
        f"Chose {chosen.selected:,} of {chosen.images:,} images. Like no known class: {chosen.unknown:,}.",
        f"Skipped: {chosen.already_labelled:,} already labelled, and {chosen.repeats:,} as copies or bursts.",
    ]
    if chosen.selected < count:
        lines.append("The other images would only repeat what is labelled or chosen.")
    _show_page(lines, chosen.page)


def review(
    predictions: PredictionsArgument,
    output: FolderOption,
    sample: Annotated[
        int, Option(min=0, metavar="N", help="Also show this many accepted predictions, drawn at random.")
    ] = 100,
    corrections: CorrectionsOption = None,
    images: ImagesOption = None,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="Gives the classes.  [default: as for predict]")
    ] = None,
    workspace: ModelWorkspaceOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Make a page to decide on the predictions that triage did not accept, and to check the others."""
    from orchestrator.workflows.review import review_predictions

    made = review_predictions(
        predictions,
        output,
        sample=sample,
        corrections=corrections or (),
        images=images,
        model=model,
        workspace=workspace,
        force=force,
    )
    if as_json:
        print(json.dumps(asdict(made)))
        return
    lines = [
        f"Of {made.images:,} predictions, {made.to_review:,} need a look, and {made.sampled:,} more are a sample."
    ]
    if made.disputed:
        lines.append(f"The page starts with {made.disputed:,} on which your files disagree.")
    if made.shown < made.disputed + made.sampled + made.to_review:
        lines.append(f"It shows the first {made.shown:,}. For the next, review again with --corrections.")
    _show_page(lines, made.page, "tally")


def tally(
    predictions: PredictionsArgument,
    output: FolderOption,
    corrections: CorrectionsOption = None,
    folders: Annotated[bool, Option("--folders", help="Also sort links to the images by class.")] = False,
    copy: Annotated[bool, Option("--copy", help="Sort copies in place of links.")] = False,
    output_format: Annotated[
        TallyFormat, Option("--format", help="Also write the labels in this format.")
    ] = TallyFormat.csv,
    images: ImagesOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Write every image's final label, and count each class."""
    from orchestrator.cli.summaries import show_tally
    from orchestrator.workflows.tally import tally_predictions

    counted = tally_predictions(
        predictions,
        output,
        corrections=corrections or (),
        folders=folders,
        copy=copy,
        output_format=output_format.value,
        images=images,
        force=force,
    )
    show_tally(counted, as_json)
