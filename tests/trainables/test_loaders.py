"""Loader processes on machines whose shared memory or temporary folder would not serve a stock DataLoader."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.feature_memory import peak_over_size
from tests.support import trial

pytestmark = pytest.mark.slow
LOAD = """
import resource, signal, sys, torch
from storage.fs.paths import StoragePath
from storage.workspace.trial_folder import TrialFolder
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.worker import Worker

loop = TrainingLoop(TrialData(TrialFolder(StoragePath(sys.argv[1]))), Worker(torch.device("cpu"), 1))
expected = list(loop.micro_batches(1))
# No file can now hold a batch, which is what a full /dev/shm comes to.
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
Worker.loader_processes = 2
loaded = list(loop.micro_batches(1))
torch.testing.assert_close([batch[:3] for batch in loaded], [batch[:3] for batch in expected], rtol=0, atol=0)
print(len(loaded))
"""


def test_loaders_need_neither_shared_memory_files_nor_sockets(tmp_path, images):
    folder = trial(tmp_path, images, max_epochs=5)
    tmpdir = tmp_path / ("job-scratch-" * 10)
    tmpdir.mkdir()
    done = subprocess.run(
        [sys.executable, "-c", LOAD, folder.path.url],
        env=os.environ | {"TMPDIR": str(tmpdir)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.stdout == "15\n", done.stderr


def test_features_load_without_a_second_copy(tmp_path):
    assert 1 <= peak_over_size(tmp_path, images=20_000) < 1.3
