"""Small generated inputs, and a tiny real network to train on them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from PIL import Image

from benchmarks.trials import make_trial
from search_spaces.config.settings import Dataset, Model, Settings
from search_spaces.config.study import Split
from search_spaces.config.training import Augment, Training
from trainables.worker import Worker

COLOURS = [(200, 60, 60), (60, 200, 60), (60, 60, 200), (190, 190, 60), (60, 190, 190), (190, 60, 190)]
TINY = Model(name="test_resnet", weights="random", image_size=32)
RECIPE = Training(max_epochs=3, batch_size=8, optimizer="adamw", lr=0.01, augment=Augment(area=(0.5, 1.0)))
SPLIT = Split(test=3, val=2)
CPU = Worker(torch.device("cpu"), threads=1)


def picture(label, number, size=(48, 40)):
    """A noisy patch of the class's colour, noisy enough that a few images are mistaken."""
    rng = np.random.default_rng([label, number])
    colour = np.array(COLOURS[label % len(COLOURS)]) + rng.normal(0, 45, 3)
    return Image.fromarray((colour + rng.normal(0, 25, (size[1], size[0], 3))).clip(0, 255).astype(np.uint8))


def write_images(folder, counts, size=(48, 40), ending="png"):
    for label, count in enumerate(counts):
        (folder / f"c{label}").mkdir(parents=True, exist_ok=True)
        for number in range(count):
            picture(label, number, size).save(folder / f"c{label}/{number:03}.{ending}")
    return folder


def table_of(groups_by_label):
    """A collection's table from {label: {group: images}}."""
    rows = [
        (f"{label}/{group}/{number}.jpg", label, group)
        for label, groups in groups_by_label.items()
        for group, count in groups.items()
        for number in range(count)
    ]
    table = pd.DataFrame(rows, columns=["image", "label", "group"])
    return table.assign(
        digest=[f"{hash_:032x}" for hash_ in pd.util.hash_array(table["image"].to_numpy(object)).tolist()]
    )


def trial(
    workspace,
    images,
    *,
    method="finetune",
    dataset=None,
    model=TINY,
    seed=0,
    sources=None,
    split=SPLIT,
    **training,
):
    dataset = dataset or Dataset(shape="uniform", classes=3, images=7)
    settings = Settings(method=method, dataset=dataset, model=model, training=replace(RECIPE, **training))
    return make_trial(workspace, images, settings, split, seed, sources)
