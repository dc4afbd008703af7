"""Runs a script under its supervisor, reads its lines of output, and can suspend its process tree."""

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
from typing import IO, NamedTuple

import psutil

from orchestrator.core.errors import TrialError
from orchestrator.recipes.script.checkpoints import may_be_weights
from orchestrator.recipes.script.supervisor import KEYBOARD_VARIABLE, SIGNAL_STATUS_BASE

SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
READ_SIZE = 2**20  # more than a pipe holds, so one read empties it
MAX_LINE_LENGTH = 2**20
TAIL_LINES = 20
TAIL_WIDTH = 600
SUSPEND_TIMEOUT = 1.0  # seconds
# A process that waits for the disk may be inside an `open` that has emptied a file, and has no descriptor for it yet.
NOT_YET_SUSPENDED = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
PDB_OUTPUT = re.compile(rb"\x0e([^\x0f]*)\x0f")  # as our sitecustomize marks it under `sweep debug`
TERMINAL_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")


class OutputLine(NamedTuple):
    """A line that a script has printed."""

    text: str
    is_stderr: bool


class LineDecoder:
    """Turns bytes into lines as a terminal would leave them: what a carriage return overwrote is gone."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> list[str]:
        """Return the lines that this data completes. Empty data means that the stream has ended."""
        has_ended = not data
        text = self._unfinished + self._decoder.decode(data, final=has_ended)
        *lines, unfinished = text.split("\n")
        last_overwrite = unfinished.rstrip("\r").rfind("\r")
        self._unfinished = unfinished[last_overwrite + 1 :]
        if self._unfinished and (has_ended or len(self._unfinished) > MAX_LINE_LENGTH):
            lines.append(self._unfinished)
            self._unfinished = ""
        return [_as_displayed(line) for line in lines]


def _as_displayed(line: str) -> str:
    """Return what follows a line's last carriage return, without colours and other escapes."""
    return TERMINAL_ESCAPES.sub("", line.rstrip("\r").rpartition("\r")[2])


class Process:
    """A running script, with all the processes that it starts.

    Attributes:
        status: The script's exit status, once the whole tree has ended and all its output is read.
    """

    def __init__(
        self, command: list[str], folder: Path, environment: Mapping[str, str], interactive: bool = False
    ) -> None:
        """An `interactive` script reads this process's input, and its output is shown at once, so prompts appear."""
        inherited_descriptors: list[int] = []
        if interactive:
            keyboard = os.dup(0)
            inherited_descriptors.append(keyboard)
            environment = {**environment, KEYBOARD_VARIABLE: str(keyboard)}
        try:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", SUPERVISOR, *command],
                cwd=folder,
                env=environment,
                pass_fds=inherited_descriptors,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            raise TrialError(f"Cannot start {command[0]}: {error.strerror}.") from None
        finally:
            for descriptor in inherited_descriptors:
                os.close(descriptor)
        streams = (self._supervisor.stdout, self._supervisor.stderr)
        self.status: int | None = None
        self._is_interactive = interactive
        self._open_streams = {stream: LineDecoder() for stream in streams if stream}
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)

    def read(self, timeout: float, *wakeup_descriptors: int) -> list[OutputLine]:
        """Return the new lines, and copy them to the trial's log.

        This waits up to `timeout` seconds for output, or until one of the `wakeup_descriptors` can be read. It also
        sets `status`, once the script has ended and all its output is read.
        """
        has_exited = self._supervisor.poll() is not None
        watched: list[IO[bytes] | int] = [*self._open_streams, *wakeup_descriptors]
        readable, _, _ = select.select(watched, [], [], timeout if self._open_streams else 0)
        lines: list[OutputLine] = []
        for stream in list(self._open_streams):
            if stream in readable:
                lines += self._decode(stream, os.read(stream.fileno(), READ_SIZE))
            elif has_exited:  # a process that has escaped the supervisor may hold the pipe open
                lines += self._decode(stream, b"")
        if not self._open_streams:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.status = self._supervisor.wait(timeout)
        if not self._is_interactive:
            sys.stdout.write("".join(f"{line.text}\n" for line in lines))
        self._tail.extend(line.text for line in lines if line.text.strip())
        return lines

    def _decode(self, stream: IO[bytes], data: bytes) -> list[OutputLine]:
        """Return the lines that a stream's data completes, without what pdb has printed. Empty data ends the stream."""
        has_ended = not data
        if self._is_interactive:
            sys.stdout.buffer.write(PDB_OUTPUT.sub(rb"\1", data))
            sys.stdout.buffer.flush()
            data = PDB_OUTPUT.sub(b"", data)
            if not data and not has_ended:
                return []
        texts = self._open_streams[stream].feed(data)
        if has_ended:
            del self._open_streams[stream]
        is_stderr = stream is self._supervisor.stderr
        return [OutputLine(text=text, is_stderr=is_stderr) for text in texts]

    def close(self) -> None:
        """End the script and all its processes, by SIGTERM and if need be by SIGKILL, and wait until they are gone."""
        assert self._supervisor.stdin
        with self._supervisor:
            with contextlib.suppress(OSError):
                self._supervisor.stdin.write(b".")  # any byte asks the supervisor to stop the script
            while self.status is None:
                self.read(0.1)

    def describe_last_lines(self) -> str:
        """Return the last lines of output, for an error message."""
        if not self._tail:
            return "It printed nothing."
        return "\n".join(["Its last lines:", *map(_cut_to_width, self._tail)])

    def describe_failure(self) -> str:
        """Return the exit status and the last lines, in words that continue "The script ..."."""
        signal_number = (self.status or 0) - SIGNAL_STATUS_BASE
        signal_name = f" ({signal.Signals(signal_number).name})" if signal_number in set(signal.Signals) else ""
        return f"exited with status {self.status}{signal_name}. {self.describe_last_lines()}"

    def _tree(self) -> list[psutil.Process]:
        """Return the script's processes, without the two of the supervisor."""
        if self._supervisor.poll() is not None:
            return []
        try:
            inner_supervisors = psutil.Process(self._supervisor.pid).children()
            return list(inner_supervisors[0].children(recursive=True)) if inner_supervisors else []
        except psutil.Error:
            return []

    @contextlib.contextmanager
    def frozen(self) -> Iterator[list[str]]:
        """Suspend the script's processes while the block runs, and give the files that they are still writing."""
        tree = self._tree()
        try:
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
            deadline = time.monotonic() + SUSPEND_TIMEOUT
            files_being_written: list[str] = []
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    while process.status() in NOT_YET_SUSPENDED and time.monotonic() < deadline:
                        time.sleep(0.001)
                    files_being_written += _files_being_written(process)
            yield files_being_written
        finally:
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    process.resume()


def _files_being_written(process: psutil.Process) -> list[str]:
    """Return the files that a process has open for writing, but no log that it appends to, which stays open."""
    paths: list[str] = []
    for file in process.open_files():
        # macOS gives no mode, so there the name must tell.
        is_being_written = file.mode in ("w", "r+") if hasattr(file, "mode") else may_be_weights(file.path)
        if is_being_written:
            paths.append(file.path)
    return paths


def _cut_to_width(line: str) -> str:
    """Cut a long line between words, since half of a secret would not be redacted."""
    if len(line) <= TAIL_WIDTH:
        return line
    return line[:TAIL_WIDTH].rpartition(" ")[0] + " …"
