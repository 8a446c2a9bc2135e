"""What Ray Tune sees of a run, through a callback and through its own TensorBoard logger."""

import struct
from collections import defaultdict

import pytest
from ray import tune
from ray.tune.logger import TBXLoggerCallback
from tensorboardX.proto.event_pb2 import Event

import orchestrator
from storage.workspace.layout import Workspace

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("on_ray", "without_mlflow", "without_page")]
FAILING_LOSS = """import torch
class Failing(torch.nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.calls = 0
    def forward(self, scores, targets):
        self.calls += 1
        assert self.calls <= 2, "a slip"  # later than planning looks
        return scores.sum()
"""


class Watching(tune.Callback):
    def __init__(self):
        self.results = defaultdict(list)
        self.errors = []

    def on_trial_result(self, trial, result, **_):
        self.results[trial.config["cell"]].append(result)

    def on_trial_error(self, trial, **_):
        self.errors.append(trial.config["cell"])


def curve_in(folder, tag):
    """Read a TensorBoard file: each record has a length, a checksum, an event and another checksum."""
    (file,) = folder.glob("events.out.*")
    data = file.read_bytes()
    points = []
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        event = Event.FromString(data[12 : 12 + length])
        points += [value.simple_value for value in event.summary.value if value.tag == tag]
        data = data[16 + length :]
    return points


def test_tune_sees_each_step_why_a_trial_ended_and_its_errors(study, tmp_path):
    (tmp_path / "loss.py").write_text(FAILING_LOSS)
    experiments = {
        "patient": {"training": {"max_epochs": 40, "patience": 2}},
        "two": {"training": {"workers": 2, "max_epochs": 4}},
        "svm": {"method": "svm", "svm": {"patience": None}},
        "failing": {"training": {"loss": {"use": "loss.py:Failing"}}},
    }
    file = study(experiments, dataset={"shape": "uniform", "classes": 3, "images": 7})
    watching = Watching()
    outcome = orchestrator.run(file, callbacks=[watching, TBXLoggerCallback()])

    workspace = Workspace.open(str(tmp_path / "runs/study"))
    for cell, trial in zip(outcome.results["experiment"], outcome.results["trial"], strict=True):
        losses = [row.val_loss for row in workspace.trial(trial).history()]
        assert [result["val_loss"] for result in watching.results[cell]] == pytest.approx(losses)
        (logs,) = (tmp_path / "runs/study/logs/tune").glob(f"{cell}_*")
        assert curve_in(logs, "ray/tune/val_loss") == pytest.approx(losses)
    endings = {cell: results[-1]["stopped_by"] for cell, results in watching.results.items()}
    assert endings == {"patient": "patience", "two": "end", "svm": "end"}
    assert [result["penalty"] for result in watching.results["svm"]] == [1e-4, 1e-3, 0.01, 0.1, 1, 10]
    assert watching.results["two"][0]["config"]["training.workers"] == 2
    assert watching.errors == ["failing"]
    assert outcome.failed == {"failing": "AssertionError: a slip"}
