"""Multinomial logistic regression, with scikit-learn's objective: ½‖W‖² + C · Σ cross-entropy, and a free bias.

Early layers know textures, and late ones know the things in web photographs. No one choice suits every collection.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

from storage.progress import heartbeat
from trainables.backbones.classifier import LinearClassifier

SHIFT = 1e-6  # of the largest moment


MOST_ITERATIONS = 300
# Relative to the loss. Predictions stop changing well before the loss does, so the rough one serves to compare.
TOLERANCE = 1e-5
ROUGH_TOLERANCE = 1e-2
REMEMBERED_STEPS = 8
SCORES_PER_BLOCK = 1 << 24
# The curvature of a class's cross-entropy in its own score is p·(1 − p), which is about this near the solution.
USUAL_CURVATURE = 0.1

Objective = Callable[[Tensor], tuple[float, Tensor]]


# Keeps the weights finite where some member makes no mistake.
DECAY = 1e-4
SMALLEST_SHARE = 0.01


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


def logistic_path(
    features: Tensor, targets: Tensor, classes: int, penalties: Sequence[float], tolerance: float = TOLERANCE
) -> list[LinearClassifier]:
    """Solve at each C in turn, starting from the solution before."""
    # In the basis of the features' principal axes, a diagonal scaling makes the problem nearly round.
    energies, axes = principal_axes(features.T @ features)
    inputs = torch.cat([features @ axes, features.new_ones(len(features), 1)], dim=1)
    energies = torch.cat([energies, energies.new_full([1], len(features))])
    is_weight = torch.cat([energies.new_ones(features.shape[1]), energies.new_zeros(1)])
    shares = torch.bincount(targets, minlength=classes) / len(targets)

    solution = inputs.new_zeros(classes, inputs.shape[1])
    solution[:, -1] = shares.log()
    classifiers = []
    for penalty in penalties:
        decay = is_weight / penalty
        scales = (decay + USUAL_CURVATURE * shares[:, None] * energies).rsqrt()
        objective = _scaled_objective(inputs, targets, decay, scales)
        solution = minimise(objective, solution / scales, tolerance) * scales
        classifiers.append(LinearClassifier(solution[:, :-1] @ axes.T, solution[:, -1].clone()))
    return classifiers


def _scaled_objective(inputs: Tensor, targets: Tensor, decay: Tensor, scales: Tensor) -> Objective:
    rows_per_block = max(1, SCORES_PER_BLOCK // len(scales))

    def loss_and_gradient(scaled: Tensor) -> tuple[float, Tensor]:
        weights = scaled * scales
        gradient = decay * weights
        loss = (gradient * weights).sum(dtype=torch.float64) / 2
        for block, block_targets in zip(
            inputs.split(rows_per_block), targets.split(rows_per_block), strict=True
        ):
            heartbeat()
            own = (torch.arange(len(block)), block_targets)
            log_probabilities = (block @ weights.T).log_softmax(dim=1)
            loss -= log_probabilities[own].sum(dtype=torch.float64)
            errors = log_probabilities.exp_()
            errors[own] -= 1
            gradient.addmm_(errors.T, block)
        return float(loss), gradient * scales

    return loss_and_gradient


def minimise(objective: Objective, point: Tensor, tolerance: float) -> Tensor:
    """Minimise a smooth convex function by L-BFGS, halving each step until the loss falls.

    torch's own shrinks its first step, which undoes our scaling. It is slower, and stalls at a rough tolerance.
    """
    loss, gradient = objective(point)
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=REMEMBERED_STEPS)
    for _ in range(MOST_ITERATIONS):
        step = _quasi_newton_step(gradient, history)
        while -_dot(step, gradient) > tolerance * loss:
            new_loss, new_gradient = objective(point + step)
            if new_loss <= loss + 1e-4 * _dot(step, gradient):
                break
            step /= 2
        else:  # no step promises enough
            break
        change = new_gradient - gradient
        if (curvature := _dot(step, change)) > 0:
            history.append((step, change, curvature))
        point = point + step
        loss = new_loss
        gradient = new_gradient
    return point


def _quasi_newton_step(gradient: Tensor, history: Sequence[tuple[Tensor, Tensor, float]]) -> Tensor:
    """Apply the two-loop recursion (Nocedal and Wright, algorithm 7.4)."""
    direction = -gradient
    weights = []
    for step, change, curvature in reversed(history):
        weights.append(_dot(step, direction) / curvature)
        direction.add_(change, alpha=-weights[-1])
    if history:
        _, change, curvature = history[-1]
        direction *= curvature / _dot(change, change)
    for step, change, curvature in history:
        direction.add_(step, alpha=weights.pop() - _dot(change, direction) / curvature)
    return direction


def _dot(first: Tensor, second: Tensor) -> float:
    return float(torch.dot(first.flatten(), second.flatten()))


def fit_blend(scores: Tensor, targets: Tensor) -> tuple[float, ...]:
    """Weigh members × images × classes of held-out scores, for the least class-averaged cross-entropy."""
    sizes = scores.std(dim=2).mean(dim=1).clamp(min=1e-9)
    alike = scores / sizes[:, None, None]
    shares = 1 / torch.bincount(targets)[targets]

    @torch.enable_grad()
    def loss_and_gradient(point: Tensor) -> tuple[float, Tensor]:
        roots = point.clone().requires_grad_()  # squared, so that no weight is negative
        losses = functional.cross_entropy(
            torch.tensordot(roots.square(), alike, 1), targets, reduction="none"
        )
        total = losses @ shares / shares.sum() + DECAY * roots.pow(4).sum()
        return total.item(), torch.autograd.grad(total, roots)[0]

    weights = minimise(loss_and_gradient, torch.ones(len(scores)), TOLERANCE).square()
    return tuple((weights * (weights >= SMALLEST_SHARE * weights.sum()) / sizes).tolist())


def blended(members: Sequence[LinearClassifier], weights: Sequence[float]) -> LinearClassifier:
    """Fold linear classifiers into one."""
    pairs = list(zip(members, weights, strict=True))
    return LinearClassifier(
        torch.stack([weight * member.weight for member, weight in pairs]).sum(dim=0),
        torch.stack([weight * member.bias for member, weight in pairs]).sum(dim=0),
    )
