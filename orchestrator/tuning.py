"""Ray Tune runs the agenda: one reused actor for each slot, and a Ray Train driver for each larger trial."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group
from ray.util.state import list_placement_groups
from ray.util.state.exception import RayStateApiException

from orchestrator.agenda import Agenda
from orchestrator.cluster import ON_HEAD
from orchestrator.jobs import OUT_OF_MEMORY, Job
from orchestrator.trainable import TrialActor


class _OnTheDriver:
    """Tune pickles its parts in order to restore them later, which a new Tuner over what is missing replaces."""

    agenda: Agenda

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _AgendaSearcher(_OnTheDriver, Searcher):
    def __init__(self, agenda: Agenda, several_workers: bool) -> None:
        Searcher.__init__(self, metric="done", mode="max")
        self.agenda, self._several_workers = agenda, several_workers

    def suggest(self, trial_id: str) -> Any:
        if job := self.agenda.start_next(self._several_workers):
            return {"job": job}
        return None if self.agenda.running else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: `_Watcher` is told more."""

    def save(self, checkpoint_path: str) -> None:
        """Do nothing: the workspace holds the state."""

    def save_to_dir(self, *args: Any, **options: Any) -> None:
        """Do nothing: the workspace holds the state."""


class _Watcher(_OnTheDriver, tune.Callback):
    def __init__(self, agenda: Agenda) -> None:
        self.agenda = agenda

    def on_trial_start(self, trial: Any, **_: Any) -> None:
        self.agenda.board.started(trial.config["job"].folder.id)

    def on_trial_complete(self, trial: Any, **_: Any) -> None:
        self._ended(trial, trial.last_result.get("cause"), trial.last_result.get("retryable", False))

    def on_trial_error(self, trial: Any, **_: Any) -> None:
        error = str(trial.get_error())
        starved = "OutOfMemory" in error or "low on memory" in error
        died = "Its process or its node died. If that keeps happening, memory may be short: lower training.piece_size."
        told = trial.config["job"].folder.failure()
        self._ended(trial, OUT_OF_MEMORY if starved else told or died, True)

    def _ended(self, trial: Any, cause: str | None, retryable: bool) -> None:
        if (id := trial.config["job"].folder.id) in self.agenda.running:
            self.agenda.ended(id, cause, retryable)


class _NothingToWaitFor(_OnTheDriver, tune.Stopper):
    """Past the deadline, trials stop themselves at a checkpoint. This ends those that never got a machine."""

    def __init__(self, agenda: Agenda) -> None:
        self.agenda = agenda

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.agenda.out_of_time and not self.agenda.board.computing()


def _resources(config: dict[str, Job]) -> tune.PlacementGroupFactory:
    # A Ray Train driver only waits. With a CPU it would starve its own workers; on a spot node it could be lost.
    job = config["job"]
    return tune.PlacementGroupFactory([ON_HEAD if job.workers > 1 else job.resources])


@contextmanager
def _leaving_nothing() -> Iterator[None]:
    """An interrupted Tuner leaves its trials running, which matters if this Ray outlives the run."""
    before, job = set(placement_group_table()), ray.get_runtime_context().get_job_id()
    try:
        yield
    except BaseException:
        with suppress(RayStateApiException, ConnectionError):  # a Ray without its dashboard cannot tell
            for group in list_placement_groups(
                filters=[("creator_job_id", "=", job)], timeout=5, raise_on_missing_output=False
            ):
                if group.placement_group_id not in before:
                    remove_placement_group(
                        PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group.placement_group_id)))
                    )
        raise


def run_agenda(agenda: Agenda) -> None:
    """Run trials until none is left. The two kinds take turns: an idle actor would hold a slot that Train needs."""
    while kinds := [several for several in (True, False) if agenda.has_work(several)]:
        with (
            tempfile.TemporaryDirectory(prefix="longtail-tune-", ignore_cleanup_errors=True) as scratch,
            _leaving_nothing(),
        ):
            tune.Tuner(
                tune.with_resources(TrialActor, _resources),
                tune_config=tune.TuneConfig(
                    search_alg=_AgendaSearcher(agenda, kinds[0]),
                    num_samples=-1,
                    reuse_actors=True,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                ),
                run_config=tune.RunConfig(
                    storage_path=scratch,
                    verbose=0,
                    callbacks=[_Watcher(agenda)],
                    stop=_NothingToWaitFor(agenda),
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            ).fit()
        for id in list(agenda.running):
            agenda.ended(id, None, True)
