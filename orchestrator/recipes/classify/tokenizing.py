"""Tokenizes texts into files, a chunk at a time, and copies the examples of a split out of those files."""

from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy

from orchestrator.recipes.classify.encoding import SEGMENT_TYPE, TOKEN_TYPE, Encoder
from orchestrator.recipes.classify.reading import Texts
from orchestrator.training.chunks import ChunkRunner

ROWS_PER_CHUNK = 1024
CHARACTERS_PER_CHUNK = 500_000  # a chunk of long texts ends here
ROWS_PER_COPY = 4096


def write_tokens(
    rows: Iterable[Texts], encoder: Encoder, runner: ChunkRunner, stem: Path, total: int | None = None
) -> numpy.ndarray:
    """Write the rows' tokens to `STEM.tokens` and `STEM.segments`, and return each row's number of tokens."""
    lengths = array("q")
    with open(f"{stem}.tokens", "wb") as tokens_file, open(f"{stem}.segments", "wb") as segments_file:
        for encoded in runner.map(stem.name, encoder.encode, _chunks(rows), total):
            lengths.frombytes(encoded.lengths.tobytes())
            tokens_file.write(encoded.tokens.tobytes())
            segments_file.write(encoded.segments.tobytes())
    return numpy.asarray(lengths)


def _chunks(rows: Iterable[Texts]) -> Iterator[list[Texts]]:
    chunk: list[Texts] = []
    characters = 0
    for texts in rows:
        chunk.append(texts)
        characters += sum(map(len, texts))
        if len(chunk) == ROWS_PER_CHUNK or characters >= CHARACTERS_PER_CHUNK:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


def copy_tokens(source: Path, lengths: numpy.ndarray, is_wanted: numpy.ndarray, target: Path) -> None:
    """Append the wanted rows of the two files that `write_tokens` wrote to two others. Both paths are stems."""
    for suffix, dtype in (("tokens", TOKEN_TYPE), ("segments", SEGMENT_TYPE)):
        with open(f"{source}.{suffix}", "rb") as source_file, open(f"{target}.{suffix}", "ab") as target_file:
            for start in range(0, len(lengths), ROWS_PER_COPY):
                rows = slice(start, start + ROWS_PER_COPY)
                values = numpy.fromfile(source_file, dtype, count=lengths[rows].sum())
                target_file.write(values[is_wanted[rows].repeat(lengths[rows])].tobytes())
