"""A network made of an encoder from any library, and the layers that Longtail trains on it or in it.

An exported model carries a copy of this file, so it imports nothing of Longtail's.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# What timm, transformers and open_clip call the norm before a transformer block's MLP.
MLP_NORM_NAMES = ("norm2", "layernorm_after", "layer_norm2", "ln_2")
# How many orientations of an image each value of `model.views` stands for
VIEWS = {"one": 1, "mirror": 2, "turns": 8}


def transformer_blocks(encoder: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """List an encoder's transformer blocks, each with the norm before its MLP."""
    blocks = []
    for module in encoder.modules():
        children = dict(module.named_children())
        norms = [children[name] for name in MLP_NORM_NAMES if name in children]
        if norms and "mlp" in children and not isinstance(norms[0], nn.BatchNorm2d | nn.Identity):
            blocks.append((module, norms[0]))
    return blocks


def to_unit_length(features: Tensor, centre: Tensor, layer_widths: Sequence[int] = ()) -> Tensor:
    """Centre features, and scale each row to length 1. With `layer_widths`, scale each layer's part of it."""
    if not layer_widths:
        return functional.normalize(features - centre, dim=1)
    parts = (features - centre).split(list(layer_widths), dim=1)
    return torch.cat([functional.normalize(part, dim=1) for part in parts], dim=1)


