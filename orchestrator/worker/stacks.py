"""Shows where a silent worker and its Python children are, also when they hang in C code that holds the GIL.

On SIGURG, which other programs ignore, faulthandler writes each thread's stack to a file that the worker holds.
"""

import contextlib
import faulthandler
import os
import signal
import time

import psutil

from orchestrator.core.platforms import shared_file

MOST_CHILDREN, MOST_FRAMES = 8, 14
WAIT = 0.3  # seconds for one process
TRIAL_FRAME = os.path.join("orchestrator", "worker", "runner.py")
SUPERVISOR = os.path.join("orchestrator", "recipes", "script", "supervisor.py")


class StackFile:
    def __init__(self) -> None:
        self._file, self.path = shared_file()
        self.variables = {"SWEEP_STACKS": self.path}

    def listen(self) -> None:
        """For each trial, since the last may have taken the signal for itself."""
        faulthandler.unregister(signal.SIGURG)
        faulthandler.register(signal.SIGURG, self._file)


def read(pid: int, path: str) -> str:
    """From another process on the worker's node."""
    found = []
    try:
        with open(path, errors="replace") as file:
            worker = psutil.Process(pid)
            for process in (worker, *worker.children(recursive=True)[:MOST_CHILDREN]):
                with contextlib.suppress(psutil.Error):
                    file.seek(0, os.SEEK_END)
                    process.send_signal(signal.SIGURG)
                    time.sleep(WAIT)
                    frames = _frames(file.read())
                    if process is worker:
                        found += frames or ["  It does not answer: it may be stopped, or stuck in the kernel."]
                    elif frames and not any(SUPERVISOR in frame for frame in frames):
                        found += [f"  Its child, process {process.pid}:", *frames]
    except (OSError, psutil.Error) as error:
        return f"  It cannot be read: {error}"
    return "\n".join(found)


def _frames(dump: str) -> list[str]:
    """Of the thread that runs the trial, or else the main one, with the innermost last."""
    threads = [block.splitlines()[1:] for block in dump.strip().split("\n\n")]
    frames = next((own for own in threads if any(TRIAL_FRAME in frame for frame in own)), threads[-1])
    end = next((at for at, frame in enumerate(frames) if TRIAL_FRAME in frame and at), len(frames))
    return frames[: min(end, MOST_FRAMES)][::-1]
