"""From a micro-batch to its loss, by way of the recipe and the network."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainables.data.augment import ColourTransform
from trainables.precision import training_precision
from trainables.recipes.recipe import Recipe

AUXILIARY_LOSS_WEIGHT = 0.4


class Objective(nn.Module):
    """`trained` is the network, or a compiled form of it. `terms` are those that the last loss came with."""

    def __init__(
        self, trained: nn.Module, recipe: Recipe, colour: ColourTransform, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.trained = trained
        self.recipe = recipe
        self.colour = colour
        self.dtype = dtype
        self.terms: dict[str, Tensor] = {}
        self._features: list[Tensor] = []

    def forward(
        self,
        pixels: Tensor,
        jitter: Tensor,
        targets: Tensor,
        epoch: int = 1,
        generator: torch.Generator | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        inputs, targets = self.recipe.batch(self.colour(pixels, jitter), targets, epoch, generator, rows)
        with self._keeping_features(), training_precision(inputs, self.dtype):
            output = self.trained(inputs)
        features = self._features.pop().flatten(1).float() if self._features else None
        scores, *auxiliary_scores = output if isinstance(output, tuple) else (output,)
        extras = {"images": inputs, "rows": rows if rows is None else rows[: len(inputs)]}
        loss, self.terms = self.recipe.loss(scores.float(), targets, features, epoch, extras)
        for auxiliary in auxiliary_scores:
            loss = (
                loss
                + AUXILIARY_LOSS_WEIGHT
                * self.recipe.loss(auxiliary.float(), targets, features, epoch, extras)[0]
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
