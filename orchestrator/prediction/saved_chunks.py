"""The predictions made so far, kept beside the output so that `predict` can go on where it stopped."""

from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from search_spaces.hashing import fingerprint
from storage.collection.inspection import read_stamp
from storage.collection.writers.prediction import Prediction
from storage.fs.paths import DamagedFile, StoragePath
from storage.fs.records import read_record, write_record


@dataclass(frozen=True, kw_only=True)
class ClassifiedChunk:
    """What became of some samples. `unreadable` has the problem of each image that has no prediction."""

    predictions: tuple[Prediction, ...]
    unreadable: dict[str, str]


class SavedChunks:
    """A chunk is used again only if its files, the model and the options are all the same. `job` stands for those."""

    def __init__(self, output: StoragePath, job: object) -> None:
        self.folder = output.parent / f".{output.name}.longtail-partial"
        self._job = job

    def file_for(self, samples: pd.DataFrame) -> StoragePath:
        files = map(StoragePath, samples["url"])
        stamps = [read_stamp(file) if file.local else "" for file in files]
        key = fingerprint([self._job, samples[["image", "url", "box", "burst"]].to_numpy().tolist(), stamps])
        return self.folder / f"{key}.json"

    @staticmethod
    def read(file: StoragePath) -> ClassifiedChunk | None:
        with suppress(DamagedFile):
            return read_record(file, ClassifiedChunk)
        return None

    @staticmethod
    def write(file: StoragePath, chunk: ClassifiedChunk) -> None:
        write_record(file, chunk)

    def remove(self) -> None:
        self.folder.remove()
