"""`longtail table`. Like all commands, it imports what it needs only when it runs."""

from typing import Annotated

from typer import Argument, Option

from orchestrator.cli.options import ForceFlag, StudyOverrides, VerboseFlag, WorkspaceOption, load_named_study


def table(
    studies: Annotated[list[str], Argument(metavar="STUDY...", help="One or more study files.")],
    rows: Annotated[
        str, Option(metavar="KEY,...", help="What tells rows apart. By default, whatever is needed.")
    ] = "",
    columns: Annotated[
        str, Option(metavar="KEY,...", help="What tells columns apart. study and test are keys too.")
    ] = "",
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="A .tex, .md or .csv table, or a .pdf or .png plot."),
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="VALUE", help="Add paired differences from this row.")
    ] = None,
    metrics: Annotated[
        str, Option(metavar="NAME,...", help="Such as macro_f1,few.  [default: with all shots]")
    ] = "",
    where: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Keep only such cells. It can be repeated.")
    ] = None,
    workspace: WorkspaceOption = None,
    overrides: StudyOverrides = None,
    force: ForceFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Write one comparison table from one or more studies."""
    loaded = [load_named_study(study, workspace, overrides) for study in studies]
    from orchestrator.report.comparison_table import as_markdown_table
    from orchestrator.terminal import show
    from orchestrator.workflows.table import compare_studies, write_table
    from search_spaces.config.study_file import parse_overrides

    wanted = parse_overrides(where or [])
    comparison = compare_studies(loaded, rows, columns, baseline=baseline, metrics=metrics, where=wanted)
    if output:
        write_table(comparison, output, force)
    show(f"Wrote {output}." if output else as_markdown_table(comparison))
