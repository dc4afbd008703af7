"""This program is a Slurm job: it starts Ray on the allocation, runs the sweep, and requeues itself in time.

The batch scripts that `sweep slurm` has printed name this module, so it must keep its name and its arguments.
"""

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
from collections.abc import Callable, Iterator

from orchestrator.chains.chain import Chain
from orchestrator.cluster import launch, slurm_node
from orchestrator.cluster.embedded import START_TIMEOUT, USAGE_ENV, EmbeddedCluster
from orchestrator.cluster.slurm_progress import SavedWork, obstacle_to_another_job
from orchestrator.cluster.slurm_time import SECONDS_PER_DAY, parse_duration
from orchestrator.core.errors import StartInterrupted, SweepError

FINAL_MARGIN = 15.0  # seconds before the time limit. A job that reaches the limit is not requeued
SIGNAL_STATUS_BASE = 128  # as in a shell, the status after a signal is this plus the signal's number
TERMINATED = SIGNAL_STATUS_BASE + signal.SIGTERM
WHOLE_NODE_OPTIONS = ["--nodes=1", "--ntasks=1", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
# With these variables, srun would give a node's Ray only one task's share of the node.
PER_TASK_VARIABLE = re.compile(r"(SLURM|SRUN)_(NTASKS|NPROCS|GPUS|GPU_BIND|CPU_BIND|CPUS_PER|TRES_)")


def main(command: str, arguments: list[str]) -> int:
    """Run `sweep run` or `sweep doctor` on the allocation, and return the exit status.

    `command` is "run" or "doctor", and `arguments` are the spec and its overrides. Slurm sends SIGUSR1 shortly before
    the time limit. The sweep is then paused, and the job is requeued.
    """
    job_id = os.environ.get("SLURM_JOB_ID")
    if not job_id:
        raise SweepError("This is a batch script. Give it to sbatch.")
    if command not in ("run", "doctor"):
        raise SweepError(f"This script takes `doctor` or no argument, not {command}.")
    limit_is_near = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: limit_is_near.set())
    is_cancelled = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_cancelled.set())  # Slurm sends it to the driver too, which pauses

    def is_interrupted() -> bool:
        return limit_is_near.is_set() or is_cancelled.is_set()

    chain = Chain(arguments[0], arguments[1:])
    stores = list(chain.stores().values())
    work_before = SavedWork.read(stores, job_id)
    preload = launch.preload_for(chain)
    try:
        with _ray_on_allocation(int(os.environ["SLURM_JOB_NUM_NODES"]), preload, is_interrupted) as address:
            status = _run_driver([command, f"--address={address}", "--", *arguments], job_id, limit_is_near)
    except StartInterrupted as interruption:
        _say(str(interruption))
        status = TERMINATED

    was_paused_for_limit = limit_is_near.is_set() and status == TERMINATED
    if command != "run" or not was_paused_for_limit:
        return status
    _requeue(job_id, obstacle_to_another_job(work_before, SavedWork.read(stores, job_id)))
    return 0


def _requeue(job_id: str, obstacle: str | None) -> None:
    """Have Slurm run this job again. Raise SweepError if it refuses, or if something keeps jobs from getting on."""
    # The first job may have spent all its time on downloads, which are kept outside the store.
    is_first_job = os.environ.get("SLURM_RESTART_COUNT", "0") == "0"
    if obstacle and not is_first_job:
        raise SweepError(f"Job {job_id} is not requeued, since another would get no further. {obstacle}")
    _say(f"Job {job_id} is requeued, and will go on from the store.")
    if subprocess.run(["scontrol", "requeue", job_id]).returncode != 0:
        raise SweepError("Slurm did not requeue the job. Give the same script to sbatch again.")


