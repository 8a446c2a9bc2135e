"""`longtail evaluate`: top-1 and top-5 error of a model on a collection."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from orchestrator.console import progress_bar, say, show
from orchestrator.loading import load_options
from search_spaces.errors import BadInput, counted
from search_spaces.hashing import digest
from storage.collection.annotations import read_annotations
from storage.collection.loading import check_share
from storage.fs.paths import StoragePath
from trainables.backbones.imagenet import SYNSET, match_labels
from trainables.backbones.timm_backbone import outline
from trainables.inference.model_folder import Classifier, seen_digests
from trainables.inference.streaming import model_folder, open_classifier, stream_scores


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
    known = seen_digests(folder) if (folder := model_folder(model)) else set()
    table = _score(classifier, table.assign(target=targets), reading.root, known)
    scored, excluded = table[table["reason"] == ""], table.loc[table["reason"] != "", ["image", "reason"]]
    check_share(table, reading.root, source.max_excluded if len(scored) else 0)
    for image, reason in excluded.itertuples(index=False):
        say(f"Left out {image}: {reason}")
    if seen := int(scored["seen"].sum()):
        others = scored[~scored["seen"]]
        say(
            f"Warning: the model was trained or chosen on {seen:,} of these images, so the error is too low."
            + (f" Without them, {_describe(others)}." if len(others) else "")
        )
    if as_json:
        more = {"seen": seen, "excluded": excluded.to_dict("records")}
        show(json.dumps({"images": len(scored)} | _errors(scored) | more))
    else:
        show(_describe(scored))


def _score(classifier: Classifier, table: pd.DataFrame, root: StoragePath, known: set[str]) -> pd.DataFrame:
    """Add each image's `rank` of its true class or its `reason` to have none, and whether it was `seen`."""
    files, seen, rows = [root / image for image in table["image"]], set(), []

    def read(file: StoragePath) -> bytes:
        data = file.read()
        if known and digest(data) in known:
            seen.add(file.url)
        return data

    with progress_bar("Scoring images") as progress:
        for target, scores in zip(table["target"], stream_scores(classifier, files, read), strict=True):
            if isinstance(scores, str):
                rows.append((-1, scores))
            else:
                rows.append((int(np.flatnonzero(np.argsort(-scores, kind="stable") == target)[0]), ""))
            progress(len(rows), len(table))
    return table.assign(
        rank=[rank for rank, _ in rows],
        reason=[reason for _, reason in rows],
        seen=[file.url in seen for file in files],
    )


def _errors(scored: pd.DataFrame) -> dict[str, float]:
    return {f"top{top}_error": 100 * int((scored["rank"] >= top).sum()) / len(scored) for top in (1, 5)}


def _describe(scored: pd.DataFrame) -> str:
    errors = "top-1 error {top1_error:.2f}%, top-5 error {top5_error:.2f}%".format(**_errors(scored))
    return f"{counted(len(scored), 'image')}: {errors}"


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
