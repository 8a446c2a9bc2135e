"""Clearing away what is damaged in a workspace, so that the run which follows makes it again."""

import logging
from collections.abc import Sequence

from orchestrator.planning.cells import Trial
from orchestrator.planning.damage import Damage
from orchestrator.planning.plan import Plan
from orchestrator.planning.state import StudyState
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.model_files import frozen_backbone_folder, save_frozen_backbone

log = logging.getLogger("longtail.run")

# Each round repairs one part of a trial, and there are this many parts.
MOST_ROUNDS = 4


def repaired_state(plan: Plan, only: Sequence[str] = ()) -> StudyState:
    """Read a plan's state, having repaired the trials of all experiments, or `only` of some."""
    state = StudyState(plan)
    for _ in range(MOST_ROUNDS):
        wanted = {trial.id for trial in state.only(only).all_trials()}
        damaged = {
            trial: damage
            for trial, damage in state.find_damage(with_models=True).items()
            if trial.id in wanted
        }
        if not damaged:
            break
        # By finding, since many trials can share a damaged backbone.
        for damage, trial in {damage: trial for trial, damage in damaged.items()}.items():
            _repair(state.workspace.trial(trial.id), trial, damage)
        state = StudyState(plan)
    return state


def _repair(folder: TrialFolder, trial: Trial, damage: Damage) -> None:
    if damage.part == "outputs":
        log.warning("Note: %s. The trial of %s will be trained again.", damage.finding, trial.name)
        folder.reopen()
        return
    log.warning("Note: %s. It will be made again, without training.", damage.finding)
    if damage.part == "inputs":
        folder.write_inputs(trial.spec, trial.images())
    elif damage.part == "remedies":
        (folder.path / "remedies").remove()
    else:
        frozen_backbone_folder(folder, trial.spec).remove()
        save_frozen_backbone(folder, trial.spec)
