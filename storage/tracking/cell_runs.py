"""An MLflow run for each row of `results.csv`, under one for its experiment."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from search_spaces.config.keys import last_part, within, without_sections
from search_spaces.hashing import fingerprint
from storage.fs.paths import DamagedFile
from storage.progress import ProgressCallback
from storage.tracking.runs import (
    CONTENTS_TAG,
    CURRENT_TAG,
    EARLIER_NOTE,
    LONGEST_NAME,
    LONGEST_PARAM,
    NAME_TAG,
    NOTE_TAG,
    PARENT_TAG,
    TRAINING_VIEW,
    MetricPoint,
    MirroredRun,
    MirroredRuns,
)
from storage.tracking.trial_runs import TrialRuns, curves, source_tags
from storage.workspace.result_rows import OUTCOME_COLUMNS, ResultRow
from storage.workspace.study_folder import StudyFolder
from storage.workspace.trial_folder import EXPORT_FILE, TrialFolder

VIEW_KEY = "longtail-cells"
# MLflow's UI keeps a shared view in this tag of the experiment.
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"
NOT_SETTINGS = ("experiment", "trial", *OUTCOME_COLUMNS)
MOST_SETTING_COLUMNS = 6
# These can change while a cell stays the same, which a parameter cannot.
AS_TAGS = ("caveat", "superseded")
FIGURES_TAG = "longtail.figures"


# Whatever columns a release adds to a row, these say which cell it is.
IDENTITY = ("experiment", "seed", "trial", "remedy")


def cells_link(server: str, experiment_id: str) -> str:
    """Return the address that opens that view."""
    return f"{server}/#/experiments/{experiment_id}/runs?{TRAINING_VIEW}&viewStateShareKey={VIEW_KEY}"


def varied_settings(rows: Sequence[ResultRow]) -> list[str]:
    """List the settings that have several values among the rows to which they apply, with the seed last."""
    values = defaultdict(set)
    for row in rows:
        for key, text in row.description.items():
            values[key].add(text)
    varied = [key for key, texts in values.items() if len(texts) > 1 and key not in NOT_SETTINGS]
    return sorted(varied, key=lambda key: key == "seed")


def _is_superseded(row: ResultRow) -> bool:
    return row.description.get("superseded", "").lower() == "true"


def cell_name(row: ResultRow, varied: Sequence[str]) -> str:
    """Put first what tells a cell from the others of its experiment, since the table cuts a name short."""
    named = [
        key
        for key in varied
        if "variant" not in varied or key in ("variant", "seed") or within(key, "dataset")
    ]
    values = [f"{last_part(key)}={row.description[key]}" for key in named if key in row.description]
    learning = row.description.get("learning", "finished")
    marks = [f"[{learning}]"] * (learning != "finished") + ["[superseded]"] * _is_superseded(row)
    return " ".join([*marks, *values, row.experiment])


def cells_view(rows: Sequence[ResultRow], own_metrics: Sequence[str], has_searches: bool) -> str:
    """Describe a table of the current cells, the most accurate first, and of the searches' candidates."""
    metrics = ["class_accuracy", "accuracy", *own_metrics, "val_accuracy"]
    settings = ["learning", "experiment", *varied_settings(rows)[:MOST_SETTING_COLUMNS]]
    columns = [f"metrics.`{name}`" for name in metrics] + [f"params.`{name}`" for name in settings]
    view = {
        "searchFilter": f"tags.{CURRENT_TAG} = 'true'",
        "orderByKey": columns[0],
        "orderByAsc": False,
        "selectedColumns": columns + ["tags.`reason`", "tags.`winner`"] * has_searches,
    }
    return json.dumps(view)


def _identity(texts: Mapping[str, str]) -> tuple[str | None, ...]:
    return tuple(texts.get(name) for name in IDENTITY)


def _contents(row: ResultRow) -> str:
    return fingerprint([CURRENT_TAG, vars(row)])


