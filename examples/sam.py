"""Sharpness-aware minimisation (Foret et al. 2021), around whichever optimizer the study has."""

import torch


class Sam:
    def __init__(self, counts, radius=0.05):
        self.radius = radius

    @torch.no_grad()
    def step(self, optimizer, closure):
        closure()
        weights = [
            each for group in optimizer.param_groups for each in group["params"] if each.grad is not None
        ]
        before = [each.clone() for each in weights]
        length = torch.nn.utils.get_total_norm([each.grad for each in weights])
        for each in weights:
            each.add_(each.grad * self.radius / (length + 1e-12))
        closure()  # the gradient at the worst weights nearby
        for each, value in zip(weights, before, strict=True):
            each.copy_(value)
        optimizer.step()
