"""The backbone `resnet32`, which CIFAR-100-LT is published with and which timm does not have."""

import inspect
import json

from torch import nn

from search_spaces.config.settings import Model
from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath
from trainables.backbones import cifar_resnet
from trainables.backbones.backbone import Backbone, differing_keys
from trainables.backbones.weights import StateDict, describe_weights, write_safetensors

NAME = "resnet32"
USUAL_SIZE = 32
# Of CIFAR-100's training images
MEAN = (0.5071, 0.4865, 0.4409)
STD = (0.2673, 0.2564, 0.2762)


def describe(model: Model) -> BackboneSpec:
    """Fill in what the settings leave open."""
    if model.weights == "pretrained":
        raise BadInput(f"{NAME} has no pretrained weights. Set model.weights to random, or to a file.")
    if model.args:
        raise BadInput(f"{NAME} takes no model.args.")
    image_size = model.image_size or USUAL_SIZE
    weights, weights_file = describe_weights(model.weights)
    return BackboneSpec(
        name=NAME,
        library=CifarBackbone.library,
        config=json.dumps({"architecture": NAME}),
        weights=weights,
        weights_file=weights_file,
        image_size=image_size,
        source_size=model.source_size or 2 * image_size,
        eval_crop=model.eval_crop,
        interpolation="bilinear",
        mean=MEAN,
        std=STD,
    )


class CifarBackbone(Backbone):
    """It needs no library but torch."""

    library = "torch"
    package = "torch"
    encoder_loader_source = inspect.getsource(cifar_resnet)

    def create_encoder(self, weights: StateDict | None = None) -> nn.Module:
        encoder = cifar_resnet.CifarResNet()
        if weights is not None:
            self.refuse_misfits(differing_keys(weights, encoder.state_dict()))
            encoder.load_state_dict(weights)
        return encoder

    def save_encoder(self, encoder: nn.Module, folder: StoragePath) -> None:
        write_safetensors(folder / self.weights_name, encoder.state_dict())
