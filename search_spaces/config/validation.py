"""Plain values into checked settings, or into a message that names the key, the value and the fix."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from search_spaces.config.keys import as_text, declared, flatten, merge, nest
from search_spaces.config.settings import OwnLoss, Settings, Training
from search_spaces.config.study import Range, Search, StudySettings
from search_spaces.errors import did_you_mean
from search_spaces.shapes.counts import SHAPES

T = TypeVar("T")
KNOWN = [key for section in (StudySettings, Settings) for key, _, _ in declared(section)]
KNOWN += ["experiments", "grid", "search"]
SEARCH_KEYS = [key for section in (Search, Range) for key, _, _ in declared(section)]


class ConfigError(Exception):
    """A key is unknown or has a bad value. The caller knows where it was written."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key} {problem}")
        self.key, self.problem = key, problem


@cache
def _adapter(section: type) -> TypeAdapter[Any]:
    return TypeAdapter(section)


def validate(section: type[T], plain: Any) -> T:
    """Check plain values against a section's declaration."""
    try:
        checked: T = _adapter(section).validate_python(plain)  # type: ignore[arg-type]
    except ValidationError as error:
        raise _explain(error, SEARCH_KEYS if section is Search else KNOWN) from None
    # pydantic would take `true` for 1.
    truths = [key for key, value in flatten(plain).items() if isinstance(value, bool)]
    values = flatten(dataclasses.asdict(checked)) if truths else {}  # type: ignore[call-overload]
    for key in truths:
        if not isinstance(values[key], bool):
            raise ConfigError(key, "needs a number, not true or false.")
    return checked


def _explain(error: ValidationError, known: list[str]) -> ConfigError:
    def key_of(item: Mapping[str, Any]) -> str:
        members = ("literal[", "float", "OwnLoss")  # pydantic adds the member of a union that it tried
        return ".".join(p for p in item["loc"] if isinstance(p, str) and not p.startswith(members))

    items = error.errors()
    for item in items:
        if item["type"] == "unexpected_keyword_argument":
            key = key_of(item)
            elsewhere = [other for other in known if other.endswith("." + key.rpartition(".")[2])]
            hint = f" Did you mean {elsewhere[0]}?" if elsewhere else did_you_mean(key, known)
            if ":" in key:
                hint = " Put a space after the colon."
            elif key.rpartition(".")[2].isdigit():
                hint = " Write a number with a decimal point, and without commas."
            return ConfigError(key, f"is not a known key.{hint}")
    key = key_of(items[0])
    wants = [
        "be a mapping of keys"
        if item["type"] == "dataclass_type"
        else item["msg"].removeprefix("Input should ")
        for item in items
        if key_of(item) == key
    ]
    wanted = ", or ".join(dict.fromkeys(wants)).replace("a valid tuple", "a list, as in [1, 2]")
    return ConfigError(key, f"cannot be {as_text(items[0]['input'])}: it should {wanted}.")


def check_settings(plain: Mapping[str, Any]) -> Settings:
    """Check a cell's settings, one by one and against each other."""
    settings = validate(Settings, plain)
    for key, problem in _conflicts(settings):
        raise ConfigError(key, problem)
    return settings


def with_values(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Return the settings with some dotted keys changed."""
    return check_settings(merge(dataclasses.asdict(settings), *(nest(*item) for item in values.items())))


def _conflicts(settings: Settings) -> Iterator[tuple[str, str]]:
    dataset, crop = settings.dataset, settings.model.eval_crop
    for key in SHAPES[dataset.shape].needs:
        if getattr(dataset, key) is None:
            yield f"dataset.{key}", f"is missing: shape {dataset.shape} needs it."
    for key in ("train_on", "validate_on"):
        if getattr(dataset, key) != "all" and dataset.head_classes is None:
            yield f"dataset.{key}", f"is {getattr(dataset, key)}, which needs dataset.head_classes."
    if dataset.train_on == "tail" and dataset.validate_on == "head":
        yield "dataset.validate_on", "cannot be head when dataset.train_on is tail."
    if "classes" in SHAPES[dataset.shape].needs and (dataset.head_classes or 0) > (dataset.classes or 0):
        yield "dataset.head_classes", f"is {dataset.head_classes}, more than the {dataset.classes} classes."
    if crop != "full" and not 0 < crop <= 1:
        yield "model.eval_crop", f"cannot be {crop}: give a share above 0 and up to 1, or full."
    if min(settings.svm.penalties) <= 0:
        yield "svm.penalties", f"cannot hold {min(settings.svm.penalties)}: penalties are above 0."
    if settings.method == "finetune":
        for key, problem in _training_conflicts(settings.training):
            yield f"training.{key}", problem


def _training_conflicts(training: Training) -> Iterator[tuple[str, str]]:
    area, aspect = training.augment.area, training.augment.aspect
    if not 0 < area[0] <= area[1] <= 1:
        yield "augment.area", f"cannot be {list(area)}: give [low, high], above 0 and up to 1."
    if not 0 < aspect[0] <= aspect[1]:
        yield "augment.aspect", f"cannot be {list(aspect)}: give [low, high], above 0."
    if training.batch_size < 2 * training.workers:
        yield "batch_size", f"is {training.batch_size}: each of {training.workers} workers needs two images."
    if training.warmup != "none" and training.reference_batch is None:
        yield "warmup", "starts from the rate of a smaller batch: set training.reference_batch."
    if training.nesterov and (training.optimizer != "sgd" or not training.momentum):
        yield "nesterov", "needs training.optimizer sgd, with a momentum above 0."
    if isinstance(training.loss, OwnLoss) and not training.loss.use.rpartition(":")[0].endswith(".py"):
        yield "loss.use", f"cannot be {training.loss.use!r}: write it as my_loss.py:MyLoss."