def features_by_depth(encoder: Any, pixels: Tensor) -> list[Tensor]:
    """Sum up an encoder's activations at up to four depths, in one pass. Its usual features come last."""
    blocks = [block for block, _ in transformer_blocks(encoder)]
    stages = [module for module in encoder.modules() if type(module).__name__.endswith("Stage")]
    if not (blocks or stages):
        stages = [encoder.get_submodule(stage["module"]) for stage in getattr(encoder, "feature_info", [])]
    tapped = (
        list(dict.fromkeys(blocks[len(blocks) * part // 4 - 1] for part in range(1, 5)))
        if blocks
        else stages[-4:-1]
    )
    inside = {module for block in blocks for module in block.modules()}
    last_norms = [
        module for module in encoder.modules() if isinstance(module, nn.LayerNorm) and module not in inside
    ]
    found: list[Tensor] = []

    def sum_up(module: nn.Module, inputs: Any, output: Any) -> None:
        values = output[0] if isinstance(output, tuple) else output
        if not blocks:
            found.append(values.float().flatten(2).mean(dim=2))
            return
        tokens = values.flatten(1, -2)
        fitting = [norm for norm in last_norms if norm.normalized_shape == tokens.shape[-1:]]
        tokens = (
            fitting[-1](tokens) if fitting else functional.layer_norm(tokens, tokens.shape[-1:])
        ).float()
        patches = tokens[:, 1:]
        mean = patches.mean(dim=1)
        deviation = (patches - mean[:, None]).square().mean(dim=1).sqrt()  # `std` is far slower on a CPU
        found.extend([mean, deviation] + ([] if module is blocks[-1] else [tokens[:, 0]]))

    hooks = [module.register_forward_hook(sum_up) for module in tapped]
    try:
        usual = encoder(pixels)
    finally:
        for hook in hooks:
            hook.remove()
    return [*found, usual.float()]


def pooled_features(encoder: nn.Module, pixels: Tensor, at_depths: bool, views: int) -> Tensor:
    """Give an encoder's features, of the last layer or of several depths, averaged over an image's orientations."""
    found = []
    for view in range(views):
        turned = pixels.rot90(view // 2, (2, 3)) if view > 1 else pixels
        seen = turned.flip(3) if view % 2 else turned
        found.append(torch.cat(features_by_depth(encoder, seen), dim=1) if at_depths else encoder(seen))
    return found[0] if views == 1 else torch.stack(found).float().mean(dim=0)


class BlockAdapter(nn.Module):
    """A bottleneck beside one block's MLP (LIFT, Shi et al. 2024). It starts by adding nothing."""

    def __init__(self, block: nn.Module, mlp_norm: Any, width: int) -> None:
        super().__init__()
        channels = mlp_norm.weight.numel()
        self.norm = nn.LayerNorm(channels)
        self.down = nn.Linear(channels, width)
        self.up = nn.Linear(width, channels)
        self.scale = nn.Parameter(torch.ones(1))
        nn.init.kaiming_normal_(self.down.weight)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)
        # Hooks leave the block itself as its library made it.
        self._mlp_inputs: list[Tensor] = []
        mlp_norm.register_forward_pre_hook(self._keep_input)
        block.register_forward_hook(self._add_to_output)

    def forward(self, tokens: Tensor) -> Tensor:
        # LIFT's rate suits tokens of about unit size. DINOv2's are 25 times smaller, and one step would swamp them.
        token_size = tokens.detach().std(dim=-1, keepdim=True).clamp(max=1)
        return token_size * self.scale * self.up(self.down(self.norm(tokens)).relu())

    def _keep_input(self, norm: nn.Module, inputs: tuple[Tensor]) -> None:
        self._mlp_inputs[:] = inputs[:1]

    def _add_to_output(self, block: nn.Module, inputs: Any, output: Any) -> Any:
        addition = self(self._mlp_inputs.pop())
        if isinstance(output, tuple):
            return (output[0] + addition.reshape_as(output[0]), *output[1:])
        return output + addition.reshape_as(output)


class EncoderNetwork(nn.Module):
    """From normalised pixels to scores. With a `centre`, the classifier sees centred features of unit length.

    A finished model may have a user's `own_classifier`, whose scores the linear `classifier` then only calibrates.
    """

    centre: Tensor | None

    def __init__(
        self,
        encoder: nn.Module,
        classifier: nn.Module,
        centre: Tensor | None = None,
        adapter_width: int | None = None,
        layer_widths: Sequence[int] = (),
        views: int = 1,
        own_classifier: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.layer_widths = tuple(layer_widths)
        self.views = views
        self.encoder = encoder
        self.own_classifier = own_classifier
        self.classifier = classifier
        self.register_buffer("centre", centre)
        self.adapters = nn.ModuleList()
        if adapter_width:
            for block, mlp_norm in transformer_blocks(encoder):
                self.adapters.append(BlockAdapter(block, mlp_norm, adapter_width))

    @classmethod
    def from_trained_layers(
        cls,
        encoder: nn.Module,
        layers: Mapping[str, Tensor],
        views: int = 1,
        own_classifier: nn.Module | None = None,
    ) -> "EncoderNetwork":
        """Build a network from an encoder, and the tensors of a model folder's `model.safetensors`."""
        classes, width = layers["classifier.weight"].shape
        first_adapter = layers.get("adapters.0.down.weight")
        adapter_width = None if first_adapter is None else len(first_adapter)
        layers = dict(layers)
        layer_widths = layers.pop("layer_widths", torch.empty(0)).tolist()
        classifier = nn.Linear(width, classes)
        network = cls(
            encoder, classifier, layers.get("centre"), adapter_width, layer_widths, views, own_classifier
        )
        network.load_state_dict({**encoder.state_dict(prefix="encoder."), **layers})
        return network.eval()

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def features(self, pixels: Tensor) -> Tensor:
        features = pooled_features(
            self.encoder, pixels, bool(self.layer_widths), 1 if self.training else self.views
        )
        if self.own_classifier is None:
            return features
        with torch.autocast(features.device.type, enabled=False):
            return self.own_classifier(features.float())

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.features(pixels)
        if self.centre is not None:
            features = to_unit_length(features, self.centre, self.layer_widths)
        return self.classifier(features)

    def train(self, mode: bool = True) -> "EncoderNetwork":
        super().train(mode)
        if self.adapters:  # a frozen encoder has no dropout, and its statistics stay as they are
            self.encoder.eval()
        return self
