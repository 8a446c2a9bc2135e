"""What the `config.json` of every model folder has, whatever its format."""

from typing import Any

from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath
from storage.workspace.layout import check_format

# One timm model, in timm's own layout.
TIMM_FORMAT = 1
# Trained layers, and apart from them a backbone in its own library's layout.
LAYERED_FORMAT = 2


def preprocessing_config(spec: BackboneSpec) -> dict[str, Any]:
    """Describe a backbone's preprocessing in timm's words."""
    whole_frame = spec.eval_crop == "full"
    return {
        "input_size": [3, spec.image_size, spec.image_size],
        "interpolation": spec.interpolation,
        "crop_pct": 1.0 if whole_frame else spec.eval_crop,
        "crop_mode": "squash" if whole_frame else "center",
        "mean": spec.mean,
        "std": spec.std,
    }


def read_model_config(folder: StoragePath) -> dict[str, Any]:
    """Read a model folder's `config.json`, and refuse a folder that is no model of ours."""
    config = (folder / "config.json").read_json()
    if not (isinstance(config, dict) and "longtail" in config and (folder / "model.safetensors").exists()):
        raise BadInput(
            f"{folder} is not a model folder: give a trial's model/, or what `longtail export` wrote."
        )
    check_format(config["longtail"]["format"], folder, newest=LAYERED_FORMAT)
    return config


def is_layered(config: dict[str, Any]) -> bool:
    """Say whether a model folder keeps its backbone apart from its trained layers."""
    return bool(config["longtail"]["format"] == LAYERED_FORMAT)
