"""The model that one would use: how good it is, what to trust, and what to do next."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.collecting import unused_images
from orchestrator.analysis.results.model_summary import ModelSummary, summarise_model
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.triage.trust import RELIABLE, UNDECIDED, UNRELIABLE, accuracy_by_rank
from orchestrator.report.blocks import Block, KeyFiguresBlock, TableBlock, TextBlock
from orchestrator.report.formatting import format_estimate, with_marks
from orchestrator.report.model_summary import (
    NO_TRIAGE,
    describe_acceptance,
    describe_caveats,
    describe_model,
    describe_related_triage,
)
from orchestrator.report.sections.trust import class_figure
from orchestrator.report.tables import ReportTables
from search_spaces.config.study import Trust, as_percent
from search_spaces.wording import counted, export_command, name_some

MOST_NAMED = 5


COLUMNS = ["Rank", "Taxa", "Test images", "Accuracy (%)", "Averaged over taxa (%)"]


def the_answer(results: StudyResults, tables: ReportTables) -> Iterator[Block]:
    """Sum up the featured model. Where nothing could be measured, say so of the first."""
    run = results.featured.best_run if results.featured else next(iter(results.cells), None)
    if run is None:
        return
    summary = summarise_model(run, results)
    sentences = describe_model(summary)
    if figures := _key_figures(summary, results):
        yield KeyFiguresBlock(figures)
    yield TextBlock(
        "How good it is",
        [_describe_choice(results, run), *sentences, *describe_caveats(run)],
    )
    if results.featured:
        yield from class_figure(results, tables)
        triage = results.triage(run)
        acceptance = describe_acceptance(triage.outcome) if triage else NO_TRIAGE
        yield TextBlock(
            "How far it can be trusted",
            [
                acceptance,
                *describe_related_triage(results.related_triage(run)),
                *_describe_verdicts(tables.classes, results.study.trust),
            ],
        )
        yield TextBlock("What to do next", list(_next_steps(results, run, tables)))


def _key_figures(summary: ModelSummary, results: StudyResults) -> dict[str, str]:
    triage = results.triage(summary.run)
    estimates = {
        "class-averaged accuracy": summary.class_accuracy,
        "on common classes": summary.common.class_accuracy if summary.common else None,
        "on rare classes": summary.rare.class_accuracy if summary.rare else None,
    }
    figures = {name: with_marks(f"{each.value:.1f}%", each.marks) for name, each in estimates.items() if each}
    return figures | ({"of images need no look": f"{triage.outcome.accepted:.0f}%"} if triage else {})


def _describe_choice(results: StudyResults, run: CellResult) -> str:
    text = (
        f"{run.trial.method.description} {run.trial.spec.model.name}, trained on "
        f"{counted(run.subset.train_images, 'image')} of {counted(run.subset.classes, 'class')} "
        f"(cell “{run.cell}”, trial {run.trial.id})."
    )
    selection = results.selection
    if selection is None or len(selection.points) == 1:
        return text
    if selection.is_on_folds or selection.winner.was_validated:
        where = "across the folds" if selection.is_on_folds else "on validation"
        return f"{text} Of the cells with the most classes and images, it did best {where}."
    return (
        f"{text} It is one of the cells with the most classes and images, and no validation images chose it."
    )


def _describe_verdicts(classes: pd.DataFrame, trust: Trust) -> Iterator[str]:
    meanings = {
        "recall": f"Recall, or finding at least {as_percent(trust.recall):g}% of a class's images",
        "precision": f"Precision, or being right {as_percent(trust.precision):g}% of the times that a class is named",
    }
    for name, meaning in meanings.items():
        counts = Counter(classes[f"{name}_verdict"])
        yield (
            f"{meaning}: reliable for {counted(counts[RELIABLE], 'class')}, unreliable for {counts[UNRELIABLE]:,}, "
            f"and too little evidence for {counts[UNDECIDED]:,}."
        )


def _next_steps(results: StudyResults, run: CellResult, tables: ReportTables) -> Iterator[str]:
    classes = tables.classes
    if unused := int(unused_images(results).sum()):
        yield (
            f"It did not train on {unused:,} of the collection's training images. A cell with dataset.shape: all "
            "uses them."
        )
    if len(tables.collect):
        yield f"Add training images, above all of {name_some(tables.collect['label'][:MOST_NAMED], MOST_NAMED)}."
    if len(tables.mistakes):
        yield (
            "Its most confident mistakes are often wrong labels. mistakes.csv has those first, and `longtail audit` "
            "makes a page on which to correct them."
        )
    open_classes = classes["images_to_settle"][classes["recall_verdict"] == UNDECIDED].dropna()
    if len(open_classes):
        yield (
            f"To settle an open verdict, a class typically needs {open_classes.median():,.0f} more test images. The "
            "table of classes has the number for each."
        )
    if len(open_classes) and not run.folds:
        yield "This study tests only some of the images. `longtail fit`, or split.folds, tests them all."
    if results.triage(run):
        export = f"`{export_command(results.study.file, run.trial.id, run.remedy_asked)}`"
        yield f"To use it, run {export} unless you have the model, and `longtail predict model IMAGES --triage`."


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
