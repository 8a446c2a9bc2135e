"""`longtail export`: what was exported, and where."""

from orchestrator.report.formatting import METRIC_NAMES, with_marks
from orchestrator.terminal import show
from orchestrator.workflows.export import Export, export_again, register_export
from search_spaces.errors import BadInput


def show_export(export: Export, output: str, register_as: str | None) -> None:
    """Say what was exported, and register it if asked to."""
    run = export.run
    accuracy = "not measured"
    if run.is_measured:
        accuracy = f"test {METRIC_NAMES[run.headline_metric]} {run.metric(run.headline_metric):.1f}%"
        accuracy = with_marks(accuracy, [caveat.word for caveat in run.caveats])
    show(
        f"Exported {run.cell.experiment} (trial {run.trial.id}, remedy {run.remedy}, {accuracy}) to {output}"
    )
    if register_as:
        version, tracking = register_export(export, register_as)
        show(f"Registered as models:/{register_as}/{version} at {tracking}")


def export_folder(model: str, output: str, onnx: bool, force: bool, has_study_options: bool) -> None:
    """Export a model folder again, which needs no study."""
    if model.endswith((".yaml", ".yml")) or has_study_options:
        raise BadInput("Name the trial or the experiment after the study. A model folder takes only --onnx.")
    export_again(model, output, onnx, force)
    show(f"Exported {model} to {output}")
