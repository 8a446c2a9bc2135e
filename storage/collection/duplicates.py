"""`collection.duplicates`: pairs of copies, which must stay on one side of every split."""

import numpy as np
import pandas as pd

from search_spaces.related.grouping import LIKE_THESE, Grouping
from search_spaces.related.groups import connected
from search_spaces.wording import name_some
from storage.collection.named_images import ImageFinder, read_columns
from storage.fs.paths import StoragePath

DUPLICATE_COLUMNS = ["image", "other", "similarity", "same_label", "same_group"]
COPIES = Grouping(by="copies", holds_for=LIKE_THESE, class_by_class=True)


def connected_sets(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Map each name to the first, in sorted order, of all that it is linked to."""
    if not pairs:
        return {}
    numbers, names = pd.factorize(np.array(pairs, object).ravel(), sort=True)
    sets = connected(len(names), numbers.reshape(-1, 2))
    _, first_of_set = np.unique(sets, return_index=True)
    return dict(zip(names, names[first_of_set[sets]], strict=True))


def join_copies(
    table: pd.DataFrame, excluded: pd.Series, root: StoragePath, file: StoragePath
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Name each set of copies in the column `copies`, and make one group of all the groups that it touches."""
    known = {*table["image"].tolist(), *excluded.tolist()}
    listed = read_columns(file, ["image", "other"]).map(ImageFinder(known, root).name_of)
    unknown = sorted(set(listed.to_numpy().ravel().tolist()) - known)
    notes: tuple[str, ...] = ()
    if unknown:
        notes += (f"{file} names images that the collection does not have: {name_some(unknown)}.",)
    copies = table["image"].map(connected_sets(listed.to_numpy().tolist())).fillna("").astype(str)
    is_copy = (copies != "") & copies.duplicated(keep=False)
    if not is_copy.any():
        return table, notes
    set_names = "copies of " + copies[is_copy]
    groups = table["group"].mask(is_copy & (table["group"] == ""), set_names)
    first_groups = groups[is_copy].groupby(set_names).transform("min")
    joined = connected_sets(list(zip(groups[is_copy], first_groups, strict=True)))
    joined_groups = groups.map(joined).fillna(groups)
    notes += _note_joined_groups(table["group"], joined_groups, file)
    return table.assign(copies=copies.where(is_copy, ""), group=joined_groups), notes


def _note_joined_groups(before: pd.Series, after: pd.Series, file: StoragePath) -> tuple[str, ...]:
    """A few pairs can chain many photographers together, and leave too few groups to split."""
    has_group = before != ""
    groups_before = before[has_group].nunique()
    groups_after = after[has_group].nunique()
    if groups_after == groups_before:
        return ()
    return (
        f"Copies link some groups, so {groups_before:,} groups count as {groups_after:,}. The largest has "
        f"{after[has_group].value_counts().max():,} of the {len(after):,} images. The pairs are in {file}.",
    )
