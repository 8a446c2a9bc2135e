"""The one way from images to features, and from features to scores, for a trial and for a finished model alike."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from search_spaces.trials import BackboneSpec, TrialSpec
from storage.workspace.scores import Scores, is_worth_factoring
from trainables.backbones.classifier import LinearClassifier, features_of, linear_classifier_name
from trainables.backbones.network import EncoderNetwork, to_unit_length
from trainables.data.augment import ColourTransform
from trainables.data.crops import Crops, load_crops
from trainables.precision import Inference
from trainables.worker import Worker


class Featurizer:
    """From a batch of crops' bytes to their features, as fp32 on the device."""

    def __init__(
        self, encoder: nn.Module, backbone: BackboneSpec, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        self._normalise = ColourTransform(backbone.mean, backbone.std).to(device)
        self._infer = Inference(encoder, dtype)

    def __call__(self, pixels: Tensor) -> Tensor:
        return self._infer(self._normalise(pixels)).flatten(1)


def image_features(
    encoder: nn.Module,
    backbone: BackboneSpec,
    crops: Crops,
    rows: np.ndarray,
    worker: Worker,
    dtype: torch.dtype | None,
) -> Iterator[Tensor]:
    """Yield the features of some crops, batch by batch, as fp32 on the worker's device."""
    featurize = Featurizer(encoder, backbone, worker.device, dtype)
    yield from map(featurize, load_crops(crops, rows, backbone.image_size, worker))


@dataclass(frozen=True)
class Head:
    """What follows the features. With a `centre`, the classifier takes centred features of unit length."""

    classifier: Callable[[Tensor], Tensor]
    centre: Tensor | None = None
    layer_widths: tuple[int, ...] = ()

    @classmethod
    def of(cls, network: nn.Module) -> "Head":
        """Take a network's head. One that does not end in a linear layer is all encoder."""
        if isinstance(network, EncoderNetwork):
            return cls(network.classifier, network.centre, network.layer_widths)
        return cls(LinearClassifier.of(network).scores if linear_classifier_name(network) else nn.Identity())

    def classifier_inputs(self, features: Tensor) -> Tensor:
        return features if self.centre is None else to_unit_length(features, self.centre, self.layer_widths)

    @torch.no_grad()
    def scores(self, features: Tensor) -> Tensor:
        """Score in fp32. bf16 keeps under three digits, so close classes would tie."""
        return self.classifier(self.classifier_inputs(features))


class BeforeHead(nn.Module):
    """A network as an encoder: all that comes before its `Head`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self._has_linear_classifier = linear_classifier_name(network) is not None

    def forward(self, inputs: Tensor) -> Tensor:
        if isinstance(self.network, EncoderNetwork):
            return self.network.features(inputs)
        return features_of(self.network, inputs) if self._has_linear_classifier else self.network(inputs)


def score_crops(
    network: nn.Module, spec: TrialSpec, crops: Crops, classes: int, worker: Worker
) -> np.ndarray:
    """Score a trial's crops, each once."""
    return _row_for_each_crop(network, Head.of(network).scores, classes, spec, crops, worker).numpy()


def scores_to_keep(network: nn.Module, spec: TrialSpec, crops: Crops, classes: int, worker: Worker) -> Scores:
    """Score a trial's crops, and give the scores as their factors where those are smaller."""
    if linear_classifier_name(network):
        classifier = LinearClassifier.of(network)
        width = classifier.weight.shape[1]
        if is_worth_factoring(len(crops), classes, width):
            inputs = _row_for_each_crop(
                network, Head.of(network).classifier_inputs, width, spec, crops, worker
            )
            return classifier.copy_to(inputs.device).scores_to_keep(inputs)
    return score_crops(network, spec, crops, classes, worker)


def _row_for_each_crop(
    network: nn.Module,
    finish: Callable[[Tensor], Tensor],
    width: int,
    spec: TrialSpec,
    crops: Crops,
    worker: Worker,
) -> Tensor:
    """Each worker fills its own rows, and the sum over the workers is the whole."""
    rows = torch.zeros(len(crops), width)
    if not len(crops):
        return rows
    dtype = worker.shared_dtype(network, spec.training.precision)
    own_rows = np.arange(worker.rank, len(crops), worker.world_size)
    features = image_features(BeforeHead(network), spec.model, crops, own_rows, worker, dtype)
    if batches := list(map(finish, features)):
        rows[own_rows] = torch.cat(batches).cpu()
    return worker.all_reduce(rows).cpu()
