"""A lab's own machines: the real `ray up` over SSH, the documented job, a lost host, new code, and `ray down`."""

import json
import shutil

import pandas as pd
import yaml
from huggingface_hub.constants import HF_HUB_CACHE

from orchestrator.execution.ray.session import PACKAGES
from tests.cluster.hosts import ROOT, say
from tests.cluster.studies import documented, download, scores_in, slowly, upload_photos, write_study
from tests.servers import wait_for

EXPERIMENTS = {
    "two": {"training": {"workers": 2, "max_epochs": 30, "loss": slowly(0.2)}},
    "one": {"grid": {"training.sampling": ["natural", "uniform"]}},
    "svm": {"method": "svm", "remedy": "logit_adjust"},
    "inception": {
        "dataset": {"shape": "uniform", "classes": 4, "images": 8},
        "model": {"name": "inception_v3", "weights": "pretrained", "image_size": 299},
        "training": {"workers": 2, "optimizer": "sgd", "lr": 0.0045, "batch_size": 16, "max_epochs": 8},
    },
}
WORKSPACE = "s3://birds/runs"


def check(network):
    # No host can download, so all read the published weights from this machine's cache.
    laptop = network.add_host("laptop", RAY_AUTH_MODE="token", HF_HUB_CACHE=HF_HUB_CACHE)
    # One core on each worker and none on the head, so that a trial with two workers must span two hosts.
    head = network.add_host("head", RAY_OVERRIDE_RESOURCES='{"CPU": 0}', HF_HUB_CACHE=HF_HUB_CACHE)
    workers = [
        network.add_host(name, RAY_OVERRIDE_RESOURCES='{"CPU": 1}', HF_HUB_CACHE=HF_HUB_CACHE)
        for name in ("worker1", "worker2")
    ]
    laptop.run("mkdir .ssh && ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519")
    public_key = (laptop.home / ".ssh/id_ed25519.pub").read_text()
    for host in (head, *workers):
        host.uninstall_longtail()
        host.start_sshd(public_key)
    checkout = copy_checkout(laptop, head, workers)
    study = write_study(laptop.home / "study", upload_photos(laptop), WORKSPACE, EXPERIMENTS)

    say("ray up, and the documented job")
    ray_up(laptop, checkout)
    job_log = laptop.folder / "job.log"
    laptop.start("ray dashboard cluster-lab.yaml", laptop.folder / "dashboard.log", checkout)
    laptop.run("until ray job list --address http://127.0.0.1:8265; do sleep 2; done", seconds=120)
    job = laptop.start(documented("ray job submit"), job_log, study)
    wait_for(lambda: "two: epoch" in job_log.read_text() or job.poll() is not None, 600, 1)
    assert all("RayTrainWorker" in worker.processes() for worker in workers), job_log.read_text()

    say("a worker host loses power in the two-worker fine-tune, and comes back")
    workers[1].power_off()
    wait_for(lambda: "was lost, and will resume" in job_log.read_text() or job.poll() is not None, 600, 1)
    workers[1].power_on()
    workers[1].start_sshd(public_key)
    assert job.wait(1200) == 0, job_log.read_text()
    assert "was lost, and will resume" in job_log.read_text()
    assert f"Report: {WORKSPACE}/report/index.html" in job_log.read_text()

    say("the report, MLflow, and the same study on one machine")
    fetched = download(laptop, WORKSPACE, laptop.home / "fetched")
    assert "<table" in (fetched / "report/index.html").read_text()
    accuracy = pd.read_csv(fetched / "report/results.csv", index_col="experiment")["accuracy"]
    assert accuracy["inception"] > 50  # twice what guessing scores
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
