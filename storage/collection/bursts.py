"""Bursts: the frames that one camera took in quick succession. They are near copies of one another."""

from contextlib import suppress

import pandas as pd
from PIL import ExifTags

from storage.collection.samples import read_image_file
from storage.fs.paths import StoragePath
from storage.images import open_image

LONGEST_GAP = pd.Timedelta(seconds=60)
LONGEST_USUAL_BURST = 50
# Many tables give only the day, which says nothing of bursts.
TIME_OF_DAY = r"\d:\d\d"


def parse_times(texts: pd.Series) -> pd.Series:
    """Read times as ISO 8601 or EXIF writes them. Any other text gives no time."""
    dashed = texts.str.replace(r"^(\d{4})[:/](\d\d)[:/]", r"\1-\2-", regex=True)
    times = pd.to_datetime(
        dashed.where(dashed.str.contains(TIME_OF_DAY)), format="ISO8601", errors="coerce", utc=True
    )
    return times.dt.as_unit("s")


def notes_on_times(table: pd.DataFrame) -> tuple[str, ...]:
    """Point out times that give no bursts. A date such as 01/02/2024 could be read in two ways, so it is not read."""
    if "time" not in table:
        return ()
    written = table["time"][(table["time"] != "") & (table["burst"] == "")]
    unread = written[parse_times(written).isna() & ~written.str.fullmatch(r"\d{4}-\d\d-\d\d")]
    if unread.empty:
        return ()
    return (
        f"Times such as {unread.iloc[0]!r} are not read, so they give no bursts. Write 2024-05-31 18:30:00.",
    )


def exif_time(file: StoragePath) -> str:
    """Return when a photograph was taken, with its offset from UTC if the camera noted one; or else nothing."""
    with suppress(Exception):  # the file's fault will be named when it is decoded
        exif = open_image(read_image_file(file)).getexif()
        details = exif.get_ifd(ExifTags.IFD.Exif)
        taken = details.get(ExifTags.Base.DateTimeOriginal) or exif.get(ExifTags.Base.DateTime, "")
        return f"{taken}{details.get(ExifTags.Base.OffsetTimeOriginal, '')}".strip("\0 ")
    return ""


def bursts_from_times(cameras: pd.Series, times: pd.Series) -> pd.Series:
    """Name each frame's burst by its camera and its first time. A frame without either has none."""
    frames = pd.DataFrame({"camera": cameras, "time": parse_times(times)})
    frames = frames[frames["time"].notna() & (frames["camera"] != "")].sort_values(["camera", "time"])
    starts_burst = (frames["camera"] != frames["camera"].shift()) | (frames["time"].diff() > LONGEST_GAP)
    first_times = frames["time"].where(starts_burst).ffill().dt.strftime("%Y-%m-%d %H:%M:%S")
    return (frames["camera"] + " " + first_times.astype(str)).reindex(cameras.index, fill_value="")


def name_bursts(table: pd.DataFrame, groups_are_sites: bool) -> pd.Series:
    """Name each row's burst: by its id, else from the times at its camera, else by its image if that has a box."""
    empty = pd.Series("", table.index)
    cameras = table.get("camera", table["group"] if groups_are_sites else empty)
    ids = table.get("burst", empty)
    # Cameras often number their own sequences, so an id that several use counts only within each.
    bursts = empty
    # A photographer's group already holds their bursts, and an id on many images names a survey or the like.
    has_photographers = not groups_are_sites and (table["group"] != "").any()
    if not has_photographers and (ids != "").any():
        is_shared = (cameras.groupby(ids).transform("nunique") > 1) & (ids != "")
        named = ids.mask(is_shared, cameras + " " + ids)
        if named[named != ""].value_counts().median() <= LONGEST_USUAL_BURST:
            bursts = named
    if "time" in table and (bursts == "").any():
        bursts = bursts.where(bursts != "", bursts_from_times(cameras, table["time"]))
    return bursts.mask((bursts == "") & (table["box"] != ""), table["image"]).astype(str)
