"""Half of `make faults`: kill workers, the driver, MLflow and a node at random moments, and lose nothing."""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import tests.conftest  # noqa: F401  (keeps everything on this machine)
from tests.servers import MlflowServer, longtail, runs_in, two_nodes, wait_for
from tests.support import write_images


def write_study(folder, images, epochs, workers):
    recipe = {
        "optimizer": "adamw",
        "lr": 0.003,
        "batch_size": 16,
        "piece_size": 8,
        "max_epochs": epochs,
        "patience": None,
    }
    study = {
        "collection": str(images),
        "split": {"test": 5, "val": 3},
        "model": {"name": "test_resnet", "weights": "random", "image_size": 32, "args": {"drop_rate": 0.2}},
        "training": recipe,
        "experiments": {
            "tuned": {"grid": {"training.sampling": ["natural", "uniform"]}},
            "spread": {"training": {"workers": workers, "lr": 0.001, "max_epochs": epochs // 2}},
            "branch": {"training": {"reweight_from": epochs * 3 // 4}},
            "svm": {"method": "svm", "remedy": "logit_adjust"},
        },
    }
    (file := folder / "study.yaml").write_text(json.dumps(study))
    return file


def outputs(workspace):
    names = ("predictions.csv", "history.csv", "scores.safetensors")
    return {
        (trial.name, name): (trial / name).read_bytes()
        for trial in (workspace / "trials").iterdir()
        for name in names
    }


class Round:
    """One run of the study to its end, however often it is cut off."""

    def __init__(self, name, study, nodes, mlflow):
        self.name = name
        self.nodes = nodes
        self.mlflow = mlflow
        self.workspace = study.parent / name
        self.log = study.parent / f"{name}.log"
        self.arguments = [
            study,
            "--workspace",
            self.workspace,
            "--set",
            f"name={name}",
            "--set",
            f"tracking_uri={mlflow.url}",
        ]
        self.start()

    def start(self):
        self.driver = longtail("run", *self.arguments, "--address", self.nodes.address, log=self.log)

    def epochs(self):
        return {file: file.read_text().count("\n") for file in self.workspace.glob("trials/*/history.csv")}

    def trained(self):
        return len(list(self.workspace.glob("trials/*/result.json"))) == 5

    def strike(self, victim, rng):
        """Mostly wait until training moves, so that kills do not all fall on start-ups. False if it was too late."""
        before = self.epochs()
        if rng.random() < 0.8:
            wait_for(lambda: self.epochs() != before or self.trained() or self.driver.poll() is not None, 300)
        time.sleep(rng.random())
        if victim == "worker":
            wait_for(
                lambda: self.nodes.busy_workers() or self.trained() or self.driver.poll() is not None,
                300,
                0.3,
            )
        if self.trained() or self.driver.poll() is not None:
            return False
        if victim == "worker":
            with suppress(psutil.NoSuchProcess, IndexError):
                rng.choice(self.nodes.busy_workers()).kill()
                return True
            return False
        if victim == "node":
            self.nodes.replace_worker()
        elif victim == "mlflow":
            self.mlflow.kill()
            self.mlflow.start()
        else:
            self.driver.kill()
            self.driver.wait()
            self.start()
        return True

    def finish(self):
        try:
            assert self.driver.wait(900) == 0, self.log.read_text()
        finally:
            self.driver.kill()
        self.mlflow.ready()
        if "Unrecorded" in self.log.read_text():
            assert longtail("report", *self.arguments, log=self.log).wait() == 0
        runs = [run for run in runs_in(self.mlflow.url, self.name)[1] if "trial" in run.data.tags]
        assert sorted(run.data.tags["trial"] for run in runs) == sorted(
            folder.name for folder in (self.workspace / "trials").iterdir()
        )
        assert {run.info.status for run in runs} == {"FINISHED"}
        assert not list(self.workspace.glob("trials/*/resume"))
        assert not (self.workspace / "lock.json").exists()
        return outputs(self.workspace)


def run_faults(study, nodes, mlflow, expected, victims, seed):
    """Return the kills made, having checked that each disturbed run ends as the undisturbed one did."""
    rng = random.Random(seed)
    victims = list(victims)
    kills = Counter()
    rng.shuffle(victims)
    number = 0
    while victims:
        number += 1
        disturbed = Round(f"disturbed-{number}", study, nodes, mlflow)
        while victims and not disturbed.trained() and disturbed.driver.poll() is None:
            if disturbed.strike(victims[-1], rng):
                kills[victim := victims.pop()] += 1
                print(
                    f"round {number}: killed {victim} at {sum(disturbed.epochs().values())} epochs",
                    flush=True,
                )
        assert disturbed.finish() == expected, f"round {number} ended with other predictions"
    return kills


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as temporary, two_nodes() as cluster:
        folder = Path(temporary)
        began = time.monotonic()
        file = write_study(folder, write_images(folder / "images", [40, 30, 24, 18]), epochs=120, workers=2)
        server = MlflowServer(folder).start().ready()
        try:
            wanted = ["worker"] * 20 + ["driver"] * 5 + ["mlflow"] * 4 + ["node"] * 3
            undisturbed = Round("undisturbed", file, cluster, server).finish()
            made = run_faults(file, cluster, server, undisturbed, wanted, parser.parse_args().seed)
        finally:
            server.kill()
    print(
        f"{made.total()} kills ({dict(made)}) in {time.monotonic() - began:.0f} s: the same scores, and "
        "one MLflow run per trial."
    )
