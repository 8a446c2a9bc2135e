"""What a user should know about a study's backbones before trusting its numbers."""

from collections.abc import Iterator, Sequence

from orchestrator.planning.cells import Trial
from search_spaces.wording import name_some
from trainables.backbones.imagenet import seen_in_imagenet
from trainables.backbones.libraries import open_backbone


def backbone_warnings(trials: Sequence[Trial]) -> Iterator[str]:
    """Say where the trials' backbones flatter the results, or train otherwise than expected."""
    pretrained = [trial for trial in trials if trial.spec.model.weights == "pretrained"]
    labels = sorted({label for trial in pretrained for label in trial.subset.labels})
    if seen := seen_in_imagenet(labels):
        yield (
            f"Most pretrained networks have learnt from ImageNet, and so have already seen {len(seen):,} of these "
            f"classes ({name_some(seen, 3)}). Those may do better than their number of images suggests, above all "
            "if your photographs come from the web."
        )
    trained = [open_backbone(trial.spec.model) for trial in trials if trial.method.trains_on_images]
    yield from dict.fromkeys(warning for backbone in trained for warning in backbone.training_warnings())
