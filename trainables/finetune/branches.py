"""Trials that make the same updates as the one in training. Each is validated along with it, until it branches off."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from search_spaces.reuse import Overlap
from search_spaces.trials import StopConditions
from trainables.data.trial_data import TrialData
from trainables.finetune.continuing import adopt
from trainables.finetune.selection import Selection, TrainingProgress

NEVER_PRUNED = StopConditions()


class Branches:
    """`saved` has the progress that some of them had at the checkpoint that the `leader` resumes from."""

    def __init__(self, leader: Selection, overlaps: Sequence[Overlap], saved: Mapping[str, Any]) -> None:
        self._leader = leader
        self._last_shared: dict[Selection, int] = {}
        for overlap in overlaps:
            if len(leader.history) < overlap.epochs and (branch := self._join(overlap, saved)):
                self._last_shared[branch] = overlap.epochs

    def _join(self, overlap: Overlap, saved: Mapping[str, Any]) -> Selection | None:
        leader = self._leader
        if leader.progress.first_stage_epochs is not None:
            return None
        data = TrialData(leader.data.folder.sibling(overlap.trial))
        if overlap.trial in saved:
            branch: Selection | None = Selection(data, TrainingProgress.of(saved[overlap.trial]))
        else:
            branch = adopt(data, leader, overlap, NEVER_PRUNED, has_optimizer=True)
        if branch is None or branch.outcome(NEVER_PRUNED) or branch.stage_is_over():
            return None
        has_its_weights = branch.progress.best is not None or not leader.history
        if not (has_its_weights and len(branch.history) == len(leader.history)):
            return None
        branch.progress = TrainingProgress(
            **{
                name: getattr(branch.progress, name)
                for name in ("history", "best", "best_val", "epoch_scores")
            }
        )
        return branch

    def __iter__(self) -> Iterator[Selection]:
        return iter(self._last_shared)

    def saved(self) -> dict[str, Any]:
        return {branch.data.spec.id: branch.progress.saved() for branch in self}

    def parting(self, all_part: bool) -> list[Selection]:
        """List those that go their own way after the epoch that has just ended."""
        return [
            branch
            for branch, last in self._last_shared.items()
            if all_part
            or len(branch.history) >= last
            or branch.outcome(NEVER_PRUNED)
            or branch.stage_is_over()
        ]

    def remove(self, branch: Selection) -> None:
        del self._last_shared[branch]
