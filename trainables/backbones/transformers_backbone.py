"""Backbones from transformers."""

import inspect
import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import nn

from search_spaces.config.settings import Model
from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath
from trainables.backbones import transformers_encoder
from trainables.backbones.backbone import Backbone, differing_keys
from trainables.backbones.dinov2 import Dinov2, is_plain_dinov2
from trainables.backbones.sources import ModelSource
from trainables.backbones.transformers_encoder import TransformersEncoder, pooling_options
from trainables.backbones.weights import StateDict, write_safetensors

# These keys describe a classifier or a file, and not the encoder.
IRRELEVANT_KEYS = {
    "_name_or_path",
    "architectures",
    "auto_map",
    "id2label",
    "label2id",
    "transformers_version",
}
USUAL_PREPROCESSING: dict[str, Any] = {
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
    "resample": 3,
}
# The first ViTs' files leave out what their processor has by default, and it differs from the later ones'.
VIT_PREPROCESSING: dict[str, Any] = {
    "image_mean": (0.5, 0.5, 0.5),
    "image_std": (0.5, 0.5, 0.5),
    "resample": 2,
}
USUAL_SIZE = 224
CLASS_TOKENS = ("cls_token", "class_embedding")
# Most families have a pooled output or start with a class token. These need more said, which goes into their
# configuration, and so into their trials' ids and their saved models.
FAMILY_SETTINGS: dict[str, dict[str, Any]] = {
    "cvt": {"longtail_pooling": "cls_token_value"},
    "ijepa": {"longtail_pooling": "mean_of_tokens"},
    "poolformer": {"longtail_pooling": "mean_of_map"},
    "pvt_v2": {"longtail_pooling": "mean_of_map"},
    "segformer": {"longtail_pooling": "mean_of_map"},
    "swiftformer": {"longtail_pooling": "mean_of_map"},
    "vit_mae": {"mask_ratio": 0.0},  # it would hide three patches in four, at random, outside training too
}


def describe(model: Model, source: ModelSource, config: dict[str, Any]) -> BackboneSpec:
    """Fill in what the settings leave to the model's configuration and its preprocessor's."""
    usual = USUAL_PREPROCESSING | (VIT_PREPROCESSING if config["model_type"] == "vit" else {})
    preprocessor = usual | (source.read_json("preprocessor_config.json") or {})
    if preprocessor.get("do_flip_channel_order"):
        raise BadInput(
            f"model.name: {source} takes its colours in BGR order, which Longtail does not support."
        )
    config = config | FAMILY_SETTINGS.get(config["model_type"], {})
    normalises = preprocessor.get("do_normalize", True)
    return source.spec(
        model,
        architecture=config["model_type"],
        weights_name=TransformersBackbone.weights_name,
        own_size=_input_size(preprocessor) or config.get("image_size") or USUAL_SIZE,
        library=TransformersBackbone.library,
        config=json.dumps({key: config[key] for key in sorted(config.keys() - IRRELEVANT_KEYS)}),
        args=dict(model.args),
        interpolation=Image.Resampling(preprocessor["resample"]).name.lower(),
        mean=preprocessor["image_mean"] if normalises else (0.0, 0.0, 0.0),
        std=preprocessor["image_std"] if normalises else (1.0, 1.0, 1.0),
    )


def _input_size(preprocessor: dict[str, Any]) -> int | None:
    crop_size = preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None
    size = crop_size or preprocessor.get("size")
    return size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep transformers from drawing progress bars, and from listing the classifier that we leave out."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


