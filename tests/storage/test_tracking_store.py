"""What a tracking server needs beyond its address."""

import os

from storage.tracking.store import TIMEOUT_VARIABLE, Tracking, time_for_uploads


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
