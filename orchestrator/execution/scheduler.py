"""Which trial starts next, and what follows when one ends, fails, or loses its worker. It knows nothing of Ray."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from orchestrator.execution.attempts import LostAttempts
from orchestrator.execution.capacity import Capacity
from orchestrator.execution.events import (
    Listener,
    TrialFinished,
    TrialStarted,
    TrialStopped,
    TrialSubmitted,
    WorkChanged,
)
from orchestrator.execution.jobs import Job, JobFailure
from orchestrator.execution.proposals import can_propose, candidates_known_to, propose
from orchestrator.execution.sharing import SharedWork, kept_threads
from orchestrator.execution.watchdog import TimeLimits
from orchestrator.planning.cells import Trial, trials_of
from orchestrator.planning.costs import relative_length
from orchestrator.planning.reuse import Reuse
from orchestrator.planning.search_state import SearchState
from orchestrator.planning.state import StudyState
from search_spaces.errors import BadInput
from search_spaces.reuse import Sharing
from search_spaces.trials import Provenance, StopConditions
from storage.fs.paths import StorageError
from storage.workspace.records import TrialResult
from storage.workspace.trial_folder import TrialFolder

log = logging.getLogger("longtail.execution")


class _Request(NamedTuple):
    """A trial that is wanted. If it is a search's candidate, that search may prune it."""

    trial: Trial
    search: SearchState | None = None
    candidate_number: int = 0


