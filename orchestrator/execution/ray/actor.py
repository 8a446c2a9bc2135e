"""The Tune actor. It has a module of its own so that a worker imports no more than it needs."""

from typing import Any

from ray import tune

from orchestrator.execution.jobs import Job
from orchestrator.execution.ray.train import run_under_ray_train
from orchestrator.execution.ray.workers import run_on_one_worker


class TrialActor(tune.Trainable):
    """Runs a whole trial as one step, and keeps its imports and weights for the next."""

    def step(self) -> dict[str, Any]:
        job: Job = self.config["job"]
        failure = run_under_ray_train(job) if job.workers > 1 else run_on_one_worker(job)
        return {"done": True, "failure": failure}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True
