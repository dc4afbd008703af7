"""Writes and reads the entry of the shared cache that holds both splits, as text and as tokens.

For each split it has the conversations (see `records`), `SPLIT.tokens` and `SPLIT.labelled` with all examples end to
end, their index in `SPLIT.npz`, and some counts in `SPLIT.json`. `warnings.json` is for both splits.

Each fold has an entry of its own. So has the split `test`, with each example's conversation in `conversations.npy`.
"""

import contextlib
import functools
import json
import tempfile
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.data.faults import TEST_ADVICE, Faults, Invalid, Place, settle
from orchestrator.data.folds import Fold
from orchestrator.data.tables import Table
from orchestrator.recipes.chat import conversations, splits, templates
from orchestrator.recipes.chat.personalizing import personalize, personalizer
from orchestrator.recipes.chat.records import RecordFile, RecordWriter
from orchestrator.recipes.chat.sections import Data
from orchestrator.recipes.chat.trees import NO_PARENT
from orchestrator.recipes.chat.turns import Record
from orchestrator.training import pretrained
from orchestrator.training.chunks import ChunkRunner
from orchestrator.training.splits import Source

FORMAT = 3
ROWS_PER_CHUNK = 128
# These `data` keys are left out of the entry's cache key. Either they do not change the entry, or the cache key covers
# them through the identity of the tables or of the tokenizer.
KEYS_OUTSIDE_FINGERPRINT = {"path", "train", "validation", "test", "padding_quantile", "tokenizer_kwargs"}
CONVERSATIONS_FILE = "conversations.npy"
CONVERSATION_COUNT_FILE = "conversation-count"  # it also counts those that are not scored


@dataclass
class SplitText:
    """The conversations of one split, as text."""

    rows: RecordFile
    parents: numpy.ndarray  # for each row, its parent's row or NO_PARENT
    last_rows: numpy.ndarray  # for each example, the row with which it ends

    def with_ancestors(self, row: int) -> Record:
        """Return a row, with the turns of its ancestors before its own."""
        record = self.rows[row]
        ancestor = self.parents[row]
        while ancestor != NO_PARENT:
            record.turns = self.rows[ancestor].turns + record.turns
            ancestor = self.parents[ancestor]
        return record

    def example(self, index: int) -> Record:
        """Return the whole conversation of an example."""
        return self.with_ancestors(self.last_rows[index])


class _TokenizedCounts(NamedTuple):
    """What tokenizing one split found."""

    examples: int
    cut: int  # of those examples, the ones that lost tokens to the limit on their length
    has_turns: bool  # whether any has earlier turns or a system text


class Inputs(NamedTuple):
    """All that an entry is built from. It can be sent to a Ray task."""

    sources: Mapping[str, Source]  # for training and validation
    data: Data
    tokenizer_folder: Path
    trust_remote_code: bool
    model_limit: int | None

    def tables(self) -> dict[str, Table]:
        """Open the table of each split that exists."""
        return {name: source.table() for name, source in self.sources.items() if source.exists()}

    def template(self) -> templates.Template:
        """Open the tokenizer, and return the template that uses it."""
        tokenizer = pretrained.open_tokenizer(self.tokenizer_folder, self.trust_remote_code)
        return templates.build(templates.configure_tokenizer(tokenizer, self.data), self.data)


def prepare(inputs: Inputs, fold: Fold | None, runner: ChunkRunner, folder: Path) -> None:
    """Open the tokenizer and the splits' tables, and write the cache entry into `folder`."""
    template = inputs.template()
    checked_by_plan = [name for name, source in inputs.sources.items() if source.is_planned]
    write(inputs.tables(), template, folder, checked_by_plan, inputs.model_limit, runner, fold)


def prepare_test(inputs: Inputs, source: Source, runner: ChunkRunner, folder: Path) -> None:
    """Write the entry for the test rows. The other tables are read again, to find the conversations that they have."""
    data = inputs.data
    readings = {name: conversations.read(table, data, name) for name, table in inputs.tables().items()}
    template_faults = Faults(data.skip_invalid, TEST_ADVICE)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with contextlib.closing(RecordWriter(Path(scratch, "test"))) as writer:
            test = conversations.read(source.table(), data, "test", writer.add)
        readings["test"] = test
        settle([finding for reading in readings.values() for finding in reading.findings])
        division = splits.choose_test_rows(readings, data)
        split_writer = _SplitWriter(readings, inputs.template(), template_faults, runner, Path(scratch), folder)
        split_writer.write("test", division, inputs.model_limit)
    [part] = division.parts["test"]
    rows_of_examples = part.rows[Prepared(folder, "test").text.last_rows]
    conversation_of_row = splits.conversation_numbers([test])
    numpy.save(folder / CONVERSATIONS_FILE, conversation_of_row[rows_of_examples])
    (folder / CONVERSATION_COUNT_FILE).write_text(str(len(numpy.unique(conversation_of_row))))
    table_warnings = [finding.message for finding in test.findings]
    (folder / "warnings.json").write_text(json.dumps([*table_warnings, *division.warnings, *template_faults.settle()]))


