"""What a user's class is given for `{file: PATH}` and `{experiment: NAME}` among its arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from search_spaces.config.references import FILE
from search_spaces.trials import BackboneSpec, Reference, TrialSpec
from storage.fs.paths import StoragePath, user_cache
from storage.workspace.staged_files import read_staged_file
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.backbone import LoadedNetwork
from trainables.backbones.model_files import SavedModel


class Teacher(nn.Module):
    """A finished model, frozen. It takes the student's images, and scores them for the student's classes."""

    scale: Tensor
    shift: Tensor

    def __init__(self, loaded: LoadedNetwork, student: BackboneSpec, classes: Sequence[str]) -> None:
        super().__init__()
        self.network = loaded.network.requires_grad_(False)
        self._size = loaded.backbone.image_size
        self._columns = [loaded.classes.index(label) for label in classes]
        mean, std, own_mean, own_std = (
            torch.tensor(values)[:, None, None]
            for values in (student.mean, student.std, loaded.backbone.mean, loaded.backbone.std)
        )
        self.register_buffer("scale", std / own_std, persistent=False)
        self.register_buffer("shift", (mean - own_mean) / own_std, persistent=False)
        self.eval()

    def train(self, mode: bool = True) -> "Teacher":
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-1] != self._size:
            images = functional.interpolate(images, self._size, mode="bilinear", antialias=True)
        return self.network(images * self.scale + self.shift)[:, self._columns]


def argument_for(
    reference: Reference, spec: TrialSpec, classes: Sequence[str], cache: StoragePath
) -> str | nn.Module:
    """Give a file's path on this machine, or a teacher."""
    if reference.kind == FILE:
        return _local_path(reference, cache)
    with torch.random.fork_rng(devices=[]):  # building a network draws its first weights
        return Teacher(SavedModel(TrialFolder.model_of(reference.id, cache)).loaded, spec.model, classes)


def stand_in_for(reference: Reference, classes: int) -> str | nn.Module:
    """Do the same before any trial has run. A teacher's scores then mean nothing."""
    if reference.kind == FILE:
        return _local_path(reference, StoragePath(str(user_cache())))
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes)).requires_grad_(False)


def _local_path(reference: Reference, cache: StoragePath) -> str:
    """Make a copy under the file's own name, whose ending a loader may go by."""
    copy = StoragePath(str(user_cache() / "files" / reference.id)) / StoragePath(reference.url).name
    copy.write(read_staged_file(reference.url, reference.id, cache))
    return copy.url
