"""Recipes that change the update, take several views or learn from another experiment."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from torch.nn import functional

import orchestrator
from search_spaces.errors import BadInput
from storage.workspace.layout import Workspace
from tests.support import CPU
from tests.two_processes import run_on_two
from trainables.backbones.model_files import SavedModel
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.trial import run_trial
from trainables.worker import Worker

EXAMPLES = Path(__file__).parents[2] / "examples"
DATASET = {"shape": "uniform", "classes": 4, "images": 8}
TRAINING = {
    "lr": 0.01,
    "weight_decay": 0,
    "batch_size": 16,
    "max_epochs": 2,
    "select": "last",
    "schedule": {"kind": "constant"},
}
EMPTY = "def __init__(self, counts): pass\n"
WIDTH = 96  # of test_resnet's features
RECIPES = {
    "sam": {"use": f"{EXAMPLES}/sam.py:Sam"},
    "contrastive": {"use": f"{EXAMPLES}/contrastive.py:Contrastive", "args": {"width": WIDTH}},
    "distillation": {
        "use": f"{EXAMPLES}/distillation.py:Distillation",
        "args": {"teacher": {"experiment": "teacher"}},
    },
    "proco": {"use": f"{EXAMPLES}/proco.py:ProCo", "args": {"width": WIDTH}},
}


@pytest.fixture
def trained(study, run_here, tmp_path, one_thread):
    """Run a student with a recipe, and return the folders of its trial and of its teacher's."""

    def run(recipe, **training):
        experiments = {"student": {"training": {"recipe": recipe, **training}}}
        experiments |= {"teacher": {"training": {"lr": 0.02}}} if "teacher" in str(recipe) else {}
        outcome = run_here(study(experiments, dataset=DATASET, training=TRAINING))
        assert outcome.failed == {}
        return [Workspace.open(str(tmp_path / "runs/study")).trial(name) for name in outcome.results["trial"]]

    return run


@pytest.fixture
def recipe(tmp_path):
    def write(body, **args):
        text = (
            "import torch\nfrom torch import nn\nfrom torch.nn.functional import cross_entropy\nclass Own:\n"
        )
        (tmp_path / "own.py").write_text(
            text + "\n".join(f"    {line}" for line in body.strip().splitlines())
        )
        return {"use": "own.py:Own", "args": args}

    return write


def start_over(folder):
    folder.reopen()
    folder.state.remove()


def plain_sam(network, optimizer, images, targets, **_):
    functional.cross_entropy(network(images), targets).backward()
    statistics = copy.deepcopy(dict(network.named_buffers()))
    length = torch.cat([each.grad.flatten() for each in network.parameters()]).norm()
    shifts = [0.05 * each.grad / length for each in network.parameters()]
    torch._foreach_add_([each.data for each in network.parameters()], shifts)
    optimizer.zero_grad()
    functional.cross_entropy(network(images), targets).backward()
    torch._foreach_sub_([each.data for each in network.parameters()], shifts)
    network.load_state_dict(statistics, strict=False)


def plain_contrastive(network, optimizer, images, targets, projection, **_):
    assert len(images) == 32
    assert torch.equal(*targets.chunk(2))
    assert not torch.equal(*images.chunk(2))
    features = network.forward_head(network.forward_features(images), pre_logits=True)
    points = functional.normalize(projection(features), dim=1)
    terms = []
    for anchor in range(len(points)):
        others = [index for index in range(len(points)) if index != anchor]
        likeness = (points[others] @ points[anchor] / 0.1).log_softmax(dim=0)
        terms.append(-likeness[targets[others] == targets[anchor]].mean())
    (functional.cross_entropy(network.fc(features), targets) + 0.5 * torch.stack(terms).mean()).backward()


def plain_distillation(network, optimizer, images, targets, teacher, **_):
    scores = network(images)
    with torch.no_grad():
        soft = (teacher.eval()(images) / 2).softmax(dim=1)
    (
        0.5 * functional.cross_entropy(scores, targets) + 2 * functional.cross_entropy(scores / 2, soft)
    ).backward()


