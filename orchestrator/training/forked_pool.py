"""Runs one function in forked processes, which inherit it and all that it refers to.

The standard library's pools can hang when a process dies in the middle of a message, and their processes outlive a
parent that is killed. Here each process has a pipe of its own and one job at a time, so neither can happen.
"""

import contextlib
import ctypes
import gc
import math
import multiprocessing.connection
import os
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from orchestrator.core.errors import TrialError

PR_SET_PDEATHSIG = 1
RAISED = b""  # what a process sends in place of a result when the function has raised


class ProcessDied(TrialError):
    """A process of the pool has ended in the middle of its work."""


@dataclass
class Job:
    """One call of the pool's function. It is done once it has a result."""

    argument: bytes
    result: bytes | None = None


@dataclass
class _Process:
    """A forked process, and the job that it works on."""

    pid: int
    pipe: Connection
    job: Job | None = None


class ForkedPool:
    """Calls a function in up to `size` processes, which are forked as they are needed. Size 0 means in this process.

    A call that raises in another process is repeated in this one, so that the caller gets the exception itself.
    """

    def __init__(self, function: Callable[[bytes], bytes], size: int) -> None:
        self._function = function
        self._size = size
        self._processes: list[_Process] = []

    def submit(self, job: Job) -> None:
        """Start a job, after waiting for a process to become free."""
        if not self._size:
            job.result = self._function(job.argument)
            return
        process = self._free_process()
        process.job = job
        with self._noticing_death(process):
            process.pipe.send_bytes(job.argument)

    def result(self, job: Job) -> bytes:
        """Wait for a job that was submitted, and return its result."""
        while job.result is None:
            self._collect(timeout=None)
        if job.result == RAISED:
            job.result = self._function(job.argument)
        return job.result

    def close(self) -> None:
        """End all processes at once."""
        while self._processes:
            self._end(self._processes[-1])

    def _free_process(self) -> _Process:
        """Return a process without a job, which is forked or awaited if there is none."""
        self._collect(timeout=0)
        while True:
            for process in self._processes:
                if process.job is None:
                    return process
            if len(self._processes) < self._size:
                self._fork()
            else:
                self._collect(timeout=None)

    def _collect(self, timeout: float | None) -> None:
        """Take in the results that are ready, waiting so many seconds for the first."""
        busy_pipes = [process.pipe for process in self._processes if process.job]
        ready_pipes = multiprocessing.connection.wait(busy_pipes, timeout)
        for process in self._processes:
            if process.job and process.pipe in ready_pipes:
                with self._noticing_death(process):
                    process.job.result = process.pipe.recv_bytes()
                process.job = None

    def _fork(self) -> None:
        parent_end, child_end = multiprocessing.connection.Pipe()
        pid = os.fork()
        if pid == 0:
            parent_ends = [parent_end, *(process.pipe for process in self._processes)]
            _serve(self._function, child_end, parent_ends)
        self._processes.append(_Process(pid=pid, pipe=parent_end))
        child_end.close()

    @contextlib.contextmanager
    def _noticing_death(self, process: _Process) -> Iterator[None]:
        """Turn a broken pipe into ProcessDied."""
        try:
            yield
        except (EOFError, OSError):
            exit_code = self._end(process)
            how = f"by signal {-exit_code}" if exit_code < 0 else f"with status {exit_code}"
            raise ProcessDied(
                f"A process that prepares the data was ended {how}. The machine may be out of memory. "
                "Run the same command again to continue."
            ) from None

    def _end(self, process: _Process) -> int:
        """Kill a process if it still runs, and return its exit code."""
        self._processes.remove(process)
        status = 0
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # this process may ignore SIGCHLD
            os.kill(process.pid, signal.SIGKILL)
            _, status = os.waitpid(process.pid, 0)
        process.pipe.close()
        return os.waitstatus_to_exitcode(status)


def _serve(function: Callable[[bytes], bytes], pipe: Connection, parent_ends: list[Connection]) -> NoReturn:
    """Answer the parent's jobs until it is gone. This is all that a forked process does."""
    try:
        gc.freeze()  # collecting the parent's objects would copy their memory, and run their finalizers
        for parent_end in parent_ends:
            parent_end.close()
        if sys.platform == "linux":  # elsewhere the process ends with its job, when it finds the pipe closed
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt means
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        while True:
            argument = pipe.recv_bytes()
            try:
                result = function(argument)
            except BaseException:
                result = RAISED
            pipe.send_bytes(result)
    finally:
        os._exit(1)


def usable_cores(root: Path = Path("/")) -> int:
    """Return how many cores this process may use, by its affinity and by the quotas of its control groups."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = [math.ceil(quota) for quota in _cpu_quotas(root)]
    return min([cores, *quotas])


def _cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the quota, in cores, of each control group around this process that has one."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # version 2
            mount = root / "sys/fs/cgroup"
            file_names = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup/cpu"
            file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own_group = Path(group.lstrip("/"))
        for folder in (own_group, *own_group.parents):
            with contextlib.suppress(OSError, ValueError):  # a group without a quota has no such file, or says `max`
                quota, period = " ".join((mount / folder / name).read_text() for name in file_names).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)
