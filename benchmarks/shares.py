"""Simulates sweeps that come and go on one cluster, each with the real pool and the real policy for sharing.

    python -m benchmarks.shares [--nodes 125] [--sweeps 20] [--hours 3] [--pausing 0.5] [--seeds 1 2]

Each driver works from what the others published one step earlier. Ray is played by a scheduler that puts each worker on
the node with the most free GPUs, which breaks up whole nodes as badly as any can.
"""

import argparse
import dataclasses
import itertools
import random
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from unittest import mock

from orchestrator.core.messages import GroupReady
from orchestrator.driver import pool as pool_module
from orchestrator.driver.capacity import Capacity, Shape
from orchestrator.driver.dispatcher import LINGER
from orchestrator.driver.pool import Pool, WorkerGroup
from orchestrator.driver.shares import membership as membership_module
from orchestrator.driver.shares.membership import Membership
from orchestrator.driver.shares.tenants import Occupancy, Tenant

GPUS_PER_NODE = 8
CPUS_PER_GPU = 4
NODE = {"GPU": GPUS_PER_NODE, "CPU": GPUS_PER_NODE * CPUS_PER_GPU * 2}
# Workers, and GPUs for each.
LAYOUTS = [(1, 1), (1, 1), (1, 1), (2, 1), (4, 1), (1, 2), (1, 4), (1, 8), (8, 1), (16, 1), (4, 8), (64, 1)]
# All are in seconds.
STEP = 10.0
GROUP_START = 20.0  # from being placed to being ready
SAVE = 20.0  # from being asked to pause to having left
LOAD = 20.0  # before a paused trial trains again
SOON = 600.0  # room that changes hands both ways between two sweeps within this time has gone back and forth


def shape_of(workers: int, gpus: int) -> Shape:
    """Return the shape of so many workers, with so many GPUs each."""
    return Shape(workers=workers, device="gpu", bundle=(("CPU", gpus * CPUS_PER_GPU), ("GPU", gpus)))


@dataclass(kw_only=True)
class Workload:
    """One sweep's trials, and when it is submitted."""

    name: str
    shape: Shape
    trials: int
    trial_seconds: float
    can_pause: bool
    priority: float = 1.0
    arrives_at: float = 0.0

    @property
    def gpus(self) -> int:
        """The GPUs of one trial."""
        return self.shape.workers * int(dict(self.shape.bundle)["GPU"])


@dataclass(kw_only=True)
class RunningTrial:
    """A trial on a group."""

    trains_from: float
    ends_at: float
    leaves_at: float = float("inf")  # once it has been asked to pause


@dataclass
class Figures:
    """What a simulation has measured."""

    training_gpu_seconds: float = 0.0  # while work waited
    contended_gpu_seconds: float = 0.0  # all that the cluster had meanwhile
    gpu_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # of training, by sweep
    first_waits: dict[str, float] = field(default_factory=dict)  # from a sweep's arrival to its first trial
    longest_drought: float = 0.0  # for which any sweep with work had no group
    finished: set[str] = field(default_factory=set)
    groups_started: int = 0
    groups_unused: int = 0  # those that were placed, and closed before they were ready
    given_back: int = 0  # groups that a sweep gave up although it had trials for them
    came_back: int = 0  # those of them that went to a sweep which had made room for the giver within SOON

    @property
    def busy_share(self) -> float:
        """The fraction of the GPUs that trained while work waited. Starts, saves and loads count as idle."""
        return self.training_gpu_seconds / self.contended_gpu_seconds


