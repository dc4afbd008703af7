"""Gives the types of the events that taps send. Inside a script, only a type checker imports this module."""

from __future__ import annotations

from typing import Literal, NotRequired, TypedDict


class MetricsEvent(TypedDict):
    """The program has given these metrics to a library."""

    kind: Literal["metrics"]
    source: str
    values: dict[str, float]
    step: float | None
    phase: NotRequired[str]
    other_run: NotRequired[bool]  # they went to another tracker run than the trial's own
    run: NotRequired[str]  # tells apart the runs of a tracker, and the writers of TensorBoard
    settles: NotRequired[bool]  # a SettledEvent will follow


class SettledEvent(TypedDict):
    """A training loop has saved all that it will save for its latest evaluation, and waits until that is copied."""

    kind: Literal["settled"]
    saved: str | None  # the path of the weights
    last: bool  # the training has ended


class ExpectEvent(TypedDict):
    """The program has shown that its metrics will come from this source."""

    kind: Literal["expect"]
    source: str


class WroteEvent(TypedDict):
    """The program has called torch.save for this path."""

    kind: Literal["wrote"]
    path: str


class ParamsEvent(TypedDict):
    """The program has given these params to MLflow."""

    kind: Literal["params"]
    source: str
    values: dict[str, str]


class ArtifactEvent(TypedDict):
    """The program has given these files to MLflow, and waits until they are copied."""

    kind: Literal["artifact"]
    source: str
    paths: list[str]
    within: str  # their folder among the run's artifacts


class SavingEvent(TypedDict):
    """The script is about to write weights, and waits until all that it has printed is read."""

    kind: Literal["saving"]


class BestStateEvent(TypedDict):
    """The program has gone back to the best state of its model, or has trained on from there."""

    kind: Literal["best state"]
    held: bool


Event = (
    MetricsEvent | SettledEvent | ExpectEvent | WroteEvent | ParamsEvent | ArtifactEvent | SavingEvent | BestStateEvent
)
