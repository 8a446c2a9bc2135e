"""Trying `fit`'s steps one by one, for as long as there is time, and saying what each gained."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.contest import Contest
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.execution.machines import Machines
from orchestrator.fitting.steps import STEPS, TRAINING_STEPS, Standing, order_of_steps
from orchestrator.fitting.study import FitStudy
from orchestrator.planning.state import StudyState
from orchestrator.planning.timing import TrialTimes
from orchestrator.report.formatting import format_estimate
from search_spaces.errors import BadInput
from storage.cache.images import originals_of
from storage.images import decode
from trainables.timing import Speeds

log = logging.getLogger("longtail.fit")

# From this many images on, one fold measures a trained model well enough.
MANY_IMAGES = 20_000
IMAGES_MEASURED = 9


@dataclass
class Improving:
    """`plan` and `run` act in the workspace. Without `may_spend`, only steps that have finished before are taken."""

    design: FitStudy
    results: StudyResults
    plan: Callable[[FitStudy], StudyState]
    run: Callable[[FitStudy, StudyState, float], StudyResults]
    machines: Machines
    deadline: float
    may_spend: bool
    # Why a step has no result
    reasons: dict[str, str] = field(default_factory=dict)
    _speeds: dict[str, Speeds] = field(default_factory=dict)

    def steps(self) -> Iterator[StudyResults]:
        """Yield the results after each step."""
        if not self.results.featured:
            return
        earlier = self.design.options.earlier.methods
        for step in order_of_steps(self.results.featured.class_accuracy.value):
            keys = self._standing().keys_of(step) if self.may_spend or step in earlier else None
            if keys is None:
                continue
            try:
                chosen = self._plan_in_time(step, self.design.with_keys({"experiments": {step: keys}}))
            except BadInput as problem:
                self.reasons[step] = f"was not tried: {problem}"
                continue
            if chosen:
                self.design, state = chosen
                if state.remaining_trials([step]):
                    log.info("The best model so far is exported. Trying %s.", STEPS[step])
                self.results = self.run(self.design, state, self.deadline)
                yield self.results

    def _standing(self) -> Standing:
        best = Contest([point for point in self.results.points if not point.method.trains_on_images]).winner
        collection = self.results.collection
        sample = originals_of(collection.table[:: math.ceil(len(collection.table) / IMAGES_MEASURED)])
        return Standing(
            best_probe=best.settings,
            its_keys=self.design.keys["experiments"][best.point.experiment],
            options=self.design.options.values,
            images=len(collection.table),
            usual_side=statistics.median(min(decode(each.read(collection.root)).size) for each in sample),
        )

    def _plan_in_time(self, step: str, design: FitStudy) -> tuple[FitStudy, StudyState] | None:
        """Plan a step on all folds. Training may take half of the time that is left for that, or else one fold."""
        on_all = self.plan(design)
        if not on_all.remaining_trials([step]):
            return design, on_all
        choices = [(design, on_all, 1.0)]
        if step in TRAINING_STEPS:
            single = design.with_keys({"experiments": {step: {"tested_folds": 1}}})
            is_small = len(self.results.collection.table) < MANY_IMAGES
            choices = [(design, on_all, 0.5)] * is_small + [(single, self.plan(single), 1.0)]
        seconds = 0.0
        for chosen, state, share_of_time in choices:
            if not state.remaining_trials([step]):
                return chosen, state
            seconds = self._seconds_for(state, step) if self.may_spend else math.inf
            if self.may_spend and seconds < share_of_time * (self.deadline - time.time()):
                return chosen, state
        self.reasons[step] = (
            f"was not tried: it needs about {math.ceil(seconds / 60):,} minutes here."
            if self.may_spend
            else "is not finished for these images and settings. --minutes lets fit try it."
        )
        return None

    def _seconds_for(self, state: StudyState, step: str) -> float:
        if self.machines.address or self.deadline == math.inf:
            return 0  # a cluster's speed is unknown here, so there the deadline alone decides
        return TrialTimes(state, self.machines.worker_here(), speeds=self._speeds).seconds(
            state.remaining_trials([step])
        )

    def describe(self) -> list[str]:
        """Say what each step gained over the best before it, and why the others have no result."""
        results = self.results
        if not results.contest:
            return [
                "Nothing more was tried, since nothing could have shown it to be better."
            ] * self.may_spend
        contest = results.contest
        sentences = [
            _describe_turn(contest, point, before, after)
            for point, before, after in zip(
                contest.points[1:], contest.leaders, contest.leaders[1:], strict=False
            )
        ]
        measured = {point.point.experiment for point in results.points}
        reasons = {
            step: self._why_unmeasured(step) for step in results.study.experiments if step not in measured
        }
        return sentences + [
            f"{STEPS[step].capitalize()} {why}" for step, why in (reasons | self.reasons).items()
        ]

    def _why_unmeasured(self, step: str) -> str:
        state = self.results.state
        status = state.status(state.cells([step])[0])
        if status.name == "todo":
            return "did not finish in time. The same command goes on from its checkpoints."
        return f"failed: {status.reason or 'its loss was not finite.'}"


def _describe_turn(
    contest: Contest, point: SeedAggregate, before: SeedAggregate, after: SeedAggregate
) -> str:
    gain = format_estimate(contest.gain(point, before), "+.1f", " points")
    where = " on one fold" if contest.is_partial(point) else ""
    verdict = "kept" if point is contest.winner else "better" if after is point else "no clear gain"
    return f"Tried {STEPS[point.point.experiment]}: {gain} over {STEPS[before.point.experiment]}{where}; {verdict}."
