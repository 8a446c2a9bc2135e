"""Real servers on 127.0.0.1: a two-node Ray, MLflow and S3. Each ends only the processes that it started."""

import os
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

import psutil

from orchestrator.execution.ray.private_api import without_cloud_lookup
from orchestrator.execution.ray.session import RAY_ENVIRONMENT, environment, free_port

BIN = Path(sys.executable).parent
BUSY_TITLES = ("ray::ResourceTrainable", "ray::TrialActor", "ray::RayTrainWorker", "ray::run_task")


def wait_for(condition, seconds=120, every=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__code__.co_filename}:{condition.__code__.co_firstlineno}")
        time.sleep(every)
    return found


def answers(url):
    with suppress(OSError):
        return urllib.request.urlopen(url, timeout=2).status == 200
    return False


def family(process):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill_family(process):
    for member in family(process):
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def longtail(*arguments, log, **options):
    """Start the command, with all its output in `log`."""
    with open(log, "a") as file:
        return subprocess.Popen([BIN / "longtail", *map(str, arguments)], stdout=file, stderr=file, **options)


@contextmanager
def serving(handler):
    """Answer HTTP requests with a handler class, and yield the address."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class MlflowServer:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.process = None
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        store = ["--backend-store-uri", "sqlite:///mlflow.db", "--artifacts-destination", "artifacts"]
        command = [
            BIN / "mlflow",
            "server",
            "--host",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--workers",
            "1",
            *store,
        ]
        with open(self.folder / "server.log", "a") as log:
            settings = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, env=settings)
        return self

    def ready(self):
        wait_for(lambda: answers(f"{self.url}/health"), every=0.3)
        return self

    def kill(self):
        kill_family(self.process)


def runs_in(uri, study):
    from storage.tracking.store import Tracking

    client, experiment = Tracking(uri).connect(study)
    return client, client.search_runs([experiment])


@contextmanager
def s3_server():
    port = free_port()
    process = subprocess.Popen(
        [BIN / "moto_server", "-H", "127.0.0.1", "-p", str(port)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/moto-api/"))
        yield f"http://127.0.0.1:{port}"
    finally:
        kill_family(process)


class TwoNodes:
    """One CPU on each node, so that a trial with two workers must span both."""

    def __init__(self, cluster, dashboard):
        self.cluster = cluster
        self.dashboard = dashboard
        self.address = cluster.address
        self.add_worker()

    def add_worker(self):
        self.worker = self.cluster.add_node(num_cpus=1, object_store_memory=128 << 20)

    def replace_worker(self):
        self.cluster.remove_node(self.worker, allow_graceful=False)
        self.add_worker()

    @contextmanager
    def with_claimed_gpu(self):
        """Add a node for a while, which has no CPU, and a GPU that torch cannot use."""
        import ray

        node = self.cluster.add_node(num_cpus=0, num_gpus=1, object_store_memory=128 << 20)
        try:
            yield node
        finally:
            self.cluster.remove_node(node)
        wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) == 2)

    def busy_workers(self):
        """List the processes under our own nodes that are running a trial or a task."""
        found = []
        for node in self.cluster.list_all_nodes():
            for process in family(node.all_processes["raylet"][0].process):
                with suppress(psutil.Error):
                    if " ".join(process.cmdline()).startswith(BUSY_TITLES):
                        found.append(process)
        return found


@contextmanager
def two_nodes():
    port = free_port()
    settings = RAY_ENVIRONMENT | {
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}",
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    }
    with environment(settings):
        from ray.cluster_utils import Cluster

        prompt = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 1000,
            "health_check_failure_threshold": 8,
        }
        head = {
            "num_cpus": 1,
            "include_dashboard": True,
            "dashboard_port": port,
            "object_store_memory": 128 << 20,
        }
        head |= {"dashboard_agent_listen_port": free_port(), "_system_config": prompt}
        with without_cloud_lookup("StateHead,JobHead,NodeHead"):
            cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            yield TwoNodes(cluster, f"http://127.0.0.1:{port}")
        finally:
            cluster.shutdown()
