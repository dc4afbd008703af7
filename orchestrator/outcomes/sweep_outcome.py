"""Reads a sweep's store as plain data: its trials, their ranking, which of them are stale, and their checkpoints.

A store keeps every trial that a sweep has ever run, also under earlier versions of its spec. Only the trials inside the
space, which are those that the present spec can produce, are ranked. A trial is stale if something that it read, or its
recipe, has changed so that a new run may give another result.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

from orchestrator.core.errors import SpecError
from orchestrator.core.evaluation import TEST
from orchestrator.core.git_commits import Checkout
from orchestrator.core.history import History
from orchestrator.core.proxy import Rung, rung_sweep_name
from orchestrator.core.records import Evaluation, SearchStop
from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.curve import have_identical_curves
from orchestrator.core.scoring.evaluated import wanted_evaluations
from orchestrator.core.scoring.objective import Losses, Objective, scoring_rules
from orchestrator.core.scoring.ranking import Ranking, rank
from orchestrator.core.scoring.repeats import abandoned_repeat_ids
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.scoring.target import ended_on_target
from orchestrator.core.stored_axes import dimensions
from orchestrator.core.trial_record import UNFINISHED, TrialRecord
from orchestrator.core.values import flatten
from orchestrator.outcomes.evaluation_reuse import EvaluationReview, trials_lacking_weights
from orchestrator.outcomes.staleness import Staleness
from orchestrator.outcomes.tied_axes import keys_set_by, tied_axes
from orchestrator.recipes import registry
from orchestrator.recipes.recipe import Recipe
from orchestrator.search import stored_trials
from orchestrator.spec import needs, writing
from orchestrator.spec.methods import SCHEDULERS
from orchestrator.spec.project_folder import project_folder
from orchestrator.spec.settings import Tracking
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.sweeps import SweepStore

Score = float | list[float]  # a list where there are several objectives


class TrainingStage(TypedDict):
    """A stretch of training during which the values stayed the same. PBT begins a new one at each change."""

    from_step: int
    trial: str  # the id of the trial that trained these steps
    params: dict[str, Any]
    config: dict[str, Any] | None  # in an older ledger, this is None for every stage after the first


class ProxyOutcome(NamedTuple):
    """The trials of one rung of a sweep's `proxy`."""

    number: int  # from 1, for the cheapest
    rung: Rung
    results: "SweepOutcome"


