"""A backbone that a function of the user's builds: `model.name: file.py:function`."""

import inspect
import json

import torch
from torch import nn

from search_spaces.config.families import FamilyDefaults
from search_spaces.config.settings import Model
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath
from trainables.backbones import own_encoder
from trainables.backbones.backbone import Backbone, differing_keys
from trainables.backbones.weights import StateDict, describe_weights, write_safetensors
from trainables.own_code import explaining_mistakes, find_in_source, read_source

USUAL_SIZE = 224
# ImageNet's
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
KEY = "model.name"
# Without a weights file, the network starts as the function leaves it.
OWN_WEIGHTS = "as its function gives them"


def is_own_network(name: str) -> bool:
    """Say whether `model.name` names a function in a file."""
    return name.rpartition(":")[0].endswith(".py")


def describe(model: Model, folder: str) -> BackboneSpec:
    """Read the user's file. Its text is part of the spec, and so travels with the trial."""
    file, _, function = model.name.rpartition(":")
    image_size = model.image_size or USUAL_SIZE
    weights, weights_file = describe_weights(model.weights)
    spec = BackboneSpec(
        name=function,
        library=OwnBackbone.library,
        config=json.dumps({"source": read_source(KEY, file, folder)}),
        args=dict(model.args),
        weights=weights if weights_file else OWN_WEIGHTS,
        weights_file=weights_file,
        image_size=image_size,
        source_size=model.source_size or 2 * image_size,
        eval_crop=model.eval_crop,
        interpolation="bilinear",
        mean=MEAN,
        std=STD,
    )
    OwnBackbone(spec, file).meta_model()  # here, where a mistake can be given with the file's name
    return spec


class OwnBackbone(Backbone):
    """The function gives an encoder, or a whole network if it has a parameter `classes` or `num_classes`."""

    library = "own"
    package = "torch"
    encoder_loader_source = inspect.getsource(own_encoder)

    def __init__(self, spec: BackboneSpec, file: str = "network.py") -> None:
        super().__init__(spec)
        self._file = file

    def create_encoder(self, weights: StateDict | None = None) -> nn.Module:
        with explaining_mistakes(KEY, f"calling {self.spec.name}"):
            function = find_in_source(self.config["source"], self._file, self.spec.name)
            encoder = own_encoder.encoder_from(function, self.spec.args)
        if weights is not None:
            wanted = encoder.state_dict()
            # A file of the whole network also has the classifier that was taken away.
            given = {key: value for key, value in weights.items() if key in wanted}
            self.refuse_misfits(differing_keys(given, wanted))
            encoder.load_state_dict(given, strict=False)
        return encoder

    def _tensor_names(self) -> set[str]:
        return set(self.create_encoder().state_dict())

    def published_weights(self) -> None:
        """There are none to fetch: the user's function loads its own."""

    def meta_model(self) -> nn.Module:
        """A user's code may not run on shapes alone, so this network has values."""
        encoder = self.create_encoder().eval()
        size = self.spec.image_size
        with explaining_mistakes(KEY, f"running it on images of {size} pixels"), torch.no_grad():
            shape = encoder(torch.zeros(2, 3, size, size)).shape
            if len(shape) != 2:
                raise ValueError(
                    f"it must give one vector for each image, but for 2 images it gives {list(shape)}"
                )
        return self._with_new_classifier(encoder, classes=2)

    def training_defaults(self, meta_model: nn.Module) -> FamilyDefaults:
        return FamilyDefaults()

    def save_encoder(self, encoder: nn.Module, folder: StoragePath) -> None:
        (folder / "network.py").write(self.config["source"])
        (folder / "config.json").write_json({"function": self.spec.name, "args": self.spec.args})
        write_safetensors(folder / self.weights_name, encoder.state_dict())
