"""Why a cell is marked, and what to change, in sentences."""

from collections import defaultdict
from collections.abc import Iterable

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.learning import Caveat, Problem
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.planning.cells import Cell
from orchestrator.planning.search_state import SearchState
from search_spaces.wording import counted, name_some

MOST_NAMED = 6
TRAINING_ADVICE = "Try a tenth of training.lr, or else ten times it, and look at its training curve."
DIVERGENCE_ADVICE = "Lower training.lr, or set training.clip_norm."
AT_CHANCE = "It is not clearly better than guessing, which scores {0:.1f}%. "
# Each is filled in with a caveat's values.
SENTENCES = {
    Problem.DIVERGED: "Its loss was not finite in epoch {0}. This is the model of epoch {1}. "
    + DIVERGENCE_ADVICE,
    Problem.DIVERGED_AT_ONCE: "Its loss was not finite in epoch {0}. It has no model. " + DIVERGENCE_ADVICE,
    Problem.AT_CHANCE: AT_CHANCE + TRAINING_ADVICE,
    Problem.FROZEN_AT_CHANCE: AT_CHANCE + "Check model.weights and the labels.",
    Problem.BELOW_PROBE: "A classifier on the same backbone, left frozen, scores {0:.0f}%. "
    + TRAINING_ADVICE,
    Problem.STILL_IMPROVING: "It was still improving in epoch {0}, its last. Raise training.max_epochs.",
    Problem.EDITED_CODE: "It ran an earlier text of {0}. `longtail run` trains it anew.",
    Problem.SUPERSEDED: "It is the result of an earlier run, and stands until `longtail run` finishes its successor.",
}


def explain(caveat: Caveat) -> str:
    """Say what happened, and what to change."""
    return SENTENCES[caveat.problem].format(*caveat.values)


def describe_marked_cells(runs: Iterable[CellResult]) -> list[str]:
    """Name the cells that are marked. Those with the same explanation share a sentence."""
    cells: dict[tuple[str, str], list[str]] = defaultdict(list)
    for run in runs:
        for caveat in run.caveats:
            cells[caveat.word, explain(caveat)].append(str(run.cell))
    return [f"[{word}] {name_some(names, MOST_NAMED)}: {text}" for (word, text), names in cells.items()]


def describe_winners_at_an_edge(results: StudyResults) -> list[str]:
    """Name the searches that might have found a better value in a wider range."""
    return [
        f"The winner of the search in {search.name} is at an edge of the range of {key}. "
        "Widen it, and raise search.trials."
        for search in results.state.searches()
        for key in search.keys_at_an_edge()
    ]


def why_it_stopped(search: SearchState, candidate: Cell, stopped_by: str) -> str:
    """Put a candidate's `stopped_by` into words."""
    result, standing = search.result(candidate), search.standing(candidate)
    if stopped_by == "pruning" and standing.is_pruned:
        survivors = next(rung.survivors for rung in search.rungs if rung.epoch == standing.epoch)
        return f"Not among the best {survivors} after epoch {standing.epoch}"
    epochs = result.epochs if result else None
    cause = "Below the median" if result and result.has_model else "Stopped by your Tuner"
    return {
        "pruning": f"{cause} after epoch {epochs}",
        "patience": "Its validation loss stopped falling",
        "divergence": f"Its loss was not finite in epoch {epochs}",
        "end": f"Ran all its {counted(epochs, 'epoch')}" if epochs else "Ran to its end",
        "error": "Failed",
    }[stopped_by]


def describe_savings(results: StudyResults) -> list[str]:
    """Say how many epochs the searches ran, and how many pruning saved."""
    counts = [search.epochs() for search in results.state.searches()]
    run, saved = (sum(pair[part] for pair in counts) for part in (0, 1))
    if not run:
        return []
    saving = f"about {saved:,} more, or {saved / (run + saved):.0%}" if saved else "none"
    return [f"The searches ran {counted(run, 'epoch')} in all, and pruning saved {saving}."]
