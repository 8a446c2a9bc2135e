"""`longtail export`: what was exported, and where."""

from orchestrator.terminal import show
from orchestrator.workflows.export import export_model, register_export
from search_spaces.config.study import Study


def export_and_show(
    study: Study, trial: str, output: str, remedy: str | None, register_as: str | None, onnx: bool
) -> None:
    """Export a model, and register it if asked to."""
    export = export_model(study, trial, output, remedy, onnx)
    run = export.run
    accuracy = f"test accuracy {run.metric('accuracy'):.1f}%" if run.is_measured else "not measured"
    show(
        f"Exported {run.cell.experiment} (trial {run.trial.id}, remedy {run.remedy}, {accuracy}) to {output}"
    )
    if register_as:
        version, tracking = register_export(export, register_as)
        show(f"Registered as models:/{register_as}/{version} at {tracking}")
