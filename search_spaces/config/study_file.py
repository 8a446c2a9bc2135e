"""A study file's text into a `Study`: overrides merged, grids expanded, every cell checked."""

import copy
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from search_spaces.config.experiments import (
    LEADER_KEY,
    check_idle_keys,
    expand_experiment,
    nest_dotted_keys,
    read_experiments,
    read_variants,
)
from search_spaces.config.following import leader_of
from search_spaces.config.keys import field_types, flatten, merge, without_keys, without_sections
from search_spaces.config.references import refuse_unknown_experiment
from search_spaces.config.settings import Settings
from search_spaces.config.study import KEPT_SPLIT_ENDING, MAIN_TEST, GridPoint, Source, Study, StudySettings
from search_spaces.config.validation import KeyLocations, validate
from search_spaces.config.yaml_text import parse_yaml
from search_spaces.errors import BadInput, ConfigError
from search_spaces.metrics import SELECTION_METRICS, TEST_METRICS

MAX_CELLS = 100_000
# Columns of the result tables, which a user's metric must not hide
RESERVED_NAMES = re.compile(
    "experiment|seeds?|trial|superseded|outcome|learning|caveat|remedy_applied|predictions|classes|train_images|imbalance_ratio|"
    "epochs|best_epoch|penalty|loss|study|marks|test|test_images|other_classes|training_copies|val_.*"
)


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Read `--set dotted.key=value` arguments."""
    values = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals):
            raise BadInput(f"--set {override}: write it as dotted.key=value.")
        values[key], _ = parse_yaml(text, f"--set {key}", key)
    return values


def parse_options(values: Mapping[str, Any]) -> StudySettings:
    """Check the study-wide keys that a command took as options."""
    with KeyLocations("options").reporting():
        return _check_study_settings(nest_dotted_keys(values))


def parse_study(
    text: str, origin: str, default_name: str, overrides: Mapping[str, Any] | None = None
) -> Study:
    """Check and expand a study. `overrides` beat the file, its experiments' own values included."""
    overrides = overrides or {}
    document, lines = parse_yaml(text, origin)
    if not isinstance(document, dict):
        raise BadInput(f"{origin} is not a study: it needs the keys collection and experiments.")
    return build_study(document, KeyLocations(origin, lines, list(overrides)), default_name, overrides)


def build_study(
    document: Mapping[str, Any],
    locations: KeyLocations,
    default_name: str,
    overrides: Mapping[str, Any] | None = None,
) -> Study:
    """Check and expand a study's keys."""
    overrides = overrides or {}
    document = copy.deepcopy(dict(document))
    with locations.reporting():
        experiments = read_experiments(document.pop("experiments", None), overrides)
        variants = read_variants(document.pop("variants", None), overrides)
        top_overrides = nest_dotted_keys(without_sections(overrides, ["experiments", "variants"]))
        document = merge(nest_dotted_keys(document), top_overrides)
        shared = {key: document.pop(key) for key in field_types(Settings) if key in document}
        study_settings = _check_study_settings(document)
        shared_settings = validate(Settings, shared)
        if not experiments:
            raise ConfigError("experiments", "is missing or empty. The least is: experiments: {baseline: {}}")

    for name, experiment in experiments.items():
        if "seeds" in experiment and "seeds" not in overrides:
            with locations.reporting(f"experiments.{name}."):
                experiment["seeds"] = _check_seeds(
                    validate(StudySettings, {"seeds": experiment["seeds"]}).seeds
                )
        else:
            experiment["seeds"] = study_settings.seeds
    _check_cell_count(experiments.values(), locations.origin)

    setting_overrides = {key: value for key, value in top_overrides.items() if key in shared}
    points: list[GridPoint] = []
    for name, experiment in experiments.items():
        here = f"experiments.{name}."
        with locations.reporting(f"{here}grid.", f"{here}search.space.", f"{here}search.", here, ""):
            points += expand_experiment(name, experiment, shared, setting_overrides, variants)

    points = [replace(point, number=number) for number, point in enumerate(points)]
    with locations.reporting():
        check_idle_keys(flatten(shared), points, shared_settings)
        for point in points:
            searches = (other.search for other in points if other.experiment == point.leader)
            if (
                point.leader
                and "search" not in experiments.get(point.leader, {"search": None})
                and not any(searches)
            ):
                raise ConfigError(
                    f"experiments.{point.experiment}.{LEADER_KEY}",
                    f"names {point.leader}, which has no search.",
                )
            leader_of(point, points)
        for name in study_settings.run_first:
            refuse_unknown_experiment("run_first", name, list(experiments))
    study_settings = replace(study_settings, name=study_settings.name or default_name)
    pinned = flatten(setting_overrides)
    searching = {point.experiment for point in points if point.search}
    as_run = merge(document, shared) | {
        "variants": {name: _variant_without(variant, pinned) for name, variant in variants.items()},
        "experiments": {
            name: _without_pinned(experiment, pinned, name in searching)
            for name, experiment in experiments.items()
        },
    }
    return Study(**vars(study_settings), points=tuple(points), document=as_run)


