"""How `longtail run` and `longtail report` end: the results, what is missing, and where the report is."""

from orchestrator.console import say, show, show_table
from orchestrator.running import Outcome
from search_spaces.errors import counted

COLUMNS = {"accuracy": "accuracy", "head": "head_accuracy", "tail": "tail_accuracy"}
MOST_NAMED = 20


def show_outcome(outcome: Outcome) -> None:
    """Print a row for each grid point, as mean ± standard deviation over its seeds."""
    rows = []
    for _, runs in outcome.results.groupby(outcome.points, sort=False):
        first, figures = runs.iloc[0], []
        for values in (runs[column].dropna() for column in COLUMNS.values()):
            figures.append(
                f"{values.mean():.1f}" + (f" ± {values.std():.1f}" if len(values) > 1 else "")
                if len(values)
                else ""
            )
        note = "diverged" if (runs["outcome"] == "diverged").any() else ""
        rows.append(
            [
                outcome.points[runs.index[0]],
                int(first["classes"]),
                int(first["train_images"]),
                int(runs["accuracy"].count()),
                *figures,
                note,
            ]
        )
    show()
    show_table(["cell", "classes", "images", "seeds", *COLUMNS, ""], rows)
    show()
    for word, cells in (("is short", outcome.short), ("failed", outcome.failed)):
        for cell, reason in list(cells.items())[:MOST_NAMED]:
            say(f"{cell} {word}: {reason}")
        if len(cells) > MOST_NAMED:
            say(f"... and {len(cells) - MOST_NAMED:,} more, which the report lists.")
    if outcome.unfinished:
        say(
            f"{counted(outcome.unfinished, 'cell')} did not finish. `longtail run` goes on from the checkpoints."
        )
    if outcome.unrecorded:
        say(outcome.unrecorded)
    show(f"Report: {outcome.report}")
