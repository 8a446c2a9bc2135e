"""The model to use, in a study with folds."""

from collections.abc import Iterator

from orchestrator.analysis.model_summary import summarise_model
from orchestrator.analysis.study_results import StudyResults
from orchestrator.report.blocks import Block, TextBlock
from orchestrator.report.model_summary import describe_model


def model_to_use(results: StudyResults) -> Iterator[Block]:
    """Sum up the featured model. Where nothing could be measured, say so of the first."""
    runs = [results.featured.best_run] if results.featured else results.cells
    if results.collection.split.folds and runs:
        run = runs[0]
        title = f"{run.trial.method.description} {run.trial.spec.model.name} (experiment {run.cell})"
        yield TextBlock(title, describe_model(summarise_model(run, results.groups)))
