"""Collections and studies that a program holds as DataFrames and dicts, in the forms that all else reads."""

import io
import json
import os
import posixpath
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from PIL import Image

from orchestrator.planning.loading import Overrides, default_workspace, override_values, study_of_text
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from search_spaces.hashing import digest
from storage.collection.readers.listing import is_image_name
from storage.collection.readers.locating import sample_of
from storage.fs.paths import AnyPath, StoragePath, resolve_path
from storage.fs.tables import write_parquet
from storage.runtime import NotImages, UnusableImage, image_of_array, list_of_images
from storage.workspace.layout import Workspace
from storage.workspace.study_folder import StudyFolder

CollectionLike: TypeAlias = AnyPath | pd.DataFrame
MANIFEST = "dataframe.parquet"
IMAGES_FOLDER = "dataframe-images"


def write_manifest(table: pd.DataFrame, folder: StoragePath, name: str = MANIFEST) -> str:
    """Write a table as text, and return its file. Paths that start from the current folder are given in full."""
    if table.empty:
        raise BadInput("The collection's DataFrame has no rows.")
    if any(table.index.names):
        table = table.reset_index(drop=bool(set(table.index.names) & set(table.columns)))
    if not table.columns.is_unique:
        raise BadInput("The collection's DataFrame has two columns of one name.")
    texts = {str(column): _as_text(values, folder) for column, values in table.reset_index(drop=True).items()}
    write_parquet(folder / name, pd.DataFrame(texts))
    return (folder / name).url


def _as_text(values: pd.Series, folder: StoragePath) -> pd.Series:
    if values.dtype == object:
        values = values.map(lambda value: _stored(value, folder), na_action="ignore")
    # Whole numbers beside a missing one are floats in pandas, and the class 1 must not become 1.0.
    texts = values.astype(object).convert_dtypes().astype("string").fillna("").astype(str)
    if not any(map(os.path.isfile, filter(_is_image_path, sample_of(texts)))):
        return texts
    return texts.map(lambda text: text and resolve_path(text))


def _is_image_path(text: str) -> bool:
    return is_image_name(posixpath.basename(text))


def _stored(value: Any, folder: StoragePath) -> Any:
    """Put an image that is held in memory into a file, without loss, and return its path."""
    if isinstance(value, np.ndarray) and value.ndim > 1:
        try:
            (pixels,) = list_of_images(value)
            value = image_of_array(np.asarray(pixels), is_deep=False)
        except (NotImages, UnusableImage, ValueError) as problem:
            raise BadInput(f"A cell of the DataFrame is not one image: {problem}") from None
    if isinstance(value, Image.Image):
        encoded = io.BytesIO()
        value.save(encoded, "TIFF" if value.mode in ("I", "F", "CMYK") else "PNG", exif=value.getexif())
        value = encoded.getvalue()
    if isinstance(value, bytes):
        file = folder / IMAGES_FOLDER / f"{digest(value)}.png"
        if not file.exists():
            file.write(value)
        return file.url
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_file(
    collection: CollectionLike, workspace: AnyPath | None, overrides: Overrides
) -> tuple[AnyPath, AnyPath | None]:
    """Keep a DataFrame in the workspace of `fit` and `audit`. Return the collection's path, and that workspace."""
    if not isinstance(collection, pd.DataFrame):
        return checked_path(collection), workspace
    usual = default_workspace(f"fit-{_folder_name(collection)}dataframe")
    chosen = workspace or override_values(overrides).get("workspace") or usual
    opened = Workspace.open(resolve_path(chosen), create=True)
    return write_manifest(collection, opened.path), opened.path.url


def checked_path(collection: Any) -> AnyPath:
    """Refuse a collection that is neither a path nor a DataFrame."""
    if not isinstance(collection, str | os.PathLike):
        raise BadInput(f"A collection is a path or a DataFrame, not {type(collection).__name__}.")
    return collection


def _folder_name(table: pd.DataFrame) -> str:
    """Name the folder that holds the table's images, so that two collections do not share a workspace."""
    for _, values in table.reset_index(allow_duplicates=True).items():
        paths = [os.fspath(value) for value in values if isinstance(value, str | os.PathLike)]
        if paths and _is_image_path(paths[0]):
            shared = posixpath.commonpath(
                [posixpath.dirname(resolve_path(path)).lstrip("/") for path in paths]
            )
            return f"{posixpath.basename(shared)}-"
    return ""


def study_of_dict(keys: Mapping[str, Any], workspace: AnyPath | None, overrides: Overrides) -> Study:
    """Check a dict as a study file in the current folder. A DataFrame as its `collection` is kept in its workspace."""
    file = StoragePath(resolve_path("study.yaml"))

    def load(document: Mapping[str, Any]) -> Study:
        study = study_of_text(
            json.dumps(document, default=_plain, ensure_ascii=False), file, "the study", workspace, overrides
        )
        study = replace(study, location="")
        return replace(study, file=StudyFolder.of(study).study_as_run.url)

    section = keys.get("collection")
    section = section if isinstance(section, Mapping) else {"path": section}
    if not isinstance(table := section.get("path"), pd.DataFrame):
        return load(keys)
    opened = Workspace.open(
        load({**keys, "collection": {**section, "path": MANIFEST}}).workspace, create=True
    )
    # Named by its contents, since another study in the workspace may have another DataFrame.
    written = StoragePath(write_manifest(table, opened.path, f".{uuid.uuid4().hex}.parquet"))
    manifest = opened.path / f"dataframe-{digest(written.read())[:12]}.parquet"
    written.move_to(manifest)
    return load({**keys, "collection": {**section, "path": manifest.url}})


def _plain(value: Any) -> Any:
    """Turn what a program might put into a study into what a file can hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise BadInput(f"A study holds text, numbers, lists and dicts, not {type(value).__name__}.")
