"""Plain values into checked settings, or into a message that names the key, the value and the fix."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from search_spaces.config.clashes import idle_keys, ignored_keys, refuse_clashes, refuse_ignored
from search_spaces.config.keys import (
    as_text,
    declared_keys,
    flatten,
    last_part,
    merge,
    nest,
    within,
    without_keys,
)
from search_spaces.config.settings import Dataset, Settings
from search_spaces.config.study import Range, Search, StudySettings
from search_spaces.config.training import Training
from search_spaces.errors import BadInput, ConfigError
from search_spaces.methods import METHODS
from search_spaces.shapes.counts import SHAPES
from search_spaces.wording import did_you_mean

T = TypeVar("T")
STUDY_KEYS = [key.name for section in (StudySettings, Settings) for key in declared_keys(section)]
STUDY_KEYS += ["experiments", "variants", "grid", "search", "use_winner_of"]
SEARCH_KEYS = [key.name for section in (Search, Range) for key in declared_keys(section)]
# pydantic puts the member of a union that it tried into the location of an error.
UNION_MEMBERS = ("literal[", "float", "str", "tuple[", "OwnClass")


@dataclass(frozen=True)
class KeyLocations:
    """The line of each dotted key in a file, and the keys that `--set` gave instead."""

    origin: str
    lines: Mapping[str, int] = field(default_factory=dict)
    overridden: Sequence[str] = ()

    @contextmanager
    def reporting(self, *prefixes: str) -> Iterator[None]:
        """Turn a `ConfigError` into `BadInput` that points at its key, under the first prefix that has it."""
        try:
            yield
        except ConfigError as error:
            where = self._locate(
                error.key, prefixes if prefixes and not within(error.key, "variants") else ("",)
            )
            raise BadInput(f"{where}: {error}") from None

    def _locate(self, key: str, prefixes: Sequence[str]) -> str:
        if any(within(override, prefix + key) for override in self.overridden for prefix in prefixes):
            return "--set"
        # A key that is missing has no line, so fall back on the nearest section around it.
        parts = key.split(".")
        for length in range(len(parts), -1, -1):
            for prefix in prefixes:
                section = (prefix + ".".join(parts[:length])).rstrip(".")
                lines = [line for written, line in self.lines.items() if within(written, section)]
                if lines:
                    return f"{self.origin}, line {min(lines)}"
        return self.origin


@cache
def _adapter(section: type) -> TypeAdapter[Any]:
    return TypeAdapter(section)


def validate(section: type[T], plain: Any) -> T:
    """Check plain values against a section's declaration."""
    try:
        checked: T = _adapter(section).validate_python(plain)  # type: ignore[arg-type]
    except ValidationError as error:
        raise _explain(error, SEARCH_KEYS if section is Search else STUDY_KEYS) from None
    _refuse_booleans_as_numbers(plain, checked)
    return checked


def _refuse_booleans_as_numbers(plain: Mapping[str, Any], checked: Any) -> None:
    """Refuse `max_epochs: true`, which pydantic takes for 1."""
    boolean_keys = [key for key, value in flatten(plain).items() if isinstance(value, bool)]
    if not boolean_keys:
        return
    checked_values = flatten(asdict(checked))
    for key in boolean_keys:
        if not isinstance(checked_values[key], bool):
            raise ConfigError(key, "needs a number, not true or false.")


def _explain(error: ValidationError, known_keys: list[str]) -> ConfigError:
    problems = error.errors()
    for problem in problems:
        if problem["type"] == "unexpected_keyword_argument":
            key = _key_of(problem)
            return ConfigError(key, f"is not a known key.{_hint_for_unknown_key(key, known_keys)}")
    key = _key_of(problems[0])
    expectations = [_expectation(problem) for problem in problems if _key_of(problem) == key]
    expected = ", or ".join(dict.fromkeys(expectations))
    return ConfigError(key, f"cannot be {as_text(problems[0]['input'])}: it should {expected}.")


def _key_of(problem: Mapping[str, Any]) -> str:
    names = [part for part in problem["loc"] if isinstance(part, str)]
    return ".".join(name for name in names if not (name.startswith(UNION_MEMBERS) or name in ("int", "bool")))


