"""`limits.device_hours` and `limits.cost`: what has been spent, and which trials the rest can pay for.

Enough is held back for the leader to finish, and a trial that could not finish does not go on.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from orchestrator.core.errors import SpecError
from orchestrator.core.history import History
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.usage import Usage
from orchestrator.search.budget.run_times import RunTimes, pace
from orchestrator.search.schedulers.base import Candidate
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

# All are shares of the budget.
OVERRUN = 0.04  # lets a trial finish that was estimated a little short
BLIND_RESERVE = 0.4  # for the leader, while no trial has shown how long a run is
MOST_FOR_REPEATS = 0.5
FRESH = 0.05  # seconds for which a look at all the slots serves every verdict


def usual_price(spec: Spec) -> float | None:
    """For stored trials that ran without one."""
    return spec.cells[0].first.resources.price


def limits_of(spec: Spec) -> dict[str, float]:
    """By the fields of Usage."""
    return {name: limit for name in Usage._fields if (limit := getattr(spec.settings.limits, name))}


def spent_so_far(spec: Spec, history: History) -> Usage:
    return Usage.total(record.usage(usual_price(spec), ever=True) for record in history.trials.values())


def check_refresh(spec: Spec, history: History, names: Iterable[str]) -> None:
    """Results must not be set aside for trials that cannot be paid for again."""
    again = [history.trials[name].usage(usual_price(spec)) for name in names]
    needed = Usage.total([spent_so_far(spec, history), *again])
    for name, limit in limits_of(spec).items():
        if (amount := getattr(needed, name)) > limit:
            raise SpecError(
                f"limits.{name} is {limit:g}, and with the stale trials run again the sweep will have used about "
                f"{amount:.3g}. Raise it for --refresh. Nothing was changed."
            )


def usage_of(trial: TrialSpec, seconds: float, on_cpu: bool) -> Usage:
    asked = trial.resources
    cpu = asked.accelerator == "cpu" or (on_cpu and asked.accelerator == "auto")
    hours = seconds / 3600 * asked.workers * (1 if cpu else asked.devices)
    return Usage(hours, hours * (asked.price or 0))


class _Moment(NamedTuple):
    """What every trial's verdict rests on."""

    time: float
    left: float
    leader: Candidate | None
    held: float  # for the leader
    winding_down: float  # the others that run may each need another report before they stop
    finishing: float  # what those others take to finish
    known: bool  # false where that had to be guessed, for them or for the leader


