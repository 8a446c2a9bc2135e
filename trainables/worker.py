"""All that a trial knows of where it runs."""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch
import torch.distributed as dist

from storage.machine import keep_freed_memory, usable_cores
from storage.workspace.records import Hardware

# On a CPU, a network with fewer parameters may lose as much to casting as it gains from bf16.
LARGE_NETWORK = 5_000_000

T = TypeVar("T")


def cpu_has_bf16() -> bool:
    """Say whether the processor has bf16 instructions. Without them, bf16 is slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


class GpuUnusable(RuntimeError):
    """Work was given a GPU on which torch cannot compute."""


def cuda_problem(index: int | None = None) -> str | None:
    """Say why torch cannot compute on one GPU, by default the current one. No other GPU is touched.

    Ray also counts Apple's and Intel's GPUs, and torch those for which it has no kernels, so one is run.
    """
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    try:
        torch.ones(1, device="cuda" if index is None else f"cuda:{index}").add(1).item()
    except RuntimeError as error:
        # A GPU that other work has filled is sound. What then runs out of memory says so itself.
        return None if "out of memory" in str(error) else str(error).strip().partition("\n")[0]
    return None


def working_gpu() -> torch.device:
    """Return the current GPU, or raise if torch cannot compute on it."""
    if problem := cuda_problem():
        raise GpuUnusable(f"The GPU cannot be used: {problem}")
    return torch.device("cuda", torch.cuda.current_device())


def best_device() -> torch.device:
    """Return the current GPU, if there is one that torch can use."""
    return torch.device("cpu") if cuda_problem() else working_gpu()


def usual_threads() -> int:
    """torch counts the machine's cores, of which a container may have only a few."""
    return min(torch.get_num_threads(), usable_cores())


@dataclass(frozen=True)
class Worker:
    """One process of a trial. With more than one, the launcher has set up `torch.distributed`."""

    device: torch.device = field(default_factory=best_device)
    threads: int = field(default_factory=usual_threads)
    rank: int = 0
    world_size: int = 1
    cuda_graphs: bool = False
    # Asked between updates. Once it says yes on any worker, the trial writes a checkpoint and pauses.
    is_asked_to_pause: Callable[[], bool] = field(default=lambda: False, compare=False)

    @property
    def loader_processes(self) -> int:
        """Count the processes that prepare images. On a CPU they would only take cores from training."""
        return max(1, self.threads - 1) if self.device.type == "cuda" and hasattr(os, "fork") else 0

    def set_threads(self) -> None:
        """Set torch's number of threads, which an earlier trial in this process may have left otherwise."""
        torch.set_num_threads(self.threads)
        keep_freed_memory()

    def mixed_dtype(self, network: torch.nn.Module, precision: str = "auto") -> torch.dtype | None:
        """Choose the type that a network computes in where it can, or None for fp32 throughout."""
        if precision != "auto":
            return torch.bfloat16 if precision == "bf16" else None
        if self.device.type != "cuda":
            is_large = sum(parameter.numel() for parameter in network.parameters()) >= LARGE_NETWORK
            return torch.bfloat16 if is_large and cpu_has_bf16() else None
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def nearest_dtype(self, precision: str) -> torch.dtype | None:
        """Choose the type that a model was measured in, or fp32 if this device could only emulate that."""
        if self.device.type != "cuda":
            return torch.bfloat16 if precision == "bf16" and cpu_has_bf16() else None
        if precision == "bf16" and torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        return torch.float16 if precision == "fp16" else None

    def shared_dtype(self, network: torch.nn.Module, precision: str) -> torch.dtype | None:
        """Choose a type that all workers can use. They average their gradients as they are, scaled or not."""
        own = self.mixed_dtype(network, precision)
        votes = torch.tensor(
            [own is None, own == torch.bfloat16, self.device.type == "cuda"], dtype=torch.int32
        )
        for_fp32, for_bf16, gpus = self.all_reduce(votes).tolist()
        if for_bf16 == self.world_size or self.world_size == 1:
            return own
        return torch.float16 if gpus == self.world_size and not for_fp32 else None

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over the workers."""
        if self.world_size > 1:
            tensor = tensor.to(self.device)
            dist.all_reduce(tensor)
        return tensor

    def gather(self, own: T) -> list[T]:
        """Give every worker each one's value."""
        values = [own] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, own)
        return values

    def hardware(self, precision: str | None = None, compiled: bool = False) -> Hardware:
        """Describe the hardware, for the result."""
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else platform.machine()
        return Hardware(
            device=self.device.type,
            name=name,
            workers=self.world_size,
            threads=self.threads,
            precision=precision,
            compiled=compiled or None,
        )
