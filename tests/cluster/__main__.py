"""`make cluster-check`: launch real clusters on test hosts that have no route out of this machine."""

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster.hosts import ROOT, Network

# Each check, with the programs that it needs and their Debian packages.
OVER_SSH = {"sshd": "openssh-server", "ssh": "openssh-client", "rsync": "rsync", "curl": "curl"}
CHECKS = {
    "main_job": OVER_SSH,
    "lab": OVER_SSH,
    "autoscaling": {},
    "aws": {"aws": "awscli"},
    "slurm": {"slurmctld": "slurmctld", "slurmd": "slurmd", "sbatch": "slurm-client", "munged": "munge"},
}
FOR_EVERY_CHECK = {"ip": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}
OWN_NAMESPACES = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


def what_is_missing(checks):
    if sys.platform != "linux" or os.geteuid() != 0:
        return "Linux, and root, to make namespaces. A virtual machine or a privileged container will do"
    programs = FOR_EVERY_CHECK | {
        name: package for check in checks for name, package in CHECKS[check].items()
    }
    if packages := sorted({package for name, package in programs.items() if not shutil.which(name)}):
        return f"more programs. On Debian: apt-get install --no-install-recommends {' '.join(packages)}"
    if subprocess.run([*OWN_NAMESPACES, "ip", "link", "add", "bridge0", "type", "bridge"]).returncode:
        return "a kernel that lets it make namespaces and a network bridge"
    if any(Path(folder).is_relative_to("/tmp") for folder in (ROOT, sys.prefix)):
        return "a checkout outside /tmp, since each test host has a /tmp of its own"
    return None


def main():
    parser = argparse.ArgumentParser(prog="make cluster-check ARGS=", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"some of {', '.join(CHECKS)}; by default all")
    checks = parser.parse_args().checks or list(CHECKS)
    if unknown := set(checks) - set(CHECKS):
        parser.error(f"no such check: {', '.join(unknown)}")
    # As the first process of its own namespaces, it can reach nothing outside, and all that it starts ends with it.
    if os.getpid() != 1 or Path("/proc/net/route").read_text().count("\n") > 1:
        if missing := what_is_missing(checks):
            sys.exit(f"The cluster check cannot run here. It needs {missing}.")
        os.execvp("unshare", [*OWN_NAMESPACES, sys.executable, "-m", "tests.cluster", *checks])
    scratch = Path(tempfile.mkdtemp(prefix="longtail-cluster-", dir="/var/tmp"))
    print(f"Logs are in {scratch}, which stays if a check fails.", flush=True)
    for check in checks:
        began = time.monotonic()
        with Network(scratch / check) as network:
            importlib.import_module(f"tests.cluster.{check}").check(network)
        print(f"{check}: passed in {time.monotonic() - began:.0f} s", flush=True)
    shutil.rmtree(scratch)


main()
