"""The files with which an exported folder runs without Longtail: its loaders, and those of an MLflow model."""

import inspect
import json
import platform
from collections.abc import Mapping
from typing import Any

import yaml

from orchestrator.rendering import render
from search_spaces.hashing import fingerprint
from storage import runtime
from storage.fs.paths import StoragePath
from trainables.backbones import network
from trainables.backbones.backbone import Backbone
from trainables.backbones.model_config import is_layered, read_model_config
from trainables.inference.onnx_file import ONNX_LOADER


def write_onnx_loader(folder: StoragePath) -> None:
    """Write a loader that needs no torch."""
    (folder / ONNX_LOADER).write(render("onnx_loader.py.j2", runtime=inspect.getsource(runtime)))


def write_mlflow_files(folder: StoragePath, backbone: Backbone, versions: Mapping[str, str]) -> None:
    """Write a loader that carries our image decoding and our layers, and so needs no Longtail."""
    has_layers = is_layered(read_model_config(folder))
    loader = render(
        "mlflow_loader.py.j2",
        runtime=inspect.getsource(runtime),
        layers=inspect.getsource(network) if has_layers else None,
        encoder_loader=backbone.encoder_loader_source,
    )
    (folder / "classifier.py").write(loader)
    # MLflow imports the module by name, so exports with different loaders must not share one.
    module = f"longtail_model_{fingerprint(loader)[:8]}"
    (folder / f"code/{module}.py").write(loader)

    requirements = [
        f"{name}>={versions[name].partition('+')[0]}" for name in ("torch", backbone.package, "pillow")
    ]
    (folder / "requirements.txt").write("\n".join([*requirements, "mlflow>=3", "pandas"]) + "\n")
    python = platform.python_version()
    python_env = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / "python_env.yaml").write(yaml.safe_dump(python_env))
    flavor = {
        "loader_module": module,
        "code": "code",
        "data": ".",
        "config": {"allow_paths": False},  # MLflow passes on only the keys that are here
        "python_version": python,
        "env": {"virtualenv": "python_env.yaml"},
    }
    description = {
        "flavors": {"python_function": flavor},
        "signature": _signature((folder / runtime.TRIAGE_FILE).read_json()),
        # The model checks its own input. MLflow would first make a table of it, which an image's pixels do not survive.
        "is_signature_from_type_hint": True,
    }
    (folder / "MLmodel").write(yaml.safe_dump(description))


def _signature(thresholds: Mapping[str, Any] | None) -> dict[str, str]:
    outputs = [
        {"name": "predicted", "type": "string", "required": True},
        {"name": "probability", "type": "double", "required": True},
    ]
    if thresholds:
        names = ["decision", "candidates", *(["rank", "taxon"] if thresholds["ranks"] else [])]
        outputs += [{"name": name, "type": "string", "required": False} for name in names]
    # MLflow passes on only the `params` that a model declares.
    params = [
        {"name": "triage", "type": "boolean", "default": bool(thresholds), "shape": None},
        {"name": "classes", "type": "string", "default": [], "shape": [-1]},
        {"name": "frequencies", "type": "double", "default": [], "shape": [-1]},
    ]
    inputs = [{"name": "image", "type": "binary", "required": True}]
    return {"inputs": json.dumps(inputs), "outputs": json.dumps(outputs), "params": json.dumps(params)}
