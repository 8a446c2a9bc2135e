"""The `longtail` command. Each command imports what it needs, so that `--help` and mistakes come at once."""

import sys
from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from search_spaces.errors import BadInput

app = typer.Typer(
    help="Measure what the long tail of an image collection costs, and what to do about it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

Study = Annotated[str, Argument(metavar="STUDY", help="A study file.")]
Collection = Annotated[str, Argument(metavar="COLLECTION", help="A folder, an annotation file or a URL.")]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A model folder, or the name of a pretrained timm model.")
]
Workspace = Annotated[str | None, Option(metavar="URL", help="Use this workspace in place of the study's.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a study key, such as training.lr=0.01.")
]
Keys = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set a collection or split key, such as collection.columns.group=site.",
    ),
]
AnnotationsOnly = Annotated[bool, Option("--annotations-only", help="Open no image.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Template = StrEnum("Template", {"tails": "tails", "large_batch": "large-batch"})
Preset = StrEnum("Preset", ["cpu"])
Device = StrEnum("Device", ["auto", "gpu", "cpu"])


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"longtail {version('longtail-sweep')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the release.")] = False,
) -> None:
    pass


@app.command()
def demo(workspace: Annotated[str, Option(metavar="URL", help="Where it all goes.")] = "runs/demo") -> None:
    """Run a small real study on handwritten digits."""
    from orchestrator.commands.demo import write_demo

    run(write_demo(workspace), workspace)


@app.command()
def init(
    collection: Collection,
    output: Annotated[
        str, Option("--output", "-o", metavar="STUDY", help="The file to write.")
    ] = "study.yaml",
    template: Annotated[Template | None, Option(help="A published study, at its real sizes.")] = None,
    preset: Annotated[Preset | None, Option(help="ResNet-18 and a short recipe, for a laptop.")] = None,
    overrides: Keys = None,
    annotations_only: AnnotationsOnly = False,
) -> None:
    """Write a study that a collection can fill."""
    from orchestrator.commands.init import write_study

    write_study(collection, output, template, preset, overrides or [], annotations_only)


@app.command()
def check(
    collection: Collection,
    overrides: Keys = None,
    annotations_only: AnnotationsOnly = False,
    as_json: Json = False,
) -> None:
    """Say how a collection reads, and which images are unusable."""
    from orchestrator.commands.check import check_collection

    check_collection(collection, overrides or [], annotations_only, as_json)


@app.command()
def split(
    collection: Collection,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The CSV file to write.")],
    test: Annotated[int | None, Option(help="Test images per class.  [default: 30]")] = None,
    val: Annotated[int | None, Option(help="Validation images per class.  [default: 10]")] = None,
    max_share: Annotated[
        float | None, Option(help="Largest share of groups to hold out.  [default: 0.5]")
    ] = None,
    seed: Annotated[int | None, Option(help="Breaks ties.  [default: 0]")] = None,
    scope: Annotated[
        str | None, Option(metavar="class|collection", help="Where a group keeps to one side.")
    ] = None,
    holdout: Annotated[
        str | None, Option(metavar="smallest|random", help="Which groups are held out.")
    ] = None,
    source: Annotated[
        str | None, Option(metavar="drawn|given", help="given uses the collection's own.")
    ] = None,
    keep_unused: Annotated[
        bool, Option("--keep-unused", help="Keep all of a held-out group's images.")
    ] = False,
    extend: Annotated[str | None, Option(metavar="FILE", help="An earlier split to keep.")] = None,
    overrides: Keys = None,
    annotations_only: AnnotationsOnly = False,
) -> None:
    """Write a split in which no group is on two sides."""
    from orchestrator.commands.split import write_split

    flags = {
        "test": test,
        "val": val,
        "max_share": max_share,
        "seed": seed,
        "scope": scope,
        "holdout": holdout,
    }
    flags |= {"source": source, "keep_unused": keep_unused, "extend": extend}
    write_split(collection, output, flags, overrides or [], annotations_only)


@app.command()
def plan(
    study: Study,
    workspace: Workspace = None,
    overrides: Set = None,
    annotations_only: AnnotationsOnly = False,
    as_json: Json = False,
) -> None:
    """List a study's cells, what is done and what it will cost."""
    from orchestrator.loading import load_study

    loaded = load_study(study, workspace, overrides)
    from orchestrator.commands.plan import show_plan

    show_plan(loaded, annotations_only, as_json)


