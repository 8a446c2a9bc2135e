"""`python -m benchmarks.crops PHOTOS WORKSPACE AUGMENT`: print the training crops that one core makes in a second.

AUGMENT is `training.augment`, as JSON.
"""

import json
import sys
import time
from dataclasses import replace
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
    usual = Settings().training  # release 0.2 runs this too, and has that class in another module
    settings = Settings(
        dataset=Dataset(shape="uniform", classes=2, images=IMAGES // 2),
        model=Model(name="test_resnet", weights="random", image_size=299),
        training=replace(usual, augment=replace(usual.augment, **json.loads(sys.argv[3]))),
    )
    trial = make_trial(Path(sys.argv[2]), Path(sys.argv[1]), settings, Split(test=1, val=1))
    micro_batches = TrainingLoop(TrialData(trial), Worker(torch.device("cpu"), threads=1)).micro_batches(1)
    for crops in (IMAGES, EPOCHS * IMAGES):  # the first epoch is not counted
        began = time.process_time()
        made = 0
        while made < crops:
            made += len(next(micro_batches).pixels)
    print(made / (time.process_time() - began))
