"""Experiments: reading them from a study file, and expanding each one's grid into points."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from search_spaces.config.clashes import idle_keys, ignored_keys
from search_spaces.config.keys import (
    field_types,
    flatten,
    merge,
    nest,
    within,
    without_keys,
    without_sections,
)
from search_spaces.config.settings import Settings
from search_spaces.config.study import GridPoint, PointSearch, Range, Search, StudySettings
from search_spaces.config.training import SCHEDULE_KEYS
from search_spaces.config.validation import check_settings, validate, with_values
from search_spaces.errors import ConfigError
from search_spaces.methods import sections_of_other_methods
from search_spaces.search import extremes
from search_spaces.shapes.counts import SHAPES
from search_spaces.wording import did_you_mean

Plain = dict[str, Any]
LEADER_KEY = "use_winner_of"

# In an override such as `grid.dataset.images` or `search.space.training.lr.low`, the setting keeps its dots.
GRID_OR_SPACE_KEY = re.compile(
    r"(?P<section>grid|search\.space)\.(?P<setting>.+?)(?:\.(?P<end>low|high|log|choices))?"
)


def nest_dotted_keys(mapping: Mapping[str, Any]) -> Plain:
    """Nest the keys that were written with dots, and give `collection` its long form."""
    nested: Plain = {}
    for key, value in mapping.items():
        if key == "collection" and isinstance(value, str):
            value = {"path": value}
        elif isinstance(value, Mapping):
            value = nest_dotted_keys(value)
        addition = nest(key, value)
        repeated = flatten(addition).keys() & flatten(nested).keys()
        if repeated:
            raise ConfigError(min(repeated), "is given twice. Keep one.")
        nested = merge(nested, addition)
    return nested


def read_experiments(written: Any, overrides: Mapping[str, Any]) -> dict[str, Plain]:
    """Read the `experiments` section, with the overrides that reach into it."""
    written = written or {}
    if not isinstance(written, dict):
        raise ConfigError("experiments", "should map each experiment's name to its settings.")
    experiments = {name: _read_experiment(name, body) for name, body in written.items()}
    for key, value in overrides.items():
        if not within(key, "experiments"):
            continue
        name = next((name for name in experiments if key.startswith(f"experiments.{name}.")), None)
        if name is None:
            known = ", ".join(experiments)
            raise ConfigError(key, f"is not a key of an experiment. The experiments are: {known}.")
        change = _nest_override(key.removeprefix(f"experiments.{name}."), value)
        experiments[name] = merge(experiments[name], _read_experiment(name, change))
    return experiments


def _nest_override(key: str, value: Any) -> Plain:
    match = GRID_OR_SPACE_KEY.fullmatch(key)
    if not match:
        return nest(key, value)
    if match["end"]:
        value = {match["end"]: value}
    return nest(match["section"], {match["setting"]: value})


def _read_experiment(name: str, body: Any) -> Plain:
    body = body or {}
    if not isinstance(body, dict):
        raise ConfigError(f"experiments.{name}", "should be a mapping of settings, with an optional grid.")
    grid = body.get("grid") or {}
    if not isinstance(grid, dict):
        raise ConfigError(f"experiments.{name}.grid", "should map dotted keys to lists of values.")
    grid = flatten(grid)
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise ConfigError(
                f"experiments.{name}.grid.{key}", f"cannot be {values}: give a list, as in [1, 2]."
            )
    experiment = nest_dotted_keys(
        {key: value for key, value in body.items() if key not in ("grid", "search")}
    )
    experiment["grid"] = grid
    if body.get("search") is not None:
        experiment["search"] = body["search"]
    return experiment


def read_variants(written: Any, overrides: Mapping[str, Any]) -> dict[str, Plain]:
    """Read the `variants` section, with the overrides that reach into it."""
    written = written or {}
    if not isinstance(written, dict):
        raise ConfigError("variants", "should map each variant's name to its settings.")
    variants = {}
    for name, body in written.items():
        if not isinstance(body or {}, dict):
            raise ConfigError(f"variants.{name}", "should be a mapping of settings.")
        body = body or {}
        variants[name] = nest_dotted_keys(without_sections(body, ["search"]))
        for key in variants[name].keys() - (field_types(Settings).keys() - {"variant"}):
            hint = did_you_mean(key, list(field_types(Settings)))
            raise ConfigError(f"variants.{name}.{key}", f"is not a setting that a variant can have.{hint}")
        for key in body.keys() - without_sections(body, ["search"]).keys():
            variants[name] = merge(variants[name], _nest_override(key, body[key]))
    for key, value in overrides.items():
        if within(key, "variants"):
            owner = max(
                (name for name in variants if key.startswith(f"variants.{name}.")), key=len, default=None
            )
            if owner is None:
                raise ConfigError(key, f"is not a key of a variant. The variants are: {', '.join(variants)}.")
            variants[owner] = merge(
                variants[owner], _nest_override(key.removeprefix(f"variants.{owner}."), value)
            )
    return variants


def _variant_named(name: Any, variants: Mapping[str, Plain]) -> Plain:
    if name is None:
        return {}
    if str(name) not in variants:
        hint = did_you_mean(str(name), list(variants)) or " Add it under variants, at the top of the file."
        raise ConfigError("variant", f"names {name}, which is no variant.{hint}")
    return variants[str(name)]


def expand_experiment(
    name: str, experiment: Plain, shared: Plain, overrides: Plain, variants: Mapping[str, Plain]
) -> list[GridPoint]:
    """Make a point for each combination on the grid.

    Settings merge in this order: `shared` from the top of the file, the experiment's own, its variant's, the grid,
    `overrides`.
    """
    own = {
        key: value for key, value in experiment.items() if key not in ("grid", "search", "seeds", LEADER_KEY)
    }
    for key in [*own, *experiment["grid"]]:
        if key.partition(".")[0] in field_types(StudySettings):
            raise ConfigError(key, "applies to the whole study: move it to the top of the file.")
    pinned = flatten(overrides)
    grid = {key: values for key, values in experiment["grid"].items() if key not in pinned}
    for key, values in grid.items():
        if len({repr(value) for value in values}) < len(values):
            raise ConfigError(key, f"has a value twice in {values}.")
    settings_of = {name: without_sections(variant, ["search"]) for name, variant in variants.items()}
    points = []
    written = flatten(own)
    searched: list[str] = []
    for values in itertools.product(*grid.values()):
        grid_values = dict(zip(grid, values, strict=True))
        on_top = merge(nest_dotted_keys(grid_values), overrides)
        variant_name = merge(shared, own, on_top).get("variant")
        search = _search_of_point(experiment.get("search"), variant_name, variants, grid, pinned)
        # Until a search proposes values, its first extreme stands in for them.
        stand_in = extremes(search)[0] if search else {}
        variant_name = stand_in.get("variant", variant_name)
        variant = without_sections(_variant_named(variant_name, variants), ["search"])
        from_grid = nest_dotted_keys(stand_in | grid_values)
        written |= flatten(from_grid) | flatten(variant)
        merged = merge(shared, own, variant, from_grid, overrides)
        if variant_name is not None:
            merged["variant"] = str(variant_name)
        try:
            settings = with_values(merged, stand_in)
        except ConfigError as error:
            if not any(within(key, error.key) for key in flatten(variant)):
                raise
            raise ConfigError(f"variants.{variant_name}.{error.key}", error.problem) from None
        is_fixed = "variant" not in stand_in
        point = GridPoint(
            experiment=name,
            grid=grid_values,
            settings=settings,
            seeds=experiment["seeds"],
            search=search if search and _search_matters(search, settings) else None,
            written=merged,
            leader=str(experiment[LEADER_KEY]) if experiment.get(LEADER_KEY) else None,
            variant_keys=tuple(
                key.removesuffix(".use") for key in flatten(variant) if key not in grid and is_fixed
            ),
            layers=(merge(shared, own), on_top),
            variants=settings_of,
        )
        if search:
            _check_reach(point, search)
            searched += search.space
        points.append(point)
    if searched and not any(point.search for point in points):
        raise ConfigError(searched[0], "is searched, but this experiment's method ignores it.")
    check_idle_keys(written, points)
    if "method" not in pinned:
        _check_idle_grid(grid, points)
    return points


def _check_idle_grid(grid: Mapping[str, Any], points: Sequence[GridPoint]) -> None:
    """Refuse to vary a key that every cell ignores. Its cells would be equal, and pass for an ablation."""
    for key, values in grid.items():
        if len(values) > 1 and not any(
            without_sections({key: None}, ignored_keys(point.settings)) for point in points
        ):
            raise ConfigError(key, "is on the grid, but every cell of this experiment ignores it.")


def _check_reach(point: GridPoint, search: PointSearch) -> None:
    """Refuse a search that could reach a bad value, and a key that would do nothing in any of its candidates."""
    reached = [(values, with_values(point.written_for(values), values)) for values in extremes(search)]
    idle = [set(idle_keys(settings)) for _, settings in reached]
    for (values, _), own in zip(reached, idle, strict=True):
        merged = merge(point.written_for(values), nest_dotted_keys(values))
        check_settings(without_keys(merged, own - set.intersection(*idle)))


def _search_of_point(
    written: Any,
    variant: Any,
    variants: Mapping[str, Plain],
    grid: Mapping[str, Any],
    pinned: Mapping[str, Any],
) -> PointSearch | None:
    """Join an experiment's search with that of the point's variant, or with those of the variants that it searches."""

    def own_search(name: Any) -> Search | None:
        plain = _variant_named(name, variants).get("search")
        try:
            return None if plain is None else _read_search(plain, grid, pinned)
        except ConfigError as error:
            raise ConfigError(f"variants.{name}.{error.key}", error.problem) from None

    may_be_empty = any("search" in _variant_named(name, variants) for name in grid.get("variant", [variant]))
    search = None if written is None else _read_search(written, grid, pinned, may_be_empty)
    if search and "variant" in search.space:
        names = tuple(map(str, search.space["variant"].choices or ()))
        if not names:
            raise ConfigError("variant", "is searched, so it needs a list of the variants' names.")
        by_variant = {name: own.space for name in names if (own := own_search(name))}
        space = search.space | {"variant": Range(choices=names)}
        return PointSearch(**vars(replace(search, space=space)), by_variant=by_variant)
    if own := own_search(variant):
        search = replace(search, space=search.space | own.space) if search else own
    return PointSearch(**vars(search)) if search and search.space else None


def _search_matters(search: Search, settings: Settings) -> bool:
    """Say whether a point's method reads any of the searched settings."""
    return bool(without_sections(search.space, sections_of_other_methods(settings.method_info)))