@pytest.mark.parametrize("backward", [plain_sam, plain_contrastive, plain_distillation])
def test_an_example_equals_a_plain_loop(trained, backward):
    student, *teacher = trained(RECIPES[backward.__name__.removeprefix("plain_")])
    student.state.remove()
    start = TrainingLoop(TrialData(student), CPU)  # for the starting weights and the crops
    network = copy.deepcopy(start.network).train()
    projection = getattr(start.stepper.recipe.own[0], "projection", torch.nn.Identity())
    optimizer = torch.optim.SGD([*network.parameters(), *projection.parameters()], 0.01, momentum=0.9)
    teacher = teacher and SavedModel(teacher[0].model).loaded.network
    for batch in start.micro_batches(1):
        optimizer.zero_grad()
        images = start.stepper.objective.colour(batch.pixels, batch.jitter)
        backward(network, optimizer, images, batch.targets, projection=projection, teacher=teacher)
        optimizer.step()
    saved = SavedModel(student.model).loaded.network.state_dict()
    assert not torch.allclose(
        saved["conv1.0.weight"], start.network.state_dict()["conv1.0.weight"], atol=1e-3
    )
    torch.testing.assert_close(saved, network.state_dict(), atol=2e-4, rtol=1e-3, check_stride=False)


@pytest.mark.parametrize("name", RECIPES)
def test_an_example_resumes_within_an_epoch_to_the_same_curves_and_scores(trained, name):
    folder, *_ = trained(RECIPES[name], piece_size=8)
    history, scores = folder.history(), folder.scores()["test"]
    start_over(folder)
    attempts = 0
    while not folder.result():
        answers = iter([False])
        run_trial(
            folder, Worker(CPU.device, 1, is_asked_to_pause=lambda answers=answers: next(answers, True))
        )
        attempts += 1
    assert attempts == 4
    assert folder.history() == history
    assert np.array_equal(folder.scores()["test"], scores)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sam", "contrastive", "distillation"])
def test_an_example_gives_the_same_on_two_workers(trained, tmp_path, name):
    folder, *_ = trained(RECIPES[name], piece_size=8)
    history, scores = folder.history(), folder.scores()["test"]
    start_over(folder)
    run_on_two(folder, tmp_path, last_epochs=(1, None))
    np.testing.assert_allclose(folder.scores()["test"], scores, atol=1e-3)
    for ours, alone in zip(folder.history(), history, strict=True):
        assert ours.values() == pytest.approx(alone.values(), abs=0.02)


def test_procos_normaliser_is_bessels():
    from runpy import run_path

    from scipy.special import ive

    concentrations = np.array([5.0, 60.0, 500.0, 1e4])
    exact = np.log(ive(63, concentrations)) + concentrations - 63 * np.log(concentrations)
    ours = run_path(f"{EXAMPLES}/proco.py")["log_normaliser"](torch.tensor(concentrations) ** 2).numpy()
    np.testing.assert_allclose(np.diff(ours), np.diff(exact), atol=2e-3)


def test_the_terms_of_a_loss_are_curves(trained):
    (folder,) = trained(RECIPES["contrastive"])
    for row in folder.history():
        assert row.train_loss == pytest.approx(
            row.curves["cross_entropy"] + 0.5 * row.curves["contrast"], rel=1e-5
        )


def test_an_own_optimizer_keeps_its_rate_under_the_studys_schedule(trained, recipe):
    schedule = {"kind": "step", "milestones": [1]}
    body = f"{EMPTY}def optimizer(self, groups): return torch.optim.SGD(groups, 0.03, 0.9)"
    (own,) = trained(recipe(body), schedule=schedule, layer_decay=0.8)
    (built_in,) = trained(None, schedule=schedule, layer_decay=0.8, lr=0.03)
    assert [row.lr for row in own.history()] == pytest.approx([0.03, 0.003])
    np.testing.assert_allclose(own.scores()["test"], built_in.scores()["test"], atol=1e-4)


def test_a_rate_that_an_own_optimizer_ignores_cannot_vary(study, recipe):
    def plan(parameters):
        body = f"{EMPTY}def optimizer(self, {parameters}): return torch.optim.Adagrad(groups)"
        return orchestrator.plan(
            study({"a": {"training": {"recipe": recipe(body)}, "grid": {"training.lr": [0.1, 0.2]}}})
        )

    assert plan("groups, lr")["trial"].nunique() == 2
    with pytest.raises(BadInput, match="Give that method a parameter lr"):
        plan("groups")


