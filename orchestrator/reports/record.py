"""What it takes to check or repeat a study: the split, the cells that are missing, settings and versions."""

from collections.abc import Iterator
from dataclasses import asdict

import pandas as pd

from orchestrator.reports.blocks import Block, Table
from orchestrator.reports.findings import Findings
from search_spaces.config.keys import as_text
from search_spaces.splits.split import PARTS, group_keys
from search_spaces.trials import dotted

SHOWN = ["experiment", "seed", "trial", "method", "remedy", "classes", "train_images", "epochs", "best_epoch"]
SHOWN += ["val_accuracy", "accuracy", "class_accuracy", "head_accuracy", "tail_accuracy"]


def all_results(results: pd.DataFrame) -> Iterator[Block]:
    """Show the main columns of `results.csv`."""
    if len(results):
        table = (
            results[SHOWN]
            .dropna(axis=1, how="all")
            .rename(columns=lambda name: name.replace("_", " ").capitalize())
        )
        yield Table(
            "results", "Every cell", "results.csv has these rows with all their settings and metrics.", table
        )


def split_summary(findings: Findings) -> Iterator[Block]:
    """Count each part's images, classes and groups."""
    plan, rows = findings.plan, []
    for part in PARTS:
        images = plan.pool.table[plan.pool.table["split"] == part]
        rows.append(
            (
                part,
                len(images),
                images["label"].nunique(),
                group_keys(images[images["group"] != ""]).nunique(),
            )
        )
    options = ", ".join(
        f"{key} {as_text(value)}" for key, value in asdict(plan.study.split).items() if value is not None
    )
    caption = (
        f"Collection {plan.pool.id}, read as {plan.collection.read_as}; {len(plan.collection.excluded):,} "
        f"images excluded. Split: {options}."
    )
    yield Table(
        "split", "The split", caption, pd.DataFrame(rows, columns=["Part", "Images", "Classes", "Groups"])
    )


def missing_cells(findings: Findings) -> Iterator[Block]:
    """List the cells without a number, and why."""
    plan = findings.plan
    rows = [(str(cell), *status) for cell in plan.cells if (status := plan.status(cell))[0] != "done"]
    for one in findings.finished:
        if one.result["outcome"] == "diverged":
            kept = f"epoch {one.result['best_epoch']} is kept" if one.has_model else "it has no model"
            rows.append(
                (
                    str(one.cell),
                    "diverged",
                    f"the loss was not finite in epoch {one.result['epochs']}; {kept}",
                )
            )
    if rows:
        yield Table(
            "missing-cells",
            "Short, failed, diverged and unfinished cells",
            "",
            pd.DataFrame(rows, columns=["Cell", "Status", "Reason"]),
        )


def to_repeat(findings: Findings) -> Iterator[Block]:
    """List every value that each setting took, and the versions and hardware that ran the trials."""
    values: dict[str, dict[str, None]] = {}
    for one in findings.finished:
        spec, result = one.cell.spec, one.result
        assert spec
        flat = dotted(one.cell.settings) | {
            "model.name": spec.model.name,
            "model.weights": spec.model.weights,
            "seeds": one.cell.seed,
        }
        flat |= {f"version of {name}": version for name, version in result["versions"].items()}
        flat["hardware"] = "{name} ({device}), {workers} × {threads} threads".format(**result["hardware"])
        for key, value in flat.items():
            if value is not None:
                values.setdefault(key, {})[as_text(value)] = None
    if values:
        rows = [(key, ", ".join(taken)) for key, taken in sorted(values.items())]
        yield Table(
            "settings",
            "Settings and versions",
            "Every value that each took. results.csv says which cell had which.",
            pd.DataFrame(rows, columns=["Key", "Values"]),
        )
