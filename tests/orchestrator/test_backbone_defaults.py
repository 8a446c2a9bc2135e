"""Settings whose defaults depend on the backbone, and on no other key."""

import json
import re
import typing
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

import orchestrator
from orchestrator.planning.plan import make_plan
from search_spaces.config.families import INCEPTION as INCEPTION_DEFAULTS
from search_spaces.config.families import FamilyDefaults
from search_spaces.config.keys import declared_keys, flatten, merge, nest
from search_spaces.config.training import Augment, Training
from search_spaces.config.validation import check_settings
from search_spaces.errors import BadInput, ConfigError
from search_spaces.trials import resolve_defaults
from tests.support import write_images

INCEPTION = {"image_size": 75}
AS_BEFORE = {"init": "default", "batch_norm": "train", "clip_norm": None, "min_updates": 0}


@pytest.fixture
def planned(study):
    def plan(model, **training):
        return make_plan(orchestrator.load_study(study({"a": {}}, model=model, training=training)))

    return plan


def recipe_of(plan):
    (cell,) = plan.grid_cells
    return {key: getattr(cell.trial.spec.training, key) for key in AS_BEFORE}


def test_pretrained_inception_has_its_own_defaults_and_what_the_user_writes_wins(planned):
    assert recipe_of(planned(INCEPTION)) == {
        "init": "zero",
        "batch_norm": "frozen",
        "clip_norm": 2,
        "min_updates": 64,
    }
    assert recipe_of(planned(INCEPTION, **AS_BEFORE)) == AS_BEFORE


def test_the_changelogs_step_gives_pretrained_inception_the_plain_defaults(planned):
    (cell,) = planned(INCEPTION, augment={"resizer": "pillow"}, **AS_BEFORE).grid_cells
    (plain,) = planned(INCEPTION | {"weights": "random"}).grid_cells
    assert cell.trial.spec.training == plain.trial.spec.training


@pytest.mark.parametrize("eval_crop", [0.875, "full"])
def test_pretrained_inception_has_the_papers_crops_from_the_fast_resizer(planned, eval_crop):
    (cell,) = planned(INCEPTION | {"eval_crop": eval_crop}).grid_cells
    assert cell.trial.spec.training.augment == Augment(resizer="torch")


@pytest.mark.parametrize(
    ("model", "training"),
    [
        (INCEPTION | {"weights": "random"}, {}),
        (INCEPTION, {"optimizer": "adamw", "defaults": "paper"}),
        ({"name": "resnet18"}, {"lr": 0.001, "defaults": "paper"}),
    ],
)
def test_random_weights_and_the_papers_defaults_have_the_plain_recipe(planned, model, training):
    assert recipe_of(planned(model, **training)) == AS_BEFORE


def test_a_workspace_is_reported_with_the_defaults_that_it_ran_with(study, run_here, tmp_path, monkeypatch):
    file = study({"a": {}}, dataset={"shape": "uniform", "classes": 2, "images": 2})
    (trial,) = run_here(file).results["trial"]
    later_defaults = FamilyDefaults({"clip_norm": 1.0})
    monkeypatch.setattr(
        "trainables.backbones.timm_backbone.TimmBackbone.training_defaults", lambda *_: later_defaults
    )
    assert list(orchestrator.results(file)["trial"]) == [trial]
    assert list(orchestrator.plan(file)["status"]) == ["todo"]


def test_a_probe_of_random_weights_is_refused(study, command):
    status, _, err = command("plan", study({"a": {"training": {"init": "probe"}}}))
    assert (status, "there is nothing to probe" in err) == (2, True)


FAMILIES = {
    "inception": {"model": INCEPTION},
    "convolutional": {"model": {"name": "resnet18.a1_in1k"}},
    "transformer": {"model": {"name": "vit_tiny_patch16_224"}},
    "whole frames": {"model": {"name": "resnet18.a1_in1k", "eval_crop": "full"}},
    "adapter": {"model": {"name": "vit_tiny_patch16_224"}, "method": "adapter"},
    "random": {"model": {"name": "resnet18", "weights": "random"}},
}
# Values for the keys whose declaration does not list any
OTHER_VALUES = {
    "augment.area": [[0.3, 0.9]],
    "augment.aspect": [[0.5, 2]],
    "schedule.milestones": [[2]],
    "batch_size": [16],
    "piece_size": [4],
}


def values_of(key):
    literals = [
        word
        for kind in key.types
        if typing.get_origin(kind) is typing.Literal
        for word in typing.get_args(kind)
    ]
    by_type = [
        value
        for kind, values in ((bool, [True, False]), (int, [2]), (float, [0.3]))
        if kind in key.types
        for value in values
    ]
    return OTHER_VALUES.get(key.name, literals + by_type)


