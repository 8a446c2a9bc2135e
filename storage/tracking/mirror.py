"""Copying a workspace's records into MLflow. Any step can be repeated, or cut off, without harm."""

from search_spaces.hashing import digest, fingerprint
from storage.tracking.cell_runs import CellRuns
from storage.tracking.runs import MirroredRuns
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
            run = self._runs.open("report", "report", contents, "report", {"collection": collection_id})
            run.log_folder(self._workspace.report, None)
            run.set_status("FINISHED", contents)