@dataclass(repr=False, kw_only=True)
class SweepOutcome:
    """The stored trials of one sweep, with the objectives by which they are ranked."""

    store: SweepStore
    history: History
    records: list[TrialRecord]  # the trials that lie inside the space. The history may hold more
    objectives: list[Objective]
    replicates: Replicates
    spec: dict[str, Any]  # the spec as the user wrote it, merged into one mapping
    spec_warnings: list[str] = field(default_factory=list)
    evaluations: dict[str, int] = field(default_factory=dict)  # how many of the best trials get each, by its name
    # The rest is known only when a spec was given, and not just the sweep's folder.
    planned: dict[str, TrialSpec] = field(default_factory=dict)  # each trial as today's spec gives it, by id
    project: str | None = None  # the folder that holds today's spec and code
    tracking: Tracking | None = None
    stale_by_evaluations: dict[str, list[str]] = field(default_factory=dict)  # the reasons, by the trial's id

    @property
    def name(self) -> str:
        """The name of the sweep."""
        return self.store.name

    @property
    def description(self) -> str:
        """The spec's free text about the sweep, which may be empty."""
        return str(self.spec.get("description") or "")

    @property
    def changes_values_in_mid_run(self) -> bool:
        """Whether the sweep's scheduler gives running trials new values, as PBT does."""
        scheduler_name = self.spec.get("scheduler", {}).get("name")
        return SCHEDULERS.get(scheduler_name, SCHEDULERS["none"]).mutates

    @cached_property
    def recipe(self) -> Recipe[Any]:
        """The sweep's recipe, or a placeholder with default behaviour if the recipe's package is not installed."""
        return registry.load_stored(self.spec["recipe"])

    @property
    def metrics(self) -> list[str]:
        """The name of each objective's metric."""
        return [objective.metric for objective in self.objectives]

    @cached_property
    def ranking(self) -> Ranking:
        """The trials in order, from the best to the worst. Stale ones come after all fresh ones that may win."""
        return rank(self.records, self.objectives, self.replicates, stale_ids=self.stale)

    @property
    def best(self) -> str | None:
        """The id of the winner, or None if no trial may win."""
        winner = self.ranking.best
        return winner.trial.id if winner else None

    @cached_property
    def tied_axes(self) -> dict[str, list[Any]]:
        """The values of each axis whose values all gave identical curves, by its key."""
        fresh = [record for record in self.records if record.id not in self.stale]
        return tied_axes(fresh or self.records, list(dimensions(self.spec.get("space", {}))), self.objectives)

    @cached_property
    def ties(self) -> list[str]:
        """The ids of the trials that differ from the winner only in tied axes, and have its very curve."""
        winner = self.ranking.best
        if winner is None or not self.tied_axes:
            return []
        ignored = keys_set_by(self.tied_axes, list(dimensions(self.spec.get("space", {}))))

        def other_values(record: TrialRecord) -> dict[str, Any]:
            return {key: value for key, value in record.params.items() if key not in ignored}

        return [
            scored.trial.id
            for scored in self.ranking.order
            if scored.trial.group != winner.trial.group
            and other_values(scored.trial) == other_values(winner.trial)
            and have_identical_curves(scored.trial, winner.trial, self.objectives)
        ]

    @property
    def pareto(self) -> list[str]:
        """The ids of the trials on the Pareto front, which is empty with one objective."""
        return [scored.trial.id for scored in self.ranking.pareto]

    @property
    def trials_to_finish(self) -> list[TrialRecord]:
        """The unfinished trials that run now, or that a run would continue. None go on once the target is reached."""
        unfinished = [record for record in self.records if record.state in UNFINISHED]
        fresh = (record for record in self.records if record.id not in self.stale)
        if unfinished and ended_on_target(fresh, self.objectives, self.replicates):
            return [record for record in unfinished if record.state == "running"]
        return unfinished

    @cached_property
    def stale(self) -> dict[str, list[str]]:
        """The reasons why today's code would not repeat a trial's result, by the id of each such trial."""
        changed = self.staleness.among((record, self.planned.get(record.id)) for record in self.records)
        return self.stale_by_evaluations | self.lacking_weights | changed

    @cached_property
    def lacking_weights(self) -> dict[str, list[str]]:
        """The trials that are stale since a deciding evaluation needs weights that they no longer have."""
        return trials_lacking_weights(self.records, self.evaluations, self.objectives, self.replicates)

    @cached_property
    def wanted_evaluations(self) -> list[tuple[ScoredTrial, str]]:
        """Each trial with the name of each evaluation that it should have, as the ranking stands."""
        wanted = wanted_evaluations(self.ranking, self.evaluations, self.objectives)
        return [(scored, name) for scored, name in wanted if name != TEST or self._has_test_rows(scored.trial)]

    def _has_test_rows(self, record: TrialRecord) -> bool:
        """Tell whether the spec names test rows for this trial. A variant may have none."""
        key = self.recipe.keys.test_data
        return record.written.get(key, flatten(self.spec).get(key)) is not None

    @property
    def missing_evaluations(self) -> list[tuple[ScoredTrial, str]]:
        """Those of `wanted_evaluations` that have yet to run, apart from those of trials that are trained again."""
        return [
            (scored, name)
            for scored, name in self.wanted_evaluations
            if name not in scored.trial.evaluations_of(scored.report)
            and scored.report
            and scored.report.weights in scored.trial.checkpoints
        ]

    @property
    def failed_evaluations(self) -> list[tuple[ScoredTrial, Evaluation]]:
        """Those of `wanted_evaluations` that have ended with an error, each with its record."""
        results = (
            (scored, scored.trial.evaluations_of(scored.report).get(name)) for scored, name in self.wanted_evaluations
        )
        return [(scored, result) for scored, result in results if result and result["error"]]

    @property
    def has_answer(self) -> bool:
        """Whether every block has a winner, and no evaluation that the answer needs has failed."""
        return self.ranking.has_every_winner and not self.failed_evaluations

    @property
    def most_configurations_in_a_cell(self) -> int:
        """The number of configurations in the cell that has the most, which a `search.trials` must exceed to go on."""
        first_of_each = {record.group: record for record in self.records}
        counts = Counter(self.replicates.grid.cell_of(record) for record in first_of_each.values())
        return max(counts.values(), default=0)

    @property
    def search_stops(self) -> list[SearchStop]:
        """The stops of the open-ended searches among these trials, if the latest run had these objectives."""
        run = self.history.runs[-1] if self.history.runs else None
        if run is None or run.end is None:
            return []
        if scoring_rules([Objective.from_stored(stored) for stored in run.objective]) != scoring_rules(self.objectives):
            return []
        trial_ids = {record.id for record in self.records}
        return [stop for stop in run.end.stops if stop["trial"] in trial_ids]

    @cached_property
    def blocks(self) -> list["SweepOutcome"]:
        """The outcome of each block by itself, that of the winner first. The list is empty without `blocks`."""
        outcomes = []
        for ranking in self.ranking.blocks:
            block = replace(self, records=[scored.trial for scored in ranking.order])
            block.stale = {record.id: self.stale[record.id] for record in block.records if record.id in self.stale}
            block.ranking = ranking
            outcomes.append(block)
        return outcomes

    @cached_property
    def proxies(self) -> list[ProxyOutcome]:
        """The outcome of each rung that the latest run had and that has begun, the cheapest first."""
        rungs = self.history.runs[-1].rungs if self.history.runs else []
        outcomes = []
        for number, rung in enumerate(rungs, start=1):
            store = SweepStore(self.store.location, rung_sweep_name(self.name, rung), files=self.store.files)
            history = store.history()
            if history.runs:
                outcomes.append(ProxyOutcome(number=number, rung=rung, results=from_history(store, history)))
        return outcomes

    def checkout_of(self, record: TrialRecord | None) -> Checkout | None:
        """Return the git commit from which a trial last trained, or None if there is no trial or no commit."""
        runs = self.history.runs_that_trained(record) if record else []
        return Checkout.from_stored(runs[-1].git) if runs else None

    @property
    def checkout(self) -> Checkout | None:
        """The git commit from which the first trial of the ranking last trained."""
        order = self.ranking.order
        return self.checkout_of(order[0].trial if order else None)

    def why_stale(self, record: TrialRecord) -> list[str]:
        """Return the reasons why a stored trial is stale, or an empty list. It need not be one of `records`."""
        return self.staleness.reasons(record, self.planned.get(record.id))

    @cached_property
    def staleness(self) -> Staleness:
        """The judge of which trials are stale. A run that has just asked one, and has run nothing, may set it."""
        return Staleness(self.spec.get("recipe"), self.objectives, self.store, self.history)

    @cached_property
    def mlflow_run_ids(self) -> dict[str, str]:
        """The id of each trial's run in MLflow, by the trial's id."""
        return dict(self.store.tracked().get("runs", {}))

    @cached_property
    def borrowed_keys(self) -> list[str]:
        """The keys whose values the spec takes from the results of earlier sweeps, which it lists under `needs`."""
        return needs.borrowed_keys(self.spec)

    def with_objectives(self, objectives: list[Objective]) -> "SweepOutcome":
        """Return the same trials, with the same states and staleness, ranked by other objectives."""
        outcome = replace(self, objectives=objectives)
        outcome.stale = self.stale
        return outcome

    def find(self, prefix: str) -> TrialRecord:
        """Return the stored trial whose id begins with the prefix, or the winner if the prefix is `best`.

        A trial inside the space is returned with the params that this spec gives it, which may differ from the stored
        ones. Raises SpecError unless exactly one trial matches.
        """
        if prefix == "best":
            if not self.best:
                raise SpecError(f"{self.name} has no best trial yet. Name one by its id.")
            prefix = self.best
        stored = self.history.find(prefix)
        return next((record for record in self.records if record.id == stored.id), stored)

    def score(self, losses: Losses | None) -> Score | None:
        """Turn losses into the score that users see: one number, or a list where there are several objectives.

        A loss is a score with its sign set so that lower is better. Without losses, the result is None.
        """
        if losses is None:
            return None
        scores = [objective.to_score(loss) for objective, loss in zip(self.objectives, losses, strict=True)]
        return scores if len(scores) > 1 else scores[0]

    def scores(self, scored: ScoredTrial) -> dict[str, float]:
        """Return a trial's scores by metric. With `smooth` they differ from the values in its scoring report."""
        return scored.scores(self.objectives)

    def stages(self, record: TrialRecord, step: int) -> list[TrainingStage]:
        """Return the values under which a trial's weights of this step were trained, the earliest stage first.

        PBT gives a trial new values together with the weights of another trial, the donor. The weights are therefore
        followed back through each donor, and each change begins a stage. A trial without PBT has one stage.
        """
        later_stages: list[TrainingStage] = []
        while True:
            earlier_changes = [change for change in record.changes if change["step"] < step]
            if not earlier_changes:
                break
            change = earlier_changes[-1]
            step = change["step"]
            later_stages.append(
                TrainingStage(from_step=step, trial=record.id, params=change["params"], config=change.get("config"))
            )
            record = self.find(change["donor"])
        first_stage = TrainingStage(from_step=0, trial=record.id, params=record.params, config=record.config)
        return [first_stage, *reversed(later_stages)]

    def checkpoint(self, trial: TrialRecord, name: str | None) -> str | None:
        """Return the path or s3:// address of a trial's checkpoint, or None if it keeps none of that name."""
        if not name or name not in trial.checkpoints:
            return None
        return self.store.files.address(self.store.checkpoint(trial.id, name))


