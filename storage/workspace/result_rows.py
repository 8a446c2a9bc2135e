"""The columns of `report/results.csv`, and its rows as records."""

from collections.abc import Container
from dataclasses import dataclass

from search_spaces.config.keys import without_sections
from search_spaces.metrics import TEST_METRICS
from storage.fs.paths import StoragePath
from storage.fs.tables import read_csv_as_text

# How a cell ended, and where its predictions are
OUTCOME_COLUMNS = ("outcome", "learning", "superseded", "caveat", "remedy_applied", "predictions")
# The columns that hold measured numbers. A user's metrics follow them. All others say what the cell is.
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
# What `test_sets.csv` has before those of `results.csv`
TEST_SET_COLUMNS = ("test", "test_images", "other_classes", "training_copies")


@dataclass(frozen=True)
class ResultRow:
    """A finished cell: what it is, and its numbers, in the columns that apply to it."""

    description: dict[str, str]
    measurements: dict[str, float]

    @property
    def experiment(self) -> str:
        return self.description.get("experiment", "")


def read_result_rows(file: StoragePath, test_sets: StoragePath) -> list[ResultRow]:
    """Read `results.csv`, if it has been written. A further test set adds measurements such as `shifted/accuracy`."""
    rows = _read_rows(file)
    by_cell = {_cell_of(row): row for row in rows}
    for row in _read_rows(test_sets):
        if main := by_cell.get(_cell_of(row)):
            metrics = row.measurements.keys() - (set(MEASURED_COLUMNS) - set(TEST_METRICS))
            main.measurements.update(
                {f"{row.description['test']}/{name}": row.measurements[name] for name in metrics}
            )
    return rows


def read_candidate_rows(file: StoragePath) -> list[ResultRow]:
    """Read `searches.csv`, if it has been written."""
    rows = read_csv_as_text(file).to_dict("records") if file.exists() else []
    return [
        _row_of(row, [name for name in row if name == "epochs" or name.startswith("val_")]) for row in rows
    ]


def _row_of(row: dict[str, str], measured: Container[str]) -> ResultRow:
    return ResultRow(
        {name: text for name, text in row.items() if text and name not in measured},
        {name: float(text) for name, text in row.items() if text and name in measured},
    )


def _cell_of(row: ResultRow) -> str:
    return str(without_sections(row.description, [*TEST_SET_COLUMNS, *OUTCOME_COLUMNS]))


def _read_rows(file: StoragePath) -> list[ResultRow]:
    if not file.exists():
        return []
    table = read_csv_as_text(file)
    measured = (
        {*MEASURED_COLUMNS, *table.loc[:, TEST_METRICS[-1] :]}
        if TEST_METRICS[-1] in table
        else MEASURED_COLUMNS
    )
    return [_row_of(row, measured) for row in table.to_dict("records")]
