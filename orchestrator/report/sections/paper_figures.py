"""The paper's Figures 1 to 8: which cells each shows, and its caption."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orchestrator.analysis.results.power_laws import fit_broken_law
from orchestrator.analysis.results.recipes import HeadTailPoint, RecipeGroup
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.report.blocks import MOST_RECIPES, Block, Captioned, FigureBlock, MissingBlock, per_recipe
from orchestrator.report.formatting import format_number, head_tail_name, recipe_name
from orchestrator.report.plots import sampling, scaling, transfer
from search_spaces.shapes.subsets import Subset
from search_spaces.wording import name_some
from storage.cache.images import load_thumbnail, originals_of

MOST_MISTAKES = 8
NEEDS_BOTH_SAMPLINGS = (
    "head_tail fine-tunes with unequal counts, under both training.sampling: natural and uniform"
)
NEEDS_PART_MODELS = "a power_law cell, with its dataset.train_on: head and tail models"
NEEDS_HEAD_MODEL = "its head-only model (dataset.train_on: head, or the uniform cell of that size)"


def figure_1(results: StudyResults) -> Iterator[Block]:
    """Show the collection's class sizes with the fitted law, and the long-tailed datasets."""
    counts = np.sort(results.collection.index.classes["images"].to_numpy())[::-1]
    law = fit_broken_law(counts)
    datasets = {shape: _long_tailed_subsets(results, shape) for shape in scaling.SHAPE_TITLES}
    caption = (
        f"The collection has {counts.sum():,} images of {len(counts):,} classes, "
        f"from {counts[0]:,} down to {counts[-1]:,}. "
    )
    if law:
        caption += (
            f"The fitted law starts at {law.top_images:,.0f} images and breaks at class {law.head_classes:,}, with "
            f"exponents {format_number(law.head_exponent, 'z.2f')} and {format_number(law.tail_exponent, 'z.2f')} "
            "(published on eBird: −0.35 and −1.71). "
        )

    present = {shape: subsets for shape, subsets in datasets.items() if subsets}
    yield FigureBlock(
        "figure-1", "Figure 1. The long tail", caption, scaling.plot_class_sizes(counts, law, present)
    )


def _long_tailed_subsets(results: StudyResults, shape: str) -> list[Subset]:
    subsets = [
        cell.subset for cell in results.state.cells() if cell.subset and cell.settings.dataset.shape == shape
    ]
    distinct = {
        (subset.head_classes or 0, subset.counts): subset for subset in subsets if not subset.is_uniform
    }
    return [distinct[size] for size in sorted(distinct)]


def figure_2a(results: StudyResults) -> Iterator[Block]:
    """Show error against images per class, for the recipes with the most uniform datasets."""
    title = "Figure 2a. Error against images per class"
    recipes = sorted((each for each in results.recipes if each.uniform), key=lambda each: -len(each.uniform))
    if sum(len(recipe.uniform) for recipe in recipes) < 2:
        yield MissingBlock(title, "two or more cells with dataset.shape: uniform")
        return
    # Each method's first recipe has a place before any method's second.
    methods = [recipe.method for recipe in recipes]
    turns = {recipe: methods[:place].count(recipe.method) for place, recipe in enumerate(recipes)}
    recipes.sort(key=turns.__getitem__)
    caption = "Uniform datasets. Points are means over seeds, and bars are 95% intervals."
    if left_out := [recipe_name(recipe) for recipe in recipes[MOST_RECIPES:]]:
        caption += f" Not drawn: {name_some(left_out)}."
    yield FigureBlock("figure-2a", title, caption, scaling.plot_learning_curves(recipes[:MOST_RECIPES]))


def figure_2b(results: StudyResults) -> Iterator[Block]:
    """Show the most confident mistakes of the model with the most images per class that made any."""
    title = "Figure 2b. Misclassified images"
    if all(point.settings.dataset.shape == "all" for point in results.study.points):
        return  # the model's own section shows its mistakes
    runs = [point.first for point in results.points if (point.first.predicted != point.first.targets).any()]
    if not runs:
        yield MissingBlock(title, "a finished cell that got a test image wrong")
        return
    run = max(
        runs, key=lambda run: (min(run.subset.counts), run.trial.method.trains_on_images, run.subset.classes)
    )
    mistakes = run.most_confident_mistakes()
    shown = mistakes[:MOST_MISTAKES]
    originals = originals_of(results.collection.table.iloc[run.test_rows[shown]])
    gallery = []
    for position, original in zip(shown, originals, strict=True):
        pixels = load_thumbnail(results.plan.workspace.cache, results.collection.root, original)
        if pixels is not None:
            gallery.append(
                scaling.Mistake(
                    pixels, run.classes[run.targets[position]], run.classes[run.predicted[position]]
                )
            )
    if not gallery:
        yield MissingBlock(title, "the collection's images, which cannot be read")
        return
    caption = (
        f"The cell “{run.cell}” got {len(mistakes):,} of {len(run.targets):,} test images wrong. These are its most "
        "confident mistakes."
    )
    yield FigureBlock("figure-2b", title, caption, scaling.plot_mistakes(gallery))


