"""Test hosts on a private bridge. Each has its own network, processes, /tmp, home and Python environment."""

import shlex
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil

from tests.servers import BIN, wait_for

ROOT = Path(__file__).parents[2]
SUBNET = "10.77.0"
ENVIRONMENT = {
    "PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
    "PIP_NO_INDEX": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test-key-id",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": f"http://{SUBNET}.1:9000",
}
BOOT = """
hostname {name}
mount --bind {folder}/tmp /tmp
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /run
mount --bind {folder}/passwd /etc/passwd
mount --bind {hosts} /etc/hosts
mount -t overlay overlay -o lowerdir={prefix},upperdir={folder}/python,workdir={folder}/overlay {prefix}
ip link set lo up
touch {folder}/booted
sleep infinity &
wait
"""


def say(text):
    print(f"  {time.strftime('%H:%M:%S')} {text}", flush=True)


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


class Network:
    """A bridge, and the hosts on it. The first host has the address ending in 1."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.hosts = []
        self.hosts_file = folder / "hosts"
        self.hosts_file.write_text("127.0.0.1 localhost\n")
        self.bridge = f"br-{folder.name}"

    def __enter__(self):
        ip("link", "add", "name", self.bridge, "type", "bridge")
        ip("link", "set", self.bridge, "up")
        return self

    def __exit__(self, *_):
        for host in self.hosts:
            host.power_off()

    def add_host(self, name, **environment):
        host = Host(self, name, f"{SUBNET}.{len(self.hosts) + 1}", environment)
        self.hosts.append(host)
        with self.hosts_file.open("a") as file:
            file.write(f"{host.address} {name}\n")
        host.power_on()
        return host


class Host:
    def __init__(self, network, name, address, environment):
        self.network = network
        self.name = name
        self.address = address
        self.folder = network.folder / name
        self.home = self.folder / "home"
        self.log = self.folder / "commands.log"
        self.environment = ENVIRONMENT | {"HOME": str(self.home)} | environment
        for part in ("home", "tmp", "python", "overlay"):
            (self.folder / part).mkdir(parents=True)
        (self.folder / "tmp").chmod(0o1777)
        others = [
            line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")
        ]
        (self.folder / "passwd").write_text("\n".join([f"root:x:0:0::{self.home}:/bin/bash", *others, ""]))
        exports = [f"export {key}={shlex.quote(value)}\n" for key, value in self.environment.items()]
        (self.home / ".bashrc").write_text("".join(exports))

    def power_on(self):
        (self.folder / "booted").unlink(missing_ok=True)
        script = BOOT.format(
            name=self.name, folder=self.folder, hosts=self.network.hosts_file, prefix=sys.prefix
        )
        namespaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--mount-proc", "--kill-child"]
        self._unshare = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-ec", script], stderr=subprocess.PIPE
        )
        wait_for(lambda: (self.folder / "booted").exists() or self._unshare.poll() is not None)
        assert self._unshare.poll() is None, self._unshare.stderr.read().decode()
        (self._init,) = psutil.Process(self._unshare.pid).children()
        cable = f"veth{self._init.pid}"
        ip("link", "add", "name", cable, "type", "veth", "peer", "name", "eth0", "netns", self._init.pid)
        ip("link", "set", cable, "master", self.network.bridge, "up")
        self.run(f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up")
        assert "default" not in self.run("ip route")

    def power_off(self):
        """Kill the host's first process, which takes all its others with it."""
        if self._unshare.poll() is None:
            self._init.kill()
            self._unshare.wait()

    def start(self, command, log, cwd=None):
        """Start a shell command on the host, with all its output in `log`."""
        script = f"cd {shlex.quote(str(cwd or self.home))} && {command}"
        with open(log, "a") as file:
            return subprocess.Popen(
                ["nsenter", "--target", str(self._init.pid), "--all", "bash", "-ec", script],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    def run(self, command, cwd=None, status=0, seconds=900):
        """Run a shell command on the host, check its exit status, and return its output."""
        with self.log.open("a") as file:
            file.write(f"\n$ {command}\n")
            start = file.tell()
        ended = self.start(command, self.log, cwd).wait(seconds)
        output = self.log.read_bytes()[start:].decode(errors="replace")
        assert status in (None, ended), f"On {self.name}, `{command}` exited with {ended}:\n{output[-4000:]}"
        return output

    def processes(self):
        """List the command lines of what runs on the host."""
        return self.run("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' || true")

    def uninstall_longtail(self):
        """Leave the dependencies, as on a machine where `pip install` has nothing more to fetch."""
        packages = sysconfig.get_path("purelib")
        self.run(f"rm -r {packages}/*longtail_sweep* {BIN}/longtail")

    def start_sshd(self, public_key):
        (self.home / ".ssh").mkdir(exist_ok=True)
        (self.home / ".ssh/authorized_keys").write_text(public_key)
        key = self.folder / "host_key"
        self.run(f"test -f {key} || ssh-keygen -q -t ed25519 -N '' -f {key}")
        options = (
            f"-f /dev/null -h {key} -o StrictModes=no -o PasswordAuthentication=no -E {self.folder}/sshd.log"
        )
        self.run(f"mkdir -p /run/sshd && /usr/sbin/sshd {options}")

    def start_moto(self):
        """Stand in for AWS. Every host's clients look for it on the first host."""

        self.start(f"moto_server -H {self.address} -p 9000", self.folder / "moto.log")
        self.run(
            f"until python -c 'import socket; socket.create_connection((\"{self.address}\", 9000))'; do sleep 1; done"
        )

    def python(self, code, status=0):
        return self.run(f"python -c {shlex.quote(code)}", status=status)
