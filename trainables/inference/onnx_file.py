"""An exported model as ONNX, with its preprocessing and its classes beside it."""

import importlib.util
import logging
import tempfile
import warnings

import torch

from search_spaces.errors import BadInput
from storage.fs.paths import StoragePath
from trainables.backbones.model_config import preprocessing_config
from trainables.backbones.model_files import SavedModel

ONNX_FILE = "model.onnx"
DESCRIPTION_FILE = "model.onnx.json"
# Where the weights go if they are over the 2 GB that one file can hold
DATA_FILE = "model.onnx.data"
ONNX_LOADER = "onnx_classifier.py"
ONNX_FILES = (ONNX_FILE, DESCRIPTION_FILE, DATA_FILE, ONNX_LOADER)


def check_onnx_is_installed() -> None:
    """Refuse before anything is written."""
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript")):
        raise BadInput("--onnx needs onnx and onnxscript. Install Longtail with its [onnx] extra.")


def write_onnx(folder: StoragePath) -> None:
    """Add a graph from normalised pixels to scores, for any number of images, to a model folder."""
    model = SavedModel(folder).loaded
    backbone = model.backbone
    example = torch.zeros(2, 3, backbone.image_size, backbone.image_size)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are about torch's own internals
        try:
            torch.onnx.export(
                model.network,
                (example,),
                f"{temporary}/{ONNX_FILE}",
                input_names=["pixels"],
                output_names=["scores"],
                dynamic_shapes=({0: torch.export.Dim("images")},),
                external_data=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise BadInput(
                f"torch cannot write {backbone.name} as ONNX, so export it without --onnx: {cause}"
            ) from None
        StoragePath(temporary).copy_into(folder)
    description = {
        "input": "pixels: float32, images × RGB × height × width, as (value / 255 − mean) / std",
        "output": "scores: images × label_names. Their softmax gives the probabilities",
        "resizing": "squash: resize the whole. center: resize the shorter side to size / crop_pct, then crop",
        **preprocessing_config(backbone),
        "label_names": model.classes,
    }
    (folder / DESCRIPTION_FILE).write_json(description)