class Budget:
    """Amounts are shares of whichever limit is nearer. Without a limit it allows everything."""

    def __init__(
        self, spec: Spec, history: History, trials: Mapping[str, Candidate], depth: Callable[[Candidate], int]
    ) -> None:
        """`depth` gives the step that a trial could take over from another."""
        self.spec, self._trials, self._depth, self.limits = spec, trials, depth, limits_of(spec)
        self.refused = False  # whether it has kept anything from running
        self.chosen: Candidate | None = None  # the leader to which others have given way
        self._recipe, self._price = spec.recipe, usual_price(spec)
        stored = history.trials.values() if self.limits else ()
        self._counted = {record.id: record.usage(self._price, ever=True) for record in stored}
        self._spent = Usage.total(self._counted.values())
        self._on_cpu = any(record.device == "cpu" for record in list(stored)[-1:])
        self._running: dict[Candidate, None] = {}
        self._paused: dict[Candidate, None] = {}
        self._best_whole, self._ends = math.inf, dict[object, float]()
        self._times, self._timed_after, self._events = RunTimes((), self._recipe), 0, 0
        self._wholes: dict[str, float | None] = {}
        self._scale: Sequence[float] = ()  # as the latest trial found it in its data
        self._moment: _Moment | None = None
        self._nearer = next(iter(self.limits), "")
        self._repeats = (spec.settings.seeds.top or 0) * max(len(spec.seeds) - 1, 0)

    def __bool__(self) -> bool:
        return bool(self.limits)

    @property
    def key(self) -> str:
        return f"limits.{self._nearer}"

    # What is known

    def begin(self, trial: Candidate) -> None:
        """Call when the trial has been chosen for a slot."""
        if self.limits:
            self._paused.pop(trial, None)
            self._running[trial], self._moment = None, None

    def note(self, trial: Candidate) -> None:
        """Call when the trial joins, leaves its slot or changes state."""
        self._moment = None
        self._running.pop(trial, None)
        self._paused.pop(trial, None)
        if not self.limits or not (record := trial.record).starts:
            return
        trial.refresh()
        self.charge(record)
        self._scale = record.scale or self._scale
        self._on_cpu, self._events = record.device == "cpu", self._events + 1
        if record.state == "paused" and trial.scores:
            self._paused[trial] = None
        elif record.state == "completed" and trial.scores:
            self._best_whole = min(self._best_whole, math.inf if trial.repeat else trial.scores[-1])
            self._timed_after *= bool(self._ends)
            for key in (None, trial.spec.cell):
                self._ends[key] = max(self._ends.get(key, 0), trial.reached)

    def charge(self, record: TrialRecord) -> None:
        """Counts what it has used since the last call."""
        if self.limits:
            before, self._counted[record.id] = (
                self._counted.get(record.id, Usage()),
                record.usage(self._price, ever=True),
            )
            self._spent = Usage.total([self._spent, self._counted[record.id], Usage(*(-x for x in before))])

    def left(self) -> float:
        if not self.limits:
            return math.inf
        now, parts = time.time(), [self._spent]
        for record in (trial.record for trial in self._running):
            parts += [record.usage(self._price, True, now), Usage(*(-x for x in self._counted.get(record.id, Usage())))]
        spent = Usage.total(parts)
        self._nearer = max(self.limits, key=lambda name: getattr(spent, name) / self.limits[name])
        return 1 - self._share(spent)

    def _share(self, usage: Usage) -> float:
        return float(getattr(usage, self._nearer) / self.limits[self._nearer])

    def of_seconds(self, trial: TrialSpec, seconds: float) -> float:
        return self._share(usage_of(trial, seconds, self._on_cpu))

    def whole(self, trial: TrialSpec) -> float | None:
        """What a run from nothing takes, if that can be told."""
        if self._events > 1.1 * self._timed_after:
            self._times = RunTimes((x.record for x in self._trials.values()), self._recipe)
            self._timed_after, self._wholes = self._events, {}
        if trial.id not in self._wholes:
            self._wholes[trial.id] = self._times.whole(trial)
        seconds = self._wholes[trial.id]
        return None if seconds is None else self.of_seconds(trial, seconds)

    def rest(self, trial: Candidate) -> float | None:
        """What it takes to finish."""
        record, now = trial.record, time.time()
        running, whole = record.state == "running", self.whole(trial.spec)
        if not self._recipe.knows_run_length:
            end, length = self._ends.get(trial.spec.cell, self._ends.get(None)), 1
            if end is not None and record.progress > end:  # those that have completed ended early
                return None
        else:
            path = trial.spec.trajectory(record.scale or self._scale)
            end, length = path.end / (path.length or 1), path.length or 1
        kept = len(record.reports) if running else record.resume_point.reports if record.resume_point else 0
        taken = record.shared_steps if running else self._depth(trial)
        progress = max(record.reports[kept - 1].progress if kept else 0.0, taken / length)
        since = self.of_seconds(trial.spec, now - record.last_heard) if running else 0.0
        if end and (speed := pace(record)):
            seconds = speed * max(end - progress, 0) + self._times.start * (not running)
            return max(self.of_seconds(trial.spec, seconds) - since, 0)
        return None if whole is None else max(whole * (1 - progress / end if end else 1) - since, 0)

    def leader(self, left: float) -> Candidate | None:
        """The best of the unfinished trials that can still finish, unless a finished one is better.

        Once others have given way to one, it yields only to a trial that is no further from its end.
        """
        unfinished = [x for x in (*self._running, *self._paused) if not x.repeat]
        unfinished.sort(key=lambda x: x.scores[-1] if x.scores else math.inf)
        if self.chosen in unfinished and (chosen := self.chosen) and (self.rest(chosen) or 0) <= left + OVERRUN:
            best = unfinished[0]
            return best if best.record.state == "running" and best.reached >= chosen.reached else chosen
        for trial in unfinished:
            if self._best_whole < math.inf and not (trial.scores and trial.scores[-1] < self._best_whole):
                return None
            if (self.rest(trial) or 0) <= left + OVERRUN:
                return trial
        if self._best_whole < math.inf:
            return None
        return max(unfinished, key=lambda x: (x.record.state == "running", x.reached), default=None)

    def _for_repeats(self) -> float:
        """Those of `seeds.top`, which come last."""
        if not self._repeats:
            return 0.0
        return min(self._repeats * (self.whole(self.spec.cells[0].first) or 0), MOST_FOR_REPEATS)

    def share_of(self, trials: Iterable[Candidate], share: float) -> float:
        """What is left for the search of these trials, when each cell gets the same share."""
        free = self.left() - self._for_repeats()
        if share == 1:
            return free
        outside = sum(self._share(usage) for name, usage in self._counted.items() if name not in self._trials)
        own = sum(self._share(trial.record.usage(self._price, ever=True)) for trial in trials)
        return min(free, (1 - outside - self._for_repeats()) * share - own)

    def _now(self) -> _Moment:
        if not (self._moment and abs(time.time() - self._moment.time) < FRESH):
            leader = self.leader(left := self.left())
            held = self.rest(leader) if leader else 0.0
            others = [(self.rest(x), self._interval(x)) for x in self._running if x is not leader]
            known = held is not None and all(rest is not None for rest, _ in others)
            sums = sum(interval for _, interval in others), sum(rest or interval for rest, interval in others)
            self._moment = _Moment(time.time(), left, leader, BLIND_RESERVE if held is None else held, *sums, known)
        return self._moment

    def _may_change_the_lead(self, trial: Candidate) -> bool:
        leader = self._moment and self._moment.leader
        return trial.scores[-1] <= (leader.scores[-1] if leader and leader.scores else self._best_whole)

    # What may run

    def lets_go_on(self, trial: Candidate, reported: bool = False) -> bool:
        """Of a trial that runs."""
        if not self.limits:
            return True
        trial.refresh()
        self._on_cpu = trial.record.device == "cpu"
        self._events += reported and len(trial.progress) <= 2  # its pace is known now
        if reported and (len(trial.progress) <= 2 or self._may_change_the_lead(trial)):
            self._moment = None
        now, rest = self._now(), self.rest(trial)
        fits = rest is not None and rest <= now.left + OVERRUN
        if reported and rest == 0:
            return True
        if trial is now.leader:
            return self._verdict(now.left + OVERRUN * fits > 0)
        spare = now.left - now.held - self._for_repeats() * (not trial.repeat)
        if now.known and now.finishing <= spare + OVERRUN / 2:
            return True
        if rest is not None and not fits:
            return self._verdict(False)
        return self._verdict(spare > now.winding_down, now.leader)

    def lets_start(self, trial: Candidate | TrialSpec, runs: int = 1) -> bool:
        """Of one that waits, or of so many `runs` of a new configuration."""
        if not self.limits:
            return True
        if (now := self._now()).left <= 0 or trial is now.leader:
            return self._verdict(now.left > 0)
        if isinstance(trial, Candidate):
            needs, least, repeat = self.rest(trial), self._interval(trial), trial.repeat
            if needs is None and trial.record.reason == "budget" and trial.scores and not trial.record.resume_point:
                return self._verdict(False)  # it would lose its curve, and might not come as far again
        else:
            needs, least, repeat = self.whole(trial), 0.0, False
        ends_early = self.spec.settings.scheduler.kind.judges and not repeat
        spare = now.left - now.held - self._for_repeats() * (not repeat)
        spare -= now.winding_down if ends_early else now.finishing
        yields = isinstance(trial, Candidate) and trial.waiting and spare <= least
        return self._verdict(spare > (least if needs is None else runs * needs), now.leader if yields else None)

    def affordable(self, trial: TrialSpec) -> float:
        """How many like it could start, so that no more workers than that are asked for."""
        return max(self._now().left // whole, 1) if self.limits and (whole := self.whole(trial)) else math.inf

    def waiting_leader(self) -> Candidate | None:
        """Where a scheduler has paused it, and the budget leaves room for nothing else."""
        leader = self._now().leader if self.refused else None
        if not (leader and leader.waiting and self.lets_start(leader)):
            return None
        self.chosen = leader
        return leader

    def _verdict(self, allowed: bool, in_favour_of: Candidate | None = None) -> bool:
        if not allowed:
            self.refused, self.chosen = True, in_favour_of or self.chosen
        return allowed

    def _interval(self, trial: Candidate) -> float:
        """Between its last two reports."""
        record, steps = trial.record, [0.0, *trial.progress[-2:]][-2:]
        speed = pace(record) or (record.busy_seconds / record.progress if record.progress > 0 else 0)
        return self.of_seconds(trial.spec, (steps[-1] - steps[0]) * speed)
