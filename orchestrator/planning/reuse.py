"""Which epochs of the remaining trials have been computed already, and which of them they have in common."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from orchestrator.planning.cells import Trial
from orchestrator.planning.status import TrialStates
from search_spaces.reuse import Overlap, TrialKeys
from search_spaces.trials import StopConditions, TrialSpec
from storage.fs.paths import REMOTE_THREADS, DamagedFile
from storage.workspace.layout import Workspace
from trainables.data.trial_data import TrialData
from trainables.finetune.continuing import reusable_epochs
from trainables.rescoring import ending_with_model_of


@dataclass(frozen=True, kw_only=True)
class Reuse:
    """The epochs that a trial need not compute. Without a `source`, they are those of its own checkpoint."""

    epochs: int = 0
    source: Overlap | None = None
    is_whole: bool = False  # whether it has only its test images left to score
    threads: int | None = None  # which those epochs were computed with, on a CPU


class ReuseFinder:
    """Compares trials with those in the workspace, which it reads when it is first asked.

    Those to `train_again` had finished, and the user has deleted them since.
    """

    def __init__(self, workspace: Workspace, states: TrialStates, train_again: Iterable[str] = ()) -> None:
        self._workspace = workspace
        self._states = states
        self._train_again = set(train_again)
        self._keys: dict[str, TrialKeys] = {}
        self._planned_keys: dict[str, TrialKeys] = {}
        # By the settings of the first epoch
        self._found: dict[str, dict[tuple[str, StopConditions], Reuse]] = defaultdict(dict)

    @cached_property
    def specs(self) -> dict[str, TrialSpec]:
        """Those of the trials that were in the workspace."""

        def read(trial_id: str) -> TrialSpec | None:
            with suppress(DamagedFile):
                return self._workspace.trial(trial_id).spec()
            return None

        with ThreadPoolExecutor(1 if self._workspace.path.local else REMOTE_THREADS) as pool:
            return {spec.id: spec for spec in pool.map(read, self._states.stored) if spec}

    @cached_property
    def _stored(self) -> dict[str, dict[str, TrialKeys]]:
        """The trials that have begun, by the settings of their first epoch."""
        stored: dict[str, dict[str, TrialKeys]] = defaultdict(dict)
        for trial_id in self.specs:
            keys = self._stored_keys(trial_id)
            stored[keys.settings(1)][trial_id] = keys
        return stored

    def _stored_keys(self, trial_id: str) -> TrialKeys:
        if trial_id not in self._keys:
            images = self._workspace.trial(trial_id).images
            self._keys[trial_id] = TrialKeys(self.specs[trial_id], images, self._model_key)
        return self._keys[trial_id]

    def _model_key(self, trial_id: str) -> str:
        with suppress(KeyError, DamagedFile):
            return (self._planned_keys.get(trial_id) or self._stored_keys(trial_id)).model
        return trial_id

    def scores_key(self, trial_id: str) -> str:
        with suppress(KeyError, DamagedFile):
            return self._stored_keys(trial_id).scores
        return trial_id

    def keys(self, trial: Trial) -> TrialKeys:
        if trial.id not in self._planned_keys:
            for needed in trial.needs:
                self.keys(needed)
            self._planned_keys[trial.id] = TrialKeys(trial.spec, trial.images, self._model_key)
        return self._planned_keys[trial.id]

    def note_change(self, trial: Trial) -> None:
        """Note that a trial's folder has changed during this run, so that others may start from it."""
        keys = self.keys(trial)
        self._stored[keys.settings(1)][trial.id] = keys
        self._found.pop(keys.settings(1), None)

    def stored(self, trial: Trial, stop: StopConditions | None = None) -> Reuse:
        """Find the most that the workspace holds of a trial's work."""
        if not trial.id or trial.id in self._train_again:
            return Reuse()
        keys, stop = self.keys(trial), stop or StopConditions()
        found = self._found[keys.settings(1)]
        if (trial.id, stop) not in found:
            found[trial.id, stop] = self._find(trial, keys, stop)
        return found[trial.id, stop]

    def _find(self, trial: Trial, keys: TrialKeys, stop: StopConditions) -> Reuse:
        found = [Reuse()]
        for other in self._stored[keys.settings(1)].values():
            result = self._states.results.get(other.spec.id)
            if result and result.train_images != trial.subset.train_images:
                continue
            with suppress(DamagedFile):
                if overlap := keys.overlap(other):
                    found.append(self._from(trial, overlap, stop))
        return max(found, key=lambda reuse: (reuse.is_whole, reuse.epochs, not reuse.source))

    def _from(self, trial: Trial, overlap: Overlap, stop: StopConditions) -> Reuse:
        folder = self._workspace.trial(overlap.trial)
        if overlap.trial == trial.id:
            epochs = len(folder.history()) if folder.checkpoint.exists() or folder.state.exists() else 0
            return Reuse(epochs=epochs, threads=folder.threads() if epochs else None)
        data, source = (
            TrialData(self._workspace.trial(trial.id), trial.spec, trial.images()),
            TrialData(folder),
        )
        if ending := ending_with_model_of(data, source, overlap, stop):
            return Reuse(
                epochs=ending[1].epochs or 0, source=overlap, is_whole=True, threads=folder.threads()
            )
        epochs = reusable_epochs(data, source, overlap, stop) if trial.method.trains_on_images else 0
        return Reuse(epochs=epochs, source=overlap, threads=folder.threads())

    def planned(self, trials: Sequence[Trial]) -> dict[Trial, Reuse]:
        """Say what each trial will take over, from the workspace or from an earlier one of these.

        Among these, that is if none stops early.
        """
        planned: dict[Trial, Reuse] = {}
        alike = AlikeTrials(self)
        for trial in trials:
            shared = [
                Reuse(epochs=overlap.epochs, source=overlap)
                for other, overlap in alike.overlaps(trial)
                if not planned[other].is_whole and planned[other].epochs < overlap.epochs
            ]
            planned[trial] = max(
                [self.stored(trial), *shared], key=lambda reuse: (reuse.is_whole, reuse.epochs)
            )
            alike.add([trial])
        return planned


class AlikeTrials:
    """Fine-tunes that are still to run, by the settings of their first epoch."""

    def __init__(self, finder: ReuseFinder) -> None:
        self._finder = finder
        self._groups: dict[tuple[str, int], dict[str, Trial]] = defaultdict(dict)

    def _group_of(self, trial: Trial) -> dict[str, Trial]:
        if not (trial.id and trial.method.trains_on_images):
            return {}
        return self._groups[self._finder.keys(trial).settings(1), trial.subset.train_images]

    def add(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            self._group_of(trial)[trial.id] = trial

    def remove(self, trial: Trial) -> None:
        self._group_of(trial).pop(trial.id, None)

    def overlaps(self, trial: Trial) -> list[tuple[Trial, Overlap]]:
        """List the others that begin with the same updates."""
        keys = self._finder.keys
        others = [other for other in self._group_of(trial).values() if other.id != trial.id]
        return [(other, overlap) for other in others if (overlap := keys(trial).overlap(keys(other)))]
