"""DINOv2 (Oquab et al. 2023) in plain torch, for weights that stay as they are.

It is `fit`'s backbone, and importing transformers would take a quarter of a small fit's time. The tensors have the
names that they have in transformers' files.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# The values that this code stands for. transformers itself builds any other DINOv2.
FIXED_SETTINGS = {"model_type": "dinov2", "hidden_act": "gelu", "use_swiglu_ffn": False, "qkv_bias": True}
SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "mlp_ratio", "patch_size", "image_size")


def is_plain_dinov2(config: Mapping[str, Any]) -> bool:
    """Say whether this code can stand for a transformers configuration."""
    has_sizes = all(isinstance(config.get(key), int | float) for key in (*SIZES, "layer_norm_eps"))
    return has_sizes and all(config.get(key) == value for key, value in FIXED_SETTINGS.items())


class Block(nn.Module):
    """Attention and then an MLP, each after a norm and before a learnt scale."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        inner = int(width * config["mlp_ratio"])
        self.heads = config["num_attention_heads"]
        self.norm1 = nn.LayerNorm(width, config["layer_norm_eps"])
        projections = nn.ModuleDict({name: nn.Linear(width, width) for name in ("query", "key", "value")})
        self.attention: Any = nn.ModuleDict(
            {"attention": projections, "output": nn.ModuleDict({"dense": nn.Linear(width, width)})}
        )
        self.layer_scale1 = nn.ParameterDict({"lambda1": torch.ones(width)})
        self.norm2 = nn.LayerNorm(width, config["layer_norm_eps"])
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, inner), "fc2": nn.Linear(inner, width)})
        self.layer_scale2 = nn.ParameterDict({"lambda1": torch.ones(width)})

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        query, key, value = (
            projection(normed).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in self.attention["attention"].values()
        )
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens.addcmul(self.attention["output"]["dense"](attended), self.layer_scale1["lambda1"])
        hidden = functional.gelu(self.mlp["fc1"](self.norm2(tokens)))
        return tokens.addcmul(self.mlp["fc2"](hidden), self.layer_scale2["lambda1"])


class PatchEmbeddings(nn.Module):
    """A class token and a token for each patch, with positions that are resized to the image."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        patch = config["patch_size"]
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.mask_token = nn.Parameter(torch.zeros(1, width), requires_grad=False)  # only pretraining uses it
        self.position_embeddings = nn.Parameter(
            torch.zeros(1, 1 + (config["image_size"] // patch) ** 2, width)
        )
        self.patch_embeddings = nn.ModuleDict({"projection": nn.Conv2d(3, width, patch, stride=patch)})

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patch_embeddings["projection"](pixels)
        table = self.position_embeddings
        side = math.isqrt(table.shape[1] - 1)
        grid = table[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2).float()
        positions = functional.interpolate(grid, patches.shape[2:], mode="bicubic").to(table.dtype)
        first = (self.cls_token + table[:, :1]).expand(pixels.shape[0], 1, -1)
        return torch.cat([first, (patches + positions).flatten(2).transpose(1, 2)], dim=1)


class Dinov2(nn.Module):
    """From normalised pixels to the class token."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.embeddings = PatchEmbeddings(config)
        blocks = nn.Sequential(*(Block(config) for _ in range(config["num_hidden_layers"])))
        self.encoder = nn.ModuleDict({"layer": blocks})
        self.layernorm = nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"])

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layernorm(self.encoder["layer"](self.embeddings(pixels))[:, 0])
