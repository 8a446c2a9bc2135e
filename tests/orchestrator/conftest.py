import json
import os
import sys

import pytest

from orchestrator import cli
from orchestrator.local_ray import join
from tests.servers import MlflowServer, s3_server, two_nodes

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

    join(nodes.address)
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    server = MlflowServer(tmp_path_factory.mktemp("mlflow")).start()
    yield server.ready()
    server.kill()
