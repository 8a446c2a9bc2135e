"""Weights files: reading them safely, and sharing them with the workers through the workspace."""

import io
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import safetensors.torch
import torch

from search_spaces.errors import BadInput
from search_spaces.hashing import digest, fingerprint
from search_spaces.trials import BackboneSpec
from search_spaces.wording import name_some
from storage.fs.paths import DamagedFile, StoragePath
from storage.workspace.staged_files import read_staged_file

StateDict = dict[str, torch.Tensor]
COMPILED = "_orig_mod."
AUXILIARY_PREFIX = "AuxLogits."
USUAL_PREFIX = re.compile(r"(state_dict\.)?(model\.)?(module\.)?")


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


class _Skipped:
    """Stands for an object in a checkpoint, such as its training arguments. The real class is never looked up."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _SkippedDict(_Skipped):
    """Stands for a subclass of dict, since torch fills only its own kinds."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def parse_weights(data: bytes, origin: StoragePath) -> StateDict:
    """Read a safetensors or PyTorch file's tensors, by their dotted paths in it. No object is unpickled."""
    is_safetensors = data[8:9] == b"{"  # its JSON header follows an 8-byte length
    try:
        tensors = dict(
            _tensors_in(safetensors.torch.load(data) if is_safetensors else _load_skipping_objects(data))
        )
        if not tensors:
            raise ValueError
    except Exception as error:
        raise BadInput(
            f"model.weights: {origin} is not a file of plain tensors ({type(error).__name__}). "
            "Save the model's state_dict() with safetensors or torch.save."
        ) from None
    return {key.replace(COMPILED, ""): value for key, value in tensors.items()}


def _load_skipping_objects(data: bytes) -> Any:
    names = (
        torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)) if data[:2] == b"PK" else []
    )
    # torch knows an allowed class by its identity, so each name needs one of its own.
    stand_ins = [
        (type("Skipped", (_SkippedDict if "dict" in name.lower() else _Skipped,), {}), name) for name in names
    ]
    with torch.serialization.safe_globals(list(stand_ins)):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if torch.is_tensor(value):
        yield path.removesuffix("."), value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _tensors_in(inner, f"{path}{key}.")


def tensors_that_fit(
    tensors: StateDict, fewest: int, fits: Callable[[StateDict], bool], origin: str
) -> StateDict:
    """Find a network's tensors in a checkpoint, under whatever prefix its wrappers gave them.

    If nothing fits, return the likeliest, so that the caller can say how they differ.
    """

    def under(prefix: str) -> StateDict:
        return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}

    counts = Counter(
        key[:end] for key in tensors for end in range(len(key)) if not end or key[end - 1] == "."
    )
    prefixes = sorted((prefix for prefix, count in counts.items() if count >= fewest), key=len)
    fitting: list[str] = []
    for prefix in prefixes:
        if not prefix.startswith(tuple(fitting)) and fits(under(prefix)):
            fitting.append(prefix)
    # A moving average is taken only where the trained weights are not there.
    fitting = [
        prefix for prefix in fitting if not re.search(r"(?i)(?<![a-z])ema(?![a-z])", prefix)
    ] or fitting
    fitting = [prefix for prefix in fitting if USUAL_PREFIX.fullmatch(prefix)][:1] or fitting
    if not fitting:
        return under(max(filter(USUAL_PREFIX.fullmatch, counts), key=len))
    first, *others = map(under, fitting)
    if not all(torch.equal(value, other.get(key, value)) for other in others for key, value in first.items()):
        raise BadInput(
            f"model.weights: {origin} holds several such networks, under {name_some(fitting)}. Save one alone."
        )
    return first


@lru_cache(maxsize=2)
def read_weights_file(url: str, weights_digest: str, cache: StoragePath) -> StateDict:
    """Load a user's weights, as they were when the trial was planned."""
    return parse_weights(read_staged_file(url, weights_digest, cache), StoragePath(url))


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
