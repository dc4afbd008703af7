"""Holds what the sweeps of one proxy ladder know of each other.

A "rung" is one cheaper version of a spec's trial. Each rung is searched in a sweep of its own, which lies beside the
full-size sweep in the store. So a rung's score can never enter the ranking of the full-size trials.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from orchestrator.core.usage import Usage

RUNG_ID_LENGTH = 6
RUNG_SWEEP_NAME = re.compile(rf"(?P<sweep>.+)\.proxy-[0-9a-f]{{{RUNG_ID_LENGTH}}}")
VERDICT_NOTE = "proxy verdict"  # the name of a verdict among the notes of a full-size trial


class Rung(TypedDict):
    """One cheaper version of the trial, as the ledger of the full-size sweep records it."""

    id: str  # a digest of its values
    values: dict[str, Any]  # by dotted key
    cost: float  # the estimated compute of one trial, in full runs


class Observation(NamedTuple):
    """The outcome of one trial on a rung."""

    cell: str  # the same for a grid cell on every rung
    values: dict[str, Any]  # of its axes, by dotted key
    loss: float  # infinite if it diverged


class RungResults(NamedTuple):
    """What a rung's trials have shown."""

    cost: float
    observations: list[Observation]


class ProxyVerdict(NamedTuple):
    """A finding that the proxy does not predict in one cell."""

    reason: str  # worded to follow "since"
    drops: bool  # the cell goes on without the proxy. Otherwise the full-size results have only corrected it
    was_corrected: bool = False  # the cell has had a verdict that did not drop the proxy, which this one replaces


@dataclass(frozen=True, kw_only=True)
class Ladder:
    """A sweep's place among the rungs. That of a spec without `proxy` is empty.

    Attributes:
        rungs: For the full-size sweep, all its rungs from the cheapest up.
        own_rung: For the sweep of a rung, that rung.
        cheaper: The results of the rungs below this sweep, from the cheapest up.
        spent_elsewhere: What the ladder's other sweeps have used of the budget, which they all share.
    """

    rungs: tuple[Rung, ...] = ()
    own_rung: Rung | None = None
    cheaper: tuple[RungResults, ...] = ()
    spent_elsewhere: Usage = field(default_factory=Usage)

    @property
    def guides_search(self) -> bool:
        """Whether the ladder chooses this sweep's trials: it is a rung, or some rung below it has results."""
        return self.own_rung is not None or any(rung.observations for rung in self.cheaper)


def verdict_facts(verdict: ProxyVerdict, rungs: Iterable[Rung]) -> dict[str, Any]:
    """Return the facts of the note that stores a verdict on the proxy with these rungs."""
    return {VERDICT_NOTE: verdict._asdict(), "rungs": [rung["id"] for rung in rungs]}


def verdicts_in(notes: Iterable[Mapping[str, Any]], rungs: Iterable[Rung]) -> list[ProxyVerdict]:
    """Return the verdicts in some trials' notes that are on this very proxy, and not on an earlier one."""
    rung_ids = [rung["id"] for rung in rungs]
    return [ProxyVerdict(**note[VERDICT_NOTE]) for note in notes if VERDICT_NOTE in note and note["rungs"] == rung_ids]


def rung_sweep_name(sweep: str, rung: Rung) -> str:
    """Return the name of the sweep in which one rung of a full-size sweep is searched."""
    return f"{sweep}.proxy-{rung['id']}"


def full_size_name(name: str) -> str | None:
    """Return the name of the sweep of which the named one is a rung, or None if it is no rung."""
    match = RUNG_SWEEP_NAME.fullmatch(name)
    return match["sweep"] if match else None
