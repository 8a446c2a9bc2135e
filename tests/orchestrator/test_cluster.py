"""The cluster file, and what a run asks of a cluster. No Ray is started here."""

import http.server
import re
import threading
from pathlib import Path

import pytest
import yaml

from orchestrator.execution.capacity import ResourceLimits, decide_capacity
from orchestrator.execution.ray.autoscaler import autoscaler_gpus
from orchestrator.execution.ray.private_api import without_cloud_lookup
from orchestrator.execution.ray.session import free_port, join_cluster
from search_spaces.errors import BadInput
from storage.tracking.store import Tracking

ROOT = Path(__file__).parents[2]
GIB = 1 << 30


@pytest.fixture
def config():
    return yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_rays_validator_accepts_the_cluster_file(config):
    from ray.autoscaler._private.util import prepare_config, validate_config

    prepared = prepare_config(config)
    validate_config(prepared)
    assert autoscaler_gpus(prepared) == 16


def test_ec2s_model_accepts_the_nodes(config):
    from botocore.session import get_session
    from botocore.validate import validate_parameters

    ec2 = get_session().get_service_model("ec2")
    for kind in config["available_node_types"].values():
        node = kind["node_config"]
        validate_parameters(
            node | {"MinCount": 1, "MaxCount": 1}, ec2.operation_model("RunInstances").input_shape
        )
        assert node["InstanceType"] in ec2.shape_for("InstanceType").enum
        if "GPU" in kind["resources"]:
            assert kind["min_workers"] == 0
            assert node["InstanceMarketOptions"]["MarketType"] == "spot"
            assert node["IamInstanceProfile"]
    assert config["provider"]["security_group"] == {"GroupName": "longtail"}  # so no port but SSH is opened


def test_the_image_has_our_ray_and_nothing_listens_outside(config):
    version = re.search(r"^ray==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert config["docker"]["image"].startswith(f"rayproject/ray:{version}-py311-")
    assert re.findall(r"host[= ](\S+)", " ".join(config["head_start_ray_commands"])) == ["127.0.0.1"] * 2


def test_gpus_that_can_still_come_are_waited_for(config):
    head = [{"CPU": 4, "memory": 16 * GIB}]
    capacity = decide_capacity(head, autoscaler_gpus(config), ResourceLimits(), [1, 1])
    assert (capacity.resources(), capacity.slots, capacity.waits_for_gpus) == ({"GPU": 1}, 16, True)
    assert decide_capacity(head, 0, ResourceLimits(device="gpu", max_gpus=3), [1]).slots == 3
    capped = decide_capacity(head, 16, ResourceLimits(max_gpus=2, trials_per_gpu=2), [1])
    assert (capped.slots, capped.resources()) == (4, {"GPU": 0.5})
    assert (capped.slots_taken_by(2), capped.resources(2)) == (4, {"GPU": 1})
    with pytest.raises(BadInput, match="only 2 GPUs"):
        capped.workers_for(4)


@pytest.mark.parametrize(
    ("memory", "workers", "slots", "threads"),
    [(64, [1] * 20, 8, 1), (64, [1], 1, 8), (12, [1] * 20, 4, 2), (3, [4], 4, 2)],
)
def test_cores_are_shared_out_within_memory(memory, workers, slots, threads):
    capacity = decide_capacity([{"CPU": 8, "memory": memory * GIB}], 0, ResourceLimits(), workers)
    assert (capacity.slots, capacity.resources()) == (slots, {"CPU": threads})


@pytest.mark.parametrize("stock", [[], ["--modules-to-load=UsageStatsHead"]])
def test_the_dashboard_would_start_without_the_module_that_asks_the_cloud(monkeypatch, stock):
    from ray._private import ray_constants, services

    monkeypatch.setattr(services, "start_ray_process", lambda command, *_, **__: command)
    with without_cloud_lookup():
        command = services.start_ray_process(
            ["dashboard.py", *stock], ray_constants.PROCESS_TYPE_DASHBOARD, fate_share=True
        )
    assert command == ["dashboard.py", "--modules-to-load=StateHead"]
    assert services.start_ray_process(["dashboard.py"], ray_constants.PROCESS_TYPE_DASHBOARD) == [
        "dashboard.py"
    ]


def test_a_cluster_that_cannot_be_joined_is_explained(monkeypatch):
    from ray._private.utils import check_version_info

    with pytest.raises(BadInput, match="No Ray cluster can be joined"):
        join_cluster(f"127.0.0.1:{free_port()}")
    other = {"ray_version": "2.9.0", "python_version": "3.11.0"}
    monkeypatch.setattr("ray.init", lambda *_, **__: check_version_info(other, "node 127.0.0.1"))
    with pytest.raises(BadInput, match=r"runs another Ray or Python.*2\.9\.0"):
        join_cluster("auto")


@pytest.mark.parametrize("code", [401, 403])
def test_rejected_credentials_are_bad_input_and_never_shown(code):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(code)

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(BadInput, match="rejects our credentials") as refusal:
            Tracking(f"http://me:hunter2@127.0.0.1:{server.server_port}").check_access("s")
        server.shutdown()
    assert "hunter2" not in str(refusal.value)
