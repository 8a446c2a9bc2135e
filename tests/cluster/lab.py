"""A lab's own machines: the real `ray up` over SSH, the documented job, new code, and `ray down`."""

import json
import shutil

import yaml
from huggingface_hub.constants import HF_HUB_CACHE

from orchestrator.execution.ray.session import PACKAGES
from tests.cluster.hosts import ROOT, say
from tests.cluster.studies import documented, download, scores_in, upload_photos, write_study
from tests.servers import wait_for

EXPERIMENTS = {
    "two": {"training": {"workers": 2, "max_epochs": 4}},
    "one": {"grid": {"training.sampling": ["natural", "uniform"]}},
    "svm": {"method": "svm", "remedy": "logit_adjust"},
}
WORKSPACE = "s3://birds/runs"


class Lab:
    """A laptop, a head and two workers. No host can download, and the second worker has no weights."""

    def __init__(self, network):
        weights = {"HF_HUB_CACHE": HF_HUB_CACHE}
        self.laptop = network.add_host("laptop", RAY_AUTH_MODE="token", **weights)
        # One core on each worker and none on the head, so that a trial with two workers must span two hosts.
        self.head = network.add_host("head", RAY_OVERRIDE_RESOURCES='{"CPU": 0}', **weights)
        self.workers = [
            network.add_host(
                f"worker{number}",
                RAY_OVERRIDE_RESOURCES='{"CPU": 1}',
                **weights if number == 1 else {},
            )
            for number in (1, 2)
        ]
        self.laptop.run("mkdir .ssh && ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519")
        self._public_key = (self.laptop.home / ".ssh/id_ed25519.pub").read_text()
        for host in (self.head, *self.workers):
            host.uninstall_longtail()
            host.start_sshd(self._public_key)
        self.checkout = copy_checkout(self.laptop, self.head, self.workers)

    def start(self):
        """Bring the cluster up, and forward its dashboard to the laptop."""
        ray_up(self.laptop, self.checkout)
        self.laptop.start(
            "ray dashboard cluster-lab.yaml", self.laptop.folder / "dashboard.log", self.checkout
        )
        self.laptop.run("until ray job list --address http://127.0.0.1:8265; do sleep 2; done", seconds=120)

    def bring_back(self, host):
        host.power_on()
        host.start_sshd(self._public_key)


def check(network):
    lab = Lab(network)
    laptop, head, workers, checkout = lab.laptop, lab.head, lab.workers, lab.checkout
    study = write_study(laptop.home / "study", upload_photos(laptop), WORKSPACE, EXPERIMENTS)

    say("ray up, and the documented job")
    lab.start()
    job_log = laptop.folder / "job.log"
    job = laptop.start(documented("ray job submit"), job_log, study)
    assert job.wait(1200) == 0, job_log.read_text()
    assert f"Report: {WORKSPACE}/report/index.html" in job_log.read_text()

    say("the report, MLflow, and the same study on one machine")
    fetched = download(laptop, WORKSPACE, laptop.home / "fetched")
    assert "<table" in (fetched / "report/index.html").read_text()
    assert trials_in_mlflow(head) == sorted(trial.name for trial in (fetched / "trials").iterdir())
    laptop.run(
        f"RAY_AUTH_MODE=token taskset -c 0,1 longtail run study.yaml --workspace {laptop.home}/alone", study
    )
    assert scores_in(fetched) == scores_in(laptop.home / "alone")

    say("changed code, and ray up again")
    with (checkout / "search_spaces/wording.py").open("a") as file:
        file.write("\nEDITION = 'the second edition'\n")
    ray_up(laptop, checkout)
    for host in (head, *workers):
        wait_for(lambda host=host: "the second edition" in edition_on(host), 300, 3)
    wait_for(lambda: nodes_up(head) == 3, 300, 3)

    say("ray down")
    laptop.run("ray down --yes cluster-lab.yaml", checkout)
    for host in (head, *workers):
        wait_for(lambda host=host: "raylet/raylet" not in host.processes(), 300, 3)


def copy_checkout(laptop, head, workers):
    """Copy the project, and edit the marked places of its cluster file."""
    checkout = laptop.home / "longtail"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, checkout / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "constraints.txt"):
        shutil.copy(ROOT / name, checkout)
    config = yaml.safe_load((ROOT / "cluster-lab.yaml").read_text())
    config["provider"] |= {"head_ip": head.address, "worker_ips": [worker.address for worker in workers]}
    config["auth"]["ssh_user"] = "root"
    (checkout / "cluster-lab.yaml").write_text(yaml.safe_dump(config))
    return checkout


def ray_up(laptop, checkout):
    """Do what `make cluster-up` does, without fetching the build tools."""
    laptop.run(
        "rm -rf build dist && python -m build --wheel --no-isolation && cp constraints.txt dist/", checkout
    )
    laptop.run("ray up --yes cluster-lab.yaml", checkout)


def edition_on(host):
    return host.run("python -c 'from search_spaces.wording import EDITION; print(EDITION)'", status=None)


def nodes_up(head):
    output = head.run("RAY_AUTH_MODE=token ray list nodes --filter state=ALIVE --format json", status=None)
    return output.count('"node_id"')


def trials_in_mlflow(head):
    query = json.dumps({"experiment_ids": ["1"]})
    url = "http://127.0.0.1:5000/api/2.0/mlflow/runs/search"
    answer = json.loads(head.run(f"curl --silent --json '{query}' {url}"))
    return sorted(
        tag["value"] for run in answer["runs"] for tag in run["data"]["tags"] if tag["key"] == "trial"
    )
