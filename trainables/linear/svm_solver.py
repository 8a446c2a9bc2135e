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

from storage.progress import heartbeat
from trainables.backbones.classifier import LinearClassifier
from trainables.linear.logistic import principal_axes

TOLERANCE = 1e-5  # a class is done when a full step would gain less than this share of its objective
MAX_STEPS = 200
MAX_PASSES = 250
EXACT_WORTH_PASSES = 3  # the exact step is taken where it costs less than this many passes over the features
MOST_EXACT_IMAGES = 4096
KERNEL_IMAGES = 6000  # up to this many images, all their inner products are computed once and kept
BLOCK_VALUES = {"cpu": 1 << 23, "cuda": 1 << 27}  # in each working array, whatever the features' size


class DesignMatrix:
    """The training features, with a column of ones that is implied rather than stored."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.images, self.width = values.shape
        self.block = BLOCK_VALUES[values.device.type]

    def scores(self, weights: Tensor) -> Tensor:
        """From classes × (width + 1) to classes × images."""
        heartbeat()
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
        return principal_axes((moments / self.images).float())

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
        cost_per_product = 100 if self.images <= KERNEL_IMAGES else 2 * self.width
        exact_cost = inside**3 + cost_per_product * inside**2
        pass_cost = 4 * self.width * (self.images + self.width)
        return (exact_cost < EXACT_WORTH_PASSES * pass_cost) & (inside <= MOST_EXACT_IMAGES)


def penalty_path(
    values: Tensor, targets: Tensor, penalties: Sequence[float], device: torch.device
) -> Iterator[LinearClassifier]:
    """Yield the classifier at each penalty."""
    features = DesignMatrix(values.to(device))
    targets = targets.to(device)
    classes = torch.arange(int(targets.max()) + 1, device=device)
    weights = features.values.new_zeros(len(classes), features.width + 1)
    classes_per_block = max(8, features.block // features.images)
    for penalty in penalties:
        for block in classes.split(classes_per_block):
            # This is y: +1 for a class's own images, and −1 for the others.
            signs = (block[:, None] == targets).float().mul_(2).sub_(1)
            weights[block] = _minimise(features, signs, weights[block], penalty)
        yield LinearClassifier(weights[:, :-1].clone(), weights[:, -1].clone())


def _minimise(features: DesignMatrix, signs: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """Take Newton steps for a block of classes, dropping each class as it converges."""
    solved = weights.clone()
    remaining = torch.arange(len(weights), device=weights.device)
    gaps = 1 - signs * features.scores(weights)  # above 0 for an image inside the margin
    for _ in range(MAX_STEPS):
        slack = gaps.clamp(min=0)
        objective = _dot(weights, weights) / 2 + penalty * _dot(slack, slack)
        gradient = weights - 2 * penalty * features.combine(signs * slack)
        step = _newton_step(features, signs, gaps > 0, weights, gradient, penalty)
        gaps_closed = signs * features.scores(step)  # by a full step
        length = _line_search(weights, step, gaps, gaps_closed, penalty)
        weights = weights + length * step
        gaps = gaps - length * gaps_closed
        solved[remaining] = weights
        goes_on = (-_dot(gradient, step) > 2 * TOLERANCE * objective)[:, 0]
        if not goes_on.any():
            return solved
        remaining, weights, gaps, signs = (rows[goes_on] for rows in (remaining, weights, gaps, signs))
    raise ArithmeticError(f"The SVM did not converge at penalty {penalty}. Leave it out of svm.penalties.")


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=1, keepdim=True)


def _newton_step(
    features: DesignMatrix, signs: Tensor, inside: Tensor, weights: Tensor, gradient: Tensor, penalty: float
) -> Tensor:
    step = torch.empty_like(weights)
    exact = features.exact_is_cheaper(inside.sum(dim=1))
    if exact.any():
        optimum, is_well_posed = _exact_optimum(features, signs[exact], inside[exact], penalty)
        step[exact] = optimum - weights[exact]
        exact[exact.clone()] = is_well_posed
    if not exact.all():
        step[~exact] = _conjugate_gradients(features, inside[~exact], gradient[~exact], penalty)
    return step


def _exact_optimum(
    features: DesignMatrix, signs: Tensor, inside: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    """Solve (K + I / 2C)·α = y over the images inside each margin. Also say where that was well posed."""
    counts, largest_first = inside.sum(dim=1).sort(descending=True)
    sizes = counts.clamp(min=1).tolist()
    alphas = torch.zeros_like(signs)
    is_well_posed = torch.ones_like(largest_first, dtype=torch.bool)
    start = 0
    while start < len(largest_first):  # classes of like size go together, padded to the largest
        size = sizes[start]
        classes_at_once = max(1, features.block // (4 * size * max(size, features.width)))
        classes = largest_first[start : start + classes_at_once]
        not_padding, rows = inside[classes].float().topk(size, dim=1)
        system = (features.kernel(rows) * not_padding[:, :, None] * not_padding[:, None, :]).double()
        system.diagonal(dim1=1, dim2=2).add_(1 / (2 * penalty))
        factor, error_codes = torch.linalg.cholesky_ex(system)
        right_side = (signs[classes].gather(1, rows) * not_padding).double()[:, :, None]
        alphas[classes[:, None], rows] = torch.cholesky_solve(right_side, factor)[:, :, 0].float()
        is_well_posed[classes] = error_codes == 0
        start += len(classes)
    return features.combine(alphas), is_well_posed


def _conjugate_gradients(features: DesignMatrix, inside: Tensor, gradient: Tensor, penalty: float) -> Tensor:
    """Solve Hessian·step = −gradient roughly. The preconditioner takes the images inside to be typical."""
    eigenvalues, eigenvectors = features.spectrum
    curvature = 2 * penalty * inside.float()
    diagonal = 1 + curvature.sum(dim=1, keepdim=True) * eigenvalues

    def precondition(residual: Tensor) -> Tensor:
        return (residual @ eigenvectors / diagonal) @ eigenvectors.T

    step = torch.zeros_like(gradient)
    residual = -gradient
    direction = precondition(residual)
    error = _dot(residual, direction)
    good_enough = 0.01 * error
    for _ in range(MAX_PASSES):
        goes_on = error > good_enough
        if not goes_on.any():
            break
        hessian_direction = direction + features.combine(features.scores(direction).mul_(curvature))
        length = torch.where(goes_on, error / _dot(direction, hessian_direction), 0)
        step = step + length * direction
        residual = residual - length * hessian_direction
        preconditioned = precondition(residual)
        previous_error = error
        error = _dot(residual, preconditioned)
        direction = preconditioned + torch.where(goes_on, error / previous_error, 0) * direction
    return step


def _line_search(weights: Tensor, step: Tensor, gaps: Tensor, gaps_closed: Tensor, penalty: float) -> Tensor:
    """Find the best length of each step: Newton's method again, on a piecewise quadratic, kept in a bracket."""
    weights_along_step = _dot(weights, step)
    step_squared = _dot(step, step)
    length = torch.ones_like(step_squared)
    low = torch.zeros_like(length)
    high = torch.full_like(length, torch.inf)
    for _ in range(20):
        slack = (gaps - length * gaps_closed).clamp_(min=0)
        slope = weights_along_step + length * step_squared - 2 * penalty * _dot(slack, gaps_closed)
        curvature = step_squared + 2 * penalty * _dot(slack.sign_() * gaps_closed, gaps_closed)
        low = torch.where(slope < 0, length, low)
        high = torch.where(slope > 0, length, high)
        guess = (length - slope / curvature).nan_to_num(1.0)
        midpoint = (low + high.clamp(max=4)) / 2
        previous_length = length
        length = torch.where((guess >= low) & (guess <= high), guess, midpoint)
        if ((length - previous_length).abs() <= 0.01 * length).all():
            break
    return length
