"""Bursts: the frames that one camera took in quick succession. They are near copies of one another."""

from contextlib import suppress

import pandas as pd
from PIL import ExifTags, Image

from search_spaces.related.implied import LONGEST_GAP_SECONDS
from storage.collection.samples import BOX_MARK, read_image_file
from storage.fs.paths import StoragePath
from storage.fs.tables import may_contain
from storage.runtime import open_image

LONGEST_GAP = pd.Timedelta(seconds=LONGEST_GAP_SECONDS)
LONGEST_USUAL_BURST = 50
# Many tables give only the day, which says nothing of bursts.
TIME_OF_DAY = r"\d:\d\d"
MONTH_FIRST = r"\d\d?[-/.](?:1[3-9]|[23]\d)[-/.]"
DAY_FIRST = r"(?:1[3-9]|[23]\d)[-/.]"
ZONE = r"(?:Z|[+-]\d\d:?\d\d)$"
FRAMES_ASKED_FOR_EXIF = 20
TIME_ALONE = r"\s*\d\d?:\d\d[\d:.]*\s*([AaPp][Mm])?$"


def parse_times(texts: pd.Series, month_first: bool = False) -> pd.Series:
    """Read times as ISO 8601, EXIF or people write them. A text without a day and a time of day gives none."""
    dashed = texts.str.replace(r"^(\d{4})[:/](\d\d)[:/]", r"\1-\2-", regex=True)
    written = dashed.where(dashed.str.contains(TIME_OF_DAY) & ~dashed.str.match(TIME_ALONE))
    times = pd.to_datetime(written, format="ISO8601", errors="coerce", utc=True).dt.as_unit("s")
    typed = written[times.isna()].dropna()
    return times.fillna(_parse_typed_times(typed, month_first)) if len(typed) else times


def _parse_typed_times(texts: pd.Series, month_first: bool) -> pd.Series:
    """Read 01/02/2024 in one way for the whole table: day first, unless some date can only be month first."""
    is_month_first = month_first or texts.str.match(MONTH_FIRST).any()
    times = pd.to_datetime(texts, format="mixed", dayfirst=not is_month_first, errors="coerce", utc=True)
    return times.dt.as_unit("s")


def unclear_date(texts: pd.Series) -> str | None:
    """Return a date such as 01/02/2024 from a table in which none shows whether the day or the month comes first."""
    typed = texts[texts.str.match(r"\d\d?[-/]\d\d?[-/]\d{2,4}\b.*" + TIME_OF_DAY)]
    if typed.empty or typed.str.match(f"{MONTH_FIRST}|{DAY_FIRST}").any():
        return None
    parts = typed.str.extract(r"(\d+)[-/](\d+)").astype(int)
    return next(iter(typed[parts[0] != parts[1]]), None)


def describe_unclear_date(example: str) -> str:
    """Name the cause, and the way out."""
    return (
        f"Dates such as {example!r} could have the day or the month first, and the images' EXIF does not say which. "
        "Write them as 2024-05-31 18:30:00."
    )


def with_dates_settled(texts: pd.Series, images: pd.Series, root: StoragePath) -> pd.Series:
    """Where a table does not show whether the day or the month comes first, let its images' EXIF decide."""
    if root.on_the_web or not unclear_date(texts):
        return texts
    readings = [parse_times(texts, month_first) for month_first in (False, True)]
    telling = texts.index[readings[0].notna() & (readings[0] != readings[1])]
    rows = telling[:: len(telling) // FRAMES_ASKED_FOR_EXIF + 1]
    files = [root / image.partition(BOX_MARK)[0] for image in images[rows]]
    taken = parse_times(pd.Series(list(map(exif_time, files)), rows, dtype=str))
    day_first, month_first = (
        ((times[rows] - taken).abs() <= pd.Timedelta(days=1)).sum() for times in readings
    )
    if min(day_first, month_first) or not (day_first or month_first):
        return texts
    times = parse_times(texts.str.replace(ZONE, "", regex=True), month_first=bool(month_first))
    settled = times.dt.strftime("%Y-%m-%d %H:%M:%S") + texts.str.extract(f"({ZONE})")[0].fillna("")
    return texts.mask(times.notna(), settled)


def notes_on_times(table: pd.DataFrame) -> tuple[str, ...]:
    """Point out times that give no bursts."""
    if "time" not in table:
        return ()
    written = table["time"][(table["time"] != "") & (table["burst"] == "")]
    unread = written[parse_times(written).isna() & ~written.str.fullmatch(r"\d+[-/.]\d+[-/.]\d+")]
    if unread.empty:
        return ()
    return (
        f"Times such as {unread.iloc[0]!r} are not read, so they give no bursts. Write 2024-05-31 18:30:00.",
    )


def exif_origin(image: Image.Image) -> tuple[str, str]:
    """Return when a photograph was taken, with any offset from UTC, and by which camera. Either may be empty."""
    with suppress(Exception):  # damaged EXIF does not make a good picture unusable
        exif = image.getexif()
        details = exif.get_ifd(ExifTags.IFD.Exif)
        taken = details.get(ExifTags.Base.DateTimeOriginal) or exif.get(ExifTags.Base.DateTime, "")
        time = f"{taken}{details.get(ExifTags.Base.OffsetTimeOriginal, '')}"
        camera = str(details.get(ExifTags.Base.BodySerialNumber, ""))
        return time.strip("\0 "), camera.strip("\0 ")
    return "", ""


def exif_time(file: StoragePath) -> str:
    """Return when a file's photograph was taken, or else nothing."""
    with suppress(Exception):  # the file's fault will be named when it is decoded
        return exif_origin(open_image(read_image_file(file)))[0]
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
    if may_contain(table["image"], BOX_MARK):
        frames = table["image"].str.rpartition(BOX_MARK)[0]
        bursts = bursts.where(bursts != "", frames)
    return bursts.astype(str)
