"""Runs a command, and ends its whole process tree when it exits, when told to, or when the worker dies.

It is run as a file, with one NAME=VALUE for the command's environment and then the command as its arguments. Standard
input is a pipe from the worker. A byte on that pipe asks for a polite stop, and its closing means that the worker is
gone. The exit status is the command's, or 128 plus its signal.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

import psutil

GRACE_SECONDS = 3.0  # between SIGTERM and SIGKILL. The driver waits five seconds for a stop
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
CANNOT_START_STATUS = 127
SIGNAL_STATUS_BASE = 128
WORKER_PIPE = 0  # standard input
KEYBOARD_VARIABLE = "SWEEP_KEYBOARD"  # under `sweep debug`, it holds the descriptor of the command's input


def supervise(command: list[str]) -> int:
    """Run the command until it exits or must stop, end all its processes, and return its exit status."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # the script's orphans become children of this process
    signal_pipe = _redirect_signals_to_pipe()
    try:
        script = subprocess.Popen(
            command,
            stdin=int(os.environ.pop(KEYBOARD_VARIABLE, subprocess.DEVNULL)),
            start_new_session=True,
            preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(f"Cannot start {command[0]}: {error.strerror}.", file=sys.stderr, flush=True)
        return CANNOT_START_STATUS
    grace_seconds = _wait_for_exit_or_stop(script, signal_pipe)
    _end_tree(script, grace_seconds)
    return _exit_status(script.returncode)


def _prctl(option: int, value: int) -> None:
    """Set an option of this process on Linux, and do nothing elsewhere."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _redirect_signals_to_pipe() -> int:
    """Have a child's exit and each request to stop write its signal's number to a pipe. Return the reading end."""
    reading_end, writing_end = os.pipe()
    os.set_blocking(writing_end, False)
    signal.set_wakeup_fd(writing_end)
    for signal_number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: None)
    return reading_end


def _wait_for_exit_or_stop(script: "subprocess.Popen[bytes]", signal_pipe: int) -> float:
    """Wait until the script exits, a stop is asked for, or the worker dies.

    Return the seconds that the remaining processes get between SIGTERM and SIGKILL, which is 0 if the worker has died.
    """
    while _reap_children(script) and script.returncode is None:
        readable, _, _ = select.select([WORKER_PIPE, signal_pipe], [], [])
        if WORKER_PIPE in readable:
            worker_is_alive = bool(os.read(WORKER_PIPE, 1))
            return GRACE_SECONDS if worker_is_alive else 0
        signal_numbers = set(os.read(signal_pipe, 4096))
        if signal_numbers != {signal.SIGCHLD}:
            break
    return GRACE_SECONDS


def _end_tree(script: "subprocess.Popen[bytes]", grace_seconds: float) -> None:
    """End all descendants by SIGTERM, and by SIGKILL once the grace is over or the worker's pipe becomes readable."""
    deadline = time.monotonic() + grace_seconds
    if grace_seconds and _reap_children(script):
        _signal_descendants(signal.SIGTERM)
    while _reap_children(script):
        worker_pipe_is_readable, _, _ = select.select([WORKER_PIPE], [], [], 0)
        if time.monotonic() >= deadline or worker_pipe_is_readable:
            _signal_descendants(signal.SIGKILL)
        time.sleep(0.01)
    with contextlib.suppress(OSError):  # where orphans are not adopted, the process group still finds most of them
        os.killpg(script.pid, signal.SIGKILL)


def _reap_children(script: "subprocess.Popen[bytes]") -> bool:
    """Collect the children that have ended, and set the script's return code if it has. Return whether any is left."""
    while True:
        try:
            process_id, wait_status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if not process_id:
            return True
        if process_id == script.pid:
            script.returncode = os.waitstatus_to_exitcode(wait_status)


def _signal_descendants(signal_number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal_number)


def _exit_status(return_code: int) -> int:
    """Return an exit status as a shell gives it. A negative return code is that of a signal."""
    return return_code if return_code >= 0 else SIGNAL_STATUS_BASE - return_code


def main() -> None:
    """Supervise the command in `sys.argv` from a child process, and exit with its status."""
    # Whatever the worker ignores or blocks is inherited.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    name, _, value = sys.argv[1].partition("=")
    os.environ[name] = value
    # Ray kills the direct children of a worker that exits, so the real supervisor runs one generation down.
    child_id = os.fork()
    if child_id == 0:
        os._exit(supervise(sys.argv[2:]))
    _, wait_status = os.waitpid(child_id, 0)
    os._exit(_exit_status(os.waitstatus_to_exitcode(wait_status)))


if __name__ == "__main__":
    main()
