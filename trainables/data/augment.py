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


def crop_box(width: int, height: int, augment: Augment, rng: random.Random) -> tuple[slice, slice]:
    """Draw a crop's rows and columns by its share of the area and its aspect, as Inception's training does."""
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
    return _whole_pixels(top, crop_height, height), _whole_pixels(left, crop_width, width)


def _whole_pixels(start: float, length: float, side: int) -> slice:
    first = min(round(start), side - 1)
    return slice(first, max(first + 1, round(start + length)))


def resize(pixels: np.ndarray, size: int, mode: str) -> Tensor:
    """Resize height × width × 3 bytes to a square. This is Pillow's result to within a level, and faster."""
    image = torch.from_numpy(np.array(pixels))[None].permute(0, 3, 1, 2)
    return functional.interpolate(image, (size, size), mode=mode, antialias=True).permute(0, 2, 3, 1)[0]


def padded_crop(pixels: np.ndarray, size: int, padding: int, rng: random.Random) -> Tensor:
    """Shift the image's central square by up to `padding` pixels each way. What comes into view is black."""
    side = min(pixels.shape[:2])
    top, left = ((length - side) // 2 for length in pixels.shape[:2])
    square = pixels[top : top + side, left : left + side]
    padded = np.zeros((size + 2 * padding, size + 2 * padding, 3), np.uint8)
    padded[padding : padding + size, padding : padding + size] = (
        square if side == size else resize(square, size, "bilinear").numpy()
    )
    left = padding + rng.randint(-padding, padding)
    top = padding + rng.randint(-padding, padding)
    return torch.from_numpy(padded[top : top + size, left : left + size])


def random_crop(pixels: np.ndarray, size: int, augment: Augment, rng: random.Random) -> Tensor:
    """Crop, resize, and perhaps mirror and turn."""
    if augment.whole:
        crop = resize(pixels, size, "bicubic")
    elif augment.padding is None:
        height, width, _ = pixels.shape
        crop = resize(pixels[crop_box(width, height, augment, rng)], size, "bilinear")
    else:
        crop = padded_crop(pixels, size, augment.padding, rng)
    if augment.flip and rng.random() < 0.5:
        crop = crop.flip(1)
    return crop.rot90(rng.randrange(4)) if augment.turns else crop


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
