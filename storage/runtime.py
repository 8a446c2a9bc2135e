"""All that an exported model needs besides its network: decoding, preprocessing and triage.

An exported model carries a copy of this file as it is, so it imports nothing of Longtail's.
"""

import base64
import io
import json
import math
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps

MAX_PIXELS = 200_000_000
# Pillow knows more formats, but some of them run other programs.
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF"]
RESIZED_QUALITY = 95
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1", b"ftypmsf1")
# An image that is longer than this many times its width is not resized as a whole.
LONGEST_ASPECT = 32
# Reduced decoding keeps at least this many times the pixels, along a side, that the image is then resized to.
DECODING_MARGIN = 2

# For images of more than 8 bits: the values that are black and white. With none, the file format's own range holds.
PixelRange = Sequence[float] | Literal["own"]
OWN_RANGE: PixelRange = "own"
# A key of a decoded image's `info`: the darkest and the brightest of such values, and whether they had 16 bits.
DEPTH = "longtail depth"

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")


OneImage = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
CHANNELS = (1, 3, 4)
FORMS = "a path, a file's bytes, a PIL image, or an array of height × width × channels"


TRIAGE_FILE = "triage.json"
ACCEPT = "accept"
REVIEW = "review"
UNKNOWN = "unknown"
MOST_CANDIDATES = 20
CANDIDATE_SEPARATOR = "; "
# This share of the collection's own images is called unknown. New images with three times as many are unlike it.
UNKNOWN_SHARE = 0.05
UNUSUAL_SHARE = 0.15


if TYPE_CHECKING:
    import pandas as pd

IMAGES_PER_BATCH = 32
# A server's clients share its memory, so their images have a lower limit than files do.
MOST_SERVED_MEGAPIXELS = 64
TOO_LARGE = f"over the limit of {MOST_SERVED_MEGAPIXELS} megapixels"
ALLOW_PATHS_VARIABLE = "LONGTAIL_ALLOW_PATHS"


class UnusableImage(Exception):
    """These bytes cannot be shown as a picture. The message is the reason."""


def decode(data: bytes, at_least: int | None = None, pixel_range: PixelRange = ()) -> Image.Image:
    """Return upright RGB. With `at_least`, a JPEG may be decoded smaller, down to that shorter side."""
    if not data:
        raise UnusableImage("empty file")
    too_large = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        image = open_image(data)
        if image.width * image.height > MAX_PIXELS:
            raise UnusableImage(too_large)
        if at_least:
            image.draft(None, (at_least, at_least))
        if pixel_range and _raw_mode(image).startswith("RGB;16"):
            return _decode_deep_colour(data, pixel_range)
        return as_upright_rgb(image, pixel_range)
    except UnusableImage:
        raise
    except Image.DecompressionBombError:
        raise UnusableImage(too_large) from None
    except Image.UnidentifiedImageError:
        raise UnusableImage("not an image, or in a format that cannot be read") from None
    except Exception as error:  # each decoder has errors of its own
        raise UnusableImage(f"truncated or damaged: {error}") from None


def open_image(data: bytes) -> ImageFile.ImageFile:
    """Read an image's header."""
    if data[4:12] not in HEIC_BRANDS or b"avif" in data[:40]:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise UnusableImage("HEIC, which needs pillow-heif: install Longtail with its [heic] extra") from None
    return HeifImageFile(io.BytesIO(data))


def upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF rotation. Damaged EXIF does not make a good picture unusable."""
    image.load()
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def as_upright_rgb(image: Image.Image, pixel_range: PixelRange = ()) -> Image.Image:
    """Turn an image upright, and convert it."""
    image = upright(image)
    if image.mode.startswith(("I", "F")):
        image = _scale_to_8_bits(
            np.asarray(image, dtype=np.float32), image.mode.startswith("I;"), pixel_range
        )
    elif image.mode == "CMYK" and "icc_profile" in image.info:
        image = _apply_cmyk_profile(image)
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def usual_white(brightest: float, has_16_bits: bool) -> int:
    """Give the value that a viewer would show as white."""
    if has_16_bits or brightest > 255:
        return 65535
    return 255 if brightest > 1 else 1


def _scale_to_8_bits(values: np.ndarray, has_16_bits: bool, pixel_range: PixelRange) -> Image.Image:
    """Scale deep values, which `convert` would clip at 255, leaving the picture white."""
    finite = values[np.isfinite(values)] if not has_16_bits else values
    # Without the few dead or hot pixels that such sensors have.
    own = np.quantile(finite, [0.0005, 0.9995]).tolist() if finite.size else [0.0, 0.0]
    values = np.nan_to_num(values)
    black, white = (
        own if isinstance(pixel_range, str) else pixel_range or (0, usual_white(values.max(), has_16_bits))
    )
    image = Image.fromarray(
        ((values - black) / ((white - black) or 1) * 255).round().clip(0, 255).astype(np.uint8)
    )
    image.info[DEPTH] = (*own, has_16_bits)
    return image


def _raw_mode(image: ImageFile.ImageFile) -> str:
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decode_deep_colour(data: bytes, pixel_range: PixelRange) -> Image.Image:
    """Pillow keeps only the high byte of each colour. Told that the bytes are swapped, it keeps the low one."""
    high, low = open_image(data), open_image(data)
    swapped = "RGB;16L" if _raw_mode(low) == "RGB;16B" else "RGB;16B"
    low.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in low.tile
    ]
    values = 256 * np.asarray(upright(high), np.float32) + np.asarray(upright(low))
    return _scale_to_8_bits(values, has_16_bits=True, pixel_range=pixel_range)


def _apply_cmyk_profile(image: Image.Image) -> Image.Image:
    profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
    if profile.profile.xcolor_space.strip() != "CMYK":
        return image
    converted = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    return converted or image


def shrink(data: bytes, side: int, pixel_range: PixelRange = ()) -> bytes:
    """Return a JPEG with this shorter side, or the same bytes if the image is no larger."""
    image = decode(data, at_least=side + 1, pixel_range=pixel_range)
    scale = min(1, side / min(image.size))
    if scale == 1 and not pixel_range:
        return data
    size = (round(image.width * scale), round(image.height * scale))
    out = io.BytesIO()
    image.resize(size, Image.Resampling.BICUBIC).save(out, "JPEG", quality=RESIZED_QUALITY)
    return out.getvalue()


def reduced_side(size: int, share: float | Literal["full"]) -> int:
    """Give the shorter side down to which a JPEG may be decoded for this evaluation crop."""
    return DECODING_MARGIN * (size if share == "full" else int(size / share))


def centre_crop(
    image: Image.Image, size: int, share: float | Literal["full"], interpolation: str
) -> np.ndarray:
    """Cut the evaluation crop, pixel for pixel as timm's transform does."""
    resample = Image.Resampling[interpolation.upper()]
    if share == "full":
        return np.asarray(image.resize((size, size), resample))
    short = math.floor(size / share)
    long = int(short * max(image.size) / min(image.size))
    width, height = (short, long) if image.width <= image.height else (long, short)
    left = round((width - size) / 2)
    top = round((height - size) / 2)
    if long > LONGEST_ASPECT * short:  # so that memory follows the crop
        scale = image.width / width, image.height / height
        box = (left * scale[0], top * scale[1], (left + size) * scale[0], (top + size) * scale[1])
        return np.asarray(image.resize((size, size), resample, box=box))
    resized = image.resize((width, height), resample)
    return np.asarray(resized.crop((left, top, left + size, top + size)))


class NotImages(ValueError):
    """A value is in none of the forms that images are taken in."""