def followers_in_the_reference():
    """Read from the manual which keys may change when another is written."""
    text = (Path(__file__).parents[2] / "docs/study-file.md").read_text().partition("| If you write |")[2]
    follows = defaultdict(set)
    for row in text.partition("\n\n")[0].splitlines()[2:]:
        written, following = (re.findall(r"`([\w.]+)", cell) for cell in row.split("|")[1:3])
        for key in written:
            follows[key].update(following)
    return follows


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_changes_only_itself_and_what_the_reference_says_follows_it(study, family):
    plan = make_plan(orchestrator.load_study(study({"a": {}}, training={}, **FAMILIES[family])))
    (cell,) = plan.cells

    def resolved(changes):
        written = merge(
            cell.point.written, *(nest(f"training.{key}", value) for key, value in changes.items())
        )
        settings = plan.inputs.with_defaults(written, {}, check_settings(written))
        return flatten(asdict(resolve_defaults(settings, cell.trial.spec.model).training))

    usual, follows = resolved({}), followers_in_the_reference()
    assert usual["loss"] == "cross_entropy"
    tried = 0
    for key in (key for key in declared_keys(Training) if key.name != "defaults"):
        own_value = [usual[key.name]] if usual.get(key.name) is not None else []
        for value in own_value + values_of(key):
            with suppress(BadInput, ConfigError):  # a key that would do nothing, or clash, is refused
                now = resolved({key.name: value})
                changed = {name for name in usual.keys() & now.keys() if now[name] != usual[name]}
                assert changed <= {key.name, *follows[key.name]}, (key.name, value)
                tried += 1
    assert tried > 90
    assert resolved({"lr": usual["lr"]}) == resolved({"optimizer": usual["optimizer"]}) == usual


def test_a_recipes_own_classifier_starts_as_a_probe_as_its_baselines_do(study, run_here, tmp_path, backbones):
    (tmp_path / "head.py").write_text(
        "from torch import nn\nclass Head:\n    def __init__(self, counts): pass\n"
        "    def classifier(self, width, classes):\n"
        "        return nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, classes))\n"
    )
    grid = {"training.recipe": [None, {"use": "head.py:Head"}]}
    model = {"name": str(backbones / "dinov2")}
    results = run_here(
        study({"a": {"grid": grid}}, model=model, training={"max_epochs": 1, "lr": 1e-9})
    ).results
    assert list(results["training.init"]) == ["probe", "probe"]
    assert results["accuracy"].min() > 60  # where guessing gives 17


def test_a_table_names_every_setting_in_which_its_cells_differ(study, run_here, command, backbones):
    grid = {"training.optimizer": ["adamw", "sgd"]}
    file = study({"a": {"grid": grid}}, model={"name": str(backbones / "dinov2")}, training={"max_epochs": 1})
    run_here(file)
    text = command("table", file, "--rows", "optimizer")[1].replace("\\", "")
    assert "Unlike adamw, sgd has lr: 0.0045, weight_decay: 4e-05." in " ".join(text.split())
    assert list(orchestrator.table(file, rows="optimizer")["training.lr"]) == ["5e-05", "0.0045"]


def test_a_workspace_of_release_0_3_is_reported_with_the_recipe_that_its_keys_chose_then(
    study, run_here, tmp_path, backbones
):
    model = {"name": str(backbones / "dinov2")}
    then = {"loss": "logit_adjusted", "max_epochs": 1, "optimizer": "adamw"}
    (trial,) = run_here(study({"a": {}}, model=model, training=then | {"defaults": "paper"})).results["trial"]
    record = tmp_path / "runs/study/studies/study/inputs.json"
    inputs = json.loads(record.read_text())
    for entry in inputs["backbones"]:
        entry |= {"defaults": None, "training_defaults": {"untuned": then}}
    record.write_text(json.dumps(inputs))
    assert list(orchestrator.results(study({"a": {}}, model=model, training={}))["trial"]) == [trial]


@pytest.mark.parametrize(("side", "size"), [(50, 96), (144, 224), (320, None)])
def test_init_takes_the_image_size_from_the_collection(tmp_path, command, side, size):
    write_images(tmp_path / "photos", [9] * 3, size=(side + 10, side))
    _, _, err = command("init", tmp_path / "photos", "-o", tmp_path / "s.yaml")
    text = (tmp_path / "s.yaml").read_text()
    assert yaml.safe_load(text)["model"].get("image_size") == size
    assert f"at {size or 299} pixels for up to 150 epochs" in " ".join(err.split())
    assert all(
        f"{key}: {value:g}" in text if isinstance(value, float) else f"{key}: {value}" in text
        for key, value in INCEPTION_DEFAULTS.training.items()
    )
