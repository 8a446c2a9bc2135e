"""How a trial's workers talk to each other: by NCCL, unless one of them has a GPU that torch cannot use."""

from dataclasses import replace
from typing import Any

from ray.train.torch import TorchConfig

from trainables.worker import cuda_works

TorchBackend: Any = TorchConfig().backend_cls


class _Backend(TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if backend_config.backend == "nccl" and not all(worker_group.execute(cuda_works)):
            backend_config = replace(backend_config, backend="gloo")
        super().on_start(worker_group, backend_config)


class BackendByDevice(TorchConfig):
    """Leaves the choice until the workers are there, since their machines may not be up when the trial is made."""

    @property
    def backend_cls(self) -> type:
        return _Backend
