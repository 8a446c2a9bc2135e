"""Backbones from open_clip: the image tower of a CLIP model, with its projection."""

import json
import math
from typing import Any

from torch import nn

from search_spaces.config.settings import Model
from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath
from trainables.backbones.backbone import Backbone, differing_keys
from trainables.backbones.sources import ModelSource
from trainables.backbones.weights import StateDict, write_safetensors

TOWER_PREFIX = "visual."
# open_clip builds no model without a text tower, so it gets the smallest.
EMPTY_TEXT_TOWER = {"context_length": 1, "vocab_size": 1, "width": 1, "heads": 1, "layers": 1}
USUAL_PREPROCESSING = {
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "std": (0.26862954, 0.26130258, 0.27577711),
    "interpolation": "bicubic",
}
USUAL_SIZE = 224

ENCODER_LOADER_SOURCE = """\
def load_encoder(folder):
    import open_clip

    return open_clip.create_model(f"local-dir:{folder}").visual
"""


def describe(model: Model, source: ModelSource, config: dict[str, Any]) -> BackboneSpec:
    """Fill in what the settings leave to `open_clip_config.json`."""
    model_config = config.get("model_cfg", {})
    if not {"embed_dim", "vision_cfg"} <= model_config.keys():
        raise BadInput(f"model.name: the open_clip_config.json of {source} describes no image tower.")
    tower = {
        key: model_config[key] for key in ("embed_dim", "vision_cfg", "quick_gelu") if key in model_config
    }
    preprocessing = USUAL_PREPROCESSING | config.get("preprocess_cfg", {})
    own_size = tower["vision_cfg"].get("image_size", USUAL_SIZE)
    return source.spec(
        model,
        architecture="clip",
        weights_name=OpenClipBackbone.weights_name,
        own_size=own_size if isinstance(own_size, int) else min(own_size),
        library=OpenClipBackbone.library,
        config=json.dumps(tower, sort_keys=True),
        args=dict(model.args),
        interpolation=preprocessing["interpolation"],
        mean=preprocessing["mean"],
        std=preprocessing["std"],
    )


class OpenClipBackbone(Backbone):
    """The text tower is never built, read or saved."""

    library = "open_clip"
    package = "open_clip_torch"
    weights_name = "open_clip_model.safetensors"
    encoder_loader_source = ENCODER_LOADER_SOURCE

    def _model_config(self) -> dict[str, Any]:
        config = self.config
        vision = config["vision_cfg"] | self.spec.args | {"image_size": self.spec.image_size}
        if vision.get("timm_model_name"):
            vision["timm_model_pretrained"] = False
        return config | {"vision_cfg": vision, "text_cfg": EMPTY_TEXT_TOWER}

    def _create_model(self) -> Any:
        import open_clip

        return open_clip.CLIP(**self._model_config())

    def create_encoder(self, weights: StateDict | None = None) -> nn.Module:
        model = self._create_model()
        tower: nn.Module = model.visual
        if weights is not None:
            given = self._tower_weights(weights, model)
            self.refuse_misfits(differing_keys(given, tower.state_dict()))
            tower.load_state_dict(given, strict=False)
        return tower

    def _tower_weights(self, weights: StateDict, model: Any) -> StateDict:
        """Pick the image tower's tensors, with position tables of the size that it now has."""
        from timm.layers import resample_abs_pos_embed

        given = {
            key.removeprefix(TOWER_PREFIX): value
            for key, value in weights.items()
            if key.startswith(TOWER_PREFIX)
        }
        for key, wanted in model.visual.state_dict().items():
            is_table = key.endswith(("positional_embedding", "pos_embed"))
            if is_table and key in given and given[key].shape[-2] != wanted.shape[-2]:
                side = math.isqrt(wanted.shape[-2])
                table = given[key].float().reshape(1, *given[key].shape[-2:])
                table = resample_abs_pos_embed(
                    table, [side, side], num_prefix_tokens=wanted.shape[-2] - side**2
                )
                given[key] = table.reshape(*wanted.shape[:-1], -1)
        return given

    def save_encoder(self, encoder: nn.Module, folder: StoragePath) -> None:
        spec = self.spec
        preprocessing = {"mean": spec.mean, "std": spec.std, "interpolation": spec.interpolation}
        config = {"model_cfg": self._model_config(), "preprocess_cfg": preprocessing}
        (folder / "open_clip_config.json").write_json(config)
        model = self._create_model()
        model.visual = encoder
        write_safetensors(folder / self.weights_name, model.state_dict())
