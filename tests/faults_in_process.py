"""Half of `make faults`: kill `run`, a longer `run`, `fit`, `predict`, `export` and `report`, and lose nothing."""

import argparse
import hashlib
import importlib
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import tests.conftest  # noqa: F401  (keeps everything on this machine)
from orchestrator import cli
from storage.fs.paths import user_cache
from tests.faults_on_ray import write_study
from tests.support import write_images

TINY = ["--set", "model.weights=random", "--set", "model.image_size=32"]
# In this order, each with the files that it must end with.
COMMANDS = {
    "run": (
        ["run", "study.yaml", "--in-process"],
        ["runs/study/trials/**/*scores.safetensors", "runs/study/report/*.csv"],
    ),
    "report": (["report", "study.yaml"], ["runs/study/report/**/*.csv", "runs/study/report/figures/*.png"]),
    "export": (["export", "study.yaml", "svm", "-o", "model"], ["model/**/*"]),
    "predict": (["predict", "model", "pile", "-o", "predicted.csv"], ["predicted.csv"]),
    "longer": (
        ["run", "study.yaml", "--in-process", "--set", "training.max_epochs=14"],
        [
            "runs/study/trials/**/*scores.safetensors",
            "runs/study/trials/*/history.csv",
            "runs/study/report/*.csv",
        ],
    ),
    "fit": (["fit", "photos", "-o", "fitted", "--model", "test_resnet", *TINY], ["fitted/**/*"]),
}
USERS_FILES = ["model/notes.txt", "model/code/mine.py", "runs/study/report/figures/mine.png"]
MOST_KILLS_IN_A_ROW = 5
# Imported once, so that each command starts from a fork, and kills fall on its work rather than on its imports.
SLOW_IMPORTS = ("orchestrator.api", "orchestrator.report.page", "timm", "mlflow", "torch._dynamo")


def _become(arguments, folder):
    os.chdir(folder)
    with open("output.log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout = open(1, "w")  # noqa: SIM115
    sys.stderr = open(2, "w")  # noqa: SIM115
    sys.argv = ["longtail", *arguments]
    cli.main()


def attempt(arguments, folder, seconds=None):
    """Run a command, and kill it after some time. Say whether it was killed."""
    process = multiprocessing.get_context("fork").Process(target=_become, args=(arguments, folder))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9), (folder / "output.log").read_text()[-3000:]
    return process.exitcode != 0


def checksums(folder, patterns):
    files = [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
    return {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def lay_out(folder, template):
    """Start a round from the inputs, an earlier export and earlier predictions, and some files of the user's."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(template, folder)
    # The last round's note of what it wrote there would make the copied predictions look edited.
    shutil.rmtree(user_cache() / "outputs", ignore_errors=True)


def make_template(folder):
    write_images(folder / "photos", [40, 30, 24, 18])
    write_images(folder / "pile", [200] * 4, size=(40, 32))
    write_study(folder, "photos", epochs=8, workers=1)
    for arguments in (
        ["run", "study.yaml", "--in-process", "--only", "spread"],
        ["export", "study.yaml", "spread", "-o", "model"],
        ["predict", "model", "pile", "-o", "predicted.csv"],
    ):
        attempt(arguments, folder)
    for name in USERS_FILES:
        (folder / name).write_text("mine")


def run_faults(scratch, wanted, seed):
    """Return the kills made, having checked that each command ends as it does when left alone."""
    template = scratch / "template"
    folder = scratch / "round"
    make_template(template)
    inputs = ["photos/**/*", "pile/**/*", "study.yaml", *USERS_FILES]
    untouched = checksums(template, inputs)
    lay_out(folder, template)
    seconds = {}
    expected = {}
    for name, (arguments, outputs) in COMMANDS.items():
        began = time.monotonic()
        attempt(arguments, folder)
        seconds[name] = time.monotonic() - began
        expected[name] = checksums(folder, outputs)
    whole_predictions = [checksums(template, ["predicted.csv"]), expected["predict"]]

    rng = random.Random(seed)
    kills = Counter()
    while kills.total() < wanted:
        lay_out(folder, template)
        for name, (arguments, outputs) in COMMANDS.items():
            for _ in range(min(MOST_KILLS_IN_A_ROW, wanted - kills.total())):
                if not attempt(arguments, folder, rng.uniform(0, seconds[name])):
                    break
                kills[name] += 1
                assert checksums(folder, ["predicted.csv"]) in whole_predictions, f"{name} left half a file"
            attempt(arguments, folder)
            found = checksums(folder, outputs)
            assert found == expected[name], (
                f"{name} ended otherwise: {set(found.items()) ^ set(expected[name].items())}"
            )
        assert checksums(folder, inputs) == untouched
        print(f"{kills.total()} kills", flush=True)
    return kills


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["XDG_CACHE_HOME"] = f"{temporary}/cache"
        started = time.monotonic()
        made = run_faults(Path(temporary), 200, parser.parse_args().seed)
    print(
        f"{made.total()} kills ({dict(made)}) in {time.monotonic() - started:.0f} s: the same results, and no file "
        "of the user's was touched."
    )
