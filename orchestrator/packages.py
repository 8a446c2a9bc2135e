"""Longtail's four packages have everyday names, and a user may have a `storage.py` of their own."""

import importlib.util
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

PACKAGES = ("orchestrator", "search_spaces", "storage", "trainables")
# An empty file in each of our packages, which tells it from a user's package of the same name.
MARKER_FILE = "longtail.marker"


def own_folder(package: str) -> Path:
    """Find one of our packages, whatever else has its name."""
    if package == "orchestrator":
        return Path(__file__).parent
    roots = [str(Path(__file__).parents[1]), *sys.path]
    return next(Path(root, package) for root in roots if Path(root, package, MARKER_FILE).exists())


def _is_ours(module: ModuleType) -> bool:
    return any(Path(folder, MARKER_FILE).exists() for folder in getattr(module, "__path__", []))


def import_own_packages() -> None:
    """Import our packages, whatever comes first on the path, and leave alone a namesake that the user has imported.

    Python looks for `storage.fs.paths` in `storage.fs` once that is imported, and never asks `storage` again. So
    the user's `storage` gives up its name only while we import what lies directly in ours.
    """
    missing = [name for name in PACKAGES[1:] if name not in sys.modules or not _is_ours(sys.modules[name])]
    theirs = {name: sys.modules[name] for name in missing if name in sys.modules}
    try:
        for name in missing:
            spec = importlib.util.spec_from_file_location(name, own_folder(name) / "__init__.py")
            assert spec
            sys.modules[name] = importlib.util.module_from_spec(spec)
        for name in theirs:
            _import_parts(name)
    finally:
        sys.modules.update(theirs)


def _import_parts(package: str) -> None:
    for part in pkgutil.iter_modules([str(own_folder(package))]):
        module = importlib.import_module(f"{package}.{part.name}")
        if not Path(str(module.__file__)).is_relative_to(own_folder(package)):
            raise ImportError(f"Longtail has a module {module.__name__} too. Rename {module.__file__}.")
