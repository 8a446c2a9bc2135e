"""Keys for the work that trials have in common. Two trials with the same key at an epoch have the same state there."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from search_spaces.config.references import EXPERIMENT
from search_spaces.config.training import CMO_PLAIN_EPOCHS, Schedule, Training
from search_spaces.hashing import digest, fingerprint
from search_spaces.splits.parts import group_keys
from search_spaces.trials import TrialSpec, identity_of

# These say when a trial ends, what it keeps and what follows. They change none of its first stage's updates.
ENDING_KEYS = ("max_epochs", "patience", "min_updates", "select", "classifier_stage")


@dataclass(frozen=True, kw_only=True)
class Overlap:
    """What a trial has in common with another `trial`: the updates of its first `epochs`, or even its whole model."""

    trial: str
    epochs: int
    same_model: bool = False


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """The trial whose stored work an attempt starts from, and those that it trains for too until they branch off."""

    source: Overlap | None = None
    branches: tuple[Overlap, ...] = ()


def depends_on_length(training: Training, epoch: int) -> bool:
    """Say whether `max_epochs` has had an effect by the end of an epoch."""
    has_stopped_mixing = epoch > max(CMO_PLAIN_EPOCHS, training.max_epochs - CMO_PLAIN_EPOCHS)
    return training.schedule.kind == "cosine" or bool(
        training.mix and training.mix.kind == "cmo" and has_stopped_mixing
    )


def settings_until(training: Training, epoch: int) -> Training:
    """Put back to their defaults the settings that have had no effect by the end of an epoch."""
    schedule = training.schedule
    if schedule.kind == "step":
        schedule = replace(schedule, milestones=tuple(sorted(at for at in schedule.milestones if at < epoch)))
    has_not_dropped = {"step": not schedule.milestones, "exponential": epoch <= schedule.every}
    idle = {key: getattr(Training(), key) for key in ENDING_KEYS}
    if depends_on_length(training, epoch):
        del idle["max_epochs"]
    return replace(
        training,
        **idle,
        schedule=Schedule(kind="constant") if has_not_dropped.get(schedule.kind) else schedule,
        reweight_from=training.reweight_from if (training.reweight_from or 0) <= epoch else None,
    )


class TrialKeys:
    """A trial's keys. None has the name of an image or of a class, and none has the test images.

    `images` lists the trial's, and `model_key_of` gives the key of a trial that it starts from or learns from.
    """

    def __init__(
        self, spec: TrialSpec, images: Callable[[], pd.DataFrame], model_key_of: Callable[[str], str]
    ) -> None:
        self.spec = spec
        self._images = images
        self._model_key_of = model_key_of
        self._settings_keys: dict[int, str] = {}

    @cached_property
    def _contents(self) -> dict[str, Any]:
        images = self._images()
        targets, classes = pd.factorize(images["label"])
        contents: dict[str, Any] = {"classes": classes}
        for part in ("train", "val", "test"):
            rows = (images["split"] == part).to_numpy()
            contents[part] = digest(
                "".join(images["digest"][rows].tolist()).encode() + targets[rows].tobytes()
            )
        if self.spec.method_info.cross_validates:
            groups = group_keys(images[images["split"] == "train"])
            contents["train"] += digest(pd.factorize(groups)[0].tobytes())
        return contents

    @cached_property
    def _by_content(self) -> TrialSpec:
        """Its spec, with other trials known by their models."""
        spec = self.spec
        start = spec.model.starting_trial
        return replace(
            spec,
            model=spec.model.starting_from(self._model_key_of(start)) if start else spec.model,
            references=tuple(
                replace(each, id=self._model_key_of(each.id)) if each.kind == EXPERIMENT else each
                for each in spec.references
            ),
        )

    def settings(self, epoch: int) -> str:
        """The part of `updates` that needs no list of images."""
        if epoch not in self._settings_keys:
            training = settings_until(self.spec.training, epoch)
            spec = replace(self._by_content, training=training, head=None, select_by="accuracy")
            self._settings_keys[epoch] = fingerprint(identity_of(spec))
        return self._settings_keys[epoch]

    def updates(self, epoch: int) -> str:
        """The key for the updates up to the end of an epoch."""
        return self.settings(epoch) + self._contents["train"]

    @cached_property
    def model(self) -> str:
        """The key for the model that it ends with."""
        spec, classes = self._by_content, self._contents["classes"]

        def columns(labels: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(map(str, sorted(classes.get_indexer(list(labels)))))

        unnamed = replace(
            spec,
            head=spec.head and columns(spec.head),
            measuring=replace(spec.measuring, head=columns(spec.measuring.head)),
        )
        return fingerprint([identity_of(unnamed), self._contents["train"], self._contents["val"]])

    @property
    def scores(self) -> str:
        """The key for its test scores."""
        return self.model + str(self._contents["test"])

    def overlap(self, other: "TrialKeys") -> Overlap | None:
        """Say what it has in common with another trial, if anything."""
        if self.settings(1) != other.settings(1) or self.updates(1) != other.updates(1):
            return None
        epochs = range(1, 1 + min(self.spec.training.max_epochs, other.spec.training.max_epochs))
        shared = bisect_left(epochs, True, key=lambda epoch: self.settings(epoch) != other.settings(epoch))
        return Overlap(trial=other.spec.id, epochs=shared, same_model=self.model == other.model)
