"""Running a network in mixed precision. `dtype` is bf16 or fp16, and None means plain fp32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainables.backbones.classifier import main_scores

PRECISION_NAMES = {None: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Compute in `dtype` where that is safe. Casts are not cached, since a CUDA graph could not replay that."""
    return torch.autocast(
        device.type, dtype or torch.bfloat16, enabled=dtype is not None, cache_enabled=False
    )


@contextmanager
def fast_kernels(enabled: bool) -> Iterator[None]:
    """Switch TF32 and cuDNN's autotuner on or off for a while. The linear solvers must not inherit them."""
    cudnn = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    before = (cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32)
    cudnn.benchmark = cudnn.allow_tf32 = matmul.allow_tf32 = enabled
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = before


@torch.no_grad()
def infer(network: nn.Module, inputs: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Return an encoder's features, as fp32."""
    if dtype is None:
        with fast_kernels(False):
            return main_scores(network(inputs))
    with fast_kernels(True), autocast(inputs.device, dtype):
        outputs = main_scores(network(inputs)).float()
    has_overflowed = dtype == torch.float16 and not outputs.isfinite().all()
    return infer(network, inputs, None) if has_overflowed else outputs
