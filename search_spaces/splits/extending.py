"""Extending an earlier split to a collection that has changed. No held-out image ever joins training."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from search_spaces.config.study import Split
from search_spaces.splits.folds import NO_FOLD, deal_folds, settle_folds
from search_spaces.splits.kept import Match, with_kept_ranking, without_idle_columns
from search_spaces.splits.parts import (
    PARTS,
    TEST,
    TRAIN,
    UNUSED,
    VAL,
    class_and_group_keys,
    group_keys,
    part_codes,
)
from search_spaces.splits.split import draw_split, given_parts, keep_bursts_together, keep_together


def extend_split(match: Match, split: Split, trusts_groups: bool) -> pd.DataFrame:
    """Return the table with each image's part, as `split_collection` does, keeping all that was settled before.

    Groups that were found rather than named shift as images come and go. So unless it `trusts_groups`, they place only
    the new images, and an earlier image moves only for its `certain_group`.
    """
    is_whole_record = "rank" in match.earlier
    table = match.with_history()
    trusts_groups |= not is_whole_record or "certain_group" not in table
    table = table.assign(certain_group=table["group"] if trusts_groups else table["certain_group"])
    if split.folds:
        table = table.assign(fold=_extend_folds(table, split, match))
        parts = np.full(len(table), TRAIN, dtype=np.int8)
    elif split.source == "given":
        parts = keep_together(table, "copies", _extend_given(table, split, match))
    else:
        everything = np.ones(len(table), bool)
        wanted = {TEST: split.test, VAL: split.val}
        parts = keep_bursts_together(table, _extend_parts(table, split, match, everything, wanted))
    table = table.assign(split=pd.Categorical.from_codes(parts, PARTS))
    if not trusts_groups:
        table = table.assign(group=_with_earlier_groups(table, match))
    table = with_kept_ranking(table, split, match) if is_whole_record else table.assign(arrival=0)
    return without_idle_columns(table.drop(columns="certain_group"), split)


def _keys_for(split: Split) -> Callable[[pd.DataFrame], pd.Series]:
    return group_keys if split.scope == "collection" else class_and_group_keys


def _with_earlier_groups(table: pd.DataFrame, match: Match) -> pd.Series:
    """Keep the groups that had been found. A new image joins that of its relatives."""
    found = table["group"]
    earlier = pd.Series(match.before("group", ""), table.index, dtype=str)
    has_new_image = found.isin(found[~match.is_known]) & (found != "")
    of_relatives = earlier.where(earlier != "").groupby(found).transform("first").fillna(found)
    groups = earlier.mask((earlier == "") & has_new_image, of_relatives)
    is_certain = (table["certain_group"] != "") | (table.get("copies", "") != "")
    return groups.mask(is_certain, found)


def _extend_given(table: pd.DataFrame, split: Split, match: Match) -> np.ndarray:
    """Follow the collection's own parts, and keep the validation images that were carved from its training part."""
    parts = given_parts(table, split)
    if split.val and VAL not in parts:
        is_train = parts == TRAIN
        carved = _extend_parts(table, split, match, is_train, {VAL: split.val})
        parts[is_train] = keep_bursts_together(table[is_train], carved)
    return parts


