"""The eigenvalues and eigenvectors of features' second moments, whatever their rank."""

from contextlib import suppress

import torch
from torch import Tensor

SHIFT = 1e-6  # of the largest moment


def principal_axes(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Return the energy along each axis, and the axes as columns."""
    with suppress(torch.linalg.LinAlgError):
        energies, axes = torch.linalg.eigh(moments)
        if axes.isfinite().all():
            return energies.clamp(min=0), axes
    # On plain images most features are always zero, and LAPACK then fails. Shifting all energies keeps the axes.
    shift = SHIFT * float(moments.abs().max()) or 1.0
    energies, axes = torch.linalg.eigh(
        moments.double() + shift * torch.eye(len(moments), device=moments.device)
    )
    return (energies - shift).clamp(min=0).to(moments), axes.to(moments)
