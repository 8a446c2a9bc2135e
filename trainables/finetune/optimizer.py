"""The optimizer, its learning-rate schedule, and the moving average of the weights."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from search_spaces.config.clashes import OPTIMIZER_KEYS
from search_spaces.config.training import Training
from trainables.recipes.recipe import Recipe, call_hook

Group = dict[str, Any]


def parameter_groups(network: nn.Module, recipe: Recipe) -> list[Group]:
    """Ask the recipe for its groups, add its own parameters, and freeze whatever is in none."""
    groups = [_as_group(given) for given in recipe.giver_of("parameter_groups").parameter_groups(network)]
    listed = {parameter for group in groups for parameter in group["params"]}
    for parameter in set(network.parameters()) - listed:
        parameter.requires_grad_(False)
    own = [parameter for parameter in recipe.parameters() if parameter not in listed]
    if groups and groups[-1].keys() == {"params"}:
        groups[-1]["params"] += own
    else:
        groups.append({"params": own})
    return [group | {"params": [each for each in group["params"] if each.requires_grad]} for group in groups]


def _as_group(given: Mapping[str, Any] | Tensor) -> Group:
    group = dict(given) if isinstance(given, Mapping) else {"params": given}
    return group | {
        "params": [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    }


def _split_by_decay(groups: Iterable[Group], of_weights: Group, of_others: Group) -> list[Group]:
    """Part each group's weights from its norms and biases. A group's own `weight_decay` applies to all of it."""
    halves: list[Group] = []
    for group in groups:
        weights = [parameter for parameter in group["params"] if parameter.ndim > 1]
        norms_and_biases = [parameter for parameter in group["params"] if parameter.ndim <= 1]
        halves += [of_weights | group | {"params": weights}, of_others | group | {"params": norms_and_biases}]
    return halves


def own_optimizer(recipe: Recipe, groups: list[Group], training: Training) -> torch.optim.Optimizer:
    """Let the user's recipe build it. Its own rate and decay hold, so layers' rates become shares of that rate."""
    halves = _split_by_decay(groups, {}, {} if training.decay_all else {"weight_decay": 0.0})
    for half in halves:
        if "lr" in half and not recipe.is_own("parameter_groups"):
            half["lr_scale"] = half.pop("lr") / training.lr
    offered = {key: getattr(training, key) for key in OPTIMIZER_KEYS}
    optimizer = call_hook(
        recipe.giver_of("optimizer"), "optimizer", [half for half in halves if half["params"]], **offered
    )
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must return a torch.optim.Optimizer, and not {type(optimizer).__name__}")
    for group in optimizer.param_groups:
        group["lr"] *= group.pop("lr_scale", 1)
    return optimizer


def build_optimizer(groups: Iterable[Group], training: Training) -> torch.optim.Optimizer:
    """Decay the weights, and norms and biases only if asked to."""
    decay = training.weight_decay
    halves = _split_by_decay(groups, {"weight_decay": decay}, {"weight_decay": decay * training.decay_all})
    if training.optimizer == "adamw":
        return torch.optim.AdamW(halves, training.lr, betas=(training.momentum, 0.999), fused=True)
    if training.optimizer == "rmsprop":
        from timm.optim import RMSpropTF

        return RMSpropTF(halves, training.lr, alpha=0.9, eps=1.0, momentum=training.momentum)
    optimizer = torch.optim.SGD(
        halves, training.lr, momentum=training.momentum, nesterov=training.nesterov, fused=True
    )
    for half in optimizer.param_groups:
        # Fused SGD leaves its momentum uninitialised if the first step is skipped, as it often is under fp16.
        for parameter in half["params"] if half["momentum"] else ():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def learning_rate(training: Training, iteration: int, per_epoch: int) -> float:
    """Return the rate of an update, counted from 0 over the whole trial."""
    scaled = training.lr * training.batch_size / (training.reference_batch or training.batch_size)
    first_rate = 0.0 if training.warmup == "from_zero" else training.lr
    warms_up = training.warmup != "none" and scaled > first_rate
    warmup = training.warmup_epochs * per_epoch if warms_up else 0
    if iteration < warmup:
        climbed = 0 if training.warmup == "constant" else iteration / warmup
        return first_rate + climbed * (scaled - first_rate)
    schedule = training.schedule
    epochs_done = iteration // per_epoch
    if schedule.kind == "cosine":
        progress = (iteration - warmup) / (training.max_epochs * per_epoch - warmup)
        return scaled * (1 + math.cos(math.pi * progress)) / 2
    if schedule.kind == "constant":
        return scaled
    assert schedule.factor is not None, "settings are resolved before a trial starts"
    if schedule.kind == "step":
        return scaled * schedule.factor ** sum(epochs_done >= milestone for milestone in schedule.milestones)
    return scaled * schedule.factor ** (epochs_done // schedule.every)


class MovingAverage:
    """Averages some tensors of a network, which it keeps referring to."""

    def __init__(self, tensors: list[Tensor], decay: float) -> None:
        self._tensors = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
        self._decay = decay
        self.averages = [tensor.clone() for tensor in self._tensors]
        self.updates = 0

    def update(self) -> None:
        self.updates += 1
        # As in TensorFlow, the first updates count for more, or a short trial would keep its starting weights.
        decay = min(self._decay, (1 + self.updates) / (10 + self.updates))
        torch._foreach_lerp_(self.averages, self._tensors, 1 - decay)

    def put_into_network(self) -> None:
        torch._foreach_copy_(self._tensors, self.averages)
