"""Writes and reads the entry of the shared cache that holds both splits as tokenized, labelled examples.

For each split it has `SPLIT.tokens` and `SPLIT.segments` with all examples end to end, their offsets and label codes in
`SPLIT.npz`, and each code's classes in `SPLIT.json`. `facts.json` is for both. Texts are
tokenized while their table is read, so that no more than a few chunks of them are held in memory.

Under `folds` the entry has the one split `pool`, with each example's fold in `folds.npy`, so it serves all folds. The
split `test` has an entry of its own, with the digests of its texts in `digests.npy`.
"""

import copy
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy
import torch

from orchestrator.data.folds import Fold
from orchestrator.data.tables import Table
from orchestrator.recipes.classify import lower_casing, reading, scored_rows, splitting, tokenizing
from orchestrator.recipes.classify.config import Data, TaskKind
from orchestrator.recipes.classify.encoding import SEGMENT_TYPE, TOKEN_TYPE, Encoder
from orchestrator.recipes.classify.saved import SavedHead
from orchestrator.training import pretrained
from orchestrator.training.chunks import ChunkRunner
from orchestrator.training.examples import Batch
from orchestrator.training.padding import Layout, width_for
from orchestrator.training.splits import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FORMAT = 3
SPLITS = ("train", "validation")
FOLDS_FILE = "folds.npy"
DIGESTS_FILE = "digests.npy"


class Facts(NamedTuple):
    """What preparing the data found, as `facts.json` holds it."""

    task: TaskKind
    classes: list[str]
    keeps_head: bool
    warnings: list[str]
    overlap_warnings: list[str]  # about validation rows that occur in training. `sweep plan` may have shown these
    skipped: dict[str, int]  # the number of rows that were left out of each table
    sample: str = ""  # only for `test`: what is scored, such as "2,000 rows"


def read_facts(folder: Path) -> Facts:
    """Return the facts of the entry in this folder."""
    return Facts(**json.loads((folder / "facts.json").read_text()))


class Inputs(NamedTuple):
    """All that an entry is built from. It can be sent to a Ray task."""

    sources: Mapping[str, Source]  # for training and validation
    data: Data
    head: SavedHead | None
    tokenizer_folder: Path
    max_length: int
    trust_remote_code: bool

    def tables(self) -> dict[str, Table]:
        """Open the table of each split that exists."""
        return {split: source.table() for split, source in self.sources.items() if source.exists()}

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """Open the tokenizer."""
        return pretrained.open_tokenizer(self.tokenizer_folder, self.trust_remote_code)


def prepare(inputs: Inputs, folds: int | None, runner: ChunkRunner, folder: Path) -> None:
    """Open the splits' tables and the tokenizer, and write the cache entry into `folder`."""
    tables = inputs.tables()
    tokenizer = inputs.tokenizer()
    if inputs.head is None:  # a trained model is run as it was trained
        lower_casing.refuse_lost_words(tokenizer, tables["train"], inputs.data)
    write(tables, inputs.data, tokenizer, inputs.max_length, folder, inputs.head, runner, folds)


def prepare_test(inputs: Inputs, source: Source, runner: ChunkRunner, folder: Path) -> None:
    """Write the entry for the test rows. The other tables are read again, for their classes and their texts."""
    trained = reading.read(inputs.tables(), inputs.data, inputs.head)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        tokens = _ScratchTokens(Encoder(inputs.tokenizer(), inputs.max_length), runner, Path(scratch))
        rows = scored_rows.read(source.table(), trained, inputs.data, consume=tokens.write)
        tokenized = tokens.table("test", numpy.flatnonzero(rows.source.scanned))
        part = splitting.SplitRows(table="test", numbers=rows.numbers)
        _write_split([part], {"test": tokenized}, {"test": rows.source}, folder / "test")
    numpy.save(folder / DIGESTS_FILE, rows.digests)
    facts = Facts(
        task=trained.task,
        classes=trained.classes,
        keeps_head=trained.keeps_head,
        warnings=rows.warnings,
        overlap_warnings=[],
        skipped={},
        sample=rows.sample,
    )
    _write_facts(facts, folder)


