"""The review page for a file of predictions: a sample of those that triage accepted, and all the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from orchestrator.analysis.triage.counts import draw_sample, in_random_order
from orchestrator.curation.decisions import disputed_items, read_decisions
from orchestrator.curation.review_folder import ReviewFolder, list_with_origins
from orchestrator.curation.review_page import MOST_ITEMS, Review, ReviewItem
from orchestrator.prediction.predictions_file import PredictionsFile, split_candidates
from search_spaces.errors import BadInput
from storage.collection.disagreements import find_disagreements
from storage.collection.origins import remember_origins
from storage.fs.paths import AnyPath, as_texts, resolve_path
from storage.runtime import ACCEPT, UNKNOWN
from storage.workspace.layout import Workspace
from trainables.inference.model import TrainedModel
from trainables.inference.origin import NO_ORIGIN

DEFAULT_SAMPLE = 100
LIST_FILE = "to-review.csv"


@dataclass(frozen=True, kw_only=True)
class ReviewOutcome:
    """The page has the `disputed` images, the `sampled` ones, and then those `to_review`. It has room for `shown`."""

    images: int
    disputed: int
    sampled: int
    to_review: int
    shown: int
    page: str


def review_predictions(
    predictions: AnyPath,
    output: AnyPath,
    *,
    sample: int = DEFAULT_SAMPLE,
    corrections: AnyPath | Sequence[AnyPath] = (),
    images: AnyPath | None = None,
    model: AnyPath | None = None,
    workspace: AnyPath | None = None,
    force: bool = False,
) -> ReviewOutcome:
    """Write the page. Unless they are given, the images' folder and the model are those that `predict` had."""
    if sample < 0:
        raise BadInput(f"The sample is at least 0, not {sample}.")
    files = [resolve_path(file) for file in as_texts(corrections)]
    folder = ReviewFolder(str(output), [LIST_FILE], [resolve_path(predictions), *files], force)
    predicted = PredictionsFile(predictions, images)
    table = predicted.table.assign(url=predicted.whole_paths(predicted.table["sample"]))
    classes = sorted({*table["predicted"], *table["predicted_2"]} - {""})
    origin = NO_ORIGIN
    if model := model or predicted.model:
        trained = TrainedModel(str(model))
        classes = trained.classes
        origin = trained.origin(workspace)

    decisions = read_decisions(table, predicted.root, files)
    disputed = find_disagreements(decisions)
    is_open = ~table["sample"].isin([decision.image for decision in decisions]) & ~table["url"].isin(
        origin.dropped
    )
    is_accepted = table["stratum"] == ACCEPT
    sampled = draw_sample(table[is_accepted], sample).loc[lambda rows: is_open[rows.index]]
    # In a random order, so that a review which is left unfinished is still a fair sample.
    shown = pd.concat([sampled, in_random_order(table[~is_accepted & is_open])])
    items = disputed_items(disputed, dict(zip(table["sample"], table["url"], strict=True)).__getitem__)
    items += map(
        _item,
        shown[:MOST_ITEMS].to_dict("records"),
        split_candidates(shown["candidates"][:MOST_ITEMS], classes),
    )

    origins = predicted.origins().loc[shown.index].set_axis(predicted.whole_paths(shown["image"]))
    origins = origins[~origins.index.duplicated()]
    if origin.workspace:
        remember_origins(origins.reset_index(), Workspace.open(origin.workspace).origins)
    review = Review(
        kind="review",
        items=items,
        classes=sorted({*classes, *(name for item in items for name in item.candidates)}),
        examples=origin.examples,
        origins=origins,
        left_out=max(0, len(shown) - MOST_ITEMS),
    )
    rows = [(item.image, item.suggested, item.reason) for item in items]
    folder.write({LIST_FILE: list_with_origins(rows, origins)}, review)
    return ReviewOutcome(
        images=len(table),
        disputed=len(disputed),
        sampled=len(sampled),
        to_review=len(shown) - len(sampled),
        shown=len(items),
        page=str(folder.page),
    )


def _item(row: dict[str, str], candidates: tuple[str, ...]) -> ReviewItem:
    reason = {
        ACCEPT: "It was drawn at random from the sure predictions, to measure how often they are right.",
        UNKNOWN: "It is like no known class.",
    }.get(row["stratum"], "The model is not sure enough to accept it.")
    if row["taxon"]:
        reason += f" It is sure of the {row['rank']}: {row['taxon']}."
    is_unknown = row["stratum"] == UNKNOWN
    return ReviewItem(
        image=row["url"],
        url=row["url"],
        suggested="" if is_unknown else row["predicted"],
        candidates=tuple(dict.fromkeys(filter(None, [row["predicted"], *candidates, row["predicted_2"]]))),
        reason=reason,
        group=f"burst {row['burst']}" if row["burst"] else f"{is_unknown} {row['predicted']}",
    )
