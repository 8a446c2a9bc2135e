"""Streaming image files through a finished model, for `evaluate` and `predict`."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import timm
import torch

from search_spaces.config.settings import Model
from search_spaces.errors import BadInput, did_you_mean
from storage.fs.paths import StorageError, StoragePath, resolve_path
from storage.images import UnusableImage, centre_crop, decode
from trainables.backbones.imagenet import own_classes
from trainables.backbones.timm_backbone import describe_network, main_output, place_on, timm_config
from trainables.backbones.weights import pretrained_model
from trainables.data.augment import ColourTransform
from trainables.data.micro_batches import SCORING_BATCH
from trainables.inference.model_folder import Classifier, load_model
from trainables.worker import Worker


def model_folder(name: str) -> StoragePath | None:
    """Find the model in a folder or a trial's folder. A timm name has none."""
    folder = StoragePath(resolve_path(name))
    if folder.exists() or "/" in name:
        return folder / "model" if (folder / "spec.json").exists() else folder
    if not timm.is_model(name):
        known = folder.parent.names() + timm.list_models()
        raise BadInput(f"{name} is neither a model folder nor a timm model.{did_you_mean(name, known)}")
    return None


def open_classifier(name: str) -> Classifier:
    """Open a model folder, a trial's folder, or a pretrained timm model with its own classifier."""
    if folder := model_folder(name):
        return load_model(folder)
    config = timm_config(name)
    crop: float | Literal["full"] = (
        "full" if config.crop_mode == "squash" and config.crop_pct == 1 else config.crop_pct
    )
    network = describe_network(Model(name=name, eval_crop=crop), "svm")
    classes = own_classes(config.to_dict())
    return Classifier(pretrained_model(network.name), network, classes)


@torch.no_grad()
def stream_scores(
    classifier: Classifier,
    files: Iterable[StoragePath],
    read: Callable[[StoragePath], bytes] = StoragePath.read,
) -> Iterator[np.ndarray | str]:
    """Yield each file's scores, or the reason that it is unusable. Memory holds two batches."""
    network, worker = classifier.network, Worker()
    torch.backends.cudnn.allow_tf32 = False
    model = place_on(classifier.model, worker.device).eval()
    colour = ColourTransform(network.mean, network.std).to(worker.device)

    def crop(file: StoragePath) -> np.ndarray | str:
        try:
            return centre_crop(
                decode(read(file)), network.image_size, network.eval_crop, network.interpolation
            )
        except FileNotFoundError:
            return "missing"
        except (UnusableImage, StorageError) as problem:
            return str(problem)

    files, size = iter(files), SCORING_BATCH[worker.device.type]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        ahead = pool.map(crop, list(itertools.islice(files, size)))
        while crops := list(ahead):
            ahead = pool.map(crop, list(itertools.islice(files, size)))
            usable = [one for one in crops if not isinstance(one, str)]
            pixels = torch.from_numpy(np.stack(usable)).to(worker.device) if usable else None
            scores = iter([] if pixels is None else main_output(model(colour(pixels))).cpu().numpy())
            yield from (one if isinstance(one, str) else next(scores) for one in crops)
