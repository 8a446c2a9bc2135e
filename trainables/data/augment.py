"""Training augmentation: the crop and flip of each image, then colour for a whole piece on the device."""

import math
import random

import torch
from PIL import Image

from search_spaces.config.settings import Augment

LUMA = (0.299, 0.587, 0.114)


def crop_box(
    width: int, height: int, augment: Augment, rng: random.Random
) -> tuple[float, float, float, float]:
    """Draw a crop by its share of the area and its aspect, as Inception's training does."""
    for _ in range(10):
        area = width * height * rng.uniform(*augment.area)
        aspect = math.exp(rng.uniform(*map(math.log, augment.aspect)))
        across, down = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if across <= width and down <= height:
            left, top = rng.uniform(0, width - across), rng.uniform(0, height - down)
            break
    else:  # nothing fits: take the largest central crop of an allowed aspect
        aspect = min(max(width / height, augment.aspect[0]), augment.aspect[1])
        across, down = min(width, height * aspect), min(height, width / aspect)
        left, top = (width - across) / 2, (height - down) / 2
    return left, top, min(left + across, width), min(top + down, height)


def random_crop(image: Image.Image, size: int, augment: Augment, rng: random.Random) -> Image.Image:
    """Crop, resize and perhaps mirror."""
    crop = image.resize((size, size), Image.Resampling.BILINEAR, box=crop_box(*image.size, augment, rng))
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if augment.flip and rng.random() < 0.5 else crop


def random_colour(augment: Augment, rng: random.Random) -> tuple[float, float]:
    """Draw the brightness to add and the factor on saturation."""
    return rng.uniform(-1, 1) * augment.brightness, 1 + rng.uniform(-1, 1) * augment.saturation


class ColourTransform(torch.nn.Module):
    """Turns bytes, as N × H × W × 3, into a network's channels-last input."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        centre, spread = (torch.tensor(values)[:, None, None] for values in (mean, std))
        self.register_buffer("scale", 1 / (255 * spread), persistent=False)
        self.register_buffer("shift", -centre / spread, persistent=False)

    def forward(self, pixels: torch.Tensor, colour: torch.Tensor | None = None) -> torch.Tensor:
        # Whole planes, since arithmetic along an axis of three values is several times slower.
        values = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        if colour is not None:
            brightness, saturation = colour[:, 0, None, None, None], colour[:, 1, None, None, None]
            red, green, blue = values.split(1, dim=1)
            grey = (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])
            values.mul_(saturation).add_(grey.mul_(1 - saturation).add_(255 * brightness)).clamp_(0, 255)
        return values.mul_(self.scale).add_(self.shift).contiguous(memory_format=torch.channels_last)
