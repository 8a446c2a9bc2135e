"""Named arrays as safetensors files."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from storage.fs.paths import StoragePath


def write_arrays(path: StoragePath, arrays: Mapping[str, np.ndarray]) -> None:
    """Write named arrays."""
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    path.write(safetensors.numpy.save(contiguous))


def read_arrays(path: StoragePath) -> dict[str, np.ndarray]:
    """Read named arrays."""
    with path.parsing() as stream:
        return safetensors.numpy.load(stream.getvalue())
