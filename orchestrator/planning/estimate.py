"""The time, device hours and cost of what a spec has still to run."""

import contextlib
import os
import random
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_count, format_duration, format_usage, printable
from orchestrator.core.history import History
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.usage import Usage
from orchestrator.core.values import flatten
from orchestrator.search import schedulers
from orchestrator.search.budget import budget
from orchestrator.search.budget.run_times import RunTimes, hard_end
from orchestrator.search.stored_trials import is_done
from orchestrator.search.warm_start.sources import Earlier
from orchestrator.spec import writing
from orchestrator.spec.space import at_random
from orchestrator.spec.sweep import PlannedCell, Spec
from orchestrator.spec.trials import TrialSpec

MOST_CELLS, MOST_DRAWS = 200, 32  # that are looked at: in all, and in the search of one cell
PROBE = "`sweep plan --probe 2m` runs the sweep for that long and keeps the work."


@dataclass
class Estimate:
    seconds: float
    usage: Usage
    priced: bool
    slots: int = 1
    basis: str = ""
    capped_by: str = ""

    def to_json(self) -> dict[str, float | None]:
        cost = round(self.usage.cost, 9) if self.priced else None
        return {"seconds": round(self.seconds, 3), "device_hours": round(self.usage.device_hours, 9), "cost": cost}

    def text(self) -> str:
        if self.capped_by and not self.usage.device_hours:
            return f"Nothing more runs until {self.capped_by} is raised"
        used = format_usage(self.usage.device_hours, self.usage.cost if self.priced else None)
        text = f"Estimate: {format_duration(self.seconds)} more with {format_count(self.slots, 'trial')} at a time, for {used}"
        return f"{text}, {self.basis}" + f". {self.capped_by} ends the sweep there" * bool(self.capped_by)


class _Unknown(Exception):
    """Its text says what is lacking."""


def _program(config: dict[str, object]) -> list[str]:
    return [os.path.basename(str(config.get(key))) for key in ("function", "script", "command")]


