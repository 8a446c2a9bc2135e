"""An exported model without Longtail: its preprocessing, its triage, and what it takes from a server's clients.

An exported model carries a copy of this file, and of the three that it imports.
"""

import base64
import json
import os
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from storage.image_forms import OneImage, as_picture, list_of_images
from storage.images import UnusableImage, centre_crop, open_image, reduced_side
from trainables.inference.triage import (
    ACCEPT,
    CANDIDATE_SEPARATOR,
    REVIEW,
    TRIAGE_FILE,
    UNKNOWN,
    Calibration,
    HigherRank,
    Thresholds,
    Triage,
    is_unusual,
)

if TYPE_CHECKING:
    import pandas as pd

IMAGES_PER_BATCH = 32
# A server's clients share its memory, so their images have a lower limit than files do.
MOST_SERVED_MEGAPIXELS = 64
TOO_LARGE = f"over the limit of {MOST_SERVED_MEGAPIXELS} megapixels"
# The modules through which MLflow's own server, MLServer and Databricks answer a request.
SERVERS = ("mlflow.pyfunc.scoring_server", "mlserver", "mlflowserving")


def is_answering_a_client() -> bool:
    """Say whether a model server made this call. `_predict` is that of `mlflow models predict`, which has no client."""
    return any(
        frame.f_globals.get("__name__", "").startswith(SERVERS) and frame.f_code.co_name != "_predict"
        for frame, _ in traceback.walk_stack(None)
    )


def _read_text(text: str | os.PathLike[str], is_served: bool) -> bytes:
    """Read a path of this process's own, or else base64. A client's text never reaches the file system."""
    if not is_served and os.path.isfile(text):
        return Path(text).read_bytes()
    encoded = str(text).rpartition(";base64,")[2].replace("\n", "")
    try:
        data = base64.b64decode(encoded, validate=True)
        width, height = open_image(data).size
    except Image.DecompressionBombError:
        raise UnusableImage(TOO_LARGE) from None
    except (ValueError, OSError):
        raise UnusableImage(
            "not an image in base64. This server opens no path or URL"
            if is_served
            else f"{str(text)[:200]!r} is no file, and no image in base64"
        ) from None
    if is_served and width * height > MOST_SERVED_MEGAPIXELS * 10**6:
        raise UnusableImage(TOO_LARGE)
    return data


class ExportedModel(ABC):
    """All of a model folder but its network."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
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
        return self._inputs(list_of_images(images), 0, is_answering_a_client())

    def _inputs(self, images: Sequence[OneImage], first_position: int, is_served: bool) -> np.ndarray:
        crops = []
        for position, image in enumerate(images, first_position):
            try:
                crops.append(self._crop(image, is_served))
            except UnusableImage as problem:
                raise ValueError(f"The image at position {position} cannot be used: {problem}.") from None
        mean, std = (np.array(self.preprocessing[key], np.float32)[:, None, None] for key in ("mean", "std"))
        planes = np.stack(crops).transpose(0, 3, 1, 2).astype(np.float32, order="C")
        return (planes / 255 - mean) / std

    def _crop(self, image: OneImage, is_served: bool) -> np.ndarray:
        if is_served and isinstance(image, bytes):  # as in a request of Parquet, which has the same limit
            image = base64.b64encode(image).decode()
        held = _read_text(image, is_served) if isinstance(image, str | os.PathLike) else image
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

        return pd.DataFrame(self._rows(list_of_images(model_input), params or {}, is_answering_a_client()))

    def _rows(
        self, images: Sequence[OneImage], params: Mapping[str, Any], is_served: bool
    ) -> list[dict[str, Any]]:
        if not images:
            raise ValueError("There is no image to classify.")
        triage = self.triage(**params)
        rows = []
        for start in range(0, len(images), IMAGES_PER_BATCH):
            scores = self.run(self._inputs(images[start : start + IMAGES_PER_BATCH], start, is_served))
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
