"""What a checked sample says of all the predictions: how precise the accepted predictions are, and each class's count.

A hash of their names puts the predictions in a random order, and a sample is the first few of each stratum. So `tally`
can tell it from other decisions without any record, and a larger sample holds a smaller one.

The tables here have a row for each prediction. `checked` is a person's label, or NaN. `in_sample` marks those that were
drawn at random, `event` names a row's burst, and `rival` is its runner-up.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from orchestrator.analysis.statistics.intervals import clopper_pearson
from search_spaces.hashing import hash_texts, reseed
from storage.runtime import ACCEPT

# A class's share of the sample grows as this power of its predictions, so that rare classes get a look too.
SIZE_POWER = 0.7
# A sample ends where so many predictions in a row were not decided.
MOST_SKIPPED = 3
NEARLY_ALL = 0.9
MOST_PLACES_TESTED = 200
BY_CHANCE = 1e-3
STRATA = ["stratum", "predicted"]


DRAWS = 2000
# How many observations the rate of mistakes in all classes is worth to one class. A small sample cannot tell whether
# the classes differ widely or hardly at all, so half of the draws assume each.
POOLED_WEIGHTS = np.resize([1.5, 100], DRAWS)
# How many the guess is worth of what a class's mistakes really are.
GUESS_WEIGHT = 2.0
# In that guess, a new class that was found under the same prediction counts this much more than the runners-up.
INTRUDER_WEIGHT = 10
MOST_GUESSES = 30


def in_random_order(rows: pd.DataFrame) -> pd.DataFrame:
    """Shuffle a table of predictions by their `sample`, in the same way each time."""
    return rows.iloc[np.argsort(reseed(hash_texts(rows["sample"].tolist()), "sample"), kind="stable")]


def draw_sample(accepted: pd.DataFrame, size: int) -> pd.DataFrame:
    """Draw at random within each predicted class. Any first part of the result is such a sample too."""
    shuffled = in_random_order(accepted)
    classes = shuffled.groupby("predicted")["predicted"]
    turns = (classes.cumcount() + 0.5) / classes.transform("size") ** SIZE_POWER
    return shuffled.iloc[np.argsort(turns.to_numpy(), kind="stable")[:size]]


def mark_sample(rows: pd.DataFrame, is_decided: pd.Series) -> pd.Series:
    """Mark the decided rows that were drawn at random. Those that a person picked out say nothing of the others."""
    is_accepted = rows["stratum"] == ACCEPT
    for page in (draw_sample(rows[is_accepted], len(rows)), in_random_order(rows[~is_accepted])):
        if not _follows_the_page(is_decided[page.index].to_numpy()):
            is_decided = is_decided & ~rows.index.isin(page.index)
    shuffled = in_random_order(rows)
    places = shuffled.groupby(STRATA).cumcount()[is_decided[shuffled.index]]
    strata = [shuffled[name][places.index] for name in STRATA]
    skipped = places - places.groupby(strata).shift(fill_value=-1) - 1
    has_ended = (skipped >= MOST_SKIPPED).groupby(strata).cummax()
    return (~has_ended.astype(bool)).reindex(rows.index, fill_value=False)


def _follows_the_page(is_decided: np.ndarray) -> bool:
    """Say whether decisions were made from the review page's start. Those made elsewhere lie there only by chance."""
    decided = int(is_decided.sum())
    if is_decided[:decided].all() or decided >= NEARLY_ALL * len(is_decided):
        return True
    from scipy.stats import hypergeom  # slow to import, and seldom needed

    places = np.flatnonzero(is_decided)[:MOST_PLACES_TESTED]
    return bool(hypergeom.sf(np.arange(len(places)), len(is_decided), decided, places + 1).min() < BY_CHANCE)


def observation_weights(sample: pd.DataFrame) -> pd.Series:
    """Let the frames of one burst count as one observation between them."""
    return 1 / sample.groupby([*STRATA, "event"])["event"].transform("size")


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
    low, high = clopper_pearson(hits, images - hits)
    if accepted["in_sample"].all():
        low = high = 100 * share
    return Precision(100 * share, low, high, len(sample))


def estimate_counts(rows: pd.DataFrame) -> pd.DataFrame:
    """Give each class an `estimate`: what was checked, and for the rest the model's count as the sample corrects it.

    The interval comes from drawing the unchecked rows' true classes many times, as the sample makes likely.
    """
    labels = pd.Index(sorted({*rows["predicted"], *rows["rival"], *rows["checked"].dropna(), ""}))
    estimates = rows["checked"].value_counts().reindex(labels, fill_value=0).to_numpy(float, copy=True)
    draws = np.tile(estimates, (DRAWS, 1))
    posterior = _Posterior(rows)
    for (stratum, predicted), unchecked in rows[rows["checked"].isna()].groupby(STRATA):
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
    """What a stratum's unchecked rows may really be. Its own few observations are added to pseudo-counts."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self._rng = np.random.default_rng(0)
        checked = rows[rows["checked"].notna()]
        checked = checked.assign(is_wrong=checked["checked"] != checked["predicted"])
        sample = checked[checked["in_sample"]]
        self._sample = sample.assign(weight=observation_weights(sample))
        self._samples = dict(iter(self._sample.groupby(STRATA)))
        self._checked = dict(iter(checked.groupby("predicted")))
        self._frequencies = rows["predicted"].value_counts(normalize=True)
        self._pooled_rates = {
            stratum: self._draw_rates(self._sample[self._sample["stratum"] == stratum], 1, 1)
            for stratum in sorted(set(rows["stratum"]))
        }

    def sample_of(self, stratum: str, predicted: str) -> pd.DataFrame:
        return self._samples.get((stratum, predicted), self._sample[:0])

    def draw(self, stratum: str, predicted: str, unchecked: pd.DataFrame) -> pd.DataFrame:
        """Return a row for each draw, and a column of counts for each class that these rows could be."""
        own = self.sample_of(stratum, predicted)
        # A class that the model lacks is taken for a few that it has, and often with confidence.
        labels = self._checked.get(predicted, own)["checked"]
        intruders = labels.value_counts(normalize=True).drop(self._frequencies.index, errors="ignore")
        # The other classes' rate says nothing of those, so they get Jeffreys' prior.
        pooled = self._pooled_rates[stratum]
        prior = (POOLED_WEIGHTS * pooled, POOLED_WEIGHTS * (1 - pooled)) if intruders.empty else (0.5, 0.5)
        rates = self._draw_rates(own, *prior)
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
    """Share the pseudo-counts of mistakes among the likeliest other classes."""
    guessed: Counter[str] = Counter()
    for shares in guesses:
        guessed.update(shares.drop(predicted, errors="ignore")[:MOST_GUESSES].to_dict())
    likeliest = pd.Series(dict(guessed.most_common(MOST_GUESSES)) or {"": 1})
    return GUESS_WEIGHT * likeliest / likeliest.sum()
