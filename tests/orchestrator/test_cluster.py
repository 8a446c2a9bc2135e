"""The cluster file, and what a run asks of a cluster. No Ray is started here."""

import http.server
import re
from pathlib import Path

import pytest
import ray
import torch
import yaml

from orchestrator.execution.capacity import ComputeOptions, decide_capacity
from orchestrator.execution.jobs import JobFailure
from orchestrator.execution.ray.autoscaler import ClusterFile
from orchestrator.execution.ray.launches import plan_launches
from orchestrator.execution.ray.private_api import check_cluster_file, without_cloud_lookup
from orchestrator.execution.ray.session import free_port, join_cluster
from search_spaces.errors import BadInput
from storage.tracking.store import Tracking
from tests.servers import serving

ROOT = Path(__file__).parents[2]
GIB = 1 << 30


@pytest.fixture
def config():
    return yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_rays_validator_accepts_the_cluster_file(config):
    from ray.autoscaler._private.util import prepare_config, validate_config

    prepared = prepare_config(config)
    validate_config(prepared)
    assert ClusterFile.parse(prepared).gpus() == 16


def test_the_labs_file_is_valid_and_has_the_same_commands(config):
    lab = yaml.safe_load((ROOT / "cluster-lab.yaml").read_text().replace("RAY_enable_autoscaler_v2=0 ", ""))
    check_cluster_file(lab)
    shared = ("file_mounts", "setup_commands", "head_start_ray_commands", "worker_start_ray_commands")
    assert {key: lab[key] for key in shared} == {key: config[key] for key in shared}
    assert config["setup_commands"][-1].startswith("pip install --force-reinstall --no-deps")


def test_the_kuberay_example_asks_for_a_token():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)
    (job,) = (yaml.safe_load(block) for block in blocks if "RayJob" in block)
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


@pytest.mark.parametrize(
    ("max_workers", "max_gpus", "workers", "gpus", "machines", "least_vcpus"),
    [
        (16, 8, [1] * 30, 8, {"one_gpu": 8}, 8),
        (16, 16, [1] * 30, 16, {"one_gpu": 16}, 8),
        (4, 8, [1] * 30, 4, {"one_gpu": 4}, 8),
        (16, 8, [4] * 3, 8, {"four_gpus": 2}, 32),
        (4, 8, [8], 8, {"four_gpus": 2}, 64),
    ],
)
def test_the_gpus_announced_are_those_that_rays_scheduler_brings(
    config, max_workers, max_gpus, workers, gpus, machines, least_vcpus
):
    cluster = ClusterFile.parse(config | {"max_workers": max_workers})
    limits = ComputeOptions(max_gpus=max_gpus)
    plan = plan_launches(cluster, limits, workers, workers)
    assert {launch.node_type: launch.machines for launch in plan.launches} == {"head": 1} | machines
    assert sum(launch.gpus for launch in plan.launches) == gpus
    assert cluster.capacity([{}], limits, workers).most_workers == gpus
    assert plan.least_worker_vcpus == least_vcpus


def test_plan_says_what_a_cluster_file_would_launch(study, command, tmp_path):
    file = study({"a": {"seeds": [0, 1, 2]}})
    status, out, _ = command("plan", file, "--cluster", ROOT / "cluster.yaml", "--max-gpus", 2)
    assert status == 0
    assert re.search(r"one_gpu +g5.2xlarge +spot +2 +2 +16", out)
    assert "Quota: 4 vCPUs of on-demand r6i, and 16 vCPUs of spot g5 instances." in out
    for other, message in (
        (file, "would not accept"),
        (ROOT / "cluster-lab.yaml", "no available_node_types"),
    ):
        status, _, err = command("plan", file, "--cluster", other)
        assert (status, message in err) == (2, True)


@pytest.mark.parametrize(
    ("training", "cluster", "where"),
    [
        ({"workers": 2}, True, "on separate machines"),
        ({"workers": 2}, False, "on separate machines"),
        ({"workers": 2, "piece_size": 32}, False, "even in one machine"),
        ({"workers": 4, "batch_size": 128}, True, None),
        ({"workers": 2, "batch_size": 256}, True, None),
        ({"workers": 1}, True, None),
    ],
)
def test_plan_says_when_more_workers_cannot_pay(study, command, training, cluster, where):
    file = study({"a": {}}, model={"name": "inception_v3", "weights": "random"}, training=training)
    options = ["--cluster", ROOT / "cluster.yaml"] * cluster
    status, _, err = command("plan", file, "--annotations-only", *options)
    assert status == 0, err
    assert re.findall(r"cannot pay .* with GPUs (.*?),", err) == ([where] if where else [])


