"""The verdict on each class, and the most confused pairs."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from orchestrator.analysis.study_results import StudyResults
from orchestrator.analysis.trust import CLASS_COLUMNS, RELIABLE, UNDECIDED, UNRELIABLE, most_confused_pairs
from orchestrator.report.blocks import Block, MissingBlock, TableBlock, TextBlock
from orchestrator.report.formatting import as_heading
from search_spaces.config.study import as_percent

MOST_PAIRS = 15
CLASSES_CAPTION = (
    "Reliable: both 95% intervals lie above their bars. Unreliable: one lies below. Precision is at the "
    "collection's own class frequencies. Click a heading to sort."
)


def trust_blocks(results: StudyResults, classes: pd.DataFrame) -> Iterator[Block]:
    """Sum up the verdicts, and list the classes and the most confused pairs."""
    if not results.featured:
        yield MissingBlock("Classes", "any finished cell")
        return
    run = results.featured.best_run
    trust = results.study.trust
    verdicts = Counter(classes["verdict"])
    summary = (
        f"Of {len(classes):,} classes, {verdicts[RELIABLE]:,} are reliable, {verdicts[UNRELIABLE]:,} are unreliable, "
        f"and {verdicts[UNDECIDED]:,} have too little evidence, against {as_percent(trust.recall):g}% recall and "
        f"{as_percent(trust.precision):g}% precision. The model is {run.cell} (trial {run.trial.id}): "
        "of those with the most classes and images, the best on held-out images."
    )
    yield TextBlock("Verdicts", [summary])
    yield TableBlock("classes", "Classes", CLASSES_CAPTION, classes[CLASS_COLUMNS].rename(columns=as_heading))
    if pairs := most_confused_pairs(run, MOST_PAIRS):
        table = pd.DataFrame(pairs, columns=["Class", "Taken for", "Test images", "Share of the class (%)"])
        yield TableBlock("confused-pairs", "Most confused pairs", "", table)