class Scheduler:
    """Hands out the trials that have no result, longest first, as slots come free.

    An executor calls `next_job` until it gets none, and tells of each job through `job_started` and `job_ended`.
    It is the only thing that changes the run's state.
    """

    def __init__(
        self,
        state: StudyState,
        capacity: Capacity,
        emit: Listener,
        *,
        deadline: float = math.inf,
        stall_seconds: float | None = None,
        lock_lost: threading.Event | None = None,
        threads: int | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        self._threads = threads
        self._provenance = provenance
        self._shared = SharedWork(state.workspace, state.reuse)
        self._reuse: dict[str, Reuse] = {}
        self._workers: dict[str, int] = {}  # of each trial that has been submitted
        self._state = state
        self._capacity = capacity
        self._emit = emit
        self._deadline = deadline
        self._stall_seconds = stall_seconds
        self._lock_lost = lock_lost or threading.Event()
        self._submitted: dict[str, Trial] = {}
        self._started: set[str] = set()
        self._lost_attempts = LostAttempts()
        self._too_many_workers = math.inf
        self._overlapped: set[str] = set()  # trials whose present attempt has overlapped another's
        self._must_run_alone: set[str] = set()
        for trial in trials_of(state.runnable() + state.candidates()):
            if trial.id in state.trials.failures:  # each run gives its trials a new chance
                state.set_outcome(trial.id)
        unfinished = trials_of(cell for cell in state.runnable() if not state.result(cell))
        self._shared.want(unfinished)
        # Those that have begun come first, since others may share what they go on to compute.
        unfinished.sort(
            key=lambda trial: (self._state.reuse.stored(trial).epochs > 0, relative_length(trial)),
            reverse=True,
        )
        self._queue = {trial.id: trial for trial in unfinished}
        # Whether each search may still ask for a trial
        self._is_open = dict.fromkeys(state.searches(), True)
        self._emit(WorkChanged(state.pending(), (), capacity.trials_at_once))

    def _announce(self, changed: Sequence[SearchState]) -> None:
        """Tell the listeners of the rows of some searches, which may have a new candidate or a winner."""
        if changed:
            own = [search for search in changed if search in self._is_open]
            self._is_open.update(dict.fromkeys(own, True))
            decided = (cell for search in own for cell in self._state.cells_decided_by(search))
            self._shared.want(trials_of(cell for cell in decided if not self._state.result(cell)))
            self._emit(WorkChanged(self._state.pending(own), changed, self._capacity.trials_at_once))

    @property
    def is_out_of_time(self) -> bool:
        return time.time() > self._deadline

    @property
    def seconds_past_deadline(self) -> float:
        return time.time() - self._deadline

    def end_time_now(self) -> None:
        """Bring the deadline forward, so that running trials pause and no other starts."""
        self._deadline = min(self._deadline, time.time())

    def has_failed(self, trial_id: str) -> bool:
        return trial_id in self._state.trials.failures

    @property
    def submitted(self) -> list[str]:
        """The ids of the trials that have been handed out and have not ended."""
        return list(self._submitted)

    @property
    def is_computing(self) -> bool:
        """Whether any of those has a machine."""
        return bool(self._started)

    @property
    def fewest_workers_submitted(self) -> int:
        return min(self._workers[name] for name in self._submitted)

    # What starts next

    def hold_back(self, workers: float) -> None:
        """Start no more trials that need this many workers, or more. They stay to be done by a later run."""
        self._too_many_workers = min(self._too_many_workers, workers)

    def _workers_for(self, trial: Trial) -> int:
        """One worker is enough to score a model that is there already."""
        is_scored_alone = trial.workers > 1 and self._state.reuse.stored(trial).is_whole
        return 1 if is_scored_alone else self._capacity.workers_for(trial.workers)

    def _is_held_back(self, trial: Trial) -> bool:
        return self._workers_for(trial) >= self._too_many_workers

    def has_work(self, distributed: bool = False) -> bool:
        """Say whether a trial with several workers, or one with a single worker, could start."""
        return self._next_request(distributed) is not None

    def next_job(self, distributed: bool = False) -> Job | None:
        """Prepare the folder of the next trial of this kind, if there is one and it fits."""
        if self._lock_lost.is_set():
            raise StorageError(
                "This run lost touch with its workspace for too long, and another run has taken it."
            )
        slots_for = self._capacity.slots_taken_by
        free_slots = self._capacity.slots - sum(slots_for(self._workers[name]) for name in self._submitted)
        request = self._next_request(distributed) if free_slots > 0 else None
        if request is None or slots_for(self._workers_for(request.trial)) > free_slots:
            return None

        trial = request.trial
        folder = self._state.workspace.trial(trial.id)
        with folder.path.listed():
            if folder.stop_request.exists():
                self._note_stopped(trial)
                return self.next_job(distributed)
            job = self._prepare(trial, self._stop_conditions(request), self._workers_for(trial))
        branches = self._shared.branches(trial, self._reuse[trial.id], self._is_available)
        for other, _ in branches:
            self._write_inputs(other)
        job = replace(job, sharing=replace(job.sharing, branches=tuple(overlap for _, overlap in branches)))
        self._workers[trial.id] = job.workers
        self._submitted[trial.id] = trial
        if len(self._submitted) > 1:
            self._overlapped.update(self._submitted)
        self._emit(TrialSubmitted(trial))
        return job

    def hand_over(self) -> list[Job]:
        """Prepare all the trials at once, on one worker each, for a Tuner of the user's."""
        wanted = {trial_id: (trial, StopConditions()) for trial_id, trial in self._queue.items()}
        for search in self._state.searches():
            while search.to_propose:
                self._state.write_search(search.id, propose(search))
            for trial in trials_of(
                candidate for candidate in search.candidates if not search.is_settled(candidate)
            ):
                wanted.setdefault(trial.id, (trial, StopConditions(search=search.id)))
        for trial in (trial for trial, _ in wanted.values() if self._lacks_a_model(trial)):
            raise BadInput(
                f"{trial.name} needs another experiment's model, and a Tuner runs its trials in any order. Run that "
                "experiment first."
            )
        return [
            replace(self._prepare(trial, stop, workers=1), is_handed_over=True)
            for trial, stop in wanted.values()
        ]

    def _prepare(self, trial: Trial, stop: StopConditions, workers: int) -> Job:
        reuse = self._reuse[trial.id] = self._state.reuse.stored(trial, replace(stop, deadline=math.inf))
        folder = self._write_inputs(trial)
        return Job(
            url=folder.path.url,
            name=trial.name,
            settings={"seed": trial.spec.seed, **trial.spec.dotted_settings()},
            metrics=tuple(f"val_{name}" for name in trial.spec.measuring.names),
            attempt=secrets.token_hex(4),
            stop=stop,
            sharing=Sharing(source=reuse.source),
            workers=workers,
            threads=self._threads or kept_threads(trial, reuse, self._state.plan.study, self._capacity.cpus),
            resources=self._capacity.resources(workers),
            cuda_graphs=self._capacity.cuda_graphs,
            time_limits=TimeLimits(
                stall_seconds=self._stall_seconds,
                earlier_stalls=self._lost_attempts.stalls[trial.id],
                deadline=self._deadline,
            ),
        )

    def _write_inputs(self, trial: Trial) -> TrialFolder:
        if trial.id in self._state.trials.results:  # it was pruned, and is wanted further
            self._announce(self._state.set_outcome(trial.id))
        folder = self._state.workspace.trial(trial.id)
        with folder.path.listed():
            folder.reopen()
            folder.write_inputs(replace(trial.spec, provenance=self._provenance), trial.images())
        return folder

    def _is_available(self, trial: Trial) -> bool:
        return trial.id not in self._submitted and not self._state.trials.has_no_result_to_come(trial.id)

    def _next_request(self, distributed: bool) -> _Request | None:
        if self.is_out_of_time or self._must_run_alone.intersection(self._submitted):
            return None
        for request in self._requests():
            trial = request.trial
            is_of_this_kind = (self._workers_for(trial) > 1) == distributed
            if self._is_available(trial) and is_of_this_kind and not self._must_wait(trial):
                return request
        return None

    def _must_wait(self, trial: Trial) -> bool:
        is_crowded = trial.id in self._must_run_alone and bool(self._submitted)
        return (
            self._is_held_back(trial)
            or is_crowded
            or self._lacks_a_model(trial)
            or self._shared.must_wait(trial)
        )

    def _lacks_a_model(self, trial: Trial) -> bool:
        """Say whether a trial that it starts from or learns from is yet to end. If that fails, so does this one."""
        states = self._state.trials
        return any(
            not states.result(name) and name not in states.failures for name in trial.spec.trials_needed
        )

    def _requests(self) -> Iterator[_Request]:
        """Yield what is wanted, in order. Searches come first, since their candidates must follow one another."""
        for search in [search for search, is_open in self._is_open.items() if is_open]:
            yield from self._candidate_requests(search)
            unfinished = trials_of(
                cell for cell in self._state.cells_decided_by(search) if not self._state.result(cell)
            )
            yield from map(_Request, unfinished)
            self._is_open[search] = bool(unfinished) or not search.winner()
        yield from (_Request(trial) for trial in self._queue.values())

    def _candidate_requests(self, search: SearchState) -> Iterator[_Request]:
        """Yield a search's unfinished candidates. A new one is proposed only when the caller asks for more."""
        while True:  # a proposal can complete the field, and so decide a rung for the earlier candidates
            for number, candidate in enumerate(search.candidates):
                if search.rule == "median" and not all(
                    map(search.is_settled, candidates_known_to(search, number))
                ):
                    return  # it came from an earlier search, and its pruning goes by those
                # One that a grid wants too is left to the queue, which never prunes.
                if (
                    candidate.trial
                    and not search.has_run(candidate)
                    and candidate.trial.id not in self._queue
                ):
                    yield _Request(candidate.trial, search, number)
            if not can_propose(search):
                return
            self._announce(self._state.write_search(search.id, propose(search)))

    def _stop_conditions(self, request: _Request) -> StopConditions:
        search = request.search
        if search and search.rule == "halving":
            rung = search.standing(search.candidates[request.candidate_number]).epoch
            return StopConditions(deadline=self._deadline, search=search.id, rung=rung)
        # What one search pruned, another runs to the end: else the two would undo each other for ever.
        was_pruned = request.trial.id in self._state.trials.results
        if not search or not search.rule or was_pruned:
            return StopConditions(deadline=self._deadline)
        curves = []
        for candidate in candidates_known_to(search, request.candidate_number):
            result = search.result(candidate)
            if candidate.trial and result and result.outcome == "complete" and result.epochs:
                history = self._state.workspace.trial(candidate.trial.id).history()
                curves.append(tuple(row.merit for row in history))
        return StopConditions(deadline=self._deadline, search=search.id, completed_curves=tuple(curves))

    # What follows when a trial starts or ends

    def job_started(self, trial_id: str) -> None:
        if trial_id not in self._started:
            self._started.add(trial_id)
            self._emit(TrialStarted(self._submitted[trial_id], self._reuse[trial_id]))

    def job_ended(self, trial_id: str, failure: JobFailure | None = None) -> None:
        """Judge an attempt by the workspace, whatever the executor says of it."""
        with self._state.workspace.trial(trial_id).path.listed():
            self._judge_attempt(trial_id, failure)

    def _judge_attempt(self, trial_id: str, failure: JobFailure | None) -> None:
        trial = self._submitted.pop(trial_id)
        had_started = trial_id in self._started
        has_overlapped = trial_id in self._overlapped
        self._started.discard(trial_id)
        self._overlapped.discard(trial_id)
        folder = self._state.workspace.trial(trial_id)
        result = folder.result()
        if failure and failure.stalled:
            log.debug("Trial %s was stopped here:\n%s", trial_id, failure.stacks)
        is_cut_short = self.is_out_of_time and (failure is None or failure.retryable)
        self._shared.note_ended(trial, is_wanted_again=result is None)
        if result:
            folder.stop_request.remove()  # it came too late
            self._finish(trial, result)
        elif failure is None and folder.stop_request.exists():
            self._note_stopped(trial)
        elif is_cut_short or (failure is None and self._is_held_back(trial)):
            self._emit(TrialStopped(trial, "paused" if had_started else "unstarted"))
        elif failure and failure.out_of_memory and has_overlapped:
            # Another trial may have taken the memory. Only an attempt with no other beside it can tell.
            self._must_run_alone.add(trial_id)
            self._emit(
                TrialStopped(trial, "lost", "Memory ran out, so it will run with no other trial beside it.")
            )
        elif failure and failure.retryable and self._lost_attempts.allow_another(folder, failure):
            # It stays wanted, so `next_job` hands it out again, and it resumes from its checkpoint.
            self._emit(TrialStopped(trial, "lost", failure.cause))
        else:
            self._fail(trial, failure or JobFailure("It ended without a result."))

    def _finish(self, trial: Trial, result: TrialResult) -> None:
        self._queue.pop(trial.id, None)
        self._announce(self._state.set_outcome(trial.id, result))
        self._emit(TrialFinished(trial, result))

    def _note_stopped(self, trial: Trial) -> None:
        self._queue.pop(trial.id, None)
        self._announce(self._state.set_outcome(trial.id, is_stopped=True))
        self._emit(TrialStopped(trial, "stopped"))

    def _fail(self, trial: Trial, failure: JobFailure) -> None:
        cause = failure.cause
        self._queue.pop(trial.id, None)
        folder = self._state.workspace.trial(trial.id)
        with suppress(StorageError):
            if folder.failure() != cause:  # the worker's own record has the traceback too
                folder.fail(cause, failure.stacks)
        self._announce(self._state.set_outcome(trial.id, failure=cause))
        self._emit(TrialStopped(trial, "failed", cause))
