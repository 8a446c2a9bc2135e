"""Trying a user's loss or recipe on a few made-up images, so that a slip in it costs no GPU time."""

import inspect
import re
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from search_spaces.config.clashes import OPTIMIZER_KEYS
from search_spaces.config.training import OwnClass
from search_spaces.errors import BadInput
from search_spaces.trials import TrialSpec
from search_spaces.wording import did_you_mean
from storage.fs.paths import StoragePath
from trainables.backbones.libraries import open_backbone
from trainables.backbones.model_files import OwnClassifier
from trainables.data.micro_batches import MicroBatch
from trainables.data.order import draw_epoch, worker_orders
from trainables.finetune.networks import build_network
from trainables.finetune.step import Stepper
from trainables.own_code import explaining_mistakes, find_in_source
from trainables.recipes.arguments import stand_in_for
from trainables.recipes.attributes import save_attributes
from trainables.recipes.recipe import HOOKS, build_recipe, parameters_of
from trainables.worker import Worker

IMAGES = 4


def hooks_of(recipe: OwnClass, source: str) -> tuple[str, ...]:
    """Name the methods that a user's recipe has, and after them what else it asks of a trial."""
    with explaining_mistakes("training.recipe", f"loading {recipe.file}"):
        kind = find_in_source(source, recipe.file, recipe.class_name)
    hooks = [hook for hook in HOOKS if callable(getattr(kind, hook, None))]
    for name in _uncalled_methods(kind, source):
        hint = did_you_mean(name, [hook for hook in HOOKS if hook not in hooks])
        hint = hint or f" Longtail calls {', '.join(HOOKS)}. Start a helper's name with an underscore."
        raise BadInput(f"training.recipe: nothing calls the method {name} of {recipe.class_name}.{hint}")
    hooks += ["views"] * bool(hasattr(kind, "views") or re.search(r"\bself\.views\b", source))
    if not hooks:
        raise BadInput(f"training.recipe: {recipe.class_name} has none of the methods {', '.join(HOOKS)}.")
    hooks += ["eval"] * bool(re.search(r"\.eval\(\)|\.train\((mode=)?False\)", source))
    if "optimizer" in hooks:
        hooks += [f"optimizer.{key}" for key in OPTIMIZER_KEYS if key in parameters_of(kind, "optimizer")]
    return tuple(hooks)


def _uncalled_methods(kind: type, source: str) -> list[str]:
    """List the public methods that neither Longtail, nor torch, nor the class itself would call."""
    written = [base for base in kind.__mro__ if base.__module__ == kind.__module__]
    owners = "|".join(["self", "cls", r"super\(\)", *(base.__name__ for base in written)])
    called = {*HOOKS, *re.findall(rf"\b(?:{owners})\.(\w+)", source), *["forward"] * ("self(" in source)}
    if issubclass(kind, torch.nn.Module):
        called |= set(dir(torch.nn.Module)) - {"forward"}
    methods = (name for base in written for name in vars(base) if inspect.isroutine(getattr(kind, name)))
    return [name for name in methods if not name.startswith("_") and name not in called]


def try_own_code(spec: TrialSpec, counts: np.ndarray) -> None:
    """Make an update of the first epoch and one of the last, on a network with random weights."""
    model = replace(spec.model, weights="random", weights_file=None)
    training = replace(spec.training, batch_size=IMAGES, piece_size=IMAGES, precision="fp32", ema=None)
    spec = replace(spec, model=model, training=training)
    key = " and ".join(f"training.{name}" for name in training.own_classes)
    targets = np.repeat(np.arange(len(counts)), counts)
    with explaining_mistakes(key, "building it with the classes' counts and its args"):
        recipe = build_recipe(spec, counts, partial(stand_in_for, classes=len(counts)))
    with explaining_mistakes(key, "asking for its classifier, its parameter groups and its optimizer"):
        network = build_network(spec, recipe, len(counts), StoragePath(""))
        stepper = Stepper(spec, network, recipe, Worker(torch.device("cpu")))
    for epoch in sorted({1, training.max_epochs}):
        with explaining_mistakes(key, f"drawing the images of epoch {epoch}"):
            draw = draw_epoch(recipe, targets, spec.seed, epoch)
        order = next(worker_orders(draw, training))
        rows = order.loaded_rows
        pixels = torch.randint(256, (len(rows), model.image_size, model.image_size, 3), dtype=torch.uint8)
        jitter = torch.tensor([[0.0, 1.0]] * len(rows))
        with explaining_mistakes(key, f"training on {len(order.rows)} made-up images in epoch {epoch}"):
            stepper.update(iter([MicroBatch(pixels, jitter, torch.tensor(targets[rows]), order)]), lr=0.0)
    with explaining_mistakes(key, "saving its attributes for a checkpoint"):
        save_attributes(recipe, network, stepper.optimizer)
    if "classifier" in spec.own_hooks and spec.references:
        OwnClassifier.of_spec(
            spec, counts.tolist(), open_backbone(model).feature_width(network.get_submodule("encoder"))
        ).build()
