"""Turns text into flat token files. It works piece by piece, so that its memory does not grow with the text."""

import functools
import json
import math
import re
import shutil
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy

from orchestrator.data import shards, streams, tables
from orchestrator.data.faults import SKIP_ADVICE, TEST_ADVICE, Faults, TableError
from orchestrator.recipes.gpt.config import Data
from orchestrator.recipes.gpt.token_files import END_TYPE, has_token_files, token_dtype
from orchestrator.training import encoders, pretrained, row_counts, splits
from orchestrator.training.chunks import ChunkRunner
from orchestrator.training.splits import Source

FORMAT = 2  # the version of the prepared folders' layout, which is part of their cache keys
SUMMARY_FILE = "facts.json"
CHARACTERS_PER_READ = 2**16
CHARACTERS_PER_CHUNK = 2**18
MAX_PIECES_PER_CHUNK = 4096
# This matches up to the last single line break between two lines of text. No token spans a cut there.
_UP_TO_LAST_LINE_BREAK = re.compile(r".*\S(?=\n\S)", re.DOTALL)


class Summary(TypedDict):
    """The contents of a prepared folder's summary file."""

    size: int  # of the tokenizer's vocabulary
    end_of_text: int | None
    highest: int  # the highest id in the tokenized text
    splits: list[str]  # those that exist
    warnings: NotRequired[list[str]]


class _Encoder(NamedTuple):
    """The parts of a tokenizer that are needed to write token files."""

    encode: encoders.EncodeBatch
    vocabulary: int
    end_of_text: int | None


class _Piece(NamedTuple):
    """A document, or a part of one that can be tokenized on its own."""

    text: str
    ends_document: bool


class _Encoded(NamedTuple):
    """The tokens of a chunk of pieces."""

    tokens: numpy.ndarray
    unmarked_ends: numpy.ndarray  # the position after each document, if there is no end-of-text token to show it


def prepare(
    sources: dict[str, Source],
    column: str,
    skip_invalid: bool,
    tokenizer_folder: Path | None,
    runner: ChunkRunner,
    folder: Path,
) -> None:
    """Fill a folder with the tokenizer, a `SPLIT.bin` and a `SPLIT.ends` for each split that is text, and the summary.

    Without a `tokenizer_folder`, the tokenizer has one token for each character in the text.
    """
    sources = {split: source for split, source in sources.items() if source.exists()}
    if tokenizer_folder is None:
        encoder = _write_character_tokenizer(sources.values(), column, folder / "tokenizer")
    else:
        shutil.copytree(tokenizer_folder, folder / "tokenizer")
        encoder = _open_encoder(tokenizer_folder)
    _write_splits(sources, column, skip_invalid, encoder, runner, folder)


def prepare_test(source: Source, data: Data, tokenizer_folder: Path, runner: ChunkRunner, folder: Path) -> None:
    """Fill a folder as `prepare` does, but with the split `test` alone, and by the tokenizer that training has used."""
    if data.tokenizer == "char":
        alphabet = sorted(json.loads((tokenizer_folder / "tokenizer.json").read_bytes())["model"]["vocab"])
        unknown = sorted(_characters([source], data.text).difference(alphabet))
        if unknown:
            raise TableError(
                f"{source.table().name} has characters that the training and validation data lack, so the tokenizer "
                f"`char` has no token for them: {shards.some(map(repr, unknown))}. Take them out of data.test."
            )
        encoder = _character_encoder(alphabet)
    else:
        encoder = _open_encoder(tokenizer_folder)
    _write_splits({"test": source}, data.text, data.skip_invalid, encoder, runner, folder)


def _write_splits(
    sources: dict[str, Source], column: str, skip_invalid: bool, encoder: _Encoder, runner: ChunkRunner, folder: Path
) -> None:
    """Write the two files of each split that is text, and the summary."""
    faults = Faults(skip_invalid, TEST_ADVICE if "test" in sources else SKIP_ADVICE)
    highest_id = 0
    for split, source in sources.items():
        if not has_token_files(source):
            encoded_chunks = _encode_split(split, source, column, faults, encoder, runner)
            highest_id = max(highest_id, _write_tokens(encoded_chunks, folder, split))
    summary = Summary(
        size=encoder.vocabulary,
        end_of_text=encoder.end_of_text,
        highest=highest_id,
        splits=list(sources),
        warnings=faults.settle(),
    )
    (folder / SUMMARY_FILE).write_text(json.dumps(summary))


def _encode_split(
    split: str, source: Source, column: str, faults: Faults, encoder: _Encoder, runner: ChunkRunner
) -> Iterator[_Encoded]:
    """Return the tokens of a split's text, chunk by chunk."""
    tables_and_files = _tables_and_text_files(source)
    chunks = _chunks(_pieces(tables_and_files, column, faults))
    total = row_counts.sum_if_known(_estimate_pieces(part) for part in tables_and_files)
    unit = "pieces of text" if any(isinstance(part, str) for part in tables_and_files) else "rows"
    return runner.map(split, functools.partial(_encode_chunk, encoder), chunks, total, unit)


