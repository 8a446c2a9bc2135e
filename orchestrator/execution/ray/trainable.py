"""A study's trials as a trainable, for a Tuner that the user has made."""

import math
import time
from typing import Any

from ray import tune

from orchestrator.execution.capacity import Resources
from orchestrator.execution.jobs import recording_failure
from orchestrator.execution.ray.workers import allocation_of
from orchestrator.planning.cells import Trial
from search_spaces.trials import StopConditions
from storage.fs.paths import StoragePath
from storage.workspace.layout import Workspace
from storage.workspace.records import HistoryRow, Timings, TrainingSummary


class StudyTrainable(tune.Trainable):
    """Each step is an epoch. A trial on frozen features has one step. Test images are never reported."""

    def setup(self, config: dict[str, Any]) -> None:
        from trainables.trial import trial_epochs

        self._trial = config["trial"]
        self._folder = Workspace(StoragePath(config["workspace"])).trial(config["trial"]["id"])
        self._folder.reopen()  # a scheduler that paused this trial has left it as pruned
        self._worker = allocation_of(self.trial_resources.required_resources).worker()
        self._epochs = trial_epochs(self._folder, self._worker, StopConditions())
        self._is_between_epochs = False
        self._began = time.monotonic()

    def step(self) -> dict[str, Any]:
        self._is_between_epochs = False
        with recording_failure(self._folder):
            row = next(self._epochs, None)
        if row:
            self._is_between_epochs = True
            return _metrics(row)
        result = self._folder.result()
        assert result
        last_row = self._folder.history()[-1] if result.epochs else HistoryRow(epoch=1)
        return _metrics(last_row) | {"val_accuracy": result.val_accuracy or 0.0, "done": True}

    def cleanup(self) -> None:
        """Record a trial that was stopped as pruned. Tune allows only seconds for this, so it gets no model."""
        from trainables.data.trial_data import TrialData
        from trainables.early_stopping import select_step
        from trainables.outcome import write_outcome

        if not self._is_between_epochs:
            return
        self._is_between_epochs = False
        self._epochs.close()
        history = self._folder.history()
        summary = TrainingSummary(
            outcome="pruned",
            epochs=len(history),
            val_accuracy=history[select_step(history) or 0].val_accuracy,
            search=self._trial["search"],
            timings=Timings(seconds=time.monotonic() - self._began),
        )
        write_outcome(TrialData(self._folder), None, summary, self._worker.hardware())

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True


def _metrics(row: HistoryRow) -> dict[str, Any]:
    """Tune insists on its metric in every report, so one that does not apply is not a number."""
    values = {"train_loss": row.train_loss, "val_loss": row.val_loss, "val_accuracy": row.val_accuracy}
    return {"epoch": row.epoch} | {
        name: math.nan if value is None else value for name, value in values.items()
    }


def with_resources(resources: Resources) -> Any:
    """Return the trainable, asking for one worker's resources."""
    return tune.with_resources(StudyTrainable, tune.PlacementGroupFactory([dict(resources)]))


def param_space(workspace: Workspace, trials: list[tuple[Trial, str | None]]) -> dict[str, Any]:
    """Make a grid with a point for each trial. Beside each is the id of the search that it is a candidate of."""
    points = [{"name": trial.name, "id": trial.id, "search": search_id} for trial, search_id in trials]
    return {"workspace": workspace.path.url, "trial": tune.grid_search(points)}
