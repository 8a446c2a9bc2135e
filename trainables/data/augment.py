"""Training augmentation: the crop and flip of each image, then colour for a whole micro-batch on the device."""

import math
import random
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from search_spaces.config.training import Augment

LUMA = (0.299, 0.587, 0.114)
CROP_ATTEMPTS = 10

Box = tuple[float, float, float, float]


def crop_box(width: int, height: int, augment: Augment, rng: random.Random) -> Box:
    """Draw a crop by its share of the area and its aspect, as Inception's training does."""
    narrowest, widest = augment.aspect
    for _ in range(CROP_ATTEMPTS):
        area = width * height * rng.uniform(*augment.area)
        aspect = math.exp(rng.uniform(math.log(narrowest), math.log(widest)))
        crop_width = math.sqrt(area * aspect)
        crop_height = math.sqrt(area / aspect)
        if crop_width <= width and crop_height <= height:
            left = rng.uniform(0, width - crop_width)
            top = rng.uniform(0, height - crop_height)
            break
    else:  # nothing fits: take the largest central crop of an allowed aspect
        aspect = min(max(width / height, narrowest), widest)
        crop_width = min(width, height * aspect)
        crop_height = min(height, width / aspect)
        left = (width - crop_width) / 2
        top = (height - crop_height) / 2
    return left, top, min(left + crop_width, width), min(top + crop_height, height)


def _resized(image: np.ndarray, box: Box, size: int, mode: str = "bilinear") -> Tensor:
    """Resize a box of whole pixels. On bytes, torch gives Pillow's result in a fifth of the time."""
    left, top, right, bottom = box
    region = np.array(image[_whole_pixels(top, bottom), _whole_pixels(left, right)])
    planes = torch.from_numpy(region)[None].permute(0, 3, 1, 2)
    return functional.interpolate(planes, (size, size), mode=mode, antialias=True)[0].permute(1, 2, 0)


def _whole_pixels(start: float, end: float) -> slice:
    first = min(round(start), math.ceil(end) - 1)
    return slice(first, max(round(end), first + 1))


def padded_crop(image: np.ndarray, size: int, padding: int, rng: random.Random) -> Tensor:
    """Shift the image's central square by up to `padding` pixels each way. What comes into view is black."""
    height, width, _ = image.shape
    side = min(width, height)
    left = (width - side) // 2
    top = (height - side) // 2
    square = _resized(image, (left, top, left + side, top + side), size)
    column = padding + rng.randint(-padding, padding)
    row = padding + rng.randint(-padding, padding)
    return functional.pad(square, (0, 0, *[padding] * 4))[row : row + size, column : column + size]


def random_crop(image: np.ndarray, size: int, augment: Augment, rng: random.Random) -> np.ndarray:
    """Crop, resize, and perhaps mirror and turn. Both the image and the crop are bytes, as H × W × 3."""
    height, width, _ = image.shape
    if augment.whole:
        crop = _resized(image, (0, 0, width, height), size, "bicubic")
    elif augment.padding is None:
        crop = _resized(image, crop_box(width, height, augment, rng), size)
    else:
        crop = padded_crop(image, size, augment.padding, rng)
    if augment.flip and rng.random() < 0.5:
        crop = crop.flip(1)
    return (crop.rot90(rng.randrange(4)) if augment.turns else crop).numpy()


def build_policy(name: str) -> Callable[[Image.Image], Image.Image]:
    """Make torchvision's RandAugment or TrivialAugment, with its usual settings."""
    from torchvision import transforms

    policies = {"randaugment": transforms.RandAugment, "trivial": transforms.TrivialAugmentWide}
    policy: Callable[[Image.Image], Image.Image] = policies[name](
        interpolation=transforms.InterpolationMode.BILINEAR
    )
    return policy


def random_jitter(augment: Augment, rng: random.Random) -> tuple[float, float]:
    """Draw the brightness to add and the factor on saturation."""
    brightness = rng.uniform(-1, 1) * augment.brightness
    saturation = 1 + rng.uniform(-1, 1) * augment.saturation
    return brightness, saturation


class ColourTransform(nn.Module):
    """Turns bytes, as N × H × W × 3, into a network's normalised, channels-last input. It can jitter their colour."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        means = torch.tensor(mean)[:, None, None]
        deviations = torch.tensor(std)[:, None, None]
        self.register_buffer("scale", 1 / (255 * deviations), persistent=False)
        self.register_buffer("shift", -means / deviations, persistent=False)

    def forward(self, pixels: Tensor, jitter: Tensor | None = None) -> Tensor:
        # Whole planes, since arithmetic along an axis of three values is several times slower.
        values = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        if jitter is not None:
            brightness = jitter[:, 0, None, None, None]
            saturation = jitter[:, 1, None, None, None]
            red, green, blue = values.split(1, dim=1)
            grey = (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])
            # In place: values = saturation · values + (1 − saturation) · grey + brightness
            offset = grey.mul_(1 - saturation).add_(255 * brightness)
            values.mul_(saturation).add_(offset).clamp_(0, 255)
        return values.mul_(self.scale).add_(self.shift).contiguous(memory_format=torch.channels_last)
