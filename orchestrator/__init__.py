"""From a study to its report: planning, execution, analysis and the commands. `api` has what notebooks call."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.api import (
        BadInput,
        audit,
        fit,
        load_study,
        plan,
        predict,
        results,
        review,
        run,
        select,
        sweep,
    )

__all__ = [
    "BadInput",
    "audit",
    "fit",
    "load_study",
    "plan",
    "predict",
    "results",
    "review",
    "run",
    "select",
    "sweep",
]


# An empty file in each of our packages, which tells it from a user's package of the same name.
MARKER_FILE = "longtail.marker"


def _import_own_package(name: str) -> None:
    """Import our package of this name, even if a user's `storage.py` comes earlier on the path."""
    imported_from = getattr(sys.modules.get(name), "__path__", [])
    if any(Path(folder, MARKER_FILE).exists() for folder in imported_from):
        return
    roots = [str(Path(__file__).parents[1]), *sys.path]
    root = next(root for root in roots if Path(root, name, MARKER_FILE).exists())
    spec = importlib.machinery.PathFinder.find_spec(name, [root])
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)


_import_own_package("search_spaces")
_import_own_package("storage")
_import_own_package("trainables")


def __getattr__(name: str) -> Any:
    # On first use, so that `longtail --help` does not wait for pandas.
    if name in __all__:
        return getattr(importlib.import_module("orchestrator.api"), name)
    raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