def write(
    tables: Mapping[str, Table],
    template: templates.Template,
    folder: Path,
    checked_by_plan: Sequence[str] = (),
    model_limit: int | None = None,
    runner: ChunkRunner | None = None,
    fold: Fold | None = None,
) -> None:
    """Check, split and tokenize the tables into `folder`. Raises TrialError if they cannot be used.

    The text passes through files, so memory holds only a few numbers for each row.

    Args:
        checked_by_plan: The splits whose tables' warnings `sweep plan` has shown, so that they are not shown again.
        model_limit: The most tokens that the model takes. It alone limits the validation examples, so that trials
            with different values of `data.max_length` are scored on the same tokens.
        fold: Under `folds`, the one that becomes the validation split.
    """
    data = template.data
    max_lengths = {"train": data.max_length or model_limit, "validation": model_limit}
    template_faults = Faults(data.skip_invalid)
    readings: dict[str, conversations.Reading] = {}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, table in tables.items():
            with contextlib.closing(RecordWriter(Path(scratch, name))) as writer:
                readings[name] = conversations.read(table, data, name, writer.add, has_folds=fold is not None)
        # This raises if any finding is an error. The warnings are stored at the end.
        settle([finding for reading in readings.values() for finding in reading.findings])

        division = splits.split_by_fold(readings, data, fold) if fold else splits.split(readings, data)
        split_writer = _SplitWriter(readings, template, template_faults, runner or ChunkRunner(), Path(scratch), folder)
        for name in division.parts:
            split_writer.write(name, division, max_lengths[name])

    unchecked = [reading for name, reading in readings.items() if name not in checked_by_plan]
    table_warnings = [finding.message for reading in unchecked for finding in reading.findings]
    if unchecked or data.path:  # otherwise `sweep plan` has divided the rows too
        table_warnings += division.warnings
    (folder / "warnings.json").write_text(json.dumps([*table_warnings, *template_faults.settle()]))


class _SplitWriter(NamedTuple):
    """Writes the files of a split, from the tables' rows in `scratch`."""

    readings: Mapping[str, conversations.Reading]
    template: templates.Template
    faults: Faults  # takes the rows that the template refuses
    runner: ChunkRunner
    scratch: Path
    folder: Path

    def write(self, name: str, division: splits.Division, max_length: int | None) -> None:
        """Write one split of a division. Raises TrialError if it has no example."""
        parts = division.parts[name]
        stem = self.folder / name
        skipped_before = self.faults.skipped
        text = _copy_rows(parts, self.readings, division.trained_turns, self.scratch, self.template.data, stem)
        counts = _tokenize(text, self.template, max_length, self.faults, self.runner, stem)
        if not counts.examples:
            reasons = "\n".join(self.faults.settle())
            raise TrialError(f"No {name} example is left:\n{reasons}")
        skipped = self.faults.skipped - skipped_before
        if name in self.readings:
            skipped += self.readings[name].skipped
        facts = {
            "max_length": max_length,
            "cut": counts.cut,
            "has_turns": counts.has_turns,
            "columns": splits.shared_columns(parts, self.readings),
            "skipped": skipped,
        }
        Path(f"{stem}.json").write_text(json.dumps(facts))


def _copy_rows(
    parts: Sequence[splits.Part],
    readings: Mapping[str, conversations.Reading],
    trained_turns: Mapping[str, numpy.ndarray],
    scratch: Path,
    data: Data,
    stem: Path,
) -> SplitText:
    """Copy one split's rows from their tables' files in `scratch` to its own file, personalized and renumbered.

    `stem` is the path of the new files without their suffix, and its last part is the split's name. A scored
    table's `trained_turns` stay as the context of later answers, but are not scored.
    """
    replace_names = personalizer(data.personalize)
    is_personalized = bool(data.personalize.name or data.personalize.author)
    parents: list[numpy.ndarray] = []
    last_rows: list[numpy.ndarray] = []
    with contextlib.closing(RecordWriter(stem)) as writer:
        for part in parts:
            reading = readings[part.source]
            first_new_row = len(writer)
            old_parents = reading.parents[part.rows]
            new_parents = first_new_row + part.rows.searchsorted(old_parents)
            parents.append(numpy.where(old_parents == NO_PARENT, NO_PARENT, new_parents))
            last_rows.append(first_new_row + numpy.flatnonzero(part.is_example))
            table_rows = RecordFile(scratch / part.source)
            has_trained_turns = part.source in trained_turns and trained_turns[part.source].any()
            if not is_personalized and not has_trained_turns:
                writer.copy(table_rows, part.rows)
                continue
            for row in part.rows:
                record = table_rows[row]
                for index, turn in enumerate(record.turns, start=reading.turn_digests.starts[row]):
                    personalize(turn, replace_names)
                    if has_trained_turns and trained_turns[part.source][index]:
                        turn.learned = False
                writer.add(record)
    return SplitText(rows=RecordFile(stem), parents=numpy.concatenate(parents), last_rows=numpy.concatenate(last_rows))


