"""Defines what `orchestrator.plan` returns."""

from typing import Any

from orchestrator.core.json_document import JsonDocument
from orchestrator.core.values import json_safe
from orchestrator.planning.plan import SweepPlan


class Plan(JsonDocument):
    """What a spec would run, and what its store already has. The fields of `--json` can be read by key or attribute.

    Attributes:
        details: The plan as the commands work with it. It is internal, and may change in any release.
    """

    def __init__(self, details: SweepPlan) -> None:
        self.details = details

    @property
    def name(self) -> str:
        """The sweep's name."""
        return self.details.name

    @property
    def total(self) -> int:
        """The number of trials that the spec asks for."""
        return self.details.total

    @property
    def done(self) -> int:
        """The number of trials that are done already, and that a run would leave as they are."""
        return self.details.done

    @property
    def warnings(self) -> list[str]:
        """What should be known before the sweep is run."""
        return self.details.warnings

    @property
    def estimate(self) -> dict[str, float | None] | None:
        """The time, device hours and cost of what is still to run, or None if no trial has been timed."""
        return self.details.estimate

    @property
    def trials(self) -> list[dict[str, Any]]:
        """Every trial of a grid. With a search, only the first draw for each combination of the grid axes is known."""
        return self.details.trials

    @property
    def needs(self) -> list["Plan"]:
        """The plans of the sweeps that run first, in their order."""
        return [Plan(needed) for needed in self.details.needs]

    @property
    def finished(self) -> bool:
        """For one of the plans in `needs`, whether that sweep already has its winner."""
        return self.details.finished

    @property
    def unknown(self) -> dict[str, str]:
        """The keys that wait for a needed sweep, each with a description of what it will hold."""
        return self.details.unknown

    def to_json(self) -> dict[str, Any]:
        return self.details.to_json()

    def __getitem__(self, name: str) -> Any:
        return json_safe(self.to_json()[name])

    def __repr__(self) -> str:
        return f"<Plan of {self.name}: {self.total} trials, {self.done} done>"
