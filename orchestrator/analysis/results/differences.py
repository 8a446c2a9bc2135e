"""The settings in which compared cells differ, whether they were written or are their backbones' defaults."""

from collections.abc import Container, Mapping

from orchestrator.planning.cells import Cell
from search_spaces.config.clashes import ignored_keys, keys_of_own_optimizer
from search_spaces.config.keys import without_sections
from search_spaces.trials import dotted_settings


def acting_settings(cell: Cell) -> dict[str, str]:
    """Give the text of each setting that a cell reads."""
    idle = [
        *ignored_keys(cell.settings),
        *keys_of_own_optimizer(cell.trial.spec.own_hooks if cell.trial else ()),
    ]
    settings = without_sections(dotted_settings(cell.settings), [*idle, "variant", "training.defaults"])
    return {key: cell.shown(key, value) for key, value in settings.items()}


def differences(cell: Cell, reference: Cell, shown: Container[str] = ()) -> dict[str, str]:
    """Give a cell's settings that differ from another's, but for those that are `shown` already.

    Of two methods, only the settings that both read are compared.
    """
    ours, theirs = acting_settings(cell), acting_settings(reference)
    # What the other lacks altogether, as the keys of a mix or a recipe, is a difference within one method.
    is_same_method = cell.settings.method == reference.settings.method
    lacking = ours.keys() - dotted_settings(reference.settings).keys() if is_same_method else set()
    return {
        key: text
        for key, text in ours.items()
        if key not in shown and (key in lacking or text != theirs.get(key, text))
    }


def as_settings(texts: Mapping[str, str]) -> str:
    """Write them much as a study file would."""
    return ", ".join(f"{key.removeprefix('training.')}: {text}" for key, text in texts.items())
