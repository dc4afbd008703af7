"""Chooses the rows of each split, so that no text is both trained on and scored. Nothing here imports torch."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy

from orchestrator.data import copies, folds
from orchestrator.recipes.classify.config import Data
from orchestrator.recipes.classify.refusal import Refusal


class UsableRows(NamedTuple):
    """The rows of one table that can be used."""

    table_name: str
    numbers: numpy.ndarray  # their places in the table, counted from 0 and in rising order
    digests: numpy.ndarray  # of each one's text, or pair of texts


class SplitRows(NamedTuple):
    """The rows that make up one split."""

    table: str  # "train" or "validation". Without a validation table, both splits come from the training table
    numbers: numpy.ndarray  # in rising order


class Splits(NamedTuple):
    """The rows of both splits, and the warning about validation rows that were left out, if any were."""

    rows: dict[str, SplitRows]
    overlap_warnings: list[str]

    def parts(self, train_on_validation: bool) -> dict[str, list[SplitRows]]:
        """Return the rows that each split is written from, one part after another."""
        parts = {name: [rows] for name, rows in self.rows.items()}
        if train_on_validation:
            parts["train"].append(self.rows["validation"])
        return parts


class Pool(NamedTuple):
    """The rows of both tables together, which are divided into folds."""

    parts: list[SplitRows]
    folds: numpy.ndarray  # for each row of those parts


def rows_of(table: str, parts: Mapping[str, list[SplitRows]]) -> numpy.ndarray:
    """Return the numbers of a table's rows that are in any split, in rising order."""
    numbers = [part.numbers for split in parts.values() for part in split if part.table == table]
    return numpy.unique(numpy.concatenate(numbers))


def choose_rows(tables: Mapping[str, UsableRows], data: Data) -> Splits:
    """Return each split's rows, sampled by `data.sample`. Raises TrialError if a split would be empty."""
    generator = numpy.random.default_rng(data.split_seed)
    train = tables["train"]
    validation = tables.get("validation")
    warnings: list[str] = []
    if validation is None:
        is_held_out = _hold_out(train, data.validation_fraction, generator)
        whole = {
            "train": SplitRows(table="train", numbers=train.numbers[~is_held_out]),
            "validation": SplitRows(table="train", numbers=train.numbers[is_held_out]),
        }
    else:
        is_left_out = numpy.zeros(len(validation.numbers), bool)
        if not data.train_on_validation:
            is_left_out = numpy.isin(validation.digests, train.digests)
        warnings = copies.describe_overlap(int(is_left_out.sum()), len(is_left_out), validation.table_name)
        whole = {
            "train": SplitRows(table="train", numbers=train.numbers),
            "validation": SplitRows(table="validation", numbers=validation.numbers[~is_left_out]),
        }
    sampled = {name: _sample(rows, data.sample, generator) for name, rows in whole.items()}
    return Splits(rows=sampled, overlap_warnings=warnings)


def choose_folds(
    tables: Mapping[str, UsableRows], strata: Mapping[str, numpy.ndarray], data: Data, fold_count: int
) -> Pool:
    """Return the rows of all tables, sampled by `data.sample`, with their folds. Raises Refusal if there are too few.

    `strata` holds, for each row of each table, a number that it shares with the rows of its class.
    """
    generator = numpy.random.default_rng(data.split_seed)
    parts: list[SplitRows] = []
    digests: list[numpy.ndarray] = []
    for name, table in tables.items():
        part = _sample(SplitRows(table=name, numbers=table.numbers), data.sample, generator)
        parts.append(part)
        digests.append(table.digests[table.numbers.searchsorted(part.numbers)])
    pooled_strata = numpy.concatenate([strata[part.table][part.numbers] for part in parts])
    try:
        assigned = folds.assign(
            numpy.concatenate(digests), fold_count, data.split_seed, "distinct texts", pooled_strata
        )
    except folds.TooFewGroups as error:
        raise Refusal(str(error), key="folds") from None
    return Pool(parts=parts, folds=assigned)


def _sample(rows: SplitRows, share: float, generator: numpy.random.Generator) -> SplitRows:
    """Return this share of the rows, drawn at random, and at least one."""
    count = max(round(len(rows.numbers) * share), 1)
    kept = generator.permutation(len(rows.numbers))[:count]
    return SplitRows(table=rows.table, numbers=rows.numbers[numpy.sort(kept)])


def _hold_out(rows: UsableRows, fraction: float, generator: numpy.random.Generator) -> numpy.ndarray:
    """Return for each row whether it is held out for validation. The copies of a text form a group that stays together.

    Groups are drawn at random until they make up the fraction. One that would exceed it is passed over, so that a text
    with very many copies does not become most of the validation split.
    """
    _, group_of_row, group_sizes = numpy.unique(
        copies.first_copies(rows.digests), return_inverse=True, return_counts=True
    )
    row_count = len(group_of_row)
    rows_wanted = math.ceil(round(row_count * fraction, 6))  # so that float error does not round 7.0 up to 8
    order = generator.permutation(len(group_sizes))
    is_group_held_out = numpy.zeros(len(group_sizes), bool)
    for group in order:
        if group_sizes[group] <= rows_wanted:
            is_group_held_out[group] = True
            rows_wanted -= group_sizes[group]
        if not rows_wanted:
            break
    if not is_group_held_out.any():  # every group is too large, so the smallest has to do
        is_group_held_out[order[group_sizes[order].argmin()]] = True

    if is_group_held_out.all():
        message = f"data.validation_fraction leaves none of the {row_count:,} rows of {rows.table_name} to train on."
        if len(group_sizes) == 1 and row_count > 1:
            message += " All are copies of one text. Is data.text the right column?"
        raise Refusal(message, key="data.validation_fraction")
    return is_group_held_out[group_of_row]