def test_a_cluster_without_gpus_grows_from_zero():
    types = {"head": {"resources": {"CPU": 0}}, "cpus": {"resources": {"CPU": 8}}}
    cluster = ClusterFile.parse({"head_node_type": "head", "max_workers": 3, "available_node_types": types})
    capacity = cluster.capacity([{"memory": GIB}], ComputeOptions(), [1] * 6)
    assert (capacity.slots, capacity.resources(), capacity.can_grow) == (6, {"CPU": 4}, True)


@pytest.mark.parametrize(
    ("error", "retryable", "out_of_memory"),
    [
        (ValueError("Connection between layers 2 and 3 is out of memory"), False, False),
        (ConnectionResetError(), True, False),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), True, False),
        (torch.distributed.DistBackendError("NCCL error"), True, False),
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), False, True),
        (ray.exceptions.OutOfMemoryError("The node was low on memory"), False, True),
    ],
)
def test_failures_are_judged_by_their_type(error, retryable, out_of_memory):
    failure = JobFailure.of(error)
    assert (failure.retryable, failure.out_of_memory) == (retryable, out_of_memory)


def test_torchs_own_error_for_a_cpu_out_of_memory_is_known():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert JobFailure.of(raised.value).out_of_memory


@pytest.mark.usefixtures("without_mlflow", "without_page")
def test_an_error_in_preparation_is_shown(study, command, monkeypatch):
    def fail(*_):
        raise OSError("the bucket is read-only")

    monkeypatch.setattr("orchestrator.execution.tasks.cache_images", fail)
    status, _, err = command("run", study({"a": {"training": {"max_epochs": 1}}}), "--in-process")
    assert status == 0
    assert err.count("Resizing images failed in part: OSError: the bucket is read-only") == 1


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
        assert node["BlockDeviceMappings"][0]["Ebs"]["Throughput"] > 125
    assert config["provider"]["security_group"] == {"GroupName": "longtail"}  # so no port but SSH is opened


def test_the_image_has_our_ray_and_nothing_listens_outside(config):
    version = re.search(r"^ray==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert config["docker"]["image"].startswith(f"rayproject/ray:{version}-py311-")
    assert re.findall(r"host[= ](\S+)", " ".join(config["head_start_ray_commands"])) == ["127.0.0.1"] * 2


def test_gpus_that_can_still_come_are_waited_for(config):
    head = [{"CPU": 4, "memory": 16 * GIB}]
    capacity = decide_capacity(head, ClusterFile.parse(config).gpus(), ComputeOptions(), [1, 1])
    assert (capacity.resources(), capacity.slots, capacity.waits_for_gpus) == ({"GPU": 1}, 16, True)
    assert decide_capacity(head, 0, ComputeOptions(device="gpu", max_gpus=3), [1]).slots == 3
    capped = decide_capacity(head, 16, ComputeOptions(max_gpus=2, trials_per_gpu=2), [1])
    assert (capped.slots, capped.resources()) == (4, {"GPU": 0.5})
    assert (capped.slots_taken_by(2), capped.resources(2)) == (4, {"GPU": 1})
    with pytest.raises(BadInput, match="only 2 GPUs"):
        capped.workers_for(4)


@pytest.mark.parametrize(
    ("memory", "workers", "slots", "threads"),
    [(64, [1] * 20, 8, 1), (64, [1], 1, 8), (12, [1] * 20, 4, 2), (3, [4], 4, 2)],
)
def test_cores_are_shared_out_within_memory(memory, workers, slots, threads):
    capacity = decide_capacity([{"CPU": 8, "memory": memory * GIB}], 0, ComputeOptions(), workers)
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

    with serving(Refusing) as url, pytest.raises(BadInput, match="rejects our credentials") as refusal:
        Tracking(url.replace("://", "://me:hunter2@")).check_access("s")
    assert "hunter2" not in str(refusal.value)


def test_a_slurm_jobs_cores_and_memory_grow_with_its_gpus():
    options = re.findall(r"#SBATCH --([\w-]+)", (ROOT / "slurm.sbatch").read_text())
    assert [option for option in options if option.startswith(("cpus", "mem"))] == [
        "cpus-per-gpu",
        "mem-per-gpu",
    ]
