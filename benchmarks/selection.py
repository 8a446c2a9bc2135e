"""`python -m benchmarks.selection COLLECTION WORK`: what `select`'s labels gain over as many random ones.

COLLECTION has a folder for each of 80 classes or more, with about 60 images each. Each draw labels 15% of a long tail.
"""

import argparse
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import orchestrator

CLASSES = 80
HELD_OUT = 15
ROUNDS = 2
LABELS_PER_ROUND = 120


def draw(collection: Path, rng: np.random.Generator) -> pd.DataFrame:
    """Give each image a `part`: held out, labelled or unlabelled."""
    folders = sorted(path for path in collection.iterdir() if path.is_dir())
    rows = []
    for size, index in zip(np.geomspace(45, 5, CLASSES), rng.permutation(len(folders)), strict=False):
        labelled = max(1, round(0.15 * size))
        parts = ["held out"] * HELD_OUT + ["labelled"] * labelled + ["unlabelled"] * (round(size) - labelled)
        files = rng.permutation(sorted(map(str, folders[index].iterdir())))
        rows += [(file, folders[index].name, part) for file, part in zip(files, parts, strict=False)]
    return pd.DataFrame(rows, columns=["image", "label", "part"])


def accuracy_with(images: pd.DataFrame, chosen: list[str]) -> float:
    """Fit a model with these further labels, and score it."""
    labelled = images[(images["part"] == "labelled") | images["image"].isin(chosen)]
    labelled[["image", "label"]].to_csv("labelled.csv", index=False)
    orchestrator.fit("labelled.csv", "model", workspace="fit", overrides={"model.image_size": 112})
    held_out = images[images["part"] == "held out"].set_index("image")["label"]
    table = orchestrator.predict("model", held_out.index.tolist(), workspace="fit")
    return float(100 * (table["predicted"] == table["image"].map(held_out)).mean())


def measure(images: pd.DataFrame, rng: np.random.Generator) -> dict[str, float]:
    unlabelled = images["image"][images["part"] == "unlabelled"]
    chosen: list[str] = []
    row = {"before": accuracy_with(images, chosen)}
    for _ in range(ROUNDS):
        unlabelled.to_csv("unlabelled.csv", index=False)
        orchestrator.select("model", "unlabelled.csv", n=LABELS_PER_ROUND, output="page")
        chosen += pd.read_csv("page/selected.csv")["image"].tolist()
        row["select"] = accuracy_with(images, chosen)
    return row | {"chance": accuracy_with(images, unlabelled.sample(len(chosen), random_state=rng).tolist())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collection", type=lambda text: Path(text).resolve())
    parser.add_argument("work", type=Path)
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with chdir(arguments.work):
        generators = map(np.random.default_rng, range(arguments.draws))
        draws = pd.DataFrame([measure(draw(arguments.collection, rng), rng) for rng in generators])
    gains = draws["select"] - draws["chance"]
    low, high = stats.ttest_1samp(gains, 0).confidence_interval()
    print(draws.round(1).to_string(), draws.mean().round(1).to_string(), sep="\n")
    print(f"Gain over chance: {gains.mean():.1f} points (95% interval {low:.1f} to {high:.1f})")
