"""What a cell takes from outside its settings: files and other experiments' models."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from search_spaces.config.settings import Settings
from search_spaces.config.training import OwnClass
from search_spaces.errors import ConfigError
from search_spaces.wording import did_you_mean

FILE = "file"
EXPERIMENT = "experiment"
PLAIN_PATH = "path"  # text that names a file. It is hashed, and the class gets it as it was written.


def with_references(value: Any, resolve: Callable[[str, str], Any]) -> Any:
    """Replace each `{file: PATH}` and `{experiment: NAME}` among a user's arguments by `resolve(kind, target)`."""
    if isinstance(value, Mapping):
        if len(value) == 1 and (kind := next(iter(value))) in (FILE, EXPERIMENT):
            return resolve(kind, str(value[kind]))
        return {name: with_references(inner, resolve) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(with_references(inner, resolve) for inner in value)
    return value


def resolved_args(args: Mapping[str, Any], resolve: Callable[[str, str], Any]) -> dict[str, Any]:
    """Do so for each argument. One may itself be called `file`."""
    return {name: with_references(value, resolve) for name, value in args.items()}


def referenced(settings: Settings, kind: str) -> list[str]:
    """List the files or the experiments among the arguments of a cell's own loss and recipe."""
    found: list[tuple[str, str]] = []
    for own in settings.training.own_classes.values() if settings.method_info.trains_on_images else ():
        resolved_args(own.args, lambda *reference: found.append(reference))
    return list(dict.fromkeys(target for each, target in found if each == kind))


def texts_among(value: Any) -> list[str]:
    """List the texts among a user's arguments, at any depth."""
    if isinstance(value, Mapping | list | tuple):
        inner = value.values() if isinstance(value, Mapping) else value
        return [text for each in inner for text in texts_among(each)]
    return [value] if isinstance(value, str) else []


def plain_texts(own: OwnClass) -> list[str]:
    """List the texts among a class's arguments that are neither `{file: PATH}` nor `{experiment: NAME}`."""
    return texts_among(resolved_args(own.args, lambda *_: None))


def experiments_needed(settings: Settings) -> list[str]:
    """List the experiments whose models a cell starts from or learns from."""
    return list(dict.fromkeys(filter(None, [settings.start_from, *referenced(settings, EXPERIMENT)])))


def refuse_unknown_experiment(key: str, name: str, known: Sequence[str]) -> None:
    """Refuse a setting that names no experiment of the study."""
    if name not in known:
        raise ConfigError(key, f"names {name}, which is no experiment.{did_you_mean(name, known)}")
