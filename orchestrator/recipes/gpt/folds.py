"""Divides a corpus into folds, and writes its tokens once more, one fold after another.

A fold is a run of consecutive documents, since neighbours are often parts of one text. Each copy of a document joins
the fold of the first. Only a document that is longer than a whole fold is divided.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy

from orchestrator.data import copies
from orchestrator.data.folds import Fold
from orchestrator.recipes.gpt import documents, token_files
from orchestrator.recipes.gpt.documents import Documents
from orchestrator.recipes.gpt.token_files import END_TYPE, TokenFile
from orchestrator.training.chunks import ChunkRunner

TOKENS_FILE = "folds.bin"
SIZES_FILE = "sizes"  # the number of tokens in each fold, as END_TYPE
PIECES_PER_FOLD = 20  # where a document is divided


def write(files: Mapping[str, TokenFile], folds: int, runner: ChunkRunner, folder: Path) -> None:
    """Fill a folder with the tokens of all files in the order of their folds, and with the folds' sizes."""
    fold_size = sum(len(file.open()) for file in files.values()) / folds
    parts = [_divide_long_ones(documents.find(file, split, runner), fold_size) for split, file in files.items()]
    sizes = numpy.concatenate([part.ends - part.starts for part in parts])
    groups = _groups_of_copies(parts, runner)
    group_sizes = numpy.bincount(groups, sizes)
    middles = group_sizes.cumsum() - group_sizes / 2
    fold_of_document = (middles[groups] // fold_size).astype(int).clip(max=folds - 1)

    first_documents = numpy.cumsum([len(part.starts) for part in parts])[:-1]
    folds_by_part = numpy.split(fold_of_document, first_documents)
    in_order = (
        part.where(own_folds == fold)
        for fold in range(folds)
        for part, own_folds in zip(parts, folds_by_part, strict=True)
    )
    documents.write_tokens(in_order, token_files.largest_vocabulary(files.values()), folder / TOKENS_FILE)
    numpy.bincount(fold_of_document, sizes, minlength=folds).astype(END_TYPE).tofile(folder / SIZES_FILE)


def hold_out(folder: Path, files: Mapping[str, TokenFile], fold: Fold) -> tuple[list[numpy.ndarray], numpy.ndarray]:
    """Return the tokens before and after a fold, and those of the fold, from the folder that `write` has filled."""
    tokens = token_files.open_tokens(folder / TOKENS_FILE, token_files.largest_vocabulary(files.values()))
    sizes = numpy.fromfile(folder / SIZES_FILE, END_TYPE)
    start = sizes[: fold.number].sum()
    stop = start + sizes[fold.number]
    return [tokens[:start], tokens[stop:]], tokens[start:stop]


def _divide_long_ones(whole: Documents, fold_size: float) -> Documents:
    """Return the documents, with short pieces in place of each that is longer than a fold."""
    piece_size = math.ceil(fold_size / PIECES_PER_FOLD)
    long_ones = whole.where(whole.lengths > fold_size)
    cuts = [
        numpy.arange(start + piece_size, start + length, piece_size)
        for start, length in zip(long_ones.starts, long_ones.lengths, strict=True)
    ]
    starts = numpy.sort(numpy.concatenate([whole.starts, *cuts]))
    ends = numpy.sort(numpy.concatenate([whole.ends, *cuts]))
    text_ends = numpy.sort(numpy.concatenate([whole.starts + whole.lengths, *cuts]))
    return whole._replace(starts=starts, ends=ends, lengths=text_ends - starts)


def _groups_of_copies(parts: list[Documents], runner: ChunkRunner) -> numpy.ndarray:
    """Return for each document of all parts the index of its first copy, which is its own if it is the first."""
    digests = numpy.concatenate([documents.digests_of(part, f"copies in {part.split}", runner) for part in parts])
    is_empty = numpy.concatenate([part.lengths == 0 for part in parts])
    return numpy.where(is_empty, numpy.arange(len(digests)), copies.first_copies(digests))
