"""Hides secrets in all that is written to descriptors 1 and 2, also by child processes and native code.

The descriptors lead to a small process of their own, which runs this module. A thread could not do its work: native
code that holds the GIL would wait for ever at a full pipe, and the last words of a crash would be lost.
"""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Iterator

from orchestrator.core.redacted_stream import RedactedBytes, StreamRedactor
from orchestrator.core.redaction import Redactor

STDOUT = 1
STDERR = 2
READ_SIZE = 2**16
DRAIN_TIMEOUT = 2.0  # seconds. A child that was left running may hold a pipe open for longer
DRAIN_REQUEST = b""  # a line among those that carry secrets
PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
START = f"import sys; sys.path.append(sys.argv.pop()); from {__name__} import main; main()"


class DescriptorFilter:
    """This process's end of the filter. Making one redirects the descriptors, until `close`."""

    def __init__(self) -> None:
        self._originals = {descriptor: os.dup(descriptor) for descriptor in (STDOUT, STDERR)}
        self._secrets: dict[str, str] = {}
        self._unanswered_drains = 0
        self._control, filters_control = socket.socketpair()
        pipes = {STDOUT: os.pipe()}
        # Two descriptors that lead to one place share a pipe, which keeps their lines in order.
        pipes[STDERR] = pipes[STDOUT] if os.path.sameopenfile(STDOUT, STDERR) else os.pipe()
        targets = {source: self._originals[descriptor] for descriptor, (source, _) in pipes.items()}
        arguments = [str(filters_control.fileno()), json.dumps(list(targets.items())), PACKAGE_PARENT]
        with filters_control:
            # The shell exits at once, so that the filter is not taken for a child that a trial has left running.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-P", "-S", "-c", START, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[filters_control.fileno(), *targets, *targets.values()],
                start_new_session=True,
                check=True,
            )
        for descriptor, (_, sink) in pipes.items():
            os.dup2(sink, descriptor)
        for source, sink in set(pipes.values()):
            os.close(source)
            os.close(sink)

    def hide(self, secrets: dict[str, str]) -> None:
        """Hide these secrets in what is written from now on, beside earlier ones and those of the environment."""
        new_secrets = {
            reference: value for reference, value in secrets.items() if self._secrets.get(reference) != value
        }
        if new_secrets:
            self._secrets |= new_secrets
            with contextlib.suppress(OSError):
                self._control.sendall(json.dumps(new_secrets).encode() + b"\n")

    def drain(self) -> None:
        """Wait until the filter has passed on all that has been written so far."""
        _flush_streams()
        with contextlib.suppress(OSError):
            self._control.sendall(DRAIN_REQUEST + b"\n")
            self._unanswered_drains += 1
            while self._unanswered_drains and select.select([self._control], [], [], DRAIN_TIMEOUT)[0]:
                answers = self._control.recv(READ_SIZE)  # one byte for each request
                if not answers:  # the filter has died
                    return
                self._unanswered_drains -= len(answers)

    def close(self) -> None:
        """Lead the descriptors to where they led before, and wait until the filter has passed everything on."""
        for descriptor, original in self._originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        with self._control:
            select.select([self._control], [], [], DRAIN_TIMEOUT)  # it becomes readable when the filter exits


@contextlib.contextmanager
def filtered_descriptors(secrets: dict[str, str]) -> Iterator[None]:
    """Hide these secrets, and those of the environment, in all that is printed during the block."""
    _flush_streams()
    with contextlib.closing(DescriptorFilter()) as descriptor_filter:
        descriptor_filter.hide(secrets)
        try:
            yield
        finally:
            _flush_streams()


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # a trial may have closed it
            stream.flush()


# The filter's own process


class _ControlReceiver:
    """Takes in what a DescriptorFilter sends, and gives the secrets among that to the streams' redactors.

    Attributes:
        drain_requests: How many calls of `drain` wait for their answer.
    """

    def __init__(self, control: int, stream_redactors: list[StreamRedactor]) -> None:
        self.drain_requests = 0
        self._control = control
        self._stream_redactors = stream_redactors
        self._secrets: dict[str, str] = {}
        self._unfinished_line = b""

    def receive(self) -> bool:
        """Take in all that has been sent so far. Return whether more may come."""
        while select.select([self._control], [], [], 0)[0]:
            data = os.read(self._control, READ_SIZE)
            if not data:
                return False
            *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
            for line in lines:
                if line == DRAIN_REQUEST:
                    self.drain_requests += 1
                else:
                    self._add_secrets(json.loads(line))
        return True

    def _add_secrets(self, secrets: dict[str, str]) -> None:
        self._secrets |= secrets
        for stream_redactor in self._stream_redactors:
            stream_redactor.redactor = Redactor(self._secrets)

    def answer_drains(self, count: int) -> None:
        """Tell so many calls of `drain` that their output has been passed on."""
        self.drain_requests -= count
        with contextlib.suppress(OSError):
            os.write(self._control, b"." * count)


def main() -> None:
    """Copy from each pipe to its target without secrets, until all writers have closed the pipes."""
    control = int(sys.argv[1])
    targets: dict[int, int] = dict(json.loads(sys.argv[2]))
    stream_redactors = {source: StreamRedactor(Redactor()) for source in targets}
    files = {source: os.fdopen(target, "wb") for source, target in targets.items()}
    outputs = {source: RedactedBytes(files[source], stream_redactors[source]) for source in targets}
    receiver = _ControlReceiver(control, list(stream_redactors.values()))
    controls = [control]
    while outputs:
        # What was written before these requests is in the pipes by now, and one read empties a pipe.
        drains_due = receiver.drain_requests
        readable, _, _ = select.select([*controls, *outputs], [], [], 0 if drains_due else None)
        pieces = {source: os.read(source, READ_SIZE) for source in readable if source in outputs}
        # This follows the reads, so that a secret is known if it was sent before the output was written.
        if not receiver.receive():
            controls = []
        for source, data in pieces.items():
            with contextlib.suppress(OSError):  # a full disk or a closed terminal must not end the writers
                if data:
                    outputs[source].write(data)
                    outputs[source].flush()
                else:
                    outputs.pop(source).finish()
                    files[source].close()
        if drains_due:
            receiver.answer_drains(drains_due)
