"""Defines what passes between the driver and a worker when a trial's stored weights are evaluated.

An evaluation is either an entry of the spec's `evaluate`, or the scoring of `data.test`, whose name is `test`.
"""

from dataclasses import dataclass, field
from typing import Any

TEST = "test"
RESERVED_NAMES = ("train", "eval", TEST)
WEIGHTS_PLACEHOLDER = "{weights}"
HOW_TO_SAVE = (
    "A function gives `save` to trial.report or saves into trial.folder, "
    "and a script saves into {trial.checkpoint} or {trial.folder}."
)
NO_WEIGHTS = f"The trial saved no weights to evaluate. {HOW_TO_SAVE}"


@dataclass(frozen=True, kw_only=True)
class EvaluationTask:
    """Says that an assignment evaluates the checkpoint in its `resume`, and trains nothing."""

    name: str
    params: dict[str, Any] = field(default_factory=dict)  # the trial's value for each axis
    required: tuple[str, ...] = ()  # the metrics that an objective or a constraint needs, without `NAME/`


@dataclass(kw_only=True)
class Measurements:
    """What an evaluation has found, which its rank 0 sends to the driver. The metrics' names lack `NAME/`."""

    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # at 95%, by metric, over the rows
    sample: str = ""  # what those rows are, such as "2,000 rows" or "188 conversations"
