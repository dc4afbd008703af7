"""A running script: its lines of output, and its process tree."""

import codecs
import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from orchestrator.core.errors import TrialError
from orchestrator.recipes.script.checkpoints import NOT_WEIGHTS
from orchestrator.recipes.script.supervisor import KEYBOARD

SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
CHUNK = 2**20  # more than a pipe holds, so one read empties it
LONGEST_LINE = 2**20
TAIL_LINES, TAIL_WIDTH = 20, 600
# One that waits for the disk may be inside an `open` that has emptied a file, and has no descriptor for it yet.
NOT_YET_STILL = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
FROM_PDB = re.compile(rb"\x0e([^\x0f]*)\x0f")  # as our sitecustomize marks it under `sweep debug`
ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")


class Lines:
    """Bytes to lines as a terminal would leave them: what a carriage return overwrote is gone."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, data: bytes) -> list[str]:
        """No data means the end."""
        *lines, held = (self._held + self._decoder.decode(data, final=not data)).split("\n")
        self._held = held[held.rstrip("\r").rfind("\r") + 1 :]
        if self._held and (not data or len(self._held) > LONGEST_LINE):
            lines.append(self._held)
            self._held = ""
        return [ESCAPES.sub("", line.rstrip("\r").rpartition("\r")[2]) for line in lines]


def _may_be_writing(file: Any) -> bool:
    """A log that is appended to stays open for good. macOS gives no mode, so there the name must tell."""
    return file.mode in ("w", "r+") if hasattr(file, "mode") else not NOT_WEIGHTS.search(os.path.basename(file.path))


class Process:
    def __init__(self, command: list[str], folder: Path, environment: Mapping[str, str], typing: bool = False) -> None:
        """With `typing` it reads this process's input, and its output is shown as it comes, so that prompts appear."""
        self._typing, keyboard = typing, [os.dup(0)] if typing else []
        try:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", SUPERVISOR, *command],
                cwd=folder,
                env={**environment, KEYBOARD: str(keyboard[0])} if typing else environment,
                pass_fds=keyboard,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            raise TrialError(f"Cannot start {command[0]}: {error.strerror}.") from None
        finally:
            for descriptor in keyboard:
                os.close(descriptor)
        self._open = {stream: Lines() for stream in (self._supervisor.stdout, self._supervisor.stderr) if stream}
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)
        self.status: int | None = None  # set once the tree has ended and all its output is read

    def read(self, patience: float, *bells: int) -> list[tuple[str, bool]]:
        """The new lines, each with whether it came from standard error. They are copied to the trial's log.

        It also stops waiting when one of `bells` can be read.
        """
        ended, lines = self._supervisor.poll(), []
        watched: list[Any] = [*self._open, *bells]
        readable = select.select(watched, [], [], patience if self._open else 0)[0]
        ready = [stream for stream in self._open if stream in readable]
        for stream in ready if ended is None else list(self._open):
            data = os.read(stream.fileno(), CHUNK) if stream in ready else b""
            if self._typing:
                sys.stdout.buffer.write(FROM_PDB.sub(rb"\1", data))
                sys.stdout.buffer.flush()
                if data and not (data := FROM_PDB.sub(b"", data)):
                    continue
            lines += [(line, stream is self._supervisor.stderr) for line in self._open[stream].feed(data)]
            if not data:
                del self._open[stream]
        if not self._open:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.status = self._supervisor.wait(patience)
        if not self._typing:
            sys.stdout.write("".join(f"{line}\n" for line, _ in lines))
        self._tail.extend(line for line, _ in lines if line.strip())
        return lines

    def close(self) -> None:
        """End the whole tree, politely at first."""
        assert self._supervisor.stdin
        with self._supervisor:
            with contextlib.suppress(OSError):
                self._supervisor.stdin.write(b".")
            while self.status is None:
                self.read(0.1)

    def last_lines(self) -> str:
        # A line is cut between words, since half of a secret would not be redacted.
        lines = [x if len(x) <= TAIL_WIDTH else x[:TAIL_WIDTH].rpartition(" ")[0] + " …" for x in self._tail]
        return "\n".join(["Its last lines:", *lines]) if lines else "It printed nothing."

    def failure(self) -> str:
        number = (self.status or 0) - 128
        how = f"exited with status {self.status}"
        if number in set(signal.Signals):
            how += f" ({signal.Signals(number).name})"
        return f"{how}. {self.last_lines()}"

    def _tree(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            for inner in psutil.Process(self._supervisor.pid).children() if self._supervisor.poll() is None else []:
                return list(inner.children(recursive=True))
        return []

    @contextlib.contextmanager
    def frozen(self) -> Iterator[list[str]]:
        """Holds the tree still, and gives the files that it is in the middle of writing."""
        tree, writing = self._tree(), []
        try:
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
            deadline = time.monotonic() + 1
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    while process.status() in NOT_YET_STILL and time.monotonic() < deadline:
                        time.sleep(0.001)
                    writing += [x.path for x in process.open_files() if _may_be_writing(x)]
            yield writing
        finally:
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    process.resume()
