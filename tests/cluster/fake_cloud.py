"""Ray's fake provider, with a quota. Its nodes are processes on one host, and their GPUs are only claimed."""

import json
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider
from ray.autoscaler.tags import TAG_RAY_USER_NODE_TYPE


class FakeCloud(FakeMultiNodeProvider):
    """Reads how many nodes of each type it may run from `quota.json`, and lists those that run in `nodes.json`."""

    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self._nodes[FAKE_HEAD_NODE_ID]["tags"][TAG_RAY_USER_NODE_TYPE] = "head"
        self._write_nodes()

    def _running(self):
        types = [node["tags"][TAG_RAY_USER_NODE_TYPE] for node in self._nodes.values()]
        return sorted(name for name in types if name != "head")

    def _write_nodes(self):
        (Path.home() / "nodes.partial").write_text(json.dumps(self._running()))
        (Path.home() / "nodes.partial").replace(Path.home() / "nodes.json")

    def _create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        name = tags[TAG_RAY_USER_NODE_TYPE]
        with self.lock:
            with (Path.home() / "requests.txt").open("a") as file:
                file.write(f"{name}\n")
            if self._running().count(name) >= json.loads((Path.home() / "quota.json").read_text()).get(
                name, 0
            ):
                raise RuntimeError(f"MaxSpotInstanceCountExceeded: {name}")
            resources = resources | {"object_store_memory": 100 << 20}
            super()._create_node_with_resources_and_labels(node_config, tags, count, resources, labels)
            self._write_nodes()

    def terminate_node(self, node_id):
        with self.lock:
            super().terminate_node(node_id)
            self._write_nodes()
