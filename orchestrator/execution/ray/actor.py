"""The Tune actor. It has a module of its own so that a worker imports no more than it needs."""

from typing import Any

from ray import tune

from orchestrator.execution.jobs import Job
from orchestrator.execution.ray.train import DistributedTrial
from orchestrator.execution.ray.workers import run_on_one_worker


class TrialActor(tune.Trainable):
    """Runs one trial after another, and keeps its imports and weights for the next."""

    _distributed: DistributedTrial | None = None

    def step(self) -> dict[str, Any]:
        """Run a whole trial. With several workers, first report now and then whether they have machines yet."""
        job: Job = self.config["job"]
        if job.workers == 1:
            return {"done": True, "failure": run_on_one_worker(job)}
        if self._distributed is None:
            self._distributed = DistributedTrial(job, self.config["fallback_seconds"])
        if not self._distributed.has_started:
            return {"done": False, "has_started": self._distributed.wait_for_start()}
        return {"done": True, "failure": self._distributed.wait_for_end()}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._distributed = None
        return True
