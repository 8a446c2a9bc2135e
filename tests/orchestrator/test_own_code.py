"""A user's recipe and network, variants, and the settings that are refused because they would do nothing."""

import json
import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import orchestrator
from search_spaces.config.settings import Dataset
from search_spaces.config.training import OwnClass
from storage.workspace.layout import Workspace
from tests.support import CPU, trial
from tests.two_processes import run_on_two, run_until
from trainables.backbones.model_files import SavedModel
from trainables.trial import run_trial

SKEWED = {"shape": "head_tail", "classes": 4, "head_classes": 2, "head_images": 12, "tail_images": 2}
EVERYTHING = """import numpy as np
import torch
from torch import nn


class Everything:
    def __init__(self, counts, remembers=False):
        self.remembers = remembers
        self.temperature = nn.Parameter(torch.ones(()))
        self.draws = 0
        self.losses = [0.0]
        self.centre = torch.zeros(())

    def classifier(self, width, classes):
        self.head = nn.Sequential(nn.Linear(width, 7), nn.Tanh(), nn.Linear(7, classes))
        return self.head

    def sample(self, targets, epoch, generator):
        self.draws += 1
        return torch.randint(len(targets), (16 + 8 * self.draws,), generator=generator)

    def batch(self, images, targets, epoch, generator):
        noise = torch.rand((), generator=generator) + np.random.rand() + torch.rand(())
        return images + 0.1 * noise, torch.eye(4)[targets] * 0.9 + 0.025

    def loss(self, scores, targets, features, epoch):
        losses = nn.functional.cross_entropy(scores / self.temperature, targets, reduction="none")
        if self.remembers:
            self.losses.append(losses.mean().item())
            self.centre = 0.5 * self.centre + 0.5 * features.mean().detach()
        return losses * (1 + np.mean(self.losses)) + 0.1 * (features - self.centre).square().mean(dim=1)

    def parameter_groups(self, network):
        return [{"params": self.head.parameters(), "lr": 0.01}, {"params": network.encoder.layer4.parameters()}]
"""
NETWORK = """from torch import nn


def encoder(width=6):
    return nn.Sequential(nn.Conv2d(3, width, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def whole(num_classes, width=6):
    return nn.Sequential(encoder(width), nn.Linear(width, num_classes))
"""


def own_trial(workspace, images, **args):
    options = {"optimizer": "sgd", "lr": 0.002, "batch_size": 16, "piece_size": 8, "select": "last"}
    recipe = OwnClass(use="x.py:Everything", args=args)
    return trial(
        workspace, images, dataset=Dataset(**SKEWED), recipe=recipe, sources={"recipe": EVERYTHING}, **options
    )


def test_a_recipe_resumes_with_its_parameters_and_plain_attributes(tmp_path, images):
    alone, resumed = (own_trial(tmp_path / place, images, remembers=True) for place in "ab")
    run_trial(alone, CPU)
    for last_epoch in (1, 2, None):
        run_until(resumed, CPU, last_epoch)
    assert resumed.history() == alone.history()
    assert np.array_equal(resumed.scores()["test"], alone.scores()["test"])


@pytest.mark.slow
def test_a_recipe_gives_the_same_on_two_workers_and_trains_only_what_it_lists(tmp_path, images):
    alone, shared = (own_trial(tmp_path / place, images) for place in "ab")
    run_trial(alone, CPU)
    run_on_two(shared, tmp_path, last_epochs=(2, None))
    np.testing.assert_allclose(shared.scores()["test"], alone.scores()["test"], atol=1e-3)
    encoder = SavedModel(alone.model).loaded.network.encoder
    assert (encoder.bn1.weight == 1).all()
    assert encoder.layer4[0].bn2.bias.any()


