"""Works out what a spec would run, and what its store already has.

A spec may need the results of other sweeps. Until those have finished it is "provisional": it holds placeholder values,
so its trials are not the real ones. A stored trial is "stale" if its inputs have changed since it ran.
"""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from orchestrator.core.formatting import format_count, format_duration
from orchestrator.core.history import History
from orchestrator.core.proxy import Rung
from orchestrator.core.usage import Usage
from orchestrator.core.values import flatten, is_within, nest
from orchestrator.outcomes import staleness
from orchestrator.outcomes.earlier_sweeps import EarlierSweeps
from orchestrator.outcomes.evaluation_reuse import EvaluationReview, trials_lacking_weights
from orchestrator.outcomes.reruns import trials_to_rerun
from orchestrator.planning.estimate import Estimate, Estimator, NoEstimate
from orchestrator.planning.evaluations import evaluation_lines
from orchestrator.planning.memory import (
    DryRun,
    LargestTrial,
    dry_run_largest,
    largest_trial,
    out_of_memory_warnings,
    require_dry_run,
)
from orchestrator.planning.owed_trials import OwedTrials
from orchestrator.planning.shared_steps import SharedSteps
from orchestrator.planning.sharing_advice import SharingAdvisor
from orchestrator.planning.spec_changes import left_out_warnings
from orchestrator.search import stored_trials
from orchestrator.search.budget.limits import SECONDS_PER_HOUR, default_price, limits_of, spent_so_far
from orchestrator.search.stored_searches import StoredSearches
from orchestrator.spec.methods import SEARCH_RUNS
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.sweeps import SweepStore
from orchestrator.training.timing import LATE_KEYS

KEYS_THAT_DECIDE_STEPS = (*LATE_KEYS, "train.batch_size")


