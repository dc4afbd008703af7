"""Finds, compares and copies the documents of a token file.

A document ends with the end-of-text token, with a row of a table, or with a file. Two are copies if they have the same
tokens. An empty one is never a copy.
"""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy
import xxhash

from orchestrator.recipes.gpt import token_files
from orchestrator.recipes.gpt.spans import Span
from orchestrator.recipes.gpt.token_files import TOKENS_PER_CHUNK, TokenFile
from orchestrator.training.chunks import ChunkRunner

DOCUMENTS_PER_CHUNK = 50_000


class Documents(NamedTuple):
    """Some documents of a token file. Each array has one number for each document."""

    split: str
    file: TokenFile
    starts: numpy.ndarray
    ends: numpy.ndarray
    lengths: numpy.ndarray  # without the end-of-text token

    def where(self, mask: numpy.ndarray) -> "Documents":
        """Return the documents that a mask selects."""
        return self._replace(starts=self.starts[mask], ends=self.ends[mask], lengths=self.lengths[mask])

    def within(self, spans: list[Span]) -> "Documents":
        """Return the documents that have a token in any of these spans."""
        is_within = numpy.zeros(len(self.starts), bool)
        for span in spans:
            if span.split == self.split:
                is_within |= (self.ends > span.start) & (self.starts < span.stop)
        return self.where(is_within)


def find(file: TokenFile, split: str, runner: ChunkRunner) -> Documents:
    """Return all documents of a token file."""
    token_count = len(file.open())
    marked_ends = numpy.zeros(0, numpy.int64)  # those after an end-of-text token
    if file.end_of_text is not None:
        find_ends = functools.partial(_marked_ends, file)
        blocks = _ranges(0, token_count, TOKENS_PER_CHUNK)
        found = runner.map(f"documents in {split}", find_ends, blocks, token_count, unit="tokens")
        marked_ends = numpy.concatenate([marked_ends, *found])
    ends = numpy.union1d(marked_ends, numpy.fromfile(file.ends_path, token_files.END_TYPE))
    sizes = numpy.diff(ends, prepend=0)
    lengths = sizes - numpy.isin(ends, marked_ends)
    return Documents(split=split, file=file, starts=ends - sizes, ends=ends, lengths=lengths)


def _marked_ends(file: TokenFile, block: range) -> numpy.ndarray:
    """Return the position after each end-of-text token in a block of a file."""
    tokens = file.open()[block.start : block.stop]
    return numpy.flatnonzero(tokens == file.end_of_text) + block.start + 1


def digests_of(documents: Documents, name: str, runner: ChunkRunner) -> numpy.ndarray:
    """Return a 64-bit digest of each document's tokens, which does not depend on their type in the file."""

    def digest_chunk(indices: range) -> numpy.ndarray:
        digests = numpy.zeros(len(indices), numpy.uint64)
        chunk = slice(indices.start, indices.stop)
        spans = zip(documents.starts[chunk].tolist(), documents.lengths[chunk].tolist(), strict=True)
        reader = _Reader(documents.file)
        for index, (start, length) in enumerate(spans):
            hasher = xxhash.xxh3_64()
            for block in reader.blocks(start, start + length):
                hasher.update(block.astype(numpy.uint32).tobytes())
            digests[index] = hasher.intdigest()
        return digests

    count = len(documents.starts)
    found = runner.map(name, digest_chunk, _ranges(0, count, DOCUMENTS_PER_CHUNK), count)
    return numpy.concatenate([numpy.zeros(0, numpy.uint64), *found])


def write_tokens(parts: Iterable[Documents], vocabulary: int, path: Path) -> None:
    """Write the documents' tokens end to end, in the type for this vocabulary."""
    dtype = token_files.token_dtype(vocabulary)
    with open(path, "wb") as file:
        for documents in parts:
            reader = _Reader(documents.file)
            for start, end in zip(documents.starts, documents.ends, strict=True):
                for block in reader.blocks(start, end):
                    file.write(block.astype(dtype).tobytes())


class _Reader:
    """Reads a token file from its start to its end. It maps the file anew now and then, so no pages pile up."""

    def __init__(self, file: TokenFile) -> None:
        self._file = file
        self._tokens = numpy.asarray(file.open())
        self._mapped_at = 0

    def blocks(self, start: int, stop: int) -> Iterator[numpy.ndarray]:
        """Yield the tokens from `start` to `stop`, in blocks of a bounded size."""
        for block in _ranges(start, stop, TOKENS_PER_CHUNK):
            if block.start - self._mapped_at >= TOKENS_PER_CHUNK:
                self._tokens = numpy.asarray(self._file.open())
                self._mapped_at = block.start
            yield self._tokens[block.start : block.stop]


def _ranges(start: int, stop: int, size: int) -> Iterator[range]:
    """Yield consecutive ranges of at most `size` numbers that together go from `start` to `stop`."""
    for first in range(start, stop, size):
        yield range(first, min(first + size, stop))
