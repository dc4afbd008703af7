"""Shows where a silent worker and its Python children are, also when they hang in C code that holds the GIL.

On SIGURG, which other programs ignore, faulthandler writes each thread's stack to a file that the worker holds.
"""

import contextlib
import faulthandler
import os
import signal
import time
from typing import TextIO

import psutil

from orchestrator.core.platforms import shared_file

MAX_CHILDREN = 8
MAX_FRAMES = 14
WAIT_FOR_DUMP = 0.3  # seconds, for each process
WORKER_FILES = tuple(os.path.join("orchestrator", "worker", name) for name in ("runner.py", "trial_setup.py"))
SUPERVISOR_FILE = os.path.join("orchestrator", "recipes", "script", "supervisor.py")


class StackFile:
    """The file to which a worker and its children write their stacks.

    Attributes:
        path: Another process on this node can open the file by this path.
        variables: The environment variables by which child interpreters find the file.
    """

    def __init__(self) -> None:
        self._file, self.path = shared_file()
        self.variables = {"SWEEP_STACKS": self.path}

    def listen(self) -> None:
        """Write this process's stacks on SIGURG. Call this for each trial, since the last may have taken the signal."""
        faulthandler.unregister(signal.SIGURG)
        faulthandler.register(signal.SIGURG, self._file)


def read(pid: int, path: str) -> str:
    """Return the stacks of a worker and of its Python children. Call this from another process on the worker's node."""
    lines: list[str] = []
    try:
        with open(path, errors="replace") as file:
            worker = psutil.Process(pid)
            children = worker.children(recursive=True)[:MAX_CHILDREN]
            with contextlib.suppress(psutil.Error):
                frames = _ask_for_frames(worker, file)
                lines += frames or ["  It does not answer: it may be stopped, or stuck in the kernel."]
            for child in children:
                with contextlib.suppress(psutil.Error):
                    frames = _ask_for_frames(child, file)
                    is_our_supervisor = any(SUPERVISOR_FILE in frame for frame in frames)
                    if frames and not is_our_supervisor:
                        lines += [f"  Its child, process {child.pid}:", *frames]
    except (OSError, psutil.Error) as error:
        return f"  It cannot be read: {error}"
    return "\n".join(lines)


def _ask_for_frames(process: psutil.Process, stack_file: TextIO) -> list[str]:
    """Signal a process, and return the frames that it then appends to the file, or none if it does not."""
    stack_file.seek(0, os.SEEK_END)
    process.send_signal(signal.SIGURG)
    time.sleep(WAIT_FOR_DUMP)
    return _trial_frames(stack_file.read())


def _trial_frames(dump: str) -> list[str]:
    """Return the frames of the thread that runs the trial, or else of the main one, with the innermost last.

    In faulthandler's dump each thread has a heading and then its innermost frame first, and the main thread is last.
    """
    threads = [block.splitlines()[1:] for block in dump.strip().split("\n\n")]
    trial_threads = [frames for frames in threads if any(_is_worker_frame(frame) for frame in frames)]
    frames = trial_threads[0] if trial_threads else threads[-1]
    shown = frames[:1]  # the innermost is shown even if it is the worker's own
    for frame in frames[1:MAX_FRAMES]:
        if _is_worker_frame(frame):
            break
        shown.append(frame)
    return shown[::-1]


def _is_worker_frame(frame: str) -> bool:
    return any(file in frame for file in WORKER_FILES)
