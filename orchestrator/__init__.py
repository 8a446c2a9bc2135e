"""From a study to its report: planning, execution, analysis and the commands. `api` has what notebooks call."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from orchestrator.packages import import_own_packages

if TYPE_CHECKING:
    from orchestrator.api import (
        BadInput,
        audit,
        evaluate,
        export,
        fit,
        load_model,
        load_study,
        plan,
        predict,
        results,
        review,
        run,
        scores,
        select,
        sweep,
        table,
        tally,
    )

__all__ = [
    "BadInput",
    "audit",
    "evaluate",
    "export",
    "fit",
    "load_model",
    "load_study",
    "plan",
    "predict",
    "results",
    "review",
    "run",
    "scores",
    "select",
    "sweep",
    "table",
    "tally",
]

# torch reads this as it loads. Its idle threads would otherwise spin for milliseconds, and where another process
# shares the cores, take the time of the very thread that they wait for.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
import_own_packages()


def __getattr__(name: str) -> Any:
    # On first use, so that `longtail --help` does not wait for pandas.
    if name in __all__:
        return getattr(importlib.import_module("orchestrator.api"), name)
    raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
