"""Why a cell is marked, and what to change, in sentences."""

from collections import defaultdict

from orchestrator.analysis.results.learning import Caveat, Problem
from orchestrator.analysis.results.study_results import StudyResults
from search_spaces.wording import name_some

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
    Problem.STILL_IMPROVING: "It was still improving when its {0} epochs ran out. Raise training.max_epochs.",
    Problem.EDITED_CODE: "It ran an earlier text of {0}. `longtail run` trains it anew.",
    Problem.SUPERSEDED: "It is the result of an earlier run, and stands until `longtail run` finishes its successor.",
}


def explain(caveat: Caveat) -> str:
    """Say what happened, and what to change."""
    return SENTENCES[caveat.problem].format(*caveat.values)


def describe_marked_cells(results: StudyResults) -> list[str]:
    """Name the cells that are marked. Those with the same explanation share a sentence."""
    cells: dict[tuple[str, str], list[str]] = defaultdict(list)
    for run in results.reported_cells:
        for caveat in run.caveats:
            cells[caveat.word, explain(caveat)].append(str(run.cell))
    return [f"[{word}] {name_some(names, MOST_NAMED)}: {text}" for (word, text), names in cells.items()]


def describe_winners_at_an_edge(results: StudyResults) -> list[str]:
    """Name the searches that might have found a better value in a wider range."""
    return [
        f"The winner of the search in {search.name} is at an edge of the range of {key}. Widen it."
        for search in results.state.searches()
        for key in search.keys_at_an_edge()
    ]
