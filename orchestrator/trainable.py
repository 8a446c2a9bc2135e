"""The Tune actor. It has a module of its own so that a worker imports no more than it needs."""

from typing import Any

from ray import tune

from orchestrator.tasks import run_job


class TrialActor(tune.Trainable):
    """Runs a whole trial as one step, and keeps its imports and weights for the next."""

    def step(self) -> dict[str, Any]:
        return run_job(self.config["job"]) | {"done": True}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True
