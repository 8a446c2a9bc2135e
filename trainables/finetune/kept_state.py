"""`state.pt`: what a finished trial keeps so that another can go on from it. It leaves out what `model/` has."""

from contextlib import suppress
from typing import Any

from search_spaces.errors import BadInput
from search_spaces.trials import TrialSpec
from storage.fs.checksums import read_checksums
from storage.fs.paths import DamagedFile
from storage.workspace.checkpoints import load_checkpoint, save_checkpoint
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.model_files import SavedModel
from trainables.backbones.weights import AUXILIARY_PREFIX, StateDict, read_safetensors


def is_saved_as_trained(spec: TrialSpec) -> bool:
    """Say whether `model/` alone gives back the weights that a trial's first stage selected."""
    has_other_classifier = spec.training.classifier == "cosine" or "classifier" in spec.own_hooks
    has_auxiliary_head = spec.model.args.get("aux_logits")
    return not (
        has_other_classifier
        or has_auxiliary_head
        or spec.method_info.freezes_backbone
        or spec.training.classifier_stage
    )


def saved_weights(folder: TrialFolder) -> StateDict | None:
    """Read the tensors of a trial's model, unless that has been deleted or is damaged."""
    with suppress(BadInput, DamagedFile):
        model = SavedModel(folder.model)
        if model.is_layered:
            return dict(model.loaded.network.state_dict())
        return read_safetensors(folder.model / "model.safetensors")
    return None


def keep_state(folder: TrialFolder, checkpoint: dict[str, Any], saved: StateDict) -> None:
    """Write a checkpoint without those of its selected weights that have been `saved` as the trial's model."""
    best = checkpoint["progress"]["best"]
    in_model = [
        key for key, value in best.items() if value is saved.get(key) and not key.startswith(AUXILIARY_PREFIX)
    ]
    others = {key: best[key] for key in best.keys() - in_model}
    slim = checkpoint | {"progress": checkpoint["progress"] | {"best": others}}
    if checkpoint.get("model") is best:
        slim["model"] = None
    save_checkpoint(folder.state, slim | {"in_model": in_model, "checksums": read_checksums(folder.model)})


def load_kept_state(folder: TrialFolder) -> dict[str, Any] | None:
    """Give a trial's state as a whole checkpoint, if it has one and still has the model that goes with it."""
    checkpoint = load_checkpoint(folder.state)
    if checkpoint and (in_model := checkpoint.pop("in_model", None)) is not None:
        is_its_model = checkpoint.pop("checksums") == read_checksums(folder.model)
        saved = saved_weights(folder) if is_its_model else None
        if saved is None or not saved.keys() >= set(in_model):
            return None
        checkpoint["progress"]["best"] |= {key: saved[key] for key in in_model}
        if "optimizer" in checkpoint and checkpoint["model"] is None:
            checkpoint["model"] = checkpoint["progress"]["best"]
    return checkpoint
