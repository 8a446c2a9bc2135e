"""Training augmentation: the crop and flip of each image, then colour for a whole micro-batch on the device."""

import math
import random
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageOps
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


def resized_crop(image: Image.Image, box: Box, size: int, resizer: str) -> Image.Image:
    """Resize a box of the image. torch has vector instructions for this, but takes only whole pixels."""
    if resizer == "pillow":
        return image.resize((size, size), Image.Resampling.BILINEAR, box=box)
    left, top, right, bottom = box
    region = image.crop((math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)))
    planes = torch.from_numpy(np.array(region))[None].permute(0, 3, 1, 2)
    resized = functional.interpolate(planes, (size, size), mode="bilinear", antialias=True)
    return Image.fromarray(resized[0].permute(1, 2, 0).numpy())


def padded_crop(image: Image.Image, size: int, padding: int, rng: random.Random) -> Image.Image:
    """Shift the image's central square by up to `padding` pixels each way. What comes into view is black."""
    square = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    left = rng.randint(-padding, padding)
    top = rng.randint(-padding, padding)
    return square.crop((left, top, left + size, top + size))


def random_crop(image: Image.Image, size: int, augment: Augment, rng: random.Random) -> Image.Image:
    """Crop, resize, and perhaps mirror and turn."""
    if augment.whole:
        crop = image.resize((size, size), Image.Resampling.BICUBIC)
    elif augment.padding is None:
        box = crop_box(image.width, image.height, augment, rng)
        crop = resized_crop(image, box, size, augment.resizer)
    else:
        crop = padded_crop(image, size, augment.padding, rng)
    if augment.flip and rng.random() < 0.5:
        crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return crop.rotate(90 * rng.randrange(4)) if augment.turns else crop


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