class SweepPlan:
    """What a run of a spec would do. It reads the store when it is made, so a later run does not change what it says.

    Attributes:
        needs: The plans of the sweeps that run first, in their order.
        rungs: Each rung of the spec's `proxy` that a run would use, with the plan of its sweep.
        finished: For the plan of such a needed sweep, whether it has its results already.
        stale: The reasons why each stale trial is so, by its id.
        reruns: The stored trials that a run would repeat: the stale ones, and those that were judged against them.
        on_target: The trial that has ended the sweep at `objective.target`, so that nothing more runs, or None.
    """

    def __init__(self, spec: Spec, needs: Sequence["SweepPlan"] = (), finished: bool = False) -> None:
        settings = spec.settings
        self.spec = spec
        self.needs = list(needs)
        self.rungs: list[tuple[Rung, SweepPlan]] = []
        self.finished = finished
        self.store = SweepStore(settings.store_location, settings.name)
        self.history = History() if spec.provisional else self.store.history()
        self._stored_configurations = stored_trials.stored_configurations(spec, self.history)
        members = stored_trials.members(self._stored_configurations, self.history)
        self._records = {member.record.id: member.record for member in members}
        judge = staleness.Staleness.of(spec, self.store, self.history)
        for change in EvaluationReview(spec, self.history, judge).changes(members):
            self.history.apply(change)  # only to this copy of the ledger
        planned = [member.as_planned() for member in members]
        self.stale = judge.among(members)
        self.stale |= trials_lacking_weights(planned, spec.evaluations, settings.objective, spec.replicates)
        rerun_ids = trials_to_rerun(spec, list(self._records.values()), self.stale)
        self.reruns = {trial_id: self._records[trial_id] for trial_id in rerun_ids}
        reusable = [member.as_planned() for member in members if member.record.id not in self.reruns]
        first_trials = [trials[0] for trials in self._stored_configurations]
        self._searches = StoredSearches(spec, self.history, first_trials, self.reruns)
        self._expected_total = stored_trials.expected_total(spec, planned, self._searches)
        self.evaluation_lines = evaluation_lines(spec, reusable)
        owed = OwedTrials(spec, self._stored_configurations, reusable, self._searches)
        self._final_total = owed.final_total()
        self.on_target = owed.trial_on_target()
        self._earlier = EarlierSweeps(spec)
        self._dry_run: DryRun | None = None

    # The trials

    @property
    def name(self) -> str:
        """The name of the sweep."""
        return self.spec.settings.name

    @property
    def total(self) -> int:
        """The number of trials. It includes those that a cell holds beyond what `search.trials` now asks for.

        While `is_open_ended`, it only stands for the most whole runs.
        """
        if self._final_total is not None:
            return max(self._final_total, len(self._records))
        return max(self._expected_total + self._searches.surplus, len(self._records))

    @property
    def is_open_ended(self) -> bool:
        """Whether a search has yet to decide by itself how many trials it runs."""
        return self._searches.is_open and not self.on_target and self._final_total is None

    @property
    def done(self) -> int:
        """The number of trials that a run would leave as they are."""
        kept = (record for record in self._records.values() if record.id not in self.reruns)
        return len([record for record in kept if stored_trials.is_done(record, self.spec.settings)])

    @property
    def to_run(self) -> int:
        """The number of trials that a run would start or continue, unless a target or a limit ends it before."""
        return 0 if self.on_target else self.total - self.done

    @cached_property
    def listed(self) -> list[TrialSpec]:
        """The trials that are known before the run: every trial of a grid, and the first of each searched cell.

        That is the first one that the store holds, and otherwise the first draw.
        """
        spec = self.spec
        first_stored = {first.cell: first for first, *_ in reversed(self._stored_configurations)}
        trials: list[TrialSpec] = []
        for planned in spec.cells:
            trials.append(first_stored.get(planned.cell, planned.first))
            if not planned.cell.searched:
                repeats = (spec.trial(planned.cell, {}, replicate) for replicate in spec.replicates.certain_repeats)
                trials.extend(repeat for repeat in repeats if repeat)
            if len(trials) >= spec.total:
                break
        return trials[: spec.total]

    def state(self, trial: TrialSpec) -> str:
        """Return the trial's state in the store, which is "pending" if it is not there."""
        record = self.history.trials.get(trial.id)
        return record.state if record else "pending"

    @cached_property
    def trials(self) -> list[dict[str, Any]]:
        """The listed trials as plain data."""
        return [self._describe(trial) for trial in self.listed]

    def _describe(self, trial: TrialSpec) -> dict[str, Any]:
        """Return a trial's entry in the JSON. It has no id while the spec waits for a needed sweep's results."""
        trial_id: str | None = trial.id
        params = trial.params
        config = trial.shown()
        if self.spec.provisional:
            trial_id = None
            params = self._mask_unknown(params)
            config = nest(self._mask_unknown(flatten(config)))
        is_stale = trial.id in self.stale
        return {"id": trial_id, "params": params, "config": config, "state": self.state(trial), "stale": is_stale}

    # Values that wait for a needed sweep

    @property
    def unknown(self) -> dict[str, str]:
        """The keys that wait for a needed sweep, each with a description of what it will hold."""
        return self.spec.document.unknown

    @property
    def knows_steps(self) -> bool:
        """Whether the trials' steps can be counted without a needed sweep's results."""
        return not any(is_within(key, KEYS_THAT_DECIDE_STEPS) for key in self.unknown)

    def _mask_unknown(self, values: dict[str, Any]) -> dict[str, Any]:
        """Replace each placeholder for a needed sweep's result by a description, so that it is not taken as real."""
        masked = {}
        for key, value in values.items():
            description = next((text for name, text in self.unknown.items() if is_within(key, name)), None)
            masked[key] = description or value
        return masked

    # Memory

    @cached_property
    def memory(self) -> LargestTrial | None:
        """The size of the largest trial, where the recipe can tell and no needed sweep decides it."""
        if any(is_within(key, self.spec.recipe.keys.sizes) for key in self.unknown):
            return None
        return largest_trial(self.listed)

    def run_dry(self) -> None:
        """Measure the peak memory of the largest trial, and keep the result for `dry_run` and the warnings.

        If the recipe cannot tell which trial is the largest, several that differ in their memory needs are measured.
        This imports torch, and may take minutes. It raises SpecError if the recipe has no dry run.
        """
        require_dry_run(self.spec.recipe)
        self._dry_run = dry_run_largest([self.memory.trial] if self.memory else self.listed)

    @property
    def dry_run(self) -> dict[str, Any] | None:
        """The id of the trial that `run_dry` found to be the largest, with its bytes. None until that has run."""
        if not self._dry_run:
            return None
        return {"trial": self._dry_run.trial.id, **dataclasses.asdict(self._dry_run.footprint)}

    # Steps, time and cost

    @cached_property
    def sharing(self) -> SharedSteps:
        """What the listed trials save by training their common steps once."""
        return SharedSteps(self.spec, self.listed, self.history, self.reruns)

    @cached_property
    def _estimate(self) -> Estimate | NoEstimate:
        # Without stored trials there is no estimate, so the shared steps need not be counted.
        has_run_times = bool(self.history.trials or self._earlier.sweeps)
        fraction_after_sharing = self.sharing.share_left if has_run_times else 1.0
        estimator = Estimator(
            self.spec,
            self.history,
            self._stored_configurations,
            self._earlier.sweeps,
            fraction_after_sharing,
            self.reruns,
        )
        return estimator.estimate() if self.to_run else estimator.nothing_left()

    @property
    def estimate(self) -> dict[str, float | None] | None:
        """The seconds, device hours and cost of what is still to run, without the sweeps that this one needs."""
        return self._estimate.to_json()

    @property
    def rerun_usage(self) -> Usage:
        """The device hours and the money that the trials in `reruns` took when they last ran."""
        price = default_price(self.spec)
        return Usage.total(record.usage(price) for record in self.reruns.values())

    def costs(self) -> list[str]:
        """Return lines for people on the earlier sweeps that are used, the budget spent, and the estimate."""
        lines = [self._earlier.text()] if self._earlier.sweeps else []
        lines.extend(self._budget_lines())
        if self.on_target:
            return [*lines, f"Nothing more runs, since trial {self.on_target.id} has reached the target"]
        if self.reruns:
            lines.append(self._rerun_line())
        if self.to_run:
            lines.append(self._estimate.text())
        return lines

    def _rerun_line(self) -> str:
        """Return a line that says how many trials run again, and what they took before."""
        usage = self.rerun_usage
        text = f"Running again: {format_count(len(self.stale), 'stale trial')}"
        judged_count = len(self.reruns) - len(self.stale)
        if judged_count:
            text += f", and {judged_count:,} that were judged against stale scores"
        text += f". That took {_format_amount('device_hours', usage.device_hours)} of device time"
        return f"{text}, and cost {_format_amount('cost', usage.cost)}" if usage.cost else text

    def _budget_lines(self) -> list[str]:
        """Return a line for each budget limit, which says how much of it has been spent."""
        limits = limits_of(self.spec)
        if not limits:
            return []
        spent = spent_so_far(self.spec, self.history)
        return [
            f"Spent: {_format_amount(name, getattr(spent, name))} of {_format_amount(name, limit)} in limits.{name}"
            for name, limit in limits.items()
        ]

    # Warnings and output

    @cached_property
    def warnings(self) -> list[str]:
        """All that the user should know before the run, including the warnings of unfinished needed sweeps."""
        problems = (*self.spec.warnings, *self._earlier.warnings, *self.spec.blockers)
        warnings = [str(problem) for problem in problems]
        warnings.extend(self._memory_warnings())
        warnings.extend(SharingAdvisor(self.spec, self.sharing).hints())
        for needed in self.needs:
            if not needed.finished:
                warnings.extend(f"{needed.name}: {text}" for text in needed.warnings)
        left_out = [record for record in self.history.members if record.id not in self._records]
        warnings.extend(left_out_warnings(left_out, self.listed))
        warnings.extend(staleness.warning(self.stale, len(self._records)))
        return warnings

    def _memory_warnings(self) -> list[str]:
        """Return the warnings about the largest trial, going by the dry run if there was one."""
        if self._dry_run:
            trial, footprint, skipped_shapes = self._dry_run
            warnings = []
            if skipped_shapes:
                warnings.append(
                    f"The dry run left out {skipped_shapes:,} shapes, which may need more. Name one by overrides."
                )
            return warnings + out_of_memory_warnings(trial, footprint.peak)
        if self.memory:
            return out_of_memory_warnings(self.memory.trial, self.memory.bytes_per_worker)
        return []

    def to_json(self) -> dict[str, Any]:
        """Return the document that `sweep plan --json` prints."""
        document: dict[str, Any] = {
            "name": self.name,
            "total": self.total,
            "done": self.done,
            "warnings": self.warnings,
            "estimate": self.estimate,
        }
        if self.is_open_ended:
            document["open_ended"] = {
                "most_runs_per_cell": SEARCH_RUNS,
                "tolerance": self.spec.settings.search.tolerance,
            }
        if self.on_target:
            document["on_target"] = self.on_target.id
        if self.stale:
            document["stale"] = {"reasons": self.stale, "reruns": list(self.reruns), **self.rerun_usage._asdict()}
        if self.memory:
            document["parameters"] = self.memory.parameters
            document["memory_per_worker"] = self.memory.bytes_per_worker
        if self.knows_steps and self.sharing.counts:
            document["steps"] = self.sharing.counts
        if self.dry_run:
            document["dry_run"] = self.dry_run
        if self.needs:
            document["needs"] = [needed._to_json_as_need() for needed in self.needs]
            document["unknown"] = self.unknown
        if self.rungs:
            document["proxies"] = [
                {"rung": number, "proxy": rung["values"], "cost": rung["cost"], "total": plan.total, "done": plan.done}
                for number, (rung, plan) in enumerate(self.rungs, start=1)
            ]
        document["trials"] = self.trials
        return document

    def _to_json_as_need(self) -> dict[str, object]:
        return {
            "name": self.name,
            "total": self.total,
            "done": self.done,
            "finished": self.finished,
            "unknown": self.unknown,
        }

    def __repr__(self) -> str:
        return f"<Plan of {self.name}: {self.total} trials, {self.done} done>"


def _format_amount(limit_name: str, amount: float) -> str:
    """Return an amount of money or of device hours as text, depending on the limit that it belongs to."""
    return f"{amount:,.2f}" if limit_name == "cost" else format_duration(amount * SECONDS_PER_HOUR)
