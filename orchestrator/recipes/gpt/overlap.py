"""Finds the scored documents that also occur in training, and writes the scored tokens without them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

import numpy

from orchestrator.recipes.gpt import documents, token_files
from orchestrator.recipes.gpt.documents import Documents
from orchestrator.recipes.gpt.spans import Division
from orchestrator.recipes.gpt.token_files import TokenFile
from orchestrator.training.chunks import ChunkRunner

COUNTS_FILE = "counts.json"
KEPT_FILE = "kept.bin"  # it exists only if there are copies
SIZES_FILE = "sizes"  # the number of tokens in each document that is left, as END_TYPE


class Counts(TypedDict):
    """The contents of the counts file."""

    documents: int  # the scored ones that are not empty
    copies: int


def compare(files: Mapping[str, TokenFile], division: Division, runner: ChunkRunner, folder: Path) -> None:
    """Fill a folder with the counts, and with the tokens that are left to score. A file has at most one scored span.

    A span may end inside a document. That one is no copy of itself, since no token of it is on both sides.
    """
    by_split = {split: documents.find(file, split, runner) for split, file in files.items()}
    trained = [by_split[split].within(division.trained) for split in files]
    counts = Counts(documents=0, copies=0)
    kept: list[Documents] = []
    for span in division.scored:
        scored = by_split[span.split].within([span])
        is_copy = numpy.any([_find_copies(scored, others, runner) for others in trained], axis=0)
        counts["documents"] += int(numpy.count_nonzero(scored.lengths))
        counts["copies"] += int(is_copy.sum())
        others = scored.where(~is_copy)
        kept.append(others._replace(starts=others.starts.clip(min=span.start), ends=others.ends.clip(max=span.stop)))
    (folder / COUNTS_FILE).write_text(json.dumps(counts))
    sizes = numpy.concatenate([part.ends - part.starts for part in kept])
    sizes.astype(token_files.END_TYPE).tofile(folder / SIZES_FILE)
    if counts["copies"]:
        documents.write_tokens(kept, token_files.largest_vocabulary(files.values()), folder / KEPT_FILE)


def open_kept(files: Mapping[str, TokenFile], folder: Path) -> numpy.ndarray:
    """Return the tokens that `compare` has left to score, where it has found copies."""
    return token_files.open_tokens(folder / KEPT_FILE, token_files.largest_vocabulary(files.values()))


def _find_copies(scored: Documents, trained: Documents, runner: ChunkRunner) -> numpy.ndarray:
    """Return for each scored document whether another with the same tokens is trained on."""
    # Only documents of equal length can be copies, so most are never read.
    trained = trained.where(numpy.isin(trained.lengths, scored.lengths) & (trained.lengths > 0))
    is_on_both_sides = numpy.isin(scored.starts, trained.starts) & (scored.split == trained.split)
    trained_lengths = numpy.sort(trained.lengths)
    is_suspect = _occurrences(scored.lengths, trained_lengths) > is_on_both_sides
    suspects = scored.where(is_suspect)
    trained = trained.where(numpy.isin(trained.lengths, suspects.lengths))

    trained_digests = numpy.sort(documents.digests_of(trained, f"copies in {trained.split} of {scored.split}", runner))
    suspect_digests = documents.digests_of(suspects, f"originals in {scored.split} for {trained.split}", runner)
    is_copy = numpy.zeros(len(scored.starts), bool)
    is_copy[is_suspect] = _occurrences(suspect_digests, trained_digests) > is_on_both_sides[is_suspect]
    return is_copy


def _occurrences(values: numpy.ndarray, sorted_values: numpy.ndarray) -> numpy.ndarray:
    """Return how often each value occurs in a sorted array."""
    return numpy.searchsorted(sorted_values, values, "right") - numpy.searchsorted(sorted_values, values, "left")
