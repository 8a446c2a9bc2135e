"""`python -m benchmarks.crops PHOTOS WORKSPACE`: print the training crops that one core makes in a second."""

import sys
import time
from pathlib import Path

import torch

from benchmarks.trials import make_trial
from search_spaces.config.settings import Dataset, Model, Settings
from search_spaces.config.study import Split
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.worker import Worker

IMAGES = 128
EPOCHS = 6

if __name__ == "__main__":
    settings = Settings(
        dataset=Dataset(shape="uniform", classes=2, images=IMAGES // 2),
        model=Model(name="test_resnet", weights="random", image_size=299),
    )
    trial = make_trial(Path(sys.argv[2]), Path(sys.argv[1]), settings, Split(test=1, val=1))
    micro_batches = TrainingLoop(TrialData(trial), Worker(torch.device("cpu"), threads=1)).micro_batches(1)
    for crops in (IMAGES, EPOCHS * IMAGES):  # the first epoch is not counted
        began = time.process_time()
        made = 0
        while made < crops:
            made += len(next(micro_batches).pixels)
    print(made / (time.process_time() - began))
