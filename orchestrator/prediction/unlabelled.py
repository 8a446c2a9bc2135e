"""The images to classify: from folders, annotation files and single files, with their boxes and bursts."""

import itertools
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd
import pyarrow as pa

from orchestrator.planning.loading import Overrides, load_options
from search_spaces.config.study import Source
from storage.collection.annotations import groups_are_sites, read_annotations
from storage.collection.bursts import FRAMES_ASKED_FOR_EXIF, bursts_from_times, exif_time
from storage.collection.detections import Detections
from storage.collection.origins import origin_columns
from storage.collection.readers.folders import EXCLUDED
from storage.collection.readers.forms import FORM_BY_ENDING, marked_forms
from storage.collection.readers.listing import is_excluded, list_images
from storage.collection.samples import split_sample_name
from storage.fs.paths import AnyPath, StoragePath, resolve_path

COLUMNS = ["image", "url", "box", "burst", "camera", "time", "media_id"]


@dataclass(frozen=True)
class UnlabelledImages:
    """`frames` has a row for each image and `samples` one for each thing to classify, both with `COLUMNS`.

    `image` is what the output calls a file, and `url` is where it is. `origins` is what its tables say of where each
    file was taken, by its whole path.
    """

    frames: pd.DataFrame
    samples: pd.DataFrame
    detections: Detections | None
    origins: pd.DataFrame
    has_files: bool = True  # else its images are held in memory


def reading_options(
    overrides: Overrides, detections: AnyPath | None, corrections: Sequence[str] = ()
) -> Source:
    """Check the `collection` keys of a command that takes unlabelled images."""
    flags = {
        "collection.detections": detections and str(detections),
        "collection.corrections": list(corrections) or None,
    }
    return load_options(".", overrides, flags).collection


def find_unlabelled_images(
    arguments: Sequence[str], options: Source, needs_times: bool = False, needs_bursts: bool = False
) -> UnlabelledImages:
    """List the images. `options` are the user's `collection` keys. Times that no table gives come from EXIF."""
    tables = []
    for are_files, run in itertools.groupby(arguments, is_one_file):
        names = list(run)
        if are_files:
            tables.append(pd.DataFrame({"image": names, "url": list(map(resolve_path, names))}))
        else:
            tables += [_read_argument(name, options, is_alone=len(arguments) == 1) for name in names]
    samples = pd.concat([_with_all_columns(table) for table in tables], ignore_index=True)
    origins = pd.concat([table[["url", *origin_columns(table)]] for table in tables], ignore_index=True)
    origins = origins.fillna("").drop_duplicates("url").rename(columns={"url": "image"})
    names_several_files = _differs_within(samples, "image", "url")
    samples["image"] = samples["image"].mask(names_several_files, samples["url"])
    # Cameras number their own sequences, and each table names its own cameras.
    samples["burst"] = _kept_apart(samples, "burst", by="camera")
    samples["burst"] = _kept_apart(samples, "burst", by="table")
    folders = samples["image"].map(posixpath.dirname).replace("", ".")
    samples["camera"] = samples["camera"].where(samples["camera"] != "", folders)
    samples["camera"] = _kept_apart(samples, "camera", by="table")
    del samples["table"]
    if needs_times or (needs_bursts and (samples["burst"] == "").any()):
        samples = with_exif_times(samples)
    if needs_bursts:
        samples = with_bursts(samples)
        samples["burst"] = samples["burst"].where(samples["burst"] != "", samples["image"])

    frames = (samples if samples["image"].is_unique else samples.drop_duplicates("image")).assign(box="")
    pa.default_memory_pool().release_unused()  # the copies made above are several times the list's own size
    if not options.detections:
        return UnlabelledImages(frames, samples, None, origins)
    urls = dict(zip(frames["image"], frames["url"], strict=True))
    detections = Detections(StoragePath(options.detections), urls, options.min_confidence)
    boxes = [list(dict.fromkeys(box for box, _ in detections.animals(image))) for image in frames["image"]]
    return UnlabelledImages(
        frames, frames.assign(box=boxes).explode("box").dropna(subset="box"), detections, origins
    )


def is_one_file(argument: str) -> bool:
    """Say whether an argument stands for one image, and not for a folder or an annotation file."""
    path = StoragePath(resolve_path(argument))
    return path.ending not in FORM_BY_ENDING and not path.is_folder()


