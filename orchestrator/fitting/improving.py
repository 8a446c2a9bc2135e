"""Trying `fit`'s steps one by one, for as long as there is time, and saying what each gained."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.model_selection import ModelSelection
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.execution.machines import Machines
from orchestrator.fitting.steps import STEPS, TRAINING_STEPS, FitProgress, is_set, order_of_steps
from orchestrator.fitting.study import FitStudy
from orchestrator.planning.state import StudyState
from orchestrator.planning.timing import TrialTimes
from orchestrator.report.footnotes import with_footnotes
from orchestrator.report.formatting import format_estimate
from search_spaces.errors import BadInput, OutOfTime, TrialsFailed
from storage.cache.images import usual_side
from trainables.timing import Speeds

log = logging.getLogger("longtail.fit")

# From this many images on, one fold measures a trained model well enough.
MANY_IMAGES = 20_000
# A short run gains most of what a full one does.
FEWER_EPOCHS = (8, 6, 4)


@dataclass(frozen=True)
class _StepVariant:
    """One form of a step, which may take a share of the time that is left."""

    design: FitStudy
    state: StudyState
    share_of_time: float = 0.95  # estimates can be a little short, and a run that is cut off gives no model

    def was_cut_off(self, step: str) -> bool:
        workspace = self.state.workspace
        return any(
            workspace.trial(trial.id).history() for trial in self.state.only([step]).remaining_trials()
        )


@dataclass
class ModelImprover:
    """`plan` and `run` act in the workspace. Without `may_spend`, only steps that have finished before are taken.

    The steps that made the last model better are `owed`: they are taken again, so that the new model is as good.
    """

    design: FitStudy
    results: StudyResults
    plan: Callable[[FitStudy], StudyState]
    run: Callable[[FitStudy, StudyState, float], StudyResults]
    machines: Machines
    deadline: float
    may_spend: bool
    owed: dict[str, dict[str, Any]]
    # Why a step has no result
    reasons: dict[str, str] = field(default_factory=dict)
    _speeds: dict[str, Speeds] = field(default_factory=dict)

    def steps(self) -> Iterator[StudyResults]:
        """Yield the results after each step."""
        if not self.results.featured:
            return
        earlier = self.design.options.earlier.methods
        order = [*self.owed, *order_of_steps(self.results.featured.class_accuracy.value)]
        for step in dict.fromkeys(order):
            is_wanted = self.may_spend or step in earlier or step in self.owed
            keys = self._progress().keys_of(step) if is_wanted else None
            try:
                chosen = keys and self._plan_in_time(
                    step, self.design.with_keys({"experiments": {step: keys}})
                )
            except BadInput as problem:
                self.reasons[step] = f"was not tried: {problem}"
                keys = chosen = None
            if chosen:
                self.design, state = chosen
                if state.only([step]).remaining_trials():
                    log.info("%s %s.", "Repeating" if step in self.owed else "Trying", STEPS[step])
                self.results = self.run(self.design, state, self.deadline)
            if (
                step in self.owed
                and keys
                and not any(run.cell.experiment == step for run in self.results.cells)
            ):
                self._refuse_a_worse_model(step)
            was_owed = self.owed.pop(step, None) is not None
            if (chosen or was_owed) and not self.owed:
                yield self.results

    def _refuse_a_worse_model(self, step: str) -> None:
        why = self.reasons.get(step) or self._why_unmeasured(step)
        error = TrialsFailed if why.startswith("failed") else OutOfTime
        raise error(
            f"The earlier model is left as it is, since it was made with {STEPS[step]}, which {why} Without "
            "--minutes, fit takes the time that this needs. With --forget, it starts from a probe."
        )

    @property
    def gainful(self) -> list[str]:
        """The steps that have taken the lead so far."""
        leaders = self.results.selection.leaders if self.results.selection else []
        return [step for step in dict.fromkeys(each.point.experiment for each in leaders) if step != "probe"]

    def _progress(self) -> FitProgress:
        best = ModelSelection(
            [point for point in self.results.points if not point.method.trains_on_images]
        ).winner
        collection = self.results.collection
        return FitProgress(
            best_probe=best.settings,
            its_keys=self.design.keys["experiments"][best.point.experiment],
            options=self.design.options.values,
            images=len(collection.table),
            usual_side=usual_side(collection.table, collection.root),
        )

    def _ways_to_run(self, step: str, design: FitStudy) -> list[_StepVariant]:
        """List a step's forms, from the most thorough down: on all folds, on one, and on one with fewer epochs."""
        on_all = self.plan(design)
        if step not in TRAINING_STEPS or not on_all.only([step]).remaining_trials():
            return [_StepVariant(design, on_all)]
        is_small = len(self.results.collection.table) < MANY_IMAGES
        changes: list[dict[str, Any]] = [{}]
        if not is_set(design.options.values, "training.max_epochs"):
            usual = on_all.only([step]).cells()[0].settings.training.max_epochs
            changes += [{"training": {"max_epochs": epochs}} for epochs in FEWER_EPOCHS if epochs < usual]
        on_one = [design.with_keys({"experiments": {step: {"tested_folds": 1} | keys}}) for keys in changes]
        return [_StepVariant(design, on_all, share_of_time=0.5)] * is_small + [
            _StepVariant(each, self.plan(each)) for each in on_one
        ]

    def _plan_in_time(self, step: str, design: FitStudy) -> tuple[FitStudy, StudyState] | None:
        """Take the most thorough form that is finished or would end in time. One that was cut off goes first."""
        ways = sorted(self._ways_to_run(step, design), key=lambda way: not way.was_cut_off(step))
        if step in self.owed and not self.may_spend:
            # In the form that it had, and so in about the time that it took
            ways = [
                way for way in ways if _form(way.design.keys["experiments"][step]) == _form(self.owed[step])
            ] or ways
        needed = math.inf
        for way in ways:
            if not way.state.only([step]).remaining_trials():
                return way.design, way.state
            if self.may_spend or step in self.owed:
                seconds = self._seconds_for(way.state, step)
                if seconds < way.share_of_time * (self.deadline - time.time()):
                    return way.design, way.state
                needed = min(needed, seconds)
        self.reasons[step] = (
            f"was not tried: it needs about {math.ceil(needed / 60):,} minutes here."
            if needed < math.inf
            else "is not finished for these images and settings. --minutes lets fit try it."
        )
        return None

    def _seconds_for(self, state: StudyState, step: str) -> float:
        if self.machines.address or self.deadline == math.inf:
            return 0  # a cluster's speed is unknown here, so there the deadline alone decides
        return TrialTimes(state, self.machines.worker_here(), speeds=self._speeds).seconds(
            state.only([step]).remaining_trials()
        )

    def describe(self) -> list[str]:
        """Say what each step gained over the best before it, and why the others have no result."""
        results = self.results
        if not results.selection:
            return [
                "Nothing more was tried, since nothing could have shown it to be better."
            ] * self.may_spend
        selection = results.selection
        sentences = [
            _describe_turn(selection, point, before, after)
            for point, before, after in zip(
                selection.points[1:], selection.leaders, selection.leaders[1:], strict=False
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
        status = state.status(state.only([step]).cells()[0])
        if status.name == "todo":
            return "did not finish in time. The same command resumes from its checkpoints."
        return f"failed: {status.reason or 'its loss was not finite.'}"


def _form(experiment: Mapping[str, Any]) -> tuple[object, object]:
    return experiment.get("tested_folds"), experiment.get("training", {}).get("max_epochs")


def _describe_turn(
    selection: ModelSelection, point: SeedAggregate, before: SeedAggregate, after: SeedAggregate
) -> str:
    gain = format_estimate(selection.gain(point, before), "+.1f", " points")
    where = " on one fold" if selection.is_partial(point) else ""
    verdict = "kept" if point is selection.winner else "better" if after is point else "no clear gain"
    text = f"Tried {STEPS[point.point.experiment]}: {gain} over {STEPS[before.point.experiment]}{where}; {verdict}."
    return " ".join(with_footnotes([text]))
