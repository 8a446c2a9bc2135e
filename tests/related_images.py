"""Generated collections whose labels are noise within groups, with the groups hidden in one way or another."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
from PIL import ExifTags, Image

CLASSES = 3
GROUPS = 60
SHOTS = 5


def shot_of_scene(group, rng):
    """A smooth background of the group's own, with noise of the shot's own."""
    blotches = np.random.default_rng([1, group]).uniform(0, 255, (6, 6, 3)).astype(np.uint8)
    background = np.asarray(Image.fromarray(blotches).resize((64, 64), Image.Resampling.BICUBIC))
    passer_by = np.kron(rng.normal(0, 22, (8, 8, 1)), np.ones((8, 8, 1)))
    return Image.fromarray((background + passer_by).clip(0, 255).astype(np.uint8))


def view_of_texture(group, rng):
    """A fresh piece of a grey cloth whose weave is the group's own. No two views have a pixel in common."""
    angles, periods = np.random.default_rng([2, group]).uniform([[0], [3]], [[np.pi], [7]], (2, 2))
    rows, columns = np.mgrid[:64, :64]
    waves = [
        np.sin(2 * np.pi * ((rows * np.sin(angle) + columns * np.cos(angle)) / period + rng.random()))
        for angle, period in zip(angles, periods, strict=True)
    ]
    clouds = np.kron(rng.normal(0, 4, (16, 16)), np.ones((4, 4)))
    return Image.fromarray((128 + 45 * sum(waves) + clouds).clip(0, 255).astype(np.uint8)).convert("RGB")


def write_noise(folder, path="{label}/{random}.jpg", columns=(), exif=False, draw=shot_of_scene, seed=0):
    """Write the images where `path` says. With `columns`, return a manifest that has those, and else the folder."""
    rng = np.random.default_rng(seed)
    rows = []
    for group, label in enumerate(rng.permutation(GROUPS) % CLASSES):
        for shot in range(SHOTS):
            row = {
                "label": f"c{label}",
                "group": group,
                "code": f"u{group * 7919 % 1000:03}",
                "shot": shot,
                "number": group * SHOTS + shot,
                "random": f"{rng.integers(16**10):010x}",
                "author": f"a{rng.integers(12)}",
                "taken": datetime(2024, 5, 1) + timedelta(hours=group * 7919 % 1000, seconds=4 * shot),
            }
            row["image"] = path.format(**row)
            file = folder / row["image"]
            file.parent.mkdir(parents=True, exist_ok=True)
            tags = Image.Exif()
            if exif:
                tags[ExifTags.Base.DateTime] = f"{row['taken']:%Y:%m:%d %H:%M:%S}"
            draw(group + 1000 * seed, rng).save(file, quality=92, exif=tags)
            rows.append(row)
    if not columns:
        return folder
    table = pd.DataFrame(rows)
    named = {header: table[source] for header, source in dict(columns).items()}
    table[["image", "label"]].assign(**named).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"