def unlabelled_images_of(names: Sequence[str], urls: Sequence[str]) -> UnlabelledImages:
    """List images of which nothing more is known."""
    samples = pd.DataFrame(dict.fromkeys(COLUMNS, "") | {"image": names, "url": urls})
    return UnlabelledImages(samples, samples, None, samples[["image"]][:0], has_files=False)


def with_events(frames: pd.DataFrame, reads_exif: bool = True) -> pd.DataFrame:
    """Complete the frames' times and bursts. All files are asked for EXIF only if a sample of them has any."""
    some = frames.iloc[:: len(frames) // FRAMES_ASKED_FOR_EXIF + 1]
    if reads_exif and (with_exif_times(some)["time"] != "").any():
        frames = with_exif_times(frames)
    return with_bursts(frames.assign(burst=frames["burst"].mask(frames["burst"] == frames["image"], "")))


def origins_by_image(unlabelled: UnlabelledImages) -> pd.DataFrame:
    """Say where and when each frame was taken, in the columns that triaged predictions carry."""
    frames = with_events(unlabelled.frames, reads_exif=unlabelled.has_files)
    told = unlabelled.origins.set_index("image").reindex(frames["url"]).fillna("").set_axis(frames.index)
    columns = frames[["burst", "time", "media_id"]].rename(columns={"burst": "event"})
    if "camera" in told:
        columns["camera"] = frames["camera"]
    columns = columns.join(told.filter(regex="^group")).set_axis(frames["image"])
    return columns.loc[:, (columns != "").any()]


def with_exif_times(samples: pd.DataFrame) -> pd.DataFrame:
    """Ask the files for the times that no table gave."""
    pairs = zip(samples["time"], samples["url"], strict=True)
    return samples.assign(
        time=pd.Series([time or exif_time(StoragePath(url)) for time, url in pairs], samples.index, dtype=str)
    )


def with_bursts(samples: pd.DataFrame) -> pd.DataFrame:
    """Add the bursts that times show, where no table named one."""
    if samples.empty:
        return samples
    by_times = bursts_from_times(samples["camera"], samples["time"])
    return samples.assign(burst=samples["burst"].where(samples["burst"] != "", by_times))


def _differs_within(samples: pd.DataFrame, column: str, by: str) -> pd.Series:
    """Mark the rows whose value in a column occurs with more than one value of another."""
    if samples[column].is_unique or samples[by].nunique() < 2:
        return pd.Series(False, samples.index)
    return (samples[column] != "") & (samples.groupby(column)[by].transform("nunique") > 1)


def _kept_apart(samples: pd.DataFrame, column: str, by: str) -> pd.Series:
    """Put the other column's value before each id that several of those share."""
    is_shared = _differs_within(samples, column, by)
    return samples[column].mask(
        is_shared, (samples[by][is_shared] + " " + samples[column][is_shared]).str.lstrip()
    )


def _with_all_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.reindex(columns=[*COLUMNS, "table"], fill_value="").astype(str).fillna("")


def _read_argument(argument: str, options: Source, is_alone: bool) -> pd.DataFrame:
    """List the samples of a folder or an annotation file. Names start from a folder that is alone."""
    path = StoragePath(resolve_path(argument))
    if not path.is_folder() or "camtrap_dp" in marked_forms(path):
        return _read_annotated(path, options).assign(table=argument)
    listed = pd.Series(list_images(path), dtype=str)
    names = listed[~is_excluded(listed, options.listed("exclude"))].tolist()
    prefix = "" if is_alone else argument.rstrip("/") + "/"
    return pd.DataFrame(
        {"image": [prefix + name for name in names], "url": [(path / name).url for name in names]}
    )


def _read_annotated(path: StoragePath, options: Source) -> pd.DataFrame:
    columns = replace(options.columns, label="none")
    source = replace(options, path=path.url, columns=columns, detections=None, taxonomy=None, corrections=())
    annotations = read_annotations(source, needs_labels=False)
    table = annotations.table[
        (annotations.table["image"] != "") & (annotations.table["reason"] != EXCLUDED)
    ].drop_duplicates("image")
    if "camera" not in table and groups_are_sites(annotations.columns):
        table = table.assign(camera=table["group"])
    names_and_boxes = [split_sample_name(sample) for sample in table["image"]]
    names = [name for name, _ in names_and_boxes]
    urls = [(annotations.root / name).url for name in names]
    return table.assign(image=names, url=urls, box=[box for _, box in names_and_boxes])
