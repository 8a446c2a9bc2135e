"""One update: a batch's micro-batches go forward and backward, their gradients add up, and the optimizer steps."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from search_spaces.config.settings import OwnLoss, Training
from search_spaces.trials import TrialSpec
from trainables.backbones.backbone import ENCODER_PREFIX
from trainables.backbones.classifier import move_to
from trainables.backbones.weights import StateDict
from trainables.data.augment import ColourTransform
from trainables.data.micro_batches import MicroBatch
from trainables.finetune.batch_norm import layers_with_statistics
from trainables.finetune.compiling import CompiledNetwork
from trainables.finetune.cuda_graph import CudaGraphStep
from trainables.precision import autocast
from trainables.worker import Worker

AUXILIARY_LOSS_WEIGHT = 0.4


class Objective(nn.Module):
    """From a micro-batch's bytes to its training loss."""

    def __init__(
        self, network: nn.Module, loss: nn.Module, colour: ColourTransform, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.network = network
        self.loss = loss
        self.colour = colour
        self.dtype = dtype
        self.frozen_layers: list[nn.Module] = []

    def train(self, mode: bool = True) -> "Objective":
        super().train(mode)
        for layer in self.frozen_layers:
            layer.eval()
        return self

    def forward(self, pixels: Tensor, jitter: Tensor, targets: Tensor) -> Tensor:
        inputs = self.colour(pixels, jitter)
        with autocast(pixels.device, self.dtype):
            output = self.network(inputs)
        logits, *auxiliary_logits = output if isinstance(output, tuple) else (output,)
        loss = self.loss(logits.float(), targets).mean()
        for auxiliary in auxiliary_logits:
            loss = loss + AUXILIARY_LOSS_WEIGHT * self.loss(auxiliary.float(), targets).mean()
        return loss


def build_optimizer(parameters: list[nn.Parameter], training: Training) -> torch.optim.Optimizer:
    """Decay the weights, and norms and biases only if asked to."""
    weights = [parameter for parameter in parameters if parameter.ndim > 1]
    norms_and_biases = [parameter for parameter in parameters if parameter.ndim <= 1]
    groups = [
        {"params": weights, "weight_decay": training.weight_decay},
        {"params": norms_and_biases, "weight_decay": training.weight_decay if training.decay_all else 0.0},
    ]
    if training.optimizer == "adamw":
        return torch.optim.AdamW(groups, training.lr, betas=(training.momentum, 0.999), fused=True)
    if training.optimizer == "rmsprop":
        from timm.optim import RMSpropTF

        return RMSpropTF(groups, training.lr, alpha=0.9, eps=1.0, momentum=training.momentum)
    optimizer = torch.optim.SGD(
        groups, training.lr, momentum=training.momentum, nesterov=training.nesterov, fused=True
    )
    if training.momentum:
        # Fused SGD leaves its momentum uninitialised if the first step is skipped, as it often is under fp16.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


class Stepper:
    """Holds a network in training, and updates it batch by batch."""

    def __init__(
        self, spec: TrialSpec, network: nn.Module, loss: nn.Module, worker: Worker, compiled: bool = False
    ) -> None:
        self.spec = spec
        self.worker = worker
        self.network = network
        training = spec.training
        on_gpu = worker.device.type == "cuda"
        dtype = worker.shared_dtype(network, training.precision)
        self.compiled = compiled
        trained = CompiledNetwork(network, training.piece_size) if compiled else network
        self.objective = Objective(trained, loss, ColourTransform(spec.model.mean, spec.model.std), dtype)
        if training.batch_norm == "frozen":
            self.objective.frozen_layers = layers_with_statistics(network)
        # Small gradients vanish in fp16 unless the loss is scaled up. bf16 has the range of fp32.
        self.scaler = torch.amp.GradScaler(worker.device.type, enabled=dtype == torch.float16)
        move_to(self.objective, worker.device)
        self.parameters = [parameter for parameter in self.objective.parameters() if parameter.requires_grad]
        self.optimizer = build_optimizer(self.parameters, training)
        self.ddp: DistributedDataParallel | None = None
        if torch.distributed.is_initialized():
            self.ddp = DistributedDataParallel(self.objective, broadcast_buffers=False)
        self.graph: CudaGraphStep | None = None
        # A user's loss may keep state in Python, which a replayed graph would not see.
        can_replay = on_gpu and self.ddp is None and not isinstance(training.loss, OwnLoss)
        self._wants_graph = worker.cuda_graphs and can_replay and not self.scaler.is_enabled()
        self._generator = (
            torch.cuda.default_generators[worker.device.index or 0] if on_gpu else torch.default_generator
        )

    def trained_state(self) -> StateDict:
        """Return the weights that training changes."""
        state = dict(self.network.state_dict())
        if self.spec.method_info.freezes_backbone:
            return {key: value for key, value in state.items() if not key.startswith(ENCODER_PREFIX)}
        return state

    def load_trained_state(self, state: StateDict) -> None:
        self.network.load_state_dict(self.network.state_dict() | state)

    def update(self, micro_batches: Iterator[MicroBatch], lr: float) -> Tensor:
        """Take this worker's micro-batches of one batch, and step. Return their losses, summed over images."""
        total_loss = torch.zeros((), device=self.worker.device)
        # Running batch-norm statistics come from each batch's first micro-batch alone.
        kept_statistics = None
        for micro_batch in micro_batches:
            order = micro_batch.order
            if not order.is_first and kept_statistics is None:
                kept_statistics = [buffer.clone() for buffer in self.network.buffers()]
            counted_images = len(order.rows) if order.share_of_batch else 0
            total_loss += self._forward_and_backward(micro_batch) * counted_images
            if order.is_last:
                break
        if kept_statistics:
            torch._foreach_copy_(list(self.network.buffers()), kept_statistics)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if clip_norm := self.spec.training.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, clip_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.graph:
            self.graph.zero_gradients()
        else:
            self.optimizer.zero_grad()
        return total_loss

    def _forward_and_backward(self, micro_batch: MicroBatch) -> Tensor:
        order = micro_batch.order
        tensors = (micro_batch.pixels, micro_batch.jitter, micro_batch.targets)
        inputs = [tensor.to(self.worker.device, non_blocking=True) for tensor in tensors]
        has_usual_size = len(order.rows) == self.spec.training.piece_size
        if self._wants_graph and self.graph is None and order.is_first and has_usual_size:
            self.graph = CudaGraphStep(self.objective, self.parameters, inputs)
        # Dropout depends on the position alone: not on the worker, nor on whether the trial was resumed.
        self._generator.manual_seed(hash((self.spec.seed, order.epoch, order.start)) % 2**32)
        if self.graph and has_usual_size:
            return self.graph.replay(inputs, order.share_of_batch)
        with self.ddp.no_sync() if self.ddp and not order.is_last else nullcontext():
            loss = (self.ddp or self.objective)(*inputs)
            weight = order.share_of_batch * self.worker.world_size  # DDP averages the workers' gradients
            self.scaler.scale(loss * weight).backward()
        return loss.detach()

    def broadcast_batch_norm_statistics(self) -> None:
        """Give all workers the statistics of the first, which had each batch's first micro-batch."""
        if self.ddp:
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, src=0)
