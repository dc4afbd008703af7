"""Works out which queued trials wait for steps that another is training, and where the trunks must save for them.

The package's docstring explains the terms, such as "trunk", "fork point" and "trajectory".
"""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

from orchestrator.core.trajectory import Prefix, Trajectory
from orchestrator.search.candidate import Candidate
from orchestrator.search.sharing.lineages import Lineage, Trunk, spread_evenly

MAX_FORKS = 64  # that one attempt saves for waiting trials
MAX_MISSED_FORKS = 2  # after so many in a lineage, its trials stop waiting


class Wait(NamedTuple):
    """What a queued trial waits for."""

    trunk: Trunk | None  # None if it waits behind a queued trial that has yet to start
    step: int = 0  # of the fork. Zero while the lineage has not measured its data, so that the step is not known


class _Follower(NamedTuple):
    """A queued trial that shares steps with a trunk."""

    trial: Candidate
    depth: int  # the step up to which it has nothing to wait for
    last_shared_step: int


class WaitList:
    """The queued trials of all lineages that should not start yet."""

    def __init__(self) -> None:
        self.waits: dict[Candidate, Wait] = {}

    def remove(self, trial: Candidate) -> None:
        """End the trial's wait, if it has one."""
        self.waits.pop(trial, None)

    def awaited_steps(self, trunk: Trunk, lineage: Lineage) -> set[int]:
        """Return the fork steps for which trials wait on this trunk."""
        waits = (self.waits[trial] for trial in lineage.queued if trial in self.waits)
        return {wait.step for wait in waits if wait.trunk is trunk}

    def arrange(self, lineage: Lineage, trains_alone: Container[str]) -> None:
        """Decide anew which of a lineage's queued trials wait. Those whose ids are in `trains_alone` never do.

        A trial waits for the trunk with which it has the most steps in common, and that trunk is asked to save for it.
        Among trials that have no such trunk and whose next steps are the same, the first may start and the rest wait.
        """
        for trial in lineage.queued:
            self.remove(trial)
        if lineage.missed_forks >= MAX_MISSED_FORKS:
            return
        trunks = [trunk for trunk in lineage.trunks.values() if trunk.exact]
        followers: dict[Trunk, list[_Follower]] = {}
        stretches_with_a_leader: set[tuple[int, Prefix]] = set()
        for trial in _trials_that_could_share(lineage, trains_alone):
            path = lineage.path(trial)
            depth = lineage.depth(trial)
            shared_steps = _usable_trunks(trunks, lineage, path, depth)
            if shared_steps:
                trunk = max(shared_steps, key=lambda trunk: shared_steps[trunk])
                follower = _Follower(trial=trial, depth=depth, last_shared_step=shared_steps[trunk])
                followers.setdefault(trunk, []).append(follower)
                continue
            # Trials with the same key would start at the same step, and train the step after it alike.
            next_stretch = (depth, path.through(depth + 1))
            if next_stretch in stretches_with_a_leader:
                self.waits[trial] = Wait(trunk=None)
            else:
                stretches_with_a_leader.add(next_stretch)
        for trunk, its_followers in followers.items():
            self._wait_for(trunk, its_followers, lineage)

    def _wait_for(self, trunk: Trunk, followers: list[_Follower], lineage: Lineage) -> None:
        """Ask a trunk to save where its followers branch off, and make each wait for the last fork that it can use."""
        with_known_steps = []
        for follower in followers:
            if lineage.path(follower.trial).exact and lineage.path(trunk.trial).exact:
                with_known_steps.append(follower)
            else:
                self.waits[follower.trial] = Wait(trunk=trunk)  # until the trunk has measured its data

        unasked_steps = sorted({follower.last_shared_step for follower in with_known_steps} - trunk.asked)
        trunk.ask_to_save(set(spread_evenly(unasked_steps, MAX_FORKS - len(trunk.asked))))
        promised = trunk.promised
        for follower in with_known_steps:
            usable_steps = [step for step in promised if follower.depth < step <= follower.last_shared_step]
            if usable_steps:
                self.waits[follower.trial] = Wait(trunk=trunk, step=max(usable_steps))

    def due(self, lineages: dict[str, Lineage], startup_seconds: float) -> Iterator[Candidate]:
        """Yield the waiting trials whose worker groups should be started now, if that takes so many seconds.

        A trial that is n steps shorter than its trunk is due n steps after its fork, since it then still ends with the
        trunk. Of the trials that go on alike after a fork, only the first is due, since the others will wait for it.
        """
        branches_seen: set[Prefix] = set()
        for trial, (trunk, fork_step) in self.waits.items():
            if not trunk or not fork_step:
                continue
            lineage = lineages[trial.spec.root]
            path = lineage.path(trial)
            trunk_end = lineage.path(trunk.trial).end
            steps_to_spare = trunk_end - path.end if trunk_end > path.end else 0
            if trunk.seconds_until(fork_step + steps_to_spare) < startup_seconds:
                branch = path.through(fork_step + 1)
                if branch not in branches_seen:
                    branches_seen.add(branch)
                    yield trial


def _trials_that_could_share(lineage: Lineage, trains_alone: Container[str]) -> list[Candidate]:
    """Return the queued trials that lack steps which another could train, with those that should lead first."""
    trials = [
        trial
        for trial in lineage.queued
        if trial.record.id not in trains_alone and lineage.depth(trial) < lineage.path(trial).horizon
    ]
    return sorted(trials, key=lambda trial: _leading_order(lineage.path(trial)))


def _leading_order(path: Trajectory) -> tuple[float, list[float]]:
    """Return a key that sorts the longest trial first, so that the sweep ends no later for the sharing.

    Among equally long ones, the trial in which new things begin to act the latest comes first.
    """
    return -path.end, [*(-turn.step for turn in path.turns), -math.inf]


def _usable_trunks(trunks: list[Trunk], lineage: Lineage, path: Trajectory, depth: int) -> dict[Trunk, int]:
    """Return the trunks that a trial on `path` could wait for, each with the last step that the two have in common.

    That step must lie beyond `depth`, which the trial can reach without waiting. The trunk must also still be able to
    save there: it has not reached the step, or has promised a fork point for it.
    """
    usable = {}
    for trunk in trunks:
        last_shared_step = path.common(lineage.path(trunk.trial))
        if last_shared_step > depth and (last_shared_step > trunk.step or last_shared_step in trunk.promised):
            usable[trunk] = last_shared_step
    return usable
