"""How `longtail tally` ends: who decided what, and the commonest classes."""

import json
from dataclasses import asdict

from orchestrator.terminal import show, show_table
from orchestrator.workflows.tally import TallyOutcome

MOST_CLASSES = 25


def show_tally(tally: TallyOutcome, as_json: bool) -> None:
    """Print a few lines and a table, or one JSON object."""
    if as_json:
        show(json.dumps(asdict(tally)))
        return
    show(
        f"Of {tally.images:,} images, the model decided {tally.by_model:,}, a person {tally.by_person:,}, "
        f"and nobody {tally.undecided:,}."
    )
    show("\n".join([*tally.summary, ""]))
    has_events = any("events" in row for row in tally.counts)
    rows = [
        [row["label"], row["images"], row["estimate"], f"{row['estimate_low']} to {row['estimate_high']}"]
        + ([row["events"]] if has_events else [])
        for row in tally.counts[:MOST_CLASSES]
    ]
    show_table(["class", "labelled", "estimate", "95% interval"] + (["events"] if has_events else []), rows)
    if len(tally.counts) > MOST_CLASSES:
        show(f"These are the commonest of {len(tally.counts):,} classes.")
    show(f"\nWrote labels.csv and counts.csv in {tally.output}")
