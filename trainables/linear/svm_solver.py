"""One-vs-rest linear SVMs along a path of penalties, all classes at once, on a CPU or a GPU.

Each class minimises liblinear's objective, ½‖w‖² + C·Σ max(0, 1 − y·w·x)², with the bias inside w. The
method is Newton's, started from the last penalty's answer. Only the images inside the margin shape a
step. While they are many, conjugate gradients find it in a few passes over the features; once they are
few, as at large penalties where conjugate gradients crawl, a small system over just them gives it exactly.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

TOLERANCE = 1e-5  # a class is done when a full step would gain less than this share of its objective
MAX_STEPS = 200
MAX_PASSES = 250
EXACT_WORTH_PASSES = 3
KERNEL_IMAGES = 6000
BLOCK_VALUES = {"cpu": 1 << 23, "cuda": 1 << 27}  # in each working array, whatever the features' size


class Features:
    """The training features, with a column of ones that is implied rather than stored."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.images, self.width = values.shape
        self.block = BLOCK_VALUES[values.device.type]

    def scores(self, weights: Tensor) -> Tensor:
        """From classes × (width + 1) to classes × images."""
        return torch.addmm(weights[:, -1:], weights[:, :-1], self.values.T)

    def combine(self, amounts: Tensor) -> Tensor:
        """From classes × images to classes × (width + 1)."""
        return torch.cat([amounts @ self.values, amounts.sum(dim=1, keepdim=True)], dim=1)

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """Eigenvalues and eigenvectors of the mean of x·xᵀ."""
        moments = self.values.new_zeros(self.width + 1, self.width + 1, dtype=torch.float64)
        for rows in self.values.split(max(1, self.block // self.width)):
            rows = torch.nn.functional.pad(rows, (0, 1), value=1)
            moments += rows.T @ rows
        values, vectors = torch.linalg.eigh((moments / self.images).float())
        return values.clamp(min=0), vectors

    @cached_property
    def _kernel(self) -> Tensor:
        return (self.values @ self.values.T).add_(1)

    def kernel(self, rows: Tensor) -> Tensor:
        """Inner products among each class's rows."""
        if self.images <= KERNEL_IMAGES:
            return self._kernel[rows[:, :, None], rows[:, None, :]]
        chosen = self.values[rows]
        return (chosen @ chosen.mT).add_(1)

    def exact_is_cheaper(self, inside: Tensor) -> Tensor:
        """Compare, in operations per class, the small system with some passes of conjugate gradients."""
        inside = inside.double()
        gathering = 100 if self.images <= KERNEL_IMAGES else 2 * self.width
        exact = inside**3 + gathering * inside**2
        return (exact < EXACT_WORTH_PASSES * 4 * self.width * (self.images + self.width)) & (inside <= 4096)


def penalty_path(
    values: Tensor, targets: Tensor, penalties: Sequence[float], device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the weights (classes × features) and the biases at each penalty."""
    features, targets = Features(values.to(device)), targets.to(device)
    classes = torch.arange(int(targets.max()) + 1, device=device)
    weights = features.values.new_zeros(len(classes), features.width + 1)
    for penalty in penalties:
        for block in classes.split(max(8, features.block // features.images)):
            signs = (block[:, None] == targets).float().mul_(2).sub_(1)
            weights[block] = _minimise(features, signs, weights[block], penalty)
        yield weights[:, :-1].clone(), weights[:, -1].clone()


def _minimise(features: Features, signs: Tensor, weights: Tensor, penalty: float) -> Tensor:
    solved, remaining = weights.clone(), torch.arange(len(weights), device=weights.device)
    gaps = 1 - signs * features.scores(weights)
    for _ in range(MAX_STEPS):
        slack = gaps.clamp(min=0)
        objective = _dot(weights, weights) / 2 + penalty * _dot(slack, slack)
        gradient = weights - 2 * penalty * features.combine(signs * slack)
        step = _newton_step(features, signs, gaps > 0, weights, gradient, penalty)
        closing = signs * features.scores(step)
        length = _line_search(weights, step, gaps, closing, penalty)
        weights, gaps = weights + length * step, gaps - length * closing
        solved[remaining] = weights
        going = (-_dot(gradient, step) > 2 * TOLERANCE * objective)[:, 0]
        if not going.any():
            return solved
        remaining, weights, gaps, signs = remaining[going], weights[going], gaps[going], signs[going]
    raise ArithmeticError(f"The SVM did not converge at penalty {penalty}. Leave it out of svm.penalties.")


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=1, keepdim=True)


def _newton_step(
    features: Features, signs: Tensor, inside: Tensor, weights: Tensor, gradient: Tensor, penalty: float
) -> Tensor:
    step = torch.empty_like(weights)
    exact = features.exact_is_cheaper(inside.sum(dim=1))
    if exact.any():
        optimum, sound = _exact_optimum(features, signs[exact], inside[exact], penalty)
        step[exact] = optimum - weights[exact]
        exact[exact.clone()] = sound
    if not exact.all():
        step[~exact] = _conjugate_gradients(features, inside[~exact], gradient[~exact], penalty)
    return step


def _exact_optimum(
    features: Features, signs: Tensor, inside: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    """Solve (K + I / 2C)·α = y over the images inside each margin. Also say where that was well posed."""
    counts, order = inside.sum(dim=1).sort(descending=True)
    amounts, sound = torch.zeros_like(signs), torch.ones_like(order, dtype=torch.bool)
    sizes, start = counts.clamp(min=1).tolist(), 0
    while start < len(order):  # classes of like size go together, padded to the largest
        size = sizes[start]
        group = order[start : start + max(1, features.block // (4 * size * max(size, features.width)))]
        real, rows = inside[group].float().topk(size, dim=1)
        system = (features.kernel(rows) * real[:, :, None] * real[:, None, :]).double()
        system.diagonal(dim1=1, dim2=2).add_(1 / (2 * penalty))
        factor, failed = torch.linalg.cholesky_ex(system)
        wanted = (signs[group].gather(1, rows) * real).double()[:, :, None]
        amounts[group[:, None], rows] = torch.cholesky_solve(wanted, factor)[:, :, 0].float()
        sound[group], start = failed == 0, start + len(group)
    return features.combine(amounts), sound


def _conjugate_gradients(features: Features, inside: Tensor, gradient: Tensor, penalty: float) -> Tensor:
    """Solve Hessian·step = −gradient roughly. The preconditioner takes the images inside to be typical."""
    values, vectors = features.spectrum
    curvature = 2 * penalty * inside.float()
    diagonal = 1 + curvature.sum(dim=1, keepdim=True) * values
    step, residual = torch.zeros_like(gradient), -gradient
    direction = (residual @ vectors / diagonal) @ vectors.T
    first = size = _dot(residual, direction)
    for _ in range(MAX_PASSES):
        going = size > 0.01 * first
        if not going.any():
            break
        image = direction + features.combine(features.scores(direction).mul_(curvature))
        length = torch.where(going, size / _dot(direction, image), 0)
        step, residual = step + length * direction, residual - length * image
        smoothed = (residual @ vectors / diagonal) @ vectors.T
        before, size = size, _dot(residual, smoothed)
        direction = smoothed + torch.where(going, size / before, 0) * direction
    return step


def _line_search(weights: Tensor, step: Tensor, gaps: Tensor, closing: Tensor, penalty: float) -> Tensor:
    """Find the best length of each step: Newton's method again, on a piecewise quadratic, kept in a bracket."""
    along, squared = _dot(weights, step), _dot(step, step)
    length, low, high = torch.ones_like(along), torch.zeros_like(along), torch.full_like(along, torch.inf)
    for _ in range(20):
        slack = (gaps - length * closing).clamp_(min=0)
        slope = along + length * squared - 2 * penalty * _dot(slack, closing)
        bend = squared + 2 * penalty * _dot(slack.sign_() * closing, closing)
        low, high = torch.where(slope < 0, length, low), torch.where(slope > 0, length, high)
        guess = (length - slope / bend).nan_to_num(1.0)
        before, length = (
            length,
            torch.where((guess >= low) & (guess <= high), guess, (low + high.clamp(max=4)) / 2),
        )
        if ((length - before).abs() <= 0.01 * length).all():
            break
    return length
