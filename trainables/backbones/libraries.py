"""From a name, a spec or a saved folder to the library that can load it."""

from search_spaces.config.settings import Model
from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath
from storage.workspace.layout import check_format
from trainables.backbones import timm_backbone, timm_files
from trainables.backbones.backbone import Backbone, LoadedModel


def describe_backbone(model: Model, for_training: bool) -> BackboneSpec:
    """Fill in what the settings leave to the library. `model.weights`, if it is a file, is absolute by now."""
    return timm_backbone.describe(model, for_training)


def open_backbone(spec: BackboneSpec) -> Backbone:
    """Return the backbone that a spec stands for."""
    return timm_backbone.TimmBackbone(spec)


def load_model(folder: StoragePath) -> LoadedModel:
    """Read a model folder, from any store."""
    config = (folder / "config.json").read_json()
    is_ours = isinstance(config, dict) and "longtail" in config
    if not is_ours or not (folder / "model.safetensors").exists():
        raise BadInput(
            f"{folder} is not a model folder: give a trial's model/, or what `longtail export` wrote."
        )
    check_format(config["longtail"]["format"], folder)
    return timm_files.load(folder, config)


def load_pretrained_model(name: str, nearby_names: list[str]) -> LoadedModel:
    """Load a published model with its own classifier. If there is none, suggest one of the nearby names."""
    return timm_backbone.load_pretrained(name, nearby_names)
