"""The paper's four questions, answered in sentences from this study."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from orchestrator.analysis.paper import questions
from orchestrator.analysis.results.recipes import RecipeGroup
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.statistics.intervals import Estimate
from orchestrator.report.blocks import Block, MissingBlock, TextBlock
from orchestrator.report.formatting import METRIC_NAMES, format_estimate, recipe_name
from search_spaces.methods import METHODS, Method


def _why_undecided(estimate: Estimate) -> str:
    if estimate.can_be_judged:
        return "not distinguishable from no change"
    return "no verdict" if estimate.uncertainty.covers_seeds or estimate.marks else "no verdict from one seed"


def _describe_change(change: Estimate, if_up: str, if_down: str) -> str:
    if not change.differs_from(0):
        verdict = _why_undecided(change)
    elif change.value > 0:
        verdict = if_up
    else:
        verdict = if_down
    return f"{format_estimate(change, '+.1f', ' points')}: {verdict}"


def _with_most_images(recipe: RecipeGroup) -> str | None:
    point = questions.point_with_most_images(recipe)
    at_least = "" if point.subset.is_uniform else "at least "
    return (
        f"With {at_least}{min(point.subset.counts):,} training images in each of {point.subset.classes:,} classes, "
        f"{METRIC_NAMES[point.first.headline_metric]} is {format_estimate(point.class_accuracy, unit='%')}."
    )


def _more_classes(recipe: RecipeGroup) -> str | None:
    cost = questions.cost_of_classes(recipe)
    if cost is None:
        return None
    error = "error" if cost.more.first.has_balanced_test else "class-averaged error"
    return (
        f"At {cost.images:,} images per class, going from {cost.fewer.subset.classes:,} to "
        f"{cost.more.subset.classes:,} classes takes {error} from {100 - cost.fewer.class_accuracy.value:.1f}% to "
        f"{100 - cost.more.class_accuracy.value:.1f}%, "
        f"{_describe_change(cost.added_error, 'a real cost', 'a real gain')}."
    )


def _more_images(recipe: RecipeGroup) -> str | None:
    gain = questions.gain_from_images(recipe)
    if gain is None:
        return None
    verdict = "" if gain.factor.differs_from(1) else f": {_why_undecided(gain.factor)}"
    answer = (
        f"Ten times the images divide error by {format_estimate(gain.factor, '.2f')}{verdict}. "
        f"Fitted on {gain.classes:,} classes, from {gain.fewest_images:,} to {gain.most_images:,} images each."
    )
    if gain.most_images < 10 * gain.fewest_images:
        answer += " The range is under tenfold, so this is an extrapolation."
    return answer


def _head_helps(recipe: RecipeGroup) -> str | None:
    if growth := questions.effect_of_growing_head(recipe):
        start = growth.smallest
        change = _describe_change(growth.change, "the head helps", "the head hurts")
        isolated_change = _describe_change(growth.isolated_change, "a real gain", "a real loss")
        return (
            f"As {start.head_classes:,} head classes go from {start.head_images:,} to {growth.largest.head_images:,} "
            f"images, accuracy on the {start.tail_classes:,} tail classes of {start.tail_images:,} images changes by "
            f"{change}. With head classes ruled out at test time it changes by {isolated_change}."
        )
    if joint := questions.effect_of_joint_training(recipe):
        return (
            f"Training {joint.tail_classes:,} tail classes together with the head, rather than alone, "
            f"changes their accuracy by {_describe_change(joint.change, 'the head helps', 'the head hurts')}."
        )
    return None


class Question(NamedTuple):
    """A question, its answer for a recipe that has the right cells, and which cells those are."""

    text: str
    answer: Callable[[RecipeGroup], str | None]
    needs: str
    in_order: Callable[[Sequence[RecipeGroup]], list[RecipeGroup]] = list


QUESTIONS = [
    Question(
        "Accuracy with the most images per class",
        _with_most_images,
        needs="any finished cell",
        in_order=questions.by_most_images,
    ),
    Question(
        "What do more classes cost?",
        _more_classes,
        needs="uniform cells with the same dataset.images and two values of dataset.classes",
    ),
    Question(
        "What do ten times the images bring?",
        _more_images,
        needs="uniform cells with the same dataset.classes and two values of dataset.images",
    ),
    Question(
        "Does the head help the tail?",
        _head_helps,
        needs="head_tail cells that differ only in dataset.head_images, or a power_law cell with its "
        "dataset.train_on: tail model",
    ),
]


def four_answers(results: StudyResults) -> Iterator[Block]:
    """Answer each question once for each method, with the first recipe that can: as a rule, its commonest."""
    for question in QUESTIONS:
        answers: dict[Method, str] = {}
        for recipe in question.in_order(results.recipes):
            if recipe.method not in answers and (answer := question.answer(recipe)):
                name = recipe_name(recipe)
                answers[recipe.method] = f"{name[0].upper()}{name[1:]}: {answer}"
        if answers:
            yield TextBlock(
                question.text, [answers[method] for method in METHODS.values() if method in answers]
            )
        else:
            yield MissingBlock(question.text, question.needs)
