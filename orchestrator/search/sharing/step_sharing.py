"""Follows what happens in each lineage, and answers which trials wait and which fork points must stay.

Sharing is only a cache. Whenever something happens in a lineage, all of it is worked out again from what is stored and
what runs, so no trial depends on any other's fate.

The package's docstring explains the terms, such as "lineage", "trunk" and "fork point".
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from orchestrator.core.history import History
from orchestrator.core.records import Checkpoint
from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.search.candidate import Candidate
from orchestrator.search.sharing.fork_points import SparePoints, needed_points
from orchestrator.search.sharing.lineages import Lineage, Trunk, fork_of, lies_on, point_key
from orchestrator.search.sharing.waiting import MAX_MISSED_FORKS, WaitList
from orchestrator.spec.settings import Settings
from orchestrator.spec.trials import TrialSpec


class Sharing:
    """The state of step sharing in one sweep. Events mark a lineage as changed, and the next question refreshes it.

    Attributes:
        lineages: Each lineage, by its root. A trial without a root shares nothing, and is ignored.
        alone: The ids of the trials that have failed on another's state, and so train all their steps themselves.
    """

    def __init__(self, settings: Settings, history: History, trials: Mapping[str, Candidate]) -> None:
        self.lineages: dict[str, Lineage] = defaultdict(Lineage)
        self.alone: set[str] = set()
        self._settings = settings
        self._history = history
        self._wait_list = WaitList()
        self._spares = SparePoints(settings, trials)
        self._stale_ids: set[str] = set()
        self._expects_more = True  # until limits.trials is reached
        self._changed: dict[Lineage, None] = {}  # a set that keeps its order

    def _mark_changed(self, root: str) -> Lineage:
        """Return the lineage with this root, and have the next refresh work it out again."""
        lineage = self.lineages[root]
        self._changed[lineage] = None
        return lineage

    # What is stored, and what is to come

    def restore(self, stale: Callable[[TrialRecord], object]) -> None:
        """Take in the fork points of all stored trials that are not stale, including trials outside the spec.

        A trial is stale if its code has changed since it ran. `stale` gives a true value for such a trial.
        """
        for record in self._history.trials.values():
            points = [checkpoint for checkpoint in record.checkpoints.values() if checkpoint.fork]
            if points and stale(record):
                self._stale_ids.add(record.id)
            for point in points:
                self.add_point(point)

    def add_point(self, point: Checkpoint) -> None:
        """Take in a stored checkpoint, if it is a fork point that other trials may start from."""
        if not point.fork or not point.fork["open"] or point.id in self._stale_ids:
            return
        lineage = self._mark_changed(point.fork["root"])
        lineage.points.append(point)
        if not lineage.scale:
            lineage.scale = self._history.trials[point.id].scale

    def expect(self, first: TrialSpec, more: bool) -> None:
        """Note whether the cell whose first trial this is has more trials to start."""
        if not first.root:
            return
        coming = self._mark_changed(first.root).coming
        if more and self._expects_more:
            coming[id(first)] = first
        else:
            coming.pop(id(first), None)

    def expect_no_more(self) -> None:
        """Note that no cell will start another trial."""
        if not self._expects_more:
            return
        self._expects_more = False
        for root, lineage in self.lineages.items():
            if lineage.coming:
                lineage.coming = {}
                self._mark_changed(root)

    # What trials do

    def note(self, trial: Candidate, queued: bool = False) -> None:
        """Note that a trial has joined, or has left its slot or the queue. `queued` says that it is in the queue.

        If the trial was a trunk, it is one no longer. A trunk that ends without saving for the trials that waited for
        it counts as a missed fork, and after MAX_MISSED_FORKS of those the lineage's trials stop waiting.
        """
        root = trial.spec.root
        if not root:
            return
        if trial in self.lineages[root].trunks:
            self.refresh()  # so that its last fork point, and the trials that wait for it, are known
        lineage = self._mark_changed(root)
        if not lineage.scale:
            lineage.scale = trial.record.scale

        lineage.queued.pop(trial, None)
        lineage.unfinished.pop(trial, None)
        if queued:
            lineage.queued[trial] = None
        if queued or trial.active or trial.record.state not in ENDED:
            lineage.unfinished[trial] = None
        self._wait_list.remove(trial)

        trunk = lineage.trunks.pop(trial, None)
        if trunk and not queued and self._missed_fork(trunk, lineage):
            # The same steps would diverge, or pass without a save, in the next trunk too.
            would_happen_again = trial.record.state in ("diverged", "completed")
            lineage.missed_forks += MAX_MISSED_FORKS if would_happen_again else 1

    def _missed_fork(self, trunk: Trunk, lineage: Lineage) -> bool:
        """Tell whether a trunk has ended while trials waited for it, without a fork point at its last step."""
        has_saved = any(point.step >= trunk.step for point in lineage.points_on(lineage.path(trunk.trial)))
        return not has_saved and bool(self._wait_list.awaited_steps(trunk, lineage))

    def lead(self, trial: Candidate) -> Trunk | None:
        """Make a trial that has been chosen to run a trunk of its lineage. Return None if it has no lineage."""
        if not trial.spec.root:
            return None
        self.note(trial)
        lineage = self.lineages[trial.spec.root]
        lineage.unfinished[trial] = None
        trunk = Trunk(trial=trial, step=lineage.depth(trial))
        lineage.trunks[trial] = trunk
        return trunk

    def adopt(self, trial: Candidate, trunk: Trunk | None, ran_on: str) -> Trunk | None:
        """Take over a running trial from another planner, and return its trunk if it is still one.

        A trial that began without a trunk saves for nobody, so nobody waits for it.
        """
        self.note(trial)
        if not trunk or not trial.spec.root:
            return None
        trunk.trial = trial
        lineage = self._mark_changed(trial.spec.root)
        lineage.trunks[trial] = trunk
        lineage.ran_on = ran_on
        return trunk

    def begin(self, trunk: Trunk, ran_on: str) -> Checkpoint | None:
        """Start a trunk on this device. Return another trial's fork point for it to start from, if one is of use.

        `ran_on` names the device and the precision, which must match those of the fork point. The result is None if the
        trial should start from its own checkpoint, or from nothing.
        """
        trial = trunk.trial
        self._mark_changed(trial.spec.root)
        self.refresh()  # a fork point may have been dropped while the trial waited for a worker group
        lineage = self._mark_changed(trial.spec.root)
        trunk.borrowed = self._point_to_borrow(trial, lineage, ran_on)
        lineage.ran_on = ran_on

        start = trunk.borrowed or trial.record.resume_point
        starts_on_its_path = not start or (lies_on(start, lineage.path(trial)) and fork_of(start)["ran_on"] == ran_on)
        trunk.exact = starts_on_its_path and trial.record.id not in self._stale_ids
        trunk.start_from(start.step if start else 0)
        return trunk.borrowed

    def _point_to_borrow(self, trial: Candidate, lineage: Lineage, ran_on: str) -> Checkpoint | None:
        """Return the deepest fork point of another trial that this one may start from, if that beats its own."""
        record = trial.record
        # Starting from another trial's state drops the trial's own checkpoints.
        others_need_its_checkpoints = any((record.id, name) in lineage.needed for name in record.checkpoints)
        if others_need_its_checkpoints or record.id in self.alone:
            return None
        usable = lineage.points_on(lineage.path(trial), ran_on)
        deepest = next((point for point in usable if point.id != record.id), None)
        resume_point = record.resume_point
        if deepest and resume_point and deepest.step <= resume_point.step:
            return None
        return deepest

    def measured(self, trunk: Trunk) -> None:
        """Note that a trunk has measured the steps in an epoch and the tokens in a step, for its whole lineage."""
        record = trunk.trial.record
        lineage = self._mark_changed(trunk.trial.spec.root)
        lineage.scale = record.scale
        trunk.start_from(record.step)

    def advance(self, trunk: Trunk, step: int) -> int | None:
        """Note that a trunk has made this step.

        If it has passed a fork step without saving while a trial waited for it, return that step for a warning.
        Otherwise return None.
        """
        if step <= trunk.step:
            return None
        trunk.step = step
        trunk.step_time = time.monotonic()
        passed_forks = {fork for fork in trunk.forks if fork < step}
        if not passed_forks:
            return None
        trunk.forks -= passed_forks
        if trunk.trial.spec.recipe.forks_at_any_step:
            self.changed(trunk.trial)  # such a recipe would have saved, so it was only asked too late
            return None
        return self.missed(trunk, passed_forks)

    def missed(self, trunk: Trunk, forks: Iterable[int]) -> int | None:
        """Note that a trunk could not save at these steps, and return the first of them that a trial waited for.

        The next trunk would miss it too, so the lineage's trials then stop waiting. If no trial waited for any of the
        steps, the result is None.
        """
        lineage = self._mark_changed(trunk.trial.spec.root)
        awaited = self._wait_list.awaited_steps(trunk, lineage).intersection(forks)
        if not awaited:
            return None
        lineage.missed_forks += MAX_MISSED_FORKS
        return min(awaited)

    def changed(self, trial: Candidate) -> None:
        """Have the trial's lineage worked out again."""
        self._mark_changed(trial.spec.root)

    # What follows from it

    def waits(self, trial: Candidate) -> bool:
        """Tell whether a queued trial should wait for steps that another will train."""
        self.refresh()
        return trial in self._wait_list.waits

    def waiting(self) -> Sequence[Candidate]:
        """Return all the trials that wait for steps that another will train."""
        self.refresh()
        return list(self._wait_list.waits)

    def depth(self, trial: Candidate) -> int:
        """Return the step up to which a trial of a lineage need not train, and 0 for any other trial."""
        self.refresh()
        return self.lineages[trial.spec.root].depth(trial) if trial.spec.root else 0

    def is_awaited(self, trunk: Trunk) -> bool:
        """Tell whether any trial waits for this trunk."""
        self.refresh()
        return bool(self._wait_list.awaited_steps(trunk, self.lineages[trunk.trial.spec.root]))

    def due(self, startup_seconds: float) -> Iterator[Candidate]:
        """Yield the waiting trials whose worker groups should be started now, if that takes so many seconds."""
        self.refresh()
        yield from self._wait_list.due(self.lineages, startup_seconds)

    def held(self, record: TrialRecord) -> list[Checkpoint]:
        """Return the trial's fork points that must stay, because other trials need them or as spares."""
        self.refresh()
        held = []
        for point in record.checkpoints.values():
            if point.fork and (point_key(point) in self.lineages[point.fork["root"]].needed or point in self._spares):
                held.append(point)
        return held

    def refresh(self) -> None:
        """Work out each changed lineage again: its fork points, who waits, and where its trunks must save."""
        if not self._changed:
            return
        changed = self._changed
        self._changed = {}
        for lineage in changed:
            lineage.set_points([point for point in lineage.points if self._is_stored(point)])
            for trunk in lineage.trunks.values():
                self._ask_for_spares(trunk, lineage)
            self._wait_list.arrange(lineage, self.alone)
            lineage.needed = {point_key(point) for point in needed_points(lineage)}
            self._spares.reconsider(lineage)
        self._spares.choose()

    def _is_stored(self, point: Checkpoint) -> bool:
        return point.name in self._history.trials[point.id].checkpoints

    def _ask_for_spares(self, trunk: Trunk, lineage: Lineage) -> None:
        """Ask a running trunk to save at the steps where later trials may branch off, although none waits yet.

        Steps that it has passed, or that a stored fork point already covers, are left out. Nothing is asked before the
        trunk has begun, or while its state or its step numbers are uncertain.
        """
        spares_are_wanted = self._settings.checkpoints.most_spares or lineage.coming
        if not spares_are_wanted or not trunk.exact or not trunk.start:
            return
        path = lineage.path(trunk.trial)
        if not path.exact:
            return
        served_until = max((fork_of(point)["serves"] for point in lineage.points_on(path, lineage.ran_on)), default=0)
        steps_to_come = {step for step in path.spares if step > max(trunk.step, served_until)}
        trunk.ask_to_save(steps_to_come - trunk.asked)
