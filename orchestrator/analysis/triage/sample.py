"""The random sample of a pile's predictions that a person checks.

A hash of their names puts the predictions in a random order, and a sample is the first few of each stratum. So `tally`
can tell it from other decisions without any record, and a larger sample holds a smaller one.
"""

import numpy as np
import pandas as pd

from search_spaces.hashing import hash_texts, reseed

# A class's share of the sample grows as this power of its predictions, so that rare classes get a look too.
SIZE_POWER = 0.7
# A sample ends where so many predictions in a row were not decided.
MOST_SKIPPED = 3
STRATA = ["stratum", "predicted"]


def in_random_order(pile: pd.DataFrame) -> pd.DataFrame:
    """Shuffle a table of predictions by their `sample`, in the same way each time."""
    return pile.iloc[np.argsort(reseed(hash_texts(pile["sample"].tolist()), "sample"), kind="stable")]


def draw_sample(accepted: pd.DataFrame, size: int) -> pd.DataFrame:
    """Draw at random within each predicted class. Any first part of the result is such a sample too."""
    shuffled = in_random_order(accepted)
    classes = shuffled.groupby("predicted")["predicted"]
    turns = (classes.cumcount() + 0.5) / classes.transform("size") ** SIZE_POWER
    return shuffled.iloc[np.argsort(turns.to_numpy(), kind="stable")[:size]]


def mark_sample(pile: pd.DataFrame, is_decided: pd.Series) -> pd.Series:
    """Mark the decided rows that were drawn at random. Those that a person picked out say nothing of the others."""
    shuffled = in_random_order(pile)
    places = shuffled.groupby(STRATA).cumcount()[is_decided[shuffled.index]]
    strata = [shuffled[name][places.index] for name in STRATA]
    skipped = places - places.groupby(strata).shift(fill_value=-1) - 1
    has_ended = (skipped >= MOST_SKIPPED).groupby(strata).cummax()
    return (~has_ended.astype(bool)).reindex(pile.index, fill_value=False)


def observation_weights(sample: pd.DataFrame) -> pd.Series:
    """Let the frames of one burst count as one observation between them."""
    return 1 / sample.groupby([*STRATA, "event"])["event"].transform("size")
