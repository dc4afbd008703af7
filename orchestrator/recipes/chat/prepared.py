"""The entry of the shared cache that holds both splits, as text and as tokens."""

import contextlib
import json
import tempfile
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.data.faults import Faults, Invalid, settle
from orchestrator.data.tables import Table
from orchestrator.recipes.chat import conversations, records, splits, templates
from orchestrator.recipes.chat.personalizing import personalize, personalizer
from orchestrator.recipes.chat.sections import Data
from orchestrator.recipes.chat.trees import NONE
from orchestrator.recipes.chat.turns import Record
from orchestrator.training import pretrained
from orchestrator.training.splits import Source

FORMAT = 2
UNSHAPING = {"path", "train", "validation", "padding_quantile", "tokenizer_kwargs"}  # or counted in another way


def prepare(sources: Mapping[str, Source], data: Data, tokenizer_folder: Path, trust: bool, folder: Path) -> None:
    template = templates.build(templates.complete(pretrained.open_tokenizer(tokenizer_folder, trust), data), data)
    tables = {name: source.table() for name, source in sources.items() if source.exists()}
    # `sweep plan` has already told what is in local files.
    write(tables, template, folder, told=[name for name, source in sources.items() if source.is_planned])


def write(tables: Mapping[str, Table], template: templates.Template, folder: Path, told: Sequence[str] = ()) -> None:
    """The text passes through files, so memory holds only a few numbers for each row."""
    data, readings, faults = template.data, {}, Faults(template.data.skip_invalid)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, table in tables.items():
            with contextlib.closing(records.Writer(Path(scratch, name))) as writer:
                readings[name] = conversations.read(table, data, name, writer.add)
        settle([finding for reading in readings.values() for finding in reading.findings])
        for name, parts in splits.split(readings, data).items():
            before = faults.skipped
            examples, facts = _write_split(parts, readings, Path(scratch), template, faults, folder / name)
            if not examples:
                reasons = "\n".join(faults.settle())
                raise TrialError(f"No {name} example is left:\n{reasons}")
            skipped = faults.skipped - before + (readings[name].skipped if name in readings else 0)
            facts |= {"columns": readings[parts[0].source].columns, "skipped": skipped}
            (folder / f"{name}.json").write_text(json.dumps(facts))
    unseen = [x.message for name, reading in readings.items() if name not in told for x in reading.findings]
    (folder / "warnings.json").write_text(json.dumps([*unseen, *faults.settle()]))


def _write_split(
    parts: Sequence[splits.Part],
    readings: Mapping[str, conversations.Reading],
    scratch: Path,
    template: templates.Template,
    faults: Faults,
    stem: Path,
) -> tuple[int, dict[str, Any]]:
    """Gives the number of examples, and what `Prepared` tells of them."""
    replace, parents, wanted = personalizer(template.data.personalize), [], []
    with contextlib.closing(records.Writer(stem)) as writer:
        for part in parts:
            read, above = records.Records(scratch / part.source), readings[part.source].parents[part.rows]
            parents.append(numpy.where(above == NONE, NONE, len(writer) + part.rows.searchsorted(above)))
            wanted.append(len(writer) + numpy.flatnonzero(part.is_example))
            for record in map(read.__getitem__, part.rows):
                for turn in record.turns:
                    personalize(turn, replace)
                if stem.name != "validation":  # only the predictions table needs them
                    record.cells = {}
                writer.add(record)
    text = Text(records.Records(stem), numpy.concatenate(parents), numpy.concatenate(wanted))
    examples, ends, cut, has_turns = array("q"), array("q", [0]), 0, False
    with open(f"{stem}.tokens", "wb") as tokens, open(f"{stem}.labelled", "wb") as labelled:
        for row in text.examples:
            chain, place = (record := text.joined(row)).turns, record.place
            try:
                template.check(chain[0].system, chain, (notes := list[str]()).append)
                encoded = template.encode(chain[0].system, chain)
            except Invalid as error:
                faults.invalid(place, error)
                continue
            for note in notes:
                faults.warn(place, note)
            tokens.write(array("i", encoded.tokens))
            labelled.write(bytes(encoded.labelled))
            examples.append(row)
            ends.append(ends[-1] + len(encoded.tokens))
            cut, has_turns = cut + encoded.cut, has_turns or len(chain) > 1 or bool(chain[0].system)
    numpy.savez(f"{stem}.npz", ends=ends, examples=examples, parents=text.parents)
    return len(examples), {"cut": cut, "has_turns": has_turns}


def warnings(folder: Path) -> list[str]:
    return list(json.loads((folder / "warnings.json").read_text()))


@dataclass
class Text:
    """The conversations of one split."""

    rows: records.Records
    parents: numpy.ndarray
    examples: numpy.ndarray  # the row with which each one ends

    def joined(self, row: int) -> Record:
        """The row, with the turns of its ancestors before its own."""
        record = self.rows[row]
        while (row := self.parents[row]) != NONE:
            record.turns[:0] = self.rows[row].turns
        return record

    def example(self, index: int) -> Record:
        return self.joined(self.examples[index])


class Prepared:
    """One split of the entry."""

    def __init__(self, folder: Path, name: str) -> None:
        stem = folder / name
        self._tokens = numpy.memmap(f"{stem}.tokens", "int32", "r").view(numpy.ndarray)
        self._labelled = numpy.memmap(f"{stem}.labelled", "bool", "r").view(numpy.ndarray)
        with numpy.load(f"{stem}.npz") as index:
            self._ends, self.text = index["ends"], Text(records.Records(stem), index["parents"], index["examples"])
        facts = json.loads(Path(f"{stem}.json").read_text())
        self.columns, self.cut, self.skipped = facts["columns"], facts["cut"], facts["skipped"]
        self.has_turns = facts["has_turns"]  # or system texts
        self.lengths = numpy.diff(self._ends)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, example: int) -> templates.Encoded:
        span = slice(self._ends[example], self._ends[example + 1])
        return templates.Encoded(self._tokens[span].tolist(), self._labelled[span].tolist())
