"""The report's main CSV files: a row for each finished cell, and one for each search candidate."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from orchestrator.cells import Cell
from orchestrator.planning import Plan
from orchestrator.reports.measured import HEAD_METRICS, SHOTS, Measured
from search_spaces.config.keys import as_text, declared
from search_spaces.config.settings import Settings
from search_spaces.trials import dotted

METRICS = ("accuracy", "class_accuracy", "top1_error", *HEAD_METRICS, *SHOTS)
SETTINGS = [key for key, _, _ in declared(Settings)]
EVERY_SETTING = {
    *dotted(Settings()),
    *dotted(Settings(method="svm")),
    *(key for key in SETTINGS if key.startswith("dataset.")),
}


def _settings(cell: Cell) -> dict[str, Any]:
    flat = dotted(cell.settings).items()
    return {key: as_text(value) if isinstance(value, list | tuple | bool) else value for key, value in flat}


def _table(rows: list[dict[str, Any]], first: Sequence[str], last: Sequence[str]) -> pd.DataFrame:
    """Put every setting between the first and last columns, and keep whole numbers whole beside gaps."""
    own = sorted({key for row in rows for key in row} - {*first, *last, *EVERY_SETTING})
    columns = [*first, *(key for key in SETTINGS if key in EVERY_SETTING), *own, *last]
    table = {}
    for name in columns:
        values = [row.get(name) for row in rows]
        kinds = {type(value) for value in values} - {type(None)}
        table[name] = pd.Series(values, dtype="Int64" if kinds == {int} else None if kinds else float)
    return pd.DataFrame(table)


def results_table(finished: Sequence[Measured]) -> pd.DataFrame:
    """Make `results.csv`. From `classes` on, its columns are measured numbers."""
    rows = [
        {"experiment": one.cell.point.experiment, "seed": one.cell.seed, "trial": one.folder.id}
        | _settings(one.cell)
        | {
            key: one.result.get(key)
            for key in ("outcome", "classes", "train_images", "epochs", "best_epoch", "penalty")
        }
        | {"remedy_applied": one.remedy, "val_accuracy": one.val_accuracy}
        | {metric: one.value(metric) for metric in METRICS}
        for one in finished
    ]
    last = [
        "outcome",
        "remedy_applied",
        "classes",
        "train_images",
        "epochs",
        "best_epoch",
        "penalty",
        "val_accuracy",
    ]
    return _table(rows, ["experiment", "seed", "trial"], [*last, *METRICS])


def searches_table(plan: Plan) -> pd.DataFrame:
    """Make `searches.csv`. It has no test metric, so that nobody is tempted to choose by one."""
    rows = []
    for index, search in plan.searches.items():
        winner = plan.cells_of(index)[0].spec
        for number, one in enumerate(search.candidates, 1):
            result = search.result(one, plan.results)
            if one.spec and (result or one.spec.id in plan.failures):
                measured = {
                    key: (result or {"outcome": "failed"}).get(key)
                    for key in ("outcome", "epochs", "val_accuracy")
                }
                chosen = as_text(winner is not None and winner.id == one.spec.id)
                rows.append(
                    {
                        "experiment": one.point.experiment,
                        "trial": one.spec.id,
                        "candidate": number,
                        "chosen": chosen,
                    }
                    | _settings(one)
                    | measured
                )
    return _table(rows, ["experiment", "trial", "candidate"], ["outcome", "epochs", "val_accuracy", "chosen"])