def list_of_images(images: Any) -> list[OneImage]:
    """Take one image or many. A table or a mapping has them under `image`, or in its only column."""
    if isinstance(images, str | os.PathLike | bytes | Image.Image):
        return [images]
    if isinstance(images, bytearray | memoryview):
        return [bytes(images)]
    if isinstance(images, Mapping) or hasattr(images, "columns"):
        keys = list(images.keys())
        if "image" not in keys and len(keys) != 1:
            raise NotImages(f"A table of images needs a column `image`. This one has {keys}.")
        return list_of_images(images["image" if "image" in keys else keys[0]])
    if (pixels := _as_numbers(images)) is not None:
        return _split_array(pixels)
    if not isinstance(images, Iterable):
        raise NotImages(f"An image is {FORMS}, not {type(images).__name__}.")
    return [image for item in images for image in list_of_images(item)]


def _as_numbers(value: Any) -> np.ndarray | None:
    """Return an array or a tensor as it is, and nested lists of numbers if they are one image's."""
    depth = 0
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
        depth += 1
    if depth and isinstance(first, int | float):
        if depth > 3 or (depth == 3 and len(value[0][0]) not in CHANNELS):
            return None
        try:
            return np.array(value) + 0
        except (TypeError, ValueError):
            raise NotImages("The rows of an image's pixels must be numbers, as many in each.") from None
    array = np.asarray(value) if hasattr(value, "__array__") else None
    return array if array is not None and array.dtype.kind in "biuf" else None


def _split_array(pixels: np.ndarray) -> list[OneImage]:
    is_one = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in CHANNELS)
    is_many_grey = pixels.ndim == 3 and not is_one and len(pixels) not in CHANNELS
    if pixels.size and is_one:
        return [pixels]
    if pixels.size and (is_many_grey or (pixels.ndim == 4 and pixels.shape[3] in CHANNELS)):
        return list(pixels)
    raise NotImages(
        f"An array of shape {pixels.shape} is not clearly an image. Put the channels last, as height × width × 3, "
        "and give grey images in a list."
    )


def as_picture(
    image: bytes | Image.Image | np.ndarray, at_least: int | None = None, pixel_range: PixelRange = ()
) -> Image.Image:
    """Return upright RGB, as `decode` does for a file."""
    if isinstance(image, bytes):
        return decode(image, at_least, pixel_range)
    if isinstance(image, np.ndarray):
        return as_upright_rgb(image_of_array(image, is_deep=bool(pixel_range)), pixel_range)
    try:
        return as_upright_rgb(image.copy(), pixel_range)
    except (OSError, ValueError) as error:
        raise UnusableImage(f"truncated, damaged or closed: {error}") from None


