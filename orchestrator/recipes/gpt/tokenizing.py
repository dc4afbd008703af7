"""Turns text into flat token files. It works piece by piece, so that its memory does not grow with the text."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy

from orchestrator.data import streams, tables
from orchestrator.data.faults import Faults
from orchestrator.recipes.gpt.token_files import has_token_files, token_dtype
from orchestrator.training import pretrained
from orchestrator.training.splits import Source

FORMAT = 1  # the version of the prepared folder's layout, which is part of its cache key
SUMMARY_FILE = "facts.json"
CHARACTERS_PER_READ = 2**16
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

    encode: Callable[[str], Sequence[int]]
    vocabulary: int
    end_of_text: int | None


class _Piece(NamedTuple):
    """A document, or a part of one that can be tokenized on its own."""

    text: str
    ends_document: bool


def prepare(
    sources: dict[str, Source], column: str, skip_invalid: bool, tokenizer_folder: Path | None, folder: Path
) -> None:
    """Fill a folder with the tokenizer, a `SPLIT.bin` for each split that is text, and the summary.

    Without a `tokenizer_folder`, the tokenizer has one token for each character in the text.
    """
    sources = {split: source for split, source in sources.items() if source.exists()}
    if tokenizer_folder is None:
        encoder = _write_character_tokenizer(sources.values(), column, folder / "tokenizer")
    else:
        encoder = _copy_tokenizer(tokenizer_folder, folder / "tokenizer")

    faults = Faults(skip_invalid)
    highest_id = 0
    for split, source in sources.items():
        if not has_token_files(source):
            highest_in_split = _write_tokens(_pieces(source, column, faults), encoder, folder / f"{split}.bin")
            highest_id = max(highest_id, highest_in_split)
    summary = Summary(
        size=encoder.vocabulary,
        end_of_text=encoder.end_of_text,
        highest=highest_id,
        splits=list(sources),
        warnings=faults.settle(),
    )
    (folder / SUMMARY_FILE).write_text(json.dumps(summary))


def _write_tokens(pieces: Iterable[_Piece], encoder: _Encoder, path: Path) -> int:
    """Write the pieces' tokens to a file, with the end-of-text token after each document. Return the highest id."""
    dtype = token_dtype(encoder.vocabulary)
    document_ending = [] if encoder.end_of_text is None else [encoder.end_of_text]
    highest_id = 0
    with open(path, "wb") as file:
        for piece in pieces:
            ending = document_ending if piece.ends_document else []
            tokens = numpy.append(encoder.encode(piece.text), ending).astype(dtype)
            highest_id = max(highest_id, int(tokens.max(initial=0)))
            file.write(tokens.tobytes())
    return highest_id


def _copy_tokenizer(source_folder: Path, target_folder: Path) -> _Encoder:
    """Copy a saved tokenizer, and return its encoder."""
    shutil.copytree(source_folder, target_folder)
    tokenizer = pretrained.open_tokenizer(source_folder)

    def encode(text: str) -> Sequence[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    return _Encoder(encode=encode, vocabulary=len(tokenizer), end_of_text=tokenizer.eos_token_id)


def _write_character_tokenizer(sources: Iterable[Source], column: str, folder: Path) -> _Encoder:
    """Save a tokenizer with one token for each character in the text, in a form that transformers can load.

    The encoder that is returned gives the same ids, but faster, through NumPy.
    """
    from tokenizers import Tokenizer, decoders, models

    characters: set[str] = set()
    for source in sources:
        for piece in _pieces(source, column, Faults()):  # unusable rows are reported when the text is read again
            characters.update(piece.text)
    alphabet = sorted(characters)

    ids = {character: index for index, character in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocab=ids, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))

    sorted_code_points = numpy.array([ord(character) for character in alphabet])

    def encode(text: str) -> Sequence[int]:
        code_points = numpy.frombuffer(text.encode("utf-32-le"), "<u4")
        return numpy.searchsorted(sorted_code_points, code_points)

    return _Encoder(encode=encode, vocabulary=len(alphabet), end_of_text=None)


def _pieces(source: Source, column: str, faults: Faults) -> Iterator[_Piece]:
    """Yield a split's text. Each row of a table is one document, and so is each text file."""
    if not source.files:
        yield from _pieces_of_table(source.table(), column, faults)
        return
    for path in tables.Files(source.files).parts:
        if streams.suffix(path) in tables.SUFFIXES:
            yield from _pieces_of_table(tables.Files(path), column, faults)
        else:
            yield from _pieces_of_text_file(path)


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
