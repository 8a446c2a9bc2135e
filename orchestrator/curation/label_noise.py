"""How many labels are wrong, and how likely each is to be.

A softmax of an image's likeness gives its true class. Its label is that class, a class that looks alike, or any other.
The features' own mistakes lie near the borders between classes, and wrong labels also lie far from them.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from storage.workspace.scores import Scores, reduce_rows, sample_of_rows

MOST_SCORES = 1 << 19
# People confuse look-alikes mostly on images that the features also confuse, so only about half of those slips show.
LOOK_ALIKES_PER_ONE_SEEN = 2


class NoiseModel:
    """Fitted by maximum likelihood. `wrong` is the estimated count, and `probabilities` has each label's."""

    def __init__(self, likeness: Scores, targets: np.ndarray) -> None:
        self._shares = np.bincount(targets) / len(targets)
        rows = sample_of_rows(likeness, MOST_SCORES)
        sample, labels = likeness[rows].astype(float), targets[rows]
        self._confusions = np.zeros((len(self._shares),) * 2, np.float32)
        scale, _, _ = self._fit(sample, labels, most_look_alikes=0)
        overlaps = softmax(scale * sample, axis=1).astype(np.float32)
        self._confusions = overlaps.T @ overlaps
        np.fill_diagonal(self._confusions, 0)
        self._confusions /= self._confusions.sum(axis=0) + 1e-30
        scale, random, alike = self._fit(sample, labels, most_look_alikes=0.4)
        rates = np.array([1 - random - alike, random, LOOK_ALIKES_PER_ONE_SEEN * alike])

        def probability_of_being_wrong(block: np.ndarray, rows: slice) -> np.ndarray:
            weighted = rates * self._likelihoods(scale * block, targets[rows])
            return 1 - weighted[:, 0] / weighted.sum(axis=1)

        self.probabilities = reduce_rows(likeness, probability_of_being_wrong)
        self.wrong = round(min(rates[1:].sum(), 1) * len(targets))

    def _likelihoods(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Give each label's likelihood if it is right, if it is a random other class, and if it is a look-alike."""
        true = softmax(logits + np.log(self._shares), axis=1)
        right = true[np.arange(len(labels)), labels]
        random = (true @ (1 / (1 - self._shares)) - right / (1 - self._shares[labels])).clip(
            min=0
        ) * self._shares[labels]
        return np.column_stack([right, random, np.einsum("ij,ij->i", true, self._confusions[labels])]) + 1e-30

    def _fit(self, sample: np.ndarray, labels: np.ndarray, most_look_alikes: float) -> np.ndarray:
        def loss(parameters: np.ndarray) -> float:
            scale, random, alike = parameters
            return float(
                -np.log(
                    self._likelihoods(scale * sample, labels) @ [1 - random - alike, random, alike]
                ).mean()
            )

        start = [5, 0.03, min(0.03, most_look_alikes)]
        return np.asarray(minimize(loss, start, bounds=[(0.1, 100), (1e-7, 0.5), (0, most_look_alikes)]).x)