class _TokenizedTable(NamedTuple):
    """The rows of one table whose tokens are in scratch files."""

    stem: Path  # of those files
    numbers: numpy.ndarray  # the rows' places in the table
    lengths: numpy.ndarray


class _ScratchTokens:
    """Tokenizes the rows of tables into a scratch folder."""

    def __init__(self, encoder: Encoder, runner: ChunkRunner, folder: Path) -> None:
        self._encoder = encoder
        self._runner = runner
        self._folder = folder
        self._lengths: dict[str, numpy.ndarray] = {}

    def write(self, table: str, rows: Iterator[reading.Texts], total: int | None = None) -> None:
        """Tokenize some rows of a table. This is a `reading.TextConsumer`."""
        self._lengths[table] = tokenizing.write_tokens(rows, self._encoder, self._runner, self._folder / table, total)

    def table(self, table: str, numbers: numpy.ndarray) -> _TokenizedTable:
        """Return what was written for a table, given the places of those rows in it."""
        return _TokenizedTable(stem=self._folder / table, numbers=numbers, lengths=self._lengths[table])


def write(
    tables: Mapping[str, Table],
    data: Data,
    tokenizer: "PreTrainedTokenizerBase",
    max_length: int,
    folder: Path,
    head: SavedHead | None = None,
    runner: ChunkRunner | None = None,
    folds: int | None = None,
) -> None:
    """Check, split and tokenize the tables into `folder`. Raises TrialError if they cannot be used."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        tokens = _ScratchTokens(Encoder(tokenizer, max_length), runner or ChunkRunner(), Path(scratch))
        # Which rows a sample has is known only at the end, and reading them again costs less than tokenizing all.
        is_sampled = data.sample < 1
        checked = reading.read(tables, data, head, consume=reading.discard_texts if is_sampled else tokens.write)
        overlap_warnings: list[str] = []
        if folds:
            pool = splitting.choose_folds(checked.usable_rows(), checked.strata(), data, folds)
            numpy.save(folder / FOLDS_FILE, pool.folds)
            parts = {"pool": pool.parts}
        else:
            splits = splitting.choose_rows(checked.usable_rows(), data)
            overlap_warnings = splits.overlap_warnings
            parts = splits.parts(data.train_on_validation)
        tokenized: dict[str, _TokenizedTable] = {}
        for table, source in checked.readings.items():
            if is_sampled:
                numbers = splitting.rows_of(table, parts)
                tokens.write(table, source.texts(numbers), total=len(numbers))
            else:
                numbers = numpy.flatnonzero(source.scanned)
            tokenized[table] = tokens.table(table, numbers)
        for split, split_parts in parts.items():
            _write_split(split_parts, tokenized, checked.readings, folder / split)

    facts = Facts(
        task=checked.task,
        classes=checked.classes,
        keeps_head=checked.keeps_head,
        warnings=checked.warnings,
        overlap_warnings=overlap_warnings,
        skipped={split: int((~source.usable).sum()) for split, source in checked.readings.items()},
    )
    _write_facts(facts, folder)


def _write_facts(facts: Facts, folder: Path) -> None:
    (folder / "facts.json").write_text(json.dumps(facts._asdict()))


def _write_split(
    parts: Sequence[splitting.SplitRows],
    tokenized: Mapping[str, _TokenizedTable],
    readings: Mapping[str, reading.Reading],
    stem: Path,
) -> None:
    """Write the four files of the split that has these rows."""
    lengths: list[numpy.ndarray] = []
    codes: list[numpy.ndarray] = []
    classes_by_code: list[list[int] | None] = []
    for part in parts:
        table = tokenized[part.table]
        source = readings[part.table]
        is_wanted = numpy.isin(table.numbers, part.numbers)
        tokenizing.copy_tokens(table.stem, table.lengths, is_wanted, stem)
        lengths.append(table.lengths[is_wanted])
        # Each part's codes follow those of the parts before it. A regression has targets, and no codes to follow.
        codes.append(numpy.asarray(source.codes)[part.numbers] + len(classes_by_code))
        classes_by_code += source.indices
    ends = numpy.concatenate([[0], numpy.concatenate(lengths).cumsum()])
    numpy.savez(f"{stem}.npz", ends=ends, codes=numpy.concatenate(codes))
    Path(f"{stem}.json").write_text(json.dumps(classes_by_code))


class Labelled:
    """One split of the entry, as batches that are packed or else padded on the right.

    Attributes:
        tokens: The tokens of all examples, end to end.
        segments: For each of those tokens, whether it belongs to the first or the second text.
        starts, lengths: Each example's offset in those, and its number of tokens.
    """

    def __init__(self, folder: Path, split: str, tokenizer: "PreTrainedTokenizerBase", layout: Layout) -> None:
        self.tokens = numpy.memmap(folder / f"{split}.tokens", TOKEN_TYPE, "r").view(numpy.ndarray)
        self.segments = numpy.memmap(folder / f"{split}.segments", SEGMENT_TYPE, "r").view(numpy.ndarray)
        with numpy.load(folder / f"{split}.npz") as index:
            ends = index["ends"]
            self._codes = index["codes"]
        self.starts = ends[:-1]
        self.lengths = numpy.diff(ends)
        self._classes_by_code: list[list[int]] = json.loads((folder / f"{split}.json").read_text())
        facts = read_facts(folder)
        self._task = facts.task
        self._class_count = len(facts.classes)
        self.layout = layout
        self.pad = tokenizer.pad_token_id
        self.has_segments = "token_type_ids" in tokenizer.model_input_names

    def __len__(self) -> int:
        return len(self.lengths)

    def where(self, is_kept: numpy.ndarray) -> Self:
        """Return the examples that a mask selects. They share this split's files."""
        kept = copy.copy(self)
        kept.starts = self.starts[is_kept]
        kept.lengths = self.lengths[is_kept]
        kept._codes = self._codes[is_kept]
        return kept

    def classes_in_use(self) -> list[int]:
        """Return the index of each class that some example has. A regression has none."""
        if self._task == "regression":
            return []
        return sorted({index for code in numpy.unique(self._codes) for index in self._classes_by_code[code]})

    def labels(self, chosen: Sequence[int] | slice) -> numpy.ndarray:
        """Return each chosen example's label: a class index, a flag for each class, or a number, as the task has it."""
        codes = self._codes[chosen]
        if self._task == "regression":
            return codes
        if self._task == "single_label":
            return numpy.array([self._classes_by_code[code][0] for code in codes])
        multi_hot = numpy.zeros((len(codes), self._class_count), bool)
        for row, code in enumerate(codes):
            multi_hot[row, self._classes_by_code[code]] = True
        return multi_hot

    def batch(self, indices: Sequence[int]) -> Batch:
        """Return these examples as a batch, packed if the layout finds that it pays."""
        chosen = list(indices)
        lengths = self.lengths[chosen]
        columns = numpy.arange(width_for(lengths.max(), self.layout.widths))
        is_real = columns < lengths[:, None]
        token_offsets = numpy.where(is_real, self.starts[chosen, None] + columns, 0)
        padded = {"input_ids": numpy.where(is_real, self.tokens[token_offsets], self.pad)}
        if self.has_segments:
            padded["token_type_ids"] = numpy.where(is_real, self.segments[token_offsets], 0)
        positions = {
            "positions": is_real.cumsum(1) - 1,
            "unpadded_positions": (padded["input_ids"] != self.pad).cumsum(1),  # as RoBERTa counts them
        }
        packed = self.layout.arrange(padded | positions, is_real, {"input_ids": self.pad})
        arrays = packed or {**padded, "attention_mask": is_real}
        batch = {name: torch.from_numpy(values.astype("int64")) for name, values in arrays.items()}
        label_dtype = "int64" if self._task == "single_label" else "float32"
        batch["labels"] = torch.from_numpy(self.labels(chosen).astype(label_dtype))
        return batch


def open_splits(
    folder: Path, fold: Fold | None, tokenizer: "PreTrainedTokenizerBase", layout: Layout
) -> tuple[Labelled, Labelled]:
    """Return an entry's training examples and its validation examples, which under `folds` are those of the fold."""
    if fold is None:
        return Labelled(folder, "train", tokenizer, layout), Labelled(folder, "validation", tokenizer, layout)
    pool = Labelled(folder, "pool", tokenizer, layout)
    is_held_out = numpy.load(folder / FOLDS_FILE) == fold.number
    return pool.where(~is_held_out), pool.where(is_held_out)
