"""Joins the coordinator to Ray. Tune runs in a thread, and the caller's thread watches clocks and signals."""

import contextlib
import os
import pickle
import queue
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import ray

from orchestrator.core.errors import Problem, SpecError, StoreError, SweepError
from orchestrator.engine import cluster
from orchestrator.engine.assignment import Assignment
from orchestrator.engine.coordinator import Attempt, Coordinator
from orchestrator.engine.gauges import Gauges
from orchestrator.engine.mailbox import Mailbox
from orchestrator.engine.pins import pin_hub_names
from orchestrator.engine.pool import Group, Pool
from orchestrator.engine.shipping import Shipper
from orchestrator.engine.signals import Interrupts
from orchestrator.engine.trainable import MAILBOX
from orchestrator.engine.tuning import run_tune
from orchestrator.search.planner import Work
from orchestrator.spec.trials import TrialSpec
from orchestrator.spec.validation import Context
from orchestrator.store.cache import SharedCache
from orchestrator.store.ledger import Safety
from orchestrator.trial import Event

TICK = 0.1
LINGER, LINGER_BETWEEN_ROUNDS = 5.0, 60.0
UNPLACED_WARNING = 60.0


class Driver:
    def __init__(
        self, coordinator: Coordinator, first: Work, interrupts: Interrupts, deadline: float, embedded: bool
    ) -> None:
        self.coordinator, self.interrupts, self.deadline = coordinator, interrupts, deadline
        self.spec, self.planner, self.journal = coordinator.spec, coordinator.planner, coordinator.journal
        self.observer, self.store = coordinator.observer, coordinator.journal.store
        self.waiting: Work | None = first  # chosen, but without a group of its shape so far
        self.leases: dict[str, Group] = {}
        self.changed = threading.Condition()
        self.finished = False
        self.crash: BaseException | None = None
        self.embedded, self.capacity = embedded, cluster.capacity(embedded)
        self._name, self._node = uuid.uuid4().hex[:8], cluster.own_node_resource()
        self._tuner = threading.Thread(target=self._tune, name="tune", daemon=True)
        self._garbage: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._shipper = Shipper(SharedCache(self.store.files))
        self._kinds: set[tuple[str | None, ...]] = {
            (x.record.device, x.record.precision) for x in self.planner.entries.values() if x.record.device
        }
        self._gauges = Gauges(self.spec.settings.name)
        self._check_fit(planned.first for planned in self.spec.cells)
        cluster.check_store_is_shared(self.store)

    def run(self) -> float:
        """Until nothing is left to do. Gives the seconds for which slots stood ready."""
        here = cluster.on_node(ray.get_runtime_context().get_node_id())
        options = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": here, "enable_task_events": False}
        self.mailbox = ray.remote(Mailbox).options(name=MAILBOX.format(self._name), **options).remote()
        with tempfile.TemporaryDirectory(prefix="sweep-", ignore_cleanup_errors=True) as self._scratch:
            preload = self.spec.cells[0].first.config.preload()
            self.pool = Pool(self.mailbox, self.changed, preload, self._scratch, f"sweep-{self._name}")
            try:
                self._tuner.start()
                self._watch()
            finally:
                self._wind_down()
        if self.crash:
            raise self.crash
        return self.pool.slot_seconds

    def _check_fit(self, trials: Iterator[TrialSpec]) -> None:
        context = Context(self.spec.document.settings, self.spec.document.origin, ())
        problems: list[Problem] = [
            context.problem("resources", f"A trial needs {shape}, which can never fit: the cluster {self.capacity}.")
            for shape in dict.fromkeys(map(self.capacity.shape, trials))
            if not self.capacity.room(shape)
        ]
        if problems:
            raise SpecError(problems)

    # The watching thread

    def _watch(self) -> None:
        polled = 0.0
        while not (self.finished or self.crash or self.interrupts.count > 1):
            requests = []
            with self._guard():
                if time.monotonic() - polled > 1:
                    polled = time.monotonic()
                    requests = self.store.requests(self.journal.claim.epoch)
                    self.capacity = cluster.capacity(self.embedded)
                    self._gauges.update(self.journal.history.counts, len(self.leases))
                with self.changed:
                    self._tick(requests)
            time.sleep(TICK)
            self._delete_garbage()

    def _tick(self, requests: list[str]) -> None:
        coordinator = self.coordinator
        if self.interrupts.count:
            coordinator.halt("Interrupted. Pausing the running trials; interrupt again to end at once.")
        if time.monotonic() > self.deadline:
            coordinator.halt("limits.time is up. Pausing the running trials.")
        for request in requests:
            if request == "stop":
                coordinator.halt("Asked to stop. Pausing the running trials.")
            else:
                coordinator.cancel(request)
        if self.waiting and not self.waiting.entry.out:
            self.waiting = None  # it was cancelled
        if self.pool.failure:
            coordinator.give_up(self.pool.failure)
        if self.journal.claim.lost:
            self.journal.claim.check()
        for attempt in coordinator.overdue():
            self.pool.close(self.leases[attempt.ticket], "it did not stop in time")
        self._notify()
        self._reconcile()
        self._commit()
        self.observer.tick(len(self.pool.having("idle", "busy")))
        self.changed.notify_all()

    def _reconcile(self) -> None:
        limit = self.spec.settings.limits.concurrency or 10**9
        coming = [*([(self.waiting.spec, 1)] if self.waiting else []), *self.planner.outlook()]
        demand = [(self.capacity.shape(trial), count) for trial, count in coming if not self.coordinator.halted]
        if demand and not self.capacity.room(demand[0][0]):
            self.coordinator.warn_once(
                f"A trial needs {demand[0][0]}, but the cluster {self.capacity}. Waiting for nodes."
            )
        rounds = self.planner.pauses or bool(self.spec.settings.seeds.top)
        self.pool.reconcile(
            demand, limit - len(self.leases), self.capacity, LINGER_BETWEEN_ROUNDS if rounds else LINGER
        )
        for group in self.pool.having("starting"):
            if time.monotonic() - group.since > UNPLACED_WARNING:
                self.coordinator.warn_once(f"Still waiting for a group of {group.shape}. The cluster {self.capacity}.")

    def _wind_down(self) -> None:
        with self.changed:
            self.finished = True
            self.coordinator.halted = self.coordinator.halted or "The sweep has ended."
            self.coordinator.halt("")
            for attempt in list(self.coordinator.attempts.values()):
                self.coordinator.handle(attempt, {"kind": "end", "lost": "the sweep ended"})
            for group in list(self.pool.groups.values()):
                self.pool.close(group, "the sweep ended")
            self.changed.notify_all()
        deadline = time.monotonic() + (2 if self.interrupts.count > 1 else 20)
        for thread in (self._tuner, *self.pool.threads):
            thread.join(max(deadline - time.monotonic(), 0))
        ray.kill(self.mailbox)
        with contextlib.suppress(StoreError):
            self._delete_garbage()

    # Called from Tune's thread

    def _tune(self) -> None:
        with self._guard():
            run_tune(self, f"sweep-{self._name}", self._scratch)

    def lease(self, wait: bool) -> dict[str, Any] | None:
        with self.changed:
            while not (self.finished or self.crash):
                with self._guard():
                    if config := self._lease():
                        return config
                if not wait:
                    break
                self.changed.wait(TICK)
        return None

    def _lease(self) -> dict[str, Any] | None:
        if self.coordinator.halted:
            self.finished = not self.leases
            return None
        if len(self.leases) >= (self.spec.settings.limits.concurrency or 10**9):
            return None
        # As late as can be, so that the choice knows of every result so far.
        if not self.waiting and (self.pool.having("idle") or not self.leases):
            self.waiting = self.planner.next()
            self.finished = not (self.waiting or self.leases)
            if self.waiting and any(key.startswith("resources.") for key in self.waiting.spec.params):
                try:
                    self._check_fit(iter([self.waiting.spec]))
                except SpecError as error:
                    self.coordinator.give_up(str(error))
        group = self.waiting and self.pool.take(self.capacity.shape(self.waiting.spec))
        if not (self.waiting and group):
            return None
        work, self.waiting = self.waiting, None
        pin_hub_names([work.spec], self.journal, self.observer, strict=False)
        attempt = self.coordinator.begin(work, group.slot, group.facts)
        self.leases[attempt.ticket] = group
        self._check_device(attempt, group)
        self._commit()
        self.mailbox.assign.remote(group.number, attempt.ticket, pickle.dumps(self._assignment(attempt)))
        place = {"run": self._name, "node": self._node, "group": group.number}
        return {**place, "ticket": attempt.ticket, "trial": attempt.record.id}

    def _assignment(self, attempt: Attempt) -> Assignment:
        trial, settings = attempt.work.spec, self.spec.settings
        alone = len(self.capacity.nodes) + len(self.capacity.startable) == 1 and not self.capacity.open_ended
        passed = {name: os.environ[name] for name in trial.config.secret_variables() if name in os.environ}
        return Assignment(
            ticket=attempt.ticket,
            brief=attempt.brief,
            recipe=settings.recipe,
            config=trial.config.model_dump(by_alias=True, exclude_unset=True),
            params=trial.params,
            inputs=trial.inputs,
            env=passed | trial.resources.env,
            secrets=self.spec.secrets | trial.secrets | {f"${{env:{name}}}": value for name, value in passed.items()},
            store=self.store.location,
            sweep=self.store.name,
            folder=os.getcwd(),
            shipped={} if alone else self._shipper.ship(trial),
            checkpoints=settings.checkpoints,
            cache=settings.cache,
        )

    def _check_device(self, attempt: Attempt, group: Group) -> None:
        if group.facts["device"] != group.shape.device:
            self.coordinator.warn_once(
                f"The workers hold a {group.shape.device} that their torch cannot use, so they train on the CPU."
            )
        kind = attempt.record.device, attempt.record.precision
        swept = {"resources.accelerator", "resources.accelerator_type", "train.precision"} & set(attempt.record.params)
        if self._kinds and kind not in self._kinds and not swept:
            earlier = " and ".join(sorted(" in ".join(filter(None, item)) for item in self._kinds))
            self.coordinator.warn_once(
                f"Earlier trials ran on {earlier}, and new ones run on {' in '.join(filter(None, kind))}. "
                "They are ranked together."
            )
        self._kinds.add(kind)

    def deliver(self, ticket: str, events: list[Event]) -> None:
        with self.changed, self._guard():
            for event in events:
                if not (attempt := self.coordinator.attempts.get(ticket)):
                    break
                answer = self.coordinator.handle(attempt, event)
                if event.get("asks"):
                    self._commit()
                    self.mailbox.answer.remote(self.leases[ticket].number, answer)
                elif event["kind"] == "end":
                    self.pool.give_back(self.leases.pop(ticket), event["broken"])
                    self._gauges.note_score(attempt.work.entry)
                    self.changed.notify_all()
            self._notify()
            costly = any(event["kind"] in ("end", "saved") for event in events)
            self._commit(Safety.PROCESS if costly else Safety.SOON)

    # Shared

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """An error in any thread ends the sweep through the watching one."""
        try:
            yield
        except Exception as error:
            if not self.finished or isinstance(error, SweepError):
                self.crash = self.crash or error

    def _notify(self) -> None:
        for attempt in self.coordinator.attempts.values():
            if attempt.ending and not attempt.notified:
                attempt.notified = True
                self.mailbox.notify.remote(
                    self.leases[attempt.ticket].number, attempt.ticket, int(attempt.ending.action)
                )

    def _commit(self, safety: Safety = Safety.SOON) -> None:
        for name in self.journal.commit(safety):
            self._garbage.put(name)

    def _delete_garbage(self) -> None:
        while not self._garbage.empty():
            self.store.files.delete(self._garbage.get())
