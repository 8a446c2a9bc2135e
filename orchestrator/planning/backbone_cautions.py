"""What a user should know about a study's backbones before trusting its numbers."""

from collections.abc import Iterator, Sequence

from orchestrator.planning.cells import Trial
from search_spaces.wording import name_some
from trainables.backbones.imagenet import seen_in_imagenet


def backbone_warnings(trials: Sequence[Trial]) -> Iterator[str]:
    """Say where the trials' backbones flatter the results."""
    pretrained = [trial for trial in trials if trial.spec.model.weights == "pretrained"]
    labels = sorted({label for trial in pretrained for label in trial.subset.labels})
    if seen := seen_in_imagenet(labels):
        yield (
            f"Most pretrained networks have learnt from ImageNet, and so have already seen {len(seen):,} of these "
            f"classes ({name_some(seen, 3)}). Those may do better than their number of images suggests, above all "
            "if your photographs come from the web."
        )
