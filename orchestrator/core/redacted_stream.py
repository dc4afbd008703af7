"""Hides secrets in output that arrives in pieces, any of which may end in the middle of one."""

import codecs
import io
import threading
from typing import IO, TYPE_CHECKING

from orchestrator.core.redaction import Redactor

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class StreamRedactor:
    """Redacts a stream of text. It holds back only an end that may still become a secret, so prompts appear at once.

    Attributes:
        redactor: It may be replaced at any time.
    """

    def __init__(self, redactor: Redactor, is_data: bool = False) -> None:
        """`is_data` says that programs read the stream, so that `Redactor.data` applies."""
        self.redactor = redactor
        self._is_data = is_data
        self._held_back = ""

    def feed(self, text: str, is_last: bool = False) -> str:
        """Take the next piece, and return what can be passed on. After the last piece, nothing is held back."""
        pending = self._held_back + text
        end = len(pending) if is_last else self.redactor.settled_length(pending)
        self._held_back = pending[end:]
        redact = self.redactor.data if self._is_data else self.redactor
        return str(redact(pending[:end]))


class RedactedBytes(io.BufferedIOBase):
    """Stands before a binary stream, and passes on all bytes but those of secrets."""

    def __init__(self, target: IO[bytes], stream_redactor: StreamRedactor) -> None:
        self._target = target
        self._stream_redactor = stream_redactor
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._lock = threading.RLock()

    @property
    def name(self) -> str:
        return self._target.name

    def write(self, data: "ReadableBuffer") -> int:
        content = bytes(data)
        self._pass_on(content, is_last=False)
        return len(content)

    def finish(self) -> None:
        """Pass on what has been held back, and flush."""
        self._pass_on(b"", is_last=True)
        self.flush()

    def flush(self) -> None:
        if not self._target.closed:
            self._target.flush()

    def fileno(self) -> int:
        return self._target.fileno()

    def isatty(self) -> bool:
        return self._target.isatty()

    def writable(self) -> bool:
        return True

    def _pass_on(self, data: bytes, is_last: bool) -> None:
        with self._lock:
            text = self._stream_redactor.feed(self._decoder.decode(data, is_last), is_last)
            unwritten = text.encode(errors="surrogateescape")
            while unwritten:  # a stream without a buffer may take only a part
                unwritten = unwritten[self._target.write(unwritten) :]
