"""The further test sets of `tests`: from their images, or from the workspace's record of them."""

from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from orchestrator.planning.collection import SplitCollection, read_collection
from search_spaces.config.study import Source, Study, StudySettings
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.wording import name_some
from storage.fs.paths import StoragePath
from storage.fs.tables import read_parquet, write_parquet
from storage.workspace.layout import Workspace
from storage.workspace.records import ResolvedInputs

COLUMNS = ["image", "label", "group", "digest"]


@dataclass(frozen=True, eq=False, kw_only=True)
class TestSet:
    """`listed` has all its usable images, by digest. Those that `is_copy` marks train or validate in the study."""

    name: str
    key: str  # stands for its settings
    listed: pd.DataFrame
    is_copy: np.ndarray
    root: StoragePath

    @cached_property
    def id(self) -> str:
        """What its stored scores are known by. Names and groups change no score."""
        return fingerprint(self.listed[["digest", "label"]].to_numpy().tolist())

    def rows_tested(self, labels: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Give the images that count for a cell: as rows of `listed`, and as rows of its stored scores."""
        of_classes = np.flatnonzero(self.listed["label"].isin(labels))
        among_scores = np.flatnonzero(~self.is_copy[of_classes])
        return of_classes[among_scores], among_scores


def read_test_sets(
    study: Study, collection: SplitCollection, workspace: Workspace, recorded: ResolvedInputs | None
) -> tuple[TestSet, ...]:
    """Read each one, or with `recorded` take those that have been run as they were then."""
    table = collection.table
    seen = table["digest"][table["split"].isin(["train", "val"])] if study.tests else ()
    test_sets = []
    for name, source in study.tests.items():
        key = fingerprint(asdict(source))
        test_id = recorded.tests.get(key) if recorded else None
        if test_id and workspace.test_set(test_id).exists():
            listed, root = read_parquet(workspace.test_set(test_id)), StoragePath(source.location)
        else:
            listed, root = _read_images(name, source, table["label"])
        is_copy = listed["digest"].isin(seen).to_numpy()
        test_sets.append(TestSet(name=name, key=key, listed=listed, is_copy=is_copy, root=root))
    return tuple(test_sets)


def _read_images(name: str, source: Source, labels: pd.Series) -> tuple[pd.DataFrame, StoragePath]:
    """Of a collection that has a test part of its own, take that."""
    try:
        collection = read_collection(StudySettings(collection=source))
    except BadInput as problem:
        raise BadInput(f"tests.{name}: {problem}") from None
    table = collection.table
    if "split" in table and (is_test := table["split"].astype(str).str.lower().str.startswith("test")).any():
        table = table[is_test]
    if not table["label"].isin(labels).any():
        raise BadInput(
            f"tests.{name}: none of its classes, such as {name_some(sorted(set(table['label'])), 3)}, is one of the "
            f"collection's, such as {name_some(sorted(set(labels)), 3)}. They are matched by name."
        )
    return table[COLUMNS].astype(str).sort_values("digest", ignore_index=True), collection.root


def record_test_sets(test_sets: tuple[TestSet, ...], workspace: Workspace) -> None:
    """Write each one's list of images."""
    for test_set in test_sets:
        write_parquet(workspace.test_set(test_set.id), test_set.listed)
