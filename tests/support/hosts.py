"""Hosts made of network namespaces, each with a /tmp and a home of its own. None has a route to anywhere else."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from tests.support import servers

RAY = str(Path(sys.executable).with_name("ray"))
DISK = "/mnt"  # each host sees its own folder here


def possible():
    return (
        bool(shutil.which("ip") and shutil.which("unshare"))
        and not subprocess.run(["unshare", "--net", "--mount", "true"]).returncode
    )


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network:
    def __init__(self, folder):
        self.folder, self.name, self.hosts = Path(folder), f"sweep-{uuid.uuid4().hex[:6]}", []
        self.token = secrets.token_hex(16)
        ip("netns", "add", self.name)
        ip("-n", self.name, "link", "add", "switch", "up", "type", "bridge")

    def add(self):
        self.hosts.append(Host(self, len(self.hosts) + 1))
        return self.hosts[-1]

    def close(self):
        for host in self.hosts:
            host.kill()
            ip("netns", "delete", host.name)
        ip("netns", "delete", self.name)


class Host:
    def __init__(self, network, number):
        self.name, self.address, self.disk = (
            f"{network.name}-{number}",
            f"10.77.0.{number}",
            network.folder / f"host-{number}",
        )
        (self.disk / "tmp").mkdir(parents=True)
        (self.disk / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would look for cloud metadata
        ip("netns", "add", self.name)
        ip(
            "-n",
            network.name,
            "link",
            "add",
            f"port{number}",
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            self.name,
        )
        ip("-n", network.name, "link", "set", f"port{number}", "master", "switch", "up")
        ip("-n", self.name, "address", "add", f"{self.address}/24", "dev", "eth0")
        for interface in ("lo", "eth0"):
            ip("-n", self.name, "link", "set", interface, "up")
        self.env = {
            **os.environ,
            "HOME": DISK,
            "TMPDIR": f"{DISK}/tmp",
            "RAY_TMPDIR": f"{DISK}/tmp",
            "XDG_CACHE_HOME": f"{DISK}/cache",
        }
        self.env |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": network.token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        }
        self.env |= {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "HF_HUB_OFFLINE": "1",
        }
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.stack = contextlib.ExitStack()

    def inside(self, *command):
        script = f'mount --bind "$0" {DISK} && cd {DISK} && exec "$@"'
        return ["ip", "netns", "exec", self.name, "sh", "-c", script, str(self.disk), *map(str, command)]

    def run(self, *command, check=True):
        done = subprocess.run(self.inside(*command), env=self.env, capture_output=True, text=True, timeout=400)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def start(self, *command):
        return self.stack.enter_context(servers.process(self.inside(*command), self.disk / "log", env=self.env))

    def start_ray(self, *options):
        self.start(
            RAY, "start", "--block", f"--node-ip-address={self.address}", "--object-store-memory=100000000", *options
        )
        servers.wait_for(lambda: "Ray runtime started" in (self.disk / "log").read_text(), "Ray")

    def kill(self):
        """Every process in this namespace was started by this object, or by one that was."""
        while pids := subprocess.run(["ip", "netns", "pids", self.name], capture_output=True, text=True).stdout.split():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        self.stack.close()
