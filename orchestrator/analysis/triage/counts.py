"""What a checked sample says of a whole pile: how precise the accepted predictions are, and each class's count.

The tables here have a row for each prediction. `checked` is a person's label, or NaN. `in_sample` marks those that were
drawn at random, `event` names a row's burst, and `rival` is its runner-up.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from orchestrator.analysis.triage.sample import STRATA, observation_weights

DRAWS = 2000
# How many observations the rate of mistakes in all classes is worth to one class. A small sample cannot tell whether
# the classes differ widely or hardly at all, so half of the draws assume each.
POOLED_WEIGHTS = np.resize([1.5, 100], DRAWS)
# How many the guess is worth of what a class's mistakes really are.
GUESS_WEIGHT = 2.0
# In that guess, a new class that was found under the same prediction counts this much more than the runners-up.
INTRUDER_WEIGHT = 10
MOST_GUESSES = 30


@dataclass(frozen=True)
class Precision:
    """The precision of some predictions, in percent, with its 95% interval, from so many `checked`."""

    value: float
    low: float
    high: float
    checked: int


def measure_precision(accepted: pd.DataFrame) -> Precision | None:
    """Weigh each class's sample by its predictions, and take the exact interval for as many images as that is worth."""
    sample = accepted[accepted["in_sample"]]
    if sample.empty:
        return None
    by_class = sample.groupby("predicted")["predicted"]
    weights = sample["predicted"].map(accepted["predicted"].value_counts()) / by_class.transform("size")
    share = float(np.average(sample["checked"] == sample["predicted"], weights=weights))
    events = weights.groupby(sample["event"]).sum()
    images = events.sum() ** 2 / np.square(events).sum()
    hits = share * images
    low = betaincinv(hits, images - hits + 1, 0.025) if share > 0 else 0.0
    high = betaincinv(hits + 1, images - hits, 0.975) if share < 1 else 1.0
    if accepted["in_sample"].all():
        low = high = share
    return Precision(100 * share, 100 * float(low), 100 * float(high), len(sample))


def estimate_counts(pile: pd.DataFrame) -> pd.DataFrame:
    """Give each class an `estimate`: what was checked, and for the rest the model's count as the sample corrects it.

    The interval comes from drawing the unchecked rows' true classes many times, as the sample makes likely.
    """
    labels = pd.Index(sorted({*pile["predicted"], *pile["rival"], *pile["checked"].dropna(), ""}))
    estimates = pile["checked"].value_counts().reindex(labels, fill_value=0).to_numpy(float, copy=True)
    draws = np.tile(estimates, (DRAWS, 1))
    posterior = _Posterior(pile)
    for (stratum, predicted), unchecked in pile[pile["checked"].isna()].groupby(STRATA):
        found = posterior.sample_of(stratum, predicted)["checked"]
        shares = found.value_counts(normalize=True) if len(found) else pd.Series({predicted: 1.0})
        estimates[labels.get_indexer(shares.index)] += len(unchecked) * shares.to_numpy()
        drawn = posterior.draw(stratum, predicted, unchecked)
        draws[:, labels.get_indexer(drawn.columns)] += drawn.to_numpy()
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    columns = {
        "estimate": estimates.round(1),
        "estimate_low": np.floor(np.minimum(low, estimates)).astype(int),
        "estimate_high": np.ceil(np.maximum(high, estimates)).astype(int),
    }
    return pd.DataFrame(columns, labels).drop(index="")


class _Posterior:
    """What a stratum's unchecked rows may really be. Its own few observations are added to imagined ones."""

    def __init__(self, pile: pd.DataFrame) -> None:
        self._rng = np.random.default_rng(0)
        checked = pile[pile["checked"].notna()]
        checked = checked.assign(is_wrong=checked["checked"] != checked["predicted"])
        sample = checked[checked["in_sample"]]
        self._sample = sample.assign(weight=observation_weights(sample))
        self._samples = dict(iter(self._sample.groupby(STRATA)))
        self._checked = dict(iter(checked.groupby("predicted")))
        self._frequencies = pile["predicted"].value_counts(normalize=True)
        self._pooled_rates = {
            stratum: self._draw_rates(self._sample[self._sample["stratum"] == stratum], 1, 1)
            for stratum in sorted(set(pile["stratum"]))
        }

    def sample_of(self, stratum: str, predicted: str) -> pd.DataFrame:
        return self._samples.get((stratum, predicted), self._sample[:0])

    def draw(self, stratum: str, predicted: str, unchecked: pd.DataFrame) -> pd.DataFrame:
        """Return a row for each draw, and a column of counts for each class that these rows could be."""
        own = self.sample_of(stratum, predicted)
        # A class that the model lacks is taken for a few that it has, and often with confidence.
        labels = self._checked.get(predicted, own)["checked"]
        intruders = labels.value_counts(normalize=True).drop(self._frequencies.index, errors="ignore")
        pooled = self._pooled_rates[stratum]
        worth = POOLED_WEIGHTS if intruders.empty else POOLED_WEIGHTS.min()
        rates = self._draw_rates(own, worth * pooled + intruders.sum(), worth * (1 - pooled))
        wrong = self._rng.binomial(len(unchecked), rates)

        rivals = unchecked["rival"][unchecked["rival"] != ""].value_counts(normalize=True)
        guessed = _guess_mistakes([rivals, self._frequencies, INTRUDER_WEIGHT * intruders], predicted)
        mistakes = own[own["is_wrong"]]
        weights = guessed.add(mistakes["weight"].groupby(mistakes["checked"]).sum(), fill_value=0)
        counts = self._rng.multinomial(wrong, self._rng.dirichlet(weights, DRAWS))
        return pd.DataFrame(
            np.column_stack([counts, len(unchecked) - wrong]), columns=[*weights.index, predicted]
        )

    def _draw_rates(
        self, sample: pd.DataFrame, wrong: float | np.ndarray, right: float | np.ndarray
    ) -> np.ndarray:
        mistakes = sample["weight"][sample["is_wrong"]].sum()
        return self._rng.beta(
            wrong + mistakes + 1e-9, right + sample["weight"].sum() - mistakes + 1e-9, DRAWS
        )


def _guess_mistakes(guesses: list[pd.Series], predicted: str) -> pd.Series:
    """Share the imagined mistakes among the likeliest other classes."""
    guessed: Counter[str] = Counter()
    for shares in guesses:
        guessed.update(shares.drop(predicted, errors="ignore")[:MOST_GUESSES].to_dict())
    likeliest = pd.Series(dict(guessed.most_common(MOST_GUESSES)) or {"": 1})
    return GUESS_WEIGHT * likeliest / likeliest.sum()