def _under_both_samplings(recipe: RecipeGroup, points: list[HeadTailPoint]) -> list[sampling.SamplingPair]:
    pairs = []
    for point in points:
        if uniform := recipe.find(point.aggregate.subset, sampling="uniform"):
            pairs.append(sampling.SamplingPair(natural=point, uniform=replace(point, aggregate=uniform)))
    return pairs


@per_recipe(
    "figure-3",
    "Figure 3. Uniform and natural sampling, by error",
    f"{NEEDS_BOTH_SAMPLINGS}, over dataset.head_images",
)
def figure_3(recipe: RecipeGroup) -> Captioned | None:
    all_series = [_under_both_samplings(recipe, points) for points in recipe.growing_heads]
    uneven_series = [series for series in all_series if len(series) > 1]
    if not uneven_series:
        return None
    caption = (
        "Solid lines shuffle the images; dashed lines draw every class equally often. Bars are 95% intervals."
    )
    return Captioned(sampling.plot_errors_by_sampling(uneven_series), caption)


@per_recipe("figure-4", "Figure 4. Uniform and natural sampling, class by class", NEEDS_BOTH_SAMPLINGS)
def figure_4(recipe: RecipeGroup) -> Captioned | None:
    uneven = [point for point in recipe.head_tail_points if not point.is_uniform]
    uneven.sort(key=lambda point: point.head_images / point.tail_images)
    most_uneven = {head_tail_name(pair.natural): pair for pair in _under_both_samplings(recipe, uneven)}
    if not most_uneven:
        return None
    caption = (
        "Each mark is the classes with that pair of accuracies; larger marks hold more. Above the "
        "diagonal, natural sampling did better."
    )
    for name, pair in most_uneven.items():
        caption += (
            f" With {name}, the tail averages {pair.uniform.mean('tail_accuracy'):.1f}% under uniform "
            f"sampling and {pair.natural.mean('tail_accuracy'):.1f}% under natural."
        )
    return Captioned(sampling.plot_classes_by_sampling(list(most_uneven.values())), caption)


@per_recipe(
    "figure-5",
    "Figure 5. Transfer from head to tail",
    f"head_tail cells over dataset.head_images; for its second panel, {NEEDS_PART_MODELS}",
)
def figure_5(recipe: RecipeGroup) -> Captioned | None:
    uneven_series = [series for series in recipe.growing_heads if len(series) > 1]
    if not uneven_series:
        return None
    long_tails = recipe.long_tails_with_parts or recipe.long_tails
    largest = max(long_tails, key=lambda point: point.subset.train_images, default=None)
    caption = (
        "(a) Numbers are images per head class. A line that rises to the right would mean that the head "
        "helps the tail. "
    )
    if largest:
        caption += "(b) The largest long tail; marks at the top are means."
    else:
        caption += f"Panel (b) needs {NEEDS_PART_MODELS}."
    return Captioned(transfer.plot_tail_against_head(recipe, uneven_series, largest), caption)


@per_recipe("figure-6", "Figure 6. Head and tail, trained together and apart", NEEDS_PART_MODELS)
def figure_6(recipe: RecipeGroup) -> Captioned | None:
    long_tails = recipe.long_tails_with_parts
    if not long_tails:
        return None
    errors = ", ".join(f"{100 - point.mean():.1f}%" for point in long_tails)
    caption = (
        "Marks at the top are means: filled for the joint model, hollow for a part's own. Overall "
        f"joint error: {errors}."
    )
    return Captioned(transfer.plot_error_histograms(recipe, long_tails), caption)


@per_recipe(
    "figure-7", "Figure 7. What the tail does for the head", f"a head_tail cell and {NEEDS_HEAD_MODEL}"
)
def figure_7(recipe: RecipeGroup) -> Captioned | None:
    by_classes = defaultdict(list)
    for point in recipe.head_tail_points:
        if recipe.part_models(point.aggregate.subset, point.head_classes).head:
            by_classes[point.classes, point.head_classes].append(point)
    if not by_classes:
        return None
    caption = (
        "Solid lines train on the head alone. "
        "Broken lines add the tail in training, and rule it out at test time."
    )
    return Captioned(transfer.plot_head_errors(recipe, list(by_classes.values())), caption)


@per_recipe(
    "figure-8",
    "Figure 8. Validating on the head alone",
    "a cell with dataset.validate_on: head, and the same cell with all",
)
def figure_8(recipe: RecipeGroup) -> Captioned | None:
    cases = {}
    for point in recipe.points:
        on_both = (
            recipe.find(point.subset, sampling=point.sampling) if point.subset.validates_on_head else None
        )
        if on_both:
            head_alone = recipe.part_models(point.subset).head
            cases[point.subset.head_classes, point.subset.counts] = transfer.ValidationCase(
                head_alone=head_alone, on_both=on_both, on_head=point
            )
    if not cases:
        return None
    caption = "Tail classes are ruled out at test time. Lines are 95% intervals."
    if not all(case.head_alone for case in cases.values()):
        caption += f" The grey bar needs {NEEDS_HEAD_MODEL}."
    return Captioned(transfer.plot_validation_cases(list(cases.values())), caption)
