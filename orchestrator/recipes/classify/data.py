"""Writes and reads the entry of the shared cache that holds both splits as tokenized, labelled examples.

For each split it has `SPLIT.tokens` and `SPLIT.segments` with all examples end to end, their offsets and label codes in
`SPLIT.npz`, and each code's classes in `SPLIT.json`. `facts.json` is for both. A table is read twice, once to check it
and once to tokenize it, so that none of its text is held in memory.
"""

import itertools
import json
import math
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy
import torch

from orchestrator.core.errors import TrialError
from orchestrator.data.tables import Table
from orchestrator.recipes.classify import reading
from orchestrator.recipes.classify.config import Data, TaskKind
from orchestrator.training import pretrained
from orchestrator.training.examples import Batch
from orchestrator.training.padding import Layout, width_for
from orchestrator.training.splits import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FORMAT = 2
ROWS_PER_CHUNK = 1024  # so many rows are tokenized at a time
SPLITS = ("train", "validation")


class Facts(NamedTuple):
    """What preparing the data found, as `facts.json` holds it."""

    task: TaskKind
    classes: list[str]
    warnings: list[str]
    skipped: dict[str, int]  # the number of rows that were left out of each table


def read_facts(folder: Path) -> Facts:
    """Return the facts of the entry in this folder."""
    return Facts(**json.loads((folder / "facts.json").read_text()))


class _SplitRows(NamedTuple):
    """The rows that make up one split."""

    source: reading.Reading
    rows: numpy.ndarray  # their numbers in the source, in rising order


def prepare(
    sources: Mapping[str, Source],
    data: Data,
    tokenizer_folder: Path,
    max_length: int,
    trust_remote_code: bool,
    folder: Path,
) -> None:
    """Open the splits' tables and the tokenizer, and write the cache entry into `folder`."""
    tables = {split: source.table() for split, source in sources.items() if source.exists()}
    tokenizer = pretrained.open_tokenizer(tokenizer_folder, trust_remote_code)
    write(tables, data, tokenizer, max_length, folder)


def write(
    tables: Mapping[str, Table], data: Data, tokenizer: "PreTrainedTokenizerBase", max_length: int, folder: Path
) -> None:
    """Check, split and tokenize the tables into `folder`. Raises TrialError if they cannot be used."""
    checked = reading.read(tables, data)
    for split, chosen in _choose_rows(checked.readings, data).items():
        _write_split(chosen, tokenizer, max_length, folder / split)
    skipped = {split: int((~source.usable).sum()) for split, source in checked.readings.items()}
    facts = Facts(task=checked.task, classes=checked.classes, warnings=checked.warnings, skipped=skipped)
    (folder / "facts.json").write_text(json.dumps(facts._asdict()))


def _choose_rows(readings: Mapping[str, reading.Reading], data: Data) -> dict[str, _SplitRows]:
    """Return each split's rows, sampled by `data.sample`. Without a validation table, training rows are held out."""
    generator = numpy.random.default_rng(data.split_seed)
    splits = {name: _SplitRows(source, numpy.flatnonzero(source.usable)) for name, source in readings.items()}
    if "validation" not in splits:
        splits = _hold_out(splits["train"], data.validation_fraction, generator)
    sampled: dict[str, _SplitRows] = {}
    for name, (source, rows) in splits.items():
        count = max(round(len(rows) * data.sample), 1)
        kept = generator.permutation(len(rows))[:count]
        sampled[name] = _SplitRows(source=source, rows=rows[numpy.sort(kept)])
    return sampled


def _hold_out(all_rows: _SplitRows, fraction: float, generator: numpy.random.Generator) -> dict[str, _SplitRows]:
    """Divide the training table's rows at random, with this fraction for validation."""
    source, rows = all_rows
    count = math.ceil(round(len(rows) * fraction, 6))  # so that float error does not round 7.0 up to 8
    held_out = generator.permutation(len(rows))[:count]
    if len(held_out) == len(rows):
        raise TrialError(
            f"data.validation_fraction leaves none of the {len(rows)} rows of {source.table.name} to train on."
        )
    return {
        "train": _SplitRows(source=source, rows=numpy.delete(rows, held_out)),
        "validation": _SplitRows(source=source, rows=rows[numpy.sort(held_out)]),
    }


def _write_split(split: _SplitRows, tokenizer: "PreTrainedTokenizerBase", max_length: int, stem: Path) -> None:
    """Tokenize one split's rows a chunk at a time, and write its four files."""
    offsets = array("q", [0])
    texts = split.source.texts(split.rows)
    with open(f"{stem}.tokens", "wb") as tokens_file, open(f"{stem}.segments", "wb") as segments_file:
        while chunk := list(itertools.islice(texts, ROWS_PER_CHUNK)):
            columns = [list(column) for column in zip(*chunk, strict=True)]  # the texts, and any second texts
            encoded = tokenizer(*columns, truncation="longest_first", max_length=max_length, return_token_type_ids=True)
            for tokens in encoded["input_ids"]:
                offsets.append(offsets[-1] + len(tokens))
            tokens_file.write(numpy.concatenate(encoded["input_ids"]).astype("int32").tobytes())
            segments_file.write(numpy.concatenate(encoded["token_type_ids"]).astype("int8").tobytes())
    numpy.savez(f"{stem}.npz", ends=offsets, codes=numpy.asarray(split.source.codes)[split.rows])
    Path(f"{stem}.json").write_text(json.dumps(split.source.indices))


class Labelled:
    """One split of the entry, as batches that are packed or else padded on the right.

    Attributes:
        tokens: The tokens of all examples, end to end.
        segments: For each of those tokens, whether it belongs to the first or the second text.
        ends: The offsets between the examples, with a 0 in front.
    """

    def __init__(self, folder: Path, split: str, tokenizer: "PreTrainedTokenizerBase", layout: Layout) -> None:
        self.tokens = numpy.memmap(folder / f"{split}.tokens", "int32", "r").view(numpy.ndarray)
        self.segments = numpy.memmap(folder / f"{split}.segments", "int8", "r").view(numpy.ndarray)
        with numpy.load(folder / f"{split}.npz") as index:
            self.ends = index["ends"]
            self._codes = index["codes"]
        self.lengths = numpy.diff(self.ends)
        self._classes_by_code: list[list[int]] = json.loads((folder / f"{split}.json").read_text())
        facts = read_facts(folder)
        self._task = facts.task
        self._class_count = len(facts.classes)
        self.layout = layout
        self.pad = tokenizer.pad_token_id
        self.has_segments = "token_type_ids" in tokenizer.model_input_names

    def __len__(self) -> int:
        return len(self.lengths)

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
        token_offsets = numpy.where(is_real, self.ends[chosen, None] + columns, 0)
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
