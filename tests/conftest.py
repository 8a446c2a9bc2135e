import os

import pytest
from hypothesis import HealthCheck, settings

import orchestrator
from search_spaces.templates.backbones import CPU_BACKBONE, GPU_BACKBONE
from tests.support import write_images

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# No test may reach beyond this machine, or use the developer's own servers and keys.
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)
os.environ.update(
    HF_HUB_OFFLINE="1",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_worker_niceness="0",  # else the other test process would starve Ray's workers
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-key-id",
    AWS_SECRET_ACCESS_KEY="test-secret-never-written",
    AWS_DEFAULT_REGION="us-east-1",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keep the tests that start Ray in one process, so that they share its nodes."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if item.get_closest_marker("ray"):
                item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("user-cache"))


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Six classes of falling size. Read-only: copy it to change it."""
    return write_images(tmp_path_factory.mktemp("images"), [30, 29, 20, 18, 16, 14])


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    """A folder of tiny random backbones, one for each library and kind."""
    from tests.backbones import save_all

    return save_all(tmp_path_factory.mktemp("backbones"))


@pytest.fixture
def hub_cache(backbones, tmp_path_factory, monkeypatch):
    """A Hugging Face cache in which the default backbones are tiny random ones."""
    from tests.backbones import put_in_hub_cache

    cache = tmp_path_factory.mktemp("hub")
    for repository in (CPU_BACKBONE, GPU_BACKBONE):
        put_in_hub_cache(cache, backbones / "dinov2", repository)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    return cache


@pytest.fixture
def without_mlflow(monkeypatch):
    """Leave MLflow out of a test that is not about it, since making its database takes seconds."""
    for module in ("run", "report"):
        monkeypatch.setattr(f"orchestrator.workflows.{module}.open_recorder", lambda study, workspace: None)


@pytest.fixture
def without_page(monkeypatch):
    """Write the report's CSV files, but draw nothing."""
    monkeypatch.setattr("orchestrator.report.page.write_page", lambda results, tables: None)


@pytest.fixture
def run_here(without_mlflow, without_page):
    """Run a study in this process, for a test that needs only its results."""

    def run(study, **options):
        return orchestrator.run(study, in_process=True, **options)

    return run