def _chunks(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """Yield the pieces in lists with about the same amount of text."""
    chunk: list[_Piece] = []
    characters = 0
    for piece in pieces:
        chunk.append(piece)
        characters += len(piece.text)
        if characters >= CHARACTERS_PER_CHUNK or len(chunk) == MAX_PIECES_PER_CHUNK:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


def _encode_chunk(encoder: _Encoder, pieces: list[_Piece]) -> _Encoded:
    """Return the pieces' tokens, with the end-of-text token after each document."""
    ids = array(encoders.ID_TYPE)
    unmarked_ends = []
    for piece, piece_ids in zip(pieces, encoder.encode([piece.text for piece in pieces]), strict=True):
        ids.frombytes(piece_ids)
        if not piece.ends_document:
            continue
        if encoder.end_of_text is None:
            unmarked_ends.append(len(ids))
        else:
            ids.append(encoder.end_of_text)
    tokens = numpy.asarray(ids).astype(token_dtype(encoder.vocabulary))
    return _Encoded(tokens=tokens, unmarked_ends=numpy.array(unmarked_ends, END_TYPE))


def _write_tokens(encoded_chunks: Iterable[_Encoded], folder: Path, split: str) -> int:
    """Write a split's two files, and return its highest id."""
    highest_id = 0
    token_count = 0
    with open(folder / f"{split}.bin", "wb") as tokens_file, open(folder / f"{split}.ends", "wb") as ends_file:
        for tokens, unmarked_ends in encoded_chunks:
            tokens_file.write(tokens.tobytes())
            ends_file.write((unmarked_ends + token_count).tobytes())
            token_count += len(tokens)
            highest_id = max(highest_id, int(tokens.max(initial=0)))
    return highest_id


def _open_encoder(tokenizer_folder: Path) -> _Encoder:
    """Return the encoder of a saved tokenizer."""
    tokenizer = pretrained.open_tokenizer(tokenizer_folder)
    encode = encoders.for_tokenizer(tokenizer)
    return _Encoder(encode=encode, vocabulary=len(tokenizer), end_of_text=tokenizer.eos_token_id)


def _write_character_tokenizer(sources: Iterable[Source], column: str, folder: Path) -> _Encoder:
    """Save a tokenizer with one token for each character in the text, in a form that transformers can load.

    The encoder that is returned gives the same ids, but faster, through NumPy.
    """
    from tokenizers import Tokenizer, decoders, models

    alphabet = sorted(_characters(sources, column))
    ids = {character: index for index, character in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocab=ids, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return _character_encoder(alphabet)


def _characters(sources: Iterable[Source], column: str) -> set[str]:
    """Return the characters that occur in these splits."""
    characters: set[str] = set()
    for source in sources:  # unusable rows are reported when the text is read again
        for piece in _pieces(_tables_and_text_files(source), column, Faults()):
            characters.update(piece.text)
    return characters


def _character_encoder(alphabet: list[str]) -> _Encoder:
    return _Encoder(encode=encoders.for_alphabet(alphabet), vocabulary=len(alphabet), end_of_text=None)


def _tables_and_text_files(source: Source) -> list[tables.Table | str]:
    """Return a split's parts in their order, each as a table or as the path of a text file."""
    if not source.files:
        return [source.table()]
    paths = tables.Files(source.files).parts
    return [tables.Files(path) if streams.suffix(path) in tables.SUFFIXES else path for path in paths]


def _estimate_pieces(part: tables.Table | str) -> int | None:
    """Return about how many pieces a table or a text file has, or None if that is not known."""
    if not isinstance(part, str):
        return splits.estimate_rows(part)
    size = row_counts.plain_size(part)
    return None if size is None else math.ceil(size / CHARACTERS_PER_READ) + 1


def _pieces(tables_and_files: list[tables.Table | str], column: str, faults: Faults) -> Iterator[_Piece]:
    """Yield a split's text. Each row of a table is one document, and so is each text file."""
    for part in tables_and_files:
        if isinstance(part, str):
            yield from _pieces_of_text_file(part)
        else:
            yield from _pieces_of_table(part, column, faults)


def _pieces_of_table(table: tables.Table, column: str, faults: Faults) -> Iterator[_Piece]:
    for text in tables.texts(table, column, faults):
        yield _Piece(text=text, ends_document=True)


def _pieces_of_text_file(path: str) -> Iterator[_Piece]:
    """Yield a text file in pieces, which are cut where that does not change the tokens."""
    with streams.open_text(path) as file:
        pending = ""
        while more_text := file.read(CHARACTERS_PER_READ):
            pending += more_text
            cut = _last_safe_cut(pending)
            yield _Piece(text=pending[:cut], ends_document=False)
            pending = pending[cut:]
        yield _Piece(text=pending, ends_document=True)


def _last_safe_cut(text: str) -> int:
    """Return where to cut a text: before its last single line break, or else before its last spaces, or at its end."""
    whole_lines = _UP_TO_LAST_LINE_BREAK.match(text)
    if whole_lines:
        return whole_lines.end()
    whole_words = text.rpartition(" ")[0].rstrip()
    return len(whole_words) if whole_words else len(text)
