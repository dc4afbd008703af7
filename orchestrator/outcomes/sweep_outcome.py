"""A sweep's ranking, as every command and the Python API give it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from orchestrator.analysis.intervals import interval
from orchestrator.core.errors import SpecError
from orchestrator.core.history import History
from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.scoring.ranking import Ranking, rank
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.usage import Usage
from orchestrator.core.values import json_safe
from orchestrator.outcomes.staleness import Staleness
from orchestrator.recipes import registry
from orchestrator.recipes.recipe import Recipe
from orchestrator.search import stored_trials
from orchestrator.spec import needs, writing
from orchestrator.spec.settings import Tracking
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.sweeps import SweepStore

if TYPE_CHECKING:
    pass


@dataclass(repr=False)
class SweepOutcome:
    """Trials best first. `to_json()` is what `--json` prints, and its fields can be read by key or attribute."""

    store: SweepStore
    history: History
    records: list[TrialRecord]
    objectives: list[Objective]
    seeds: list[int]
    spec: dict[str, Any]  # merged, as written
    # Known only when a spec was given: its trials, with the paths of today, and where it is tracked.
    planned: dict[str, TrialSpec] = field(default_factory=dict)
    tracking: Tracking | None = None
    spec_warnings: list[str] = field(default_factory=list)

    @property
    def recipe(self) -> Recipe:
        return registry.load_stored(self.spec["recipe"])

    @property
    def replicates(self) -> Replicates:
        return Replicates(seeds=tuple(self.seeds))

    @cached_property
    def ranking(self) -> Ranking:
        return rank(self.records, self.objectives, self.replicates)

    @cached_property
    def _run_ids(self) -> dict[str, str]:
        return dict(self.store.tracked().get("runs", {}))

    @cached_property
    def stale(self) -> dict[str, list[str]]:
        """The trials that today's code would not repeat, each with the reasons."""
        return self._staleness.among((record, self.planned.get(record.id)) for record in self.records)

    @cached_property
    def _staleness(self) -> Staleness:
        return Staleness(self.spec.get("recipe"), self.objectives, self.store.output)

    def why_stale(self, record: TrialRecord) -> list[str]:
        return self._staleness.reasons(record, self.planned.get(record.id))

    @cached_property
    def warnings(self) -> list[str]:
        """What should be known before the winner is trusted."""
        from orchestrator.outcomes import warnings

        return list(warnings.all_of(self))

    @property
    def name(self) -> str:
        return self.store.name

    @property
    def best(self) -> str | None:
        return self.ranking.best.trial.id if self.ranking.best else None

    @cached_property
    def trials(self) -> list[dict[str, Any]]:
        return [self.row(item) for item in self.ranking.order]

    @property
    def pareto(self) -> list[str]:
        return [item.trial.id for item in self.ranking.pareto]

    @cached_property
    def groups(self) -> list[dict[str, Any]]:
        return [
            {
                "params": group.members[0].trial.params,
                "trials": [item.trial.id for item in group.members],
                "mean": self.score(group.mean),
                "interval": self._intervals(group.samples),
            }
            for group in self.ranking.groups
        ]

    @cached_property
    def compute(self) -> dict[str, Any]:
        """What the ranked trials really ran. A shared step counts once, and a CPU worker counts as a device."""
        prices = [self.planned[x.id].resources.price if x.id in self.planned else x.price for x in self.records]
        used = Usage.total(record.usage(price) for record, price in zip(self.records, prices, strict=True))
        cost = round(used.cost, 9) if any(price is not None for price in prices) else None
        steps = sum(record.trained for record in self.records)
        return {"steps": steps, "device_hours": round(used.device_hours, 9), "cost": cost}

    @cached_property
    def disk(self) -> dict[str, int]:
        """The bytes of all the sweep's checkpoints, and of the fork points among them. Format 1 noted no sizes."""
        saved = [x for record in self.history.trials.values() for x in record.checkpoints.values()]
        forks = [x for x in saved if x.fork and x.fork["open"] and x.fork["serves"]]
        return {"bytes": sum(x.size for x in saved), "forks": len(forks), "fork_bytes": sum(x.size for x in forks)}

    def find(self, start: str) -> TrialRecord:
        """The stored trial whose id begins so, or `best`, with the params that this spec gives it."""
        if start == "best" and not self.best:
            raise SpecError(f"{self.name} has no best trial yet. Name one by its id.")
        stored = self.history.find(self.best or "" if start == "best" else start)
        return next((record for record in self.records if record.id == stored.id), stored)

    def score(self, losses: Losses | None) -> Any:
        """A number, or a list of them with several objectives."""
        if losses is None:
            return None
        scores = [objective.sign * loss + 0.0 for objective, loss in zip(self.objectives, losses, strict=True)]
        return scores if len(scores) > 1 else scores[0]

    def scores(self, item: ScoredTrial) -> dict[str, float]:
        """By metric. With `smooth` they differ from the scoring report's own values."""
        return item.scores(self.objectives)

    def stages(self, record: TrialRecord, step: int) -> list[dict[str, Any]]:
        """The values under which the weights of this step were trained, back through each PBT donor."""
        stages = []
        while changes := [change for change in record.changes if change["step"] < step]:
            step, config = changes[-1]["step"], changes[-1].get("config")
            stages.append({"from_step": step, "trial": record.id, "params": changes[-1]["params"], "config": config})
            record = self.find(changes[-1]["donor"])
        first = {"from_step": 0, "trial": record.id, "params": record.params, "config": record.config}
        return [first, *reversed(stages)]

    def checkpoint(self, trial: TrialRecord, name: str | None) -> str | None:
        return (
            self.store.files.address(self.store.checkpoint(trial.id, name))
            if name and name in trial.checkpoints
            else None
        )

    def _intervals(self, samples: list[Losses]) -> Any:
        if len(samples) < 2:
            return None
        found = [interval([x.sign * sample[at] for sample in samples]) for at, x in enumerate(self.objectives)]
        return found if len(found) > 1 else found[0]

    @cached_property
    def _borrowed(self) -> list[str]:
        return needs.borrowed_keys(self.spec)

    def row(self, item: ScoredTrial) -> dict[str, Any]:
        trial, report = item.trial, item.report
        kept = [earlier.weights for earlier in trial.reports if earlier.weights in trial.checkpoints]
        row = {
            "id": trial.id,
            "state": trial.state,
            "params": trial.params,
            "seed": trial.seed,
            "score": self.score(item.losses),
            "step": report.step if report else None,
            "metrics": report.metrics if report else {},
            "checkpoint": self.checkpoint(trial, report.weights if report else None),
            "attempts": trial.attempts,
            "error": trial.error,
            "mlflow_run_id": self._run_ids.get(trial.id),
            "last_checkpoint": self.checkpoint(trial, kept[-1] if kept else None),
            "last_step": trial.reports[-1].step if trial.reports else None,
            "seconds": round(trial.seconds, 3),
            "device": trial.device,
            "precision": trial.precision,
            "stale": trial.id in self.stale,
        }
        if borrowed := needs.borrowed(self._borrowed, trial.config):
            row["borrowed"] = borrowed
        if trial.micro_batches:
            row["micro_batch_size"] = list(trial.micro_batches.values())[-1]
        if trial.origin:
            row["shared"] = {"trial": trial.origin["donor"], "steps": trial.shared_steps}
        if trial.changes:
            row["changes"] = [{"step": x["step"], "donor": x["donor"], "params": x["params"]} for x in trial.changes]
        return dict(json_safe(row))

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {"name": self.name, "best": self.best, "warnings": self.warnings}
        document |= {"compute": self.compute, "disk": self.disk, "trials": self.trials}
        document |= {"groups": json_safe(self.groups)} if self.seeds else {}
        return document | ({"pareto": self.pareto} if len(self.objectives) > 1 else {})


def from_history(store: SweepStore, history: History) -> SweepOutcome:
    """As the latest run saw the sweep."""
    if not history.runs:
        raise SpecError(f"No sweep has run at {store.address}.")
    run = history.runs[-1]
    objectives = [Objective(**objective) for objective in run.objective]
    return SweepOutcome(store, history, history.members, objectives, run.seeds, run.spec, spec_warnings=run.warnings)


def from_spec(spec: Spec) -> SweepOutcome:
    """The stored trials that lie inside this spec's space, ranked by its objective."""
    store = SweepStore(spec.settings.store_location, spec.settings.name)
    history = store.history()
    records, planned = [], {}
    for record, trial in stored_trials.members(stored_trials.stored_configurations(spec, history), history):
        # An axis may have been added or pinned since it ran.
        records.append(record if repr(record.params) == repr(trial.params) else replace(record, params=trial.params))
        planned[record.id] = trial
    settings, merged = spec.settings, writing.merged(spec.document)
    doubts = [str(problem) for problem in spec.warnings]
    return SweepOutcome(
        store, history, records, settings.objective, spec.seeds, merged, planned, settings.tracking, doubts
    )
