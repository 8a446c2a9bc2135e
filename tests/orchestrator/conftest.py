import json
import os
import sys
from collections import Counter

import pytest

from orchestrator import cli
from orchestrator.execution.ray.session import join_cluster
from tests.orchestrator.browser import browser, page  # noqa: F401
from tests.servers import MlflowServer, s3_server, two_nodes
from trainables.finetune.loop import TrainingLoop

FRAGILE_LOSS = """import os, torch
class Fragile(torch.nn.Module):
    def __init__(self, counts, how):
        super().__init__()
        self.how = how
    def forward(self, scores, targets):
        if len(targets) > 4 and not os.path.exists("FOLDER/mended"):
            with open("FOLDER/attempts", "a") as file:
                file.write(self.how + " ")
            errors = {"memory": torch.OutOfMemoryError("CUDA out of memory"), "bug": ValueError("a slip")}
            raise errors.get(self.how, OSError("away"))
        return torch.nn.functional.cross_entropy(scores, targets)
"""
BASE = {
    "split": {"test": 3, "val": 2},
    "model": {"name": "test_resnet", "weights": "random", "image_size": 32},
    "training": {
        "optimizer": "adamw",
        "lr": 0.01,
        "batch_size": 8,
        "max_epochs": 3,
        "augment": {"area": [0.5, 1]},
    },
}


@pytest.fixture
def study(tmp_path, images):
    """Write a study of the tiny network on the generated images."""

    def write(experiments, file="study.yaml", **keys):
        (tmp_path / file).write_text(
            json.dumps({"collection": str(images), **BASE, **keys, "experiments": experiments})
        )
        return tmp_path / file

    return write


@pytest.fixture
def command(capsys, monkeypatch):
    """Run `longtail` in this process, and return its exit status and its two outputs."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["longtail", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, *capsys.readouterr()

    return call


@pytest.fixture
def one_thread(monkeypatch):
    """Give trials in this process one thread, as each node of the shared Ray has."""
    monkeypatch.setattr("orchestrator.execution.in_process.usable_cores", lambda: 1)


@pytest.fixture
def fragile_losses(tmp_path):
    """An experiment whose three trials raise three kinds of error, until the file `mended` exists."""
    (tmp_path / "losses.py").write_text(FRAGILE_LOSS.replace("FOLDER", str(tmp_path)))
    return {
        "training": {"loss": {"use": "losses.py:Fragile"}},
        "grid": {"training.loss.args.how": ["memory", "bug", "disk"]},
    }


@pytest.fixture(scope="session")
def s3():
    with s3_server() as url:
        os.environ["AWS_ENDPOINT_URL"] = url
        yield url


@pytest.fixture(scope="session")
def nodes(s3, own_cache):
    """The one Ray that the tests share."""
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def on_ray(nodes):
    """Join the shared Ray once, so that runs in this process find warm workers."""
    import ray

    join_cluster(nodes.address)
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    server = MlflowServer(tmp_path_factory.mktemp("mlflow")).start()
    yield server.ready()
    server.kill()


@pytest.fixture
def epochs(monkeypatch):
    """Count the epochs that each trial computes."""
    counts = Counter()
    train_epoch = TrainingLoop.train_epoch

    def counting(loop, *arguments):
        counts[loop.spec.id] += 1
        return train_epoch(loop, *arguments)

    monkeypatch.setattr(TrainingLoop, "train_epoch", counting)
    return counts
