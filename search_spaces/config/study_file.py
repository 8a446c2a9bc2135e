"""A study file's text into a `Study`: overrides merged, grids expanded, every cell checked."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from search_spaces.config.keys import field_types, flatten, merge, nest, within
from search_spaces.config.settings import Settings
from search_spaces.config.study import GridPoint, Search, Study, StudySettings
from search_spaces.config.validation import ConfigError, check_settings, validate, with_values
from search_spaces.config.yaml_text import parse_yaml
from search_spaces.errors import BadInput
from search_spaces.search import extremes
from search_spaces.shapes.counts import SHAPES
from search_spaces.trials import SCHEDULE_KEYS

MAX_CELLS = 100_000


@dataclasses.dataclass(frozen=True)
class _Places:
    """Where each key was written."""

    origin: str
    lines: dict[str, int]
    forced: list[str]

    @contextmanager
    def blame(self, *prefixes: str) -> Iterator[None]:
        """Turn `Wrong` into `BadInput` at the first of these sections that has the key."""
        try:
            yield
        except ConfigError as wrong:
            raise BadInput(f"{self._find(wrong.key, prefixes or ('',))}: {wrong}") from None

    def _find(self, key: str, prefixes: Sequence[str]) -> str:
        if any(within(forced, prefix + key) for forced in self.forced for prefix in prefixes):
            return "--set"
        parts = key.split(".")
        for length in range(len(parts), -1, -1):
            for prefix in prefixes:
                written = (prefix + ".".join(parts[:length])).rstrip(".")
                lines = [line for other, line in self.lines.items() if within(other, written)]
                if lines:
                    return f"{self.origin}, line {min(lines)}"
        return self.origin


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Read `--set dotted.key=value` arguments."""
    values = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals):
            raise BadInput(f"--set {override}: write it as dotted.key=value.")
        values[key] = parse_yaml(text, f"--set {key}", key)[0]
    return values


def parse_header(values: Mapping[str, Any]) -> StudySettings:
    """Check the study-wide keys that a command took as options."""
    with _Places("options", {}, []).blame():
        return _header(_undot(values))


def parse_study(text: str, origin: str, stem: str, overrides: Mapping[str, Any] | None = None) -> Study:
    """Check and expand a study. `overrides` beat the file, its experiments' own values included."""
    overrides = overrides or {}
    document, lines = parse_yaml(text, origin)
    if not isinstance(document, dict):
        raise BadInput(f"{origin} is not a study: it needs the keys collection and experiments.")
    places = _Places(origin, lines, list(overrides))
    with places.blame():
        experiments = _experiments(document.pop("experiments", None), overrides)
        forced = _undot({key: value for key, value in overrides.items() if not within(key, "experiments")})
        document = merge(_undot(document), forced)
        base = {key: document.pop(key) for key in field_types(Settings) if key in document}
        header = _header(document)
        validate(Settings, base)
        if not experiments:
            raise ConfigError("experiments", "is missing or empty. The least is: experiments: {baseline: {}}")
    forced = {key: value for key, value in forced.items() if key in base}
    for name, experiment in experiments.items():
        with places.blame(f"experiments.{name}."):
            own = "seeds" in experiment and "seeds" not in overrides
            experiment["seeds"] = _seeds(
                validate(StudySettings, {"seeds": experiment["seeds"]}) if own else header
            )
    _check_size(experiments, origin)
    points: list[GridPoint] = []
    for name, experiment in experiments.items():
        here = f"experiments.{name}."
        with places.blame(f"{here}grid.", f"{here}search.space.", f"{here}search.", here, ""):
            points += _expand(name, experiment, base, forced)
    with places.blame():
        _check_idle_keys(flatten(base), points, validate(Settings, base))
        _check_validation(header, points)
    return Study(**vars(dataclasses.replace(header, name=header.name or stem)), points=tuple(points))