class Sweep:
    """A driver with its trials. It is also its pool's `Cluster`."""

    def __init__(self, workload: Workload, world: "World") -> None:
        self.workload = workload
        self.world = world
        self.pool = Pool(self)
        tenant = Tenant(key=workload.name, sweep=workload.name, priority=workload.priority, is_new=True)
        self.membership = Membership(self.pool, tenant)
        self.queue = [workload.trial_seconds * world.random.uniform(0.7, 1.3) for _ in range(workload.trials)]
        self.paused: list[float] = []  # the seconds that each has left
        self.running: dict[WorkerGroup, RunningTrial] = {}
        self.nodes: dict[int, tuple[str, ...]] = {}  # of each group that has been placed
        self.ready_at: dict[int, float] = {}
        self.last_held_at = world.now

    @property
    def waiting_trials(self) -> int:
        """The number of trials that could start."""
        return len(self.queue) + len(self.paused)

    def start_group(self, group: int, shape: Shape, keep_off: frozenset[str]) -> None:
        self.world.pending.append((self, group, keep_off))

    def close_group(self, group: int, cause: str) -> None:
        world = self.world
        world.pending = [entry for entry in world.pending if entry[:2] != (self, group)]
        if self.ready_at.pop(group, None):
            world.figures.groups_unused += 1
        nodes = self.nodes.pop(group, ())
        for node in nodes:
            world.free_gpus[node] += self.workload.gpus // len(nodes)
        taker = self.membership.allotment.give_back.get(group) if self.membership.allotment else None
        if taker and self.waiting_trials:
            world.note_handover(giver=self.workload.name, taker=taker)

    def note_placed(self, group: int, nodes: tuple[str, ...]) -> None:
        """Begin to start a group that Ray has placed."""
        self.world.figures.groups_started += 1
        self.nodes[group] = nodes
        self.ready_at[group] = self.world.now + GROUP_START

    def step(self, others: list[Tenant]) -> None:
        """Do what the driver's loop would do in one step of time."""
        now = self.world.now
        for number in [number for number, ready_at in self.ready_at.items() if ready_at <= now]:
            del self.ready_at[number]
            self.pool.on_ready(GroupReady(number, "gpu", "gpu", True, self.nodes[number]))
        self._end_attempts()
        self.membership.observe(Occupancy(nodes=self.world.nodes, sweeps=others))
        self.membership.review(self._demand(), self.world.capacity, lambda group: self.workload.can_pause)
        self._start_attempts()
        self.pool.resize(self._demand(), self.world.capacity, LINGER)
        for group in self.membership.groups_to_give_back:
            if self.workload.can_pause and self.membership.may_pause(group):
                self.running[group].leaves_at = min(self.running[group].leaves_at, now + SAVE)

    def _demand(self) -> list[tuple[Shape, int]]:
        return [(self.workload.shape, self.waiting_trials)] if self.waiting_trials else []

    def _end_attempts(self) -> None:
        for group, trial in list(self.running.items()):
            if min(trial.ends_at, trial.leaves_at) > self.world.now:
                continue
            stopped_at = max(trial.leaves_at - SAVE, trial.trains_from)
            if stopped_at < trial.ends_at:
                self.paused.append(trial.ends_at - stopped_at)
            del self.running[group]
            self.pool.give_back(group, broken=False)

    def _start_attempts(self) -> None:
        now = self.world.now
        while self.waiting_trials and (group := self.pool.take(self.workload.shape)):
            trains_from = now + LOAD if self.paused else now
            seconds = (self.paused or self.queue).pop()
            self.running[group] = RunningTrial(trains_from=trains_from, ends_at=trains_from + seconds)
            self.world.figures.first_waits.setdefault(self.workload.name, now - self.workload.arrives_at)

    def training_gpus(self) -> int:
        """Return how many GPUs train now, as opposed to saving or loading."""
        now = self.world.now
        training = [trial for trial in self.running.values() if trial.trains_from <= now < trial.leaves_at - SAVE]
        return len(training) * self.workload.gpus


