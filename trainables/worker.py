"""All that a trial knows of where it runs, and of what may end it early."""

import platform
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist


def best_device() -> torch.device:
    """Return the current GPU, if there is one."""
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


@dataclass(frozen=True)
class Worker:
    """One process of a trial. With more than one, the launcher has set up `torch.distributed`."""

    device: torch.device = field(default_factory=best_device)
    threads: int = field(default_factory=torch.get_num_threads)
    rank: int = 0
    world_size: int = 1
    cuda_graphs: bool = False

    @property
    def loaders(self) -> int:
        """Count the processes that prepare images. On a CPU they would only take cores from training."""
        return max(1, self.threads - 1) if self.device.type == "cuda" else 0

    def prepare(self, reduced_precision: bool = False) -> None:
        """Set torch's process-wide switches, which an earlier trial in this process may have left otherwise."""
        torch.set_num_threads(self.threads if self.device.type == "cpu" else 1)
        torch.backends.cudnn.allow_tf32 = reduced_precision

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over the workers."""
        if self.world_size > 1:
            tensor = tensor.to(self.device)
            dist.all_reduce(tensor)
        return tensor

    def agree(self, value: bool) -> bool:
        """Give every worker the first one's answer."""
        return bool(self.total(torch.tensor(int(value and self.rank == 0))))

    def hardware(self) -> dict[str, Any]:
        """Describe the hardware, for the result."""
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else platform.machine()
        return {"device": self.device.type, "name": name, "workers": self.world_size, "threads": self.threads}
