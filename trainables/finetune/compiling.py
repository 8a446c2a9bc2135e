"""Faster steps: `torch.compile` where a trial is long enough, and CUDA graphs."""

import shutil

import torch
from torch import Tensor, nn

from search_spaces.config.training import Training
from trainables.worker import Worker

# A core takes at least a quarter of an hour over this many images, and compiling saves about a third of that.
IMAGES_PER_THREAD = 250_000


def is_worth_compiling(training: Training, images: int, epoch: int, worker: Worker) -> bool:
    """Say whether a stage's epoch is compiled, which changes its rounding.

    So this goes by no timing, and by the trial's length only where that decides its updates anyway.
    """
    if worker.device.type != "cpu" or worker.world_size > 1 or not shutil.which("g++"):
        return False
    # One that has come this far is taken to run on for four times as long.
    epochs = training.max_epochs if training.schedule.kind == "cosine" else 4 * (epoch - 1)
    return images * epochs >= IMAGES_PER_THREAD * worker.threads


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


class CudaGraphStep:
    """Records the pass for inputs of one shape, and leaves the network as it was."""

    def __init__(self, objective: nn.Module, parameters: list[nn.Parameter], inputs: list[Tensor]) -> None:
        buffers_before = [buffer.clone() for buffer in objective.buffers()]
        self._inputs = [tensor.clone() for tensor in inputs]
        self._share_of_batch = torch.zeros((), device=inputs[0].device)
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries choose their kernels on a first pass, outside the graph
            objective(*self._inputs).backward()
        torch.cuda.current_stream().wait_stream(stream)
        used = [parameter for parameter in parameters if parameter.grad is not None]
        self._gradients = [parameter.grad for parameter in used if parameter.grad is not None]
        self.zero_gradients()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            loss = objective(*self._inputs)
            torch._foreach_add_(self._gradients, torch.autograd.grad(loss * self._share_of_batch, used))
        self._loss: Tensor = loss.detach()
        torch._foreach_copy_(list(objective.buffers()), buffers_before)

    def replay(self, inputs: list[Tensor], share_of_batch: float) -> Tensor:
        """Add these inputs' gradients, and return their loss."""
        for recorded, tensor in zip(self._inputs, inputs, strict=True):
            recorded.copy_(tensor)
        self._share_of_batch.fill_(share_of_batch)
        self._graph.replay()
        return self._loss

    def zero_gradients(self) -> None:
        """Zero the gradients in place, since the graph writes to these very tensors."""
        torch._foreach_zero_(self._gradients)
