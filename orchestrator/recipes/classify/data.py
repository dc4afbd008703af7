"""Tables to tokenized, labelled examples. A table is read twice, so that none of its text is held."""

import functools
import itertools
import json
import math
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch

from orchestrator.core.errors import TrialError
from orchestrator.data.tables import Table
from orchestrator.recipes.classify import reading
from orchestrator.recipes.classify.config import Data
from orchestrator.training import pretrained
from orchestrator.training.padding import Layout, width_for
from orchestrator.training.splits import Source
from orchestrator.training.task import Batch

FORMAT = 2
CHUNK = 1024
SPLITS = ("train", "validation")


def _chosen(readings: Mapping[str, reading.Reading], data: Data) -> dict[str, tuple[reading.Reading, numpy.ndarray]]:
    """For each split: where its rows come from, and their numbers in rising order."""
    parts = {split: (x, numpy.flatnonzero(x.usable)) for split, x in readings.items()}
    generator = numpy.random.default_rng(data.split_seed)
    if "validation" not in parts:
        whole, rows = parts["train"]
        held = generator.permutation(len(rows))[: math.ceil(round(len(rows) * data.validation_fraction, 6))]
        parts = {"train": (whole, numpy.delete(rows, held)), "validation": (whole, rows[numpy.sort(held)])}
        if len(held) == len(rows):
            raise TrialError(
                f"data.validation_fraction leaves none of the {len(rows)} rows of {whole.table.name} to train on."
            )
    for split, (source, rows) in parts.items():
        kept = generator.permutation(len(rows))[: max(round(len(rows) * data.sample), 1)]
        parts[split] = source, rows[numpy.sort(kept)]
    return parts


def prepare(
    sources: Mapping[str, Source], data: Data, tokenizer_folder: Path, limit: int, trust: bool, folder: Path
) -> None:
    tables = {split: source.table() for split, source in sources.items() if source.exists()}
    write(tables, data, pretrained.open_tokenizer(tokenizer_folder, trust), limit, folder)


def write(tables: Mapping[str, Table], data: Data, tokenizer: Any, limit: int, folder: Path) -> None:
    found = reading.read(tables, data)
    encode = functools.partial(tokenizer, truncation="longest_first", max_length=limit, return_token_type_ids=True)
    for split, (source, rows) in _chosen(found.readings, data).items():
        ends, texts = array("q", [0]), source.texts(rows)
        with open(folder / f"{split}.tokens", "wb") as tokens, open(folder / f"{split}.segments", "wb") as segments:
            while chunk := list(itertools.islice(texts, CHUNK)):
                encoded = encode(*map(list, zip(*chunk, strict=True)))
                ends.extend((ends[-1] + numpy.cumsum(list(map(len, encoded["input_ids"])))).tolist())
                tokens.write(numpy.concatenate(encoded["input_ids"]).astype("int32").tobytes())
                segments.write(numpy.concatenate(encoded["token_type_ids"]).astype("int8").tobytes())
        numpy.savez(folder / f"{split}.npz", ends=ends, codes=numpy.asarray(source.codes)[rows])
        (folder / f"{split}.json").write_text(json.dumps(source.indices))
    skipped = {split: int((~x.usable).sum()) for split, x in found.readings.items()}
    facts = {"task": found.task, "classes": found.classes, "warnings": found.warnings, "skipped": skipped}
    (folder / "facts.json").write_text(json.dumps(facts))


class Labelled:
    def __init__(self, folder: Path, split: str, tokenizer: Any, layout: Layout) -> None:
        self.tokens = numpy.memmap(folder / f"{split}.tokens", "int32", "r").view(numpy.ndarray)
        self.segments = numpy.memmap(folder / f"{split}.segments", "int8", "r").view(numpy.ndarray)
        with numpy.load(folder / f"{split}.npz") as index:
            self.ends, self._codes = index["ends"], index["codes"]
        self._indices = json.loads((folder / f"{split}.json").read_text())
        facts = json.loads((folder / "facts.json").read_text())
        self._task, self._classes = facts["task"], len(facts["classes"])
        self.lengths, self.pad, self.layout = numpy.diff(self.ends), tokenizer.pad_token_id, layout
        self.has_segments = "token_type_ids" in tokenizer.model_input_names

    def __len__(self) -> int:
        return len(self.lengths)

    def labels(self, chosen: Sequence[int] | slice) -> numpy.ndarray:
        """For each example: a class, a flag for each class, or a number."""
        codes = self._codes[chosen]
        if self._task == "regression":
            return codes
        if self._task == "single_label":
            return numpy.array([self._indices[code][0] for code in codes])
        flags = numpy.zeros((len(codes), self._classes), bool)
        for row, code in zip(flags, codes, strict=True):
            row[self._indices[code]] = True
        return flags

    def batch(self, indices: Sequence[int]) -> Batch:
        chosen = list(indices)
        lengths = self.lengths[chosen]
        mask = numpy.arange(width_for(lengths.max(), self.layout.widths)) < lengths[:, None]
        places = numpy.where(mask, self.ends[chosen, None] + numpy.arange(mask.shape[1]), 0)
        arrays = {"input_ids": numpy.where(mask, self.tokens[places], self.pad)}
        if self.has_segments:
            arrays["token_type_ids"] = self.segments[places] * mask
        # RoBERTa counts positions in the second way.
        positions = {"positions": mask.cumsum(1) - 1, "unpadded_positions": (arrays["input_ids"] != self.pad).cumsum(1)}
        arrays = self.layout.arrange(arrays | positions, mask, {"input_ids": self.pad}) or arrays | {
            "attention_mask": mask
        }
        batch = {name: torch.from_numpy(array.astype("int64")) for name, array in arrays.items()}
        kind = "int64" if self._task == "single_label" else "float32"
        return batch | {"labels": torch.from_numpy(self.labels(chosen).astype(kind))}
