"""One update: a batch's micro-batches go forward and backward, their gradients add up, and the optimizer steps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from search_spaces.trials import TrialSpec
from trainables.backbones.backbone import ENCODER_PREFIX
from trainables.backbones.classifier import move_to
from trainables.backbones.weights import StateDict
from trainables.data.augment import ColourTransform
from trainables.data.micro_batches import MicroBatch
from trainables.finetune.compiling import CompiledNetwork, CudaGraphStep
from trainables.finetune.folding import folded_batch_norm
from trainables.finetune.networks import layers_with_statistics
from trainables.finetune.objective import Objective
from trainables.finetune.optimizer import MovingAverage, build_optimizer, own_optimizer, parameter_groups
from trainables.recipes.recipe import Recipe
from trainables.worker import Worker


class TermSums:
    """Adds up the terms of a recipe's loss over a worker's images, on the device."""

    def __init__(self, saved: Iterable[Mapping[str, tuple[float, int]]] = ()) -> None:
        self._sums: dict[str, Any] = defaultdict(float)
        self._images: Counter[str] = Counter()
        for part in saved:
            for name, (total, images) in part.items():
                self._sums[name] += total
                self._images[name] += images

    def add(self, means: Mapping[str, Tensor], images: int) -> None:
        for name, mean in means.items() if images else ():
            self._sums[name] = self._sums[name] + mean.double() * images
            self._images[name] += images

    def saved(self) -> dict[str, tuple[float, int]]:
        return {name: (float(total), self._images[name]) for name, total in self._sums.items()}

    def means(self) -> dict[str, float]:
        return {name: total / images for name, (total, images) in self.saved().items()}


class Stepper:
    """Holds a network in training, and updates it batch by batch."""

    def __init__(self, spec: TrialSpec, network: Any, recipe: Recipe, worker: Worker) -> None:
        self.spec = spec
        self.worker = worker
        self.network = network
        self.recipe = recipe
        self.compiled = False
        training = spec.training
        on_gpu = worker.device.type == "cuda"
        dtype = worker.shared_dtype(network, training.precision)
        if dtype == torch.float16 and recipe.is_own("step"):  # it would see gradients that are scaled
            dtype = None
        self.objective = Objective(network, recipe, ColourTransform(spec.model.mean, spec.model.std), dtype)
        self.terms = TermSums()
        # Modes are set once, so that what the recipe puts in eval mode stays so.
        own_layers = network.get_classifier().modules() if recipe.is_own("classifier") else ()
        kept_in_eval = [layer for layer in own_layers if not layer.training]
        network.train()
        self.frozen_layers = layers_with_statistics(network) if training.batch_norm == "frozen" else []
        for layer in self.frozen_layers + kept_in_eval:
            layer.eval()
        # Small gradients vanish in fp16 unless the loss is scaled up. bf16 has the range of fp32.
        self.scaler = torch.amp.GradScaler(worker.device.type, enabled=dtype == torch.float16)
        move_to(self.objective, worker.device)
        groups = parameter_groups(network, recipe)
        is_own = recipe.is_own("optimizer")
        self.optimizer = (
            own_optimizer(recipe, groups, training) if is_own else build_optimizer(groups, training)
        )
        self.own_share_of_rate = self.optimizer.defaults.get("lr", training.lr) / training.lr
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

    def compile(self) -> None:
        """Train a compiled form of the network from now on."""
        usual_size = (self.spec.training.piece_size or 0) * self.recipe.views
        self.objective.trained = CompiledNetwork(self.network, usual_size)
        self.compiled = True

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
    def keeping_modes(self) -> Iterator[None]:
        """Put each layer back in the mode that it had."""
        modes = [(module, module.training) for module in self.network.modules()]
        yield
        for module, mode in modes:
            module.training = mode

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
        for group, share in zip(self.optimizer.param_groups, self._shares_of_rate, strict=True):
            group["lr"] = share * lr
        if self.recipe.is_own("step"):
            total_loss = self._own_step(list(_one_batch(micro_batches)))
        else:
            total_loss = self._compute_gradients(_one_batch(micro_batches), is_first_pass=True)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if self.average:
            self.average.update()
        if self.graph:
            self.graph.zero_gradients()
        else:
            self.optimizer.zero_grad()
        return total_loss

    def _own_step(self, batch: list[MicroBatch]) -> Tensor:
        """Give the recipe a closure that sees the same crops, mixtures and dropout at each call."""
        images = sum(len(each.order.rows) for each in batch if each.order.share_of_batch)
        share = sum(each.order.share_of_batch for each in batch)
        totals: list[Tensor] = []

        @torch.enable_grad()
        def closure() -> Tensor:
            self.optimizer.zero_grad()
            totals.append(self._compute_gradients(batch, is_first_pass=not totals))
            return self.worker.all_reduce(totals[-1] * (share / max(images, 1)))

        self.recipe.giver_of("step").step(self.optimizer, closure)
        if not totals:
            raise ValueError("step must call closure(), which computes the gradients")
        return totals[0]

    def _compute_gradients(self, batch: Iterable[MicroBatch], is_first_pass: bool) -> Tensor:
        total_loss = torch.zeros((), device=self.worker.device)
        # Running batch-norm statistics come from the first pass over each batch's first micro-batch alone.
        buffers: list[Tensor] = []
        kept_statistics = None
        for micro_batch in batch:
            order = micro_batch.order
            if not (order.is_first and is_first_pass) and kept_statistics is None:
                buffers = self._buffers_that_change()
                kept_statistics = [buffer.clone() for buffer in buffers]
            counted_images = len(order.rows) if order.share_of_batch else 0
            total_loss += self._forward_and_backward(micro_batch) * counted_images
            self.terms.add(self.objective.terms, counted_images * is_first_pass)
        if kept_statistics:
            torch._foreach_copy_(buffers, kept_statistics)
        if clip_norm := self.spec.training.clip_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.parameters, clip_norm, foreach=True)
        return total_loss

    def _buffers_that_change(self) -> list[Tensor]:
        frozen = {layer for layer in self.frozen_layers if not layer.training}
        layers = (layer for layer in self.network.modules() if layer not in frozen)
        return [buffer for layer in layers for buffer in layer.buffers(recurse=False)]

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
        with (
            self.ddp.no_sync() if self.ddp and not order.is_last else nullcontext(),
            # Around the backward pass too, in which activation checkpointing repeats the forward one.
            nullcontext() if self.compiled else folded_batch_norm(self.network, self.worker.device),
        ):
            rows = torch.tensor(order.loaded_rows, device=self.worker.device) if self.recipe.own else None
            loss = (self.ddp or self.objective)(*inputs, order.epoch, generator, rows)
            weight = order.share_of_batch * self.worker.world_size  # DDP averages the workers' gradients
            self.scaler.scale(loss * weight).backward()
        return loss.detach()

    def broadcast_batch_norm_statistics(self) -> None:
        """Give all workers the statistics of the first, which had each batch's first micro-batch."""
        if self.ddp:
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, src=0)


def _one_batch(micro_batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
    for micro_batch in micro_batches:
        yield micro_batch
        if micro_batch.order.is_last:
            return
