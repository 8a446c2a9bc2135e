"""Running a network in mixed precision. `dtype` is bf16 or fp16, and None means plain fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm

from trainables.backbones.classifier import main_scores

PRECISION_NAMES = {None: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
# In pixels. Plain attention keeps a matrix of tokens by tokens for each head and image.
LARGEST_FOR_PLAIN_ATTENTION = 256


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Compute in `dtype` where that is safe. Casts are not cached, since a CUDA graph could not replay that."""
    return torch.autocast(
        device.type, dtype or torch.bfloat16, enabled=dtype is not None, cache_enabled=False
    )


@contextmanager
def fast_kernels(device: torch.device, enabled: bool) -> Iterator[None]:
    """Switch a GPU's TF32 and cuDNN's autotuner on or off for a while. The linear solvers must not inherit them."""
    if device.type != "cuda":
        yield
        return
    cudnn = torch.backends.cudnn
    # Reading `allow_tf32` raises once anyone has set `fp32_precision`. The other way round is safe.
    switches: list[Any] = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    benchmark, precisions = cudnn.benchmark, [switch.fp32_precision for switch in switches]
    cudnn.benchmark = enabled
    for switch in switches:
        switch.fp32_precision = "tf32" if enabled else "ieee"
    try:
        yield
    finally:
        cudnn.benchmark = benchmark
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision


@contextmanager
def training_precision(inputs: Tensor, dtype: torch.dtype | None) -> Iterator[None]:
    """Run a forward pass of training in mixed precision."""
    is_bf16_on_cpu = inputs.device.type == "cpu" and dtype == torch.bfloat16
    if not is_bf16_on_cpu or inputs.shape[-1] > LARGEST_FOR_PLAIN_ATTENTION:
        with autocast(inputs.device, dtype):
            yield
        return
    # On a CPU, the backward pass of fused attention in bf16 takes longer than all of a transformer's linear layers.
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with autocast(inputs.device, dtype), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


class Inference:
    """Gives an encoder's features as fp32, with the weights that it has now."""

    def __init__(self, encoder: nn.Module, dtype: torch.dtype | None) -> None:
        self._encoder = encoder.eval()
        self._dtype = dtype
        # On a CPU, casting the weights once and keeping all activations in bf16 is much faster than autocast alone.
        self._cast_weights = {
            f"{name}.{key}".lstrip("."): parameter.detach().to(dtype)
            for name, layer in encoder.named_modules()
            if dtype == torch.bfloat16 and not isinstance(layer, _BatchNorm) and "own_classifier" not in name
            for key, parameter in layer.named_parameters(recurse=False)
            if parameter.device.type == "cpu" and parameter.is_floating_point()
        }

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> Tensor:
        if self._dtype is not None:
            with fast_kernels(inputs.device, True), autocast(inputs.device, self._dtype):
                outputs = main_scores(
                    functional_call(self._encoder, self._cast_weights, inputs, tie_weights=False)
                ).float()
            if self._dtype != torch.float16 or outputs.isfinite().all():  # fp16 can overflow
                return outputs
        with fast_kernels(inputs.device, False):
            return main_scores(self._encoder(inputs))
