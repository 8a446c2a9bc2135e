"""The documented account set-up, and the launcher's bootstrap and node creation, against moto."""

import json
import shutil

from tests.cluster.hosts import ENVIRONMENT, ROOT, say
from tests.cluster.studies import documented_block, write_photos

# What `ray up` does before it reaches for SSH, and then what the head's autoscaler does for each type of worker.
LAUNCH = """
import copy, json, yaml
from ray.autoscaler._private.commands import _bootstrap_config
from ray.autoscaler._private.providers import _get_node_provider

config = _bootstrap_config(yaml.safe_load(open("cluster.yaml")), no_config_cache=True)
provider = _get_node_provider(config["provider"], config["cluster_name"])
for name, node_type in config["available_node_types"].items():
    tags = {"ray-node-type": "head" if name == "head" else "worker", "ray-user-node-type": name}
    provider.create_node(copy.deepcopy(node_type["node_config"]), tags, 1)
json.dump(config, open("bootstrapped.json", "w"))
"""


def check(network):
    laptop = network.add_host("laptop", AWS_DEFAULT_REGION="us-west-2", AWS_PAGER="")
    laptop.start_moto()
    write_photos(laptop)
    shutil.copy(ROOT / "cluster.yaml", laptop.home)
    (laptop.home / "dist").mkdir()
    # Older versions of the CLI do not read the endpoint from the environment.
    use_moto = f'aws() {{ command aws --endpoint-url {ENVIRONMENT["AWS_ENDPOINT_URL"]} "$@"; }}\n'

    def ask(question):
        return json.loads(laptop.run(f"{use_moto}aws {question} --output json"))

    say("the documented account set-up")
    laptop.run(use_moto + documented_block("aws s3 mb").replace("YOUR_ADDRESS", "192.0.2.7"))
    assert len(ask("s3api list-objects --bucket my-longtail")["Contents"]) == 128

    say("the launcher's bootstrap, and a node of each type")
    laptop.python(LAUNCH)
    instances = [
        instance for found in ask("ec2 describe-instances")["Reservations"] for instance in found["Instances"]
    ]
    launched = {
        instance["InstanceType"]: (
            instance["IamInstanceProfile"]["Arn"].rpartition("/")[2],
            instance.get("InstanceLifecycle"),
            [group["GroupName"] for group in instance["SecurityGroups"]],
        )
        for instance in instances
    }
    assert launched == {
        "r6i.xlarge": ("longtail-head", None, ["longtail"]),
        "g5.2xlarge": ("longtail-worker", "spot", ["longtail"]),
        "g5.12xlarge": ("longtail-worker", "spot", ["longtail"]),
    }, launched
    (group,) = ask("ec2 describe-security-groups --group-names longtail")["SecurityGroups"]
    assert [allowed["CidrIp"] for rule in group["IpPermissions"] for allowed in rule["IpRanges"]] == [
        "192.0.2.7/32"
    ]
