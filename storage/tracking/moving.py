"""The MLflow store of a workspace that has moved. MLflow keeps absolute paths, and has no call to change them."""

import time
from typing import Any


def follow_move(client: Any, experiment: Any, artifacts: str) -> None:
    """Register the models again at their new place, and set the experiment aside for one that the mirror fills."""
    old = experiment.artifact_location
    for model in client.search_registered_models(max_results=1000):
        versions = [version for version in client.search_model_versions() if version.name == model.name]
        if any(version.source.startswith(old) for version in versions):
            _register_again(client, client.get_registered_model(model.name), versions, old, artifacts)
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    moved = time.strftime("%Y-%m-%d %H:%M:%S")
    client.rename_experiment(experiment.experiment_id, f"{experiment.name} (before the move of {moved})")


def _register_again(client: Any, model: Any, versions: list[Any], old: str, new: str) -> None:
    """Make a copy with the same numbers, tags and aliases, and only then put it in the model's place."""
    copy = f"{model.name} {time.time_ns()}"
    client.create_registered_model(copy, model.tags, model.description)
    by_number = {int(version.version): version for version in versions}
    for number in range(1, max(by_number) + 1):
        version = by_number.get(number)
        if version is None:  # it was deleted, and later ones must keep their numbers
            client.delete_model_version(copy, client.create_model_version(copy, new).version)
            continue
        source = version.source.replace(old, new, 1)
        client.create_model_version(
            copy, source, version.run_id, version.tags, description=version.description
        )
    for alias, number in model.aliases.items():
        client.set_registered_model_alias(copy, alias, number)
    client.delete_registered_model(model.name)
    client.rename_registered_model(copy, model.name)
