"""What unlabelled images show of the accuracy to expect on them, and of the thresholds that suit them."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from orchestrator.prediction.features import ScoredFile
from storage.runtime import Triage
from trainables.inference.model import TrainedModel

# New images take the thresholds of random folds from this relatedness on. Halfway, half of them may be of new groups.
LEAST_RELATEDNESS = 2 / 3
# Networks stay too sure on shifted images. So a fall in confidence counts in full, and a rise by this share.
SHARE_OF_A_RISE = 0.5


class Expected(NamedTuple):
    """A class-averaged accuracy in percent, which older exports lack, and whether the images count as related."""

    accuracy: float | None = None
    are_related: bool = False


class AccuracyEstimator:
    """`triages` has the cautious one, and then any that applies to relatives of the training images."""

    def __init__(self, model: TrainedModel, triage: Triage) -> None:
        self._nearness = model.nearness
        self.triages = [triage]
        if model.related_thresholds:
            self.triages.append(copy(triage))
            self.triages[-1].thresholds = model.related_thresholds

    def observe(self, files: Sequence[ScoredFile]) -> list[tuple[float, ...]]:
        """Give each readable image's nearness, and under each triage how much surer than usual the model is of it."""
        readable = [file for file in files if file.scores is not None]
        if not (readable and self.triages[0].thresholds.usual_confidence):
            return []
        scores = np.array([file.scores for file in readable])
        gains = [
            [
                float(image.even_probability) - triage.thresholds.usual_confidence[image.order[0]]
                for image in triage.apply(scores)
            ]
            for triage in self.triages
        ]
        return list(zip((file.nearness for file in readable), *gains, strict=True))

    def estimate(self, observations: Sequence[Sequence[float]]) -> Expected:
        """Move each held-out accuracy by the difference of confidences (Guillory et al. 2021), and interpolate."""
        if not observations:
            return Expected()
        cosines, *gains = np.array(observations).T
        accuracies = [
            (triage.thresholds.class_accuracy or 0) + 100 * min(gain.mean(), SHARE_OF_A_RISE * gain.mean())
            for triage, gain in zip(self.triages, gains, strict=True)
        ]
        relatedness = self._nearness.relatedness(cosines) if self._nearness and len(gains) > 1 else 0.0
        accuracy = np.interp(relatedness, [0, 1], [accuracies[0], accuracies[-1]])
        return Expected(float(np.clip(accuracy, 0, 100)), relatedness >= LEAST_RELATEDNESS)
