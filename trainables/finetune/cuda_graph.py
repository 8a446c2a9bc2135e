"""A forward and backward pass as one CUDA graph: at 32 images, launching kernels is most of the cost."""

import torch
from torch import Tensor, nn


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
