"""A trial's recipe: the built-in parts that its settings ask for, and the user's own."""

import inspect
import random
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from search_spaces.config.references import resolved_args
from search_spaces.config.training import OwnClass, Training
from search_spaces.errors import BadInput
from search_spaces.trials import Reference, TrialSpec
from storage.workspace.records import HistoryRow
from trainables.own_code import find_in_source
from trainables.recipes.cosine import LDAM_SCALE, Cosine
from trainables.recipes.losses import ClassSampling, built_in_loss
from trainables.recipes.mixing import MIXES
from trainables.recipes.rates import LayerRates, OneRate

HOOKS = ("classifier", "sample", "partners", "batch", "loss", "parameter_groups", "optimizer", "step")
# Columns of a history, and what Tune reads in a result
RESERVED_TERMS = {*vars(HistoryRow()), "done", "trial", "stopped_by", "node_id"}
# Gives the value of a file or an experiment among a user's arguments.
Provide = Callable[[Reference], Any]


def has_hook(part: object, hook: str) -> bool:
    """Say whether a part has this method. A layer that it keeps under the same name is none."""
    return callable(getattr(type(part), hook, None))


@cache
def parameters_of(kind: type, hook: str) -> frozenset[str]:
    """Name the parameters of a class's method."""
    return frozenset(inspect.signature(getattr(kind, hook)).parameters)


def call_hook(part: object, hook: str, *arguments: Any, **offered: Any) -> Any:
    """Call a part's method, with those of the `offered` values for which it has a parameter."""
    asked = offered.keys() & parameters_of(type(part), hook)  # type: ignore[arg-type]
    return getattr(part, hook)(*arguments, **{name: offered[name] for name in asked})


def seed_global_generators(seed: int) -> None:
    """Seed what a user's code draws from if it passes no generator."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class Recipe(nn.Module):
    """Parts whose methods are all optional. The last part that has a method gives it, but every `batch` is applied.

    `own` are the user's parts, which come last.
    """

    def __init__(self, built_in: Sequence[object], own: Sequence[object] = ()) -> None:
        super().__init__()
        self.parts = (*built_in, *own)
        self.own = tuple(own)
        self.trained = nn.ModuleList(map(_as_module, self.parts))
        self.views = getattr(own[-1], "views", 1) if own else 1
        if type(self.views) is not int or self.views < 1:
            raise BadInput(
                f"views cannot be {self.views!r}: it is the number of augmented views of each image."
            )

    def giver_of(self, hook: str) -> Any:
        """Return the part that gives a method, if any does."""
        return next((part for part in reversed(self.parts) if has_hook(part, hook)), None)

    def is_own(self, hook: str) -> bool:
        return any(has_hook(part, hook) for part in self.own)

    @property
    def draws_its_own(self) -> bool:
        return self.is_own("sample") or self.is_own("partners")

    def generator(self, *position: int) -> torch.Generator:
        """Seed a generator by a place in the trial."""
        seed = hash(position) % 2**32
        if self.own:
            seed_global_generators(seed)
        # Another seed, or its numbers would repeat those of dropout.
        return torch.Generator().manual_seed(hash((seed, 1)) % 2**32)

    def batch(
        self,
        images: Tensor,
        targets: Tensor,
        epoch: int,
        generator: torch.Generator | None,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        for part in self.parts:
            if has_hook(part, "batch"):
                own_rows = rows if rows is None else rows[: len(images)]
                images, targets = call_hook(part, "batch", images, targets, epoch, generator, rows=own_rows)
        return images, targets

    def loss(
        self, scores: Tensor, targets: Tensor, features: Tensor | None, epoch: int, extras: Mapping[str, Any]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the mean loss, and the means of the other terms that came with it."""
        given = call_hook(self.giver_of("loss"), "loss", scores, targets, features, epoch, **extras)
        if not isinstance(given, Mapping):
            return given.mean(), {}
        if "loss" not in given:
            raise ValueError("a dict from loss needs the entry loss, which is trained on")
        terms = {name: value for name, value in given.items() if name != "loss"}
        for name in terms:
            if not re.fullmatch(r"(?!val_)[\w./-]+", str(name)) or name in RESERVED_TERMS:
                raise ValueError(f"a term of the loss cannot be called {name!r}")
        means = {name: torch.as_tensor(value).detach().float().mean() for name, value in terms.items()}
        return given["loss"].mean(), means


def _as_module(part: object) -> nn.Module:
    """Let the parameters and layers of a plain object train, and move to the device."""
    if isinstance(part, nn.Module):
        return part
    holder = nn.Module()
    for name, value in getattr(part, "__dict__", {}).items():
        if isinstance(value, nn.Parameter | nn.Module):
            setattr(holder, f"own_{name}", value)
    return holder


class OwnLoss(nn.Module):
    """`training.loss`, where it is a user's module from scores and targets to a loss."""

    def __init__(self, module: object) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise BadInput(f"training.loss: {type(module).__name__} must be a torch.nn.Module.")
        self.module = module

    def loss(self, scores: Tensor, targets: Tensor, features: Tensor | None, epoch: int) -> Tensor:
        return self.module(scores, targets)


def build_recipe(
    spec: TrialSpec, counts: np.ndarray, provide: Provide, cosine_scale: float = LDAM_SCALE
) -> Recipe:
    """Build the recipe of a trial whose classes have these counts, in label order."""
    training = spec.training

    def build(own: OwnClass, source: str | None) -> Any:
        args = resolved_args(own.args, lambda kind, target: provide(spec.reference(kind, target)))
        return find_in_source(source or "", own.file, own.class_name)(torch.tensor(counts.tolist()), **args)

    if training.own_classes:
        seed_global_generators(spec.seed)
    own = []
    if isinstance(training.loss, OwnClass):
        own.append(OwnLoss(build(training.loss, spec.loss_source)))
    if training.recipe:
        own.append(build(training.recipe, spec.recipe_source))
    return Recipe(_built_in_parts(training, counts, spec.seed, cosine_scale), own)


def _built_in_parts(training: Training, counts: np.ndarray, seed: int, cosine_scale: float) -> list[object]:
    has_several_rates = training.classifier_lr or training.layer_decay < 1
    parts: list[object] = [
        ClassSampling(training.sampling, seed),
        built_in_loss(counts, training, cosine_scale),
        LayerRates(training) if has_several_rates else OneRate(),
    ]
    if training.classifier == "cosine":
        parts.append(Cosine())
    if training.mix:
        parts.append(MIXES[training.mix.kind](counts, training))
    return parts
