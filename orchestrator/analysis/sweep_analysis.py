"""What a ranking says: which cell leads, whether the lead is real, what failed, and what it all cost."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from orchestrator.analysis import intervals
from orchestrator.core.error_text import error_signature, error_summary
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Losses
from orchestrator.core.scoring.ranking import ScoredConfiguration, score_configuration
from orchestrator.core.scoring.standing import used_its_budget
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import exact_json
from orchestrator.outcomes.stored_axes import Dimension, dimensions, distinct
from orchestrator.search.schedulers.base import SLACK

if TYPE_CHECKING:
    from orchestrator.analysis.scaling.fit import Fit
    from orchestrator.analysis.transfer import Crossing
    from orchestrator.outcomes.sweep_outcome import SweepOutcome

STAND_INS = 100  # the best cells, among which one is sought for a cell without a whole run


def params_of(group: ScoredConfiguration) -> dict[str, Any]:
    return group.members[0].trial.params


def losses_of(group: ScoredConfiguration) -> Losses | None:
    """The mean over its seeds, or else what a trial reached before it failed."""
    return group.mean or group.members[0].losses


def stopped_early(trial: TrialRecord) -> bool:
    return trial.state != "completed" and not used_its_budget(trial)


@dataclass
class Cell:
    fixed: dict[str, Any]
    configurations: list[ScoredConfiguration] = field(default_factory=list)  # best first

    @property
    def best(self) -> ScoredConfiguration:
        return self.configurations[0]

    @property
    def tuned(self) -> dict[str, Any]:
        return {key: value for key, value in params_of(self.best).items() if key not in self.fixed}


@dataclass
class Failure:
    state: str
    message: str  # of the first trial
    trials: list[TrialRecord]
    common: dict[str, Any]  # values that all of these have, and no completed trial has


@dataclass
class Compute:
    trial_seconds: float
    worker_seconds: dict[str, float]  # by device
    wall_seconds: float
    busy_share: float | None


class Analysis:
    def __init__(self, results: "SweepOutcome") -> None:
        self.results = results
        self._curves: dict[str, LearningCurve] = {}
        self.dimensions = list(dimensions(results.spec.get("space", {})))

    @cached_property
    def configurations(self) -> list[ScoredConfiguration]:
        """Best first. Without seeds, each trial is a group of one."""
        ranked = self.results.ranking
        return ranked.groups or [score_configuration([item], 1) for item in ranked.order]

    @cached_property
    def keys(self) -> list[str]:
        """The axes that the trials differ in, in the spec's order."""
        records = self.results.records
        known = dict.fromkeys([*(x.key for x in self.dimensions), *(key for x in records for key in x.params)])
        return [key for key in known if len(distinct([x.params.get(key) for x in records])) > 1]

    def axes(self, key: str) -> list[Dimension]:
        return [axis for axis in self.dimensions if axis.key == key]

    @cached_property
    def searched(self) -> bool:
        return any(axis.varies and not axis.compared for axis in self.dimensions)

    @cached_property
    def cells(self) -> list[Cell]:
        """Best first, each at its own best settings."""
        grid = [axis for axis in self.dimensions if axis.compared and axis.varies]
        found: dict[str, Cell] = {}
        for group in self.configurations:
            params = params_of(group)
            fixed = {axis.key: params[axis.key] for axis in grid if axis.applies(params)}
            found.setdefault(exact_json(fixed), Cell(fixed)).configurations.append(group)
        return list(found.values())

    @cached_property
    def fit(self) -> "Fit | None":
        """The scaling laws, where the grid is a ladder."""
        from orchestrator.analysis.scaling import from_sweep

        return from_sweep.unasked(self)

    @cached_property
    def crossings(self) -> list["Crossing"]:
        """Where the grid crosses a size with a setting."""
        from orchestrator.analysis import transfer

        return transfer.crossings(self)

    def loss_at(self, trial: TrialRecord, progress: float, objective: int = 0) -> float | None:
        """What it would have been ranked by, had it stopped at its first report from there on."""
        objectives = self.results.objectives
        if trial.id not in self._curves:
            self._curves[trial.id] = LearningCurve.of(trial, objectives)
        curve = self._curves[trial.id]
        reached = next((point for point in curve.points if point.report.progress >= progress * SLACK), None)
        return curve.best_so_far[reached.position].losses[objective] if reached else None

    def gap_at_stop(self, group: ScoredConfiguration) -> tuple[float, int] | None:
        """For one that stopped early: how far it was behind the leader there, and the step."""
        item, leader = group.members[0], self.configurations[0].members[0]
        if not item.losses or not stopped_early(item.trial) or group.samples[1:]:
            return None
        last = item.trial.reports[-1]
        then = self.loss_at(leader.trial, last.progress)
        return None if then is None else (item.losses[0] - then, last.step)

    def final_losses(self, objective: int) -> list[tuple[ScoredConfiguration, float]]:
        """Losses that can be set side by side.

        One that stopped early is given the final loss of the best whole run in its cell, plus its gap to that run
        where it stopped. It is never put ahead of that run. Without one, the most alike cell's stands in.
        """
        whole = {id(x) for x in self.configurations if x.mean and not stopped_early(x.members[0].trial)}
        models = [next((x for x in cell.configurations if id(x) in whole), None) for cell in self.cells]
        others = [(cell.fixed, x) for cell, x in zip(self.cells, models, strict=True) if x][:STAND_INS]
        found = []
        for cell, model in zip(self.cells, models, strict=True):
            if not model and others:
                alike = [sum(fixed.get(key) == x for key, x in cell.fixed.items()) for fixed, _ in others]
                model = others[alike.index(max(alike))][1]
            for group in cell.configurations:
                if group.mean and id(group) in whole:
                    found.append((group, group.mean[objective]))
                elif group.mean and model and model.mean:
                    stop = group.members[0].trial.progress
                    if (then := self.loss_at(model.members[0].trial, stop, objective)) is not None:
                        found.append((group, model.mean[objective] + max(group.mean[objective] - then, 0)))
        return sorted(found, key=lambda item: item[1])

    @cached_property
    def _leads(self) -> dict[int, tuple[float, float]]:
        """By each configuration's identity. They are tested together, since each call takes a millisecond."""
        first, leads = [sample[0] for sample in self.configurations[0].samples], {}
        for size in {len(x.samples) for x in self.configurations} - {0, 1} if first[1:] else ():
            others = [x for x in self.configurations if len(x.samples) == size]
            found = intervals.differences(first, [[sample[0] for sample in x.samples] for x in others])
            leads |= dict(zip(map(id, others), found, strict=True))
        return leads

    def lead(self, other: ScoredConfiguration) -> tuple[float, float] | None:
        """The 95% interval of the leader's advantage on the first objective, where both have repeats."""
        return self._leads.get(id(other))

    def is_tied(self, other: ScoredConfiguration) -> bool | None:
        """Whether it cannot be told apart from the leader. None without the repeats to say."""
        lead = self.lead(other)
        return None if lead is None else lead[0] <= 0 <= lead[1]

    @cached_property
    def tied(self) -> list[ScoredConfiguration]:
        return [group for group in self.configurations[1:] if self.is_tied(group)]

    @cached_property
    def failures(self) -> list[Failure]:
        """Most frequent first."""
        by_cause: dict[tuple[str, str], list[TrialRecord]] = {}
        for record in self.results.records:
            if record.state in ("failed", "diverged"):
                by_cause.setdefault((record.state, error_signature(record.error or "")), []).append(record)
        completed = [record for record in self.results.records if record.state == "completed"]
        sound = {(key, exact_json(value)) for record in completed for key, value in record.params.items()}
        found = []
        for (state, _), trials in sorted(by_cause.items(), key=lambda item: -len(item[1])):
            common = {
                key: value
                for key, value in trials[0].params.items()
                if key in self.keys
                and (key, exact_json(value)) not in sound
                and all(exact_json(trial.params.get(key)) == exact_json(value) for trial in trials)
            }
            found.append(Failure(state, error_summary(trials[0].error), trials, common))
        return found

    @cached_property
    def compute(self) -> Compute:
        """Of the ranked trials. The wall time and the busy share are those of every run of the sweep."""
        total, by_device = 0.0, Counter[str]()
        for record in self.results.records:
            seconds = record.busy_seconds
            total += seconds
            if record.device:
                by_device[record.device] += seconds * record.resource("workers")  # type: ignore[assignment]
        ends = [run.end for run in self.results.history.runs if run.end and run.end.slot_seconds]
        slots = sum(end.slot_seconds for end in ends)
        share = min(sum(end.trial_seconds for end in ends) / slots, 1) if slots else None
        return Compute(total, dict(by_device), sum(end - start for start, end in self.run_spans), share)

    @cached_property
    def run_spans(self) -> list[tuple[float, float]]:
        """When each run began and ended. One that was killed, or goes on, ends at its last sign of life."""
        history = self.results.history
        signs = [record.last_heard for record in history.trials.values() if record.spans]
        signs += [span.end for record in history.trials.values() for span in record.spans if span.end]
        found = []
        for run, following in zip(history.runs, [*history.runs[1:], None], strict=False):
            within = [sign for sign in signs if not following or sign < following.time]
            found.append((run.time, run.end.time if run.end else max([run.time, *within])))
        return found
