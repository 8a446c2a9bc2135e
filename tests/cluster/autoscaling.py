"""Ray's real autoscaler on the node types of cluster.yaml, over a fake provider with a quota."""

import json
import shutil
import time
from collections import Counter

import yaml

from tests.cluster.hosts import ROOT, say
from tests.cluster.studies import slowly, upload_photos, write_study
from tests.servers import wait_for

HEAD_NODE_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
IDLE_SECONDS = 45  # longer than Ray Train takes to start on a busy machine
EMPTY_LISTS = (
    "cluster_synced_files",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
    "worker_start_ray_commands",
)
THREE_TRIALS = {"a": {"training": {"loss": slowly(0.3)}, "seeds": [0, 1, 2]}, "svm": {"method": "svm"}}
FOUR_WORKERS = {"a": {"training": {"workers": 4}}}


def check(network):
    head = network.add_host(
        "head",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN="a-token-for-this-test",
        CUDA_VISIBLE_DEVICES="0,1,2,3",
        # One host plays every node, and has no need of a waiting process for each core that they claim.
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
    )
    cloud = Cloud(head)
    cloud.start(yaml.safe_load((ROOT / "cluster.yaml").read_text()))

    say("up from zero, within --max-gpus, and down when idle")
    run = cloud.run(THREE_TRIALS, "--max-gpus 2", {"one_gpu": 16, "four_gpus": 4})
    assert run.most_nodes == {"one_gpu": 2}, run.most_nodes
    assert "on up to 2 GPUs" in run.output

    say("the documented limits, with a quota for one machine")
    run = cloud.run(THREE_TRIALS, "--max-gpus 8 --max-hours 24", {"one_gpu": 1})
    assert set(run.requested) == {"one_gpu"}, run.requested

    say("four workers, when the four-GPU type never comes")
    run = cloud.run(FOUR_WORKERS, "--max-wait 3.5", {"one_gpu": 4}, workspace="four")
    assert run.requested[0] == "four_gpus"
    assert run.most_nodes == {"one_gpu": 4}

    say("no GPU comes, with --max-hours and without")
    # The images are resized by now, so it is the trial itself that waits.
    again = {"a": {"training": {"workers": 4}, "seeds": [1]}}
    run = cloud.run(again, f"--max-hours {50 / 3600}", {}, status=3, workspace="four")
    assert "Waiting for 4 GPUs, for a trial with 4 workers" in run.output
    assert run.seconds < 50 + 45, run.seconds
    run = cloud.run(THREE_TRIALS, "--max-wait 0.25", {}, status=3)
    assert "After 15 s, gave up waiting for 1 GPU" in run.output

    say("four workers that wait for their machines one by one")
    run = cloud.run(again, "--max-wait 3.5", {"one_gpu": 4}, workspace="four")
    assert run.most_nodes == {"one_gpu": 4}

    say("a cluster without GPUs grows from zero")
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    types = config["available_node_types"]
    config["available_node_types"] = {
        "head": types["head"],
        "cpus": {"resources": {"CPU": 1}, "node_config": {}},
    }
    cloud.start(config | {"max_workers": 2})
    assert cloud.run(THREE_TRIALS, "", {"cpus": 2}).most_nodes == {"cpus": 2}


class Run:
    """What a run printed, and what the cloud saw of it."""

    def __init__(self):
        self.most_nodes = Counter()
        self.requested = []
        self.output = ""
        self.seconds = 0


class Cloud:
    def __init__(self, head):
        self.head = head
        self.photos = upload_photos(head)
        self.runs = 0
        shutil.copy(ROOT / "tests/cluster/fake_cloud.py", head.home)

    def start(self, config):
        head = self.head
        provider = {"type": "external", "module": "fake_cloud.FakeCloud", "use_node_id_as_ip": True}
        provider |= {"disable_node_updaters": True, "launch_multiple": True}
        config = {
            key: config[key]
            for key in ("cluster_name", "max_workers", "available_node_types", "head_node_type")
        }
        config |= {"provider": provider, "auth": {}, "idle_timeout_minutes": IDLE_SECONDS / 60}
        config |= {key: [] for key in EMPTY_LISTS} | {"file_mounts": {}}
        # With this file in its home, as `ray up` leaves it, Ray does not ask a cloud where it runs.
        (head.home / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
        variables = (
            f"PYTHONPATH={head.home} RAY_FAKE_CLUSTER=1 RAY_enable_autoscaler_v2=1 AUTOSCALER_UPDATE_INTERVAL_S=2 "
            f"RAY_CLOUD_INSTANCE_ID={HEAD_NODE_ID} RAY_OVERRIDE_NODE_ID_FOR_TESTING={HEAD_NODE_ID} "
            "RAY_NODE_TYPE_NAME=head"
        )
        head.run("ray stop --force")
        head.run(
            f"{variables} ray start --head --num-cpus=0 --num-gpus=0 --object-store-memory={100 << 20} "
            "--disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml"
        )
        wait_for((head.home / "nodes.json").exists, 40)

    def nodes(self):
        return Counter(json.loads((self.head.home / "nodes.json").read_text()))

    def run(self, experiments, options, quota, status=0, workspace=None):
        """Run a study, and wait until the cluster is down to its head again."""
        home = self.head.home
        self.runs += 1
        (home / "quota.json").write_text(json.dumps(quota))
        (home / "requests.txt").write_text("")
        study = write_study(home / "study", self.photos, f"s3://birds/{workspace or self.runs}", experiments)
        log = self.head.folder / f"run-{self.runs}.log"
        run = Run()
        began = time.monotonic()
        process = self.head.start(f"longtail run study.yaml --address auto {options}", log, study)

        def has_ended():
            run.most_nodes |= self.nodes()
            return process.poll() is not None

        wait_for(has_ended, 900, 0.5)
        run.seconds = time.monotonic() - began
        run.output = log.read_text()
        run.requested = (home / "requests.txt").read_text().split()
        assert process.returncode == status, run.output
        wait_for(lambda: not self.nodes(), 300, 1)
        return run
