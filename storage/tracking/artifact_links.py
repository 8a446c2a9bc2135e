"""In the workspace's own store, a run's artifact folder is a symbolic link to its trial: a model is stored once.

MLflow serves no file that lies outside a run's artifact folder, so the link is that folder itself.
"""

import filecmp
import os
import shutil
from contextlib import suppress
from pathlib import Path

from storage.fs.paths import StoragePath
from storage.tracking.store import ARTIFACTS
from storage.workspace.layout import Workspace
from storage.workspace.trial_folder import EXPORT_FILE, TrialFolder


def link_artifacts(artifacts: Path, trial: TrialFolder) -> bool:
    """Make a run's artifact folder lead to a trial, unless a user has logged files there. Say whether it does."""
    with suppress(OSError):
        if artifacts.is_symlink():
            artifacts.unlink()
        elif artifacts.exists():
            if {file.name for file in artifacts.iterdir()} - {"model", EXPORT_FILE}:
                return False
            if (command := artifacts / EXPORT_FILE).exists():
                (trial.path / EXPORT_FILE).write(command.read_bytes())
            shutil.rmtree(artifacts)
        artifacts.parent.mkdir(parents=True, exist_ok=True)
        artifacts.symlink_to(os.path.relpath(trial.path.url, artifacts.parent), target_is_directory=True)
        return True
    return False


def tidy_artifacts(workspace: Workspace) -> None:
    """Remove the links of trials that are gone, and put links in place of the models that release 0.3 hard-linked."""
    for run in Path(workspace.path.url, ARTIFACTS).glob("*") if workspace.path.local else ():
        artifacts = run / "artifacts"
        with suppress(OSError, KeyError, TypeError):
            if artifacts.is_symlink():
                if not artifacts.exists():
                    artifacts.unlink()
            elif trial := _trial_of_copy(artifacts, workspace):
                link_artifacts(artifacts, trial)


def _trial_of_copy(artifacts: Path, workspace: Workspace) -> TrialFolder | None:
    """Find the trial that has this very model. An export, or a model that its trial has lost, has no such twin."""
    copy = StoragePath(str(artifacts / "model"))
    if (copy / "MLmodel").exists() or not (config := (copy / "config.json").read_json()):
        return None
    trial = workspace.trial(config["longtail"]["trial"])
    first, second = [Path(folder.url, "model.safetensors") for folder in (copy, trial.model)]
    return trial if first.samefile(second) or filecmp.cmp(first, second, shallow=False) else None
