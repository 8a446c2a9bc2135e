"""Copying a study's records into MLflow, and a model into its registry. Any step can be repeated or cut off."""

from search_spaces.hashing import digest, fingerprint
from storage.fs.paths import StoragePath
from storage.tracking.cell_runs import CellRuns
from storage.tracking.runs import MirroredRuns, log_folder
from storage.tracking.store import Tracking
from storage.tracking.trial_runs import TrialRuns
from storage.workspace.study_folder import StudyFolder


class Mirror:
    """A connection to the study's MLflow experiment. After any error, make a new one."""

    def __init__(self, tracking: Tracking, study_name: str, folder: StudyFolder) -> None:
        self._folder = folder
        self._workspace = workspace = folder.workspace
        record = workspace.record()
        # Two machines can have one path, and two copies of a workspace one id.
        owner = fingerprint([record.id if record else "", workspace.path.url])
        self._runs = MirroredRuns(*tracking.connect(study_name), None if tracking.folder else owner)
        self.trials = TrialRuns(self._runs, folder, tracking)
        self.cells = CellRuns(self._runs, folder, self.trials)

    def copy_report(self, collection_id: str) -> None:
        """Keep one run with the latest report."""
        if not self._folder.has_the_report():
            return
        contents = digest(self._workspace.report_page.read())
        if not self._runs.is_current("report", "report", contents):
            run = self._runs.open(
                "report",
                "report",
                "report",
                {"collection": collection_id},
                can_stay=lambda run: run.contents is None,
            )
            run.log_folder(self._workspace.report, None)
            run.set_status("FINISHED", contents)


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
