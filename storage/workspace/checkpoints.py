"""Checkpoints to resume from, written off the training thread."""

import io
import zipfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from storage.fs.paths import StorageError, StoragePath


def snapshot(state: Any) -> Any:
    """Copy every tensor to the CPU, so that training can go on changing the originals."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), state)


def save_checkpoint(path: StoragePath, state: dict[str, Any]) -> None:
    """Replace the checkpoint in one step."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    path.write(buffer.getbuffer())


def load_checkpoint(path: StoragePath) -> dict[str, Any] | None:
    """Return the checkpoint, or nothing if it is absent or damaged. Only tensors and plain values load."""
    try:
        data = io.BytesIO(path.read())
        # torch writes a CRC for each record, but does not check it.
        if zipfile.ZipFile(data).testzip() is not None:
            return None
        data.seek(0)
        state: dict[str, Any] = torch.load(data, map_location="cpu", weights_only=True)
    except (StorageError, MemoryError):
        raise
    except Exception:
        return None
    return state


class BackgroundWriter:
    """Runs writes beside training, one at a time and in order. One that failed raises at a later call."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()

    @property
    def is_busy(self) -> bool:
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        return bool(self._writes)

    def wait(self) -> None:
        while self._writes:
            self._writes.popleft().result()

    def submit(self, write: Callable[[], None]) -> None:
        self._writes.append(self._pool.submit(write))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._pool.shutdown()
        if kind is None:
            self.wait()
