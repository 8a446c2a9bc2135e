"""The featured model's accuracy at each higher rank."""

from collections.abc import Iterator

import pandas as pd

from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.triage.ranks import accuracy_by_rank
from orchestrator.report.blocks import Block, TableBlock
from orchestrator.report.formatting import format_estimate

COLUMNS = ["Rank", "Taxa", "Test images", "Accuracy (%)", "Averaged over taxa (%)"]


def rank_table(results: StudyResults) -> Iterator[Block]:
    """Show it, if the collection has ranks."""
    if not results.featured:
        return
    run = results.featured.best_run
    rows = [
        (
            rank.rank,
            rank.taxa,
            rank.test_images,
            format_estimate(rank.accuracy),
            format_estimate(rank.class_accuracy),
        )
        for rank in accuracy_by_rank(run, results.collection.taxonomy, results.groups)
    ]
    if rows:
        caption = (
            f"A prediction of {run.cell} is right at a rank if its class has the same name there as the true class. "
            "Images of classes that have no name at a rank do not count for it. Intervals are 95%."
        )
        yield TableBlock("ranks", "Accuracy at each rank", caption, pd.DataFrame(rows, columns=COLUMNS))