@pytest.mark.parametrize(
    "settings",
    [
        {"training": {"recipe": {"use": "own.py:Everything"}}},
        {"model": {"name": "net.py:encoder", "args": {"width": 5}}},
        {"model": {"name": "net.py:whole"}, "method": "probe"},
        {"training": {"loss": "ldam"}, "remedy": "tau_norm"},
        {"model": {"views": "turns"}},
        {"model": {"views": "mirror"}, "method": "svm"},
    ],
    ids=["classifier", "encoder", "whole network", "cosine", "turns", "mirror"],
)
def test_an_export_gives_its_cells_predictions_once_the_users_files_are_gone(
    study, run_here, command, tmp_path, images, settings
):
    (tmp_path / "own.py").write_text(EVERYTHING)
    (tmp_path / "net.py").write_text(NETWORK)
    file = study({"a": settings}, dataset=SKEWED)
    (row,) = run_here(file).results.to_dict("records")
    expected = pd.read_csv(tmp_path / "runs/study" / row["predictions"])
    for name in ("own.py", "net.py"):
        (tmp_path / name).unlink()
    assert command("export", file, "a", "-o", tmp_path / "model")[0] == 0
    shutil.rmtree(tmp_path / "runs")

    status, _, err = command("predict", tmp_path / "model", images, "-o", tmp_path / "out.csv")
    predicted = pd.read_csv(tmp_path / "out.csv").set_index("image").loc[expected["image"]]
    has_code = ".py" in json.dumps(settings)
    assert status == 0
    assert list(predicted["predicted"]) == list(expected["predicted"])
    assert ("runs that code" in err) == has_code
    assert ("carries Python code" in (tmp_path / "model/README.md").read_text()) == has_code
    alone = runpy.run_path(str(tmp_path / "model/classifier.py"))["Classifier"](str(tmp_path / "model"))
    probabilities = alone.scores([images / image for image in expected["image"]]).softmax(dim=1).amax(dim=1)
    torch.testing.assert_close(
        probabilities.double(), torch.tensor(predicted["probability"].tolist()).double(), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "def loss(self, scores, targets, features, epoch):\n        return scors",
            "own.py, line 5, in loss: NameError",
        ),
        (
            "def loss(self, scores, targets, features, epoch):\n        return scores / (3 - epoch) ** -1",
            "line 5, in loss: ZeroDiv",
        ),
        ("def batch(self, images, targets, epoch, generator)\n        pass", "own.py, line 4: SyntaxError"),
        ("def batch(self, images, targets):\n        pass", "takes 3 positional arguments but 5 were given"),
        (
            "def sample(self, targets, epoch, generator):\n        return [0, 999]",
            "whole numbers from 0 to 27",
        ),
        ("def smaple(self, targets, epoch, generator):\n        pass", "Did you mean sample?"),
        (
            "def sample(self, t, e, g):\n        self.rows = (row for row in t)\n        return [0, 1]",
            "for a checkpoint",
        ),
        ("pass", "has none of the methods"),
    ],
)
def test_a_mistake_in_a_recipe_shows_at_plan(study, command, tmp_path, body, message):
    (tmp_path / "own.py").write_text(
        f"class Own:\n    def __init__(self, counts):\n        pass\n    {body}\n"
    )
    status, _, err = command(
        "plan", study({"a": {"training": {"recipe": {"use": "own.py:Own"}}}}, dataset=SKEWED)
    )
    assert status == 2
    assert message in " ".join(err.split())


