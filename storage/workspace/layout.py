"""The workspace: the folder or bucket that holds all that a study has produced."""

import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from search_spaces.config.keys import from_dict
from search_spaces.errors import BadInput
from search_spaces.trials import TrialSpec
from storage.fs.paths import StoragePath
from storage.fs.tables import csv_text, read_parquet, write_csv, write_parquet

FORMAT = 1
OWN_FOLDERS = {"cache", "collections", "report", "searches", "trials"}
History = list[dict[str, float]]


def check_format(found: object, place: StoragePath) -> None:
    """Refuse what a newer Longtail wrote."""
    if not isinstance(found, int) or found > FORMAT:
        raise BadInput(
            f"{place} has format version {found}, and this Longtail reads up to {FORMAT}. Upgrade it."
        )


def write_arrays(place: StoragePath, arrays: Mapping[str, np.ndarray]) -> None:
    """Write named arrays as safetensors."""
    place.write(safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()}))


def read_arrays(place: StoragePath) -> dict[str, np.ndarray]:
    """Read named arrays from safetensors."""
    with place.trying("read"):
        return safetensors.numpy.load(place.read())


@dataclass(frozen=True)
class TrialFolder:
    """`trials/<id>`. A trial is finished exactly when it has `result.json`."""

    place: StoragePath

    @property
    def id(self) -> str:
        return self.place.name

    @property
    def cache(self) -> StoragePath:
        return self.place.parent.parent / "cache"

    @property
    def model(self) -> StoragePath:
        return self.place / "model"

    @property
    def checkpoint(self) -> StoragePath:
        return self.place / "resume" / "checkpoint.pt"

    def remedy(self, name: str) -> StoragePath:
        return self.place / "remedies" / name

    def reopen(self) -> None:
        """Drop an earlier failure or a pruned result. A checkpoint stays."""
        for name in ("result.json", "failure.json", "remedies"):
            (self.place / name).remove()

    def write_inputs(self, spec: TrialSpec, images: pd.DataFrame) -> None:
        write_parquet(self.place / "images.parquet", images)
        (self.place / "spec.json").write_json(dataclasses.asdict(spec))

    def spec(self) -> TrialSpec:
        with self.place.trying("read"):
            if (plain := (self.place / "spec.json").read_json()) is None:
                raise FileNotFoundError(f"{self.place} has no spec.json")
            return from_dict(TrialSpec, plain)

    def images(self) -> pd.DataFrame:
        return read_parquet(self.place / "images.parquet")

    def write_history(self, history: Sequence[Mapping[str, float]]) -> None:
        (self.place / "history.csv").write(csv_text(pd.DataFrame(history)))

    def history(self) -> History:
        """Return the rows so far, each without the values that it lacks."""
        try:
            table = pd.read_csv(io.BytesIO((self.place / "history.csv").read()))
        except FileNotFoundError:
            return []
        return [
            {key: value for key, value in row.items() if value == value} for row in table.to_dict("records")
        ]

    def scores(self, remedy: str = "none") -> dict[str, np.ndarray]:
        """Return `val` and `test` scores: rows as in `images.parquet`, columns in label order."""
        return read_arrays((self.place if remedy == "none" else self.remedy(remedy)) / "scores.safetensors")

    def write_scores(self, scores: Mapping[str, np.ndarray], predictions: pd.DataFrame) -> None:
        write_arrays(self.place / "scores.safetensors", scores)
        write_csv(self.place / "predictions.csv", predictions)

    def finish(self, result: Mapping[str, Any]) -> None:
        (self.place / "result.json").write_json(result)
        self.tidy()

    def tidy(self) -> None:
        """Drop what only an unfinished trial needs, and what a killed writer left."""
        partial = [name for name in self.place.names() if name.endswith(".partial")]
        for name in ("resume", "failure.json", *partial):
            (self.place / name).remove()

    def result(self) -> dict[str, Any] | None:
        return (self.place / "result.json").read_json()

    def fail(self, cause: str, details: str = "") -> None:
        (self.place / "failure.json").write_json({"cause": cause, "details": details})

    def failure(self) -> str | None:
        return ((self.place / "failure.json").read_json() or {}).get("cause")

    def applied(self, remedy: str) -> str:
        """Name the remedy whose scores stand for this one: `best` is one of the others, or none."""
        return str((self.fitted(remedy) or {})["picked"]) if remedy == "best" else remedy

    def fitted(self, remedy: str) -> dict[str, Any] | None:
        """Return what a remedy chose, if it has been fitted."""
        return (self.remedy(remedy) / "fitted.json").read_json()


@dataclass(frozen=True)
class Workspace:
    """The layout of a workspace."""

    place: StoragePath

    @classmethod
    def open(cls, url: str, create: bool = False) -> "Workspace":
        """Check a workspace's format, and start one if asked to."""
        place = StoragePath(url)
        if place.kind() == "file":
            raise BadInput(f"The workspace {place} is a file. Give a folder.")
        marker = (place / "workspace.json").read_json()
        if marker is not None:
            check_format(marker.get("format"), place)
        elif foreign := OWN_FOLDERS.intersection(place.names()):
            raise BadInput(
                f"{place} is not a workspace, and already has {', '.join(sorted(foreign))}. Give another."
            )
        elif create:
            try:
                (place / "workspace.json").write_json({"format": FORMAT})
            except FileNotFoundError as error:
                raise BadInput(f"The workspace {place} cannot be made: {error}") from None
        return cls(place)

    @property
    def cache(self) -> StoragePath:
        return self.place / "cache"

    @property
    def report(self) -> StoragePath:
        return self.place / "report"

    @property
    def cells(self) -> StoragePath:
        """The cells of the latest run, so that progress can be told from the workspace alone."""
        return self.place / "cells.json"

    def collection(self, id: str) -> StoragePath:
        return self.place / "collections" / id

    def search(self, id: str) -> StoragePath:
        return self.place / "searches" / f"{id}.json"

    def trial(self, id: str) -> TrialFolder:
        return TrialFolder(self.place / "trials" / id)

    def trial_ids(self) -> list[str]:
        return [name for name in (self.place / "trials").names() if not name.startswith(".")]

    def results(self, ids: Iterable[str] | None = None) -> dict[str, dict[str, Any]]:
        """Read the results of those trials that have one."""
        present = self.trial_ids() if ids is None else sorted(set(ids).intersection(self.trial_ids()))
        with ThreadPoolExecutor(1 if self.place.local else 16) as pool:
            found = pool.map(lambda id: self.trial(id).result(), present)
            return {id: result for id, result in zip(present, found, strict=True) if result}
