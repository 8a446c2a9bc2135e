"""`longtail plan`: cells, shared trials and costs."""

import json
from collections import Counter
from dataclasses import asdict

from orchestrator.console import duration, say, show, show_table
from orchestrator.costs import estimate_costs
from orchestrator.planning import Plan
from search_spaces.config.study import Study
from search_spaces.errors import BadInput, counted


def show_plan(study: Study, annotations_only: bool, as_json: bool) -> None:
    """Print the plan. If no cell can run, that is bad input."""
    plan = Plan(study, annotations_only)
    described, costs = plan.to_json(), estimate_costs(plan)
    cells = described["cells"]
    for warning in plan.warnings:
        say(f"Note: {warning}")
    if as_json:
        show(json.dumps(described | {"remaining": asdict(costs), "warnings": plan.warnings}))
    else:
        first: dict[str, int] = {}
        rows = []
        for number, cell in enumerate(cells, 1):
            owner = first.setdefault(cell["trial"], number) if cell["trial"] else number
            trial = f"same as {owner}" if owner < number else cell["trial"]
            rows.append(
                [
                    number,
                    *(cell[key] for key in ("experiment", "at", "seed", "classes", "train_images")),
                    trial,
                    cell["status"],
                ]
            )
        show_table(["cell", "experiment", "grid", "seed", "classes", "images", "trial", "status"], rows)
        reasons = {
            f"{cell['experiment']} {cell['at']}".strip() + f" is {cell['status']}: {cell['reason']}": 0
            for cell in cells
            if cell["reason"]
        }
        statuses = ", ".join(
            f"{count:,} {status}" for status, count in Counter(cell["status"] for cell in cells).items()
        )
        show(
            "\n".join(
                [
                    *reasons,
                    f"\n{counted(len(cells), 'cell')} ({statuses}) in {counted(described['trials'], 'trial')}.",
                ]
            )
        )
        if costs.trials:
            show(
                f"Still to run, with search candidates: {counted(costs.trials, 'trial')}, "
                f"{costs.images_per_epoch:,} images per epoch of all fine-tunes together."
            )
            show(f"Disk: up to about {costs.disk_bytes / 1e9:,.1f} GB.")
            which = (
                ""
                if costs.timed == costs.trials
                else f" for {costs.timed:,} of them; the others have no timings to go by"
            )
            show(
                f"Time: about {duration(costs.seconds)} one at a time{which}."
                if costs.timed
                else "Time: unknown until this workspace has timings."
            )
    if all(cell["status"] == "short" for cell in cells):
        raise BadInput(f"No cell can run. The first is short: {cells[0]['reason']}")
