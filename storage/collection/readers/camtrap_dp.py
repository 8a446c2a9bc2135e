"""A Camtrap DP package: `media.csv` has the files, `observations.csv` the species, `deployments.csv` the sites."""

import numpy as np
import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.bursts import parse_times
from storage.collection.readers.sheets import header_key, read_sheet
from storage.collection.readers.table import RANKS, Annotations, refuse_repeated_ids
from storage.collection.samples import EMPTY_FRAME, MACHINE_LABEL, PERSON_OR_VEHICLE, box_text
from storage.fs.paths import StoragePath

BOX_COLUMNS = ["bboxX", "bboxY", "bboxWidth", "bboxHeight"]
REQUIRED = {
    "media": ["mediaID", "deploymentID", "filePath"],
    "observations": ["observationType", "scientificName"],
    "deployments": ["deploymentID"],
}
OPTIONAL = {
    "media": ["timestamp", "fileMediatype", "eventID", "captureMethod"],
    "observations": [
        "mediaID",
        "deploymentID",
        "eventID",
        "eventStart",
        "eventEnd",
        "classificationMethod",
        *BOX_COLUMNS,
    ],
    "deployments": ["locationID", "locationName"],
}
# What the format called some things before its version 1.0
EARLIER_HEADERS = {"sequenceid": "eventid", "multimediaid": "mediaid"}
EARLIER_NAMES = {"media": "multimedia"}
REASON_BY_TYPE = {"blank": EMPTY_FRAME, "human": PERSON_OR_VEHICLE, "vehicle": PERSON_OR_VEHICLE}


def read_camtrap_dp(path: StoragePath, source: Source) -> Annotations:
    """Give each image its own observations, or else those of its event. A machine's labels are left out."""
    folder = path.folder()
    media, observations, deployments = (_read_table(folder, name) for name in REQUIRED)
    refuse_repeated_ids(media["mediaID"], "media ids", folder / "media.csv")
    refuse_repeated_ids(deployments["deploymentID"], "deployment ids", folder / "deployments.csv")
    is_image = media["fileMediatype"].str.startswith("image") | (media["fileMediatype"] == "")
    others = {} if is_image.all() else {"of media that are not images": int((~is_image).sum())}
    media = media[is_image]

    seen = _observations_of_media(media, observations)
    if seen.empty and len(observations) and len(media):
        raise BadInput(
            f"No observation in {folder} can be matched to an image: by mediaID, by eventID, or by eventStart and "
            "eventEnd at its deployment. If the package is older than Camtrap DP 1.0, export it again."
        )
    rows = media.merge(seen, on="mediaID", how="left", suffixes=("", " observed")).fillna("")
    sites = deployments["locationID"].where(deployments["locationID"] != "", deployments["locationName"])
    site_of = dict(zip(deployments["deploymentID"], sites, strict=True))
    table = pd.DataFrame(
        {
            "image": rows["filePath"],
            "label": rows["scientificName"],
            "group": rows["deploymentID"].map(lambda deployment: site_of.get(deployment) or deployment),
            "box": _boxes(rows, folder / "observations.csv"),
            "burst": rows["eventID observed"],
            "time": rows["timestamp"],
            "camera": rows["deploymentID"],
            "media_id": rows["mediaID"],
            "reason": rows["reason"],
        }
    )
    columns = {"image": "filePath", "label": "scientificName", "group": "locationID"}
    return Annotations(
        table.join(_ranks(table["label"], folder)),
        folder,
        "a Camtrap DP package",
        columns,
        rows_left_out=others,
    )


def _files_of(folder: StoragePath, name: str) -> list[StoragePath]:
    """Find a table where the package says that it is. It may be in several files."""
    resources = ((folder / "datapackage.json").read_json("repair it") or {}).get("resources", [])
    names = (name, EARLIER_NAMES.get(name, name))
    paths = next((resource.get("path") for resource in resources if resource.get("name") in names), None)
    paths = paths or next(
        (f"{each}.csv" for each in names if (folder / f"{each}.csv").exists()), f"{name}.csv"
    )
    return [folder / path for path in ([paths] if isinstance(paths, str) else paths)]


def _read_table(folder: StoragePath, name: str) -> pd.DataFrame:
    header_of = {header_key(header): header for header in REQUIRED[name] + OPTIONAL[name]}
    sheets = []
    for file in _files_of(folder, name):
        if not file.is_file():
            raise BadInput(f"There is no file {file}, which a Camtrap DP package needs for its {name}.")
        sheet = read_sheet(file, lambda cells: len(header_of.keys() & set(map(header_key, cells))))
        keys = set(map(header_key, sheet.columns))
        earlier = {
            old: header_of[new]
            for old, new in EARLIER_HEADERS.items()
            if new in header_of and new not in keys
        }
        sheets.append(
            sheet.rename(
                columns={header: (header_of | earlier).get(header_key(header), header) for header in sheet}
            )
        )
    sheet = pd.concat(sheets, ignore_index=True).fillna("")
    if missing := [header for header in REQUIRED[name] if header not in sheet]:
        raise BadInput(f"{file} has no column {', '.join(missing)}, which Camtrap DP 1.0 requires.")
    sheet = sheet.reindex(columns=list(header_of.values()), fill_value="")
    # The standard counts these as missing values.
    sheet = pd.DataFrame(
        {header: column.str.strip().replace(["NA", "NaN", "nan"], "") for header, column in sheet.items()}
    )
    return sheet[(sheet != "").any(axis=1)]