class CellRuns:
    """A cell's run has its row, its trial's curves and duration, a link to its trial, and the way to its model."""

    def __init__(self, runs: MirroredRuns, folder: StudyFolder, trials: TrialRuns) -> None:
        self._runs = runs
        self._folder = folder
        self._workspace = folder.workspace
        self._trials = trials

    def copy(self, collection_id: str, progress: ProgressCallback) -> None:
        """Make the current cells those of `results.csv`. The others stay, out of the usual view."""
        rows = self._trials.cell_rows()
        self._runs.tag_experiment(
            VIEW_TAG, cells_view(rows, self._own_metrics(rows), bool(self._runs.of_kind("search")))
        )
        by_key = {fingerprint(without_sections(row.description, OUTCOME_COLUMNS)): row for row in rows}
        runs = self._runs.of_kind("cell")
        earlier = {_identity(run.params): key for key, run in runs.items() if key not in by_key}
        for key, row in by_key.items():
            if key not in runs and (old := earlier.pop(_identity(row.description), None)):
                self._runs.give_key("cell", old, key)
        for key, run in self._runs.of_kind("cell").items():
            if key not in by_key and run.tag(CURRENT_TAG) != "false":
                run.delete_tags([CONTENTS_TAG])
                run.log(tags={CURRENT_TAG: "false", NOTE_TAG: EARLIER_NOTE})
        lacking = {
            key: row for key, row in by_key.items() if not self._runs.is_current("cell", key, _contents(row))
        }
        varied_in = {
            experiment: varied_settings([row for row in rows if row.experiment == experiment])
            for experiment in {row.experiment for row in lacking.values()}
        }
        tags = {"collection": collection_id}
        parents = {name: self._runs.open("experiment", name, name, tags) for name in varied_in}
        for parent in parents.values():
            parent.set_status("FINISHED")

        def copy_one(key: str) -> None:
            row = lacking[key]
            own_tags = tags | {PARENT_TAG: parents[row.experiment].id}
            self._copy_row(key, row, cell_name(row, varied_in[row.experiment]), own_tags)

        self._runs.for_each(copy_one, list(lacking), progress)

    def _own_metrics(self, rows: Sequence[ResultRow]) -> list[str]:
        with suppress(DamagedFile, IndexError):
            return [
                metric.name
                for metric in self._workspace.trial(rows[0].description["trial"]).spec().measuring.own
            ]
        return []

    def _copy_row(self, key: str, row: ResultRow, name: str, tags: dict[str, str]) -> None:
        folder = self._workspace.trial(row.description["trial"])
        result = None
        with suppress(DamagedFile):
            result = folder.result()
        began = result.finished - result.timings.seconds if result else None
        params = without_sections(row.description, AS_TAGS)

        def can_stay(run: MirroredRun) -> bool:
            has_lost_a_figure = (
                run.tag(FIGURES_TAG) and set(run.tag(FIGURES_TAG).split()) - row.measurements.keys()
            )
            is_same = all(run.params[key] == params.get(key, "")[:LONGEST_PARAM] for key in run.params)
            return is_same and not has_lost_a_figure and (bool(run.tag(FIGURES_TAG)) or not run.metrics)

        run = self._runs.open("cell", key, name, tags, began, can_stay)
        metrics = [MetricPoint(column, value) for column, value in row.measurements.items()]
        tags = tags | {column: row.description.get(column, "") for column in ("learning", *AS_TAGS)}
        tags |= {NAME_TAG: name[:LONGEST_NAME], CURRENT_TAG: "true", FIGURES_TAG: " ".join(row.measurements)}
        tags |= {"superseded": str(_is_superseded(row)).lower()}
        tags |= source_tags(self._folder, result.provenance if result else None)
        with suppress(DamagedFile):
            if result:
                # A validation figure is the selected epoch's, under the cell's remedy.
                metrics += curves(
                    folder.spec(),
                    folder.history(),
                    1,
                    lambda name: name.startswith("val_") and name != "val_loss",
                )
                tags |= {
                    "stopped_by": folder.stopped_by(result),
                    NOTE_TAG: self._offer_model(run, row, folder),
                }
                run.log_dataset(self._trials.dataset_of(folder))
        run.log(params=params, metrics=metrics, tags=tags)
        run.set_status("FINISHED", _contents(row), result.finished if result else None)
        if (trial := self._runs.find("trial", folder.id)) and "learning" in row.description:
            trial.update_tags({"learning": row.description["learning"]})

    def _offer_model(self, run: MirroredRun, row: ResultRow, folder: TrialFolder) -> str:
        """Give the run its model if that is the trial's own and costs no disk, and write its description."""
        sentences = []
        # MLflow fades out what follows the first lines, and a link there cannot be clicked.
        if trial := self._runs.find("trial", folder.id):
            sentences.append(f"This cell's trial is [{folder.id}]({self._runs.link_to(trial)}).")
        if "caveat" in row.description:
            sentences.append(f"**{row.description['caveat']}**")
        if folder.model.exists():
            command = self._trials.export_command(folder.id, row.description.get("remedy", "none"))
            run.log_text(command, EXPORT_FILE)
            sentences.append(f"To get its model, with its remedy and its calibration, run `{command}`.")
            if (
                row.description.get("remedy_applied") == "none"
                and not folder.spec().method_info.freezes_backbone
            ):
                self._trials.link_model(run, folder)
        return "\n\n".join(sentences)
