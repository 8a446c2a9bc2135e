"""Trying a user's loss or recipe on a few made-up images, so that a slip in it costs no GPU time."""

from dataclasses import replace

import numpy as np
import torch

from search_spaces.config.training import OwnClass
from search_spaces.errors import BadInput
from search_spaces.trials import TrialSpec
from search_spaces.wording import did_you_mean
from storage.fs.paths import StoragePath
from trainables.data.micro_batches import MicroBatch
from trainables.data.order import draw_epoch, worker_orders
from trainables.finetune.networks import build_network
from trainables.finetune.step import Stepper
from trainables.own_code import explaining_mistakes, find_in_source
from trainables.recipes.attributes import save_attributes
from trainables.recipes.recipe import HOOKS, build_recipe
from trainables.worker import Worker

IMAGES = 4


def hooks_of(recipe: OwnClass, source: str) -> tuple[str, ...]:
    """Name the methods that a user's recipe has. One that it has misspelt would never be called."""
    with explaining_mistakes("training.recipe", f"loading {recipe.file}"):
        kind = find_in_source(source, recipe.file, recipe.class_name)
    hooks = tuple(hook for hook in HOOKS if callable(getattr(kind, hook, None)))
    methods = [name for name, value in vars(kind).items() if callable(value) and not name.startswith("_")]
    unused = [name for name in methods if name not in HOOKS and f".{name}" not in source]
    for name in unused:
        if hint := did_you_mean(name, [hook for hook in HOOKS if hook not in hooks]):
            raise BadInput(f"training.recipe: nothing calls the method {name} of {recipe.class_name}.{hint}")
    if not hooks:
        raise BadInput(f"training.recipe: {recipe.class_name} has none of the methods {', '.join(HOOKS)}.")
    return hooks


def try_own_code(spec: TrialSpec, counts: np.ndarray) -> None:
    """Make an update of the first epoch and one of the last, on a network with random weights."""
    model = replace(spec.model, weights="random", weights_file=None)
    training = replace(spec.training, batch_size=IMAGES, piece_size=IMAGES, precision="fp32", ema=None)
    spec = replace(spec, model=model, training=training)
    key = " and ".join(f"training.{name}" for name in training.own_classes)
    targets = np.repeat(np.arange(len(counts)), counts)
    with explaining_mistakes(key, "building it with the classes' counts and its args"):
        recipe = build_recipe(spec, counts)
    with explaining_mistakes(key, "asking for its classifier and its parameter groups"):
        network = build_network(spec, recipe, len(counts), StoragePath(""))
        stepper = Stepper(spec, network, recipe, Worker(torch.device("cpu")))
    stepper.objective.train()
    for epoch in sorted({1, training.max_epochs}):
        with explaining_mistakes(key, f"drawing the images of epoch {epoch}"):
            draw = draw_epoch(recipe, targets, spec.seed, epoch)
        order = next(worker_orders(draw, training))
        rows = order.rows + order.partners
        pixels = torch.randint(256, (len(rows), model.image_size, model.image_size, 3), dtype=torch.uint8)
        jitter = torch.tensor([[0.0, 1.0]] * len(rows))
        with explaining_mistakes(key, f"training on {len(order.rows)} made-up images in epoch {epoch}"):
            stepper.update(iter([MicroBatch(pixels, jitter, torch.tensor(targets[rows]), order)]), lr=0.0)
    with explaining_mistakes(key, "saving its attributes for a checkpoint"):
        save_attributes(recipe, network)
