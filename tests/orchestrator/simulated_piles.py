"""A simulated model with its triage, and piles for it."""

import numpy as np
import pandas as pd

from orchestrator.analysis.triage.evidence import fit_calibration, gather_evidence, weigh_to_frequencies
from orchestrator.analysis.triage.thresholds import Promise, ThresholdFitter
from storage.runtime import Triage

COUNTS = np.geomspace(300, 10, 20).round().astype(int)
FREQUENCIES = COUNTS / COUNTS.sum()
USUAL_PROMISE = Promise(0.95, 0.05)


def simulate(rng, counts, strength=3.0):
    """Scores of a model that confuses the two classes of each genus most."""
    targets = np.repeat(np.arange(len(counts)), counts)
    scores = rng.normal(size=(len(targets), len(counts)))
    scores[np.arange(len(targets)), targets] += strength + 1
    scores[np.arange(len(targets)), targets ^ 1] += strength - 1
    return scores, targets


def thresholds_for(scores, targets, counts, promise=USUAL_PROMISE, ranks=()):
    frequencies = counts / counts.sum()
    calibration = fit_calibration(
        scores, targets, weigh_to_frequencies(targets, frequencies), counts, frequencies
    )
    evidence = gather_evidence(scores, targets, calibration, ranks)
    is_measured = np.isin(np.arange(len(counts)), targets)
    evidence = evidence.assign(fold=evidence["image"] % 5)
    fitter = ThresholdFitter(calibration=calibration, ranks=ranks, is_measured=is_measured)
    fitted, _ = fitter.fit_and_judge(evidence, promise)
    return fitter.with_ranks(fitted.thresholds, evidence, promise.precision)


def shifted_pile(rng):
    """Triage 3,000 images at other frequencies. Some are of a new class, which looks like one of the known."""
    triage = Triage(thresholds_for(*simulate(rng, COUNTS), COUNTS))
    scores, targets = simulate(rng, rng.multinomial(2800, rng.permutation(FREQUENCIES)))
    new = rng.normal(size=(200, len(COUNTS)))
    new[:, rng.integers(len(COUNTS))] += 3.5
    triaged = triage.apply(np.concatenate([scores, new]))
    return pd.DataFrame(
        {
            "image": [f"{number:x}.jpg" for number in rng.integers(2**60, size=len(triaged))],
            "predicted": [f"c{image.order[0]}" for image in triaged],
            "predicted_2": [f"c{image.order[1]}" for image in triaged],
            "decision": [image.decision for image in triaged],
            "truth": [f"c{target}" for target in targets] + ["new"] * len(new),
        }
    )