def _extend_parts(
    table: pd.DataFrame, split: Split, match: Match, rows: np.ndarray, wanted: dict[int, int]
) -> np.ndarray:
    """Give some rows their parts. New images of held-out groups are unused, and other new images train."""
    earlier = match.earlier.assign(part=part_codes(match.earlier, str(split.extend)))
    if TEST not in wanted:
        earlier["part"] = earlier["part"].replace(TEST, TRAIN)
    parts = np.where(match.is_known, earlier["part"].to_numpy()[match.rows], TRAIN).astype(np.int8)[rows]
    has_stayed = (match.is_known if split.scope == "collection" else match.has_stayed)[rows]
    is_new = ~match.has_stayed[rows]
    table = table[rows].assign(label=table["first_label"])

    keys_of = _keys_for(split)
    found, certain = keys_of(table), keys_of(table.assign(group=table["certain_group"]))
    trains = found.isin(found[has_stayed & (parts == TRAIN)]).to_numpy()
    parts[~has_stayed & trains & (parts != TRAIN)] = UNUSED  # relabelled into a class where its group trains

    # A named group stays held out even once its held-out images are gone.
    earlier = earlier[(earlier["group"] != "") & (earlier["part"] != TRAIN)]
    before = pd.Series(earlier["part"].to_numpy(), keys_of(earlier.assign(label=earlier["first_label"])))

    def sides_by(keys: pd.Series) -> np.ndarray:
        held_out = pd.concat([before, pd.Series(parts, keys)[parts != TRAIN]]).groupby(level=0).min()
        return keys.map(held_out).fillna(UNUSED + 1).to_numpy(np.int8)

    certain_sides = sides_by(certain)
    sides = np.where(is_new, np.minimum(certain_sides, sides_by(found)), certain_sides)
    sides[(sides > UNUSED) | ((sides == UNUSED) & (trains | ~is_new))] = TRAIN
    is_open = is_new & (parts == TRAIN)
    parts[(parts == TRAIN) & (sides != TRAIN)] = UNUSED
    if split.scope != "collection":
        is_open &= (sides == TRAIN) & ~trains
    _fill_held_out_parts(table, parts, is_open, sides, wanted, split, match.earlier)
    return parts


def _fill_held_out_parts(
    table: pd.DataFrame,
    parts: np.ndarray,
    is_open: np.ndarray,
    sides: np.ndarray,
    wanted: dict[int, int],
    split: Split,
    earlier: pd.DataFrame,
) -> None:
    """Split new classes as usual. A thin class holds out new images too, if that fills its parts."""
    labels = table["label"]
    is_new_class = ~labels.isin(earlier["first_label"]).to_numpy()
    was_thin = labels.isin(earlier["first_label"][earlier["thin"]] if "thin" in earlier else []).to_numpy()
    rows = np.flatnonzero(is_open & (is_new_class | was_thin))
    if not len(rows):
        return
    had = pd.DataFrame({part: parts == part for part in wanted}).groupby(labels.to_numpy()).transform("sum")
    lacking = (pd.Series(wanted) - had).clip(lower=0).iloc[rows]
    draw = partial(draw_split, split=split)
    for counts, own in lacking.groupby(list(wanted)):
        needs = {part: count for part, count in zip(wanted, counts, strict=True) if count}
        some = own.index.to_numpy()
        if not needs:
            continue
        fixed_sides = sides[some] if split.scope == "collection" else None
        drawn = draw(table.iloc[some], images_wanted=needs, sides=fixed_sides)
        got = (
            pd.DataFrame({part: drawn == part for part in needs})
            .groupby(labels.to_numpy()[some])
            .transform("sum")
        )
        holds = is_new_class[some] | (got >= pd.Series(needs)).all(axis=1).to_numpy()
        parts[some[holds]] = drawn[holds]


def _extend_folds(table: pd.DataFrame, split: Split, match: Match) -> np.ndarray:
    """Keep each image's fold. A new one goes with its group, and a new group where a fresh deal would put it."""
    keys_of = _keys_for(split)
    folds = pd.Series(match.before("fold", deal_folds(table, split)), table.index)
    has_stayed = match.is_known if split.scope == "collection" else match.has_stayed
    of_group = folds.where(has_stayed).groupby(keys_of(table)).transform("max")
    folds = folds.where(has_stayed, of_group).fillna(folds)
    # Images of two folds may have become one group.
    certain = keys_of(table.assign(group=table["certain_group"]))
    folds = folds.where(folds == NO_FOLD, folds.groupby(certain).transform("max")).to_numpy(int)
    return settle_folds(table, folds, pd.factorize(table["label"])[0], pd.factorize(certain)[0])
