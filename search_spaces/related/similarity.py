"""Whether images that share something are much more alike than others of their class.

Each tested image has a nearest neighbour in its class, outside its present group. The test counts how often the two
share the thing, against how often they would if the class were shuffled.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from search_spaces.related.counting import group_numbers
from search_spaces.related.embeddings import Embeddings, class_numbers, classes_to_test, within_class

SMALLEST_CLASS = 3
# How many places apart in an order two groups may be, and still count as next to one another.
REACHES = (1, 4, 16)
LEAST_ODDS_RATIO = 5
LEAST_STANDARD_ERRORS = 4
# Of the images that could have such a neighbour.
LEAST_HIT_RATE = 1 / 3
# Relatives of fewer images than this cannot move an accuracy by more than a point or two.
LEAST_SHARE = 0.05


@dataclass(frozen=True)
class NearestInClass:
    """`tested` rows, and each one's `nearest` row. `units` numbers each row's group within its class."""

    tested: np.ndarray
    nearest: np.ndarray
    labels: np.ndarray
    units: np.ndarray

    @classmethod
    def find(cls, classes: list[np.ndarray], names: pd.Series, embeddings: Embeddings) -> "NearestInClass":
        labels = class_numbers(classes)
        units, _ = pd.factorize(group_numbers(names) * len(classes) + labels)
        pairs = [np.empty((0, 2), int)]
        for rows, quota in classes_to_test(classes, SMALLEST_CLASS):
            if len(set(units[rows])) > 1:
                unit = within_class(embeddings.of(rows))
                cosines = unit[:quota] @ unit.T
                cosines[units[rows[:quota], None] == units[rows]] = -np.inf
                pairs.append(np.column_stack([rows[:quota], rows[cosines.argmax(axis=1)]]))
        tested, nearest = np.concatenate(pairs).T
        return cls(tested, nearest, labels, units)

    def hits_of_values(self, values: pd.Series) -> float:
        """Return the share of the images whose neighbour has their value, or 0 if that shows nothing."""
        numbers = group_numbers(values)
        with_the_value = _sizes(self.labels, numbers) - _sizes(self.units, numbers)
        return self._judge(numbers[self.tested] == numbers[self.nearest], with_the_value)

    def hits_of_order(self, positions: np.ndarray) -> float:
        """Return the share of the images whose neighbour is close to them in an order, or 0 if that shows nothing."""
        units = pd.DataFrame({"label": self.labels, "position": positions}).groupby(self.units).min()
        units["size"] = np.bincount(self.units)
        units = units.sort_values(["label", "position"], kind="stable")
        place = np.argsort(units.index.to_numpy())[self.units]
        images_before = np.concatenate([[0], units["size"].cumsum()])
        first = np.searchsorted(units["label"], self.labels)
        end = np.searchsorted(units["label"], self.labels, side="right")
        apart = np.abs(place[self.tested] - place[self.nearest])
        shares = []
        for reach in REACHES:
            within_reach = (
                images_before[np.minimum(place + reach + 1, end)]
                - images_before[np.maximum(place - reach, first)]
            )
            shares.append(self._judge(apart <= reach, within_reach - np.bincount(self.units)[self.units]))
        return max(shares)

    def _judge(self, is_hit: np.ndarray, possible_hits: np.ndarray) -> float:
        """`possible_hits` counts, for each row, the images that would be a hit if they were its neighbour."""
        candidates = np.bincount(self.labels)[self.labels] - np.bincount(self.units)[self.units]
        chances = possible_hits[self.tested] / candidates[self.tested]
        could_go_either_way = (chances > 0) & (chances < 1)
        chances = chances[could_go_either_way]
        tries = len(chances)
        hits = is_hit[could_go_either_way].sum()
        expected = chances.sum()
        if not tries or hits < LEAST_HIT_RATE * tries or hits - expected < LEAST_SHARE * len(is_hit):
            return 0.0
        # Neighbours are often mutual, which doubles the variance.
        is_beyond_chance = hits - expected > LEAST_STANDARD_ERRORS * np.sqrt(2 * chances @ (1 - chances))
        is_strong = hits * (tries - expected) >= LEAST_ODDS_RATIO * (tries - hits) * expected
        return float(is_hit.mean()) if is_beyond_chance and is_strong else 0.0


def _sizes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Count, for each row, the rows that agree with it in both."""
    pairs, _ = pd.factorize(first * (second.max() + 1) + second)
    return np.bincount(pairs)[pairs]
