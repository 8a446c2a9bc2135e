"""The tables that Wildlife Insights, iNaturalist, EcoTaxa, Timelapse and the Macaulay Library export."""

import posixpath
import re
from dataclasses import replace

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.columns import images_root, take_columns
from storage.collection.readers.group_columns import given_groups
from storage.collection.readers.listing import list_images
from storage.collection.readers.locating import holds_images
from storage.collection.readers.sheets import header_key, only_pictures, read_sheet
from storage.collection.readers.table import RANKS, Annotations
from storage.collection.samples import EMPTY_FRAME, MACHINE_LABEL
from storage.fs.paths import StoragePath

NOT_IDENTIFIED = ["No CV Result", "Unknown", "NA"]


CATALOG_HEADER = "mlcatalognumber"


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


def read_macaulay(sheet: pd.DataFrame, path: StoragePath, source: Source) -> Annotations:
    """Keep the photographs, and find each one's file under the images' root."""
    headers = {header_key(header): header for header in sheet.columns}

    def columns_for(role: str, *usual: str) -> list[str]:
        named = getattr(source.columns, role)
        if named and named != "none" and header_key(named) not in headers:
            raise BadInput(f"{path} has no column {named!r}, which collection.columns.{role} names.")
        wanted = (header_key(named),) if named else usual
        return [headers[name] for name in wanted if name in headers]

    numbers = columns_for("image", CATALOG_HEADER)
    labels = columns_for("label", "parentspecies", "commonname", "scientificname", "species")
    if not (numbers and labels):
        raise BadInput(f"{path} is not a Macaulay Library export: it needs ML Catalog Number and a species.")
    others: dict[str, int] = {}
    if "format" in headers:
        pictures, others = only_pictures(sheet[headers["format"]], {"photo"})
        sheet = sheet[pictures]
    label = sheet[labels[0]].str.strip()
    for fallback in labels[1:]:
        label = label.where(label != "", sheet[fallback].str.strip())
    root = StoragePath(source.images_root) if source.images_root else path.parent
    files = {_catalog_number(posixpath.basename(name)): name for name in reversed(list_images(root))}
    images = [files.get(number, f"{number}.jpg") for number in map(_catalog_number, sheet[numbers[0]])]
    groups = given_groups(sheet, path, source, headers.get("recordist"))
    table = pd.DataFrame({"image": images, "label": label, **groups.texts})
    columns = {"image": numbers[0], "label": ", else ".join(labels)}
    columns |= {"group": groups.header} if groups.header else {}
    return Annotations(table, root, "a Macaulay Library export", columns, rows_left_out=others)


def _catalog_number(name: str) -> str:
    """Take the number from `ML123.jpg` or `123`, but not from a spreadsheet's `1.23E+8`."""
    match = re.match(r"(?i)\s*(?:ML)?(\d+)(?!\w|[.,]\d+E)", name)
    return match[1] if match else name
