"""A model's mistakes on its test images: one by one, and by pairs of classes."""

import numpy as np
import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.study_results import StudyResults

MISTAKE_COLUMNS = ["image", "label", "predicted"]


def mistakes_table(results: StudyResults) -> pd.DataFrame:
    """List the featured model's mistakes with their `digest`, the most confident first."""
    if not results.featured:
        return pd.DataFrame(columns=[*MISTAKE_COLUMNS, "digest"])
    run = results.featured.best_run
    positions = run.most_confident_mistakes()
    images = results.collection.table.iloc[run.test_rows[positions]]
    predicted = [run.classes[index] for index in run.predicted[positions]]
    return images.assign(predicted=predicted)[[*MISTAKE_COLUMNS, "digest"]].reset_index(drop=True)


def confused_pairs(mistakes: pd.DataFrame, classes: pd.DataFrame) -> pd.DataFrame:
    """Count how often each class is taken for each other, the commonest first."""
    pairs = mistakes.groupby(["label", "predicted"], observed=True).size().rename("images").reset_index()
    test_images = pairs["label"].map(classes.set_index("label")["test_images"]).astype(float)
    pairs["percent_of_class"] = 100 * pairs["images"] / test_images
    return pairs.sort_values(["images", "percent_of_class"], ascending=False, kind="stable")


def weakest_classes(run: CellResult) -> pd.DataFrame:
    """List the classes that have a mistake, the lowest recall first, and among equals the best tested."""
    tested = np.bincount(run.targets, minlength=len(run.classes))
    right = np.bincount(run.targets[run.predicted == run.targets], minlength=len(run.classes))
    table = pd.DataFrame({"label": run.classes, "right": right, "tested": tested}).query("right < tested")
    table["recall"] = 100 * table["right"] / table["tested"]
    return table.sort_values(["recall", "tested"], ascending=[True, False], kind="stable")
