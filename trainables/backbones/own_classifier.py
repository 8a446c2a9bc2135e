"""The classifier of a user's recipe, as a model folder describes it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from search_spaces.trials import TrialSpec
from storage.workspace.trial_folder import TrialFolder
from trainables.own_code import explaining_mistakes, find_in_source


@dataclass(frozen=True, kw_only=True)
class OwnClassifier:
    """All that building it again needs: the text of the user's file, and what its class was given."""

    source: str
    recipe: str
    args: dict[str, Any]
    counts: list[int]
    width: int

    @classmethod
    def of_trial(cls, trial: TrialFolder, spec: TrialSpec, width: int) -> "OwnClassifier":
        recipe = spec.training.recipe
        assert recipe
        counts = trial.images().query("split == 'train'")["label"].value_counts().sort_index().tolist()
        return cls(
            source=spec.recipe_source or "",
            recipe=recipe.class_name,
            args=recipe.args,
            counts=counts,
            width=width,
        )

    def build(self) -> nn.Module:
        with explaining_mistakes("The model's own classifier", "building it"):
            recipe = find_in_source(self.source, "recipe.py", self.recipe)(
                torch.tensor(self.counts), **self.args
            )
            classifier: nn.Module = recipe.classifier(self.width, len(self.counts))
        return classifier
