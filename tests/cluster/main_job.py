"""The main job, by the documented line, on a cluster where things go wrong.

Pretrained Inception-v3 on real images: a two-worker fine-tune, SVMs and a rate search. One worker has no weights, one
trial hangs once, and one host loses power in the middle of an epoch.
"""

import json
import os
import shutil
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits

from storage.fs.paths import StoragePath
from storage.workspace.checkpoints import load_checkpoint
from tests.cluster.hosts import say
from tests.cluster.lab import Lab, trials_in_mlflow
from tests.cluster.studies import documented, download, scores_in, upload_photos
from tests.servers import wait_for

CLASSES, IMAGES = 8, 100
# Once the file `over` exists, this is plain cross-entropy.
TROUBLE = """import os, time, torch
class Trouble(torch.nn.Module):
    def __init__(self, counts, over, hangs=False):
        super().__init__()
        self.over, self.hangs, self.updates = over, hangs, 0
    def forward(self, scores, targets):
        self.updates += len(targets) > 4  # planning tries it on fewer
        if self.updates and not os.path.exists(self.over):
            if not self.hangs:
                time.sleep(8)
            elif self.updates == 3:
                open(self.over, "w").close()
                time.sleep(10**6)
        return torch.nn.functional.cross_entropy(scores, targets)
"""
# Added to torch on the head alone.
NOTING_CONVOLUTIONS = """
def _note_convolution(module, inputs):
    if isinstance(module, nn.Conv2d) and not inputs[0].is_meta:
        open({file!r}, "a").write(f"{{len(inputs[0])}} ")
nn.modules.module.register_module_forward_pre_hook(_note_convolution)
"""


def check(network):
    lab = Lab(network)
    laptop, head, (_, bare_worker) = lab.laptop, lab.head, lab.workers
    convolutions = network.folder / "convolutions-on-the-head"
    addition = NOTING_CONVOLUTIONS.format(file=str(convolutions))
    head.run(f"cat >> {sysconfig.get_path('purelib')}/torch/__init__.py <<'END'\n{addition}\nEND")
    killed = network.folder / "killed"
    study = write_study(
        laptop.home / "study", upload_photos(laptop, real_images(laptop.home / "real")), network.folder
    )

    say("ray up, and the documented job")
    lab.start()
    log = laptop.folder / "job.log"
    job = laptop.start(documented("ray job submit"), log, study)
    checkpoint = laptop.home / "checkpoint.pt"
    pattern = "birds/runs/trials/*/resume/checkpoint.pt"
    fetch = f"import s3fs; s3 = s3fs.S3FileSystem(); s3.get(s3.glob('{pattern}')[0], '{checkpoint}')"

    def has_checkpoint():
        laptop.python(fetch, status=None)
        return checkpoint.exists() or job.poll() is not None

    wait_for(has_checkpoint, 900, 5)
    assert "RayTrainWorker" in bare_worker.processes(), log.read_text()
    progress = load_checkpoint(StoragePath(str(checkpoint)))["progress"]
    assert (progress["history"], progress["updates"] > 0) == ([], True)

    say(
        f"the worker without weights loses power after update {progress['updates']} of the first epoch, and comes back"
    )
    bare_worker.power_off()
    killed.touch()
    wait_for(lambda: "was lost, and will resume" in log.read_text() or job.poll() is not None, 600, 1)
    lab.bring_back(bare_worker)
    assert job.wait(2400) == 0, log.read_text()
    assert "Looking for related images" in log.read_text()
    assert log.read_text().count("It showed no progress within its limit") == 1

    say("the report, MLflow, the head, and the same job undisturbed")
    disturbed = download(laptop, "s3://birds/runs", laptop.home / "disturbed")
    assert "<table" in (disturbed / "report/index.html").read_text()
    assert 'File "trouble.py"' in (disturbed / "logs/longtail.log").read_text()
    results = pd.read_csv(disturbed / "report/results.csv")
    say(f"test accuracies: {results.groupby('experiment')['accuracy'].max().round(1).to_dict()}")
    assert results["accuracy"].min() > 2 * 100 / CLASSES
    assert trials_in_mlflow(head) == sorted(trial.name for trial in (disturbed / "trials").iterdir())
    # Planning tries the study's own loss on four made-up images. That also shows that convolutions are noted.
    assert set(convolutions.read_text().split()) == {"4"}
    assert not list(bare_worker.home.rglob("*.safetensors"))
    laptop.run(f"{documented('ray job submit')} --workspace s3://birds/again", study, seconds=2400)
    assert scores_in(disturbed) == scores_in(
        download(laptop, "s3://birds/again", laptop.home / "undisturbed")
    )


def real_images(folder):
    """Take the largest classes of the folder COLLECTION, such as PlanktonSet's, or else handwritten digits."""
    if collection := os.environ.get("COLLECTION"):
        classes = sorted(
            (sorted(each.iterdir()) for each in Path(collection).iterdir() if each.is_dir()), key=len
        )
        for files in classes[-CLASSES:]:
            (folder / files[0].parent.name).mkdir(parents=True)
            for file in files[:IMAGES]:
                shutil.copy(file, folder / file.parent.name)
        return folder
    digits = load_digits()
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True)
        # In no order, since neighbours are one person's, and would leave too few groups for so small a study.
        own = np.random.default_rng(label).permutation(digits.images[digits.target == label])
        for number, pixels in enumerate(own[:IMAGES]):
            Image.fromarray((pixels * 15).astype(np.uint8)).save(folder / f"{label}/{number}.png")
    return folder


def write_study(folder, collection, shared):
    def trouble(over, **args):
        return {"use": "trouble.py:Trouble", "args": {"over": str(shared / over), **args}}

    study = {
        "collection": collection,
        "workspace": "s3://birds/runs",
        "split": {"test": 20, "val": 10},
        "model": {"name": "inception_v3", "image_size": 96},
        "dataset": {"shape": "uniform", "classes": CLASSES, "images": 24},
        "training": {"max_epochs": 3},
        "experiments": {
            "two": {"dataset": {"images": 48}, "training": {"workers": 2, "loss": trouble("killed")}},
            "hangs": {"training": {"loss": trouble("hung", hangs=True)}},
            "svm": {"method": "svm", "grid": {"dataset.images": [6, 48]}},
            "rate": {
                "search": {"trials": 5, "space": {"training.lr": {"low": 0.001, "high": 0.03, "log": True}}}
            },
        },
    }
    folder.mkdir()
    (folder / "trouble.py").write_text(TROUBLE)
    (folder / "study.yaml").write_text(json.dumps(study))
    return folder
