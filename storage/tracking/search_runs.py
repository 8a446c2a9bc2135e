"""An MLflow run for each search, which says what was searched, what won, and why each candidate stopped."""

from collections.abc import Sequence
from typing import Any

from search_spaces.wording import counted
from storage.tracking.runs import KIND_TAG, NOTE_TAG, MetricPoint, MirroredRun, MirroredRuns, run_link
from storage.workspace.records import SearchProgress
from storage.workspace.result_rows import ResultRow

MOST_CANDIDATES_LISTED = 25


def name_of(search: SearchProgress) -> str:
    return f"search {search.name or search.experiment}"


def search_links(client: Any, experiment_id: str, searches: Sequence[SearchProgress]) -> dict[str, str]:
    """Give the addresses of some searches' runs, by their names."""
    names = set(map(name_of, searches))
    runs = client.search_runs([experiment_id], f"tags.`{KIND_TAG}` = 'search'") if names else []
    return {
        run.info.run_name: run_link(experiment_id, run.info.run_id)
        for run in runs
        if run.info.run_name in names
    }


def open_search(runs: MirroredRuns, search: SearchProgress, collection_id: str) -> MirroredRun:
    """Find or make the parent of a search's candidates."""
    run = runs.open("search", name_of(search), name_of(search), {"collection": collection_id})
    run.set_status("FINISHED")
    return run


def describe_search(
    runs: MirroredRuns,
    run: MirroredRun,
    search: SearchProgress,
    candidates: Sequence[tuple[ResultRow, MirroredRun]],
) -> None:
    """Fill in a search's run. All that can change is in tags and metrics, since a parameter cannot."""
    places = dict(zip(search.trials, search.places, strict=False))
    winner = next((pair for pair in candidates if pair[0].description["trial"] == search.winner), None)
    won = (
        f"The winner is [{places.get(search.winner or '')}]({runs.link_to(winner[1])})."
        if winner
        else "It has no winner yet."
    )
    lines = [
        f"{won} Searched: {search.space}. "
        f"It ran {counted(search.epochs, 'epoch')}, and pruning saved about {search.epochs_saved:,}.",
        "",
        "| Candidate | Validation accuracy | Why it stopped |",
        "|---|--:|---|",
    ]
    by_merit = sorted(
        (row for row, _ in candidates), key=lambda row: -row.measurements.get("val_accuracy", 0)
    )
    for row in by_merit[:MOST_CANDIDATES_LISTED]:
        accuracy = f"{row.measurements['val_accuracy']:.1f}" if "val_accuracy" in row.measurements else ""
        lines.append(
            f"| {places.get(row.description['trial'], '')} | {accuracy} | {row.description.get('reason', '')} |"
        )
    tags = {NOTE_TAG: "\n".join(lines), "space": search.space, "best": places.get(search.winner or "", "")}
    if run.has_tags(tags):
        return
    figures = {"search_epochs": float(search.epochs), "epochs_saved": float(search.epochs_saved)}
    if winner and "val_accuracy" in winner[0].measurements:
        figures["best_val_accuracy"] = winner[0].measurements["val_accuracy"]
    run.log(metrics=[MetricPoint(name, value) for name, value in figures.items()], tags=tags)
