"""Puts a filter for secrets between every command and its standard output and error."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import TextIO

from orchestrator.core.redacted_stream import RedactedBytes, StreamRedactor
from orchestrator.core.redaction import Redactor


@contextlib.contextmanager
def redacted_console() -> Iterator[None]:
    """Replace sys.stdout and sys.stderr for good. What they hold back is written out at the end of the block.

    They hide the secrets of the environment and the password of any address, also in what older releases have stored.
    """
    redactor = Redactor()
    filters = [
        RedactedBytes(stream.buffer, StreamRedactor(redactor, is_data=True)) for stream in (sys.stdout, sys.stderr)
    ]
    sys.stdout = _text_stream(filters[0], like=sys.stdout)
    sys.stderr = _text_stream(filters[1], like=sys.stderr)
    try:
        yield
    finally:
        for output_filter in filters:
            with contextlib.suppress(BrokenPipeError):
                output_filter.finish()


def _text_stream(output_filter: RedactedBytes, like: TextIO) -> TextIO:
    """Return a text stream that writes to the filter, and flushes at least as often as the one that it replaces."""
    return io.TextIOWrapper(
        output_filter,
        encoding=like.encoding,
        errors="backslashreplace",
        line_buffering=bool(like.line_buffering),
        write_through=True,
    )
