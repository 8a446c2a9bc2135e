"""A split that outlasts changes to its collection. Images are known by their contents, and classes by their images.

The table of a kept split has a row for each image that a class has ever had, the latest first. Beside `image`,
`digest`, `label`, `group` and `split` or `fold`, it has:

- `first_name` and `first_label`: what the image and its class were first called. Draws and columns go by those.
- `arrival`: the change at which the image joined its class. Later ones are drawn last.
- `rank` and `thin`: its class's place in the ranking, and whether that could not fill the split.
- `present`: whether the class still has it.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from search_spaces.config.study import Split
from search_spaces.splits.index import describe_classes


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What has become of a collection's images since its split was last recorded."""

    added: int = 0
    removed: int = 0
    renamed: int = 0
    relabelled: int = 0
    edited: int = 0  # other contents under the same name
    displaced: int = 0  # no longer used, since they now share a group with images on another side
    renamed_classes: dict[str, str] = field(default_factory=dict)


def as_kept(manifest: pd.DataFrame) -> pd.DataFrame:
    """Give a split that has only some of the columns the values that a fresh draw has."""
    usual = {"digest": "", "first_name": manifest["image"], "first_label": manifest["label"], "arrival": 0}
    missing = {name: value for name, value in (usual | {"present": True}).items() if name not in manifest}
    return manifest.assign(**missing).reset_index(drop=True)


def _first_rows(wanted: pd.Series, among: pd.Series) -> np.ndarray:
    """Give the label of the first row that has each value, or -1."""
    firsts = among[~among.duplicated()]
    return np.append(firsts.index.to_numpy(), -1)[pd.Index(firsts).get_indexer(wanted)]


class Match:
    """Finds a collection's images and classes in an `earlier` split."""

    def __init__(self, table: pd.DataFrame, earlier: pd.DataFrame) -> None:
        self.table = table
        self.earlier = earlier
        self.rows = _first_rows(table["digest"], earlier["digest"])
        if (is_unknown := self.rows < 0).any():  # an edited image keeps its name
            gone = earlier["image"][~earlier["digest"].isin(table["digest"])]
            self.rows[is_unknown] = _first_rows(table["image"][is_unknown], gone)
        self.is_known = self.rows >= 0

    def before(self, column: str, otherwise: Any) -> np.ndarray:
        """Give what each image had in a column of the earlier split."""
        return np.where(self.is_known, self.earlier[column].to_numpy()[self.rows], otherwise)

    @cached_property
    def classes(self) -> dict[str, str]:
        """The `first_label` of each class that was there before, by its present label."""
        known = self.earlier.iloc[self.rows[self.is_known]]
        pairs = known.assign(now=self.table["label"].to_numpy()[self.is_known]).value_counts(
            ["now", "first_label"]
        )
        stays = pairs[2 * pairs > pairs.groupby("first_label").transform("sum")]
        named = self.earlier.drop_duplicates("first_label").drop_duplicates("label")
        by_name = dict(zip(named["label"], named["first_label"], strict=True))
        classes = {label: first for label, first in stays.index if by_name.get(label) == first}
        for label, first in stays.index:  # the largest first
            classes.setdefault(label, first)
        taken = set(classes.values())
        labels = self.table["label"].unique()
        return {
            label: by_name[label] for label in labels if label in by_name and by_name[label] not in taken
        } | classes

    @cached_property
    def first_labels(self) -> pd.Series:
        """For each image. A new class cannot take the first name of another."""
        taken = set(self.earlier["first_label"])
        names = {
            label: self.classes.get(label, f"{label}\n{self._next_arrival}" if label in taken else label)
            for label in self.table["label"].unique()
        }
        return self.table["label"].map(names).astype(str)

    @cached_property
    def _next_arrival(self) -> int:
        return int(self.earlier["arrival"].max()) + 1

    @cached_property
    def has_stayed(self) -> np.ndarray:
        """Whether each image is known, and in the class that it was in."""
        return self.before("first_label", None) == self.first_labels.to_numpy()

    def with_history(self) -> pd.DataFrame:
        """Give the table with each image's first name and arrival. One that is back in a class has its old place."""
        arrival = np.where(self.has_stayed, self.before("arrival", 0), self._next_arrival)
        if (is_relabelled := self.is_known & ~self.has_stayed).any():
            keys = (self.table["digest"] + self.first_labels)[is_relabelled]
            rows = _first_rows(keys, self.earlier["digest"] + self.earlier["first_label"])
            arrival[is_relabelled] = np.where(
                rows < 0, self._next_arrival, self.earlier["arrival"].to_numpy()[rows]
            )
        first_names = pd.Series(self.before("first_name", self.table["image"]), self.table.index, dtype=str)
        return self.table.assign(first_name=first_names, first_label=self.first_labels, arrival=arrival)

    def changes(self, table: pd.DataFrame) -> Changes:
        """Count the changes. `table` is the collection with its new split."""
        was_present = self.before("present", False).astype(bool)

        def differs(column: str) -> int:
            return int(np.sum(was_present & (self.before(column, "") != table[column].to_numpy())))

        labels = (
            self.earlier[self.earlier["present"]]
            .drop_duplicates("first_label")
            .set_index("first_label")["label"]
        )
        was_used = was_present & (self.before("split", "unused") != "unused")
        return Changes(
            added=int(np.sum(~was_present)),
            removed=int(self.earlier["present"].sum() - was_present.sum()),
            renamed=differs("image"),
            relabelled=int(np.sum(was_present & ~self.has_stayed)),
            edited=differs("digest"),
            displaced=int(np.sum(was_used & (table["split"] == "unused"))),
            renamed_classes={
                labels[first]: label
                for label, first in self.classes.items()
                if labels.get(first, label) != label
            },
        )


