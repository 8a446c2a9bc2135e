"""The commands. Each imports what it needs when it runs, so that `--help` and mistakes come at once."""

from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from orchestrator.cli import curation_commands, model_commands
from orchestrator.cli.help_text import CommandsByTask
from orchestrator.cli.options import (
    AnnotationsOnlyFlag,
    CollectionArgument,
    CollectionOverrides,
    Device,
    DeviceOption,
    ForceFlag,
    JsonFlag,
    MaxGpusOption,
    MaxWaitOption,
    StudyArgument,
    StudyOverrides,
    TrialsPerGpuOption,
    VerboseFlag,
    WorkspaceOption,
    load_named_study,
    resumable,
)
from orchestrator.cli.table import table
from orchestrator.execution.capacity import DEFAULT_MAX_WAIT, ComputeOptions, deadline_in

app = typer.Typer(
    cls=CommandsByTask,
    epilog="`longtail COMMAND --help` gives a command's options and an example.",
    help="Measure what the long tail of an image collection costs, and what to do about it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

Template = StrEnum(
    "Template",
    {
        "baselines": "baselines",
        "tails": "tails",
        "plankton": "plankton",
        "large_batch": "large-batch",
        "cifar100_lt": "cifar100-lt",
    },
)
Preset = StrEnum("Preset", ["cpu"])
ResplitFlag = Annotated[
    bool,
    Option("--resplit", help="Draw the split afresh, in place of extending the one that the study keeps."),
]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"longtail {version('longtail-sweep')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the release.")] = False,
    verbose: VerboseFlag = False,
) -> None:
    pass


app.command()(model_commands.fit)


@app.command()
def demo(
    workspace: Annotated[str, Option(metavar="URL", help="Where it all goes.")] = "runs/demo",
    verbose: VerboseFlag = False,
) -> None:
    """Run a small real study on handwritten digits, and use its best model."""
    from orchestrator.cli.demo import run_demo

    with resumable():
        exit_status = run_demo(workspace)
    raise typer.Exit(exit_status)


@app.command()
def init(
    collection: CollectionArgument,
    output: Annotated[
        str, Option("--output", "-o", metavar="STUDY", help="The file to write.")
    ] = "study.yaml",
    template: Annotated[Template | None, Option(help="A bundled study, at its own sizes.")] = None,
    preset: Annotated[Preset | None, Option(help="ResNet-18 and a short recipe, for a laptop.")] = None,
    hours: Annotated[float | None, Option(min=0, help="Size it to end within this time.")] = None,
    cluster: Annotated[
        str | None, Option(metavar="FILE", help="Count those hours on this Ray cluster file's GPUs.")
    ] = None,
    overrides: CollectionOverrides = None,
    annotations_only: AnnotationsOnlyFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Write a study that a collection can fill."""
    from orchestrator.cli.init import write_study

    write_study(
        collection, output, template, preset == Preset.cpu, overrides or [], annotations_only, hours, cluster
    )


@app.command()
def check(
    collection: CollectionArgument,
    overrides: CollectionOverrides = None,
    annotations_only: AnnotationsOnlyFlag = False,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Say how a collection reads, and which images are unusable."""
    from orchestrator.cli.check import check_collection

    with resumable():
        check_collection(collection, overrides or [], annotations_only, as_json)


@app.command()
def split(
    collection: CollectionArgument,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The CSV file to write.")],
    test: Annotated[int | None, Option(help="Test images per class.  [default: 30]")] = None,
    val: Annotated[int | None, Option(help="Validation images per class.  [default: 10]")] = None,
    folds: Annotated[int | None, Option(help="Deal all images to this many folds instead.")] = None,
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
    force: ForceFlag = False,
    overrides: CollectionOverrides = None,
    annotations_only: AnnotationsOnlyFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Write a split in which no group is on two sides."""
    from orchestrator.cli.split import write_split

    flags = {
        "split.test": test,
        "split.val": val,
        "split.folds": folds,
        "split.max_share": max_share,
        "split.seed": seed,
        "split.scope": scope,
        "split.holdout": holdout,
        "split.source": source,
        "split.keep_unused": keep_unused,
        "split.extend": extend,
    }
    write_split(collection, output, flags, overrides or [], annotations_only, force)


@app.command()
def plan(
    study: StudyArgument,
    workspace: WorkspaceOption = None,
    overrides: StudyOverrides = None,
    cluster: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Say what this Ray cluster file would launch, and what quota that needs."
        ),
    ] = None,
    max_gpus: MaxGpusOption = None,
    trials_per_gpu: TrialsPerGpuOption = 1,
    resplit: ResplitFlag = False,
    annotations_only: AnnotationsOnlyFlag = False,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """List a study's cells, what is done and what it will cost."""
    loaded = load_named_study(study, workspace, overrides)
    from orchestrator.cli.plan import show_plan

    limits = ComputeOptions(max_gpus=max_gpus, trials_per_gpu=trials_per_gpu)
    show_plan(loaded, annotations_only, as_json, cluster, limits, resplit)


@app.command()
def run(
    study: StudyArgument,
    workspace: WorkspaceOption = None,
    overrides: StudyOverrides = None,
    only: Annotated[
        list[str] | None, Option(metavar="EXPERIMENT", help="Run just this experiment. It can be repeated.")
    ] = None,
    in_process: Annotated[
        bool, Option("--in-process", help="Run the trials one after another, without Ray.")
    ] = False,
    address: Annotated[str | None, Option(metavar="RAY", help="A cluster's host:port, or auto.")] = None,
    max_hours: Annotated[
        float | None, Option(min=0, help="Then stop at a checkpoint, report, and exit 3.")
    ] = None,
    max_wait: MaxWaitOption = DEFAULT_MAX_WAIT,
    stall_minutes: Annotated[
        float | None,
        Option(
            metavar="M",
            help="Restart a trial that shows no progress for this long.  [default: by its own pace]",
        ),
    ] = None,
    resplit: ResplitFlag = False,
    threads: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="The threads of each CPU trial.  [default: OMP_NUM_THREADS, or a share of the cores]",
        ),
    ] = None,
    max_gpus: MaxGpusOption = None,
    trials_per_gpu: TrialsPerGpuOption = 1,
    device: DeviceOption = Device.auto,
    cuda_graphs: Annotated[
        bool,
        Option("--cuda-graphs", help="Replay one-GPU steps as CUDA graphs. Check with `make gpu` first."),
    ] = False,
    verbose: VerboseFlag = False,
) -> None:
    """Run what is missing, then write the report."""
    loaded = load_named_study(study, workspace, overrides)
    from orchestrator.cli.summaries import show_outcome
    from orchestrator.workflows.run import run_study

    options = ComputeOptions(
        address=address,
        in_process=in_process,
        only=tuple(only or ()),
        deadline=deadline_in(max_hours),
        max_gpus=max_gpus,
        trials_per_gpu=trials_per_gpu,
        device=device.value,
        cuda_graphs=cuda_graphs,
        max_wait=max_wait,
        stall_minutes=stall_minutes,
        threads=threads,
    )
    with resumable():
        outcome = run_study(loaded, options, resplit)
    show_outcome(outcome)
    raise typer.Exit(outcome.exit_status)


