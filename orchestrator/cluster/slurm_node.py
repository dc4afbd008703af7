"""This program joins one node of a Slurm job to the head, and ends all of that node's Ray when its input closes."""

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
from orchestrator.cluster.embedded import PATIENT_ENV
from orchestrator.core.platforms import adopt_orphans


def address() -> str:
    """Return the IP address by which Slurm knows this node, or else the one that Ray would choose."""
    shown = subprocess.run(["scontrol", "show", "node", os.environ["SLURMD_NODENAME"]], capture_output=True, text=True)
    node_address = re.search(r"NodeAddr=(\S+)", shown.stdout)
    if node_address:
        with contextlib.suppress(OSError):
            resolved = socket.gethostbyname(node_address[1])
            if not resolved.startswith("127."):  # Debian gives a machine's own name as 127.0.1.1
                return resolved
    import ray

    return str(ray.util.get_node_ip_address())


def main(head_address: str, scratch: Path) -> None:
    """Run Ray on this node until it dies or the standard input closes.

    `scratch` is the head's temporary folder, which Ray uses by the same path on every node.
    """
    adopt_orphans()
    scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
    options = [
        f"--address={head_address}",
        f"--node-ip-address={address()}",
        f"--num-cpus={head.allotted_cpus()}",
        # Other jobs may share the node, so no port is fixed.
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--dashboard-agent-listen-port=0",
    ]
    ray_process = subprocess.Popen(
        [sys.executable, "-m", "orchestrator.cluster.hooks.ray_command", "start", "--block", *options],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env={"RAY_worker_niceness": "0", **PATIENT_ENV, **os.environ},
    )
    signal.signal(signal.SIGTERM, lambda *_: None)  # the driver decides when the cluster goes
    threads = ThreadPoolExecutor(2)
    endings: list[Future[object]] = [threads.submit(ray_process.wait), threads.submit(sys.stdin.read)]
    wait(endings, return_when=FIRST_COMPLETED)
    head.kill_children_and_exit(scratch)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
