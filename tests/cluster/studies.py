"""The small studies that the cluster checks run, and the commands that the docs give."""

import json
import re

from tests.cluster.hosts import ROOT
from tests.support import write_images

# Its pauses make a trial last as long on any machine, so that there is time to interrupt it.
SLOW_LOSS = """import time, torch
class Slow(torch.nn.Module):
    def __init__(self, counts, seconds):
        super().__init__()
        self.seconds = seconds
    def forward(self, scores, targets):
        time.sleep(self.seconds)
        return torch.nn.functional.cross_entropy(scores, targets)
"""


def documented(start):
    """Return the line of docs/cluster.md that starts so."""
    lines = (ROOT / "docs/cluster.md").read_text().splitlines()
    return next(line for line in lines if line.startswith(start))


def documented_block(containing):
    """Return the shell block of docs/cluster.md that contains some text."""
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)
    return next(block for block in blocks if containing in block)


def slowly(seconds):
    return {"use": "slow.py:Slow", "args": {"seconds": seconds}}


def write_study(folder, collection, workspace, experiments):
    folder.mkdir(exist_ok=True)
    (folder / "slow.py").write_text(SLOW_LOSS)
    study = {
        "collection": str(collection),
        "workspace": str(workspace),
        "split": {"test": 5, "val": 3},
        "model": {"name": "test_resnet", "weights": "random", "image_size": 32},
        "training": {
            "optimizer": "adamw",
            "lr": 0.003,
            "batch_size": 32,
            "piece_size": 8,
            "max_epochs": 2,
            "patience": None,
        },
        "experiments": experiments,
    }
    (folder / "study.yaml").write_text(json.dumps(study))
    return folder


def write_photos(host):
    """96 images train: three batches an epoch."""
    return write_images(host.home / "photos", [50, 40, 22, 16])


def upload_photos(host, photos=None):
    """Start S3 on the first host, with a bucket of photographs."""
    host.start_moto()
    photos = photos or write_photos(host)
    host.python(
        f"import s3fs; s3 = s3fs.S3FileSystem(); s3.mkdir('birds'); s3.put('{photos}', 'birds/photos', True)"
    )
    return "s3://birds/photos"


def download(host, url, folder):
    host.python(f"import s3fs; s3fs.S3FileSystem().get('{url}', '{folder}', recursive=True)")
    return folder


def scores_in(workspace):
    files = sorted(workspace.glob("trials/**/scores.safetensors"))
    assert files
    return {file.relative_to(workspace): file.read_bytes() for file in files}
