"""A file of predictions, read back for `review` and `tally`, with what `predict` noted of its pile."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pandas as pd

from orchestrator.prediction.pile import Pile
from orchestrator.prediction.predictor import BOX_COLUMNS
from search_spaces.config.study import Trust
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from storage.collection.named_images import read_columns
from storage.collection.origins import origin_folders, remember_origins
from storage.collection.samples import box_text, sample_names
from storage.fs.outputs import real_path
from storage.fs.paths import AnyPath, StoragePath, resolve_path, user_cache
from storage.fs.records import read_record, write_record
from storage.fs.tables import read_parquet, write_parquet
from trainables.inference.triage import ACCEPT, CANDIDATE_SEPARATOR

OPTIONAL_COLUMNS = (
    "decision",
    "held_back",
    "probability",
    "predicted_2",
    "candidates",
    "burst",
    "rank",
    "taxon",
)
NAMES_TRIED = 20


@dataclass(frozen=True, kw_only=True)
class PredictInputs:
    """What a file of predictions was made from. It is kept in the user's cache, beside a table of its frames."""

    model: str | None = None
    roots: tuple[str, ...] = ()
    precision: float = Trust.accept
    detections: str | None = None
    min_confidence: float = 0.0


def _note(predictions: StoragePath, name: str) -> StoragePath:
    return StoragePath(str(user_cache())) / "outputs" / f"{fingerprint(real_path(predictions).url)}-{name}"


def note_inputs(predictions: StoragePath, inputs: PredictInputs, pile: Pile) -> None:
    """Keep what the file itself does not say."""
    ends = pile.frames.iloc[[0, -1]]
    roots = [url.removesuffix(image) for image, url in zip(ends["image"], ends["url"], strict=True)]
    with suppress(OSError):
        write_record(
            _note(predictions, "inputs.json"),
            replace(inputs, roots=(*filter(None, roots), resolve_path("."))),
        )
        write_parquet(_note(predictions, "frames.parquet"), pile.frames)
        remember_origins(pile.origins, origin_folders())


class PredictionsFile:
    """`table` has the file's columns, and each row's `box`, its `sample` as the file names it, and its `stratum`.

    The stratum is its decision, but `accept` for one that was held back. `root` is None if the images are not found.
    """

    def __init__(self, path: AnyPath, images: AnyPath | None = None) -> None:
        self.file = StoragePath(resolve_path(path))
        self.inputs = PredictInputs()
        with suppress(OSError):
            self.inputs = read_record(_note(self.file, "inputs.json"), PredictInputs) or self.inputs
        table = read_columns(self.file, ["image", "predicted"], (*OPTIONAL_COLUMNS, *BOX_COLUMNS))
        if (table["decision"] == "").all():
            raise BadInput(f"{path} has no decisions. `longtail predict --triage` writes them.")
        table["held_back"] = table["held_back"].str.lower() == "true"
        table["stratum"] = table["decision"].str.lower().mask(table["held_back"], ACCEPT)
        table["box"] = self._boxes(table)
        self.table = table.assign(sample=sample_names(table["image"], table["box"]))
        roots = (
            [resolve_path(images)]
            if images
            else [*self.inputs.roots, self.file.parent.url, resolve_path(".")]
        )
        self.root = _find_root(table["image"], roots)

    @property
    def model(self) -> str | None:
        """The model that made it, unless that has gone since."""
        return self.inputs.model if self.inputs.model and StoragePath(self.inputs.model).exists() else None

    def whole_paths(self, names: pd.Series) -> pd.Series:
        """Say where some of its images or samples are."""
        if self.root is None:
            raise BadInput(
                f"The images of {self.file}, such as {self.table['image'].iloc[0]}, were not found. Give their folder "
                "with --images."
            )
        root = self.root
        return names.map(lambda name: resolve_path(name, root.url) if ".." in name else (root / name).url)

    def noted_frames(self) -> pd.DataFrame | None:
        """Return the pile's frames as `predict` found them, if they are those of this file."""
        with suppress(OSError):
            frames = read_parquet(_note(self.file, "frames.parquet"))
            if self.table["image"].isin(frames["image"]).all():
                return frames
        return None

    def _boxes(self, table: pd.DataFrame) -> pd.Series:
        """Name each row's box. A whole frame has none."""
        try:
            boxes = [
                box_text(map(float, shares)) if all(shares) else ""
                for shares in table[BOX_COLUMNS].to_numpy()
            ]
        except ValueError as error:
            raise BadInput(f"{self.file}: a box is not four numbers ({error}).") from None
        return pd.Series(boxes, table.index, dtype=str).replace("0,0,1,1", "")


def _find_root(names: pd.Series, roots: Sequence[str]) -> StoragePath | None:
    some = names.iloc[:: len(names) // NAMES_TRIED + 1].tolist()
    for root in map(StoragePath, roots):
        if 2 * sum((root / name).on_the_web or (root / name).is_file() for name in some) > len(some):
            return root
    return None


def split_candidates(texts: pd.Series, classes: Sequence[str]) -> list[tuple[str, ...]]:
    """Take lists of candidates apart, though a class's name may itself hold the separator."""
    awkward = sorted((name for name in classes if CANDIDATE_SEPARATOR in name), key=len, reverse=True)
    name = re.compile(f"(?s)({'|'.join([*map(re.escape, awkward), '.+?'])})(?:{CANDIDATE_SEPARATOR}|$)")
    return [tuple(name.findall(text)) for text in texts]
