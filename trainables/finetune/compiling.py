"""Compiling a network for training, where the trial is long enough to repay the minute that it takes."""

import shutil

import torch
from torch import Tensor, nn

from search_spaces.config.training import Training
from trainables.worker import Worker

# A core takes at least a quarter of an hour over this many images, and compiling saves about a third of that.
IMAGES_PER_THREAD = 250_000


def is_worth_compiling(training: Training, images: int, worker: Worker) -> bool:
    """Go by the settings and not by a timing, so that a resumed trial decides as it did before."""
    if worker.device.type != "cpu" or worker.world_size > 1 or not shutil.which("g++"):
        return False
    sure_epochs = min(training.max_epochs, training.patience or training.max_epochs)
    return images * sure_epochs >= IMAGES_PER_THREAD * worker.threads


class CompiledNetwork(nn.Module):
    """Compiles for one size of micro-batch. An epoch's last one, of another size, is not worth a second minute."""

    def __init__(self, network: nn.Module, usual_size: int | None) -> None:
        super().__init__()
        self.network = network
        self._usual_size = usual_size
        self._compiled_forward = torch.compile(network.forward, dynamic=False)

    def get_classifier(self) -> nn.Module:
        return self.network.get_classifier()  # type: ignore[operator]

    def forward(self, inputs: Tensor) -> Tensor:
        if len(inputs) != self._usual_size:
            return self.network(inputs)
        with torch._dynamo.config.patch(suppress_errors=True):  # what cannot be compiled runs as it is
            return self._compiled_forward(inputs)
