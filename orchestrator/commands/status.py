"""`longtail status`: progress, from the workspace alone."""

import json
from collections import Counter
from typing import Any

from orchestrator.console import show, show_table
from search_spaces.config.study import Study
from storage.fs.lock import holder
from storage.workspace.layout import Workspace


def read_status(workspace: Workspace) -> dict[str, Any]:
    """Describe the cells of the latest run as they stand now."""
    record = workspace.cells.read_json() or {"trials": 0, "cells": [], "searches": []}
    results, begun = workspace.results(), set(workspace.trial_ids())
    for cell in record["cells"]:
        if cell["status"] == "short":
            continue
        folder, result, remedy = (
            workspace.trial(cell["trial"]),
            results.get(cell["trial"], {}),
            cell["settings"]["remedy"],
        )
        trained = result.get("outcome", "pruned") != "pruned"
        fitted = folder.fitted(remedy) if "accuracy" in result and remedy != "none" else result
        cause = folder.failure() if folder.id in begun else None
        status = "done" if trained and fitted else "failed" if cause else "todo"
        steps = result.get("epochs") or (
            len(folder.history()) if folder.id in begun and not trained else None
        )
        cell |= {
            "status": status,
            "reason": cause,
            "epochs": steps,
            "val_accuracy": (fitted or {}).get("val_accuracy"),
        }
    for search in record["searches"]:
        search["done"] = sum(id in results for id in search["trials"])
    counts = Counter(cell["status"] for cell in record["cells"])
    return {
        "running": holder(workspace.place),
        **{name: counts[name] for name in ("done", "todo", "failed", "short")},
        **record,
    }


def show_status(study: Study, as_json: bool) -> None:
    """Print the progress."""
    status = read_status(Workspace.open(study.workspace))
    if as_json:
        return show(json.dumps(status))
    keys = ["experiment", "at", "seed", "trial", "status", "epochs", "val_accuracy"]
    show_table(
        ["experiment", "grid", *keys[2:-1], "validation"],
        [[cell.get(key) for key in keys] for cell in status["cells"]],
    )
    for cell in status["cells"]:
        if cell["reason"]:
            show(f"{cell['experiment']} {cell['at']}".strip() + f" is {cell['status']}: {cell['reason']}")
    for search in status["searches"]:
        show(
            f"Search in {search['experiment']}: {search['done']} of "
            f"{len(search['trials']) + search['to_propose']} candidates done."
        )
    if status["cells"]:
        show(
            "\nCells of the latest run: {done} done, {todo} to do, {failed} failed, {short} short.".format(
                **status
            )
        )
    elif not status["running"]:
        return show(f"Nothing has run in {study.workspace} yet.")
    return show(f"A run is going on: {status['running']}." if status["running"] else "No run is going on.")
