"""What has changed since a study's last run, and what that costs."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from orchestrator.planning.cells import Trial
from orchestrator.planning.reuse import Reuse
from orchestrator.planning.state import StudyState
from orchestrator.planning.superseded import find_superseded
from search_spaces.splits.kept import Changes
from search_spaces.wording import counted, name_some

MOST_SETTINGS_NAMED = 6


def describe_collection_changes(changes: Changes) -> list[str]:
    """Give a phrase for each kind of change."""
    kinds = ("added", "removed", "renamed", "relabelled", "edited")
    phrases = [f"{counted(count, 'image')} {kind}" for kind in kinds if (count := getattr(changes, kind))]
    if classes := list(changes.renamed_classes.values()):
        phrases.append(f"{counted(len(classes), 'class')} renamed, to {name_some(classes, 3)}")
    return phrases


class PlanChanges:
    """`reuse` is what each remaining trial will take over."""

    def __init__(self, state: StudyState) -> None:
        self._collection = state.plan.collection
        self.reuse: Mapping[Trial, Reuse] = state.reuse.planned(state.remaining_trials())
        superseded = find_superseded(state)
        self._settings = {
            key: values
            for run in superseded
            for cell in run.cells
            for key, values in cell.changed_settings().items()
        }
        self._has_other_split = any(run.record.collection != self._collection.id for run in superseded)
        # A trial whose successor has its very scores, as after a class is renamed, has not been superseded.
        standing = {state.reuse.keys(trial).scores for trial, reuse in self.reuse.items() if reuse.is_whole}
        earlier = {name for run in superseded for name in run.trial_ids()} - {
            trial.id for trial in state.all_trials()
        }
        self.superseded_trials = sum(
            not standing or state.reuse.scores_key(name) not in standing for name in earlier
        )

    @property
    def reused_epochs(self) -> int:
        return sum(reuse.epochs for reuse in self.reuse.values() if reuse.source)

    def as_json(self) -> dict[str, Any]:
        changes = asdict(self._collection.changes or Changes()) | {
            "superseded_trials": self.superseded_trials
        }
        return {"changes": changes | {"settings": self._settings}, "reused_epochs": self.reused_epochs}

    def sentences(self) -> list[str]:
        """Say what has changed, what that supersedes, and what is reused."""
        changes = self._collection.changes
        causes = describe_collection_changes(changes) if changes else []
        causes += ["a new split"] * (self._has_other_split and not changes)
        if settings := [f"{key} from {values}" for key, values in self._settings.items()]:
            causes.append(
                ", ".join(settings[:MOST_SETTINGS_NAMED])
                + " and others" * (len(settings) > MOST_SETTINGS_NAMED)
            )
        if self.superseded_trials and not causes:
            causes.append("the groups, the weights or your own code")
        sentences = []
        if causes:
            count = self.superseded_trials
            effect = (
                f"supersedes {counted(count, 'finished trial')}" if count else "supersedes no finished trial"
            )
            sentences.append(f"Changed since the last run: {'; '.join(causes)}. That {effect}.")
        if changes and changes.displaced:
            sentences.append(
                f"No longer used: {counted(changes.displaced, 'image')}, now related to images on another side of the "
                "split. `run --resplit` draws a split that uses them."
            )
        return sentences + self._describe_reuse()

    def _describe_reuse(self) -> list[str]:
        whole = [reuse for reuse in self.reuse.values() if reuse.is_whole]
        partly = [
            reuse for reuse in self.reuse.values() if reuse.source and reuse.epochs and not reuse.is_whole
        ]
        parts = [f"the models of {counted(len(whole), 'trial')}, which are only scored"] * bool(whole)
        if partly:
            epochs = counted(sum(reuse.epochs for reuse in partly), "epoch")
            parts.append(f"{epochs} of {counted(len(partly), 'trial')}")
        return [f"Reused from other trials: {', and '.join(parts)}."] if parts else []