def _undot(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Nest keys that were written with dots, and give `collection` its long form."""
    nested: dict[str, Any] = {}
    for key, value in mapping.items():
        if key == "collection" and isinstance(value, str):
            value = {"path": value}
        elif isinstance(value, Mapping):
            value = _undot(value)
        addition = nest(key, value)
        for repeated in flatten(addition).keys() & flatten(nested).keys():
            raise ConfigError(repeated, "is given twice. Keep one.")
        nested = merge(nested, addition)
    return nested


def _header(plain: Mapping[str, Any]) -> StudySettings:
    header = validate(StudySettings, {key: value for key, value in plain.items() if value is not None})
    source, split = header.collection, header.split
    if not (source.path or source.train):
        raise ConfigError("collection", "is missing: give the folder or the manifest of your images.")
    if source.path and (source.train or source.val or source.test):
        raise ConfigError("collection", "takes either path, or train with val and test.")
    _seeds(header)
    split = dataclasses.replace(split, source=split.source or ("given" if source.train else "drawn"))
    if split.extend and split.source == "given":
        raise ConfigError("split.extend", "cannot be used with a given split.")
    return dataclasses.replace(header, split=split)


def _seeds(header: StudySettings) -> tuple[int, ...]:
    if len(set(header.seeds)) < len(header.seeds) or not all(0 <= seed < 2**32 for seed in header.seeds):
        raise ConfigError("seeds", f"cannot be {list(header.seeds)}: give different whole numbers from 0.")
    return header.seeds


def _experiments(written: Any, overrides: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    if not isinstance(written or {}, dict):
        raise ConfigError("experiments", "should map each experiment's name to its settings.")
    experiments = {name: _experiment(name, body) for name, body in (written or {}).items()}
    for key, value in overrides.items():
        if not within(key, "experiments"):
            continue
        name = next((name for name in experiments if key.startswith(f"experiments.{name}.")), None)
        if name is None:
            raise ConfigError(
                key, f"is not a key of an experiment. The experiments are: {', '.join(experiments)}."
            )
        rest = key.removeprefix(f"experiments.{name}.")
        # Keys of a grid and of a search space keep their dots.
        if match := re.fullmatch(r"(grid|search\.space)\.(.+?)(?:\.(low|high|log|choices))?", rest):
            change = nest(match[1], {match[2]: {match[3]: value} if match[3] else value})
        else:
            change = nest(rest, value)
        experiments[name] = merge(experiments[name], _experiment(name, change))
    return experiments


def _experiment(name: str, body: Any) -> dict[str, Any]:
    if not isinstance(body or {}, dict):
        raise ConfigError(f"experiments.{name}", "should be a mapping of settings, with an optional grid.")
    body = dict(body or {})
    grid, search = body.pop("grid", None) or {}, body.pop("search", None)
    if not isinstance(grid, dict):
        raise ConfigError(f"experiments.{name}.grid", "should map dotted keys to lists of values.")
    grid = flatten(grid)
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise ConfigError(
                f"experiments.{name}.grid.{key}", f"cannot be {values}: give a list, as in [1, 2]."
            )
    return _undot(body) | {"grid": grid} | ({} if search is None else {"search": search})


def _check_size(experiments: Mapping[str, Mapping[str, Any]], origin: str) -> None:
    cells = sum(
        len(body["seeds"]) * math.prod(map(len, body["grid"].values())) for body in experiments.values()
    )
    if cells > MAX_CELLS:
        raise BadInput(f"{origin} has {cells:,} cells, over the limit of {MAX_CELLS:,}. Use smaller grids.")


def _expand(name: str, body: dict[str, Any], base: dict[str, Any], forced: dict[str, Any]) -> list[GridPoint]:
    own = {key: value for key, value in body.items() if key not in ("grid", "search", "seeds")}
    for key in [*own, *body["grid"]]:
        if key.partition(".")[0] in field_types(StudySettings):
            raise ConfigError(key, "holds for the whole study: move it to the top of the file.")
    pinned = flatten(forced)
    grid = {key: values for key, values in body["grid"].items() if key not in pinned}
    for key, values in grid.items():
        if len({repr(value) for value in values}) < len(values):
            raise ConfigError(key, f"has a value twice in {values}.")
    search = _search(body["search"], grid, pinned) if "search" in body else None
    first = extremes(search)[0] if search else {}
    points, written = [], flatten(own)
    for values in itertools.product(*grid.values()):
        at = dict(zip(grid, values, strict=True))
        layer = _undot(first | at)
        written |= flatten(layer)
        settings = check_settings(merge(base, own, layer, forced))
        for extreme in extremes(search) if search else []:
            with_values(settings, extreme)
        trains = settings.method == "finetune" or (search and "method" in search.space)
        applies = search and any(not within(key, "svm" if trains else "training") for key in search.space)
        searched = search if applies else None
        points.append(
            GridPoint(experiment=name, grid=at, settings=settings, seeds=body["seeds"], search=searched)
        )
    if search and not any(point.search for point in points):
        raise ConfigError(next(iter(search.space)), "is searched, but this experiment's method ignores it.")
    _check_idle_keys(written, points)
    return points


def _search(plain: Any, grid: Mapping[str, Any], pinned: Mapping[str, Any]) -> Search | None:
    if not isinstance(plain, dict) or not isinstance(plain.get("space"), dict) or not plain["space"]:
        raise ConfigError("search", "needs a space, as in: space: {training.lr: {low: 0.001, high: 0.1}}")
    space = {key: {"choices": one} if isinstance(one, list) else one for key, one in plain["space"].items()}
    search = validate(Search, plain | {"space": space})
    for key, one in search.space.items():
        if key in grid:
            raise ConfigError(key, "is both on the grid and searched. Keep one.")
        if key == "remedy":
            raise ConfigError(key, "needs no search: remedy: best chooses on validation data.")
        if one.choices is None and (one.low is None or one.high is None or one.low >= one.high):
            raise ConfigError(key, "needs low below high, or a list of choices.")
        if one.log and (one.low or 0) <= 0:
            raise ConfigError(key, "needs low above 0 to be searched on a log scale.")
    free = {key: one for key, one in search.space.items() if key not in pinned}
    return dataclasses.replace(search, space=free) if free else None


def _check_idle_keys(written: Mapping[str, Any], points: Sequence[GridPoint], *more: Settings) -> None:
    """Refuse a key that no cell would use: its shape, or its kind of schedule, was probably forgotten."""
    shape_keys = {name: (*one.needs, *one.takes, "head_classes") for name, one in SHAPES.items()}
    for choice, uses in (("dataset.shape", shape_keys), ("training.schedule.kind", SCHEDULE_KEYS)):
        if any(point.search and choice in point.search.space for point in points):
            continue
        section, _, word = choice.rpartition(".")
        chosen = sorted({attrgetter(choice)(one) for one in [*more, *(point.settings for point in points)]})
        for key in sorted({key for keys in uses.values() for key in keys}):
            owners = [name for name, keys in uses.items() if key in keys]
            if written.get(f"{section}.{key}") is not None and not set(owners) & set(chosen):
                fix = f"Remove it, or set {choice} to {' or '.join(owners)}."
                raise ConfigError(
                    f"{section}.{key}", f"does nothing with {word} {' or '.join(chosen)}. {fix}"
                )


def _check_validation(header: StudySettings, points: Sequence[GridPoint]) -> None:
    for point in points if header.split.val == 0 else []:
        settings = point.settings
        tunes = settings.method == "svm" or point.search or settings.remedy != "none"
        if tunes or settings.training.select != "last5":
            raise ConfigError(
                "split.val",
                f"is 0, but experiment {point.experiment} chooses on validation data. Without it, only "
                "fine-tunes with training.select: last5 can run, with no search and no remedy.",
            )