def _read_search(
    plain: Any, grid: Mapping[str, Any], pinned: Mapping[str, Any], may_be_empty: bool = False
) -> Search | None:
    """Check a search. There is none left if `--set` pins all of its keys."""
    plain = {"space": {}} | plain if isinstance(plain, dict) else {}
    if not isinstance(plain.get("space"), dict) or not (plain["space"] or may_be_empty):
        raise ConfigError("search", "needs a space, as in: space: {training.lr: {low: 0.001, high: 0.1}}")
    space = {
        key: {"choices": values} if isinstance(values, list) else values
        for key, values in plain["space"].items()
    }
    search = validate(Search, plain | {"space": space})
    for key, values in search.space.items():
        if key in grid:
            raise ConfigError(key, "is both on the grid and searched. Keep one.")
        if key == "start_from" or key.endswith(".experiment"):
            raise ConfigError(key, "cannot be searched. Put it on the grid.")
        if key == "remedy":
            raise ConfigError(key, "needs no search: remedy: best chooses on validation data.")
        has_ends = values.low is not None and values.high is not None and values.low < values.high
        if values.choices is None and not has_ends:
            raise ConfigError(key, "needs low below high, or a list of choices.")
        if values.log and (values.low or 0) <= 0:
            raise ConfigError(key, "needs low above 0 to be searched on a log scale.")
    free = {key: values for key, values in search.space.items() if key not in pinned}
    return replace(search, space=free) if free or may_be_empty else None