@dataclass
class _EncodedChunk:
    """The examples that some rows end, with their tokens end to end."""

    last_rows: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    labelled: bytearray = field(default_factory=bytearray)
    cut: int = 0
    has_turns: bool = False
    refusals: list[tuple[Place, str]] = field(default_factory=list)
    warnings: list[tuple[Place, str]] = field(default_factory=list)


def _encode_rows(
    text: SplitText, template: templates.Template, max_length: int | None, last_rows: list[int]
) -> _EncodedChunk:
    """Return the examples that end with these rows, and what the template has to say about them."""
    chunk = _EncodedChunk()
    for row in last_rows:
        record = text.with_ancestors(row)
        system = record.turns[0].system
        row_warnings: list[str] = []  # they count only if the row is used
        try:
            template.check(system, record.turns, row_warnings.append)
            encoded = template.encode(system, record.turns, max_length)
        except Invalid as error:
            chunk.refusals.append((record.place, str(error)))
            continue
        chunk.warnings += [(record.place, warning) for warning in row_warnings]
        chunk.last_rows.append(row)
        chunk.lengths.append(len(encoded.tokens))
        chunk.tokens.fromlist(encoded.tokens)
        chunk.labelled.extend(encoded.labelled)
        if encoded.cut:
            chunk.cut += 1
        if system or len(record.turns) > 1:
            chunk.has_turns = True
    return chunk


def _tokenize(
    text: SplitText,
    template: templates.Template,
    max_length: int | None,
    faults: Faults,
    runner: ChunkRunner,
    stem: Path,
) -> _TokenizedCounts:
    """Write the tokens, labels and index of one split's examples. Those that the template refuses go to `faults`."""
    last_rows = array("q")
    lengths = array("q", [0])
    cut = 0
    has_turns = False
    total = len(text.last_rows)
    row_chunks = (text.last_rows[start : start + ROWS_PER_CHUNK].tolist() for start in range(0, total, ROWS_PER_CHUNK))
    encode = functools.partial(_encode_rows, text, template, max_length)
    with open(f"{stem}.tokens", "wb") as tokens_file, open(f"{stem}.labelled", "wb") as labelled_file:
        for chunk in runner.map(stem.name, encode, row_chunks, total):
            for place, reason in chunk.refusals:
                faults.invalid(place, reason)
            for place, warning in chunk.warnings:
                faults.warn(place, warning)
            tokens_file.write(chunk.tokens)
            labelled_file.write(chunk.labelled)
            last_rows.extend(chunk.last_rows)
            lengths.extend(chunk.lengths)
            cut += chunk.cut
            has_turns = has_turns or chunk.has_turns
    numpy.savez(f"{stem}.npz", ends=numpy.cumsum(lengths), examples=last_rows, parents=text.parents)
    return _TokenizedCounts(examples=len(last_rows), cut=cut, has_turns=has_turns)


def warnings(folder: Path) -> list[str]:
    """Return the warnings that preparing the entry gave."""
    return list(json.loads((folder / "warnings.json").read_text()))


class Prepared:
    """One split of the entry, as a sequence of encoded examples.

    Attributes:
        lengths: Each example's number of tokens.
        columns: The columns of the table that it came from.
        max_length: The most tokens that an example may have, if there is a limit.
        cut: The number of examples that lost tokens to that limit.
        skipped: The number of rows that were left out.
        has_turns: Whether any example has earlier turns or a system text.
    """

    def __init__(self, folder: Path, name: str) -> None:
        stem = folder / name
        self._tokens = numpy.memmap(f"{stem}.tokens", "int32", "r").view(numpy.ndarray)
        self._labelled = numpy.memmap(f"{stem}.labelled", "bool", "r").view(numpy.ndarray)
        with numpy.load(f"{stem}.npz") as index:
            self._offsets = index["ends"]
            self.text = SplitText(rows=RecordFile(stem), parents=index["parents"], last_rows=index["examples"])
        self.lengths = numpy.diff(self._offsets)
        facts = json.loads(Path(f"{stem}.json").read_text())
        self.columns: list[str] = facts["columns"]
        self.max_length: int | None = facts["max_length"]
        self.cut: int = facts["cut"]
        self.skipped: int = facts["skipped"]
        self.has_turns: bool = facts["has_turns"]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, example: int) -> templates.Encoded:
        span = slice(self._offsets[example], self._offsets[example + 1])
        return templates.Encoded(tokens=self._tokens[span].tolist(), labelled=self._labelled[span].tolist())
