"""The built-in ways of mixing two images. A batch is in random order, so an image's partner is the one before it."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from search_spaces.config.training import CMO_PLAIN_EPOCHS, Training
from trainables.recipes.losses import as_soft, draw_rows

# Remix's κ and τ
MUCH_MORE_COMMON = 3
SMALL_SHARE = 0.5
CMO_CHANCE = 0.5


def numpy_generator(generator: torch.Generator) -> np.random.Generator:
    """Draw a generator for NumPy, since torch's Beta distribution takes none."""
    return np.random.default_rng(torch.randint(2**62, (1,), generator=generator).tolist())


class Mixup(nn.Module):
    """Blends images and targets by a share from Beta(α, α) (Zhang et al. 2018)."""

    counts: Tensor

    def __init__(self, counts: np.ndarray, training: Training) -> None:
        super().__init__()
        assert training.mix
        self.alpha = training.mix.alpha
        self.max_epochs = training.max_epochs
        self.register_buffer("counts", torch.tensor(counts, dtype=torch.float32), persistent=False)

    def batch(
        self, images: Tensor, targets: Tensor, epoch: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        return self.mix(images, targets, images.roll(1, 0), targets.roll(1, 0), numpy_generator(generator))

    def mix(
        self,
        images: Tensor,
        targets: Tensor,
        partners: Tensor,
        partner_targets: Tensor,
        rng: np.random.Generator,
    ) -> tuple[Tensor, Tensor]:
        mixed, share = self.mix_images(images, partners, float(rng.beta(self.alpha, self.alpha)), rng)
        weight = self.target_share(share, targets, partner_targets)
        classes = len(self.counts)
        return mixed, weight * as_soft(targets, classes) + (1 - weight) * as_soft(partner_targets, classes)

    def mix_images(
        self, images: Tensor, partners: Tensor, share: float, rng: np.random.Generator
    ) -> tuple[Tensor, float]:
        """Return the mixtures, and the share of them that the first images really have."""
        return partners.lerp(images, share), share

    def target_share(self, share: float, targets: Tensor, partner_targets: Tensor) -> Tensor | float:
        return share


class Remix(Mixup):
    """Gives a class the whole target if a far commoner one has under half of the image (Chou et al. 2020)."""

    def target_share(self, share: float, targets: Tensor, partner_targets: Tensor) -> Tensor:
        own = self.counts[targets][:, None]
        other = self.counts[partner_targets][:, None]
        shares = torch.full_like(own, share)
        if share < SMALL_SHARE:
            shares = shares.masked_fill(own >= MUCH_MORE_COMMON * other, 0)
        if 1 - share < SMALL_SHARE:
            shares = shares.masked_fill(other >= MUCH_MORE_COMMON * own, 1)
        return shares


class CutMix(Mixup):
    """Pastes a box of the partner, around a random point and cut off at the image's edges (Yun et al. 2019)."""

    def mix_images(
        self, images: Tensor, partners: Tensor, share: float, rng: np.random.Generator
    ) -> tuple[Tensor, float]:
        size = images.shape[-1]
        half = int(size * math.sqrt(1 - share)) // 2
        rows, columns = (
            slice(max(at - half, 0), min(at + half, size)) for at in rng.integers(size, size=2).tolist()
        )
        mixed = images.clone()
        mixed[..., rows, columns] = partners[..., rows, columns]
        return mixed, 1 - (rows.stop - rows.start) * (columns.stop - columns.start) / size**2


class Cmo(CutMix):
    """CutMix for half of the batches, with partners drawn from all classes equally (Park et al. 2022)."""

    def partners(self, targets: Tensor, epoch: int, generator: torch.Generator) -> np.ndarray:
        return draw_rows(targets.numpy(), "uniform", numpy_generator(generator))

    def batch(
        self, images: Tensor, targets: Tensor, epoch: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        images, partners = images.chunk(2)
        targets, partner_targets = targets.chunk(2)
        rng = numpy_generator(generator)
        is_mixing_epoch = CMO_PLAIN_EPOCHS < epoch <= self.max_epochs - CMO_PLAIN_EPOCHS
        if not is_mixing_epoch or rng.random() >= CMO_CHANCE:
            return images, targets
        return self.mix(images, targets, partners, partner_targets, rng)


MIXES = {"mixup": Mixup, "cutmix": CutMix, "remix": Remix, "cmo": Cmo}
