"""The paper's four questions, answered in sentences from this study."""

from collections.abc import Callable, Iterator

from orchestrator.reports.blocks import Block, Missing, Text
from orchestrator.reports.findings import Family, Findings
from orchestrator.reports.intervals import Estimate, derive
from orchestrator.reports.laws import ErrorLaw

SAME = "not distinguishable from no change"


def _change(change: Estimate, up: str, down: str) -> str:
    verdict = SAME if not change.differs_from(0) else up if change.value > 0 else down
    return f"{change.text('+.1f', ' points')}: {verdict}"


def _best_fed(family: Family) -> str | None:
    whole = [one for one in family.points if one.settings.dataset.train_on != "tail"] or family.points
    best = max(whole, key=lambda one: (min(one.draw.counts), -len(one.draw.counts), len(one.runs)))
    images = f"{'' if best.flat else 'at least '}{min(best.draw.counts):,}"
    return (
        f"With {images} training images in each of {len(best.draw.counts):,} classes, accuracy is "
        f"{best.accuracy.text(unit='%')}."
    )


def _more_classes(family: Family) -> str | None:
    pairs = [
        (few, many, images)
        for few, images in family.uniform
        for many, same in family.uniform
        if same == images and many > few
    ]
    if not pairs:
        return None
    few, many, images = max(pairs, key=lambda pair: (pair[2], pair[1] / pair[0]))
    before, after = family.uniform[few, images].accuracy, family.uniform[many, images].accuracy
    return (
        f"At {images:,} images per class, going from {few:,} to {many:,} classes takes error from "
        f"{100 - before.value:.1f}% to {100 - after.value:.1f}%, "
        f"{_change(before - after, 'a real cost', 'a real gain')}."
    )


def _more_images(family: Family) -> str | None:
    curves = {classes: curve for classes, curve in family.curves.items() if len(curve) > 1}
    if not curves:
        return None
    classes, curve = max(curves.items(), key=lambda item: (max(item[1]) / min(item[1]), item[0]))
    factor = derive(lambda rows: 10 ** -rows[0], [ErrorLaw.of(curve).slope])
    verdict = "" if factor.differs_from(1) else f": {SAME}"
    reach = (
        " The range is under tenfold, so this is an extrapolation." if max(curve) < 10 * min(curve) else ""
    )
    return (
        f"Ten times the images divide error by {factor.text('.2f')}{verdict}. Fitted on {classes:,} classes, "
        f"from {min(curve):,} to {max(curve):,} images each.{reach}"
    )


def _head_helps(family: Family) -> str | None:
    runs = [run for run in family.series() if len(run) > 1]
    for run in sorted(
        runs, key=lambda run: (run[-1].head_images / run[0].head_images, run[0].classes), reverse=True
    ):
        first, last = run[0], run[-1]
        found = [
            row.pooled.estimate(metric, row.head)
            for metric in ("tail_accuracy", "tail_isolated_accuracy")
            for row in (first, last)
        ]
        before, after, alone_before, alone_after = found
        if before and after and alone_before and alone_after:
            return (
                f"As {first.head:,} head classes go from {first.head_images:,} to {last.head_images:,} "
                "images, accuracy "
                f"on the {first.classes - first.head:,} tail classes of {first.tail_images:,} images changes by "
                f"{_change(after - before, 'the head helps', 'the head hurts')}. With head classes ruled out at test "
                f"time it changes by {_change(alone_after - alone_before, 'a real gain', 'a real loss')}."
            )
    for whole in reversed(family.long_tails):
        tail_model, joint = family.part_models(whole.draw)[1], whole.estimate("tail_accuracy")
        if tail_model and joint:
            return (
                f"Training {len(tail_model.draw.counts):,} tail classes together with the head, rather than alone, "
                f"changes their accuracy by {_change(joint - tail_model.accuracy, 'the head helps', 'the head hurts')}."
            )
    return None


QUESTIONS: list[tuple[str, Callable[[Family], str | None], str]] = [
    ("How good is the best-fed set of classes?", _best_fed, "any finished cell"),
    (
        "What do more classes cost?",
        _more_classes,
        "uniform cells with the same dataset.images and two values of dataset.classes",
    ),
    (
        "What do ten times the images bring?",
        _more_images,
        "uniform cells with the same dataset.classes and two values of dataset.images",
    ),
    (
        "Does the head help the tail?",
        _head_helps,
        "head_tail cells that differ only in dataset.head_images, or a power_law cell with its "
        "dataset.train_on: tail model",
    ),
]


def four_answers(findings: Findings) -> Iterator[Block]:
    """Answer each question once for each method, with its commonest recipe that can."""
    for question, answer, needs in QUESTIONS:
        sentences: dict[str, str] = {}
        for family in findings.families:
            if family.method not in sentences and (sentence := answer(family)):
                sentences[family.method] = f"{family.name[0].upper()}{family.name[1:]}: {sentence}"
        yield Text(question, list(sentences.values())) if sentences else Missing(question, needs)
