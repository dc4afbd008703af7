"""Checks the rows of `data.test` against the classes that training has settled. Nothing here imports torch."""

import dataclasses
from typing import NamedTuple

import numpy

from orchestrator.data import copies
from orchestrator.data.faults import TEST_ADVICE, Faults
from orchestrator.data.tables import Table
from orchestrator.recipes.classify import reading
from orchestrator.recipes.classify.classes import ClassLookup, means_unlabelled, sorted_names
from orchestrator.recipes.classify.config import Data


class ScoredRows(NamedTuple):
    """The test rows that are scored."""

    source: reading.Reading
    numbers: numpy.ndarray  # their places in the table, in rising order
    digests: numpy.ndarray  # of each one's texts
    sample: str  # such as "1,980 of 2,000 rows"
    warnings: list[str]


def read(
    table: Table,
    trained: reading.CheckedData,
    data: Data,
    may_have_head: bool = False,
    consume: reading.TextConsumer = reading.discard_texts,
) -> ScoredRows:
    """Check the test table, and leave out the texts that training or validation has. Raises TrialError.

    `may_have_head` and `consume` are as for `reading.read`.
    """
    if trained.task == "single_label":  # a list of labels among the test rows cannot change the task
        data = data.model_copy(update={"task": trained.task})
    faults = Faults(data.skip_invalid, TEST_ADVICE)
    [source] = reading.scan({"test": table}, data, faults, consume).values()
    warnings = [] if trained.task == "regression" else _assign_classes(source, trained, data, may_have_head)
    warnings += faults.settle()

    usable = reading.usable_rows(source)
    seen_digests = numpy.concatenate([rows.digests for rows in trained.usable_rows().values()])
    is_new = ~numpy.isin(usable.digests, seen_digests)
    scored_count = int(is_new.sum())
    warnings += copies.describe_test_overlap(len(is_new) - scored_count, len(is_new), table.name)
    return ScoredRows(
        source=source,
        numbers=usable.numbers[is_new],
        digests=usable.digests[is_new],
        sample=copies.describe_test_sample(scored_count, len(source.usable), "rows"),
        warnings=warnings,
    )


def _assign_classes(
    source: reading.Reading, trained: reading.CheckedData, data: Data, may_have_head: bool
) -> list[str]:
    """Map the test labels to the head's outputs. Return a warning for each that only a head not at hand could have."""
    classes = reading.classes_of(trained.readings, data)
    outputs = dict(trained.outputs)
    warnings: list[str] = []
    has_fixed_classes = data.labels or classes.is_multi_hot
    new_names = [] if has_fixed_classes else [name for name in sorted_names(source.labels) if name not in outputs]
    head_classes = ClassLookup(trained.classes)
    for name in new_names:
        output = head_classes.find(name) if trained.keeps_head else None
        if output is not None:
            outputs[name] = output
        elif may_have_head and classes.find(name) is None and not means_unlabelled(name):
            outputs[name] = len(outputs)
            warnings.append(
                f"{source.table.name} has the label {name!r}, which no training or validation row has. "
                "Its rows cannot be scored, unless the model's trained head has that class."
            )
    further_names = [name for name in outputs if name not in classes.names]
    source.assign_classes(dataclasses.replace(classes, names=classes.names + further_names), outputs)
    return warnings
