"""What `fit` can spend time on after its probe, and in which order. Each step builds on the best probe so far."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from search_spaces.config.keys import merge, within
from search_spaces.config.settings import Settings
from search_spaces.templates.backbones import CPU_BACKBONE, GPU_BACKBONE

# The experiments of the study that `fit` writes, with what its summary calls each.
STEPS = {
    "probe": "the first probe",
    "mirror": "mirrored views",
    "turns": "views at every quarter turn",
    "larger_backbone": "a larger backbone",
    "larger_size": "a larger size",
    "adapter": "an adapter",
    "finetune": "a full fine-tune",
}
TRAINING_STEPS = ("finetune", "adapter")
LARGER_STEPS = ("larger_backbone", "larger_size")
# Under this accuracy the backbone knows too little of the images, and training it gains more than a larger one does.
FAMILIAR_FROM = 75
LARGER_SIZE = 1.5
BATCH_SIZES = (16, 32, 64, 128)
UPDATES_PER_EPOCH = 20


def order_of_steps(class_accuracy: float) -> list[str]:
    """Put first what usually buys most for its time, given the first probe's accuracy."""
    if class_accuracy < FAMILIAR_FROM:
        return ["mirror", "turns", *TRAINING_STEPS, *LARGER_STEPS]
    return ["mirror", *LARGER_STEPS, "turns", *reversed(TRAINING_STEPS)]


def is_set(options: Mapping[str, Any], key: str) -> bool:
    """Say whether the user's options, by dotted key, set this key or one inside it."""
    return any(within(option, key) for option in options)


@dataclass(frozen=True, kw_only=True)
class FitProgress:
    """How far a fit has come. `options` are the user's, by dotted key, and no step overrides them."""

    best_probe: Settings
    its_keys: Mapping[str, Any]  # as its experiment has them
    options: Mapping[str, Any]
    images: int
    usual_side: float  # the shorter side of a typical image, in pixels

    def keys_of(self, step: str) -> dict[str, Any] | None:
        """Give a step's experiment, or nothing if the step does not apply."""
        if step in TRAINING_STEPS:
            model = {key: value for key, value in self.its_keys.get("model", {}).items() if key != "features"}
            training = self._unless_set("training", self._training(step))
            return {"method": step} | {
                name: keys for name, keys in (("model", model), ("training", training)) if keys
            }
        change = self._unless_set("model", self._change_of_model(step))
        return merge(self.its_keys, {"model": change}) if change else None

    def _change_of_model(self, step: str) -> dict[str, Any]:
        model = self.best_probe.model
        if step == "larger_backbone":
            return {"name": GPU_BACKBONE} if model.name == CPU_BACKBONE else {}
        if step == "larger_size":
            size = int(LARGER_SIZE * (model.image_size or 0))
            return {"image_size": size} if size <= self.usual_side else {}
        return {"views": step}

    def _training(self, step: str) -> dict[str, Any]:
        # Images that look the same to the probe when turned have no up.
        keys: dict[str, Any] = {"augment": {"turns": True}} if self.best_probe.model.views == "turns" else {}
        if not any(
            is_set(self.options, f"training.{key}") for key in ("reweight_from", "classifier_stage", "recipe")
        ):
            keys["loss"] = (
                "logit_adjusted"  # an owner wants a model for all classes, where a study measures the tail
            )
        if step == "finetune":
            return keys | {"select": "last"}
        # LIFT's batch of 128, or less where an epoch would then make too few updates to learn anything.
        fitting = [size for size in BATCH_SIZES if self.images >= UPDATES_PER_EPOCH * size]
        return keys | {"batch_size": max(fitting, default=min(BATCH_SIZES))}

    def _unless_set(self, section: str, keys: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in keys.items() if not is_set(self.options, f"{section}.{key}")}