@contextlib.contextmanager
def _ray_on_allocation(node_count: int, preload: list[str], is_interrupted: Callable[[], bool]) -> Iterator[str]:
    """Run Ray on all nodes of the job, and yield the head's address.

    For a job with one node, this starts nothing and yields `launch.EMBEDDED`, so the sweep starts its own cluster.
    """
    if node_count == 1:
        yield launch.EMBEDDED
        return
    os.environ.update(USAGE_ENV, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(SWEEP_HOME=os.path.expanduser("~"))
    with contextlib.ExitStack() as stack:
        head = stack.enter_context(contextlib.closing(EmbeddedCluster(preload, listen=slurm_node.address())))
        address = head.wait(is_interrupted)["address"]
        steps = []
        for node, gpus in _allotted_gpus().items():
            if node != os.environ["SLURMD_NODENAME"]:
                steps.append(stack.enter_context(_start_node(node, gpus, address, head.scratch)))
        # The stack unwinds in reverse, so every step's input is closed, which ends it, before any step is waited for.
        for step in steps:
            assert step.stdin is not None
            stack.callback(step.stdin.close)
        _wait_for_nodes(address, steps, is_interrupted)
        yield address


def _start_node(node: str, gpus: int, head_address: str, scratch: str) -> "subprocess.Popen[bytes]":
    """Start a Slurm job step (an `srun`) that runs Ray on a whole node until its standard input is closed."""
    command = ["srun", f"--nodelist={node}", *WHOLE_NODE_OPTIONS]
    if gpus:  # a step that does not name them gets only those of one task
        command.append(f"--gpus={gpus}")
    command += [sys.executable, "-m", "orchestrator.cluster.slurm_node", head_address, scratch]
    variables = {name: value for name, value in os.environ.items() if not PER_TASK_VARIABLE.match(name)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=variables)


def _allotted_gpus() -> dict[str, int]:
    """Return how many GPUs the job has on each of its nodes, by the node's name."""
    gpus = dict.fromkeys(_scontrol_show("hostnames", os.environ["SLURM_JOB_NODELIST"]).split(), 0)
    job_details = _scontrol_show("job", os.environ["SLURM_JOB_ID"])
    # A line there reads like " Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0-1)".
    for node_list, resources in re.findall(r" Nodes=(\S+) .* GRES=(\S+)", job_details):
        counts = re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", resources)
        for node in _scontrol_show("hostnames", node_list).split():
            gpus[node] = sum(int(count) for count in counts)
    return gpus


def _scontrol_show(entity: str, name: str) -> str:
    return subprocess.run(["scontrol", "--details", "show", entity, name], stdout=subprocess.PIPE, text=True).stdout


def _wait_for_nodes(address: str, steps: "list[subprocess.Popen[bytes]]", is_interrupted: Callable[[], bool]) -> None:
    """Wait until every step's node has joined Ray. Raise SweepError if one does not come, or StartInterrupted."""
    from orchestrator.cluster import connection, nodes

    expected = 1 + len(steps)
    deadline = time.monotonic() + START_TIMEOUT
    with connection.connected(address):
        while True:
            joined = len(nodes.live_nodes())
            if is_interrupted():
                raise StartInterrupted(f"Interrupted when {joined} of {expected} nodes had joined Ray.")
            if joined >= expected:
                break
            a_step_has_ended = any(step.poll() is not None for step in steps)
            if a_step_has_ended or time.monotonic() > deadline:
                raise SweepError(
                    f"Only {joined} of {expected} nodes have joined Ray at {address}. Each must see {sys.executable}, "
                    "and reach the others on any port."
                )
            time.sleep(0.5)
        _say(f"Ray {nodes.capacity(fixed=True)}.")


def _run_driver(arguments: list[str], job_id: str, limit_is_near: threading.Event) -> int:
    """Run a `sweep` command, stop it in time if the limit comes near, and return its status as a shell would."""
    with subprocess.Popen([sys.executable, "-m", "orchestrator", *arguments]) as driver:
        while driver.poll() is None:
            if limit_is_near.wait(0.2):
                break
        if driver.poll() is None:
            _say("The job's time limit is near.")
            driver.terminate()  # the first SIGTERM pauses the trials
            seconds_to_save = min(max(_seconds_left(job_id) - FINAL_MARGIN, 1), SECONDS_PER_DAY)
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(seconds_to_save)
            driver.terminate()  # and a second ends them at once
    if driver.returncode < 0:  # it is minus the number of the signal that killed the driver
        return SIGNAL_STATUS_BASE - driver.returncode
    return driver.returncode


def _seconds_left(job_id: str) -> float:
    """Return the seconds until the job's time limit, or infinity if Slurm names none."""
    shown = subprocess.run(["squeue", "--noheader", f"--jobs={job_id}", "--format=%L"], capture_output=True, text=True)
    seconds = parse_duration(shown.stdout)
    return math.inf if seconds is None else seconds


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], sys.argv[2:]))
    except SweepError as error:
        sys.exit(str(error))
