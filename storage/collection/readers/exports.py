"""The tables that Wildlife Insights, iNaturalist, EcoTaxa and Timelapse export."""

import posixpath
from dataclasses import replace

import pandas as pd

from search_spaces.config.study import Source
from storage.collection.readers.columns import images_root, take_columns
from storage.collection.readers.locating import holds_images
from storage.collection.readers.sheets import header_key, read_sheet
from storage.collection.readers.table import RANKS, Annotations
from storage.collection.samples import EMPTY_FRAME, MACHINE_LABEL
from storage.fs.paths import StoragePath

NOT_IDENTIFIED = ["No CV Result", "Unknown", "NA"]


def _headers_by_key(sheet: pd.DataFrame) -> dict[str, str]:
    return {header_key(header): header for header in sheet.columns}


def read_inaturalist(sheet: pd.DataFrame, path: StoragePath, source: Source) -> Annotations:
    """Take `image_url`, since `url` is the observation's web page."""
    header = _headers_by_key(sheet)
    known = {
        "image": header["imageurl"],
        "label": header["scientificname"],
        "group": header.get("userlogin") or header.get("userid"),
    }
    ranks = {header[f"taxon{rank}name"]: rank for rank in RANKS if f"taxon{rank}name" in header}
    return take_columns(sheet.rename(columns=ranks), path, source, "an iNaturalist export", known)


def read_ecotaxa(sheet: pd.DataFrame, path: StoragePath, source: Source) -> Annotations:
    """Pass over the row of types under the header."""
    header = _headers_by_key(sheet)
    known = {"image": header["imgfilename"], "label": header["objectannotationcategory"]}
    rows = sheet[sheet[known["image"]].str.strip() != "[t]"].reset_index(drop=True)
    return take_columns(rows, path, source, "an EcoTaxa export", known)


def read_wildlife_insights(sheet: pd.DataFrame, path: StoragePath, source: Source) -> Annotations:
    """Label by genus and species, or else by the lowest rank given. `class` is a rank, and `location` a link."""
    header = _headers_by_key(sheet)

    def column(key: str) -> pd.Series:
        return sheet[header[key]].str.strip() if key in header else pd.Series("", sheet.index)

    ranks = {rank: column(rank).replace(NOT_IDENTIFIED, "") for rank in (*RANKS, "species")}
    label = (ranks["genus"] + " " + ranks["species"]).str.strip().where(ranks["genus"] != "", "")
    for rank in reversed(RANKS):
        label = label.where(label != "", ranks[rank])
    is_marked_blank = column("isblank").str.lower().isin(["1", "true"]) | (column("commonname") == "Blank")
    is_blank = is_marked_blank & (label == "")
    is_machines = column("identifiedby").str.casefold() == "computer vision"
    reason = pd.Series("", sheet.index).mask(is_machines, MACHINE_LABEL).mask(is_blank, EMPTY_FRAME)
    place = _places(column("deploymentid"), path.parent / "deployments.csv")
    derived = {
        "file": _downloaded_files(
            column("location"), column("filename"), column("deploymentid"), images_root(path, source)
        ),
        "genus and species": label,
        "location of the deployment": place,
        "longtail_reason": reason if not source.columns.label else "",
        **{header[rank]: ranks[rank] for rank in RANKS if rank in header},
    }
    known = {
        "image": "file",
        "label": "genus and species",
        "group": "location of the deployment",
        "split": None,
    }
    return take_columns(sheet.assign(**derived), path, source, "a Wildlife Insights export", known)


def _places(deployments: pd.Series, file: StoragePath) -> pd.Series:
    """Name each deployment's place, since one camera site is often deployed many times."""
    if not file.is_file():
        return deployments
    table = read_sheet(file, lambda cells: "deploymentid" in map(header_key, cells)).rename(
        columns=header_key
    )
    if not {"deploymentid", "placename"} <= set(table.columns):
        return deployments
    places = dict(zip(table["deploymentid"].str.strip(), table["placename"].str.strip(), strict=True))
    return deployments.map(lambda deployment: places.get(deployment) or deployment)


def _downloaded_files(
    links: pd.Series, names: pd.Series, deployments: pd.Series, root: StoragePath
) -> pd.Series:
    """Prefer copies on disk to the links. A camera's own file names serve only if no two images share one."""
    choices = [links.str.replace(r".*/(?=[^/]*/[^/]*$)", "", regex=True), deployments + "/" + names]
    choices += [
        files for files in (links.map(posixpath.basename), names) if files.nunique() == links.nunique()
    ]
    return next((files for files in choices if holds_images(files, root)), links)


def read_timelapse(sheet: pd.DataFrame, path: StoragePath, source: Source) -> Annotations:
    """Join `RelativePath` and `File`. Without a column of sites, each first folder is one, unless it is a class."""
    header = _headers_by_key(sheet)
    folders = sheet[header["relativepath"]].str.strip().str.replace("\\", "/", regex=False).str.strip("/")
    names = sheet[header["file"]].str.strip()
    # Some tables repeat the file's name in its path.
    is_whole = pd.Series([posixpath.basename(folder) for folder in folders], sheet.index) == names
    files = folders.where(is_whole, (folders + "/" + names).str.lstrip("/")).where(names != "", "")
    image = "RelativePath and File"
    annotations = take_columns(
        sheet.assign(**{image: files}), path, source, "a Timelapse table", {"image": image}
    )
    table = annotations.table.assign(camera=folders)
    sites = folders.str.partition("/")[0] if len(folders) else folders
    has_own_groups = source.columns.group or "group" in annotations.columns
    if has_own_groups or "label" not in table or sites.groupby(table["label"]).nunique().max() < 2:
        return replace(annotations, table=table)
    columns = annotations.columns | {"group": "the site's folder in RelativePath"}
    return replace(annotations, table=table.assign(group=sites), columns=columns)
