"""What every writer is given."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The likeliest classes of an image, or of a box in it, from the likeliest down."""

    image: str
    box: str
    burst: str
    labels: tuple[str, ...]
    probabilities: tuple[float, ...]
    # Only under triage
    decision: str | None = None
    held_back: bool = False  # it passed the thresholds, but its pile is unusual
    candidates: tuple[str, ...] = ()
    rank: str = ""
    taxon: str = ""
    # Only in a tally, where `labels` has the final label, if there is one
    decided_by: str | None = None
