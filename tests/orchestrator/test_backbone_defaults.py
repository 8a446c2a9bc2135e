"""Settings whose defaults depend on the backbone, and the trials that must keep their ids."""

import pytest

import orchestrator
from orchestrator.planning.plan import make_plan
from search_spaces.config.training import Augment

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
        (INCEPTION, {"optimizer": "adamw"}),
        ({"name": "resnet18"}, {"lr": 0.001}),
    ],
)
def test_other_trials_are_as_they_were(planned, model, training):
    assert recipe_of(planned(model, **training)) == AS_BEFORE


def test_a_workspace_is_reported_with_the_defaults_that_it_ran_with(study, run_here, tmp_path, monkeypatch):
    file = study({"a": {}}, dataset={"shape": "uniform", "classes": 2, "images": 2})
    (trial,) = run_here(file).results["trial"]
    later_defaults = {"adamw": {"clip_norm": 1.0}}
    monkeypatch.setattr(
        "trainables.backbones.timm_backbone.TimmBackbone.training_defaults", lambda *_: later_defaults
    )
    assert list(orchestrator.results(file)["trial"]) == [trial]
    assert list(orchestrator.plan(file)["status"]) == ["todo"]


def test_a_probe_of_random_weights_is_refused(study, command):
    status, _, err = command("plan", study({"a": {"training": {"init": "probe"}}}))
    assert (status, "there is nothing to probe" in err) == (2, True)
