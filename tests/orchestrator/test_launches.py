"""The ways to launch a run that need a process of their own."""

import http.server
import json
import os
import subprocess
import sys

import pytest

from tests.servers import longtail, serving

pytestmark = pytest.mark.ray
UNIFORM = {"shape": "uniform", "classes": 3, "images": 7}
NOTEBOOK = """
import json, os, sys, ray, orchestrator
from orchestrator.execution.ray.private_api import without_cloud_lookup

def own_ray():
    with without_cloud_lookup():
        ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    assert ray.get(ray.put(7)) == 7
    ray.shutdown()

study = json.load(open("study.yaml"))
own_ray()
os.environ["http_proxy"] = sys.argv[1]
first = orchestrator.run(study).results
study["experiments"]["two"] = {"training": {"workers": 2}}
second = orchestrator.run(study).results
del os.environ["http_proxy"]
own_ray()
print(json.dumps([list(first["trial"]), list(second["trial"])]))
"""


def test_a_notebook_runs_edits_and_runs_again_behind_a_proxy(study, tmp_path):
    proxied = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def refuse(self):
            proxied.append((self.path, self.headers.get("Authorization")))
            self.send_error(502)

        do_GET = do_POST = do_CONNECT = refuse

    study({"one": {}}, dataset=UNIFORM, name="notebook")
    with serving(Proxy) as url:
        variables = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        variables |= {"HOME": str(tmp_path)}
        variables.pop("RAY_API_SERVER_ADDRESS", None)  # that of the tests' shared Ray
        done = subprocess.run(
            [sys.executable, "-c", NOTEBOOK, url],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
            timeout=900,
        )
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout.splitlines()[-1])
    assert (len(second), second[:1]) == (2, first)
    assert (tmp_path / "runs/notebook/logs/longtail.log").read_text().count("1 trial to run on") == 2
    assert proxied == []


@pytest.mark.parametrize("name", ["run", "fit"])
def test_a_job_that_has_only_ray_address_looks_for_gpus_on_the_cluster(
    nodes, study, backbones, images, tmp_path, name
):
    backbone = backbones / "resnet"
    arguments = {
        "run": [study({"a": {}}, model={"name": str(backbone)})],
        "fit": [images, "--model", backbone, "-o", "model"],
    }[name]
    log = tmp_path / "job.log"
    variables = os.environ | {"RAY_ADDRESS": nodes.address}
    job = longtail(
        name, *arguments, "--device", "gpu", "--max-wait", 0.03, log=log, env=variables, cwd=tmp_path
    )
    assert job.wait(300) == 3, log.read_text()
    assert "gave up waiting for 1 GPU" in log.read_text()
