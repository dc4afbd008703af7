"""Reads the pipes that a script prints to: the two that it starts with, and two more for each rank other than 0."""

import codecs
import os
import re
import select
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.core.redacted_stream import RedactedBytes, StreamRedactor
from orchestrator.core.redaction import Redactor
from orchestrator.recipes.script.failure_cause import TAIL_LINES
from orchestrator.trial.startup import script_process

READ_SIZE = 2**20  # more than a pipe holds, so one read empties it
MAX_LINE_LENGTH = 2**20
NOTICE = re.compile(script_process.NOTICE.format(r"(\w+)", r"(\d+)").encode())
PDB_OUTPUT = re.compile(rb"\x0e([^\x0f]*)\x0f")  # as our sitecustomize marks it under `sweep debug`
TERMINAL_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")


class OutputLines(NamedTuple):
    """Lines that a script has printed, one after another, to one of its pipes."""

    texts: list[str]
    is_stderr: bool
    is_first_rank: bool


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
        is_plain = not any(character in text for character in "\r\x1b\x08")
        return lines if is_plain else [as_displayed(line) for line in lines]


def as_displayed(line: str) -> str:
    """Return what follows a line's last carriage return, without colours and other escapes."""
    return TERMINAL_ESCAPES.sub("", line.rstrip("\r").rpartition("\r")[2])


@dataclass(kw_only=True)
class _Pipe:
    """The reading end of one pipe."""

    is_stderr: bool
    is_first_rank: bool
    last_lines: deque[str]  # a rank's two pipes share them
    decoder: LineDecoder = field(default_factory=LineDecoder)
    # Shows the output at once. Secrets are hidden before another pipe's output can come between their pieces.
    terminal: RedactedBytes | None = None


class OutputPipes:
    """All pipes of one script.

    Attributes:
        last_lines: The last lines of all ranks that are not blank.
        lines_before_failure: For each process that has failed, by its id, the last lines that its rank had printed.
    """

    def __init__(self, stdout: int, stderr: int, folder: str, interactive: bool, secrets: Mapping[str, str]) -> None:
        """Take over two reading ends. Other ranks make their pipes in `folder`.

        `interactive` shows the output at once, without these secrets.
        """
        self.last_lines: deque[str] = deque(maxlen=TAIL_LINES)
        self.lines_before_failure: dict[int, list[str]] = {}
        self._folder = folder
        self._is_interactive = interactive
        self._secrets = secrets
        self._pipes: dict[int, _Pipe] = {}  # the open ones, by descriptor
        self._add_rank(stdout, stderr, is_first_rank=True)

    @property
    def is_open(self) -> bool:
        """Whether more output may come."""
        return bool(self._pipes)

    def read(self, timeout: float, wakeup_descriptors: tuple[int, ...], has_script_ended: bool) -> list[OutputLines]:
        """Return the new lines, and copy them to the trial's log.

        This waits up to `timeout` seconds for output, or until one of the `wakeup_descriptors` can be read.
        """
        readable, _, _ = select.select([*self._pipes, *wakeup_descriptors], [], [], timeout if self._pipes else 0)
        batches: list[OutputLines] = []
        pipes = list(self._pipes.items())
        if self._is_interactive:  # a traceback must be shown before the debugger's prompt, which is on standard output
            pipes.sort(key=lambda item: not item[1].is_stderr)
        for descriptor, pipe in pipes:
            if descriptor in readable:
                data = os.read(descriptor, READ_SIZE)
            elif has_script_ended:  # a process that has escaped the supervisor may hold the pipe open
                data = b""
            else:
                continue
            texts = self._decode(pipe, data) if data else self._finish(descriptor)
            if texts:
                batches.append(OutputLines(texts=texts, is_stderr=pipe.is_stderr, is_first_rank=pipe.is_first_rank))
        if not self._is_interactive:
            sys.stdout.write("".join("\n".join(batch.texts) + "\n" for batch in batches))
        return batches

    def _add_rank(self, stdout: int, stderr: int, is_first_rank: bool) -> None:
        last_lines: deque[str] = deque(maxlen=TAIL_LINES)
        for descriptor in (stdout, stderr):
            pipe = _Pipe(is_stderr=descriptor == stderr, is_first_rank=is_first_rank, last_lines=last_lines)
            if self._is_interactive:
                pipe.terminal = RedactedBytes(sys.stdout.buffer, StreamRedactor(Redactor(self._secrets)))
            self._pipes[descriptor] = pipe

    def _finish(self, descriptor: int) -> list[str]:
        """Close a pipe that has ended, and return its unfinished line if it has one."""
        pipe = self._pipes.pop(descriptor)
        os.close(descriptor)
        if pipe.terminal:
            pipe.terminal.finish()
        return self._remember(pipe, pipe.decoder.feed(b""))

    def _decode(self, pipe: _Pipe, data: bytes) -> list[str]:
        """Return the lines that a pipe's data completes, and act on the notices among them."""
        texts: list[str] = []
        start = 0
        for notice in NOTICE.finditer(data):
            texts += self._decode_text(pipe, data[start : notice.start()])
            start = notice.end()
            process_id = int(notice[2])
            if notice[1].decode() == script_process.PIPES_NOTICE:
                self._open_rank(process_id)
            else:
                self.lines_before_failure[process_id] = list(pipe.last_lines)
        return texts + self._decode_text(pipe, data[start:])

    def _decode_text(self, pipe: _Pipe, data: bytes) -> list[str]:
        """Return the lines that some output completes, without what pdb has printed."""
        if pipe.terminal:
            pipe.terminal.write(PDB_OUTPUT.sub(rb"\1", data))
            pipe.terminal.flush()
            data = PDB_OUTPUT.sub(b"", data)
        return self._remember(pipe, pipe.decoder.feed(data)) if data else []

    def _remember(self, pipe: _Pipe, texts: list[str]) -> list[str]:
        """Add lines to the last lines of their rank and of the script, and return them."""
        last_lines = list(filter(str.strip, texts))[-TAIL_LINES:]
        pipe.last_lines.extend(last_lines)
        self.last_lines.extend(last_lines)
        return texts

    def _open_rank(self, process_id: int) -> None:
        """Open the pipes that a process has made, and remove their names, which lets the process go on."""
        paths = [script_process.pipe_path(self._folder, process_id, stream) for stream in script_process.STREAMS]
        if all(os.path.exists(path) for path in paths):
            stdout, stderr = (os.open(path, os.O_RDONLY | os.O_NONBLOCK) for path in paths)
            self._add_rank(stdout, stderr, is_first_rank=False)
            for path in paths:
                os.unlink(path)