@app.command()
def run(
    study: Study,
    workspace: Workspace = None,
    overrides: Set = None,
    address: Annotated[str | None, Option(metavar="RAY", help="A cluster's host:port, or auto.")] = None,
    max_hours: Annotated[
        float | None, Option(min=0, help="Then stop at a checkpoint, report, and exit 3.")
    ] = None,
    max_gpus: Annotated[int | None, Option(min=0, help="Use at most this many GPUs at once.")] = None,
    trials_per_gpu: Annotated[int, Option(min=1, max=16, help="Let small trials share a GPU.")] = 1,
    device: Annotated[
        Device, Option(help="gpu waits for GPUs even if none is known to be coming.")
    ] = Device.auto,
    cuda_graphs: Annotated[
        bool,
        Option("--cuda-graphs", help="Replay one-GPU steps as CUDA graphs. Check with `make gpu` first."),
    ] = False,
) -> None:
    """Run what is missing, then write the report."""
    from orchestrator.loading import load_study

    loaded = load_study(study, workspace, overrides)
    from orchestrator.capacity import ResourceLimits
    from orchestrator.commands.outcome import show_outcome
    from orchestrator.running import run_study

    outcome = run_study(
        loaded, address, max_hours, ResourceLimits(max_gpus, trials_per_gpu, device.value, cuda_graphs)
    )
    show_outcome(outcome)
    raise typer.Exit(outcome.exit_status)


@app.command()
def status(study: Study, workspace: Workspace = None, overrides: Set = None, as_json: Json = False) -> None:
    """Show progress, also while a run goes on."""
    from orchestrator.commands.status import show_status
    from orchestrator.loading import load_study

    show_status(load_study(study, workspace, overrides), as_json)


@app.command()
def report(study: Study, workspace: Workspace = None, overrides: Set = None) -> None:
    """Rebuild the report from whatever has finished."""
    from orchestrator.loading import load_study

    loaded = load_study(study, workspace, overrides)
    from orchestrator.commands.outcome import show_outcome
    from orchestrator.running import report_study

    show_outcome(report_study(loaded))


@app.command()
def ui(
    study: Study,
    workspace: Workspace = None,
    overrides: Set = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Serve the MLflow UI for a study."""
    from orchestrator.commands.ui import serve_ui
    from orchestrator.loading import load_study

    serve_ui(load_study(study, workspace, overrides), port)


@app.command()
def evaluate(
    model: Model,
    collection: Collection,
    resize: Annotated[int | None, Option(min=8, help="Resize the shorter side to this.")] = None,
    crop: Annotated[int | None, Option(min=8, help="Then take a centre crop of this side.")] = None,
    part: Annotated[
        str | None, Option(metavar="train|val|test|all", help="By default test, else val, else all.")
    ] = None,
    overrides: Keys = None,
    as_json: Json = False,
) -> None:
    """Measure a model's top-1 and top-5 error."""
    from orchestrator.commands.evaluate import show_errors

    show_errors(model, collection, resize, crop, part, overrides or [], as_json)


@app.command()
def export(
    study: Study,
    trial: Annotated[
        str, Argument(metavar="TRIAL", help="A trial's id, or an experiment: its best cell on validation.")
    ],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    remedy: Annotated[
        str | None, Option(metavar="R", help="Fold in this remedy; by default the cell's own.")
    ] = None,
    register: Annotated[
        str | None, Option(metavar="NAME", help="Also put it in MLflow's model registry.")
    ] = None,
    workspace: Workspace = None,
    overrides: Set = None,
) -> None:
    """Write a model folder that stands alone."""
    from orchestrator.commands.export import export_model
    from orchestrator.loading import load_study

    export_model(load_study(study, workspace, overrides), trial, output, remedy, register)


@app.command()
def predict(
    model: Model,
    images: Annotated[
        list[str], Argument(metavar="IMAGE_OR_FOLDER...", help="Images, folders or annotation files.")
    ],
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="The CSV file to write.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many classes to give for each image.")] = 3,
) -> None:
    """Classify images, with probabilities."""
    from orchestrator.commands.predict import write_predictions

    write_predictions(model, images, output, top)


def main() -> None:
    """Run a command, and turn what a user can put right into a message and an exit status."""
    try:
        app(prog_name="longtail")
    except (BadInput, OSError) as error:
        from orchestrator.console import say
        from storage.fs.paths import redact

        say(f"Error: {redact(str(error))}")
        sys.exit(getattr(error, "exit_status", 2))
    except SystemExit as exit:
        if exit.code == 130:
            print(
                "Interrupted. What had finished is kept, and the same command goes on from there.",
                file=sys.stderr,
            )
        raise
