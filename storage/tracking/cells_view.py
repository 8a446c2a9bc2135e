"""How cells look in MLflow's table: their names, and a saved view with what tells them apart."""

import json
from collections import defaultdict
from collections.abc import Sequence

from search_spaces.config.keys import last_part, within
from storage.tracking.runs import KIND_TAG
from storage.workspace.result_rows import OUTCOME_COLUMNS, ResultRow

VIEW_KEY = "longtail-cells"
# MLflow's UI keeps a shared view in this tag of the experiment.
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"
NOT_SETTINGS = ("experiment", "trial", *OUTCOME_COLUMNS)
MOST_SETTING_COLUMNS = 6


def cells_link(server: str, experiment_id: str) -> str:
    """Return the address that opens that view."""
    return f"{server}/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={VIEW_KEY}"


def varied_settings(rows: Sequence[ResultRow]) -> list[str]:
    """List the settings that have several values among the rows to which they apply, with the seed last."""
    values = defaultdict(set)
    for row in rows:
        for key, text in row.description.items():
            values[key].add(text)
    varied = [key for key, texts in values.items() if len(texts) > 1 and key not in NOT_SETTINGS]
    return sorted(varied, key=lambda key: key == "seed")


def cell_name(row: ResultRow, varied: Sequence[str]) -> str:
    """Put first what tells a cell from the others of its experiment, since the table cuts a name short."""
    named = [
        key
        for key in varied
        if "variant" not in varied or key in ("variant", "seed") or within(key, "dataset")
    ]
    values = [f"{last_part(key)}={row.texts[key]}" for key in named if key in row.texts]
    learning = row.texts.get("learning", "finished")
    return " ".join([f"[{learning}]"] * (learning != "finished") + [*values, row.experiment])


def cells_view(rows: Sequence[ResultRow]) -> str:
    """Describe a table of the cells alone, the most accurate first."""
    metrics = ["class_accuracy", "accuracy"]
    settings = ["learning", "experiment", *varied_settings(rows)[:MOST_SETTING_COLUMNS]]
    columns = [f"metrics.`{name}`" for name in metrics] + [f"params.`{name}`" for name in settings]
    view = {
        "searchFilter": f"tags.`{KIND_TAG}` = 'cell'",
        "orderByKey": columns[0],
        "orderByAsc": False,
        "selectedColumns": columns,
    }
    return json.dumps(view)
