"""Columns that name a unit, such as a site or a patient."""

import re

import numpy as np
import pandas as pd

from search_spaces.related.counting import count_groups, group_numbers
from search_spaces.related.embeddings import IMAGES_TESTED, Embeddings, unit_rows
from search_spaces.related.grouping import Grouping
from search_spaces.related.groups import Groups, join, leaves_enough_groups
from search_spaces.wording import name_some

SITE = "site|location|camera|cam|station|deployment|trap"
PHOTOGRAPHER = (
    "photographer|observer|recordist|recordedby|rightsholder|author|creator|user|owner|uploader|contributor|"
    "sender"
)
OTHER_UNIT = (
    "group|patient|subject|participant|individual|specimen|lesion|slide|case|visit|session|video|clip|scene|"
    "batch|lot|plot|transect|dive|flight|hospital|clinic"
)
ID_WORDS = "id|uid|uuid|guid|number|no|code|key"
# As a whole word, since `parasite` and `allocation` are no sites.
SITE_WORD = re.compile(
    f"(?:{SITE}|study|survey|field|sub)?(?:site|location|camera|station|deployment)s?(?:trap)?(?:{ID_WORDS}|name)?"
)
# What an image shows or how it was saved. Images that share one of these may be alike, and yet are not related.
ATTRIBUTE = re.compile(
    r"(?:^| )(?:class|category|label|name|species|subspecies|taxon|genus|family|order|breed|variety|type|kind|"
    r"licen[cs]e|sex|gender|age|stage|colou?r|view|pose|light|weather|width|height|size|format|fold|conf|"
    r"confidence|score|count|quality|bbox|[xywh](?:min|max|\d)?)(?: |$)"
)
FEWEST_IDS = 10


def _words(header: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\dA-Z_]*|\d+", header)).lower()


def _ends_in(units: str, header: str) -> bool:
    """Find a word at the header's end, or before `id` or the like. So `patient_age` names no patient."""
    words = _words(header).split()
    tails = ("".join(words[start:]) for start in range(len(words)))
    return any(re.fullmatch(f"(?:{units})(?:{ID_WORDS}|name|login)?", tail) for tail in tails)


def names_sites(header: str) -> bool:
    """Say whether a header, or a reader's description of its groups, speaks of camera sites."""
    return any(map(SITE_WORD.fullmatch, _words(header).split())) or _ends_in(SITE, header)


def names_photographers(header: str) -> bool:
    """Say whether it speaks of who took the pictures."""
    return "photographer" in header.lower() or _ends_in(PHOTOGRAPHER, header)


def is_attribute(header: str) -> bool:
    """Say whether a header speaks of what images show, and not of where they come from."""
    return bool(ATTRIBUTE.search(_words(header)))


def is_id(header: str) -> bool:
    """Say whether a header ends in `id` or the like."""
    return bool(re.search(f" (?:{ID_WORDS})$", _words(header)))


def names_a_unit(header: str, values: pd.Series, labels: pd.Series) -> bool:
    """Say whether a column of repeated values has a known word for a header, or is an id of more than the class."""
    if _ends_in(f"{SITE}|{PHOTOGRAPHER}|{OTHER_UNIT}", header):
        return True
    if is_attribute(header) or not is_id(header):
        return False
    return values.nunique() >= FEWEST_IDS and (values.groupby(labels).nunique() > 1).mean() > 0.1


def grouping_of(header: str) -> Grouping:
    """Describe the groups that a column names."""
    if names_photographers(header):
        return Grouping(by=header, holds_for="new photographers", class_by_class=True)
    return Grouping(by=header, holds_for="new sites" if names_sites(header) else f"new values of {header}")


def keep_whole(
    groups: Groups, grouping: Grouping, values: pd.Series, labels: pd.Series, embeddings: Embeddings | None
) -> Groups:
    """Also keep together the images that share a value. If that leaves too few groups, keep the harder test."""
    joined = join(groups.names, values)
    if leaves_enough_groups(joined, groups.names, values):
        return groups.regrouped(joined, grouping)
    kept, left = [each.by for each in groups.groupings], [grouping.by]
    if _is_harder(values, groups.names, labels, embeddings):
        kept, left = left, kept
        groups = Groups(values, (grouping,), groups.notes)
    return groups.with_note(
        f"Keeping both {name_some(kept)} and {name_some(left)} whole would leave too few groups to test on. "
        f"Only {name_some(kept)} is kept whole, since that is the harder test."
    )


def _is_harder(names: pd.Series, others: pd.Series, labels: pd.Series, embeddings: Embeddings | None) -> bool:
    """Take the lower accuracy on the pixels. Where that is not clear, take the groups that give more labels away."""
    if embeddings:
        gap = _accuracy_on_new_groups(others, labels, embeddings) - _accuracy_on_new_groups(
            names, labels, embeddings
        )
        if abs(gap) > 2 / min(len(names), IMAGES_TESTED) ** 0.5:  # about three standard errors
            return gap > 0
    gap = _share_given_away(names, labels) - _share_given_away(others, labels)
    return gap > 0 if gap else count_groups(names) < count_groups(others)


def _accuracy_on_new_groups(names: pd.Series, labels: pd.Series, embeddings: Embeddings) -> float:
    """Label each of some images as its nearest neighbour in another group is labelled."""
    rows = np.arange(len(names))[:: len(names) // IMAGES_TESTED + 1]
    vectors = embeddings.of(rows)
    unit = unit_rows(vectors, vectors.mean(axis=0))
    numbers = group_numbers(names)[rows]
    nearest = np.where(numbers[:, None] == numbers, -np.inf, unit @ unit.T).argmax(axis=1)
    targets = labels.to_numpy()[rows]
    return float((targets[nearest] == targets).mean())


def _share_given_away(names: pd.Series, labels: pd.Series) -> float:
    """Say how often another image of an image's group has its label."""
    numbers = group_numbers(names)
    same_label = labels.groupby([numbers, labels]).transform("size").to_numpy() - 1
    return float((same_label / np.maximum(np.bincount(numbers)[numbers] - 1, 1)).mean())