@app.command()
def status(
    study: StudyArgument,
    workspace: WorkspaceOption = None,
    overrides: StudyOverrides = None,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Show progress, also during a run."""
    from orchestrator.cli.status import show_status

    show_status(load_named_study(study, workspace, overrides), as_json)


@app.command()
def stop(
    study: StudyArgument,
    trials: Annotated[
        list[str], Argument(metavar="TRIAL...", help="A trial's id or the start of it, or an experiment.")
    ],
    workspace: WorkspaceOption = None,
    overrides: StudyOverrides = None,
    verbose: VerboseFlag = False,
) -> None:
    """End some trials of a run at a checkpoint. The others go on."""
    from orchestrator.cli.status import show_stopped

    show_stopped(load_named_study(study, workspace, overrides), trials)


@app.command()
def report(
    study: StudyArgument,
    workspace: WorkspaceOption = None,
    overrides: StudyOverrides = None,
    verbose: VerboseFlag = False,
) -> None:
    """Rebuild the report from whatever has finished."""
    loaded = load_named_study(study, workspace, overrides)
    from orchestrator.cli.summaries import show_outcome
    from orchestrator.workflows.report import report_study

    show_outcome(report_study(loaded))


@app.command()
def ui(
    study: StudyArgument,
    workspace: WorkspaceOption = None,
    overrides: StudyOverrides = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
    verbose: VerboseFlag = False,
) -> None:
    """Serve the MLflow UI for a study."""
    loaded = load_named_study(study, workspace, overrides)
    from orchestrator.cli.ui import serve_ui

    serve_ui(loaded, port)


@app.command()
def clean(
    study: Annotated[
        str | None, Argument(metavar="[STUDY]", help="A study file. Without one, this user's own cache.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what the caches hold.")] = False,
    earlier_trials: Annotated[
        bool,
        Option(
            "--earlier-trials",
            help="Also delete the trials that neither the study file nor its last run uses.",
        ),
    ] = False,
    workspace: WorkspaceOption = None,
    overrides: StudyOverrides = None,
    verbose: VerboseFlag = False,
) -> None:
    """Empty the caches, and free the state that finished trials keep."""
    from orchestrator.cli.clean import clean_caches

    clean_caches(
        load_named_study(study, workspace, overrides) if study else None,
        workspace,
        dry_run,
        earlier_trials,
    )


app.command()(table)
app.command()(model_commands.evaluate)
app.command()(model_commands.export)
app.command()(model_commands.predict)
app.command()(curation_commands.audit)
app.command()(curation_commands.select)
app.command()(curation_commands.review)
app.command()(curation_commands.tally)
