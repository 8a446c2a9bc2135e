"""Whether new images have relatives among those that a model trained on, by the cosine to the nearest of those."""

from dataclasses import dataclass

import numpy as np

from search_spaces.related.embeddings import SIMILARITIES_PER_BLOCK, unit_rows

NEARNESS_FILE = "nearness.safetensors"
MOST_FEATURE_VALUES = 4_000_000
DECILES = np.arange(1, 10) / 10
# The two kinds of fold can be told apart if they lie this many standard errors from each other.
LEAST_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class Nearness:
    """Some training images' features, and the deciles of their own cosines: to any other, and outside their group."""

    centre: np.ndarray
    features: np.ndarray
    related: np.ndarray
    unrelated: np.ndarray

    @classmethod
    def of(cls, last_layer: np.ndarray, groups: np.ndarray) -> "Nearness":
        """Take a sample of the training images. There must be two groups."""
        centre = last_layer.mean(axis=0)
        rows = np.random.default_rng(0).permutation(len(groups))[: MOST_FEATURE_VALUES // last_layer.shape[1]]
        unit = unit_rows(last_layer[rows], centre)
        tested = min(len(rows), SIMILARITIES_PER_BLOCK // len(rows))
        cosines = unit[:tested] @ unit.T
        np.fill_diagonal(cosines, -1)
        outside = np.where(groups[rows[:tested], None] == groups[rows], -1, cosines)
        related, unrelated = (np.quantile(each.max(axis=1), DECILES) for each in (cosines, outside))
        return cls(centre, unit.astype(np.float16), related, unrelated)

    def cosines(self, features: np.ndarray) -> np.ndarray:
        """Give each new image's cosine to its nearest. The last layer ends each row of features."""
        unit = unit_rows(features[:, -len(self.centre) :], self.centre)
        return np.asarray((unit @ self.features.T.astype(np.float32)).max(axis=1))

    def relatedness(self, cosines: np.ndarray) -> float:
        """Place new images between new groups (0) and random folds (1), by the Wasserstein distance.

        Too few to tell count as new groups.
        """
        gap = (self.related - self.unrelated).mean()
        if gap * len(cosines) ** 0.5 <= LEAST_STANDARD_ERRORS * self.related.std():
            return 0.0
        deciles = np.quantile(cosines, DECILES).clip(self.unrelated, self.related)
        return float((deciles - self.unrelated).mean() / gap)
