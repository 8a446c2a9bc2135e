"""The `training` defaults of each family of pretrained backbone, and which of them a cell takes.

docs/method.md gives the reasons.
"""

from collections.abc import Mapping
from typing import Any

from search_spaces.config.keys import flatten, merge, nest, within, without_sections
from search_spaces.config.settings import Settings
from search_spaces.methods import FINETUNE

# Settings by the optimizer that the user wrote. Other keys are `UNTUNED`, `OWN_RATE` and the name of a method.
FamilyDefaults = dict[str, dict[str, Any]]
UNTUNED = "untuned"  # the user wrote neither an optimizer nor a rate
OWN_RATE = "own rate"  # the user wrote a rate, and no optimizer

PAPERS_RECIPE = {
    "init": "zero",
    "batch_norm": "frozen",
    "clip_norm": 2.0,
    "min_updates": 64,
    "augment": {"resizer": "torch"},
}
INCEPTION: FamilyDefaults = {"sgd": PAPERS_RECIPE, "rmsprop": PAPERS_RECIPE}
SHORT_RUN = {
    "optimizer": "adamw",
    "weight_decay": 0.05,
    "clip_norm": 1.0,
    "init": "probe",
    "loss": "logit_adjusted",
    "warmup": "from_zero",
    "warmup_epochs": 1,
    "schedule": {"kind": "cosine"},
    "max_epochs": 12,
    "select": "last",
    "augment": {"area": [0.5, 1.0], "resizer": "torch", "brightness": 0.0, "saturation": 0.0},
}
WITH_ADAMW = SHORT_RUN | {"lr": 5e-5, "layer_decay": 0.85}
WITH_SGD = {"init": "probe", "clip_norm": 1.0}
TRANSFORMERS: FamilyDefaults = {
    UNTUNED: WITH_ADAMW,
    OWN_RATE: WITH_ADAMW,
    "adamw": WITH_ADAMW,
    "sgd": WITH_SGD,
    "rmsprop": WITH_SGD,
}
CONVOLUTIONAL_NETWORKS: FamilyDefaults = {UNTUNED: SHORT_RUN | {"lr": 2e-4, "batch_norm": "frozen"}}

CROP_KEYS = ("augment.area", "augment.aspect", "augment.padding", "augment.whole")
# A default gives way when the user writes any of these keys, with which it would clash.
GIVES_WAY_TO = {
    "augment.area": CROP_KEYS,
    "augment.whole": CROP_KEYS,
    "schedule": ("schedule",),
    "select": ("patience", "min_updates"),
    "loss": ("reweight_from", "classifier_stage"),
    "warmup": ("reference_batch",),
}
# It also gives way to a user's recipe that has any of these methods.
GIVES_WAY_TO_HOOKS = {
    "init": ("classifier",),
    "loss": ("loss", "sample"),
    "layer_decay": ("parameter_groups",),
    "classifier_lr": ("parameter_groups",),
}


def for_whole_frames(family: FamilyDefaults, methods: list[str]) -> FamilyDefaults:
    """Train on whole frames in place of the family's crops. A subject at the edge would be in few of those."""
    whole = {"augment": {"whole": True}}
    with_crops = {key: merge(own, whole) for key, own in family.items() if "augment.area" in flatten(own)}
    return family | with_crops | dict.fromkeys(methods, whole)


def defaults_of_cell(
    family: FamilyDefaults, settings: Settings, written: Mapping[str, Any], own_hooks: tuple[str, ...]
) -> dict[str, Any]:
    """Choose the defaults that go with the `training` settings that the user has `written`."""
    keys = flatten(written)
    own = family.get(settings.method, {})
    if settings.method == FINETUNE.name:
        choice = keys.get("optimizer") or (OWN_RATE if "lr" in keys else UNTUNED)
        own = family.get(choice) or family.get(settings.training.optimizer, {})
    given = [key for key, value in keys.items() if value is not None]
    yielding = [
        default
        for default, others in GIVES_WAY_TO.items()
        if any(within(key, other) for key in given for other in others)
    ]
    yielding += [default for default, hooks in GIVES_WAY_TO_HOOKS.items() if set(hooks) & set(own_hooks)]
    if settings.training.classifier == "cosine" and own.get("init") == "zero":
        yielding.append("init")
    return merge({}, *(nest(key, value) for key, value in without_sections(flatten(own), yielding).items()))
