"""One trial's folder, `trials/<id>`. A trial is finished exactly when it has `result.json`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.trials import TrialSpec
from storage.fs.checksums import CHECKSUMS_FILE, check_files, write_checksums
from storage.fs.listing import RECEIPT_ENDING
from storage.fs.paths import DamagedFile, StoragePath
from storage.fs.records import Record, read_record, write_record
from storage.fs.tables import read_arrays, read_parquet, write_arrays, write_csv, write_parquet
from storage.workspace.records import BestRemedy, Failure, FittedRemedy, HistoryRow, TrialResult
from storage.workspace.scores import Scores, as_arrays, from_arrays

OUTPUT_FILES = ("history.csv", "scores.safetensors", "predictions.csv")
EPOCH_SCORES_FILE = "epochs.safetensors"
RANDOM_FOLDS_FILE = "random-folds.safetensors"
EXPORT_FILE = "export-command.txt"
OWN_NAMES = (
    *(
        "result.json",
        "spec.json",
        "images.parquet",
        "failure.json",
        CHECKSUMS_FILE,
        EPOCH_SCORES_FILE,
        RANDOM_FOLDS_FILE,
        EXPORT_FILE,
    ),
    *("model", "remedies", "tests", "resume", "state.pt", "stop", *OUTPUT_FILES),
)


@dataclass(frozen=True)
class TrialFolder:
    """Reads and writes each file of a trial."""

    path: StoragePath

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def cache(self) -> StoragePath:
        """The cache of the workspace that the trial is in."""
        return self.path.parent.parent / "cache"

    def sibling(self, trial_id: str) -> "TrialFolder":
        return TrialFolder(self.path.parent / trial_id)

    @classmethod
    def model_of(cls, trial_id: str, cache: StoragePath) -> StoragePath:
        """Return the model folder of a trial that another starts from or learns from."""
        folder = cls(cache.parent / "trials" / trial_id)
        if not (folder.model / "config.json").exists():
            raise BadInput(
                f"It needs the model of trial {trial_id}, which failed, diverged at once, or has had its model "
                f"deleted. To train that trial again, remove {folder.path}."
            )
        return folder.model

    def frozen_backbone(self, backbone_id: str) -> StoragePath:
        """Return the folder where the workspace keeps a backbone for all the trials that leave it frozen."""
        return self.path.parent.parent / "backbones" / backbone_id

    @property
    def model(self) -> StoragePath:
        return self.path / "model"

    @property
    def resume(self) -> StoragePath:
        """The folder for what only an unfinished trial needs."""
        return self.path / "resume"

    @property
    def checkpoint(self) -> StoragePath:
        return self.resume / "checkpoint.pt"

    @property
    def state(self) -> StoragePath:
        """What a finished trial keeps so that a longer one can go on from it."""
        return self.path / "state.pt"

    def write_threads(self, threads: int) -> None:
        (self.resume / "threads.json").write_json(threads)

    def threads(self) -> int | None:
        """Return the CPU threads that its epochs so far were computed with, if that is known."""
        with suppress(DamagedFile):
            if result := self.result():
                return result.hardware.threads if result.hardware.device == "cpu" else None
            threads = (self.resume / "threads.json").read_json()
            return threads if isinstance(threads, int) else None
        return None

    @property
    def stop_request(self) -> StoragePath:
        """`longtail stop` writes this file, and the next run removes it."""
        return self.path / "stop"

    def checkpoint_version(self) -> str | None:
        """Return what changes whenever a checkpoint is written, without reading it."""
        with suppress(OSError), self.checkpoint.trying("reach"):
            return str(self.checkpoint.fs.ukey(self.checkpoint.path))
        return None

    # What a trial is given

    def write_inputs(self, spec: TrialSpec, images: pd.DataFrame) -> None:
        write_parquet(self.path / "images.parquet", images)
        write_record(self.path / "spec.json", spec)

    def has_inputs(self) -> bool:
        return (self.path / "spec.json").exists()

    def spec(self) -> TrialSpec:
        spec = read_record(self.path / "spec.json", TrialSpec)
        if spec is None:
            raise DamagedFile.missing(self.path / "spec.json")
        return spec

    def images(self) -> pd.DataFrame:
        return read_parquet(self.path / "images.parquet")

    def reopen(self) -> None:
        """Drop an earlier failure, or a result that was pruned or is damaged. A checkpoint stays."""
        for name in ("result.json", CHECKSUMS_FILE, "failure.json", "remedies", "tests"):
            (self.path / name).remove()

    # What it writes

    def write_history(self, history: Sequence[HistoryRow]) -> None:
        write_csv(self.path / "history.csv", pd.DataFrame([row.values() for row in history]))

    def history(self) -> list[HistoryRow]:
        """Return the rows so far, or none if the file is damaged. A value that was not a number reads as None."""
        with suppress(DamagedFile), (self.path / "history.csv").parsing() as stream:
            rows = pd.read_csv(stream, dtype=str).to_dict("records")
            # Python's own parser gives back the very number that was written.
            return [
                HistoryRow.of(
                    {
                        name: (int if name == "epoch" else float)(text)
                        for name, text in row.items()
                        if pd.notna(text)
                    }
                )
                for row in rows
            ]
        return []

    def write_epoch_scores(self, scores: Mapping[str, Any]) -> None:
        if scores:
            write_arrays(self.path / EPOCH_SCORES_FILE, scores)

    def epoch_scores(self) -> dict[str, np.ndarray]:
        """Return each epoch's validation scores, as far as they were kept and are sound."""
        return self._optional_arrays(EPOCH_SCORES_FILE)

    def write_random_folds(self, arrays: Mapping[str, np.ndarray]) -> None:
        write_arrays(self.path / RANDOM_FOLDS_FILE, arrays)

    def random_folds(self) -> dict[str, np.ndarray]:
        """Return what a probe measured without regard to groups, if it did and that is sound."""
        return self._optional_arrays(RANDOM_FOLDS_FILE)

    def _optional_arrays(self, name: str) -> dict[str, np.ndarray]:
        with suppress(DamagedFile):
            if check_files(self.path, [name]):
                return read_arrays(self.path / name)
        return {}

    def write_scores(self, scores: Mapping[str, Scores], predictions: pd.DataFrame) -> None:
        write_arrays(self.path / "scores.safetensors", as_arrays(scores))
        write_csv(self.path / "predictions.csv", predictions)

    def scores(self, remedy: str = "none") -> dict[str, Scores]:
        """Return `val` and `test` scores: rows as in `images.parquet`, columns in label order."""
        folder = self.path if remedy == "none" else self.remedy(remedy).path
        return from_arrays(read_arrays(folder / "scores.safetensors"))

    def finish(self, result: TrialResult, keeps_checkpoint: bool = False) -> None:
        write_checksums(
            self.path, {*OUTPUT_FILES, EPOCH_SCORES_FILE, RANDOM_FOLDS_FILE}.intersection(self.path.names())
        )
        write_record(self.path / "result.json", result, omit_none=True)
        if not keeps_checkpoint:
            self.tidy()

    def result(self) -> TrialResult | None:
        return read_record(self.path / "result.json", TrialResult)

    def stopped_by(self, result: TrialResult) -> str:
        """Say what ended it: `pruning`, `divergence`, `patience`, or the `end` of its steps."""
        if result.outcome != "complete":
            return "pruning" if result.outcome == "pruned" else "divergence"
        spec = self.spec()
        most_steps = (
            spec.training.all_epochs if spec.method_info.trains_on_images else len(spec.svm.penalties)
        )
        return (
            "patience" if not spec.method_info.cross_validates and len(self.history()) < most_steps else "end"
        )

    def result_fingerprint(self) -> str | None:
        """Return what changes whenever the trial is trained again, or nothing if it has no result."""
        plain = (self.path / "result.json").read_json()
        return fingerprint(plain) if plain else None

    def tidy(self) -> None:
        """Drop what only an unfinished trial needs, and what a killed writer left."""
        for name in ("resume", "failure.json", self.stop_request.name):
            (self.path / name).remove()
        self.path.remove_partial_files()

    def own_paths(self) -> list[StoragePath]:
        """List what Longtail has written here, the result first. A user may have logged other files through MLflow."""
        names = self.path.names()
        own = (*OWN_NAMES, *(f".{name}{RECEIPT_ENDING}" for name in OWN_NAMES))
        return [self.path / name for name in own if name in names]

    def delete(self) -> None:
        """Delete the result first, so that what an interruption leaves is not taken for finished."""
        for path in self.own_paths():
            path.remove()
        self.path.remove_partial_files()
        if not self.path.names():
            self.path.remove()

    def fail(self, cause: str, details: str = "") -> None:
        write_record(self.path / "failure.json", Failure(cause=cause, details=details))

    def failure(self) -> str | None:
        """Return the cause of the last failure, if there was one."""
        try:
            failure = read_record(self.path / "failure.json", Failure)
        except DamagedFile as damage:
            return f"Its cause is lost: {damage.finding}."
        return failure.cause if failure else None

    # Further test sets

    def test_scores_file(self, test_id: str, remedy: str) -> StoragePath:
        return self.path / "tests" / test_id / f"{remedy}.safetensors"

    def test_scores(self, test_id: str, remedy: str) -> Scores:
        """Return the scores of the test set's images of the trial's classes, in the set's order."""
        return from_arrays(read_arrays(self.test_scores_file(test_id, remedy)))["test"]

    def write_test_scores(self, test_id: str, remedy: str, scores: Scores) -> None:
        file = self.test_scores_file(test_id, remedy)
        write_arrays(file, as_arrays({"test": scores}))
        write_checksums(file.parent, [name for name in file.parent.names() if name.endswith(".safetensors")])

    # Remedies

    def remedy(self, name: str) -> "RemedyFolder":
        return RemedyFolder(self.path / "remedies" / name)

    def has_remedy(self, name: str) -> bool:
        """Say whether a remedy has been fitted. `none` needs no fitting."""
        return name == "none" or self.remedy(name).record.exists()

    def write_best_remedy(self, best: BestRemedy) -> None:
        write_record(self.remedy("best").record, best)

    def best_remedy(self) -> BestRemedy:
        return self.remedy("best").read(BestRemedy)

    def applied_remedy(self, name: str) -> str:
        """Name the remedy whose scores stand for this one: `best` is one of the others, or `none`."""
        return self.best_remedy().picked if name == "best" else name

    def val_accuracy(self, result: TrialResult, remedy: str) -> float | None:
        """Return the validation accuracy under a remedy that has been fitted."""
        applied = self.applied_remedy(remedy) if result.has_model else "none"
        return result.val_accuracy if applied == "none" else self.remedy(applied).fitted().val_accuracy