class TransformersBackbone(Backbone):
    """Only the architectures that transformers itself holds are built, so a repository's own code never runs."""

    library = "transformers"
    package = "transformers"
    encoder_loader_source = inspect.getsource(transformers_encoder)

    def _class_and_config(self) -> tuple[Any, Any]:
        from transformers import CONFIG_MAPPING, MODEL_MAPPING

        plain = self.config
        if plain["model_type"] not in CONFIG_MAPPING:
            raise BadInput(
                f"model.name: {self.spec.name} is a {plain['model_type']}, which transformers does not know. "
                "It would need the repository's own code, and Longtail runs none."
            )
        config = CONFIG_MAPPING[plain["model_type"]].from_dict(plain)
        config = getattr(config, "vision_config", config)  # of a model like CLIP, only the image tower
        if unknown := [key for key in self.spec.args if not hasattr(config, key)]:
            raise BadInput(f"model.args: the configuration of {self.spec.name} has no {', '.join(unknown)}.")
        config.update(self.spec.args)
        model_class = MODEL_MAPPING.get(type(config), None)
        if getattr(model_class, "main_input_name", None) != "pixel_values":
            raise BadInput(
                f"model.name: {self.spec.name} is a {plain['model_type']}, which does not take images."
            )
        return model_class, config

    def create_encoder(self, weights: StateDict | None = None) -> nn.Module:
        with _quietly():
            model_class, config = self._class_and_config()
            options = pooling_options(model_class, config)
            if weights is None:
                return TransformersEncoder(model_class(config, **options).float())
            model, report = model_class.from_pretrained(
                None,
                config=config,
                # Copies, since transformers would train the very tensors that the next trial starts from.
                state_dict={
                    key: value.clone() for key, value in _resize_position_tables(weights, config).items()
                },
                dtype="float32",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
        missing = [
            key for key in report["missing_keys"] if not key.endswith(("mask_token", "num_batches_tracked"))
        ]
        self.refuse_misfits(sorted([key for key, *_ in report["mismatched_keys"]] + missing))
        return TransformersEncoder(model)

    @property
    def _is_plain_dinov2(self) -> bool:
        return is_plain_dinov2(self.config) and not self.spec.args

    def frozen_encoder(self, weights: StateDict | None) -> nn.Module:
        if self._is_plain_dinov2 and weights is not None:
            with torch.device("meta"):
                encoder = Dinov2(self.config)
            if not differing_keys(weights, encoder.state_dict()):
                encoder.load_state_dict({key: value.float() for key, value in weights.items()}, assign=True)
                return encoder
        return self.create_encoder(weights)

    def encoder_outline(self) -> nn.Module:
        return Dinov2(self.config) if self._is_plain_dinov2 else self.create_encoder()

    def meta_model(self) -> nn.Module:
        if self.config["model_type"] not in FAMILY_SETTINGS and not self._is_plain_dinov2:
            self._check_pooling()
        return super().meta_model()

    def _check_pooling(self) -> None:
        size = self.spec.image_size
        with self.explaining_misfits(), torch.device("meta"):
            encoder: Any = self.create_encoder().eval()
            outputs = encoder.run_model(torch.zeros(1, 3, size, size))
        has_class_token = any(name.endswith(CLASS_TOKENS) for name, _ in encoder.named_parameters())
        if outputs.get("pooler_output") is None and not has_class_token:
            raise BadInput(
                f"model.name: {self.spec.name} has neither a pooled output nor a class token, and Longtail does not "
                f"know how a {self.config['model_type']} sums up an image. Use timm's version of it, if there is one."
            )

    def save_encoder(self, encoder: nn.Module, folder: StoragePath) -> None:
        spec = self.spec
        preprocessor = {
            "image_mean": spec.mean,
            "image_std": spec.std,
            "size": spec.image_size,
            "resample": Image.Resampling[spec.interpolation.upper()].value,
        }
        (folder / "preprocessor_config.json").write_json(preprocessor)
        if isinstance(encoder, Dinov2):
            (folder / "config.json").write_json(self.config | {"architectures": ["Dinov2Model"]})
            write_safetensors(folder / self.weights_name, encoder.state_dict())
            return
        assert isinstance(encoder, TransformersEncoder)
        with tempfile.TemporaryDirectory() as temporary, _quietly():
            state = {key: value.cpu().contiguous() for key, value in encoder.model.state_dict().items()}
            encoder.model.save_pretrained(temporary, state_dict=state)
            for name in ("config.json", self.weights_name):
                (folder / name).write((StoragePath(temporary) / name).read())


def _resize_position_tables(weights: StateDict, config: Any) -> StateDict:
    """Fit the tables of a weights file to the configuration. The model fits them to each input by itself."""
    resized = dict(weights)
    for key, table in weights.items():
        if key.endswith("position_embeddings") and table.ndim == 3 and isinstance(config.image_size, int):
            side = config.image_size // config.patch_size
            given_side = math.isqrt(table.shape[1])
            if given_side != side:
                from timm.layers import resample_abs_pos_embed

                other_tokens = table.shape[1] - given_side**2
                resized[key] = resample_abs_pos_embed(table, [side, side], num_prefix_tokens=other_tokens)
    return resized
