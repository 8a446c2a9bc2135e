"""One update: a batch's micro-batches go forward and backward, their gradients add up, and the optimizer steps."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from search_spaces.trials import TrialSpec
from trainables.backbones.backbone import ENCODER_PREFIX
from trainables.backbones.classifier import move_to
from trainables.backbones.weights import StateDict
from trainables.data.augment import ColourTransform
from trainables.data.micro_batches import MicroBatch
from trainables.finetune.compiling import CompiledNetwork, CudaGraphStep
from trainables.finetune.networks import layers_with_statistics
from trainables.finetune.optimizer import MovingAverage, build_optimizer, parameter_groups
from trainables.precision import training_precision
from trainables.recipes.recipe import Recipe
from trainables.worker import Worker

AUXILIARY_LOSS_WEIGHT = 0.4


class Objective(nn.Module):
    """`trained` is the network, or a compiled form of it."""

    def __init__(
        self, trained: nn.Module, recipe: Recipe, colour: ColourTransform, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.trained = trained
        self.recipe = recipe
        self.colour = colour
        self.dtype = dtype
        self.frozen_layers: list[nn.Module] = []
        self._features: list[Tensor] = []

    def train(self, mode: bool = True) -> "Objective":
        super().train(mode)
        for layer in self.frozen_layers:
            layer.eval()
        return self

    def forward(
        self,
        pixels: Tensor,
        jitter: Tensor,
        targets: Tensor,
        epoch: int = 1,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        inputs, targets = self.recipe.batch(self.colour(pixels, jitter), targets, epoch, generator)
        with self._keeping_features(), training_precision(inputs, self.dtype):
            output = self.trained(inputs)
        features = self._features.pop().flatten(1).float() if self._features else None
        scores, *auxiliary_scores = output if isinstance(output, tuple) else (output,)
        loss = self.recipe.loss(scores.float(), targets, features, epoch)
        for auxiliary in auxiliary_scores:
            loss = loss + AUXILIARY_LOSS_WEIGHT * self.recipe.loss(
                auxiliary.float(), targets, features, epoch
            )
        return loss

    @contextmanager
    def _keeping_features(self) -> Iterator[None]:
        """Note what enters the classifier. Only a user's loss asks for that."""
        if not self.recipe.is_own("loss"):
            yield
            return
        network: Any = self.trained
        with network.get_classifier().register_forward_pre_hook(self._keep_features):
            yield

    def _keep_features(self, classifier: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._features.append(inputs[0])


class Stepper:
    """Holds a network in training, and updates it batch by batch."""

    def __init__(
        self, spec: TrialSpec, network: Any, recipe: Recipe, worker: Worker, compiled: bool = False
    ) -> None:
        self.spec = spec
        self.worker = worker
        self.network = network
        self.recipe = recipe
        self.compiled = compiled
        training = spec.training
        on_gpu = worker.device.type == "cuda"
        dtype = worker.shared_dtype(network, training.precision)
        trained = CompiledNetwork(network, training.piece_size) if compiled else network
        self.objective = Objective(trained, recipe, ColourTransform(spec.model.mean, spec.model.std), dtype)
        if training.batch_norm == "frozen":
            self.objective.frozen_layers = layers_with_statistics(network)
        # Small gradients vanish in fp16 unless the loss is scaled up. bf16 has the range of fp32.
        self.scaler = torch.amp.GradScaler(worker.device.type, enabled=dtype == torch.float16)
        move_to(self.objective, worker.device)
        self.optimizer = build_optimizer(parameter_groups(network, recipe), training)
        self.parameters = [
            parameter for group in self.optimizer.param_groups for parameter in group["params"]
        ]
        self._shares_of_rate = [group["lr"] / training.lr for group in self.optimizer.param_groups]
        self.average = (
            MovingAverage(list(self.trained_state().values()), training.ema) if training.ema else None
        )
        self.ddp: DistributedDataParallel | None = None
        if torch.distributed.is_initialized():
            self.ddp = DistributedDataParallel(
                self.objective, broadcast_buffers=False, find_unused_parameters=bool(training.recipe)
            )
        self.graph: CudaGraphStep | None = None
        # A replayed graph would miss whatever Python decides anew at each step.
        is_always_alike = not (recipe.own or training.mix or training.reweight_from)
        can_replay = on_gpu and self.ddp is None and is_always_alike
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

    @property
    def keeps_weights_as_trained(self) -> bool:
        return not (self.average or self.recipe.giver_of("fold_into"))

    @contextmanager
    def weights_to_keep(self) -> Iterator[None]:
        """Give the network, for a while, its averaged weights or the scales that a classifier stage has learnt."""
        if self.keeps_weights_as_trained:
            yield
            return
        as_trained = {key: value.clone() for key, value in self.trained_state().items()}
        if self.average:
            self.average.put_into_network()
        if part := self.recipe.giver_of("fold_into"):
            part.fold_into(self.network.get_classifier())
        yield
        self.load_trained_state(as_trained)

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
        for group, share in zip(self.optimizer.param_groups, self._shares_of_rate, strict=True):
            group["lr"] = share * lr
        if clip_norm := self.spec.training.clip_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.parameters, clip_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.average:
            self.average.update()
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
        # Dropout and mixing depend on the position alone: not on the worker, nor on whether the trial was resumed.
        position = (self.spec.seed, order.epoch, order.start)
        generator = self.recipe.generator(*position)
        self._generator.manual_seed(hash(position) % 2**32)
        if self.graph and has_usual_size:
            return self.graph.replay(inputs, order.share_of_batch)
        with self.ddp.no_sync() if self.ddp and not order.is_last else nullcontext():
            loss = (self.ddp or self.objective)(*inputs, order.epoch, generator)
            weight = order.share_of_batch * self.worker.world_size  # DDP averages the workers' gradients
            self.scaler.scale(loss * weight).backward()
        return loss.detach()

    def broadcast_batch_norm_statistics(self) -> None:
        """Give all workers the statistics of the first, which had each batch's first micro-batch."""
        if self.ddp:
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, src=0)
