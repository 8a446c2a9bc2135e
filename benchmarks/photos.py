"""Generated inputs: JPEGs that decode like photographs and can be learnt, and an eBird-sized manifest."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

CAMERA = (2048, 1536)


def photo(label: int, number: int, size: tuple[int, int]) -> Image.Image:
    """Draw a class's colours and stripes under clutter at several scales, with a sensor's grain."""
    own = np.random.default_rng([1, label])
    rng = np.random.default_rng([2, label, number])
    rows, columns = np.mgrid[0:96, 0:128] / 96
    angle = own.uniform(0, np.pi / 2) + rng.normal(0, 0.15)
    waves = own.uniform(3, 12)
    stripes = np.sin(2 * np.pi * (waves * (rows * np.cos(angle) + columns * np.sin(angle)) + rng.random()))
    small = own.uniform(90, 165, 3) + rng.normal(0, 12, 3) + stripes[..., None] * own.uniform(-45, 45, 3)
    for side in (4, 12, 32):
        clutter = rng.normal(0, 12, (96 // side, 128 // side + 1, 3))
        small += np.kron(clutter, np.ones((side, side, 1)))[:, :128]
    large = Image.fromarray(small.clip(8, 239).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    return Image.fromarray(np.asarray(large) + rng.integers(0, 8, (size[1], size[0], 1), dtype=np.uint8))


def write_photos(folder: Path, classes: int, images: int, size: tuple[int, int]) -> Path:
    """Write a folder per class, unless it is there already."""

    def write(index: int) -> None:
        file = folder / f"class_{index // images:03}" / f"{index % images:05}.jpg"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            photo(index // images, index % images, size).save(file, quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(classes * images)))
    return folder


def write_ebird_manifest(file: Path, scale: float = 1.0) -> Path:
    """List 4 million images of 2,500 species, enough for the `tails` template; or a share of each species."""
    ranks = np.arange(1, 2501)
    rng = np.random.default_rng(0)
    counts = np.where(ranks <= 100, 13_000 * ranks**-0.04, 10_800 * (ranks / 100) ** -1.18) + 135
    labels = np.repeat(ranks, np.round(counts * scale).astype(int))
    table = pd.DataFrame({"path": np.arange(len(labels)), "species": labels})
    table["photographer"] = (50_000 * rng.random(len(table)) ** 3).astype(int)
    table = table.astype(str)
    table = table.assign(path="ML" + table["path"] + ".jpg", species="species " + table["species"])
    table.to_csv(file, index=False)
    return file
