"""Weights files: reading them safely, and sharing them with the workers through the workspace."""

import io
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

import safetensors.torch
import torch

from search_spaces.errors import BadInput
from search_spaces.hashing import digest, fingerprint
from search_spaces.trials import BackboneSpec
from storage.fs.paths import DamagedFile, StoragePath

StateDict = dict[str, torch.Tensor]


def describe_weights(setting: str) -> tuple[str, str | None]:
    """Turn `model.weights` into a spec's `weights` and `weights_file`."""
    if setting in ("pretrained", "random"):
        return setting, None
    file = StoragePath(setting)
    if not file.is_file():
        raise BadInput(f"model.weights: there is no file {file}. Use pretrained, random, or a file's path.")
    return digest(file.read()), file.url


def read_safetensors(file: StoragePath) -> StateDict:
    """Read a safetensors file, from any store."""
    with file.trying("load the weights in"):
        return safetensors.torch.load_file(file.url) if file.local else safetensors.torch.load(file.read())


def write_safetensors(file: StoragePath, state: Mapping[str, torch.Tensor]) -> None:
    """Write tensors from any device, in any memory layout."""
    file.write(
        safetensors.torch.save({key: value.detach().cpu().contiguous() for key, value in state.items()})
    )


def parse_weights(data: bytes, origin: StoragePath) -> StateDict:
    """Read a safetensors or PyTorch file, without unpickling anything but tensors and plain values."""
    is_safetensors = data[8:9] == b"{"  # its JSON header follows an 8-byte length
    try:
        if is_safetensors:
            return safetensors.torch.load(data)
        state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        for wrapper in ("state_dict", "model"):
            if isinstance(state.get(wrapper), Mapping):
                state = state[wrapper]
        return {key.removeprefix("module."): value for key, value in state.items() if torch.is_tensor(value)}
    except Exception as error:
        raise BadInput(
            f"model.weights: {origin} is not a file of plain tensors ({type(error).__name__}). "
            "Save the model's state_dict() with safetensors or torch.save."
        ) from None


def _staged_copy(cache: StoragePath, weights_digest: str) -> StoragePath:
    return cache / "weights" / weights_digest


def stage_weights_file(spec: BackboneSpec, cache: StoragePath) -> None:
    """Copy a user's weights file into the workspace, for workers that cannot see the original."""
    if spec.weights_file:
        _staged_copy(cache, spec.weights).write(StoragePath(spec.weights_file).read())


@lru_cache(maxsize=2)
def read_weights_file(url: str, weights_digest: str, cache: StoragePath) -> StateDict:
    """Load the staged copy or the original, whichever has the digest that the trial's id stands for."""
    for file in (_staged_copy(cache, weights_digest), StoragePath(url)):
        if file.exists():
            data = file.read()
            if digest(data) == weights_digest:
                return parse_weights(data, file)
    raise BadInput(
        f"model.weights: {StoragePath(url)} has changed or gone since the trial was planned. Run again."
    )


def _staged_published_folder(spec: BackboneSpec, cache: StoragePath) -> StoragePath:
    return cache / "weights" / f"published-{fingerprint([spec.name, spec.revision, spec.args])}"


def stage_published_weights(spec: BackboneSpec, cache: StoragePath, state: StateDict) -> None:
    """Copy published weights into the workspace, for workers that cannot reach the hub or have no login there."""
    # Tied weights share their memory, which safetensors refuses.
    data = safetensors.torch.save(
        {key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}
    )
    (_staged_published_folder(spec, cache) / digest(data)).write(data)


def staged_published_weights(spec: BackboneSpec, cache: StoragePath) -> StateDict | None:
    """Read the workspace's copy of published weights, if it has a sound one."""
    folder = _staged_published_folder(spec, cache)
    for name in folder.names():
        with suppress(DamagedFile):
            return _read_file_named_by_digest(folder / name)
    return None


@lru_cache(maxsize=2)
def _read_file_named_by_digest(file: StoragePath) -> StateDict:
    with file.parsing() as stream:
        if digest(stream.getvalue()) != file.name:
            raise ValueError("it has changed since it was written")
        return safetensors.torch.load(stream.getvalue())
