"""What to trust: what triage buys, each class's verdicts, and its mistakes."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd
from PIL import Image

from orchestrator.analysis.results.model_summary import confused_pairs, weakest_classes
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.triage.trust import MOST_IMAGES_TO_SETTLE
from orchestrator.report.blocks import (
    Block,
    FigureBlock,
    GalleryBlock,
    GalleryRow,
    MissingBlock,
    TableBlock,
    TextBlock,
    Thumbnail,
)
from orchestrator.report.formatting import with_marks, without_empty_columns
from orchestrator.report.model_summary import curve_table, describe_triage, triage_curve
from orchestrator.report.plots.trust import plot_acceptance, plot_accuracy_by_images
from orchestrator.report.tables import ReportTables
from search_spaces.config.study import as_percent
from storage.cache.images import load_thumbnail, originals_of
from storage.runtime import centre_crop

GALLERY_SIDE = 192
LEAST_SIZE_RATIO = 1.5
MOST_PAIRS = 15
MOST_CLASSES_PICTURED = 20
MOST_GROUPS_PICTURED = 5
MOST_MISTAKES_OF_A_CLASS = 4
CLASSES_CAPTION = (
    "Reliable: the 95% interval lies above the bar. Unreliable: it lies below. Precision is at the collection's own "
    "class frequencies. “To settle” counts the further test images, each of a new group, that would decide the open "
    "verdicts if the class goes on as it has. A prediction is accepted from the probability shown."
)


def triage_blocks(results: StudyResults) -> Iterator[Block]:
    """Say what triage buys, and draw its trade between accepted images and precision."""
    triage = results.triage(results.featured.best_run) if results.featured else None
    if triage is None:
        return
    yield TextBlock("Accept, review or unknown", describe_triage(triage))
    curve = triage_curve(triage)
    if len({outcome.accepted for outcome in curve}) > 1:
        ring = (
            ", and the ring marks this study's"
            if triage.outcome.precision
            else ". This study's accepts nothing"
        )
        caption = f"Numbers are values of trust.accept{ring}. Bars are 95% intervals."
        figure = plot_acceptance(curve, triage.outcome.promised)
        yield FigureBlock("triage-curve", "Images that need no look, against precision", caption, figure)
        yield TableBlock("triage", "Other promises", "", curve_table(curve))


def class_figure(results: StudyResults, tables: ReportTables) -> Iterator[Block]:
    """Draw each class's accuracy, if the classes differ in size."""
    sizes = tables.classes["train_images"]
    if results.featured and sizes.max() >= LEAST_SIZE_RATIO * sizes.min():
        caption = "Each mark is a class, moved sideways a little to part those of one size."
        if (tables.classes["test_images"].between(1, 4)).any():
            caption += " Hollow marks have fewer than five test images, and say little by themselves."
        figure = plot_accuracy_by_images(tables.classes, as_percent(results.study.trust.recall))
        if results.featured.marks:
            figure.suptitle(with_marks("This model is marked", results.featured.marks))
        yield FigureBlock("class-accuracy", "Each class's accuracy against its images", caption, figure)


def class_blocks(results: StudyResults, tables: ReportTables) -> Iterator[Block]:
    """Show each class's accuracy, verdicts and mistakes."""
    if not results.featured:
        yield MissingBlock("Classes", "any finished cell")
        return
    classes = tables.classes
    pairs = confused_pairs(tables.mistakes, classes)
    yield TableBlock("classes", "Classes", CLASSES_CAPTION, _classes_table(classes))
    if len(pairs):
        table = pairs[:MOST_PAIRS].set_axis(
            ["Class", "Taken for", "Test images", "Share of the class (%)"], axis=1
        )
        yield TableBlock("confused-pairs", "Most confused pairs", "", table)
        yield _gallery(results, tables)


