"""Groups a ranking by configuration and by grid cell, and measures how far the leader is ahead of the others.

A configuration is one value for each axis, and its replicates are its trials with different seeds or folds. A cell is
one combination of the values of the grid axes, and holds the configurations that a search tried there. The leader is
the best configuration. A loss is a score with its sign set so that lower is better.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.analysis.held_out import HeldOut, held_out
from orchestrator.core.scoring.configuration import ScoredConfiguration, score_configuration
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.intervals import Interval
from orchestrator.core.scoring.objective import Losses
from orchestrator.core.scoring.pairs import PairedComparisons, replicate_losses
from orchestrator.core.scoring.standing import ScoredTrial, used_its_time
from orchestrator.core.stored_axes import Dimension, dimensions, distinct
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import exact_json
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.tied_axes import keys_set_by
from orchestrator.search.candidate import SLACK


def best_member(configuration: ScoredConfiguration) -> ScoredTrial:
    """Return the best of a configuration's replicates, which stands for it in tables and figures."""
    return configuration.members[0]


def params_of(configuration: ScoredConfiguration) -> dict[str, Any]:
    """Return a configuration's value for each axis."""
    return configuration.members[0].trial.params


def losses_of(configuration: ScoredConfiguration) -> Losses | None:
    """Return a configuration's mean loss for each objective, over its replicates.

    If all of them failed or diverged, the result is the losses that the best one had until then, or None.
    """
    return configuration.mean or best_member(configuration).losses


def first_losses(configuration: ScoredConfiguration) -> list[float]:
    """Return the loss on the first objective of each replicate that counts towards the configuration's mean."""
    return [sample[0] for sample in configuration.samples]


def stopped_early(trial: TrialRecord) -> bool:
    """Tell whether a trial has neither completed nor used all the time that it was given.

    This also holds for a trial that has failed, or is still running.
    """
    return trial.state != "completed" and not used_its_time(trial)


def has_final_score(configuration: ScoredConfiguration) -> bool:
    """Tell whether a configuration has a mean score, and its best trial did not stop early."""
    return bool(configuration.samples) and not stopped_early(best_member(configuration).trial)


@dataclass
class Cell:
    """One combination of the grid's values, with all the configurations that were tried in it."""

    fixed: dict[str, Any]  # the grid's values
    configurations: list[ScoredConfiguration] = field(default_factory=list)  # the best first

    @property
    def best(self) -> ScoredConfiguration:
        """The cell's best configuration."""
        return self.configurations[0]

    @property
    def tuned(self) -> dict[str, Any]:
        """The best configuration's values, without those that the grid fixes."""
        return {key: value for key, value in params_of(self.best).items() if key not in self.fixed}


class GapAtStop(NamedTuple):
    """How far a trial was behind the leader when it stopped early."""

    gap: float  # in the first objective's loss, so it is negative if the trial was ahead
    step: int