def check_idle_keys(
    written: Mapping[str, Any], points: Sequence[GridPoint], *more_settings: Settings
) -> None:
    """Refuse a key that no cell would use: its shape, or its kind of schedule, was probably forgotten."""
    shape_keys = {name: (*shape.keys, "head_classes") for name, shape in SHAPES.items()}
    all_settings = [*more_settings, *(point.settings for point in points)]
    for selector, keys_by_choice in (
        ("dataset.shape", shape_keys),
        ("training.schedule.kind", SCHEDULE_KEYS),
    ):
        if any(point.search and {selector, "variant"} & set(point.search.keys) for point in points):
            continue
        chosen = sorted({attrgetter(selector)(settings) for settings in all_settings})
        _check_keys_of_choices(written, selector, keys_by_choice, chosen)


def _check_keys_of_choices(
    written: Mapping[str, Any], selector: str, keys_by_choice: Mapping[str, Sequence[str]], chosen: list[str]
) -> None:
    section, _, noun = selector.rpartition(".")
    for key in sorted({key for keys in keys_by_choice.values() for key in keys}):
        users = [choice for choice, keys in keys_by_choice.items() if key in keys]
        if written.get(f"{section}.{key}") is not None and not set(users) & set(chosen):
            fix = f"Remove it, or set {selector} to {' or '.join(users)}."
            raise ConfigError(f"{section}.{key}", f"does nothing with {noun} {' or '.join(chosen)}. {fix}")
