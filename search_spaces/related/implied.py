"""What may imply that images are related: their folders, the parts of their names, their times and their order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from search_spaces.related.grouping import LIKE_THESE, NEW_SCENES, Grouping
from search_spaces.related.named import grouping_of

# Roboflow's augmented copies of `owl.jpg` are called `owl_jpg.rf.<hash>.jpg`.
AUGMENTED_COPY = r"([^/]+)\.rf\.[0-9a-fA-F]+\.\w+$"
AUGMENTED_COPIES = Grouping(by="augmented copies (.rf.)", holds_for=LIKE_THESE)
# Folders that sort a class's images by what they show, or into the parts of a split.
KIND_FOLDER = re.compile(
    r"(?i)(?:fe)?males?|adults?|juveniles?|day|night|colou?r|gr[ae]y|front|back|side|top|dorsal|ventral|lateral"
    r"|.*(?:train|val|test)(?:ing|id|idation)?(?:[ _-]?(?:set|data|images?|imgs|\d+))?"
)
MOST_FOLDER_LEVELS = 3
MOST_NAME_PARTS = 4
# A name's part or an unknown column with fewer values than this marks a kind of image, such as its source.
FEWEST_VALUES = 5
LONGEST_GAP_SECONDS = 60
LATER_FRAMES = "later frames"
# Names may follow time, or just as well the kinds within a class.
OTHER_STRETCHES = "a new stretch of the files, such as later frames or new kinds"


@dataclass(frozen=True)
class ImageMetadata:
    """What a collection says of each image besides its group. Rows are as in its table.

    `columns` are a table's other columns whose values repeat. `seconds` is when it was taken, or NaN.
    """

    columns: pd.DataFrame
    seconds: np.ndarray
    cameras: pd.Series
    # The times under the other reading of dates such as 01/02/2024, if nothing has settled which is right
    other_seconds: np.ndarray | None = None
    why_two_readings: str = ""

    def of_rows(self, rows: np.ndarray) -> "ImageMetadata":
        return ImageMetadata(
            self.columns.iloc[rows].reset_index(drop=True),
            self.seconds[rows],
            self.cameras.iloc[rows].reset_index(drop=True),
            None if self.other_seconds is None else self.other_seconds[rows],
            self.why_two_readings,
        )


def augmented_copies(images: pd.Series) -> pd.Series:
    """Name the photograph that each augmented copy was made from."""
    return images.str.extract(AUGMENTED_COPY, expand=False).fillna("")


def shared_values(table: pd.DataFrame, metadata: ImageMetadata) -> Iterator[tuple[Grouping, pd.Series]]:
    """Yield each way in which images could share an origin, with the value that each image has."""
    images = table["image"]
    yield from _folders(images)
    yield from _times(metadata)
    named = [(grouping_of(header), values) for header, values in metadata.columns.items()]
    for grouping, values in (*named, *_parts_of_names(_stems(images), table["label"])):
        if values[values != ""].nunique() >= FEWEST_VALUES:
            yield grouping, values


def orders(images: pd.Series, metadata: ImageMetadata) -> Iterator[tuple[Grouping, np.ndarray]]:
    """Yield each order that the images could have been taken in, as a position for each."""
    stems = _stems(images)
    padded = [re.sub(r"\d+", lambda number: number[0].zfill(20), stem) for stem in stems.tolist()]
    last_numbers = stems.str.extract(r"([0-9]{1,15})[^0-9]*$", expand=False).astype(float).to_numpy()
    for by, holds_for, positions in [
        ("stretches of time", LATER_FRAMES, metadata.seconds),
        (
            "stretches of the file names' order",
            OTHER_STRETCHES,
            pd.factorize(pd.Series(padded), sort=True)[0],
        ),
        ("stretches of the file names' numbers", OTHER_STRETCHES, last_numbers),
    ]:
        if np.isfinite(positions).mean() > 0.5:
            yield Grouping(by=by, holds_for=holds_for, is_order=True), np.nan_to_num(positions, nan=np.inf)


def _stems(images: pd.Series) -> pd.Series:
    return images.str.replace(r"^.*/|(\.rf\.[0-9a-fA-F]+)?\.\w+(#xywh=.*)?$", "", regex=True)


def _folders(images: pd.Series) -> Iterator[tuple[Grouping, pd.Series]]:
    """Images that were added from elsewhere have whole paths, which follow another plan than the collection's."""
    numbers, folders = pd.factorize(images.str.replace(r"/?[^/]*$", "", regex=True))
    paths = [folder.split("/") for folder in folders]
    for are_added in (False, True):
        for level in range(-MOST_FOLDER_LEVELS, MOST_FOLDER_LEVELS):
            names = [
                path[level]
                if (len(path) > 1 and not path[0]) == are_added and -len(path) <= level < len(path)
                else ""
                for path in paths
            ]
            names = ["" if KIND_FOLDER.fullmatch(name) else name for name in names]
            if len(distinct := set(names) - {""}) > 1:
                grouping = Grouping(
                    by=f"folders such as {min(distinct)}", holds_for="images from new folders"
                )
                yield grouping, pd.Series(np.array(names, object)[numbers], dtype=str)


def _parts_of_names(stems: pd.Series, labels: pd.Series) -> Iterator[tuple[Grouping, pd.Series]]:
    """A part that repeats the label in most of a class, as in `Banana_001.jpg`, says nothing of an origin."""
    separator = r"[-_. ()]+"
    part = r"[^-_. ()]+"
    patterns = [rf"^((?:{part}{separator}){{{before}}}{part})" for before in range(MOST_NAME_PARTS)]
    patterns += [rf"^(?:{part}{separator}){{{before}}}({part})" for before in range(1, MOST_NAME_PARTS)]
    patterns += [rf"^(.+?){separator}{part}\)?$", rf"^{part}{separator}(.+)$", r"^(.*\d)[A-Za-z]+\d*$"]

    def plain(texts: pd.Series) -> pd.Series:
        return texts.str.replace(separator, "", regex=True).str.lower()

    plain_labels = plain(labels.astype(str))
    for pattern in patterns:
        values = stems.str.extract(pattern, expand=False).fillna("")
        is_label = plain(values) == plain_labels
        values = values.mask(is_label & (is_label.groupby(plain_labels).transform("mean") > 0.5), "")
        shared = values[(values != "") & values.duplicated(keep=False)]
        if len(shared):
            yield (
                Grouping(by=f"file names that share a part, such as {shared.min()}", holds_for=NEW_SCENES),
                values,
            )


def _times(metadata: ImageMetadata) -> Iterator[tuple[Grouping, pd.Series]]:
    frames = pd.DataFrame({"camera": metadata.cameras, "seconds": metadata.seconds}).dropna()
    if frames.empty:
        return
    frames = frames.sort_values(["camera", "seconds"])
    is_first = (frames["camera"] != frames["camera"].shift()) | (
        frames["seconds"].diff() > LONGEST_GAP_SECONDS
    )
    starts = pd.to_datetime(frames["seconds"].where(is_first).ffill(), unit="s").dt.strftime(
        "%Y-%m-%d %H:%M:%S"
    )
    bursts = (frames["camera"] + " " + starts).str.strip().reindex(metadata.cameras.index, fill_value="")
    yield Grouping(by="bursts, by their times", holds_for=NEW_SCENES), bursts
    if frames["camera"].nunique() >= FEWEST_VALUES:
        yield Grouping(by="the cameras that took them", holds_for="new cameras"), metadata.cameras
