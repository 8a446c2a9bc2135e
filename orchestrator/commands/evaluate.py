"""`longtail evaluate`: top-1 and top-5 error of a model on a collection."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from orchestrator.console import progress_bar, say, show
from orchestrator.loading import load_options
from search_spaces.errors import BadInput
from storage.annotations import read_annotations
from storage.collection import check_share
from trainables.imagenet import SYNSET, match_labels
from trainables.inference import open_classifier, stream_scores
from trainables.model_folder import Classifier
from trainables.models import outline


def show_errors(
    model: str,
    collection: str,
    resize: int | None,
    crop: int | None,
    part: str | None,
    overrides: Sequence[str],
    as_json: bool,
) -> None:
    """Score each image once, against all of the model's classes. Identical files stay, as benchmarks count them."""
    source = load_options(collection, overrides).collection
    reading = read_annotations(source)
    table = _choose_part(reading.table[reading.table["label"] != ""], part).drop_duplicates(
        ["image", "label"]
    )
    classifier = _with_preprocessing(open_classifier(model), resize, crop)
    labels = table["label"]
    if not labels.isin(classifier.classes).any() and labels.str.isdigit().all():
        # A class number says nothing sure about the class, but a synset in the path does.
        labels = table["image"].str.extract(f"({SYNSET})")[0].fillna(labels)
    targets = labels.map(match_labels(labels.unique(), classifier.classes))
    reasons, ranks = [], []
    with progress_bar("Scoring images") as progress:
        for target, scores in zip(
            targets, stream_scores(classifier, (reading.root / one for one in table["image"])), strict=True
        ):
            reasons.append(scores if isinstance(scores, str) else "")
            if not isinstance(scores, str):
                ranks.append(int(np.flatnonzero(np.argsort(-scores, kind="stable") == target)[0]))
            progress(len(reasons), len(table))
    table = table.assign(reason=reasons)
    check_share(table, reading.root, source.max_excluded if ranks else 0)
    excluded = table.loc[table["reason"] != "", ["image", "reason"]]
    for image, reason in excluded.itertuples(index=False):
        say(f"Left out {image}: {reason}")
    errors = {f"top{top}_error": 100 * sum(rank >= top for rank in ranks) / len(ranks) for top in (1, 5)}
    if as_json:
        show(json.dumps({"images": len(ranks)} | errors | {"excluded": excluded.to_dict("records")}))
    else:
        show(
            f"{len(ranks):,} images: top-1 error {errors['top1_error']:.2f}%, top-5 error {errors['top5_error']:.2f}%"
        )


def _choose_part(table: pd.DataFrame, part: str | None) -> pd.DataFrame:
    if part == "all" or (part is None and "split" not in table):
        return table
    parts = table.get("split", pd.Series("", table.index)).str.lower()
    for name in [part] if part else ["test", "val"]:
        if (chosen := parts.str.startswith(name)).any():
            say(f"Scoring the collection's {name} part. --part chooses another, or all.")
            return table[chosen]
    if part:
        raise BadInput(f"--part {part}: the collection has no such part.")
    return table


def _with_preprocessing(classifier: Classifier, resize: int | None, crop: int | None) -> Classifier:
    network = classifier.network
    size = crop or network.image_size
    if resize and resize < size:
        raise BadInput(f"--resize {resize} is smaller than the crop of {size} pixels. Lower --crop too.")
    # The half pixel keeps size / share from rounding down to one less than --resize.
    network = replace(
        network, image_size=size, eval_crop=size / (resize + 0.5) if resize else network.eval_crop
    )
    if crop:
        outline(network)
    return replace(classifier, network=network)