def image_of_array(pixels: np.ndarray, is_deep: bool) -> Image.Image:
    """Whole numbers run to 255, and fractions to 1. Only grey values may be deeper, as a 16-bit file's are."""
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if pixels.dtype == np.uint8 or (pixels.dtype == np.uint16 and pixels.ndim == 2):
        return Image.fromarray(pixels)
    if pixels.ndim == 2 and (is_deep or pixels.max() > 255):
        return Image.fromarray(pixels.astype(np.float32))
    if not (pixels.min() >= 0 and pixels.max() <= 255):
        raise UnusableImage("its values are neither from 0 to 255 nor from 0 to 1. Do not normalise them")
    scale = 255 if pixels.dtype.kind in "bf" and pixels.max() <= 1 else 1
    return Image.fromarray(np.round(pixels.astype(np.float32) * scale).astype(np.uint8))


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A class's probability is in proportion to frequency × exp(scale × score + offset)."""

    scale: float
    offsets: tuple[float, ...]  # these undo the model's lean toward the classes that it trained on most
    frequencies: tuple[float, ...]  # the collection's own

    def probabilities(self, scores: np.ndarray, frequencies: np.ndarray | None = None) -> np.ndarray:
        with np.errstate(divide="ignore"):
            log_frequencies = np.log(self.frequencies if frequencies is None else frequencies)
        logits = self.scale * scores.astype(float) + np.add(self.offsets, log_frequencies)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def lifts(self, scores: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
        """Say how many times likelier each image makes each class than it is to begin with (Ding et al. 2025)."""
        frequencies = np.array(self.frequencies)
        return np.where(is_allowed, self.probabilities(scores, frequencies * is_allowed) / frequencies, -1)


@dataclass(frozen=True, kw_only=True)
class HigherRank:
    """A rank such as genus: each class's name there, if it has one, and the probability from which a name is sure."""

    name: str
    taxa: tuple[str, ...]
    sure_from: float | None = None

    def likeliest(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's likeliest taxon, and its probability."""
        names, taxon_of_class = np.unique(self.taxa, return_inverse=True)
        sums = np.array([np.bincount(taxon_of_class, row) for row in probabilities]).reshape(-1, len(names))
        sums[:, names == ""] = 0
        return names[sums.argmax(axis=1)], sums.max(axis=1)


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """`triage.json`. `precision` is what accepted predictions are to reach, in percent."""

    precision: float
    calibration: Calibration
    accept_from: tuple[float | None, ...]  # for each class, a probability; None accepts nothing
    unknown_below: float  # a largest raw score
    review_below: float  # a somewhat higher one, under which nothing is accepted
    candidates_from: float  # a lift
    even_from: float = 0.0  # the least probability to accept, if all classes were equally common
    ranks: tuple[HigherRank, ...] = ()  # from the lowest up
    # Of the held-out images: the accuracy in percent, and by predicted class the mean `even_probability`
    class_accuracy: float | None = None
    usual_confidence: tuple[float, ...] = ()

    def decide(
        self,
        predicted: np.ndarray,
        probability: np.ndarray,
        even_probability: np.ndarray,
        largest_score: np.ndarray,
    ) -> np.ndarray:
        accept_from = np.array([np.inf if value is None else value for value in self.accept_from])
        is_sure = (probability >= accept_from[predicted]) & (largest_score >= self.review_below)
        is_sure &= even_probability >= self.even_from
        decisions = np.where(is_sure, ACCEPT, REVIEW)
        return np.where(largest_score < self.unknown_below, UNKNOWN, decisions)


def is_unusual(unknown: int, images: int) -> bool:
    """Say whether so many images are unknown that the promise has no ground. Chance must not explain them."""
    beyond_chance = UNKNOWN_SHARE * images + 4 * (UNKNOWN_SHARE * images) ** 0.5 + 1
    return bool(unknown > max(UNUSUAL_SHARE * images, beyond_chance))


class Triaged(NamedTuple):
    """One image. `order` and `candidates` are class numbers, the likeliest first."""

    order: np.ndarray
    probabilities: np.ndarray
    decision: str
    candidates: np.ndarray
    rank: str
    taxon: str
    even_probability: float


class Triage:
    """Applies thresholds where classes are as frequent as in the collection, or as `frequencies` says.

    The predicted class is the model's own choice among those that are `allowed`, so that a rare class is not passed
    over for being rare. Its probabilities are the model's own too. Only given `frequencies` change both.
    """

    def __init__(
        self,
        thresholds: Thresholds,
        frequencies: Sequence[float] | None = None,
        allowed: Sequence[bool] | None = None,
    ) -> None:
        self.thresholds = thresholds
        self.has_own_frequencies = frequencies is not None
        self.frequencies = np.array(
            thresholds.calibration.frequencies if frequencies is None else frequencies, float
        )
        if allowed is not None:
            self.frequencies *= np.array(allowed)
        if not self.frequencies.any():
            raise ValueError("None of the model's classes is left to predict.")

    def apply(self, scores: np.ndarray) -> list[Triaged]:
        """Take a row of scores for each image."""
        thresholds = self.thresholds
        is_allowed = self.frequencies > 0
        probabilities = thresholds.calibration.probabilities(scores, self.frequencies)
        allowed_scores = np.where(is_allowed, scores, -np.inf)
        merit = np.where(is_allowed, probabilities, -1) if self.has_own_frequencies else allowed_scores
        orders = np.argsort(-merit, axis=1, kind="stable")[:, : is_allowed.sum()]
        predicted = orders[:, 0]
        rows = np.arange(len(scores))
        lifts = thresholds.calibration.lifts(scores, is_allowed)
        even_probability = lifts[rows, predicted] / (lifts * is_allowed).sum(axis=1)
        largest_scores = allowed_scores.max(axis=1)
        decisions = thresholds.decide(
            predicted, probabilities[rows, predicted], even_probability, largest_scores
        )
        odds = np.exp(allowed_scores.astype(float) - largest_scores[:, None])
        shown = probabilities if self.has_own_frequencies else odds / odds.sum(axis=1, keepdims=True)
        taxa = self._lowest_sure_taxa(probabilities, decisions)
        return [
            Triaged(
                orders[row],
                shown[row],
                str(decisions[row]),
                self._candidates(lifts[row]),
                *taxa[row],
                even_probability[row],
            )
            for row in range(len(scores))
        ]

    def _candidates(self, lifts: np.ndarray) -> np.ndarray:
        likeliest = np.argsort(-lifts, kind="stable")[:MOST_CANDIDATES]
        return likeliest[lifts[likeliest] >= self.thresholds.candidates_from]

    def _lowest_sure_taxa(self, probabilities: np.ndarray, decisions: np.ndarray) -> list[tuple[str, str]]:
        found = [("", "")] * len(decisions)
        for rank in reversed(self.thresholds.ranks):
            if rank.sure_from is not None:
                taxa, probability = rank.likeliest(probabilities)
                for row in np.flatnonzero((decisions == REVIEW) & (probability >= rank.sure_from)):
                    found[row] = (rank.name, str(taxa[row]))
        return found


def _read_text(text: str, allow_paths: bool) -> bytes:
    """Read base64. Text may come from a server's client, so it reaches the file system only if paths are allowed."""
    if allow_paths and os.path.isfile(text):
        return Path(text).read_bytes()
    try:
        data = base64.b64decode(text.rpartition(";base64,")[2].replace("\n", ""), validate=True)
        open_image(data)
    except Image.DecompressionBombError:
        raise UnusableImage(TOO_LARGE) from None
    except (ValueError, OSError):
        raise UnusableImage(
            f"{text[:200]!r} is no file, and no image in base64"
            if allow_paths
            else "not an image in base64. This model opens no path or URL in text, unless it is loaded with allow_paths"
        ) from None
    return data


def _refuse_if_large(data: bytes) -> None:
    try:
        width, height = open_image(data).size
    except Image.DecompressionBombError:
        raise UnusableImage(TOO_LARGE) from None
    except (ValueError, OSError):  # decoding names the cause
        return
    if width * height > MOST_SERVED_MEGAPIXELS * 10**6:
        raise UnusableImage(TOO_LARGE)


class ExportedModel(ABC):
    """All of a model folder but its network. With `allow_paths`, its input is trusted: text may name a file."""

    def __init__(self, folder: str | os.PathLike[str], allow_paths: bool = False) -> None:
        self.allow_paths = allow_paths is True or os.environ.get(ALLOW_PATHS_VARIABLE) == "1"
        config = json.loads(Path(folder, "config.json").read_bytes())
        self.label_names: list[str] = config["label_names"]
        self.preprocessing = config["pretrained_cfg"]
        self.pixel_range = config["longtail"].get("pixel_range", ())
        self._is_reduced = config.get("backbone", config["longtail"]).get("decode") == "reduced"
        self.thresholds = None
        if Path(folder, TRIAGE_FILE).exists():
            keys = json.loads(Path(folder, TRIAGE_FILE).read_bytes())
            keys["calibration"] = Calibration(**keys["calibration"])
            keys["ranks"] = [HigherRank(**rank) for rank in keys["ranks"]]
            self.thresholds = Thresholds(**keys)

    @abstractmethod
    def run(self, inputs: np.ndarray) -> np.ndarray:
        """Turn images × RGB × height × width into images × `label_names`."""

    def inputs(self, images: Any) -> np.ndarray:
        """Preprocess one image or many, as the network's input."""
        return self._inputs(list_of_images(images), 0)

    def _inputs(self, images: Sequence[OneImage], first_position: int) -> np.ndarray:
        crops = []
        for position, image in enumerate(images, first_position):
            try:
                crops.append(self._crop(image))
            except UnusableImage as problem:
                raise ValueError(f"The image at position {position} cannot be used: {problem}.") from None
        mean, std = (np.array(self.preprocessing[key], np.float32)[:, None, None] for key in ("mean", "std"))
        planes = np.stack(crops).transpose(0, 3, 1, 2).astype(np.float32, order="C")
        return (planes / 255 - mean) / std

    def _crop(self, image: OneImage) -> np.ndarray:
        if isinstance(image, os.PathLike):  # no request can hold one, so it is the program's own
            if not os.path.isfile(image):
                raise UnusableImage(f"{os.fspath(image)!r} is no file")
            held: bytes | Image.Image | np.ndarray = Path(image).read_bytes()
        else:
            held = _read_text(image, self.allow_paths) if isinstance(image, str) else image
            if isinstance(held, bytes) and not self.allow_paths:
                _refuse_if_large(held)
        config = self.preprocessing
        size = config["input_size"][-1]
        share: float | Literal["full"] = "full" if config["crop_mode"] == "squash" else config["crop_pct"]
        picture = as_picture(held, reduced_side(size, share) if self._is_reduced else None, self.pixel_range)
        return centre_crop(picture, size, share, config["interpolation"])

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> "pd.DataFrame":
        """Return a row for each image, with triage's decision if the model has thresholds.

        `params` may have `triage`, the `classes` that occur, or `frequencies` in the order of `label_names`.
        """
        import pandas as pd

        return pd.DataFrame(self._rows(list_of_images(model_input), params or {}))

    def _rows(self, images: Sequence[OneImage], params: Mapping[str, Any]) -> list[dict[str, Any]]:
        if not images:
            raise ValueError("There is no image to classify.")
        triage = self.triage(**params)
        rows = []
        for start in range(0, len(images), IMAGES_PER_BATCH):
            scores = self.run(self._inputs(images[start : start + IMAGES_PER_BATCH], start))
            rows += self._triaged_rows(scores, triage) if triage else self._plain_rows(scores)
        if triage and is_unusual(sum(row["decision"] == UNKNOWN for row in rows), len(rows)):
            return [row | {"decision": REVIEW} if row["decision"] == ACCEPT else row for row in rows]
        return rows

    def triage(
        self, triage: bool | None = None, classes: Sequence[str] = (), frequencies: Sequence[float] = ()
    ) -> Triage | None:
        """Return the `Triage` that these options ask for, if they ask for any."""
        is_wanted = self.thresholds is not None if triage is None else triage
        if not (is_wanted or len(classes) or len(frequencies)):
            return None
        if self.thresholds is None:
            raise ValueError("This model has no thresholds for triage. Its card says why.")
        if len(frequencies) not in (0, len(self.label_names)) or not all(
            0 <= frequency < np.inf for frequency in frequencies
        ):
            raise ValueError(
                f"Give a frequency from 0 up for each of the {len(self.label_names)} label_names."
            )
        if len(classes) and (strangers := sorted(map(str, set(classes) - set(self.label_names)))):
            raise ValueError(f"The model has no class {', '.join(map(repr, strangers))}.")
        allowed = np.isin(self.label_names, list(classes)).tolist() if len(classes) else None
        return Triage(self.thresholds, frequencies if len(frequencies) else None, allowed)

    def _plain_rows(self, scores: np.ndarray) -> list[dict[str, Any]]:
        return [
            {"predicted": self.label_names[row.argmax()], "probability": 1 / np.exp(row - row.max()).sum()}
            for row in scores.astype(float)
        ]

    def _triaged_rows(self, scores: np.ndarray, triage: Triage) -> list[dict[str, Any]]:
        names = self.label_names
        return [
            {
                "predicted": names[image.order[0]],
                "probability": image.probabilities[image.order[0]],
                "decision": image.decision,
                "candidates": CANDIDATE_SEPARATOR.join(names[index] for index in image.candidates),
                **({"rank": image.rank, "taxon": image.taxon} if triage.thresholds.ranks else {}),
            }
            for image in triage.apply(scores)
        ]