@dataclass(frozen=True)
class RemedyFolder:
    """`remedies/<name>` of a trial. A remedy is fitted exactly when it has `fitted.json`."""

    path: StoragePath

    @property
    def record(self) -> StoragePath:
        return self.path / "fitted.json"

    def write(
        self,
        fitted: FittedRemedy,
        classifier: Mapping[str, np.ndarray],
        scores: Mapping[str, Scores],
        predictions_by_tau: np.ndarray | None,
    ) -> None:
        write_arrays(self.path / "head.safetensors", classifier)
        write_arrays(self.path / "scores.safetensors", as_arrays(scores))
        if predictions_by_tau is not None:
            write_arrays(self.path / "path.safetensors", {"predicted": predictions_by_tau.astype(np.int32)})
        write_checksums(self.path, [name for name in self.path.names() if name.endswith(".safetensors")])
        write_record(self.record, fitted, omit_none=True)

    def read(self, kind: type[Record]) -> Record:
        record = read_record(self.record, kind)
        if record is None:
            raise DamagedFile.missing(self.record)
        return record

    def fitted(self) -> FittedRemedy:
        return self.read(FittedRemedy)

    def classifier(self) -> dict[str, np.ndarray]:
        """Return the `weight` and `bias` of the classifier that the remedy made."""
        return read_arrays(self.path / "head.safetensors")

    def predictions_by_tau(self) -> np.ndarray:
        """Return a row of test predictions for each τ that was tried."""
        return read_arrays(self.path / "path.safetensors")["predicted"]
