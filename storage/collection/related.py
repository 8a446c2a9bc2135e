"""Settling a collection's groups: from what names them, and from what its files and thumbnails show."""

import re

import numpy as np
import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.related.embeddings import THUMBNAIL_BYTES, Embeddings
from search_spaces.related.finding import find_related
from search_spaces.related.grouping import NEW_SCENES, Grouping
from search_spaces.related.groups import Groups
from search_spaces.related.implied import AUGMENTED_COPIES, ImageMetadata, augmented_copies
from search_spaces.related.named import grouping_of, keep_whole
from storage.collection.bursts import describe_unclear_date, parse_times, unclear_date
from storage.collection.readers.table import HINT, OTHER_GROUP
from storage.fs.tables import may_contain

BURSTS = Grouping(by="bursts and frames", holds_for=NEW_SCENES, class_by_class=True)


def groups_from_paths(images: pd.Series, source: Source) -> dict[str, pd.Series]:
    """Apply `collection.group_pattern` and `collection.group_level`."""
    patterns = {}
    if source.group_pattern:
        patterns["group_pattern"] = source.group_pattern
    if source.group_level:
        patterns["group_level"] = f"^(?:[^/]+/){{{source.group_level - 1}}}([^/]+)/"
    found = {}
    for key, pattern in patterns.items():
        try:
            found[key] = images.astype(object).str.extract(pattern).iloc[:, 0].fillna("").astype(str)
        except (re.error, ValueError) as error:
            raise BadInput(
                f"collection.{key} must be a regular expression with the group in brackets, such as (cam\\d+): {error}"
            ) from None
        if (found[key] == "").all():
            raise BadInput(f"collection.{key} finds a group in no image's path, such as {images.iloc[0]}.")
    return found


def gather_metadata(table: pd.DataFrame) -> ImageMetadata:
    """Take a time from the table where it has one, and else from the file."""
    empty = pd.Series("", table.index, dtype=str)
    written = table.get("time", empty)

    def seconds(month_first: bool) -> np.ndarray:
        times = parse_times(written, month_first).fillna(parse_times(table.get("taken", empty)))
        return np.asarray((times - pd.Timestamp(0, tz="UTC")).dt.total_seconds(), float)

    example = unclear_date(written)
    hints = [name for name in table if name.startswith(HINT)]
    return ImageMetadata(
        columns=table[hints].rename(columns=lambda name: name.removeprefix(HINT)),
        seconds=seconds(month_first=False),
        other_seconds=seconds(month_first=True) if example else None,
        why_two_readings=describe_unclear_date(example) if example else "",
        cameras=table.get("camera", table.get("taken_by", empty)),
    )


def find_groups(
    table: pd.DataFrame, header: str, metadata: ImageMetadata, source: Source
) -> tuple[Groups, pd.Series]:
    """Group the usable images. `header` is where their `group` came from. Without thumbnails, only names count.

    Also give the groups that are certain: those from before any were looked for.
    """
    embeddings = _thumbnail_embeddings(table)
    groups = _named_groups(table, header, embeddings)
    one_for_all = groups if len(table) > 1 and groups.names.nunique() == 1 and groups.groupings else None
    if one_for_all:
        groups = Groups(pd.Series("", table.index, dtype=str))
    if "burst" in table:
        groups = groups.regrouped(groups.names.where(groups.names != "", table["burst"]), BURSTS)
    if source.finds_related and may_contain(table["image"], ".rf."):
        groups = keep_whole(
            groups, AUGMENTED_COPIES, augmented_copies(table["image"]), table["label"], embeddings
        )
    certain = groups.names
    if source.finds_related and embeddings:
        groups = find_related(table, groups, metadata, embeddings)
    if not one_for_all:
        return groups, certain
    # One site cannot test new sites. Its own later frames are the most that it can test.
    if any(grouping.is_order for grouping in groups.groupings):
        return groups.with_note(
            f"All images have the same {header}, so no figure says how another would do."
        ), certain
    return one_for_all, one_for_all.names


def _thumbnail_embeddings(table: pd.DataFrame) -> Embeddings | None:
    if "thumbnail" not in table:
        return None
    joined = b"".join(thumbnail.ljust(THUMBNAIL_BYTES, b"\0") for thumbnail in table["thumbnail"])
    return Embeddings.of_thumbnails(np.frombuffer(joined, np.uint8).reshape(len(table), THUMBNAIL_BYTES))


def _named_groups(table: pd.DataFrame, header: str, embeddings: Embeddings | None) -> Groups:
    others = {name.removeprefix(OTHER_GROUP): table[name] for name in table if name.startswith(OTHER_GROUP)}
    columns = {
        name: values for name, values in {header: table["group"], **others}.items() if (values != "").any()
    }
    if not columns:
        return Groups(table["group"])
    (first, names), *further = columns.items()
    groups = Groups(names, (grouping_of(first),))
    for name, values in further:
        groups = keep_whole(groups, grouping_of(name), values, table["label"], embeddings)
    return groups
