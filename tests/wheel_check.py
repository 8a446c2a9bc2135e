"""`make wheel-check`: run a study with the built wheel, outside the checkout and beside a user's `storage.py`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401  (keeps everything on this machine)
from tests.support import write_images

STUDY = {
    "collection": "photos",
    "split": {"test": 3, "val": 2},
    "model": {"name": "test_resnet", "weights": "random", "image_size": 32},
    "experiments": {"all": {"training": {"max_epochs": 1}, "grid": {"method": ["finetune", "svm"]}}},
}
NOTEBOOK = """
import orchestrator, storage, trainables
assert all("site" in module.__file__.split("/") for module in (orchestrator, storage, trainables))
assert len(orchestrator.results("study.yaml")) == 2
"""

with tempfile.TemporaryDirectory() as temporary:
    home = Path(temporary, "home")
    site = Path(temporary, "site")
    wheels = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(temporary)
    if len(sys.argv) == 1:
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", wheels], check=True)
    (wheel,) = wheels.glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", site, wheel],
        check=True,
    )
    write_images(home / "photos", [14, 12, 12])
    (home / "storage.py").write_text("raise SystemExit('the wrong storage was imported')")
    (home / "study.yaml").write_text(json.dumps(STUDY))
    commands = [
        ["init", "photos", "--template", "tails", "-o", "tails.yaml"],
        ["run", "study.yaml"],
        ["export", "study.yaml", "all", "-o", "model"],
    ]
    for command in [
        *([site / "bin/longtail", *arguments] for arguments in commands),
        [sys.executable, "-c", NOTEBOOK],
    ]:
        subprocess.run(command, cwd=home, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert "<style>body" in (home / "runs/study/report/index.html").read_text()
print("The wheel works outside the checkout.")
