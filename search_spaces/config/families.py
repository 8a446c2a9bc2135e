"""The `training` defaults of each family of pretrained backbone, and the few that follow another key.

docs/method.md gives the reasons.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from search_spaces.config.keys import flatten, merge, nest, without_sections
from search_spaces.config.settings import Settings
from search_spaces.methods import FINETUNE


@dataclass(frozen=True)
class FamilyDefaults:
    """`training` settings by dotted key. Those of `adamw` have no meaning under another optimizer."""

    training: dict[str, Any] = field(default_factory=dict)
    adamw: dict[str, Any] = field(default_factory=dict)


INCEPTION = FamilyDefaults(
    {"init": "zero", "batch_norm": "frozen", "clip_norm": 2.0, "min_updates": 64, "augment.resizer": "torch"},
    adamw={"lr": 1e-4, "weight_decay": 0.05},
)
SHORT_RUN = {
    "optimizer": "adamw",
    "clip_norm": 1.0,
    "init": "probe",
    "warmup": "from_zero",
    "warmup_epochs": 1,
    "schedule.kind": "cosine",
    "max_epochs": 12,
    "select": "last",
    "augment.area": [0.5, 1.0],
    "augment.resizer": "torch",
    "augment.brightness": 0.0,
    "augment.saturation": 0.0,
}
TRANSFORMERS = FamilyDefaults(SHORT_RUN | {"layer_decay": 0.85}, adamw={"lr": 5e-5, "weight_decay": 0.05})
CONVOLUTIONAL_NETWORKS = FamilyDefaults(
    SHORT_RUN | {"batch_norm": "frozen"}, adamw={"lr": 2e-4, "weight_decay": 0.05}
)

# A default is left out when the user writes one of these keys, which would have no meaning beside it.
FOLLOWS = {
    "select": ("patience", "min_updates"),
    "schedule.kind": ("schedule.factor", "schedule.every"),
    "augment.whole": ("augment.area", "augment.aspect", "augment.padding"),
}


def defaults_of_cell(
    family: FamilyDefaults, settings: Settings, written: Mapping[str, Any], own_hooks: tuple[str, ...]
) -> dict[str, Any]:
    """Give a cell's defaults, nested as in a study file. `written` is its `training` section."""
    if settings.training.defaults == "paper":
        return {}
    given = {key: value for key, value in flatten(written).items() if value is not None}
    is_finetune = settings.method == FINETUNE.name
    defaults = dict(family.training) if is_finetune else {}
    if is_finetune and (defaults | given).get("optimizer") == "adamw":
        defaults |= family.adamw
    # A subject at the edge of the frame would be in few crops. Inception keeps the paper's.
    if settings.model.eval_crop == "full" and ("augment.area" in defaults or not is_finetune):
        defaults["augment.whole"] = True

    left_out = [default for default, keys in FOLLOWS.items() if given.keys() & keys]
    has_other_classifier = settings.training.classifier == "cosine" or "classifier" in own_hooks
    left_out += ["init"] * (has_other_classifier and defaults.get("init") == "zero")
    left_out += ["layer_decay"] * ("parameter_groups" in own_hooks)
    return merge({}, *(nest(key, value) for key, value in without_sections(defaults, left_out).items()))
