"""The arguments and options that several commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from search_spaces.config.study import Study


def load_named_study(path: str, workspace: str | None, overrides: list[str] | None) -> "Study":
    """Check the study file, before a command imports anything slow."""
    from orchestrator.planning.loading import load_study

    return load_study(path, workspace, overrides)


@contextmanager
def resumable(is_so: bool = True) -> Iterator[None]:
    """On Ctrl-C, tell the user that no work is lost. Only a command that really resumes may say so."""
    try:
        yield
    except KeyboardInterrupt:
        if is_so:
            print("What had finished is kept, and the same command resumes from there.", file=sys.stderr)
        raise


def _set_up_logging(context: typer.Context, verbose: bool) -> None:
    from orchestrator.logs import log_to_terminal

    # The flag may stand before the command's name or after it.
    context.meta["verbose"] = verbose or context.meta.get("verbose", False)
    log_to_terminal(context.meta["verbose"])


StudyArgument = Annotated[str, Argument(metavar="STUDY", help="A study file.")]
CollectionArgument = Annotated[
    str, Argument(metavar="COLLECTION", help="A folder, an annotation file or a URL.")
]
ModelArgument = Annotated[
    str, Argument(metavar="MODEL", help="A model folder, or the name of a pretrained timm model.")
]
WorkspaceOption = Annotated[
    str | None, Option(metavar="URL", help="Use this workspace in place of the study's.")
]
StudyOverrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a study key, such as training.lr=0.01.")
]
CollectionOverrides = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set a collection or split key, such as collection.columns.group=site.",
    ),
]
BackboneOption = Annotated[
    str | None,
    Option("--model", metavar="NAME", help="The backbone; by default a DINOv2 that suits this machine."),
]
FitWorkspaceOption = Annotated[
    str | None, Option(metavar="URL", help="Where features and results go.  [default: runs/fit-COLLECTION]")
]
CorrectionsOption = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="A corrections.csv from the review page. It can be repeated."),
]
DetectionsOption = Annotated[
    str | None, Option(metavar="FILE", help="MegaDetector's JSON: use each animal's box.")
]
AddressOption = Annotated[
    str | None,
    Option(metavar="RAY", envvar="RAY_ADDRESS", help="Compute on this Ray cluster: host:port, or auto."),
]
Format = StrEnum("Format", {"csv": "csv", "megadetector": "megadetector", "camtrap_dp": "camtrap-dp"})
Device = StrEnum("Device", ["auto", "gpu", "cpu"])
DeviceOption = Annotated[
    Device,
    Option(
        help="auto takes GPUs if there are any. On a cluster, gpu waits for them even if none is announced."
    ),
]
MaxWaitOption = Annotated[
    float, Option(metavar="MINUTES", help="Give up on machines that have not come by then, and exit 3.")
]
StoreOption = Annotated[
    str | None, Option(metavar="URL", help="Keep the features in this workspace, and use those that it has.")
]
MaxGpusOption = Annotated[int | None, Option(min=0, help="Use at most this many GPUs at once.")]
TrialsPerGpuOption = Annotated[int, Option(min=1, max=16, help="Let small trials share a GPU.")]
AnnotationsOnlyFlag = Annotated[bool, Option("--annotations-only", help="Open no image.")]
ForceFlag = Annotated[bool, Option("--force", help="Replace files that this command did not write.")]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON object.")]
VerboseFlag = Annotated[
    bool, Option("--verbose", "-v", callback=_set_up_logging, help="Show the detailed log on standard error.")
]
