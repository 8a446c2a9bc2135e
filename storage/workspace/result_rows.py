"""The columns of `report/results.csv`, and its rows as records."""

from dataclasses import dataclass

from storage.fs.paths import StoragePath
from storage.fs.tables import read_csv_as_text

HEAD_TAIL_METRICS = ("head_accuracy", "tail_accuracy", "head_isolated_accuracy", "tail_isolated_accuracy")
SHOT_METRICS = ("many_shot_accuracy", "medium_shot_accuracy", "few_shot_accuracy")
TEST_METRICS = ("accuracy", "class_accuracy", "top1_error", *HEAD_TAIL_METRICS, *SHOT_METRICS)
# How a cell ended, and where its predictions are
OUTCOME_COLUMNS = ("outcome", "learning", "caveat", "remedy_applied", "predictions")
# The columns that hold measured numbers. All others say what the cell is.
MEASURED_COLUMNS = (
    "classes",
    "train_images",
    "imbalance_ratio",
    "epochs",
    "best_epoch",
    "penalty",
    "val_accuracy",
    *TEST_METRICS,
)


@dataclass(frozen=True)
class ResultRow:
    """A finished cell: the text of each column that applies to it."""

    texts: dict[str, str]

    @property
    def experiment(self) -> str:
        return self.texts.get("experiment", "")

    @property
    def description(self) -> dict[str, str]:
        return {name: text for name, text in self.texts.items() if name not in MEASURED_COLUMNS}

    @property
    def measurements(self) -> dict[str, float]:
        return {name: float(text) for name, text in self.texts.items() if name in MEASURED_COLUMNS}


def read_result_rows(file: StoragePath) -> list[ResultRow]:
    """Read `results.csv`, if it has been written."""
    if not file.exists():
        return []
    rows = read_csv_as_text(file).to_dict("records")
    return [ResultRow({name: text for name, text in row.items() if text}) for row in rows]
