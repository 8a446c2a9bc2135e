"""`longtail clean`: what the caches hold, and emptying them."""

from contextlib import nullcontext

from orchestrator.terminal import show, show_table
from orchestrator.workflows.clean import EarlierTrials, find_earlier_trials
from search_spaces.config.study import Study
from search_spaces.wording import counted
from storage.fs.lock import hold_lock
from storage.fs.paths import resolve_path
from storage.tracking.artifact_links import tidy_artifacts
from storage.workspace.disk_use import bytes_freed_by
from storage.workspace.inventory import kept_states, user_caches, workspace_caches
from storage.workspace.layout import Workspace


def clean_caches(
    study: Study | None, workspace_url: str | None, dry_run: bool, with_earlier_trials: bool
) -> None:
    """List a workspace's caches, or else this user's, and empty them. An active run keeps its own."""
    workspace_url = study.workspace if study else workspace_url
    workspace = Workspace.open(resolve_path(workspace_url)) if workspace_url else None
    if workspace and not workspace.exists():
        show(f"Nothing has run in {workspace.path} yet.")
        return
    with hold_lock(workspace.path) if workspace and not dry_run else nullcontext():
        if workspace and not dry_run:
            tidy_artifacts(workspace)
        # First, since planning writes to the caches.
        earlier = find_earlier_trials(workspace, study) if workspace else None
        caches = workspace_caches(workspace) if workspace else user_caches()
        show_table(
            ["holds", "MB", "where"], [[cache.holds, cache.size / 1e6, str(cache.path)] for cache in caches]
        )
        total = f"{sum(cache.size for cache in caches) / 1e6:,.1f} MB"
        if not caches:
            show("The caches are empty.")
        elif dry_run:
            show(f"\n{total} in all. Nothing was deleted.")
        else:
            for cache in caches:
                cache.path.remove()
            show(f"\nFreed {total} of caches. A later command makes again what it needs.")
        if workspace:
            _clean_kept_states(workspace, dry_run)
        if earlier:
            _clean_earlier_trials(earlier, deletes=with_earlier_trials and not dry_run)


def _clean_kept_states(workspace: Workspace, dry_run: bool) -> None:
    states = kept_states(workspace)
    described = (
        f"{bytes_freed_by(states) / 1e6:,.1f} MB of state that {counted(len(states), 'finished trial')} kept"
    )
    for state in [] if dry_run else states:
        state.remove()
    if states and dry_run:
        show(f"It would also free {described}, from which longer trials go on.")
    elif states:
        show(f"Freed {described}. Longer trials now start from their first epoch.")


def _clean_earlier_trials(earlier: EarlierTrials, deletes: bool) -> None:
    def describe(trial_ids: list[str]) -> str:
        size = earlier.size(trial_ids)
        return f"{counted(len(trial_ids), 'trial')} of earlier runs, {size / 1e6:,.1f} MB"

    unused = describe(earlier.unused)
    if deletes:
        earlier.delete()
    if earlier.unused:
        show(
            f"Deleted {unused}."
            if deletes
            else f"Kept: {unused}, which no study uses now. --earlier-trials deletes them."
        )
    if earlier.unclaimed:
        show(
            f"Kept: {describe(earlier.unclaimed)}, which no study has a record of. Another study may need them."
        )
