"""One update: a batch's pieces go forward and backward, their gradients add up, and the optimizer steps."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch
from timm.optim import RMSpropTF
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from search_spaces.config.settings import OwnLoss, Training
from search_spaces.trials import TrialSpec
from trainables.backbones.timm_backbone import place_on
from trainables.data.augment import ColourTransform
from trainables.data.micro_batches import MicroBatch
from trainables.worker import Worker

AUXILIARY_WEIGHT = 0.4


class Objective(nn.Module):
    """From a piece's bytes to its training loss."""

    def __init__(self, model: nn.Module, loss: nn.Module, colour: ColourTransform, bf16: bool) -> None:
        super().__init__()
        self.model, self.loss, self.colour, self.bf16 = model, loss, colour, bf16

    def forward(self, pixels: torch.Tensor, colour: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        inputs = self.colour(pixels, colour)
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            output = self.model(inputs)
        main, *auxiliary = output if isinstance(output, tuple) else (output,)
        loss = self.loss(main.float(), targets).mean()
        for scores in auxiliary:
            loss = loss + AUXILIARY_WEIGHT * self.loss(scores.float(), targets).mean()
        return loss


def build_optimizer(parameters: list[nn.Parameter], training: Training) -> torch.optim.Optimizer:
    """Decay the weights, but not norms or biases."""
    groups = [
        {"params": [one for one in parameters if one.ndim > 1], "weight_decay": training.weight_decay},
        {"params": [one for one in parameters if one.ndim <= 1], "weight_decay": 0.0},
    ]
    if training.optimizer == "adamw":
        return torch.optim.AdamW(groups, training.lr, betas=(training.momentum, 0.999), fused=True)
    if training.optimizer == "rmsprop":
        return RMSpropTF(groups, training.lr, alpha=0.9, eps=1.0, momentum=training.momentum)
    return torch.optim.SGD(
        groups, training.lr, momentum=training.momentum, nesterov=training.nesterov, fused=True
    )


class Stepper:
    """Holds a model in training, and updates it batch by batch."""

    def __init__(self, spec: TrialSpec, model: nn.Module, loss: nn.Module, worker: Worker) -> None:
        cuda, training = worker.device.type == "cuda", spec.training
        bf16 = (
            cuda and training.precision == "auto" and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        self.spec, self.worker = spec, worker
        self.objective = Objective(model, loss, ColourTransform(spec.model.mean, spec.model.std), bf16)
        place_on(self.objective, worker.device)
        self.parameters = [one for one in self.objective.parameters() if one.requires_grad]
        self.optimizer = build_optimizer(self.parameters, training)
        self._shared = None
        if torch.distributed.is_initialized():
            self._shared = DistributedDataParallel(self.objective, broadcast_buffers=False)
        # A user's loss may keep state in Python, which a replayed graph would not see.
        self._wants_graph = (
            worker.cuda_graphs and cuda and not self._shared and not isinstance(training.loss, OwnLoss)
        )
        self._graph: _Graph | None = None
        self._generator = (
            torch.cuda.default_generators[worker.device.index or 0] if cuda else torch.default_generator
        )

    def update(self, pieces: Iterator[MicroBatch], rate: float) -> torch.Tensor:
        """Take this worker's pieces of one batch, and step. Return their losses, summed over images."""
        total, statistics = torch.zeros((), device=self.worker.device), None
        for piece in pieces:
            order = piece.order
            if not order.first and statistics is None:
                statistics = [buffer.clone() for buffer in self.objective.model.buffers()]
            loss = self._backward(piece)
            total += loss * (len(order.rows) if order.share else 0)
            if order.last:
                break
        if statistics:  # running batch-norm statistics come from each batch's first piece alone
            torch._foreach_copy_(list(self.objective.model.buffers()), statistics)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        if self._graph:
            torch._foreach_zero_(self._graph.gradients)
        else:
            self.optimizer.zero_grad()
        return total

    def _backward(self, piece: MicroBatch) -> torch.Tensor:
        order = piece.order
        inputs = [tensor.to(self.worker.device, non_blocking=True) for tensor in piece[:3]]
        if self._wants_graph and order.first and len(order.rows) == self.spec.training.piece_size:
            self._wants_graph, self._graph = False, _Graph.record(self.objective, self.parameters, inputs)
        # Dropout depends on the piece alone: not on the worker, nor on whether the trial was resumed.
        self._generator.manual_seed(hash((self.spec.seed, order.epoch, order.start)) % 2**32)
        if self._graph and inputs[0].shape == self._graph.inputs[0].shape:
            return self._graph.replay(inputs, order.share)
        with self._shared.no_sync() if self._shared and not order.last else nullcontext():
            loss = (self._shared or self.objective)(*inputs)
            (loss * (order.share * self.worker.world_size)).backward()  # the workers' gradients get averaged
        return loss.detach()

    def share_statistics(self) -> None:
        """Give all workers the batch-norm statistics of the first, which had each batch's first piece."""
        for buffer in self.objective.model.buffers() if self._shared else []:
            torch.distributed.broadcast(buffer, src=0)


class _Graph:
    """A piece's forward and backward pass as one CUDA graph: at 32 images, launching kernels is the cost."""

    def __init__(
        self, objective: Objective, parameters: list[nn.Parameter], inputs: list[torch.Tensor]
    ) -> None:
        self.inputs = [tensor.clone() for tensor in inputs]
        self.share = torch.zeros((), device=inputs[0].device)
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries choose their kernels on a first pass, outside the graph
            objective(*self.inputs).backward()
        torch.cuda.current_stream().wait_stream(stream)
        used = [one for one in parameters if one.grad is not None]
        self.gradients = [one.grad.zero_() for one in used if one.grad is not None]
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            loss = objective(*self.inputs)
            torch._foreach_add_(self.gradients, torch.autograd.grad(loss * self.share, used))
        self.loss = loss.detach()

    @classmethod
    def record(
        cls, objective: Objective, parameters: list[nn.Parameter], inputs: list[torch.Tensor]
    ) -> "_Graph":
        """Record the graph, and leave the model as it was."""
        before = [buffer.clone() for buffer in objective.buffers()]
        graph = cls(objective, parameters, inputs)
        torch._foreach_copy_(list(objective.buffers()), before)
        return graph

    def replay(self, inputs: list[torch.Tensor], share: float) -> torch.Tensor:
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        self.share.fill_(share)
        self.graph.replay()
        return self.loss