def from_history(store: SweepStore, history: History) -> SweepOutcome:
    """Return a sweep's outcome under the space and the objectives of its latest `sweep run`.

    Raises SpecError if the sweep has never run.
    """
    if not history.runs:
        raise SpecError(f"No sweep has run at {store.address}.")
    run = history.runs[-1]
    objectives = [Objective.from_stored(objective) for objective in run.objective]
    history.judge_by(objectives)
    replicates = Replicates.of_run(run)
    members = history.members
    abandoned_ids = abandoned_repeat_ids(members, objectives, replicates)
    return SweepOutcome(
        store=store,
        history=history,
        records=[record for record in members if record.id not in abandoned_ids],
        objectives=objectives,
        replicates=replicates,
        spec=run.spec,
        spec_warnings=run.warnings,
        evaluations=run.evaluations,
    )


def latest_winner(store: SweepStore, history: History) -> str | None:
    """Return the id of the winner of a sweep's latest run, and leave the trials in the states that they have.

    Those states may be of other objectives than that run's, and `from_history` would change them.
    """
    objectives = history.objectives
    winner = from_history(store, history).best
    history.judge_by(objectives)
    return winner


def from_spec(spec: Spec) -> SweepOutcome:
    """Return the outcome of the stored trials that lie inside a spec's space, ranked by the spec's objectives."""
    settings = spec.settings
    store = SweepStore(settings.store_location, settings.name)
    history = store.history()
    configurations = stored_trials.stored_configurations(spec, history)
    members = stored_trials.members(configurations, history)
    staleness = Staleness.of(spec, store, history)
    review = EvaluationReview(spec, history, staleness)
    for change in review.changes(members, leaves_stale=True):
        history.apply(change)  # only to this copy of the ledger
    outcome = SweepOutcome(
        store=store,
        history=history,
        records=[member.as_planned() for member in members],
        objectives=settings.objective,
        replicates=spec.replicates,
        spec=writing.merged(spec.document),
        spec_warnings=[str(problem) for problem in spec.warnings],
        planned={record.id: trial for record, trial in members},
        project=project_folder(spec),
        tracking=settings.tracking,
        evaluations=spec.evaluations,
        stale_by_evaluations=review.stale_reasons(members),
    )
    outcome.staleness = staleness
    return outcome
