"""Finding the model that a user named, and the images that it has seen."""

from dataclasses import replace

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from storage.fs.checksums import check_files, checksum_of
from storage.fs.paths import MAKE_IT_AGAIN, DamagedFile, StoragePath, resolve_path
from storage.fs.records import read_record, write_record
from storage.fs.tables import read_parquet
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.backbone import LoadedModel
from trainables.backbones.libraries import load_pretrained_model
from trainables.backbones.model_files import load_model
from trainables.inference.triage import TRIAGE_FILE, Thresholds

SEEN_FILE = "seen.parquet"


def find_model_folder(name: str) -> StoragePath | None:
    """Find the model in a folder or in a trial's folder. The name of a published model has none."""
    folder = StoragePath(resolve_path(name))
    if not folder.exists() and "/" not in name:
        return None
    trial = TrialFolder(folder)
    return trial.model if trial.has_inputs() else folder


def open_model(name: str) -> LoadedModel:
    """Open a model folder, a trial's folder, or a published model with its own classifier."""
    folder = find_model_folder(name)
    if folder:
        return load_model(folder)
    return load_pretrained_model(name, nearby_names=StoragePath(resolve_path(".")).names())


def write_thresholds(folder: StoragePath, thresholds: Thresholds, temperature: float | None) -> None:
    """Write the thresholds of a trial's scores, for an export whose scores are divided by a temperature."""
    divisor = temperature or 1.0
    calibration = replace(thresholds.calibration, scale=thresholds.calibration.scale * divisor)
    scaled = replace(
        thresholds,
        calibration=calibration,
        unknown_below=thresholds.unknown_below / divisor,
        review_below=thresholds.review_below / divisor,
    )
    write_record(folder / TRIAGE_FILE, scaled)


def read_thresholds(name: str, classes: int) -> Thresholds:
    """Read a model's thresholds, or say how to get them."""
    folder = find_model_folder(name)
    if folder:
        check_files(folder, [TRIAGE_FILE])
    thresholds = read_record(folder / TRIAGE_FILE, Thresholds) if folder else None
    if folder is None or thresholds is None:
        raise BadInput(
            f"{name} has no thresholds for triage. `longtail fit` makes a model with them, and so does `longtail "
            "export` of a study that has folds or validation images. Export an older model again: nothing is retrained."
        )
    if len(thresholds.accept_from) != classes:
        raise DamagedFile.at(folder / TRIAGE_FILE, "it is for another number of classes", MAKE_IT_AGAIN)
    return thresholds


def model_fingerprint(name: str) -> str:
    """Return what changes whenever the model that a name stands for does."""
    folder = find_model_folder(name)
    if folder is None:
        return name
    return fingerprint([checksum_of(folder / file) for file in ("config.json", "model.safetensors")])


def digests_seen_by(trial: TrialFolder) -> pd.DataFrame:
    """List the digests of the images that trained or chose a trial's model."""
    images = trial.images()
    return images.loc[images["split"] != "test", ["digest"]]


def seen_digests(folder: StoragePath) -> set[str]:
    """Name the images that trained or chose a model. An export lists them; a trial's model lies beside its images."""
    check_files(folder, [SEEN_FILE])
    if (folder / SEEN_FILE).exists():
        return set(read_parquet(folder / SEEN_FILE)["digest"])
    trial = TrialFolder(folder.parent)
    if trial.has_inputs():
        return set(digests_seen_by(trial)["digest"])
    return set()