def _hint_for_unknown_key(key: str, known_keys: list[str]) -> str:
    if key.startswith("metrics."):
        return " A metric has use and higher_is_better."
    if key in ("grid", "search"):
        return f" A {key} belongs to an experiment: move it under experiments, below that experiment's name."
    if ":" in key:
        return " Put a space after the colon."
    if last_part(key).isdigit():
        return " Write a number with a decimal point, and without commas."
    in_other_sections = [known for known in known_keys if known.endswith(f".{last_part(key)}")]
    if in_other_sections:
        return f" Did you mean {in_other_sections[0]}?"
    return did_you_mean(key, known_keys)


def _expectation(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "dataclass_type":
        return "be a mapping of keys"
    message: str = problem["msg"].removeprefix("Input should ")
    return message.replace("a valid tuple", "a list, as in [1, 2]")


def settings_one_by_one(plain: Mapping[str, Any]) -> Settings:
    """Check each of a cell's settings by itself."""
    method = METHODS.get(str(plain.get("method")))
    implied = {"training": {"classifier": "cosine"}} if flatten(plain).get("training.loss") == "ldam" else {}
    return validate(Settings, merge(method.defaults if method else {}, implied, plain))


def check_settings(plain: Mapping[str, Any]) -> Settings:
    """Check a cell's settings, one by one and against each other."""
    settings = settings_one_by_one(plain)
    _check_dataset(settings.dataset)
    crop = settings.model.eval_crop
    if crop != "full" and not 0 < crop <= 1:
        raise ConfigError("model.eval_crop", f"cannot be {crop}: give a share above 0 and up to 1, or full.")
    lowest_penalty = min(settings.svm.penalties)
    if lowest_penalty <= 0:
        raise ConfigError("svm.penalties", f"cannot hold {lowest_penalty}: penalties are above 0.")
    if settings.method_info.trains_on_images:
        _check_training(settings.training)
        refuse_ignored(settings)
        refuse_clashes(settings)
    return settings


def with_values(written: Mapping[str, Any], values: Mapping[str, Any]) -> Settings:
    """Check the settings as written, with a candidate's values. A key that those make idle is left out."""
    merged = merge(written, *(nest(key, value) for key, value in values.items()))
    if values:
        settings = settings_one_by_one(merged)
        merged = without_keys(
            merged, [key for key in idle_keys(settings) if key not in ignored_keys(settings)]
        )
    return check_settings(merged)


def _check_dataset(dataset: Dataset) -> None:
    shape = SHAPES[dataset.shape]
    for key in shape.required_keys:
        if getattr(dataset, key) is None:
            raise ConfigError(f"dataset.{key}", f"is missing: shape {dataset.shape} needs it.")
    for key in ("train_on", "validate_on"):
        part = getattr(dataset, key)
        if part != "all" and dataset.head_classes is None:
            raise ConfigError(f"dataset.{key}", f"is {part}, which needs dataset.head_classes.")
    if dataset.train_on == "tail" and dataset.validate_on == "head":
        raise ConfigError("dataset.validate_on", "cannot be head when dataset.train_on is tail.")
    if "classes" in shape.required_keys and (dataset.head_classes or 0) > (dataset.classes or 0):
        problem = f"is {dataset.head_classes}, more than the {dataset.classes} classes."
        raise ConfigError("dataset.head_classes", problem)


def _check_training(training: Training) -> None:
    area = training.augment.area
    if not 0 < area[0] <= area[1] <= 1:
        problem = f"cannot be {list(area)}: give [low, high], above 0 and up to 1."
        raise ConfigError("training.augment.area", problem)
    aspect = training.augment.aspect
    if not 0 < aspect[0] <= aspect[1]:
        raise ConfigError("training.augment.aspect", f"cannot be {list(aspect)}: give [low, high], above 0.")
    if training.batch_size < 2 * training.workers:
        problem = f"is {training.batch_size}: each of {training.workers} workers needs two images."
        raise ConfigError("training.batch_size", problem)
    if training.warmup in ("gradual", "constant") and training.reference_batch is None:
        problem = "starts from the rate of a smaller batch: set training.reference_batch."
        raise ConfigError("training.warmup", problem)
    if training.nesterov and (training.optimizer != "sgd" or not training.momentum):
        raise ConfigError("training.nesterov", "needs training.optimizer sgd, with a momentum above 0.")
    for key, own in training.own_classes.items():
        if not own.file.endswith(".py"):
            raise ConfigError(
                f"training.{key}.use", f"cannot be {own.use!r}: write it as my_file.py:MyClass."
            )