def _classes_table(classes: pd.DataFrame) -> pd.DataFrame:
    def with_interval(name: str) -> list[str]:
        shares = classes[[name, f"{name}_low", f"{name}_high"]].to_numpy(float)
        return [
            "" if pd.isna(value) else f"{value:.0f} ({low:.0f} to {high:.0f})" for value, low, high in shares
        ]

    def to_settle(images: int) -> str:
        return "" if pd.isna(images) else f"{images:,}{' or more' if images == MOST_IMAGES_TO_SETTLE else ''}"

    table = {
        "Class": classes["label"],
        "Training images": classes["train_images"],
        "Test images": classes["test_images"],
        "Recall (%)": with_interval("recall"),
        "Recall's verdict": classes["recall_verdict"],
        "Precision (%)": with_interval("precision"),
        "Precision's verdict": classes["precision_verdict"],
        "To settle": [to_settle(images) for images in classes["images_to_settle"]],
        "Accept from": ["" if pd.isna(value) else f"{value:.2f}" for value in classes["accept_from"]],
        "Accepted (%)": ["" if pd.isna(value) else f"{value:.0f}" for value in classes["accepted_share"]],
    }
    return without_empty_columns(pd.DataFrame(table))


def _gallery(results: StudyResults, tables: ReportTables) -> GalleryBlock:
    mistakes = tables.mistakes
    assert results.featured
    with_mistakes = weakest_classes(results.featured.best_run)
    weakest = with_mistakes[:MOST_CLASSES_PICTURED]
    crop = results.featured.best_run.trial.spec.model.eval_crop
    table = results.collection.table
    rows = []
    for weak in weakest.itertuples():
        own = mistakes[mistakes["label"] == weak.label]
        shown = own[:MOST_MISTAKES_OF_A_CLASS]
        rival = own["predicted"].value_counts().index[0]
        examples = table[table["label"] == rival]
        images = pd.concat([shown, examples.iloc[[examples["image"].isin(mistakes["image"]).argmin()]]])
        notes = [f"Taken for {label}" for label in shown["predicted"]] + [f"To compare: {rival}"]
        thumbnails = [
            Thumbnail(
                _as_the_network_saw(
                    load_thumbnail(results.plan.workspace.cache, results.collection.root, original), crop
                ),
                note,
                original.image,
            )
            for original, note in zip(originals_of(images), notes, strict=True)
        ]
        rows.append(GalleryRow(weak.label, f"{len(own):,} of {weak.tested:,} test images wrong", thumbnails))
    caption = (
        "Each class's most confident mistakes, as the network saw them, and last an image of its usual rival."
    )
    if len(with_mistakes) > len(weakest):
        caption += (
            f" These are the {len(weakest)} weakest of the {len(with_mistakes):,} classes with a mistake."
        )
    return GalleryBlock("mistakes", "What it gets wrong", f"{caption} mistakes.csv lists every one.", rows)


def group_gallery(results: StudyResults) -> Iterator[Block]:
    """Show a few of the groups that were found, so that the reader can judge what they are."""
    collection = results.collection
    table = collection.table[collection.table["group"] != ""]
    if not (results.featured and any(grouping.is_ambiguous for grouping in collection.groupings)):
        return
    sizes = table["group"].value_counts().loc[lambda sizes: sizes > 1]
    rows = []
    for name, size in sizes[:: len(sizes) // MOST_GROUPS_PICTURED + 1].items():
        own = table[table["group"] == name][:: size // MOST_MISTAKES_OF_A_CLASS + 1]
        thumbnails = [
            Thumbnail(
                _as_the_network_saw(
                    load_thumbnail(results.plan.workspace.cache, collection.root, original), "full"
                ),
                label,
                original.image,
            )
            for original, label in zip(originals_of(own), own["label"], strict=True)
        ]
        rows.append(GalleryRow(str(name), f"{size:,} images", thumbnails))
    caption = (
        "Each row is one group, which was held out whole. If a row shows one subject or scene, new images will "
        "probably be of other groups. If it shows a kind that will turn up again, expect the accuracy of random folds."
    )
    yield GalleryBlock("groups", "What was kept together", caption, rows)


def _as_the_network_saw(pixels: np.ndarray | None, crop: float | Literal["full"]) -> np.ndarray | None:
    return None if pixels is None else centre_crop(Image.fromarray(pixels), GALLERY_SIDE, crop, "bicubic")
