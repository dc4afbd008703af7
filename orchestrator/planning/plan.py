"""What a spec would run, and what its store already has."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_duration
from orchestrator.core.history import History
from orchestrator.core.values import digest, flatten, format_value, is_within, json_safe, nest
from orchestrator.outcomes import staleness
from orchestrator.outcomes.earlier_sweeps import EarlierSweeps
from orchestrator.planning.estimate import Estimate, Estimator
from orchestrator.planning.shared_steps import SharedSteps
from orchestrator.search import stored_trials
from orchestrator.search.budget import budget
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.sweeps import SweepStore
from orchestrator.training.devices import known_gpu
from orchestrator.training.timing import LATE_KEYS

LARGEST_GPU, NEURON_CORE = 141 * 2**30, 24 * 2**30
MOST_DRY_RUNS = 8


@cache
def _host_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def _device(trial: TrialSpec) -> tuple[str, float, str]:
    """Its kind, its bytes and its name. What the spec leaves open is taken to be the largest GPU."""
    asked = trial.resources
    if asked.accelerator == "cpu":
        what = "resources.memory" if asked.memory else "this machine"
        return "cpu", asked.memory or _host_memory(), what
    if asked.accelerator == "trainium":
        return "trainium", NEURON_CORE, "a Trn2's NeuronCore"
    if gpu := known_gpu(asked.accelerator_type or ""):
        return "gpu", gpu[1] * 2**30 * min(asked.devices, 1), f"its {asked.accelerator_type}"
    return "gpu", LARGEST_GPU, "an H200"


def _shape(trial: TrialSpec) -> list[Any]:
    workers = trial.resources.workers
    return [
        trial.recipe.memory_model.shape_keys(trial.config),
        trial.recipe.memory_model.max_micro_batch_size(trial.config, workers),
        workers,
        _device(trial),
    ]


@dataclass(repr=False)
class SweepPlan:
    """`to_json()` is what `--json` prints, and its fields can be read by key or attribute."""

    spec: Spec
    needs: list["SweepPlan"] = field(default_factory=list)  # of the sweeps that run first, in their order
    finished: bool = False  # for one of those

    def __post_init__(self) -> None:
        self.store = SweepStore(self.spec.settings.store_location, self.name)
        # Read now, so that a later run does not change what this plan says.
        self.history = History() if self.spec.provisional else self.store.history()
        self.dry_run: dict[str, Any] | None = None
        self._not_run = 0  # shapes that the dry run left out
        self._found = stored_trials.stored_configurations(self.spec, self.history)
        members = stored_trials.members(self._found, self.history)
        self._members = {record.id: record for record, _ in members}
        settings = self.spec.settings
        self.stale = staleness.Staleness(settings.recipe, settings.objective, self.store.output).among(members)
        self._earlier = EarlierSweeps(self.spec)

    @property
    def name(self) -> str:
        return self.spec.settings.name

    @property
    def total(self) -> int:
        """A cell may already hold more trials than `search.trials` now asks for."""
        held = Counter(trials[0].cell for trials in self._found)
        beyond = sum(max(held[planned.cell] - planned.size, 0) for planned in self.spec.cells)
        return max(self.spec.total + beyond, len(self._members))

    @property
    def done(self) -> int:
        return sum(stored_trials.is_done(record, self.spec.settings) for record in self._members.values())

    @cached_property
    def listed(self) -> list[TrialSpec]:
        """Every trial of a grid, and the first draw of each searched cell."""
        spec, trials = self.spec, []
        for planned in spec.cells:
            trials.append(planned.first)
            for seed in [] if spec.settings.seeds.top or planned.cell.searched else spec.seeds[1:]:
                trials += filter(None, [spec.trial(planned.cell, {}, seed)])
            if len(trials) >= spec.total:
                break
        return trials[: spec.total]

    def state(self, trial: TrialSpec) -> str:
        return self.history.trials[trial.id].state if trial.id in self.history.trials else "pending"

    @property
    def unknown(self) -> dict[str, str]:
        """The keys that wait for a needed sweep, each with what it will hold."""
        return self.spec.document.unknown

    @property
    def knows_steps(self) -> bool:
        return not any(is_within(key, (*LATE_KEYS, "train.batch_size")) for key in self.unknown)

    def masked(self, values: dict[str, Any]) -> dict[str, Any]:
        """A stand-in is never shown as if it were the value."""
        hints = {key: next((x for name, x in self.unknown.items() if is_within(key, name)), None) for key in values}
        return {key: hints[key] or value for key, value in values.items()}

    @cached_property
    def trials(self) -> list[dict[str, Any]]:
        rows = [
            {"id": x.id, "params": x.params, "config": x.shown(), "state": self.state(x), "stale": x.id in self.stale}
            for x in self.listed
        ]
        for row in rows if self.spec.provisional else ():
            params, config = row["params"], flatten(row["config"])  # type: ignore[arg-type]
            row |= {"id": None, "params": self.masked(params), "config": nest(self.masked(config))}  # type: ignore[arg-type]
        return rows

    @cached_property
    def memory(self) -> tuple[int, int, TrialSpec] | None:
        """The parameters and each worker's bytes of the largest trial, where the recipe can tell."""
        if any(is_within(key, self.spec.recipe.keys.sizes) for key in self.unknown):
            return None
        sizes = [
            (*size, x)
            for x in self.listed
            if (size := x.recipe.memory_model.estimate(x.config, x.resources.workers, *_device(x)[:2]))
        ]
        return max(sizes, key=lambda item: item[1], default=None)

    @cached_property
    def sharing(self) -> SharedSteps:
        return SharedSteps(self.spec, self.listed, self.history, self.stale)

    @cached_property
    def _estimated(self) -> tuple[Estimate | None, str]:
        ran = self.history.trials or self._earlier.sweeps
        shared = self.sharing.share_left if ran else 1.0
        estimator = Estimator(self.spec, self.history, self._found, self._earlier.sweeps, shared)
        return estimator.estimate(), estimator.why_not

    @property
    def estimate(self) -> dict[str, float | None] | None:
        """Of what is still to run, without the sweeps that it needs."""
        found = self._estimated[0]
        return found.to_json() if found else None

    def costs(self) -> list[str]:
        """The same for people, with the budget and the sources."""
        (found, why_not), lines = self._estimated, []
        if self._earlier.sweeps:
            lines.append(self._earlier.text())
        spent = budget.spent_so_far(self.spec, self.history) if (limits := budget.limits_of(self.spec)) else None
        for name, limit in limits.items():
            used, most = (
                f"{x:,.2f}" if name == "cost" else format_duration(x * 3600) for x in (getattr(spent, name), limit)
            )
            lines.append(f"Spent: {used} of {most} in limits.{name}")
        return lines + [found.text() if found else why_not] * (self.done < self.total)

    def run_dry(self) -> None:
        """For the largest trial by the estimate, or else for each shape. It imports torch, and may take minutes."""
        if not (recipe := self.spec.recipe).has_dry_run:
            raise SpecError(f"A dry run needs a built-in recipe, not {recipe.name}.")

        shapes = {digest(_shape(x)): x for x in reversed([self.memory[2]] if self.memory else self.listed)}
        found = []
        for trial in list(shapes.values())[:MOST_DRY_RUNS]:
            found.append((recipe.dry_run(trial.config, trial.resources.workers, *_device(trial)[:2]), trial))
        largest, self._dry_trial = max(found, key=lambda item: item[0].peak)
        self.dry_run, self._not_run = {"trial": self._dry_trial.id, **vars(largest)}, len(shapes) - len(found)

    @cached_property
    def warnings(self) -> list[str]:
        found = [str(problem) for problem in (*self.spec.warnings, *self._earlier.warnings, *self.spec.blockers)]
        if self._not_run:
            found.append(f"The dry run left out {self._not_run:,} shapes, which may need more. Name one by overrides.")
        found += self._too_large() + self.sharing.hints()
        earlier = [(x.name, text) for x in self.needs for text in x.warnings if not x.finished]
        found += [f"{name}: {text}" for name, text in earlier]
        return found + self._why_new() + staleness.warning(self.stale, len(self._members))

    def _too_large(self) -> list[str]:
        if self.dry_run:
            needed, trial = self.dry_run["peak"], self._dry_trial
        elif self.memory:
            _, needed, trial = self.memory
        else:
            return []
        _, limit, what = _device(trial)
        advice = "Try more workers with zero3, a smaller train.micro_batch_size, or activation checkpointing."
        text = f"A worker needs about {needed / 2**30:,.1f} GiB, which will not fit"
        return [f"{text}: {what} has {limit / 2**30:,.1f} GiB. {advice}"] if needed > limit else []

    def _why_new(self) -> list[str]:
        """What sets the trials of the last run apart from this spec's."""
        outside = [record for record in self.history.members if record.id not in self._members]
        if not outside:
            return []
        old = outside[-1]
        new = next((x for x in self.listed if x.params == old.params), self.listed[0])
        reasons = [
            f"the content of {key} has changed"
            for key, found in new.inputs.items()
            if old.inputs.get(key, found.identity) != found.identity
        ]
        before, after = flatten(old.config), flatten(new.shown())
        for key in sorted((before.keys() | after.keys()) - {*new.inputs, *old.inputs, *new.params, *old.params}):
            if before.get(key) != after.get(key) and not key.startswith(new.recipe.keys.neutral):
                reasons.append(f"{key} was {format_value(before.get(key))} and is {format_value(after.get(key))}")
        why = "; ".join(reasons[:5]) or "the space, the seeds or a value from the environment has changed"
        return [
            f"{len(outside):,} trials of the last run lie outside this spec, because {why}. They stay in the store."
        ]

    def to_json(self) -> dict[str, Any]:
        document = {"name": self.name, "total": self.total, "done": self.done, "warnings": self.warnings}
        document["estimate"] = self.estimate
        if self.memory:
            document |= {"parameters": self.memory[0], "memory_per_worker": self.memory[1]}
        if self.knows_steps and self.sharing.counts:
            document["steps"] = self.sharing.counts
        if self.dry_run:
            document["dry_run"] = self.dry_run
        if self.needs:
            fields = ("name", "total", "done", "finished", "unknown")
            document["needs"] = [{name: getattr(x, name) for name in fields} for x in self.needs]
            document["unknown"] = self.unknown
        return document | {"trials": self.trials}

    def __getitem__(self, name: str) -> Any:
        return json_safe(self.to_json()[name])

    def __repr__(self) -> str:
        return f"<Plan of {self.name}: {self.total} trials, {self.done} done>"


Plan = SweepPlan  # SHIM
