"""What a run was made with: the git commit of the study's folder, and the installed packages."""

import subprocess
from contextlib import suppress
from importlib import metadata

from search_spaces.config.study import Study
from search_spaces.hashing import digest
from search_spaces.trials import Provenance
from storage.fs.paths import StoragePath, resolve_path
from storage.workspace.layout import Workspace

GIT_SECONDS = 20


def record_provenance(study: Study, workspace: Workspace) -> Provenance:
    """Write the list of packages into the workspace, and describe it and the commit."""
    lines = {f"{each.name}=={each.version}\n" for each in metadata.distributions()}
    packages = "".join(sorted(lines, key=str.lower))
    file = workspace.path / "packages" / f"{digest(packages.encode())[:16]}.txt"
    file.write(packages)
    commit, dirty = _git_state(study)
    return Provenance(commit=commit, dirty=dirty, packages=f"packages/{file.name}")


def _git_state(study: Study) -> tuple[str | None, bool | None]:
    """A folder is dirty if a tracked file in it has changed, or if the study or its code is not tracked."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", study.folder, *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=GIT_SECONDS).stdout.decode(
            errors="replace"
        )

    uses = [own.use for point in study.points for own in point.settings.training.own_classes.values()]
    uses += [metric.use for metric in study.metrics.values()]
    files = {resolve_path(use.rpartition(":")[0], study.folder) for use in uses} | {study.location} - {""}
    inside = [file for file in files if file.startswith(f"{study.folder}/")]
    with suppress(OSError, subprocess.SubprocessError):
        if StoragePath(study.folder).local:
            commit = git("rev-parse", "HEAD").strip()
            is_untracked = bool(inside and git("ls-files", "--others", "--", *inside))
            return commit, is_untracked or bool(git("status", "--porcelain", "--untracked-files=no", "."))
    return None, None