@pytest.mark.parametrize(
    ("experiment", "key"),
    [
        (
            {
                "training": {"loss": {"use": "own.py:Everything"}},
                "grid": {"training.label_smoothing": [0, 0.1]},
            },
            "label_smoothing",
        ),
        ({"training": {"recipe": {"use": "own.py:Everything"}, "sampling": "sqrt"}}, "sampling"),
        ({"training": {"recipe": {"use": "own.py:Everything"}, "loss": "focal"}}, "loss"),
        ({"training": {"focal_gamma": 1}}, "focal_gamma"),
        ({"training": {"reweight_from": 4}}, "reweight_from"),
        ({"training": {"loss": "ldam", "classifier": "linear"}}, "classifier"),
        ({"training": {"warmup": "gradual"}}, "warmup"),
        ({"training": {"batch_norm": "frozen"}, "model": {"name": "test_vit"}}, "batch_norm"),
        ({"training": {"layer_decay": 0.5}, "method": "adapter"}, "layer_decay"),
        ({"method": "svm", "grid": {"training.lr": [0.1, 0.2]}}, "lr"),
        ({"training": {"select": "last"}, "grid": {"training.patience": [1, 2]}}, "patience"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(study, command, tmp_path, experiment, key):
    (tmp_path / "own.py").write_text(EVERYTHING)
    status, _, err = command("plan", study({"a": experiment}, dataset=SKEWED))
    assert status == 2
    assert f"training.{key} " in err


@pytest.mark.parametrize(
    "twice",
    [
        {"method": "probe", "remedy": "logit_adjust_fixed"},
        {"training": {"loss": "logit_adjusted"}, "remedy": "logit_adjust_fixed"},
        {"training": {"classifier_stage": {}}, "remedy": "logit_adjust_fixed"},
        {"training": {"loss": "class_balanced", "sampling": "uniform"}},
        {"training": {"loss": "logit_adjusted", "reweight_from": 2}},
    ],
)
def test_a_cell_that_would_adjust_twice_does_not_run(study, twice):
    cells = orchestrator.plan(
        study({"twice": twice, "once": {"remedy": "logit_adjust_fixed"}}, dataset=SKEWED)
    )
    assert list(cells["status"]) == ["short", "todo"]
    assert "up for unequal classes" in cells["reason"][0]


def test_a_report_says_which_cells_ran_other_code(study, run_here, command, tmp_path):
    (tmp_path / "own.py").write_text(EVERYTHING)
    (tmp_path / "net.py").write_text(NETWORK)
    experiments = {
        "own": {"training": {"recipe": {"use": "own.py:Everything"}}},
        "net": {"model": {"name": "net.py:whole"}},
    }
    file = study(experiments, dataset=SKEWED)
    assert not any("other code" in marks for marks in run_here(file).marks.values())
    for name, text, marked in (("own.py", EVERYTHING, ["own"]), ("net.py", NETWORK, ["own", "net"])):
        (tmp_path / name).write_text(f"{text}\nEDITED = True\n")
        out = " ".join(command("report", file)[1].split())
        rows = orchestrator.results(file)
        assert f"ran an earlier text of {name}" in out
        assert list(rows["experiment"][rows["caveat"].fillna("").str.contains("earlier text")]) == marked
    assert list(orchestrator.plan(file)["status"]) == ["todo", "todo"]


def test_variants_lie_between_an_experiment_and_its_grid_and_name_its_rows(study, run_here, command):
    variants = {"lr0.5": {"training.lr": 0.5, "training.max_epochs": 2}, "frozen": {"method": "svm"}}
    grid = {"variant": ["lr0.5", "frozen"], "training.max_epochs": [1]}
    file = study(
        {"a": {"training": {"lr": 0.1}, "grid": grid}, "b": {"variant": "frozen"}},
        variants=variants,
        dataset=SKEWED,
    )
    outcome = run_here(orchestrator.load_study(file, overrides=["variants.lr0.5.training.batch_size=4"]))
    rows = outcome.results
    assert list(rows["variant"]) == ["lr0.5", "frozen", "frozen"]
    assert rows.loc[0, ["training.lr", "training.max_epochs", "training.batch_size"]].tolist() == [0.5, 1, 4]
    assert rows["trial"][1] == rows["trial"][2]
    assert list(outcome.points) == [
        "a variant=lr0.5 max_epochs=1",
        "a variant=frozen max_epochs=1",
        "b variant=frozen",
    ]
    assert "Did you mean frozen?" in command("plan", file, "--set", "variant=frozn")[2]
    assert (
        "variants.frozen.training.lr" in command("plan", file, "--set", "variants.frozen.training.lr=-1")[2]
    )


def test_each_row_leads_to_predictions_that_score_what_it_states(study, run_here, tmp_path):
    for name, split in (("held", {"test": 6, "val": 3}), ("folds", {"folds": 2, "val": 1})):
        experiment = {
            "method": "svm",
            "svm": {"penalties": [1e-4]},
            "grid": {"remedy": ["none", "ncm", "best"]},
        }
        file = study({"a": experiment}, f"{name}.yaml", split=split, dataset=SKEWED | {"head_images": 8})
        rows = run_here(file).results
        assert rows["accuracy"].nunique() > 1
        for row in rows.to_dict("records"):
            predictions = pd.read_csv(
                f"{Workspace.open(f'{tmp_path}/runs/{name}').path}/{row['predictions']}"
            )
            assert 100 * (predictions["label"] == predictions["predicted"]).mean() == pytest.approx(
                row["accuracy"]
            )


def test_an_exponential_dataset_shows_the_ratio_that_it_has(study, command):
    experiment = {"dataset": {"shape": "exponential", "top_images": 20}, "grid": {"dataset.ratio": [10, 15]}}
    _, out, err = command("plan", study({"a": experiment}), "--annotations-only", "--json")
    assert [cell["at"] for cell in json.loads(out)["cells"]] == ["ratio=10", "ratio=15 (really 20)"]
    assert "dataset.ratio is 15 (really 20)" in err


def test_the_baselines_template_gives_every_variant_a_cell_that_can_run(command, images, tmp_path):
    assert (
        command("init", images, "--template", "baselines", "--preset", "cpu", "-o", tmp_path / "b.yaml")[0]
        == 0
    )
    cells = orchestrator.plan(tmp_path / "b.yaml")
    assert set(cells["status"]) == {"todo"}
    assert (cells["variant"].nunique(), cells["trial"].nunique()) == (16, 3 * 14)
    assert set(cells["dataset.shape"]) == {"exponential"}