class World:
    """The cluster, the clock and the sweeps."""

    def __init__(self, node_count: int, workloads: list[Workload], seed: int, at_once: int) -> None:
        """A workload that would be one more than `at_once` on the cluster arrives when another has finished."""
        self.random = random.Random(seed)
        self.now = 0.0
        self.nodes = {f"node-{index:03}": NODE for index in range(node_count)}
        self.capacity = Capacity(list(self.nodes.values()))
        self.free_gpus = dict.fromkeys(self.nodes, GPUS_PER_NODE)
        self.pending: list[tuple[Sweep, int, frozenset[str]]] = []
        self.sweeps: list[Sweep] = []
        self.figures = Figures()
        self._last_handovers: dict[tuple[str, str], float] = {}  # by the giver and the taker
        self._coming = sorted(workloads, key=lambda workload: workload.arrives_at)
        self._at_once = at_once

    def monotonic(self) -> float:
        """Return the simulated time, for the code under test."""
        return self.now

    def note_handover(self, giver: str, taker: str) -> None:
        """Count a group that a sweep has given back although it had trials for it."""
        self.figures.given_back += 1
        self._last_handovers[giver, taker] = self.now
        if self.now - self._last_handovers.get((taker, giver), -SOON) < SOON:
            self.figures.came_back += 1

    def run(self, seconds: float) -> Figures:
        """Simulate so much further time, or until all sweeps have finished."""
        end = self.now + seconds
        with mock.patch.object(pool_module, "time", self), mock.patch.object(membership_module, "time", self):
            while self.now < end and (self._coming or self.sweeps):
                self._step()
        return self.figures

    def _step(self) -> None:
        self.now += STEP
        while self._coming and self._coming[0].arrives_at <= self.now and len(self.sweeps) < self._at_once:
            workload = dataclasses.replace(self._coming.pop(0), arrives_at=self.now)
            self.sweeps.append(Sweep(workload, self))
        published = {sweep: sweep.membership.tenant for sweep in self.sweeps}
        for sweep in list(self.sweeps):
            sweep.step([tenant for other, tenant in published.items() if other is not sweep])
            if not sweep.running and not sweep.waiting_trials:
                self._finish(sweep)
        self._place_pending_groups()
        self._measure()

    def _finish(self, sweep: Sweep) -> None:
        for group in list(sweep.pool.groups.values()):
            sweep.pool.close(group, "the sweep ended")
        self.sweeps.remove(sweep)
        self.figures.finished.add(sweep.workload.name)

    def _place_pending_groups(self) -> None:
        for entry in list(self.pending):
            sweep, group, keep_off = entry
            gpus = sweep.workload.gpus // sweep.workload.shape.workers
            free = {node: count for node, count in self.free_gpus.items() if count >= gpus and node not in keep_off}
            if sum(count // gpus for count in free.values()) < sweep.workload.shape.workers:
                continue
            emptiest_first = sorted(free, key=lambda node: -free[node])
            places = (node for node in emptiest_first for _ in range(free[node] // gpus))
            nodes = tuple(itertools.islice(places, sweep.workload.shape.workers))
            for node in nodes:
                self.free_gpus[node] -= gpus
            self.pending.remove(entry)
            sweep.note_placed(group, nodes)

    def _measure(self) -> None:
        figures = self.figures
        training = {sweep.workload.name: sweep.training_gpus() for sweep in self.sweeps}
        for name, gpus in training.items():
            figures.gpu_seconds[name] += gpus * STEP
        if any(sweep.waiting_trials for sweep in self.sweeps):
            figures.training_gpu_seconds += sum(training.values()) * STEP
            figures.contended_gpu_seconds += len(self.nodes) * GPUS_PER_NODE * STEP
        for sweep in self.sweeps:
            if sweep.running:
                sweep.last_held_at = self.now
            figures.longest_drought = max(figures.longest_drought, self.now - sweep.last_held_at)


def mixed_workloads(count: int, node_count: int, at_once: int, seed: int, pausing: float = 0.5) -> list[Workload]:
    """Return sweeps of mixed shapes and priorities, each with one to four hours of work for an equal share.

    Trials take 5 to 60 minutes, and the fraction `pausing` of the sweeps can pause. The first `at_once` arrive within
    an hour.
    """
    draw = random.Random(seed)
    cluster_gpus = node_count * GPUS_PER_NODE
    layouts = [(workers, gpus) for workers, gpus in LAYOUTS if workers * gpus <= cluster_gpus]
    workloads = []
    for index in range(count):
        workers, gpus = draw.choice(layouts)
        trial_seconds = 60 * draw.choice([5, 10, 20, 30, 60])
        gpu_seconds = draw.uniform(1, 4) * 3600 * cluster_gpus / at_once
        workload = Workload(
            name=f"sweep-{index:03}",
            shape=shape_of(workers, gpus),
            trials=max(round(gpu_seconds / (workers * gpus * trial_seconds)), 2),
            trial_seconds=trial_seconds,
            can_pause=draw.random() < pausing,
            priority=draw.choice([1, 1, 1, 2, 3]),
            arrives_at=3600 * min(index / at_once, 1),
        )
        workloads.append(workload)
    return workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=125)
    parser.add_argument("--sweeps", type=int, default=20, help="on the cluster at once")
    parser.add_argument("--hours", type=float, default=3)
    parser.add_argument("--pausing", type=float, default=0.5, help="the fraction of the sweeps whose trials can pause")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    for seed in options.seeds:
        workloads = mixed_workloads(100 * options.sweeps, options.nodes, options.sweeps, seed, options.pausing)
        figures = World(options.nodes, workloads, seed, options.sweeps).run(options.hours * 3600)
        waits = figures.first_waits.values()
        print(
            f"Seed {seed}: {figures.busy_share:.1%} of the GPUs trained while work waited. {len(waits)} sweeps began, "
            f"after {statistics.median(waits) / 60:.1f} min in the median, and {len(figures.finished)} finished. "
            f"The longest that one went without a trial was {figures.longest_drought / 60:.1f} min. "
            f"Of {figures.groups_started} groups, {figures.groups_unused} were closed before they were ready, and "
            f"{figures.given_back} were given back, {figures.came_back} of them to a sweep that had just given one.",
            flush=True,
        )


if __name__ == "__main__":
    main()