def _variant_without(variant: Mapping[str, Any], pinned: Iterable[str]) -> dict[str, Any]:
    kept = without_keys(variant, [f"{section}{key}" for key in pinned for section in ("", "search.space.")])
    return kept if kept.get("search", {}).get("space") else without_keys(kept, ["search"])


def _without_pinned(experiment: Mapping[str, Any], pinned: Iterable[str], has_search: bool) -> dict[str, Any]:
    """Take out of an experiment the keys that `--set` has fixed for all."""
    keys = [f"{section}{key}" for key in pinned for section in ("", "grid.", "search.space.")]
    kept: dict[str, Any] = without_keys(experiment, keys) | {"seeds": list(experiment["seeds"])}
    return {key: value for key, value in kept.items() if value != {} and (has_search or key != "search")}


def _check_study_settings(plain: Mapping[str, Any]) -> StudySettings:
    plain = {key: value for key, value in plain.items() if value is not None}
    if isinstance(tests := plain.get("tests"), dict):
        plain["tests"] = {
            name: {"path": each} if isinstance(each, str) else each for name, each in tests.items()
        }
    if isinstance(trust := plain.get("trust"), dict) and "escape" in trust:
        plain["trust"] = trust | {"escape": _escape_in_percent(trust["escape"])}
    settings = validate(StudySettings, plain)
    _check_metrics(settings)
    _check_tests(settings.tests)
    source = settings.collection
    if not source.location:
        raise ConfigError("collection", "is missing: give the folder or the manifest of your images.")
    if source.path and (source.train or source.val or source.test):
        raise ConfigError("collection", "takes either path, or train with val and test.")
    _check_seeds(settings.seeds)
    many, few = settings.report.shots
    if not many >= few >= 1:
        raise ConfigError("report.shots", f"cannot be {[many, few]}: give the larger first, as in [100, 20].")
    split = settings.split
    if split.source is None:
        split = replace(split, source="given" if source.train else "drawn")
    is_manifest = split.extend and not split.extend.endswith(KEPT_SPLIT_ENDING)
    if is_manifest and split.source == "given":
        raise ConfigError("split.extend", "cannot be used with a given split.")
    if is_manifest and split.folds:
        raise ConfigError(
            "split.folds", "cannot be used with a manifest in split.extend, which has no folds."
        )
    if split.folds and split.source == "given":
        raise ConfigError("split.folds", "cannot be used with a given split. Set split.source: drawn.")
    return replace(settings, split=split)


def _escape_in_percent(written: Any) -> Any:
    """Other thresholds are far above 1%, so a small value of theirs is plainly a share. This one could be either."""
    with suppress(TypeError, ValueError):
        if 0 < (value := float(written)) < 1:
            raise ConfigError(
                "trust.escape",
                f"could mean {value:g}% or {100 * value:g}%. Write one of those, with the sign.",
            )
    return written.removesuffix("%") if isinstance(written, str) else written


def _check_metrics(settings: StudySettings) -> None:
    taken = {*TEST_METRICS, *field_types(Settings)}
    for name, metric in settings.metrics.items():
        if not (name.isidentifier() and name.isascii()) or name in taken or RESERVED_NAMES.fullmatch(name):
            problem = "needs a name of letters, digits and underscores that no column of results.csv has."
            raise ConfigError(f"metrics.{name}", problem)
        if not metric.use.rpartition(":")[0].endswith(".py"):
            raise ConfigError(
                f"metrics.{name}.use", f"cannot be {metric.use!r}: write it as my_file.py:my_function."
            )
    known = [*SELECTION_METRICS, *settings.metrics]
    if settings.select_by not in (None, *known):
        raise ConfigError(
            "select_by", f"cannot be {settings.select_by}: it should be one of {', '.join(known)}."
        )


def _check_tests(tests: Mapping[str, Source]) -> None:
    for name, source in tests.items():
        if name == MAIN_TEST or not re.fullmatch(r"[\w -]+", name):
            problem = f"needs a name of letters, digits, dashes and underscores, other than {MAIN_TEST}."
            raise ConfigError(f"tests.{name}", problem)
        if not source.path:
            raise ConfigError(f"tests.{name}", "needs the path of a folder or a manifest.")


def _check_seeds(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**32 for seed in seeds):
        raise ConfigError("seeds", f"cannot be {list(seeds)}: give different whole numbers from 0.")
    return seeds


def _check_cell_count(experiments: Iterable[Mapping[str, Any]], origin: str) -> None:
    cells = 0
    for experiment in experiments:
        points = math.prod(len(values) for values in experiment["grid"].values())
        cells += points * len(experiment["seeds"])
    if cells > MAX_CELLS:
        raise BadInput(f"{origin} has {cells:,} cells, over the limit of {MAX_CELLS:,}. Use smaller grids.")
