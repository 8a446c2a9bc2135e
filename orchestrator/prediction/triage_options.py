"""What the user asks of triage."""

import logging
from dataclasses import dataclass

from search_spaces.errors import BadInput
from storage.collection.class_lists import read_class_list, read_frequencies
from storage.fs.paths import AnyPath, StoragePath, resolve_path
from trainables.inference.model import TrainedModel
from trainables.inference.triage import Triage

log = logging.getLogger("longtail.predict")


@dataclass(frozen=True)
class TriageOptions:
    """Whether to triage, and the files of the `classes` that occur or their `frequencies`. Either implies it."""

    wanted: bool = False
    classes: AnyPath | None = None
    frequencies: AnyPath | None = None

    @property
    def files(self) -> list[str]:
        return [resolve_path(file) for file in (self.classes, self.frequencies) if file]

    def open(self, model: TrainedModel) -> Triage | None:
        if not (self.wanted or self.files):
            return None
        thresholds = model.thresholds
        if all(threshold is None for threshold in thresholds.accept_from):
            log.warning(
                "Note: This model accepts nothing, since its held-out images did not show a precision of %g%%. "
                "More of them, or a lower trust.accept, may change that.",
                thresholds.precision,
            )
        allowed = frequencies = None
        if self.classes:
            allowed = read_class_list(StoragePath(resolve_path(self.classes)), model.classes).tolist()
        if self.frequencies:
            frequencies = read_frequencies(
                StoragePath(resolve_path(self.frequencies)), model.classes
            ).tolist()
        try:
            return Triage(thresholds, frequencies, allowed)
        except ValueError as problem:
            raise BadInput(f"{', '.join(self.files)}: {problem}") from None


NO_TRIAGE = TriageOptions()