class Analysis:
    """The configurations and cells of one sweep, and their distance from its leader.

    Scores of different blocks do not compare, so under `blocks` ask `within_blocks` for distances.
    """

    def __init__(self, outcome: SweepOutcome, block_count: int = 1) -> None:
        """`block_count` is the number of blocks in the sweep, where `outcome` is that of one of them."""
        self.outcome = outcome
        self._block_count = block_count
        self.dimensions = list(dimensions(outcome.spec.get("space", {})))
        self._curves: dict[str, LearningCurve] = {}

    @cached_property
    def within_blocks(self) -> list["Analysis"]:
        """The analysis of each block, that of the winner first. Without `blocks`, it is just this one."""
        return [Analysis(block, block_count=len(self.outcome.blocks)) for block in self.outcome.blocks] or [self]

    @property
    def block_values(self) -> dict[str, Any]:
        """The values that name the leader's block, which are none without `blocks`."""
        return self.outcome.replicates.grid.block_values(params_of(self.leader)) if self.configurations else {}

    @cached_property
    def configurations(self) -> list[ScoredConfiguration]:
        """All configurations, the best first. Without replicates, each trial is a configuration of its own."""
        ranking = self.outcome.ranking
        return ranking.groups or [score_configuration([scored], replicate_count=1) for scored in ranking.order]

    @property
    def leader(self) -> ScoredConfiguration:
        """The first configuration in the ranking. The sweep must have a trial."""
        return self.configurations[0]

    def untied(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return the values without those of the block, and of the tied axes, which all gave identical curves."""
        left_out = {*self._tied_keys, *self.outcome.replicates.grid.blocks}
        return {key: value for key, value in params.items() if key not in left_out}

    @cached_property
    def _tied_keys(self) -> set[str]:
        return keys_set_by(self.outcome.tied_axes, self.dimensions)

    def is_twin_of_leader(self, other: ScoredConfiguration) -> bool:
        """Tell whether a configuration differs from the leader only in tied axes."""
        return bool(self._tied_keys) and self.untied(params_of(other)) == self.untied(params_of(self.leader))

    @cached_property
    def rivals(self) -> list[ScoredConfiguration]:
        """The configurations after the leader, without its twins."""
        return [other for other in self.configurations[1:] if not self.is_twin_of_leader(other)]

    @property
    def best_rival_cell(self) -> Cell | None:
        """The best cell that differs from the leader's in more than tied axes, or None if there is none."""
        leading_values = exact_json(self.untied(self.cells[0].fixed))
        return next((cell for cell in self.cells if exact_json(self.untied(cell.fixed)) != leading_values), None)

    @cached_property
    def varied_keys(self) -> list[str]:
        """The keys of the axes on which the trials differ, in the spec's order."""
        records = self.outcome.records
        keys = [axis.key for axis in self.dimensions]
        keys += [key for record in records for key in record.params]
        return [key for key in dict.fromkeys(keys) if len(distinct(record.params.get(key) for record in records)) > 1]

    def axes(self, key: str) -> list[Dimension]:
        """Return the axes of one key. There are several if several variants set it."""
        return [axis for axis in self.dimensions if axis.key == key]

    @cached_property
    def has_search(self) -> bool:
        """Whether some axis is searched, so that a cell holds several configurations."""
        return any(axis.varies and not axis.makes_cells for axis in self.dimensions)

    @cached_property
    def cells(self) -> list[Cell]:
        """The configurations, grouped by their values on the grid axes. Without a grid, all are in one cell.

        The cells keep the ranking's order, so the leader's cell is first, and each cell has its best first.
        """
        grid = self.outcome.replicates.grid
        cell_by_values: dict[str, Cell] = {}
        for configuration in self.configurations:
            fixed = grid.cell_values(best_member(configuration).trial)
            cell = cell_by_values.setdefault(exact_json(fixed), Cell(fixed=fixed))
            cell.configurations.append(configuration)
        return list(cell_by_values.values())

    @property
    def pareto_front(self) -> list[ScoredConfiguration]:
        """The configurations on the Pareto front, in the ranking's order."""
        front_ids = set(self.outcome.pareto)
        return [entry for entry in self.configurations if best_member(entry).trial.id in front_ids]

    def loss_at(self, trial: TrialRecord, progress: float, objective_index: int = 0) -> float | None:
        """Return the loss that a trial would be ranked by, had it stopped on reaching `progress`.

        The stop is taken to be at its first report at or after that point. Progress is a fraction of the run if the
        recipe knows the run's length, and otherwise a step. The result is None if the trial never came so far.
        """
        if trial.id not in self._curves:
            self._curves[trial.id] = LearningCurve.of(trial, self.outcome.objectives)
        curve = self._curves[trial.id]
        for point in curve.points:
            if point.report.progress >= progress * SLACK:  # SLACK allows for rounding
                return curve.best_so_far[point.position].losses[objective_index]
        return None

    def gap_at_stop(self, configuration: ScoredConfiguration) -> GapAtStop | None:
        """Return how far a configuration that stopped early was behind the leader at the same progress.

        The result is None if it ran to its end, has a mean of several replicates, or came further than the leader.
        """
        scored = best_member(configuration)
        if not scored.losses or not stopped_early(scored.trial) or len(configuration.samples) > 1:
            return None
        last_report = scored.trial.reports[-1]
        leader_loss = self.loss_at(best_member(self.leader).trial, last_report.progress)
        if leader_loss is None:
            return None
        return GapAtStop(gap=scored.losses[0] - leader_loss, step=last_report.step)

    def lead(self, other: ScoredConfiguration) -> Interval | None:
        """Return the interval of the leader's advantage over a rival, on the first objective.

        It is positive where the leader is better. The result is None where no replicates show the noise, and for a
        rival that is out of contention for another reason than its score.
        """
        return self._leads.get(id(other))

    def is_tied(self, other: ScoredConfiguration) -> bool:
        """Tell whether a rival is within the noise of the leader. Without replicates it is not."""
        lead = self.lead(other)
        return lead is not None and lead.low <= 0

    @cached_property
    def tied(self) -> list[ScoredConfiguration]:
        """The rivals that cannot be told apart from the leader."""
        return [configuration for configuration in self.rivals if self.is_tied(configuration)]

    @cached_property
    def equals(self) -> list[ScoredConfiguration]:
        """The rivals that came as far as the leader, with exactly its score."""
        leader_losses = losses_of(self.leader)
        return [other for other in _contenders([self.leader, *self.rivals])[1:] if losses_of(other) == leader_losses]

    @property
    def clear_lead(self) -> Interval | None:
        """The leader's advantage over the runner-up, if it is ahead of every contender beyond the noise."""
        leads = [self.lead(rival) for rival in _contenders([self.leader, *self.rivals])[1:]]
        return leads[0] if leads and all(lead and lead.low > 0 for lead in leads) else None

    @property
    def is_leading_cell_clear(self) -> bool:
        """Whether the leader is ahead of every other cell's best beyond the noise."""
        contenders = _contenders([cell.best for cell in self.cells])
        leads = [self.lead(rival) for rival in contenders[1:]]
        return all(lead and lead.low > 0 for lead in leads)

    @cached_property
    def _leads(self) -> dict[int, Interval | None]:
        """The leader's advantage over each contender, by the contender's `id()`."""
        replicates = self.outcome.replicates
        if not replicates or len(self.leader.samples) < 2:
            return {}
        contenders = _contenders([self.leader, *self.rivals])
        losses = [replicate_losses(contender, replicates) for contender in contenders]
        paired = PairedComparisons(losses, comparisons=len(contenders) - 1, replicates=replicates)
        rivals = zip(contenders[1:], losses[1:], strict=True)
        leads = {id(rival): paired.gap(rival_losses, losses[0]) for rival, rival_losses in rivals}
        # Where the table of differences compares the same two, its interval counts, so that the verdicts agree.
        return leads | {key: lead for key, lead in self._leads_from_baseline_gaps().items() if key in leads}

    def _leads_from_baseline_gaps(self) -> dict[int, Interval]:
        """Return the leader's advantage over the baseline, or over each other cell if it is the baseline itself."""
        gaps = {key: gap for key, gap in self.gaps_to_baseline.items() if gap}
        if self.baseline is None or self.baseline.best is self.leader:
            return gaps
        own_gap = gaps.get(id(self.leader))
        return {id(self.baseline.best): own_gap.times(-1)} if own_gap else {}

    @cached_property
    def baseline(self) -> Cell | None:
        """The cell of the spec's `baseline`, or None if there is none."""
        grid = self.outcome.replicates.grid
        return next((cell for cell in self.cells if grid.is_baseline(best_member(cell.best).trial)), None)

    @cached_property
    def gaps_to_baseline(self) -> dict[int, Interval | None]:
        """The interval of each other cell's loss less the baseline's, by the `id()` of the cell's best configuration.

        It is None where no replicates show the noise. A cell that cannot be compared with the baseline is left out.
        A cell that has tried more settings has had more chances to be lucky, so the intervals are from held-out losses.
        """
        baseline = self.baseline
        if baseline is None or not has_final_score(baseline.best):
            return {}
        cells = [cell for cell in self.cells if has_final_score(cell.best)]
        cells = [cell for cell in cells if cell.best.is_stale == baseline.best.is_stale]
        held_outs = [self.held_out(cell.configurations) for cell in cells]
        reference = self.held_out(baseline.configurations)
        paired = PairedComparisons(
            [found.contenders[0] for found in held_outs if found],
            comparisons=(len(self.cells) - 1) * self._block_count,
            replicates=self.outcome.replicates,
        )
        gaps = {}
        for cell, found in zip(cells, held_outs, strict=True):
            if cell is baseline:
                continue
            bounds = found.gap_to(reference, paired) if found and reference else None
            if bounds:  # the gap between the means is of all replicates, and may lie outside
                gap = statistics.fmean(first_losses(cell.best)) - statistics.fmean(first_losses(baseline.best))
                bounds = Interval(low=min(bounds.low, gap), high=max(bounds.high, gap))
            gaps[id(cell.best)] = bounds
        return gaps

    def held_out(self, best_first: Sequence[ScoredConfiguration]) -> HeldOut | None:
        """Return the losses that estimate the best of these configurations, or None if it has no repeats."""
        replicates = self.outcome.replicates
        contenders = _contenders(best_first) if replicates else []
        losses = {best_member(entry).trial.group: replicate_losses(entry, replicates) for entry in contenders}
        if not losses or len(next(iter(losses.values()))) < 2:
            return None
        all_have_repeats = len(contenders) == len(best_first) and not replicates.repeats_only_the_best
        first_has_chosen = len(best_first) > 1 and (self.has_search or not all_have_repeats)
        return held_out(losses, first_has_chosen)


def _contenders(best_first: Sequence[ScoredConfiguration]) -> list[ScoredConfiguration]:
    """Return the best configuration, and those that rank behind it only for their scores or for having fewer repeats.

    The list is empty if the best one has no score.
    """
    best = best_first[0]
    return [
        other
        for other in best_first
        if other.counted
        and best_member(other).tier is best_member(best).tier
        and other.has_diverged == best.has_diverged
        and other.reach >= best.reach
    ]
