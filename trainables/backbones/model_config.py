"""What the `config.json` of every model folder has, whatever its format."""

from contextlib import suppress
from typing import Any

from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from storage.fs.paths import MAKE_IT_AGAIN, DamagedFile, StoragePath
from storage.workspace.layout import check_format

# One timm model, in timm's own layout.
TIMM_FORMAT = 1
# Trained layers, and apart from them a backbone in its own library's layout.
LAYERED_FORMAT = 2
# The same, with what earlier releases could not run: several depths or views, or a user's own code.
EXTENDED_FORMAT = 3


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
    file = folder / "config.json"
    config = file.read_json(MAKE_IT_AGAIN)
    if not (isinstance(config, dict) and "longtail" in config):
        raise BadInput(
            f"{folder} is not a model folder, since it has no config.json of Longtail's. Give a trial's model/, or "
            "what `longtail export` wrote."
        )
    with file.parsing():
        check_format(config["longtail"]["format"], folder, newest=EXTENDED_FORMAT)
        _check_keys(config)
    if not (folder / "model.safetensors").exists():
        raise DamagedFile.missing(folder / "model.safetensors")
    return config


def _check_keys(config: dict[str, Any]) -> None:
    own_keys = ("backbone", "backbone_folder") if is_layered(config) else ("architecture", "model_args")
    for key in ("label_names", "num_classes", "pretrained_cfg", *own_keys):
        if key not in config:
            raise ValueError(f"it has no {key}")
    names = config["label_names"]
    if len(names) != config["num_classes"] or not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"label_names must have a name for each of the model's {config['num_classes']} classes"
        )


def is_layered(config: dict[str, Any]) -> bool:
    """Say whether a model folder keeps its backbone apart from its trained layers."""
    return bool(config["longtail"]["format"] >= LAYERED_FORMAT)


def classes_beside(weights_file: str | None) -> list[str]:
    """Name the classes of a weights file, if a `config.json` beside it does."""
    with suppress(DamagedFile):
        config = (StoragePath(weights_file).parent / "config.json").read_json() if weights_file else None
        if isinstance(config, dict):
            return list(config.get("label_names") or [])
    return []
