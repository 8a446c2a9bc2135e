"""Checking that a finished trial's files still hold what was written."""

from collections.abc import Callable
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from search_spaces.errors import BadInput
from storage.fs.checksums import check_files, check_weights_file
from storage.fs.paths import DamagedFile, StoragePath
from storage.fs.tables import read_csv_as_text
from storage.workspace.records import TrialResult
from storage.workspace.scores import Scores, reduce_rows
from storage.workspace.trial_folder import OUTPUT_FILES, RemedyFolder, TrialFolder
from trainables.backbones.libraries import open_backbone
from trainables.backbones.model_files import SavedModel, frozen_backbone_folder
from trainables.data.trial_data import TrialData
from trainables.metrics import accuracy, predict_among

Part = Literal["inputs", "outputs", "remedies", "backbone"]


class Damage(NamedTuple):
    """Which part of a trial is damaged. Only `outputs` need training again. `finding` names the file."""

    part: Part
    finding: str

    def __str__(self) -> str:
        return f"{self.finding}. `longtail run` makes it again."


class DamageFinder:
    """Reads a trial's files. Models are large, and matter only to a command that uses or repairs them."""

    def __init__(self, with_models: bool) -> None:
        self._with_models = with_models
        self._check_backbone = cache(_check_backbone)  # many trials share one

    def find(self, folder: TrialFolder, result: TrialResult) -> Damage | None:
        checks: list[tuple[Part, Callable[[], object]]] = [
            ("inputs", partial(TrialData, folder)),
            ("outputs", partial(_check_numbers, folder, result)),
            ("remedies", partial(_check_remedies, folder)),
        ]
        # A user may delete models to save disk. That is no reason to train again.
        if self._with_models and folder.model.exists():
            checks.insert(2, ("outputs", partial(_check_model, folder)))
            checks.append(("backbone", partial(self._check_frozen_backbone, folder)))
        for part, check in checks:
            try:
                check()
            except DamagedFile as damage:
                return Damage(part, damage.finding)
        return None

    def _check_frozen_backbone(self, folder: TrialFolder) -> None:
        spec = folder.spec()
        if spec.method_info.freezes_backbone and SavedModel(folder.model).is_layered:
            self._check_backbone(
                frozen_backbone_folder(folder, spec) / open_backbone(spec.model).weights_name
            )


def _check_backbone(weights: StoragePath) -> None:
    if not check_files(weights.parent):
        check_weights_file(weights)


def _check_model(folder: TrialFolder) -> None:
    try:
        model = SavedModel(folder.model)
        if model.is_layered and not folder.spec().method_info.freezes_backbone:
            _ = model.backbone_weights
    except BadInput:
        raise DamagedFile.at(folder.model, "its config.json or its backbone is missing") from None


def _check_numbers(folder: TrialFolder, result: TrialResult) -> None:
    """Go by the checksums. A trial without any must agree with its `result.json`."""
    if check_files(folder.path, OUTPUT_FILES):
        return
    steps = len(folder.history())
    if (result.epochs and steps != result.epochs) or (result.penalty and not result.classifier and not steps):
        raise DamagedFile.at(folder.path / "history.csv", "it lacks rows that result.json counts")
    if result.accuracy is None:
        return
    data = TrialData(folder)
    scores = folder.scores()
    file = folder.path / "scores.safetensors"
    _check_scores(file, scores, data, result.val_accuracy)
    if not np.isclose(accuracy(scores["test"], data.targets["test"]), result.accuracy):
        raise DamagedFile.at(file, "it does not give the accuracy in result.json")
    predictions = read_csv_as_text(folder.path / "predictions.csv")
    if list(predictions.get("predicted", [])) != list(np.array(data.classes)[predict_among(scores["test"])]):
        raise DamagedFile.at(folder.path / "predictions.csv", "it does not agree with scores.safetensors")


def _check_scores(
    file: StoragePath, scores: dict[str, Scores], data: TrialData, val_accuracy: float | None
) -> None:
    for part in ("val", "test"):
        if part not in scores or scores[part].shape != (len(data.targets[part]), len(data.classes)):
            raise DamagedFile.at(file, f"it does not have a score for each {part} image and class")
        if not reduce_rows(scores[part], lambda block, _: np.count_nonzero(block, axis=1)).all():
            raise DamagedFile.at(file, "a part of it is all zeros")
    if (
        len(scores["val"])
        and val_accuracy
        and not np.isclose(data.val_accuracy(scores["val"][:]), val_accuracy)
    ):
        raise DamagedFile.at(file, "it does not give the validation accuracy that was recorded")


def _check_remedies(folder: TrialFolder) -> None:
    names = [name for name in (folder.path / "remedies").names() if folder.has_remedy(name)]
    applied = {folder.applied_remedy(name) for name in names} - {"none"}
    for name in sorted(applied):
        remedy = folder.remedy(name)
        fitted = remedy.fitted()
        if not check_files(remedy.path):
            _check_scores(
                remedy.path / "scores.safetensors",
                folder.scores(name),
                TrialData(folder),
                fitted.val_accuracy,
            )
            _check_arrays(remedy, has_path=fitted.tau is not None)


def _check_arrays(remedy: RemedyFolder, has_path: bool) -> None:
    if not remedy.classifier()["weight"].any(axis=1).all():
        raise DamagedFile.at(remedy.path / "head.safetensors", "a part of it is all zeros")
    if has_path:
        remedy.predictions_by_tau()
