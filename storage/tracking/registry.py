"""Putting an exported model in MLflow's model registry."""

from storage.fs.paths import StoragePath
from storage.tracking.runs import log_folder
from storage.tracking.store import Tracking


def register_model(
    tracking: Tracking, study_name: str, folder: StoragePath, name: str, collection_id: str
) -> str:
    """Copy a model folder into a run of its own, register it, and return its version."""
    client, experiment_id = tracking.connect(study_name)
    run = client.create_run(experiment_id, run_name=f"export {name}", tags={"collection": collection_id}).info
    log_folder(client, run.run_id, folder, "model")
    client.set_terminated(run.run_id)
    try:
        client.create_registered_model(name)
    except Exception as error:
        if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
            raise
    return str(client.create_model_version(name, f"{run.artifact_uri}/model", run.run_id).version)
