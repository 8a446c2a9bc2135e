"""`model.weights`, as other training code saves them."""

import argparse
import pathlib
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from search_spaces.config.settings import Model
from search_spaces.errors import BadInput
from storage.fs.paths import StoragePath
from tests.support import TINY
from trainables.backbones.libraries import describe_backbone, open_backbone


class AttributeDict(dict):
    """As Lightning keeps its hyperparameters."""


class Tripwire:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def shifted(state):
    return {key: value + 1 for key, value in state.items()}


CHECKPOINTS = {
    "compiled.pt": lambda state: under("_orig_mod.", state),
    "ddp.safetensors": lambda state: under("module.", state),
    "tutorial.pt": lambda state: {
        "epoch": 3,
        "model_state_dict": state,
        "optimizer": {"state": dict(enumerate(shifted(state).values()))},
    },
    "lightning.ckpt": lambda state: {
        "state_dict": under("net._orig_mod.", state) | {"criterion.weight": torch.ones(3)},
        "hyper_parameters": AttributeDict(lr=0.1, folder=pathlib.PurePosixPath("data")),
    },
    "timm.pth.tar": lambda state: {
        "state_dict_ema": shifted(state),
        "state_dict": state,
        "args": argparse.Namespace(lr=0.1),
        "metric": np.float64(71.2),
    },
}


def encoder_of(model, tmp_path):
    backbone = open_backbone(describe_backbone(model, for_training=False))
    return backbone.starting_encoder(StoragePath(str(tmp_path)))


def saved(checkpoint, file):
    (safetensors.torch.save_file if file.suffix == ".safetensors" else torch.save)(checkpoint, file)
    return str(file)


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("library", ["timm", "dinov2"])
def test_the_network_is_found_under_its_wrappers(name, library, backbones, tmp_path):
    model = TINY if library == "timm" else Model(name=str(backbones / library))
    donor = encoder_of(model, tmp_path)
    state = {key: value * 2 for key, value in donor.state_dict().items()}
    checkpoint = CHECKPOINTS[name](state)
    loaded = encoder_of(replace(model, weights=saved(checkpoint, tmp_path / name)), tmp_path).state_dict()
    assert all(torch.equal(loaded[key], value) for key, value in state.items())


def test_two_networks_that_both_fit_are_refused(tmp_path):
    state = encoder_of(TINY, tmp_path).state_dict()
    file = saved({"teacher": state, "student": shifted(state)}, tmp_path / "both.pt")
    with pytest.raises(BadInput, match=r"several such networks.*teacher.*student"):
        encoder_of(replace(TINY, weights=file), tmp_path)


def test_no_object_in_a_checkpoint_is_built(tmp_path):
    state = encoder_of(TINY, tmp_path).state_dict()
    file = saved({"model": state, "callback": Tripwire(tmp_path / "ran")}, tmp_path / "with_code.pt")
    assert encoder_of(replace(TINY, weights=file), tmp_path).state_dict().keys() == state.keys()
    assert not (tmp_path / "ran").exists()
