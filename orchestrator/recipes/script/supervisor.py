"""Runs a command, and ends its whole process tree when it exits, when told to, or when the worker dies.

Run as a file, with a pipe from the worker as standard input. A byte on that pipe asks for a polite stop,
and its closing means that the worker is gone. The exit status is the command's, or 128 plus its signal.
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

GRACE = 3.0  # between SIGTERM and SIGKILL. The driver waits five seconds for a stop
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
CANNOT_START = 127
KEYBOARD = "SWEEP_KEYBOARD"  # under `sweep debug`, the descriptor of the command's input


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _reap(script: "subprocess.Popen[bytes]") -> bool:
    """Whether any child is left. Orphans of the script become children of this process."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == script.pid:
                script.returncode = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _send(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def supervise(command: list[str]) -> int:
    _prctl(PR_SET_CHILD_SUBREAPER, 1)
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        script = subprocess.Popen(
            command,
            stdin=int(os.environ.pop(KEYBOARD, subprocess.DEVNULL)),
            start_new_session=True,
            preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        print(f"Cannot start {command[0]}: {error.strerror}.", file=sys.stderr, flush=True)
        return CANNOT_START
    grace = GRACE
    while _reap(script) and script.returncode is None:
        if 0 in select.select([0, woken], [], [])[0]:
            grace = GRACE if os.read(0, 1) else 0
            break
        if set(os.read(woken, 4096)) != {signal.SIGCHLD}:
            break
    deadline = time.monotonic() + grace
    if grace and _reap(script):
        _send(signal.SIGTERM)
    while _reap(script):
        if time.monotonic() >= deadline or select.select([0], [], [], 0)[0]:
            _send(signal.SIGKILL)
        time.sleep(0.01)
    with contextlib.suppress(OSError):  # where orphans are not adopted, the group still finds most of them
        os.killpg(script.pid, signal.SIGKILL)
    return script.returncode if script.returncode >= 0 else 128 - script.returncode


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # whatever the worker ignores or blocks is inherited
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Ray kills the direct children of a worker that exits, so the supervisor runs one generation down.
    if inner := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(inner, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    os._exit(supervise(sys.argv[1:]))
