"""Draws a cell's next configuration, and builds the trial for a point."""

import logging
from collections.abc import Sequence
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.core.replicates import Replicate
from orchestrator.core.scoring.objective import constraints_of
from orchestrator.search.cells import CellState
from orchestrator.search.roster import Roster
from orchestrator.search.samplers.interface import Sampler
from orchestrator.search.warm_start.sources import WarmStartSources
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell, Point
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

log = logging.getLogger(__name__)


def scheduler_chooses_points(settings: Settings) -> bool:
    """Tell whether new points are the scheduler's own. The default scheduler leaves them to a written sampler."""
    is_sampler_preferred = "sampler" in settings.search.model_fields_set and not settings.scheduler.is_written
    return settings.scheduler.kind.proposes and not is_sampler_preferred and not constraints_of(settings.objective)


def sampler_learns_from_pauses(settings: Settings) -> bool:
    """Tell whether a named sampler chooses the points by results, under a scheduler that leaves most trials paused."""
    sampler_kind = settings.search.kind
    learns = sampler_kind is not None and sampler_kind.learns
    return learns and settings.scheduler.kind.proposes and not scheduler_chooses_points(settings)


class ConfigurationFactory:
    """Makes the trial specs of new configurations, passing over points that are invalid or that the sweep has."""

    def __init__(self, spec: Spec, roster: Roster, warm_start: WarmStartSources) -> None:
        self._spec = spec
        self._roster = roster
        self._warm_start = warm_start
        self._has_warned = False

    def draw(self, cell: CellState, scheduler_points: Sequence[Point]) -> TrialSpec | None:
        """Return the first trial of a configuration that is new to the sweep, or None if the cell has no more.

        The spec's start points are tried first, then those that the scheduler or a warm start proposes, and then the
        sampler's own. The points of a proxy's guide take the place of the first two.

        Raises:
            NoPointYet: The sampler wants another result first.
        """
        planned = cell.planned
        sampler = cell.sampler
        if sampler is None:
            return planned.first if self._is_new(planned.first) else None
        # The sampler only says whether a point was accepted, so `accept` keeps the trial that it built for it.
        last_built: TrialSpec | None = None

        def accept(point: Point) -> bool:
            nonlocal last_built
            last_built = self.build(planned.cell, point, place=cell.count)
            return last_built is not None and self._is_new(last_built)

        if cell.scope.active_guide:
            preferred = scheduler_points
        else:
            preferred = [*planned.starts, *self._proposed_points(cell, sampler, scheduler_points)]
        for point in preferred:
            if sampler.offer(point, accept):
                return last_built
        if sampler.ask(accept):
            return last_built
        return None

    def _is_new(self, trial: TrialSpec) -> bool:
        return trial.group not in self._roster.groups

    def _proposed_points(self, cell: CellState, sampler: Sampler, scheduler_points: Sequence[Point]) -> Sequence[Point]:
        """Return the scheduler's or the warm start's points, to try ahead of the sampler's own."""
        settings = self._spec.settings
        sampler_kind = settings.search.kind
        # A user's class, or a sampler that results do not steer, was chosen for its own points.
        if sampler_kind is None or not sampler_kind.learns:
            return ()
        if constraints_of(settings.objective):  # only the sampler knows which points break them
            return ()
        if scheduler_chooses_points(settings):
            return scheduler_points
        return self._warm_start.suggestions(cell.planned.cell, sampler, is_last_trial=cell.left == 1)

    def build(
        self,
        cell: Cell,
        point: Point,
        replicate: Replicate | None = None,
        place: int = 0,
        values: dict[str, Any] | None = None,
    ) -> TrialSpec | None:
        """Return the trial for a point, or None if it is ruled out or invalid. The first invalid one is logged.

        Args:
            replicate: Which trial of its configuration it is. By default it is the first.
            place: The trial's number among those of its cell.
            values: The values that `scheduler: replay` has given it in mid-run, by dotted key.
        """
        try:
            return self._spec.trial(cell, point, replicate, place, values)
        except SpecError as error:
            if not self._has_warned:
                log.warning(f"Skipping points that are not valid, such as this one. {error.problems[0]}")
                self._has_warned = True
            return None
