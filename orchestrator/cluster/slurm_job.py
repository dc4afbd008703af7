"""A Slurm job of `sweep slurm`: it starts Ray on the allocation, runs the sweep, and requeues itself in time."""

import contextlib
import math
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

from orchestrator.chains.chain import Chain
from orchestrator.cluster import launch, slurm_node
from orchestrator.cluster.embedded import USAGE_ENV, EmbeddedCluster
from orchestrator.commands.slurm import seconds
from orchestrator.core.errors import SweepError
from orchestrator.core.trial_record import ENDED
from orchestrator.store.sweeps import SweepStore

JOIN_PATIENCE = 600.0  # seconds. Python starts slowly from a busy network disk
LAST_MOMENT = 15.0  # before the time limit. A job that reaches the limit is not requeued
WHOLE_NODE = ["--nodes=1", "--ntasks=1", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
# With these, srun would give a node's Ray only one task's share of it.
PER_TASK = re.compile(r"(SLURM|SRUN)_(NTASKS|NPROCS|GPUS|GPU_BIND|CPU_BIND|CPUS_PER|TRES_)")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def saved_work(store: SweepStore) -> set[tuple[str, int]]:
    """What a next job would not do again."""
    trials = store.history().trials.values()
    ended = {(trial.id, -1) for trial in trials if trial.state in ENDED}
    return ended | {(trial.id, trial.resume_point.step) for trial in trials if trial.resume_point}


@contextlib.contextmanager
def _cluster(nodes: int, preload: list[str], closing_in: threading.Event) -> Iterator[str]:
    """Gives its address. On one node the sweep starts its own, on loopback."""
    if nodes == 1:
        yield "local"
        return
    os.environ.update(USAGE_ENV, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(SWEEP_HOME=os.path.expanduser("~"))
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(contextlib.closing(EmbeddedCluster(preload, listen=slurm_node.address())))
        address, others = first.wait()["address"], []
        program = [sys.executable, "-m", "orchestrator.cluster.slurm_node", address, first.scratch]
        variables = {name: value for name, value in os.environ.items() if not PER_TASK.match(name)}
        for node, gpus in _allotted_gpus().items():
            if node != os.environ["SLURMD_NODENAME"]:
                command = ["srun", f"--nodelist={node}", *WHOLE_NODE, *[f"--gpus={gpus}"] * bool(gpus), *program]
                others.append(stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=variables)))
        for other in others:  # all at once, and not each when the last has ended
            stack.callback(other.stdin.close)  # type: ignore[union-attr]
        _wait_for_nodes(address, others, closing_in)
        yield address


def _allotted_gpus() -> dict[str, int]:
    """By node. A step that does not name them gets only those of one task."""

    def show(*what: str) -> str:
        return subprocess.run(["scontrol", "--details", "show", *what], stdout=subprocess.PIPE, text=True).stdout

    gpus = dict.fromkeys(show("hostnames", os.environ["SLURM_JOB_NODELIST"]).split(), 0)
    for nodes, given in re.findall(r" Nodes=(\S+) .* GRES=(\S+)", show("job", os.environ["SLURM_JOB_ID"])):
        count = sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", given)))
        gpus |= dict.fromkeys(show("hostnames", nodes).split(), count)
    return gpus


def _wait_for_nodes(address: str, others: "list[subprocess.Popen[bytes]]", closing_in: threading.Event) -> None:
    import ray

    from orchestrator.cluster import connection

    nodes, deadline = 1 + len(others), time.monotonic() + JOIN_PATIENCE
    with connection.connected(address):
        while (joined := sum(node["Alive"] for node in ray.nodes())) < nodes and not closing_in.wait(0.5):
            if any(other.poll() is not None for other in others) or time.monotonic() > deadline:
                raise SweepError(
                    f"Only {joined} of {nodes} nodes have joined Ray at {address}. Each must see {sys.executable}, "
                    "and reach the others on any port."
                )
        say(f"Ray {connection.capacity(fixed=True)}.")


def _seconds_left(job: str) -> float:
    shown = subprocess.run(["squeue", "--noheader", f"--jobs={job}", "--format=%L"], capture_output=True, text=True)
    return math.inf if (left := seconds(shown.stdout)) is None else left


def _drive(arguments: list[str], job: str, closing_in: threading.Event) -> int:
    with subprocess.Popen([sys.executable, "-m", "orchestrator", *arguments]) as driver:
        while driver.poll() is None and not closing_in.wait(0.2):
            pass
        if driver.poll() is None:
            say("The job's time limit is near.")
            driver.terminate()  # which pauses the trials
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(min(max(_seconds_left(job) - LAST_MOMENT, 1), 86400))
            driver.terminate()  # and a second ends them at once
    return driver.returncode if driver.returncode >= 0 else 128 - driver.returncode


def main(command: str, arguments: list[str]) -> int:
    if not (job := os.environ.get("SLURM_JOB_ID")):
        raise SweepError("This is a batch script. Give it to sbatch.")
    if command not in ("run", "doctor"):
        raise SweepError(f"This script takes `doctor` or no argument, not {command}.")
    closing_in = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: closing_in.set())
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it to the driver too, which pauses
    chain = Chain(arguments[0], arguments[1:])
    stores = list(chain.stores().values())
    before, preload = list(map(saved_work, stores)), launch.preload_for(chain)
    with _cluster(int(os.environ["SLURM_JOB_NUM_NODES"]), preload, closing_in) as address:
        status = _drive([command, f"--address={address}", "--", *arguments], job, closing_in)
    if not (command == "run" and closing_in.is_set() and status == 128 + signal.SIGTERM):
        return status
    # The first job may have spent its time on preparing data, which is kept.
    gained = any(saved_work(store) > earlier for store, earlier in zip(stores, before, strict=True))
    if not gained and os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        raise SweepError(
            "No trial ended or saved in this job, so another would get no further, and it is not requeued. "
            "Raise --time, or have the trials save checkpoints."
        )
    say(f"Job {job} is requeued, and will go on from the store.")
    if subprocess.run(["scontrol", "requeue", job]).returncode:
        raise SweepError("Slurm did not requeue the job. Give the same script to sbatch again.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], sys.argv[2:]))
    except SweepError as error:
        sys.exit(str(error))
