"""A file of triaged predictions: the columns that `review` and `tally` need of it, and reading it back."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from orchestrator.planning.loading import load_options
from orchestrator.prediction.predictor import BOX_COLUMNS
from orchestrator.prediction.unlabelled import COLUMNS, find_unlabelled_images, with_events
from search_spaces.config.keys import flatten, from_dict
from search_spaces.config.study import Source, Trust
from search_spaces.errors import BadInput
from search_spaces.wording import name_some
from storage.collection.named_images import read_columns
from storage.collection.origins import origin_columns
from storage.collection.readers.listing import is_image_name
from storage.collection.readers.table import OTHER_GROUP
from storage.collection.samples import box_text, sample_names
from storage.fs.links import Link
from storage.fs.paths import AnyPath, StoragePath, resolve_path
from storage.runtime import ACCEPT, CANDIDATE_SEPARATOR, REVIEW, UNKNOWN
from storage.workspace.migrations import with_cached_notes

log = logging.getLogger("longtail.review")

TRIAGE_COLUMNS = (
    "decision",
    "held_back",
    "probability",
    "predicted_2",
    "candidates",
    "burst",
    "rank",
    "taxon",
)
CARRIED_COLUMNS = ("promise", "event", "time", "camera", "group", "media_id", "made_from")
NAMES_TRIED = 20


@dataclass(frozen=True, kw_only=True)
class MadeFrom:
    """The JSON in the first row's `made_from`. Its links start from the file's folder."""

    model: Link | None = None
    roots: tuple[Link, ...] = ()  # where the images' names may start
    inputs: tuple[Link, ...] = ()  # the folders and annotation files, which may have frames that have no row
    detections: Link | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the other `collection` keys

    @classmethod
    def of(
        cls,
        file: StoragePath,
        model: StoragePath | None,
        frames: pd.DataFrame,
        inputs: Sequence[str],
        options: Source,
    ) -> "MadeFrom":
        def link(path: str) -> Link:
            return Link.to(resolve_path(path), file.parent)

        ends = frames.iloc[[0, -1]]
        roots = [url.removesuffix(image) for image, url in zip(ends["image"], ends["url"], strict=True)]
        defaults = flatten(asdict(Source()))
        keys = flatten(asdict(replace(options, path=None, detections=None)))
        return cls(
            model=link(model.url) if model else None,
            roots=tuple(map(link, dict.fromkeys([*filter(None, roots), resolve_path(".")]))),
            inputs=tuple(map(link, inputs)),
            detections=link(options.detections) if options.detections else None,
            options={key: value for key, value in keys.items() if value != defaults[key]},
        )

    def as_text(self) -> str:
        return json.dumps({key: value for key, value in asdict(self).items() if value}, ensure_ascii=False)


class PredictionsFile:
    """`table` has the file's columns, and each row's `box`, its `sample` as the file names it, and its `stratum`.

    The stratum is its decision, but `accept` for one that was held back. `root` is None if the images are not found.
    """

    def __init__(self, path: AnyPath, images: AnyPath | None = None) -> None:
        self.file = StoragePath(resolve_path(path))
        optional = (*TRIAGE_COLUMNS, *CARRIED_COLUMNS, *BOX_COLUMNS)
        table = read_columns(self.file, ["image", "predicted"], optional, prefix=OTHER_GROUP)
        if (table["decision"] == "").all():
            raise BadInput(f"{path} has no decisions. `longtail predict --triage` writes them.")
        table = with_cached_notes(self._with_known_decisions(table), self.file)
        table["held_back"] = table["held_back"].str.lower() == "true"
        table["stratum"] = table["decision"].str.lower().mask(table["held_back"], ACCEPT)
        table["box"] = self._boxes(table)
        self.table = table.assign(sample=sample_names(table["image"], table["box"]))
        self._made_from = self._read_made_from()
        roots = [*map(self._follow, self._made_from.roots), self.file.parent.url, resolve_path(".")]
        self.root = _find_root(table["image"], [resolve_path(images)] if images else roots)

    def _with_known_decisions(self, table: pd.DataFrame) -> pd.DataFrame:
        """Skip a spreadsheet's row of totals or notes, and refuse an image whose decision is misspelt."""
        is_unclear = ~table["decision"].str.lower().isin([ACCEPT, REVIEW, UNKNOWN])
        is_no_image = is_unclear & ~table["image"].where(is_unclear, "").map(is_image_name).astype(bool)
        if is_no_image.any():
            rows = name_some(table["image"][is_no_image], 3)
            log.warning("Note: these rows of %s name no image, and are skipped: %s.", self.file, rows)
        for row in table[is_unclear & ~is_no_image & (table["decision"] != "")][:1].itertuples():
            raise BadInput(
                f"{self.file}: the decision of {row.image} is {row.decision!r}. It is {ACCEPT}, {REVIEW} or {UNKNOWN}."
            )
        if is_no_image.all():
            raise BadInput(f"{self.file} has no decisions. `longtail predict --triage` writes them.")
        return table[~is_no_image].reset_index(drop=True)

    def _read_made_from(self) -> MadeFrom:
        for text in self.table["made_from"][self.table["made_from"] != ""][:1]:
            try:
                made_from: MadeFrom = from_dict(MadeFrom, json.loads(text))
            except (ValueError, TypeError, KeyError, AttributeError):
                raise BadInput(
                    f"{self.file}: made_from is not as `predict` wrote it. Empty that cell."
                ) from None
            return made_from
        return MadeFrom()

    def _follow(self, link: Link) -> str:
        return link.follow(self.file.parent).url

    @cached_property
    def promise(self) -> float:
        """The precision that the model promised, in percent. Of several models' rows, the highest."""
        texts = self.table["promise"][self.table["promise"] != ""].unique()
        if not len(texts):
            log.warning("Note: %s has no column promise, so %g%% is assumed.", self.file, Trust.accept)
            return Trust.accept
        try:
            return max(float(text.replace(",", ".")) for text in texts)
        except ValueError as error:
            raise BadInput(f"{self.file}: a promise is not a number ({error}).") from None

    @property
    def model(self) -> str | None:
        """The model that made it, unless that has gone since."""
        model = self._follow(self._made_from.model) if self._made_from.model else None
        return model if model and StoragePath(model).exists() else None

    @property
    def options(self) -> Source:
        """The `collection` keys that `predict` had."""
        detections = self._made_from.detections
        keys = self._made_from.options | {"detections": self._follow(detections) if detections else None}
        return load_options(".", None, {f"collection.{key}": value for key, value in keys.items()}).collection

    def whole_paths(self, names: pd.Series) -> pd.Series:
        """Say where some of its images or samples are."""
        if self.root is None:
            raise BadInput(
                f"The images of {self.file}, such as {self.table['image'].iloc[0]}, were not found. Give their folder "
                "with --images."
            )
        root = self.root
        return names.map(lambda name: resolve_path(name, root.url) if ".." in name else (root / name).url)

    @cached_property
    def frames(self) -> pd.DataFrame:
        """A row for each image, with its time and its burst as far as the file or EXIF says."""
        rows = self.table.drop_duplicates("image")
        frames = rows.reindex(columns=COLUMNS, fill_value="").assign(box="")
        frames["burst"] = rows["event"].where(rows["event"] != "", rows["burst"])
        folders = frames["image"].str.rpartition("/")[0].replace("", ".")
        frames["camera"] = frames["camera"].where(frames["camera"] != "", folders)
        if self.root:
            frames["url"] = self.whole_paths(frames["image"])
        return with_events(frames, reads_exif=self.root is not None)

    def all_frames(self) -> pd.DataFrame:
        """Add the frames that have no row, such as those without an animal, if `predict`'s inputs are still there."""
        if self.root and self._made_from.inputs:
            with suppress(BadInput):
                found = find_unlabelled_images(
                    list(map(self._follow, self._made_from.inputs)), self.options
                ).frames
                found = found.assign(image=found["url"].str.removeprefix(f"{self.root.url}/"))
                others = with_events(found)[~found["url"].isin(self.frames["url"])]
                return pd.concat([self.frames, others], ignore_index=True)
        return self.frames

    def origins(self) -> pd.DataFrame:
        """Give each row the columns that say where its image was taken, as a file of corrections names them."""
        bursts = self.table["image"].map(self.frames.set_index("image")["burst"])
        origins = self.table.assign(burst=bursts)[origin_columns(self.table)]
        return origins.loc[:, (origins != "").any()]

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
    found = {}
    for root in map(StoragePath, roots):
        found[root] = sum((root / name).on_the_web or (root / name).is_file() for name in some)
        if 2 * found[root] > len(some):
            return root
    return (
        max(found, key=found.__getitem__) if any(found.values()) else None
    )  # some cards may have been wiped


def split_candidates(texts: pd.Series, classes: Sequence[str]) -> list[tuple[str, ...]]:
    """Take lists of candidates apart, though a class's name may itself hold the separator."""
    awkward = sorted((name for name in classes if CANDIDATE_SEPARATOR in name), key=len, reverse=True)
    name = re.compile(f"(?s)({'|'.join([*map(re.escape, awkward), '.+?'])})(?:{CANDIDATE_SEPARATOR}|$)")
    return [tuple(name.findall(text)) for text in texts]
