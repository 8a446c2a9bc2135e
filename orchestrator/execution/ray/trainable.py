"""The one Tune trainable, for `run` and for a Tuner of the user's own. A worker imports no more than it needs."""

import math
import threading
import time
from collections.abc import Generator, Sequence
from dataclasses import asdict, replace
from typing import Any

import ray
from ray import tune

from orchestrator.execution.jobs import Job
from orchestrator.execution.ray.attempts import pause_on_sigterm
from orchestrator.execution.ray.train import distributed_steps
from orchestrator.execution.ray.workers import (
    ON_HEAD_NODE,
    allocation_of,
    collect_garbage_seldom,
    job_steps,
    label_selector,
)
from search_spaces.config.keys import from_dict
from storage.workspace.records import WORST, HistoryRow
from storage.workspace.trial_folder import TrialFolder


class StudyTrainable(tune.Trainable):
    """A step is an epoch, or an SVM's penalty. The actor keeps its imports and weights for the next trial."""

    def setup(self, config: dict[str, Any]) -> None:
        collect_garbage_seldom()
        pause_on_sigterm()
        self._job = job_of(config)
        self._pause = threading.Event()
        self._steps = self._run()
        self._is_between_steps = False
        self._began = time.monotonic()

    def _run(self) -> Generator[HistoryRow]:
        job = self._job
        self._pause.clear()
        if job.is_handed_over:
            job.folder.reopen()  # a scheduler that paused this trial has left it as pruned
        if job.workers > 1:
            yield from distributed_steps(job)
        else:
            yield from job_steps(self._as_granted(job), pause=self._pause)

    def _as_granted(self, job: Job) -> Job:
        """A user may have wrapped the trainable in other resources."""
        return replace(job, resources=self.trial_resources.required_resources)

    def step(self) -> dict[str, Any]:
        self._is_between_steps = False
        row = next(self._steps, None)
        self._is_between_steps = row is not None
        if row:
            result = _metrics(row, self._job.metrics)
        else:
            with self._job.folder.path.listed():
                result = _last_result(self._job.folder, self._job.metrics)
        return result | {"node_id": ray.get_runtime_context().get_node_id()}

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, str]:
        """Write the checkpoint into the workspace, where any attempt finds it. Tune's own only says where that is."""
        folder = self._job.folder
        if self._is_between_steps and not self._pause.is_set() and folder.spec().method_info.trains_on_images:
            self._pause.set()
            next(self._steps, None)
            self._steps = self._run()
        return {"trial": folder.id, "folder": self._job.url}

    def load_checkpoint(self, checkpoint: dict[str, str]) -> None:
        """Load nothing, since a trial resumes from its own folder."""
        if checkpoint["trial"] != self._job.folder.id:
            raise ValueError(
                "A trial cannot take over another's checkpoint, as population-based training needs."
            )

    def cleanup(self) -> None:
        """Record a trial that the user's scheduler stopped or paused as pruned. Any other keeps its checkpoint."""
        self._steps.close()
        if self._is_between_steps and self._job.is_handed_over:
            from trainables.data.trial_data import TrialData
            from trainables.outcome import write_as_pruned

            job = self._as_granted(self._job)
            hardware = allocation_of(job.resources, job.falls_back_to_cpu).worker().hardware()
            seconds = time.monotonic() - self._began
            write_as_pruned(TrialData(job.folder), job.stop.search, seconds, hardware, self._pause.is_set())
        self._is_between_steps = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True


def _metrics(row: HistoryRow, names: Sequence[str]) -> dict[str, Any]:
    """Give a step's metrics, and nothing of the test images. Tune insists on its metric, so that is never absent."""
    metrics = dict.fromkeys(("train_loss", "val_loss", "val_accuracy", *names), math.nan) | row.values()
    metrics["selection_score"] = math.nan if row.merit == WORST else row.merit
    metrics.pop("test_error", None)
    if row.epoch:  # TensorBoard's axis, so that a resumed trial's curve continues where it ended
        metrics["timesteps_total"] = row.epoch
    return metrics


def _last_result(folder: TrialFolder, names: Sequence[str]) -> dict[str, Any]:
    result = folder.result()
    if result is None:
        return {"done": True, "stopped_by": "request" if folder.stop_request.exists() else "deadline"}
    has_steps = not folder.spec().method_info.cross_validates
    whole = HistoryRow(
        val_accuracy=result.val_accuracy,
        selection_score=result.selection_score,
        curves=result.val_metrics or {},
    )
    return _metrics(folder.history()[-1] if has_steps else whole, names) | {
        "done": True,
        "stopped_by": folder.stopped_by(result),
        "selected_val_accuracy": math.nan if result.val_accuracy is None else result.val_accuracy,
    }


def config_of(job: Job) -> dict[str, Any]:
    """Give the study's own dotted keys, and under `job` how and where the trial is run."""
    plain = asdict(job)
    return {"trial": job.folder.id, "cell": plain.pop("name"), **plain.pop("settings"), "job": plain}


def job_of(config: dict[str, Any]) -> Job:
    """Undo `config_of`, but for the settings. A worker reads those from the trial's folder."""
    job: Job = from_dict(Job, config["job"] | {"name": config["cell"]})
    return job


def resources_of(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    """Ask for a worker. A Ray Train driver only waits: with a CPU it would starve its own workers."""
    job = job_of(config)
    if job.workers > 1:
        return tune.PlacementGroupFactory([ON_HEAD_NODE])
    return tune.PlacementGroupFactory(
        [job.resources], bundle_label_selector=[label_selector(job.avoided_nodes)]
    )


def trainable() -> Any:
    """Return the trainable, with what each of its trials asks for."""
    return tune.with_resources(StudyTrainable, resources_of)


def param_space(jobs: Sequence[Job]) -> dict[str, Any]:
    """Make a grid with a point for each job. A key that does not apply to a trial is None."""
    configs = {job.folder.id: config_of(job) for job in jobs}

    def follows_trial(key: str) -> Any:
        return tune.sample_from(lambda config: configs[config["trial"]].get(key))

    keys = dict.fromkeys(key for config in configs.values() for key in config)
    return {key: follows_trial(key) for key in keys} | {"trial": tune.grid_search(list(configs))}
