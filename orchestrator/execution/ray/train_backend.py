"""Ray Train's torch backend, with workers that write a checkpoint on SIGTERM."""

from typing import Any

from ray.train.torch import TorchConfig

from orchestrator.execution.ray.attempts import pause_on_sigterm

TorchBackend: Any = TorchConfig().backend_cls


class _Backend(TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(pause_on_sigterm)  # training runs in another thread, which cannot set a handler
        super().on_start(worker_group, backend_config)


class PausingTorchConfig(TorchConfig):
    """Chooses that backend."""

    @property
    def backend_cls(self) -> type:
        return _Backend