class Estimator:
    """`found` are the stored configurations. `shared` is the share of the steps that is left after sharing."""

    def __init__(
        self, spec: Spec, history: History, found: list[list[TrialSpec]], earlier: Sequence[Earlier], shared: float
    ) -> None:
        self.spec, self.history, self._found, self._shared = spec, history, found, shared
        self.recipe, self.why_not = spec.recipe, ""
        inside = {trial.id for trials in found for trial in trials}
        program, stored = _program(spec.cells[0].first.shown()), list(history.trials.values())
        pools = [("this sweep", [x for x in stored if x.id in inside])]
        pools += [("this sweep's earlier specs", stored)] * (self._recipe_of(history) == self.recipe.name)
        pools += [(x.name, x.records) for x in earlier if x.recipe == self.recipe.name]
        self._pools = [
            (name, RunTimes((x for x in records if at == 0 or _program(x.config) == program), self.recipe))
            for at, (name, records) in enumerate(pools)
        ]
        self._used: dict[str, RunTimes] = {}

    @staticmethod
    def _recipe_of(history: History) -> str | None:
        return history.runs[-1].spec.get("recipe") if history.runs else None

    def estimate(self) -> Estimate | None:
        try:
            return self._estimate()
        except _Unknown as lack:
            self.why_not = f"No estimate of time or cost, since {lack}. {PROBE}"
            return None

    def _whole(self, trial: TrialSpec) -> float:
        for name, times in self._pools:
            if (seconds := times.whole(trial)) is not None:
                self._used[name] = times
                return seconds
        if any(times.samples for _, times in self._pools):
            raise _Unknown("some trials have a model or data that none has run with")
        raise _Unknown("no trial has " + ("completed" if (not self.recipe.knows_run_length) else "trained"))

    def _draws(self, planned: PlannedCell, amount: int) -> list[TrialSpec]:
        pick, found = at_random(random.Random(0)), []
        for _ in range(amount if planned.cell.searched else 0):
            with contextlib.suppress(SpecError):
                found += filter(None, [self.spec.trial(planned.cell, planned.cell.draw(pick))])
        return found or [planned.first]

    def _done_share(self, record: TrialRecord) -> float:
        if record.state == "completed":
            return 1.0
        if self.recipe.knows_run_length:
            reached, end = hard_end(record, self.recipe)
            return min(reached / end, 1) if end else 1.0
        ends = [x.record.progress for times in self._used.values() for x in times.samples]
        return min(record.progress / max(ends), 1) if any(ends) else 0.0

    def _to_run(self) -> Iterator[tuple[TrialSpec, float, bool]]:
        """Trials like those that are left, each with how many whole runs it stands for, and whether it is a repeat."""
        spec, settings = self.spec, self.spec.settings
        each = 0 if settings.seeds.top else max(len(spec.seeds) - 1, 0)
        stored = [trial for trials in self._found for trial in trials if trial.id in self.history.trials]
        held, owed = Counter(trials[0].cell for trials in self._found), 0
        for trials in self._found:
            for trial in trials:
                record = self.history.trials.get(trial.id)
                if not (record and is_done(record, settings)):
                    self._whole(trial)
                    kept = record and (record.resume_point or record.state == "running")
                    yield trial, 1 - (self._done_share(record) if record and kept else 0), trial is not trials[0]
            first = self.history.trials.get(trials[0].id)
            if (repeats := each + 1 - len(trials)) > 0 and not (first and first.state in ("pruned", "cancelled")):
                owed += repeats
                yield trials[0], repeats, True
        room, cells = ((settings.limits.trials or float("inf")) - len(stored) - owed) / (each + 1), []
        for planned in (x for x in spec.cells if x.size > held[x.cell]):
            cells.append((planned, planned.size - held[planned.cell]))
        total = sum(amount for _, amount in cells)
        if not spec.searched and room < total:
            cells = cells[: max(round(room), 0)]
        seen = random.Random(0).sample(cells, min(len(cells), MOST_CELLS))
        for planned, amount in seen:
            weight = amount * max(min(total, room), 0) / sum(size for _, size in seen)
            for trial in (draws := self._draws(planned, min(MOST_DRAWS, MOST_CELLS // len(seen)))):
                yield trial, weight / len(draws), False
                yield trial, each * weight / len(draws) * self._survivors(), True
        if top := min(settings.seeds.top or 0, sum(planned.size for planned in spec.cells)):
            owed = top * (len(spec.seeds) - 1) - (len(stored) - len(self._found))
            yield self._found[0][0] if self._found else spec.cells[0].first, max(owed, 0), True

    def _survivors(self) -> float:
        """Only a configuration that was not pruned is repeated."""
        return 0.25 if self.spec.settings.scheduler.kind.prunes else 1.0

    def _pruning(self, runs: float) -> float:
        """The share of so many unpruned runs that the scheduler is expected to let through."""
        spec, options = self.spec, self.spec.settings.scheduler
        samples = [x.record for times in self._used.values() for x in times.samples if x.record.reports]
        if not (options.kind.prunes and samples and runs):
            return 1.0
        end = statistics.median(x.progress for x in samples) if (not self.recipe.knows_run_length) else 1.0
        first = statistics.median(next((r.progress for r in x.reports if r.progress), end) for x in samples)
        scopes = len(spec.cells) if options.by_cell(spec.searched) else 1
        size = min(sum(planned.size for planned in spec.cells), spec.total) / scopes
        records = [x for trials in self._found if (x := self.history.trials.get(trials[0].id)) and x.starts]
        begun = len(records) / scopes, sum(map(self._done_share, records)) / scopes
        left = schedulers.load(options).expected_runs(options, size, first, end, *begun) if end else size
        return min(scopes * left / runs, 1)

    def _slots(self) -> int:
        """As many as ran at once so far, since a plan does not ask the cluster."""
        spans = [x for times in self._used.values() for record in times.records for x in record.spans]
        limit, last = self.spec.settings.limits.concurrency, self.history.runs[-1].spec if self.history.runs else {}
        seen = 1 + max((span.slot for span in spans), default=0)
        held_back = "this sweep" not in self._used or last.get("limits", {}).get("concurrency") == seen
        return (limit if held_back else min(limit, seen)) if limit else seen

    def _estimate(self) -> Estimate:
        spec, priced = self.spec, any(x.first.resources.price is not None for x in self.spec.cells)
        if spec.provisional:
            raise _Unknown("its trials wait for the sweeps that it needs")
        last = self.history.runs[-1] if self.history.runs else None
        if last and last.end and last.end.limit and last.spec == writing.merged(spec.document):
            return Estimate(0, Usage(), priced, capped_by=last.end.limit)
        rows = [(trial, self._whole(trial), runs, repeat) for trial, runs, repeat in self._to_run() if runs > 0]
        if not rows:
            return Estimate(0, Usage(), priced)
        share = self._pruning(sum(runs for _, _, runs, repeat in rows if not repeat))
        times = next(iter(self._used.values()))
        ran_on = sorted({x.record.device or "" for x in times.samples})
        seconds = [
            (trial, runs * (times.start + (whole - times.start) * self._shared * (1 if repeat else share)))
            for trial, whole, runs, repeat in rows
        ]
        usage = Usage.total(budget.usage_of(trial, amount, ran_on == ["cpu"]) for trial, amount in seconds)
        part, capped_by = self._affordable(usage)
        total, runs = part * sum(amount for _, amount in seconds), part * sum(runs for _, _, runs, _ in rows)
        slots = min(self._slots(), max(round(runs), 1))
        tail = total / max(runs, 1) * (slots - 1) / (2 * slots)  # slots stand idle while the last trials end
        basis = " and ".join(f"{format_count(len(x.samples), 'trial')} of {name}" for name, x in self._used.items())
        devices = f" on {' and '.join(ran_on)}" * all(ran_on)
        basis = printable(f"going by {basis}{devices}{self._caveat(rows[0][0], times)}")
        usage = Usage(*(part * amount for amount in usage))
        return Estimate(total / slots + tail + self._start_up() * bool(total), usage, priced, slots, basis, capped_by)

    def _caveat(self, trial: TrialSpec, times: RunTimes) -> str:
        """Nothing tells how your own code's time depends on a param that has never varied."""
        seen = [flatten(x.record.config) for x in times.samples]
        ours = {key: x for key, x in flatten(trial.shown()).items() if key.startswith("params.")}
        new = [key for key, x in ours.items() if all(seen[0].get(key) == other.get(key) != x for other in seen)]
        new = [key for key in new if key not in trial.cell.searched]
        return f", as if {' and '.join(new[:3])} had no effect on the time" * bool(new)

    def _affordable(self, usage: Usage) -> tuple[float, str]:
        spent, found = budget.spent_so_far(self.spec, self.history), [(1.0, "")]
        for name, limit in budget.limits_of(self.spec).items():
            if needed := getattr(usage, name):
                found.append((max(limit - getattr(spent, name), 0) / needed, f"limits.{name}"))
        return min(found)

    def _start_up(self) -> float:
        """From a command to its first trial, the last time."""
        starts = [span.start for record in self.history.trials.values() for span in record.spans]
        begun = next((run.time for run in reversed(self.history.runs) if starts and run.time < max(starts)), None)
        return 0.0 if begun is None else min(start for start in starts if start > begun) - begun
