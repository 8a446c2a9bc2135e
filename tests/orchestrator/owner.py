"""A small collection that a random network can learn, for the tests of the owner's loop."""

import numpy as np
from PIL import Image

from tests.support import COLOURS

TINY_FIT = {"model": "test_resnet", "overrides": {"model.weights": "random", "model.image_size": 32}}
TINY_FLAGS = ["--model", "test_resnet", "--set", "model.weights=random", "--set", "model.image_size=32"]


def scene(label, number):
    """Blotches of its own on a class's colour."""
    blotches = np.random.default_rng([label, number]).normal(0, 14, (18, 24, 3))
    pixels = (np.array(COLOURS[label]) + blotches).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels).resize((96, 72), Image.Resampling.BICUBIC)


def write_scenes(folder, counts, first=0, flat=False):
    """Write a folder for each class, or all into one. A file's name starts with its true class."""
    for label, count in enumerate(counts):
        own = folder if flat else folder / f"c{label}"
        for number in range(first, first + count):
            own.mkdir(parents=True, exist_ok=True)
            scene(label, number).save(own / f"c{label}-{number}.jpg", quality=95)
    return folder
