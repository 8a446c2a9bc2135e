"""A transformers model as an encoder. An exported model carries a copy of this file."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


def pooling_options(model_class: Any, config: Any) -> dict[str, bool]:
    """Leave out a ViT's dense pooling layer. Its classifier never used it, so most checkpoints have none."""
    with torch.device("meta"):
        pooler = getattr(model_class(config), "pooler", None)
    return {"add_pooling_layer": False} if hasattr(pooler, "dense") else {}


class TransformersEncoder(nn.Module):
    """Gives one vector for each image, pooled as the classifier of the model's family pools it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._can_interpolate = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        for name, parameter in model.named_parameters():
            if name.endswith("mask_token"):  # only pretraining uses it, and it would never get a gradient
                parameter.requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.run_model(pixels)
        pooling = getattr(self.model.config, "longtail_pooling", None)
        if pooling == "mean_of_tokens":
            return output.last_hidden_state.mean(dim=1)
        if pooling == "mean_of_map":
            return output.last_hidden_state.mean(dim=(2, 3))
        if pooling:
            return output[pooling].flatten(1)
        if output.get("pooler_output") is None:
            return output.last_hidden_state[:, 0]
        return output.pooler_output.flatten(1)

    def run_model(self, pixels: Tensor) -> Any:
        """Return all the model's outputs."""
        options: dict[str, Any] = {"interpolate_pos_encoding": True} if self._can_interpolate else {}
        if self.model.config.model_type == "vit_mae":
            # It shuffles its patches by this noise, even when it masks none.
            patches = (pixels.shape[-1] // self.model.config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=pixels.device).expand(len(pixels), patches)
        return self.model(pixel_values=pixels, return_dict=True, **options)


def load_encoder(folder: str) -> nn.Module:
    """Load an exported model's `backbone` folder."""
    from transformers import MODEL_MAPPING, AutoConfig

    config = AutoConfig.from_pretrained(folder)
    model_class: Any = MODEL_MAPPING[type(config)]
    options = pooling_options(model_class, config)
    return TransformersEncoder(model_class.from_pretrained(folder, use_kernels=False, **options))
