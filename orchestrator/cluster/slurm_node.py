"""One node of a Slurm job. As a program it joins the head, and ends all of its Ray when its input closes."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path

from orchestrator.cluster import head
from orchestrator.core.platforms import adopt_orphans


def address() -> str:
    """The one by which Slurm knows this node."""
    shown = subprocess.run(["scontrol", "show", "node", os.environ["SLURMD_NODENAME"]], capture_output=True, text=True)
    with contextlib.suppress(OSError):
        named = re.search(r"NodeAddr=(\S+)", shown.stdout)
        if named and not (found := socket.gethostbyname(named[1])).startswith("127."):
            return found
    import ray

    return str(ray.util.get_node_ip_address())  # Debian gives a machine's own name as 127.0.1.1


def main(first: str, scratch: Path) -> None:
    """Ray uses the head's temporary folder, by the same path, on every node."""
    adopt_orphans()
    scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
    options = {"address": first, "node-ip-address": address(), "num-cpus": head.allotted_cpus()}
    # Other jobs may share the node, so no port is fixed.
    options |= dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0)
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
    command += [f"--{name}={value}" for name, value in options.items()]
    variables = {"RAY_worker_niceness": "0", **os.environ}
    node = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, env=variables)
    signal.signal(signal.SIGTERM, lambda *_: None)  # the driver decides when the cluster goes
    either: list[Future[object]] = [ThreadPoolExecutor(1).submit(work) for work in (node.wait, sys.stdin.read)]
    wait(either, return_when=FIRST_COMPLETED)
    head.end(scratch)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