def _observations_of_media(media: pd.DataFrame, observations: pd.DataFrame) -> pd.DataFrame:
    """List each image's observations of the best kind that it has: a person's before a machine's, its own first."""
    own = observations[observations["mediaID"] != ""]
    of_events = _spread_over_media(observations[observations["mediaID"] == ""], media)
    seen = pd.concat([own.assign(of_event=False), of_events.assign(of_event=True)], ignore_index=True)
    is_machines = seen["classificationMethod"] == "machine"
    preference = 4 * (seen["observationType"] == "unclassified") + 2 * is_machines + seen["of_event"]
    seen["reason"] = seen["observationType"].map(REASON_BY_TYPE).fillna("").mask(is_machines, MACHINE_LABEL)
    seen = seen[preference == preference.groupby(seen["mediaID"]).transform("min")]
    # Two observations of one species, such as a male and a female, are one label.
    return seen.drop_duplicates(["mediaID", "scientificName", "reason", *BOX_COLUMNS])


def _spread_over_media(events: pd.DataFrame, media: pd.DataFrame) -> pd.DataFrame:
    """Repeat each event's observations for its images: those with its id, or else those taken during it."""
    events = events.drop(columns="mediaID")
    if (media["eventID"] != "").any():
        return events.merge(media.loc[media["eventID"] != "", ["mediaID", "eventID"]], on="eventID")
    spans = events[["deploymentID", "eventStart", "eventEnd"]].drop_duplicates()
    spans = spans.assign(start=parse_times(spans["eventStart"]), end=parse_times(spans["eventEnd"])).dropna()
    taken = (
        media[["mediaID", "deploymentID", "captureMethod"]]
        .assign(time=parse_times(media["timestamp"]))
        .dropna()
    )
    if spans.empty or taken.empty:
        return events.iloc[:0].assign(mediaID="")
    taken = taken.sort_values("time")
    # Events may lie inside one another, as a timer's frame does in an animal's visit. The shortest is written last.
    spans = spans.assign(length=spans["end"] - spans["start"]).sort_values(
        ["length", "start"], ascending=[False, True]
    )
    parts = []
    for deployment, frames in taken.groupby("deploymentID"):
        own = spans[spans["deploymentID"] == deployment]
        firsts = frames["time"].searchsorted(own["start"], "left")
        ends = frames["time"].searchsorted(own["end"], "right")
        is_timed = (frames["captureMethod"].map(header_key) == "timelapse").to_numpy()
        span_of = np.full(len(frames), -1)
        for span, (first, end) in enumerate(zip(firsts, ends, strict=True)):
            # Within one second, a timer's event is not that of a frame which an animal triggered.
            is_timers = is_timed[first:end].any() and own["length"].iloc[span] == pd.Timedelta(0)
            span_of[first:end][is_timed[first:end] | (span_of[first:end] < 0) | (not is_timers)] = span
        matched = own.iloc[span_of[span_of >= 0]][["deploymentID", "eventStart", "eventEnd"]]
        parts.append(matched.assign(mediaID=frames["mediaID"].to_numpy()[span_of >= 0]))
    during = pd.concat(parts)
    return events.merge(during, on=["deploymentID", "eventStart", "eventEnd"])


def _boxes(rows: pd.DataFrame, file: StoragePath) -> list[str]:
    try:
        return [
            box_text(map(float, box)) if all(box) else "" for box in rows[BOX_COLUMNS].itertuples(index=False)
        ]
    except ValueError as error:
        raise BadInput(f"{file}: a box is not four numbers ({error}).") from None


def _ranks(labels: pd.Series, folder: StoragePath) -> pd.DataFrame:
    """Take the ranks that the package lists. A species' genus is the first word of its name."""
    taxa = ((folder / "datapackage.json").read_json("repair it") or {}).get("taxonomic", [])
    ranks_of = {}
    for taxon in taxa:
        name = taxon.get("scientificName", "")
        genus = (
            {"genus": name.partition(" ")[0]}
            if taxon.get("taxonRank") in ("genus", "species", "subspecies")
            else {}
        )
        ranks_of[name] = genus | {rank: taxon[rank] for rank in RANKS if taxon.get(rank)}
    return pd.DataFrame([ranks_of.get(label, {}) for label in labels], index=labels.index).fillna("")