def test_rows_are_the_places_of_the_images(trained, recipe):
    body = """
views = 2
def __init__(self, counts):
    self.labels = torch.repeat_interleave(counts)
def partners(self, targets, epoch, generator):
    return torch.randperm(len(targets), generator=generator)
def batch(self, images, targets, epoch, generator, rows):
    assert torch.equal(self.labels[rows], targets)
    return images.chunk(2)[0], targets.chunk(2)[0]
def loss(self, scores, targets, features, epoch, rows):
    return {"loss": cross_entropy(scores, targets), "right": self.labels[rows] == targets, "mean_row": rows}
"""
    (folder,) = trained(recipe(body))
    assert [(row.curves["right"], row.curves["mean_row"]) for row in folder.history()] == [(1, 15.5)] * 2


def test_what_a_recipe_puts_in_eval_mode_stays_so(trained, recipe):
    body = """
def __init__(self, counts):
    self.frozen = nn.Dropout().eval()
    self.free = nn.Dropout()
def parameter_groups(self, network):
    self.layers = [network.bn1.eval(), network.layer1]
    return [{"params": network.parameters()}]
def loss(self, scores, targets, features, epoch):
    if epoch == 2:
        self.layers[1].eval()
    modes = [each.training for each in (self.frozen, self.free, *self.layers)]
    return {"loss": cross_entropy(scores, targets), "modes": int("".join(str(int(mode)) for mode in modes))}
"""
    (folder,) = trained(recipe(body), max_epochs=3)
    assert [row.curves["modes"] for row in folder.history()] == [101, 100, 100]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "def after_epoch(self): pass\ndef step(self, optimizer, closure): closure()",
            "nothing calls the method after_epoch",
        ),
        ("def optimiser(self, groups): pass", "Did you mean optimizer"),
        ("def step(self, optimizer, closure): optimizer.step()", "step must call closure"),
        ("def optimizer(self, groups): pass", "must return a torch.optim.Optimizer"),
        ("def loss(self, scores, *_): return {'total': scores.sum()}", "needs the entry loss"),
        (
            "def loss(self, scores, *_): return {'loss': scores.sum(), 'val_loss': 0}",
            "cannot be called 'val_loss'",
        ),
        ("views = 0", "views cannot be 0"),
    ],
)
def test_a_mistake_shows_in_the_plan(study, recipe, body, message):
    with pytest.raises(BadInput, match=message):
        orchestrator.plan(study({"a": {"training": {"recipe": recipe(EMPTY + body)}}}))


def test_a_helper_that_the_recipe_calls_is_no_mistake(study, recipe):
    body = f"{EMPTY}def twice(self, x): return 2 * x\ndef loss(self, s, *_): return self.twice(s)"
    assert list(orchestrator.plan(study({"a": {"training": {"recipe": recipe(body)}}}))["status"]) == ["todo"]


READS_A_FILE = """
def __init__(self, counts, weights):
    self.weight = float(open(weights).read()) if weights else None
def classifier(self, width, classes):
    return nn.Linear(width, classes)
def loss(self, scores, targets, features, epoch):
    return {"loss": cross_entropy(scores, targets), "weight": self.weight}
"""


def test_a_file_among_the_arguments_is_hashed_and_travels(trained, recipe, tmp_path):
    (tmp_path / "w.txt").write_text("3")
    (first,) = trained(recipe(READS_A_FILE, weights={"file": "w.txt"}))
    file = tmp_path / "study.yaml"
    as_run = yaml.safe_load((tmp_path / "runs/study/study-as-run.yaml").read_text())
    assert as_run["experiments"]["student"]["training"]["recipe"]["args"] == {
        "weights": {"file": f"{tmp_path}/w.txt"}
    }

    (tmp_path / "w.txt").write_text("4")
    assert list(orchestrator.plan(file)["status"]) == ["todo"]
    assert "w.txt" in orchestrator.results(file)["caveat"][0]

    (tmp_path / "w.txt").unlink()
    start_over(first)
    run_trial(first, CPU)
    assert first.history()[0].curves["weight"] == 3
    assert SavedModel(first.model).loaded.network(torch.zeros(1, 3, 32, 32)).shape == (1, 4)

    (tmp_path / "moved.txt").write_text("3")
    assert trained(recipe(READS_A_FILE, weights={"file": "moved.txt"})) == [first]


def test_a_plain_path_is_hashed_unless_the_class_writes_files(study, recipe, tmp_path, command):
    def trial_ids(source):
        for text in "34":
            (tmp_path / "w.txt").write_text(text)
            own = recipe(source, weights=str(tmp_path / "w.txt"))
            yield orchestrator.plan(study({"a": {"training": {"recipe": own}}}))["trial"][0]

    assert len(set(trial_ids(READS_A_FILE))) == 2
    assert len(set(trial_ids(READS_A_FILE + "\ndef _log(path): open(path, 'a')"))) == 1
    file = tmp_path / "study.yaml"
    assert "If your class reads it" in " ".join("".join(command("plan", file)[1:]).split())