def with_kept_ranking(table: pd.DataFrame, split: Split, match: Match) -> pd.DataFrame:
    """Keep the classes' order, and put at its end those that are new or no longer thin."""
    fresh = describe_classes(table, split)
    earlier = match.earlier.drop_duplicates("first_label").set_index("first_label")
    before = earlier.reindex(fresh.index.map(match.classes)).set_axis(fresh.index)
    # A class that has filled the split stays in the study when it loses a held-out image.
    thin = fresh["thin"] & (before["thin"].ne(False) | (fresh["train"] == 0))
    rank = before["rank"].mask(before["thin"].eq(True) & ~thin)
    rank[rank.isna()] = earlier["rank"].max() + 1 + np.arange(rank.isna().sum())
    return table.assign(rank=table["label"].map(rank).astype(int), thin=table["label"].map(thin).astype(bool))


def without_idle_columns(table: pd.DataFrame, split: Split) -> pd.DataFrame:
    """Drop the columns that say what a fresh draw would, so that a collection that has not changed keeps its id."""
    plain = table.drop(columns=["rank", "thin"], errors="ignore")
    fresh, kept = (describe_classes(each, split)["thin"] for each in (plain, table))
    is_idle = {
        "first_name": table["first_name"].equals(table["image"]),
        "first_label": table["first_label"].equals(table["label"]),
        "arrival": not table["arrival"].any(),
    }
    return (plain if fresh.equals(kept) else table).drop(columns=[name for name in is_idle if is_idle[name]])


def kept_table(table: pd.DataFrame, split: Split, earlier: pd.DataFrame | None) -> pd.DataFrame:
    """Make the table to keep, from a collection that has been split and the one that was kept before."""
    classes = describe_classes(table, split)
    ranks = pd.Series(np.arange(len(classes)), classes.index)
    names = ["image", "digest", "label", "group", "split", "fold", "first_name", "first_label", "arrival"]
    kept = as_kept(table.filter(names).astype({"split": str}))
    kept = kept.assign(rank=kept["label"].map(ranks), thin=kept["label"].map(classes["thin"]))
    if earlier is None or "rank" not in earlier:
        return kept
    is_gone = ~(earlier["digest"] + earlier["first_label"]).isin(kept["digest"] + kept["first_label"])
    return pd.concat([kept, earlier[is_gone].assign(present=False)], ignore_index=True)
