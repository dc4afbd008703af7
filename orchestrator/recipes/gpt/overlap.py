"""Finds the validation documents that also occur in training, and writes the validation tokens without them.

A document ends with the end-of-text token, with a row of a table, or with a file. Two are copies if they have the same
tokens. An empty one is never a copy.
"""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy
import xxhash

from orchestrator.recipes.gpt import token_files
from orchestrator.recipes.gpt.token_files import TOKENS_PER_CHUNK, TokenFile
from orchestrator.training.chunks import ChunkRunner

COUNTS_FILE = "counts.json"
KEPT_FILE = "kept.bin"  # it exists only if there are copies
DOCUMENTS_PER_CHUNK = 50_000


class Counts(TypedDict):
    """The contents of the counts file."""

    documents: int  # those for validation that are not empty
    copies: int


class _Documents(NamedTuple):
    """Some documents of a token file. Each array has one number for each document."""

    file: TokenFile
    starts: numpy.ndarray
    ends: numpy.ndarray
    lengths: numpy.ndarray  # without the end-of-text token

    def where(self, mask: numpy.ndarray) -> "_Documents":
        """Return the documents that a mask selects."""
        return _Documents(file=self.file, starts=self.starts[mask], ends=self.ends[mask], lengths=self.lengths[mask])


def compare_splits(train: TokenFile, validation: TokenFile, runner: ChunkRunner, folder: Path) -> None:
    """Fill a folder with the counts, and with the tokens of a given validation split that are left to score."""
    trained = _documents(train, "train", runner)
    scored = _documents(validation, "validation", runner)
    _write(scored, _find_copies(scored, trained, runner), first_token=0, folder=folder)


def compare_with_end(tokens: TokenFile, cut: int, runner: ChunkRunner, folder: Path) -> None:
    """Fill a folder as `compare_splits` does, where the tokens from `cut` on are held out.

    The cut may fall inside a document. That one is no copy of itself, since no token of it is on both sides.
    """
    documents = _documents(tokens, "train", runner)
    scored = documents.where(documents.ends > cut)
    is_copy = _find_copies(scored, documents.where(documents.starts < cut), runner)
    _write(scored, is_copy, first_token=cut, folder=folder)


def _documents(file: TokenFile, split: str, runner: ChunkRunner) -> _Documents:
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
    return _Documents(file=file, starts=ends - sizes, ends=ends, lengths=sizes - numpy.isin(ends, marked_ends))


def _marked_ends(file: TokenFile, block: range) -> numpy.ndarray:
    """Return the position after each end-of-text token in a block of a file."""
    tokens = file.open()[block.start : block.stop]
    return numpy.flatnonzero(tokens == file.end_of_text) + block.start + 1


def _find_copies(scored: _Documents, trained: _Documents, runner: ChunkRunner) -> numpy.ndarray:
    """Return for each scored document whether another with the same tokens is trained on."""
    # Only documents of equal length can be copies, so most are never read.
    trained = trained.where(numpy.isin(trained.lengths, scored.lengths) & (trained.lengths > 0))
    is_on_both_sides = numpy.isin(scored.starts, trained.starts) & (scored.file is trained.file)
    trained_lengths = numpy.sort(trained.lengths)
    is_suspect = _occurrences(scored.lengths, trained_lengths) > is_on_both_sides
    suspects = scored.where(is_suspect)
    trained = trained.where(numpy.isin(trained.lengths, suspects.lengths))

    trained_digests = numpy.sort(_digests(trained, "copies in train", runner))
    suspect_digests = _digests(suspects, "copies in validation", runner)
    is_copy = numpy.zeros(len(scored.starts), bool)
    is_copy[is_suspect] = _occurrences(suspect_digests, trained_digests) > is_on_both_sides[is_suspect]
    return is_copy


def _occurrences(values: numpy.ndarray, sorted_values: numpy.ndarray) -> numpy.ndarray:
    """Return how often each value occurs in a sorted array."""
    return numpy.searchsorted(sorted_values, values, "right") - numpy.searchsorted(sorted_values, values, "left")


def _digests(documents: _Documents, name: str, runner: ChunkRunner) -> numpy.ndarray:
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


def _write(scored: _Documents, is_copy: numpy.ndarray, first_token: int, folder: Path) -> None:
    """Write the counts and, if there are copies, the other documents' tokens from `first_token` on."""
    counts = Counts(documents=int(numpy.count_nonzero(scored.lengths)), copies=int(is_copy.sum()))
    (folder / COUNTS_FILE).write_text(json.dumps(counts))
    if not counts["copies"]:
        return
    kept = scored.where(~is_copy)
    reader = _Reader(scored.file)
    dtype = token_files.token_dtype(scored.file.vocabulary)
    with open(folder / KEPT_FILE, "wb") as file:
        for start, end in zip(kept.starts, kept.ends, strict=True):
            for block in reader.blocks(max(start, first_token), end):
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
