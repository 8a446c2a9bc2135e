"""Cross-entropy plus a supervised contrastive loss between two views (Khosla et al. 2020)."""

import torch
from torch import nn
from torch.nn import functional


class Contrastive:
    views = 2

    def __init__(self, counts, width, weight=0.5, temperature=0.1):
        self.projection = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128))
        self.weight = weight
        self.temperature = temperature

    def loss(self, scores, targets, features, epoch):
        points = functional.normalize(self.projection(features), dim=1)
        is_itself = torch.eye(len(points), dtype=torch.bool, device=points.device)
        likeness = (points @ points.T / self.temperature).masked_fill(is_itself, -1e9).log_softmax(dim=1)
        is_positive = (targets[:, None] == targets) & ~is_itself
        contrast = -(likeness * is_positive).sum(dim=1) / is_positive.sum(dim=1)
        plain = functional.cross_entropy(scores, targets, reduction="none")
        return {"loss": plain + self.weight * contrast, "cross_entropy": plain, "contrast": contrast}
