"""The files that make an exported folder an MLflow model too."""

import importlib
import inspect
import json
import platform
from collections.abc import Mapping

import yaml

from orchestrator.rendering import render
from search_spaces.hashing import fingerprint
from storage.fs.paths import StoragePath
from trainables.backbones import network
from trainables.backbones.backbone import Backbone
from trainables.backbones.model_config import is_layered, read_model_config
from trainables.inference import triage

# MLflow passes on only the `params` that a model declares.
PARAMS = [
    {"name": "triage", "type": "boolean", "default": False, "shape": None},
    {"name": "classes", "type": "string", "default": [], "shape": [-1]},
    {"name": "frequencies", "type": "double", "default": [], "shape": [-1]},
]


def write_mlflow_files(folder: StoragePath, backbone: Backbone, versions: Mapping[str, str]) -> None:
    """Write a loader that carries our image decoding and our layers, and so needs no Longtail."""
    has_layers = is_layered(read_model_config(folder))
    loader = render(
        "mlflow_loader.py.j2",
        decoding=inspect.getsource(importlib.import_module("storage.images")),
        layers=inspect.getsource(network) if has_layers else None,
        triage=inspect.getsource(triage),
        encoder_loader=backbone.encoder_loader_source,
    )
    (folder / "classifier.py").write(loader)
    # MLflow imports the module by name, so exports with different loaders must not share one.
    module = f"longtail_model_{fingerprint(loader)[:8]}"

    (folder / f"code/{module}.py").write(loader)

    public_versions = {
        name: versions[name].partition("+")[0] for name in ("torch", backbone.package, "pillow")
    }
    requirements = [f"{name}>={version}" for name, version in public_versions.items()] + ["mlflow", "pandas"]
    (folder / "requirements.txt").write("\n".join(requirements) + "\n")
    python = platform.python_version()
    python_env = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / "python_env.yaml").write(yaml.safe_dump(python_env))
    flavor = {
        "loader_module": module,
        "code": "code",
        "data": ".",
        "python_version": python,
        "env": {"virtualenv": "python_env.yaml"},
    }
    signature = {"inputs": None, "outputs": None, "params": json.dumps(PARAMS)}
    (folder / "MLmodel").write(
        yaml.safe_dump({"flavors": {"python_function": flavor}, "signature": signature})
    )