STILL = {"init": "keep", "lr": 1e-12, "batch_norm": "frozen", "max_epochs": 1, "select": "last"}


@pytest.mark.parametrize("first", [{}, {"loss": "ldam"}], ids=["linear", "cosine"])
def test_a_second_stage_starts_from_the_model_of_its_seed_and_grid(study, run_here, first):
    grid = {"dataset.classes": [3, 4]}
    experiments = {
        "second": {"start_from": "first", "training": STILL | first, "grid": grid},
        "first": {"training": first, "grid": grid},
    }
    file = study(experiments, dataset=DATASET, seeds=[0, 1])
    results = run_here(file, only="second").results.set_index(["experiment", "dataset.classes", "seed"])
    assert results["trial"].nunique() == 8
    for place in results.loc["first"].index:
        scores = [orchestrator.scores(file, results.loc[name].loc[place, "trial"]) for name in experiments]
        pd.testing.assert_frame_equal(*scores, atol=1e-3)


def test_a_probe_starts_from_the_winner_of_a_search_in_its_own_fold(study, run_here, tmp_path):
    search = {"trials": 2, "space": {"training.lr": [0.01, 0.001]}}
    experiments = {"first": {"search": search}, "second": {"start_from": "first", "method": "svm"}}
    file = study(
        experiments, dataset={"shape": "all"}, split={"folds": 2, "val": 2}, training={"max_epochs": 1}
    )
    assert run_here(file).exit_status == 0
    first, second = json.loads((tmp_path / "runs/study/studies/study/cells.json").read_text())["cells"]
    workspace = Workspace.open(str(tmp_path / "runs/study"))
    starts = [
        workspace.trial(name).spec().model.starting_trial for name in (second["trial"], *second["folds"])
    ]
    assert starts == [first["trial"], *first["folds"]]


def test_a_second_stage_fails_with_its_first_and_runs_once_that_is_mended(
    study, run_here, fragile_losses, tmp_path
):
    first = {"training": {"loss": fragile_losses["training"]["loss"] | {"args": {"how": "bug"}}}}
    file = study({"first": first, "second": {"start_from": "first"}}, dataset=DATASET)
    assert "needs the model of trial" in run_here(file).failed["second"]
    (tmp_path / "mended").touch()
    assert run_here(file).exit_status == 0


def test_a_weights_file_keeps_its_classifier_only_for_its_classes(study, run_here, tmp_path):
    (trial,) = run_here(study({"first": {}}, dataset=DATASET)).results["trial"]
    model = shutil.copytree(tmp_path / f"runs/study/trials/{trial}/model", tmp_path / "model")
    second = {
        "model": {"weights": f"{model}/model.safetensors"},
        "training": STILL,
        "grid": {"dataset.classes": [4, 3]},
    }
    file = study({"first": {}, "second": second}, dataset=DATASET)
    outcome = run_here(file)
    assert "other classes" in outcome.short["second classes=3"]
    pd.testing.assert_frame_equal(
        *(orchestrator.scores(file, name) for name in ("first", "second")), atol=1e-3
    )


@pytest.mark.parametrize(
    ("experiments", "message"),
    [
        ({"b": {"start_from": "c"}}, "names c, which is no experiment"),
        ({"a": {"start_from": "b"}, "b": {"start_from": "a"}}, "a needs b needs a"),
        (
            {"a": {"grid": {"training.lr": [1, 2]}}, "b": {"start_from": "a"}},
            "needs one model of a, and 2 agree",
        ),
        ({"a": {"seeds": [1, 2]}, "b": {"start_from": "a"}}, "at seed 0"),
        ({"a": {"method": "svm"}, "b": {"start_from": "a"}}, "Name a fine-tune"),
        ({"a": {}, "b": {"start_from": "a", "model": {"name": "test_vit"}}}, "trains test_resnet"),
        ({"b": {"training": {"init": "keep"}}}, "cannot be keep with random weights"),
    ],
)
def test_a_start_that_cannot_be_is_refused(study, experiments, message):
    with pytest.raises(BadInput, match=message):
        orchestrator.plan(study(experiments))
