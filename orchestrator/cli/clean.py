"""`longtail clean`: what the caches hold, and emptying them."""

from contextlib import nullcontext

from orchestrator.terminal import show, show_table
from search_spaces.wording import counted
from storage.cache.inventory import earlier_trials, user_caches, workspace_caches
from storage.fs.lock import hold_lock
from storage.fs.paths import resolve_path
from storage.workspace.layout import Workspace


def clean_caches(workspace_url: str | None, dry_run: bool, with_earlier_trials: bool = False) -> None:
    """List a workspace's caches, or else this user's, and empty them. A run that goes on keeps its own."""
    workspace = Workspace.open(resolve_path(workspace_url)) if workspace_url else None
    if workspace and not workspace.exists():
        show(f"Nothing has run in {workspace.path} yet.")
        return
    with hold_lock(workspace.path) if workspace and not dry_run else nullcontext():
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
            show(f"\nFreed {total}. No result is lost; a later command makes again what it needs.")
        if workspace:
            _clean_earlier_trials(workspace, deletes=with_earlier_trials and not dry_run)


def _clean_earlier_trials(workspace: Workspace, deletes: bool) -> None:
    trials = earlier_trials(workspace)
    if not trials:
        return
    what = f"{counted(len(trials), 'trial')} of earlier runs, {sum(trial.size for trial in trials) / 1e6:,.1f} MB"
    if not deletes:
        show(f"Kept: {what}, which the latest run does not use. --earlier-trials deletes them.")
        return
    for trial in trials:
        (
            trial.path / "result.json"
        ).remove()  # first, so that what an interruption leaves is not taken for finished
        trial.path.remove()
    show(f"Deleted {what}.")
