"""Tables to tokenized, labelled examples."""

import contextlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch

from orchestrator.core.errors import TrialError
from orchestrator.recipes.classify.config import Data
from orchestrator.training import pretrained
from orchestrator.training.sources import Source
from orchestrator.training.task import Batch

FORMAT = 1
CHUNK = 2048
NAMED_ROWS = 5


@dataclass
class Row:
    line: int
    texts: list[str]
    label: str


def label_text(value: Any) -> str:
    """1, 1.0 and " 1" are one class, and so are true and TRUE."""
    text = "" if value is None or value != value else str(value).strip()
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def _refuse(source: Source, rows: list[Row], fault: str) -> None:
    if rows:
        lines = ", ".join(str(row.line) for row in rows[1:NAMED_ROWS])
        more = f" So do {len(rows) - 1:,} more rows, such as {lines}." if lines else ""
        raise TrialError(f"{source.name}:{rows[0].line}: this row {fault}.{more}")


def read_rows(source: Source, data: Data) -> list[Row]:
    columns = [data.text, *filter(None, [data.text_pair])]
    declared = source.classes(data.label)
    rows = []
    for line, cells in source.rows([*columns, data.label]):
        label = cells[data.label]
        if declared and isinstance(label, int):
            label = declared[label] if 0 <= label < len(declared) else None
        rows.append(Row(line, ["" if cells[name] is None else str(cells[name]) for name in columns], label_text(label)))
    if not rows:
        raise TrialError(f"{source.name} has no rows.")
    for at, name in enumerate(columns):
        if not any(row.texts[at].strip() for row in rows):
            raise TrialError(f"{source.name}: the column {name} is empty in every row.")
    _refuse(source, [row for row in rows if not row.label], f"has no {data.label}")
    return rows


def class_names(source: Source, rows: list[Row], data: Data) -> list[str]:
    if given := data.labels or source.classes(data.label):
        return [label_text(name) for name in given]
    names = sorted({row.label for row in rows})
    with contextlib.suppress(ValueError):
        names = sorted(names, key=float)
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.casefold(), name)) != name and len(name) > 1:
            rarer = min((name, other), key=lambda x: sum(row.label == x for row in rows))
            advice = f"Spell {other!r} and {name!r} alike, or list both in data.labels"
            _refuse(
                source, [row for row in rows if row.label == rarer], f"has a label that differs only in case. {advice}"
            )
    if len(names) < 2:
        raise TrialError(f"{source.name} has only the class {names[0]!r}. Is data.label the right column?")
    return names


def _splits(train: Source, validation: Source, data: Data) -> tuple[dict[str, list[Row]], list[str]]:
    parts = {"train": read_rows(train, data)}
    classes = class_names(train, parts["train"], data)
    if validation.exists():
        parts["validation"] = read_rows(validation, data)
    for source, rows in zip((train, validation), parts.values(), strict=False):
        if unknown := [row for row in rows if row.label not in classes]:
            _refuse(source, unknown, f"has the label {unknown[0].label!r}, which is none of {', '.join(classes[:30])}")
    generator = numpy.random.default_rng(data.split_seed)
    if "validation" not in parts:
        rows = parts["train"]
        held = set(
            generator.permutation(len(rows))[: math.ceil(round(len(rows) * data.validation_fraction, 6))].tolist()
        )
        parts = {
            "train": [x for at, x in enumerate(rows) if at not in held],
            "validation": [rows[at] for at in sorted(held)],
        }
        if not parts["train"]:
            raise TrialError(
                f"data.validation_fraction leaves none of the {len(rows)} rows of {train.name} to train on."
            )
    for split, rows in parts.items():
        kept = generator.permutation(len(rows))[: max(round(len(rows) * data.sample), 1)]
        parts[split] = [rows[at] for at in sorted(kept)]
    return parts, classes


def prepare(
    train: Source, validation: Source, data: Data, tokenizer_folder: Path, limit: int, trust: bool, folder: Path
) -> None:
    parts, classes = _splits(train, validation, data)
    tokenizer, places = (
        pretrained.open_tokenizer(tokenizer_folder, trust),
        {name: at for at, name in enumerate(classes)},
    )
    for split, rows in parts.items():
        lengths = []
        with open(folder / f"{split}.tokens", "wb") as tokens, open(folder / f"{split}.segments", "wb") as segments:
            for start in range(0, len(rows), CHUNK):
                texts = map(list, zip(*(row.texts for row in rows[start : start + CHUNK]), strict=True))
                encoded = tokenizer(*texts, truncation="longest_first", max_length=limit, return_token_type_ids=True)
                lengths += map(len, encoded["input_ids"])
                tokens.write(numpy.concatenate(encoded["input_ids"]).astype("int32").tobytes())
                segments.write(numpy.concatenate(encoded["token_type_ids"]).astype("int8").tobytes())
        numpy.save(folder / f"{split}.ends.npy", numpy.cumsum([0, *lengths]))
        numpy.save(folder / f"{split}.labels.npy", numpy.array([places[row.label] for row in rows], dtype="int64"))
    (folder / "classes.json").write_text(json.dumps(classes))


class Labelled:
    def __init__(self, folder: Path, split: str, tokenizer: Any, width: int | None) -> None:
        """`width` pads every batch alike."""
        self.tokens = numpy.memmap(folder / f"{split}.tokens", "int32", "r").view(numpy.ndarray)
        self.segments = numpy.memmap(folder / f"{split}.segments", "int8", "r").view(numpy.ndarray)
        self.ends, self.labels = (numpy.load(folder / f"{split}.{name}.npy") for name in ("ends", "labels"))
        self.lengths = numpy.diff(self.ends)
        self.pad, self.width = tokenizer.pad_token_id, width
        self.has_segments = "token_type_ids" in tokenizer.model_input_names

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, indices: Sequence[int]) -> Batch:
        chosen = list(indices)
        mask = numpy.arange(self.width or self.lengths[chosen].max()) < self.lengths[chosen, None]
        places = numpy.where(mask, self.ends[chosen, None] + numpy.arange(mask.shape[1]), 0)
        arrays = {"input_ids": numpy.where(mask, self.tokens[places], self.pad), "attention_mask": mask}
        if self.has_segments:
            arrays["token_type_ids"] = self.segments[places] * mask
        arrays["labels"] = self.labels[chosen]
        return {name: torch.from_numpy(array.astype("int64")) for name, array in arrays.items()}
