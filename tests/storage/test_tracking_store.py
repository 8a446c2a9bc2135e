"""What a tracking server needs beyond its address."""

import http.server
import os
from contextlib import nullcontext

import pytest

from orchestrator.planning.loading import load_study
from search_spaces.errors import BadInput
from storage.tracking.store import TIMEOUT_VARIABLE, Tracking, time_for_uploads
from tests.servers import serving


def test_databricks_gets_an_experiment_at_a_path():
    assert Tracking("databricks://profile").experiment_name("birds") == "/Shared/birds"
    assert Tracking("databricks").experiment_name("/Users/me/birds") == "/Users/me/birds"
    assert Tracking("http://127.0.0.1:5000").experiment_name("birds") == "birds"


def test_an_upload_has_longer_than_our_timeout_and_a_users_own_stays(monkeypatch):
    for usual, for_uploads in (("10", "1800"), ("45", "45")):
        monkeypatch.setenv(TIMEOUT_VARIABLE, usual)
        with time_for_uploads():
            assert os.environ[TIMEOUT_VARIABLE] == for_uploads
        assert os.environ[TIMEOUT_VARIABLE] == usual


def study_in(folder, tracking_uri):
    folder.mkdir(exist_ok=True)
    (folder / "study.yaml").write_text(
        f"collection: photos\ntracking_uri: {tracking_uri}\nexperiments: {{a: {{}}}}"
    )
    return load_study(folder / "study.yaml")


def test_a_sqlite_store_and_its_artifacts_lie_beside_the_study(tmp_path, monkeypatch):
    study = study_in(tmp_path / "50% project", "sqlite:///team.db")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    client, experiment = Tracking.of(study).connect("birds")
    client.log_text(client.create_run(experiment).info.run_id, "hello", "note.txt")
    assert (tmp_path / "50% project/team.db").exists()
    assert len(list(tmp_path.glob("50% project/mlflow-artifacts/*/artifacts/note.txt"))) == 1
    assert not [file for file in (tmp_path / "elsewhere").rglob("*") if file.is_file()]


@pytest.mark.parametrize(
    ("status", "body", "is_refused"),
    [
        (200, "<html>Please sign in</html>", True),
        (200, '{"signed_in": false}', True),
        (404, "<html>Not found</html>", True),
        (404, '{"detail": "Not Found"}', True),
        (404, '{"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "No such experiment"}', False),
        (200, '{"experiment": {"experiment_id": "1", "name": "birds"}}', False),
        (502, "<html>Bad gateway</html>", False),
        (503, '{"error_code": "TEMPORARILY_UNAVAILABLE", "message": "Restarting"}', False),
    ],
)
def test_what_is_no_mlflow_is_refused_at_once_and_one_that_is_down_is_not(status, body, is_refused):
    class Answering(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with (
        serving(Answering) as url,
        pytest.raises(BadInput, match="not as MLflow") if is_refused else nullcontext(),
    ):
        Tracking(f"{url}/mlflow").check_access("birds")
