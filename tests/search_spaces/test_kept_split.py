"""Whatever happens to a collection, held-out images stay held out, and the draws keep their order."""

import random

import pandas as pd
import pytest

from search_spaces.config.settings import Dataset
from search_spaces.config.study import Split
from search_spaces.shapes.subsets import draw_subset, list_subset_images, subset_in_fold
from search_spaces.splits.extending import extend_split
from search_spaces.splits.index import SplitIndex
from search_spaces.splits.kept import Match, kept_table
from search_spaces.splits.parts import class_and_group_keys, group_keys
from search_spaces.splits.split import split_collection
from tests.support import table_of

SPLITS = {
    "by class": Split(test=3, val=2, scope="class"),
    "by site": Split(test=3, val=2, scope="collection"),
    "given": Split(val=2, source="given", scope="class"),
    "folds": Split(val=2, folds=3, scope="collection"),
}
SIZED = Dataset(shape="uniform", classes=3, images=5)


class History:
    def __init__(self, split, grouped):
        self.split = split
        groups = {f"g{number}": 3 for number in range(14)} if grouped else {"": 40}
        self.table = table_of(dict.fromkeys("abcd", groups))
        if split.source == "given":
            self.table["split"] = ["test" if row % 40 < 3 else "train" for row in range(len(self.table))]
        self.now = split_collection(self.table, split)
        self.kept = kept_table(self.now, split, None)

    def change_to(self, table):
        self.table = table.sort_values("image", ignore_index=True)
        match = Match(self.table.assign(certain_group=self.table["group"]), self.kept)
        self.now = extend_split(match, self.split, trusts_groups=False)
        self.kept = kept_table(self.now, self.split, self.kept)
        return match.changes(self.now)

    def drawn(self, *parts):
        index = SplitIndex(self.now, self.split)
        subset = draw_subset(index, SIZED)
        if self.split.folds:
            index = index.in_fold(1, with_validation=True)
            subset = subset_in_fold(index, subset, SIZED)
        images = list_subset_images(index, subset, seed=1)
        return list(images["digest"][images["split"].isin(parts)])


def new_rows(rng, table, label, count):
    names = [f"{rng.getrandbits(128):032x}" for _ in range(count)]
    groups = [rng.choice([*table["group"].unique(), name * bool(table["group"][0])]) for name in names]
    rows = pd.DataFrame({"image": names, "label": label, "group": groups, "digest": names})
    return rows.assign(split="train") if "split" in table else rows


def harmless_change(rng, table):
    label = rng.choice(sorted(set(table["label"])))
    kind = rng.choice(["add", "new class", "rename", "rename class"])
    if kind == "rename":
        return table.assign(
            image=[f"{rng.random()}" if rng.random() < 0.3 else name for name in table["image"]]
        )
    if kind == "rename class":
        return table.replace({"label": {label: f"{rng.choice('0z')}{rng.random()}"}})
    added = (
        new_rows(rng, table, label, 9) if kind == "add" else new_rows(rng, table, f"new {rng.random()}", 60)
    )
    return pd.concat([table, added], ignore_index=True)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", SPLITS)
def test_adding_and_renaming_change_no_sized_dataset(name, grouped):
    rng, history = random.Random(0), History(SPLITS[name], grouped)
    before, first_id = history.drawn("train", "val"), SplitIndex(history.now, history.split).id
    history.change_to(history.table)
    assert (
        SplitIndex(history.now, history.split).id
        == SplitIndex(split_collection(history.table, history.split), history.split).id
    )
    for _ in range(8):
        history.change_to(harmless_change(rng, history.table))
        assert history.drawn("train", "val") == before
    assert SplitIndex(history.now, history.split).id != first_id


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", ["by class", "by site"])
def test_no_held_out_image_ever_trains_and_no_group_leaks(name, grouped):
    rng, history = random.Random(1), History(SPLITS[name], grouped)
    held_out, deleted = set(), history.table[:0]
    for _ in range(25):
        held_out |= set(history.now["digest"][history.now["split"].isin(["val", "test"])])
        table = history.table
        some = table.sample(6, random_state=rng.getrandbits(16)).index
        kind = rng.choice(["delete", "restore", "relabel", "regroup", "other"])
        if kind == "delete":
            deleted, table = pd.concat([deleted, table.loc[some]]), table.drop(some)
        elif kind == "restore":
            deleted, table = deleted[:0], pd.concat([table, deleted])
        elif kind in ("relabel", "regroup"):
            column = "label" if kind == "relabel" else "group"
            table = table.assign(
                **{column: table[column].mask(table.index.isin(some), rng.choice(list(table[column])))}
            )
        else:
            table = harmless_change(rng, table)
        history.change_to(table)
        now = history.now
        keys = (group_keys if name == "by site" else class_and_group_keys)(now)
        assert held_out.isdisjoint(now["digest"][now["split"] == "train"])
        assert set(keys[now["split"] == "train"]).isdisjoint(keys[now["split"].isin(["val", "test"])])


@pytest.mark.parametrize("grouped", [False, True])
def test_a_test_image_touches_no_training(grouped):
    history = History(SPLITS["by class"], grouped)
    before = history.drawn("train", "val")
    first, second = history.now.index[history.now["split"] == "test"][:2]
    table = history.table.drop(first)
    table.loc[second, "label"] = "b"
    changes = history.change_to(table)
    assert (changes.removed, changes.relabelled, changes.added) == (1, 1, 0)
    assert history.drawn("train", "val") == before


def test_undoing_a_change_gives_back_the_draw_and_swapped_names_are_followed():
    history = History(SPLITS["by class"], grouped=False)
    table, before = history.table, history.drawn("train")
    history.change_to(table.assign(label=table["label"].mask(table["digest"] == before[0], "d")))
    assert history.drawn("train") != before
    history.change_to(table)
    assert history.drawn("train") == before
    changes = history.change_to(
        table.assign(label=table["label"].map({"a": "d", "d": "a"}).fillna(table["label"]))
    )
    assert (changes.renamed_classes, changes.relabelled) == ({"a": "d", "d": "a"}, 0)
    assert history.drawn("train") == before


def test_a_thin_class_fills_its_held_out_parts_from_new_images():
    rng, history = random.Random(0), History(SPLITS["by class"], grouped=False)
    for count, parts in (
        (4, {"train": 2, "test": 1, "val": 1}),
        (2, {"train": 4}),
        (10, {"test": 3, "val": 2}),
    ):
        history.change_to(pd.concat([history.table, new_rows(rng, history.table, "0 rare", count)]))
        assert (
            parts.items()
            <= dict(history.now["split"][history.now["label"] == "0 rare"].value_counts()).items()
        )
    assert (
        draw_subset(
            SplitIndex(history.now, history.split), Dataset(shape="uniform", classes=5, images=5)
        ).labels[-1]
        == "0 rare"
    )
