"""The review page for a file of predictions: those that triage did not accept."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from orchestrator.curation.review_folder import ReviewFolder
from orchestrator.curation.review_page import MOST_ITEMS, Review, ReviewItem
from orchestrator.prediction.predictor import BOX_COLUMNS
from orchestrator.workflows.predict import recall_inputs
from search_spaces.errors import BadInput
from storage.collection.named_images import read_columns
from storage.collection.origins import origin_folders, recall_origins, remember_origins
from storage.collection.readers.locating import folders_that_hold
from storage.collection.samples import box_text, sample_names
from storage.fs.paths import AnyPath, StoragePath, is_url, resolve_path
from trainables.inference.model import TrainedModel
from trainables.inference.origin import NO_IMAGES
from trainables.inference.triage import ACCEPT, CANDIDATE_SEPARATOR, UNKNOWN

OPTIONAL_COLUMNS = ("decision", "probability", "candidates", "burst", "rank", "taxon", *BOX_COLUMNS)


@dataclass(frozen=True, kw_only=True)
class ReviewOutcome:
    """Of the images `to_review`, a page has room for those `shown`."""

    images: int
    to_review: int
    shown: int
    page: str


def review_predictions(
    predictions: AnyPath,
    output: AnyPath,
    *,
    images: AnyPath | None = None,
    model: AnyPath | None = None,
    workspace: AnyPath | None = None,
    force: bool = False,
) -> ReviewOutcome:
    """Write the page. Unless they are given, the images' folder and the model are those that `predict` had."""
    file = StoragePath(resolve_path(predictions))
    folder = ReviewFolder(str(output), [], [file.url], force)
    table = read_columns(file, ["image", "predicted"], OPTIONAL_COLUMNS)
    if (table["decision"] == "").all():
        raise BadInput(f"{predictions} has no decisions. `longtail predict --triage` writes them.")
    recalled = recall_inputs(file)
    roots = [resolve_path(images)] if images else [*recalled.roots, file.parent.url, resolve_path(".")]
    doubtful = table[table["decision"].str.lower() != ACCEPT]
    urls = _find_images(doubtful["image"], roots, file)
    names = sample_names(urls, _boxes(doubtful, file))
    items = [_item(name, row) for name, (_, row) in zip(names, doubtful.iterrows(), strict=True)]

    classes = sorted({*table["predicted"], *(name for item in items for name in item.candidates)})
    labelled = NO_IMAGES
    if model := model or recalled.model:
        trained = TrainedModel(str(model))
        classes = trained.classes
        origin = trained.origin(workspace)
        labelled = origin.labelled
        if origin.workspace:
            origins = recall_origins(urls, origin_folders()).reset_index()
            remember_origins(origins, origin_folders(StoragePath(origin.workspace)))
    folder.write({}, Review(kind="review", items=items, classes=classes, labelled=labelled))
    return ReviewOutcome(
        images=len(table), to_review=len(items), shown=min(len(items), MOST_ITEMS), page=str(folder.page)
    )


def _find_images(names: pd.Series, roots: Sequence[str], file: StoragePath) -> pd.Series:
    if names.map(is_url).all():
        return names
    for root in map(StoragePath, roots):
        folders = folders_that_hold(names, root)
        if len(folders) == 1:
            return names.map(lambda name, start=(root / folders[0]).url: resolve_path(name, start))
    raise BadInput(
        f"The images of {file}, such as {names.iloc[0]}, were not found. Give their folder with --images."
    )


def _boxes(table: pd.DataFrame, file: StoragePath) -> pd.Series:
    """Name each row's box. A whole frame has none."""
    try:
        boxes = [
            box_text(map(float, shares)) if all(shares) else "" for shares in table[BOX_COLUMNS].to_numpy()
        ]
    except ValueError as error:
        raise BadInput(f"{file}: a box is not four numbers ({error}).") from None
    return pd.Series(boxes, table.index, dtype=str).replace("0,0,1,1", "")


def _item(name: str, row: pd.Series) -> ReviewItem:
    is_unknown = row["decision"].lower() == UNKNOWN
    reason = "It is like no known class." if is_unknown else "The model is not sure enough to accept it."
    if row["taxon"]:
        reason += f" It is sure of the {row['rank']}: {row['taxon']}."
    own_group = name if is_unknown else f"class {row['predicted']}"
    return ReviewItem(
        image=name,
        url=name,
        suggested=row["predicted"],
        candidates=tuple(filter(None, row["candidates"].split(CANDIDATE_SEPARATOR))),
        reason=reason,
        group=f"burst {row['burst']}" if row["burst"] else own_group,
    )
