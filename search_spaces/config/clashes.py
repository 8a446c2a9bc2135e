"""Settings that a cell would ignore, and so would pass for an ablation, or that would adjust for rare classes twice."""

from collections.abc import Iterable, Iterator

from search_spaces.config.keys import without_sections
from search_spaces.config.settings import Settings
from search_spaces.config.training import SCHEDULE_KEYS, OwnClass, Training
from search_spaces.errors import ConfigError
from search_spaces.methods import ignored_sections

LOSS_KEYS = ("label_smoothing", "reweight_from")
# The settings whose work each method of a user's recipe takes over
KEYS_OF_HOOKS = {
    "classifier": ("classifier", "classifier_stage"),
    "sample": ("sampling",),
    "loss": ("loss", *LOSS_KEYS),
    "parameter_groups": ("classifier_lr", "layer_decay"),
}


# Other variants may well need these, so beside a recipe's own optimizer they are refused only where they vary.
OPTIMIZER_KEYS = ("optimizer", "lr", "weight_decay", "momentum", "nesterov")


def keys_of_own_optimizer(own_hooks: tuple[str, ...]) -> list[str]:
    """Name the keys that a recipe's optimizer ignores. It has those that it asks for by a parameter."""
    ignored = [key for key in OPTIMIZER_KEYS if f"optimizer.{key}" not in own_hooks]
    return [f"training.{key}" for key in ignored] if "optimizer" in own_hooks else []


def ignored_keys(settings: Settings) -> list[str]:
    """Name the keys and sections that a cell passes over, so that cells which differ only in them share a trial."""
    augment = settings.training.augment
    ignored = ignored_sections(settings.method_info)
    if augment.whole or augment.padding is not None:
        ignored += ["training.augment.area", "training.augment.aspect", "training.augment.resizer"]
    if settings.training.select != "best":
        ignored += ["training.patience", "training.min_updates"]
    return ignored + {"means": ["probe.penalty"], "logistic": ["probe.shrinkage"]}.get(
        settings.probe.classifier, []
    )


def idle_keys(settings: Settings) -> list[str]:
    """Name the keys that a cell's other values leave without a meaning, whether or not it would refuse them."""
    training = settings.training
    idle = [key for keys, _ in _idle_keys(settings, ()) for key in keys]
    idle += ["nesterov"] * (training.optimizer != "sgd" or not training.momentum)
    idle += ["warmup_epochs"] * (training.warmup == "none")
    used = SCHEDULE_KEYS.get(training.schedule.kind, ())
    idle += [f"schedule.{key}" for key in ("factor", "every", "milestones") if key not in used]
    return [*ignored_keys(settings), *(f"training.{key}" for key in idle)]


def active_keys(keys: Iterable[str], settings: Settings) -> list[str]:
    """Keep those of some dotted keys that are not idle."""
    return list(without_sections(dict.fromkeys(keys), idle_keys(settings)))


def refuse_ignored(settings: Settings, own_hooks: tuple[str, ...] = ()) -> None:
    """Refuse a `training` setting that differs from its default, and that the cell's other settings make idle."""
    for keys, reason in _idle_keys(settings, own_hooks):
        for key in keys:
            if getattr(settings.training, key) != getattr(Training(), key):
                raise ConfigError(
                    f"training.{key}", f"would do nothing, since {reason}. Remove it from this cell."
                )


def _idle_keys(settings: Settings, own_hooks: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    training = settings.training
    for hook in own_hooks:
        yield KEYS_OF_HOOKS.get(hook, ()), f"your recipe's {hook} takes its place"
    if isinstance(training.loss, OwnClass):
        yield LOSS_KEYS, "training.loss is your own"
    if training.loss != "focal":
        yield ("focal_gamma",), "training.loss is not focal"
    if training.loss != "ldam":
        yield ("ldam_margin",), "training.loss is not ldam"
    if training.loss == "class_balanced":
        yield ("reweight_from",), "the class_balanced loss weighs classes from the start"
    if (training.reweight_from or 0) > training.max_epochs:
        yield ("reweight_from",), f"training.max_epochs is {training.max_epochs}"
    if settings.method_info.freezes_backbone:
        yield (
            ("init", "layer_decay", "classifier_stage"),
            "an adapter has a frozen backbone, and its own classifier",
        )


def refuse_clashes(settings: Settings, own_hooks: tuple[str, ...] = ()) -> None:
    """Refuse `training` settings that cannot work together."""
    training = settings.training
    is_adapter = settings.method_info.freezes_backbone
    if training.loss == "ldam" and training.classifier != "cosine" and not is_adapter:
        raise ConfigError(
            "training.classifier", "must be cosine under training.loss: ldam, whose margins are cosines."
        )
    if training.classifier == "cosine" and training.init == "zero":
        raise ConfigError(
            "training.init", "cannot be zero for a cosine classifier, whose weights are directions."
        )
    if "classifier" in own_hooks and training.init in ("zero", "goyal"):
        raise ConfigError("training.init", f"cannot be {training.init} for your recipe's own classifier.")
    if training.init == "keep" and settings.model.weights == "random" and not settings.start_from:
        raise ConfigError(
            "training.init", "cannot be keep with random weights. Set start_from or model.weights."
        )
    if training.classifier == "cosine" and training.classifier_stage:
        raise ConfigError("training.classifier_stage", "needs a linear training.classifier.")
    if is_adapter and "classifier" in own_hooks:
        raise ConfigError("training.recipe", "cannot give an adapter its classifier. Use method: finetune.")
    if "sample" in own_hooks and training.loss == "logit_adjusted":
        problem = "cannot be logit_adjusted, since the classes' frequencies under your recipe's sample are not known."
        raise ConfigError("training.loss", problem)
    if training.augment.whole and training.augment.padding is not None:
        raise ConfigError(
            "training.augment.padding", "would do nothing, since training.augment.whole is true."
        )
    if "partners" in own_hooks and ("batch" not in own_hooks or training.mix):
        raise ConfigError(
            "training.recipe", "has partners, so it needs a batch of its own, and no training.mix."
        )


def why_adjusted_twice(training: Training) -> str | None:
    """Say how a cell would make up for unequal classes twice, and so shun the common ones."""
    weighing = "training.reweight_from" if training.reweight_from else None
    weighing = "the class_balanced loss" if training.loss == "class_balanced" else weighing
    other = f"{training.sampling} sampling" if training.sampling != "natural" else None
    other = "the logit_adjusted loss" if training.loss == "logit_adjusted" else other
    return f"{weighing} and {other} would each make up for unequal classes" if weighing and other else None
