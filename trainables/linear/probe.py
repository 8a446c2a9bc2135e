"""A probe trial: a classifier for uneven classes on frozen features, chosen inside its training images."""

import time
from collections.abc import Iterable

import torch

from search_spaces.related.counting import group_numbers
from search_spaces.reuse import Sharing
from search_spaces.trials import StopConditions
from storage.workspace.records import HistoryRow, Timings, TrainingSummary
from trainables.backbones.network import to_unit_length
from trainables.data.trial_data import TrialData
from trainables.inference.features import FeatureExtractor
from trainables.inference.nearness import Nearness
from trainables.linear.probe_choice import choose_classifier, fit_chosen, score_random_folds
from trainables.outcome import SelectedModel, write_outcome
from trainables.worker import Worker

# With fewer images in groups, as with a few copies, folds that ignore them would say the same.
LEAST_GROUPED_SHARE = 0.1


def run(data: TrialData, worker: Worker, stop: StopConditions, sharing: Sharing) -> Iterable[HistoryRow]:
    """Choose a classifier, fit it to all training images, and write the outcome. That is all one step."""
    began = time.monotonic()
    folder = data.folder
    worker.set_threads()
    extractor = FeatureExtractor.of_backbone(data.spec.model, folder.cache)
    features = extractor.load_parts(data, worker)
    targets = torch.from_numpy(data.targets["train"]).to(worker.device)

    widths = data.spec.model.layer_widths
    choice = choose_classifier(
        features["train"], targets, data.images("train"), data.spec.probe, data.spec.seed, widths
    )
    if choice.history:
        folder.write_history(choice.history)
    centre = features["train"].mean(dim=0)
    fitted = fit_chosen(to_unit_length(features["train"], centre, widths), targets, choice.candidate)
    classifier = choice.standardise(fitted)

    val, test = (to_unit_length(features[part], centre, widths) for part in ("val", "test"))
    layers = (
        classifier.as_layers()
        | {"centre": centre}
        | ({"layer_widths": torch.tensor(widths)} if widths else {})
    )
    selected = SelectedModel(layers, classifier.scores(val).cpu().numpy(), classifier.scores_to_keep(test))
    has_validation_part = len(selected.val_scores) > 0
    images = data.images("train")
    ungrouped = None
    is_grouped = not len(selected.test_scores) and (images["group"] != "").mean() >= LEAST_GROUPED_SHARE
    if is_grouped and (measured := score_random_folds(features["train"], targets, images, choice, widths)):
        ungrouped, arrays = measured
        last_layer = extractor.last_layer(features["train"].cpu().numpy())
        folder.write_random_folds(arrays | vars(Nearness.of(last_layer, group_numbers(images["group"]))))
    summary = TrainingSummary(
        ungrouped_class_accuracy=ungrouped,
        classifier=choice.candidate.classifier,
        shrinkage=choice.candidate.shrinkage,
        penalty=choice.candidate.penalty,
        val_accuracy=data.val_accuracy(selected.val_scores) if has_validation_part else choice.class_accuracy,
        timings=Timings(seconds=time.monotonic() - began),
    )
    write_outcome(data, selected, summary, worker.hardware(extractor.store.precision()))
    return ()
