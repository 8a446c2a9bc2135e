"""`python -m benchmarks.search CURVES`: replay the product's successive halving on recorded learning curves.

The file is JSON, perhaps gzipped, as `{task: [[validation accuracy at each epoch], ...]}`.
"""

import argparse
import json

import fsspec
import numpy as np

from search_spaces.config.training import Training
from search_spaces.halving import Curve, first_rung, rungs_of, standings

DRAWS = 100


def replay(tasks: list[np.ndarray], candidates: int) -> dict[str, float]:
    """Draw the candidates of each task at random, again and again."""
    rng = np.random.default_rng(0)
    full = spent = 0
    lost = []
    for task in tasks:
        length = task.shape[1]
        rungs = rungs_of(candidates, first_rung(Training(max_epochs=length, patience=None), 1), length)
        for _ in range(DRAWS):
            drawn = task[rng.choice(len(task), candidates, replace=False)]
            curves = [Curve([(score, 0.0) for score in curve], has_ended=True) for curve in drawn.tolist()]
            found = standings(curves, rungs)
            full += drawn.size
            spent += sum(each.epoch or length for each in found)
            lost.append(drawn.max() - drawn[[not each.is_pruned for each in found]].max())
    return {"saving": full / spent, "points_lost": float(np.mean(lost))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves")
    with fsspec.open(parser.parse_args().curves, compression="infer") as file:
        recorded = [np.array(curves) for curves in json.load(file).values()]
    print(json.dumps({str(candidates): replay(recorded, candidates) for candidates in (12, 36)}))
