"""What a collection's groups rest on, and so which images an accuracy applies to."""

from dataclasses import dataclass

NEW_SCENES = "new scenes or subjects"
GIVEN_TEST_IMAGES = "the collection's own test images"
LIKE_THESE = "more photographs like these"


@dataclass(frozen=True, kw_only=True)
class Grouping:
    """One thing that keeps images together. An accuracy that is measured under it applies to `holds_for`."""

    by: str
    holds_for: str
    # Whether `split.scope: class` is enough for it.
    class_by_class: bool = False
    is_order: bool = False

    @property
    def is_ambiguous(self) -> bool:
        """Whether its groups may just as well be kinds that will recur, such as a breed."""
        return self.is_order or self in (SEEN, CLUSTERED, CHAINED)

    @property
    def kind(self) -> str:
        return "order" if self.is_order else self.holds_for


SEEN = Grouping(by="shots of one scene, by their pixels", holds_for=NEW_SCENES)
CLUSTERED = Grouping(by="views of one thing, by their features", holds_for=NEW_SCENES)
CHAINED = Grouping(by="chains of alike images", holds_for=NEW_SCENES)


def what_accuracy_applies_to(groupings: tuple[Grouping, ...]) -> str:
    """Name the images that an accuracy applies to, if it was measured with these groupings kept whole."""
    kinds = list(dict.fromkeys(grouping.holds_for for grouping in groupings))
    if orders := [grouping.holds_for for grouping in groupings if grouping.is_order]:
        return orders[0]
    return " and ".join(kind for kind in kinds if kind != LIKE_THESE) or LIKE_THESE
