"""The command line, Ray, MLflow's live mirror and the report. For notebooks: load_study, plan, run, results."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.api import BadInput, load_study, plan, results, run

__all__ = ["BadInput", "load_study", "plan", "results", "run"]


def _claim(name: str, telltale: str) -> None:
    """Import our own package of this name, even if a user's `storage.py` comes earlier on the path."""
    loaded = getattr(sys.modules.get(name), "__path__", [])
    if any(Path(folder, telltale).exists() for folder in loaded):
        return
    root = next(
        root for root in [str(Path(__file__).parents[1]), *sys.path] if Path(root, name, telltale).exists()
    )
    spec = importlib.machinery.PathFinder.find_spec(name, [str(root)])
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


_claim("search_spaces", "holdout.py")
_claim("storage", "packs.py")
_claim("trainables", "svm_solver.py")


def __getattr__(name: str) -> Any:
    # On first use, so that `longtail --help` does not wait for pandas.
    if name in __all__:
        return getattr(importlib.import_module("orchestrator.api"), name)
    raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
