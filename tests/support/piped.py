"""The real driver and real workers, joined by pipes in place of Ray. A group starts in a tenth of a second."""

import contextlib
import gc
import math
import os
import threading
import time
import uuid
from pathlib import Path

from orchestrator.api.results_object import Results
from orchestrator.chains.chain import Chain
from orchestrator.core.messages import Action, AttemptEnded, GroupClosed, GroupReady, Notice, Posted
from orchestrator.driver import chain
from orchestrator.driver.capacity import Capacity
from orchestrator.driver.logs import DebugLog
from orchestrator.driver.loop import Driver
from orchestrator.driver.progress import Progress
from orchestrator.driver.resume import resume
from orchestrator.driver.run import end_run
from orchestrator.driver.stale_trials import OnStale
from orchestrator.outcomes.sweep_outcome import from_spec
from orchestrator.search.samplers.named import named_sampler
from orchestrator.spec.loading import load
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.support.local import PROCESSES
from tests.support.simulation import Killed


class PipeLink:
    def __init__(self, pipe, notices):
        self.pipe, self.notices, self.lock = pipe, notices, threading.Lock()
        self.attempt, self.known = "", Notice()

    def tell(self, message):
        with self.lock:
            self.pipe.send(Posted(self.attempt, [message]))

    def ask(self, message):
        self.tell(message)
        return self.pipe.recv()

    def _latest(self):
        while self.notices.poll():
            if (new := self.notices.recv()).attempt_id == self.attempt:
                known = self.known if self.known.attempt_id == self.attempt else Notice()
                loan = max(new.loan, known.loan)
                self.known = Notice(self.attempt, new.action or known.action, new.forks | known.forks, loan)
        return self.known if self.known.attempt_id == self.attempt else Notice()

    def notice(self):
        return self._latest().action

    def forks(self):
        return self._latest().forks

    def lent_cores(self):
        return self._latest().loan.cores

    def build(self, cache, key, build):
        return cache.entry(key, build)


def _serve(rank, size, meeting, environment, pipe, notices):
    import torch

    from orchestrator.training.devices import DEVICES
    from orchestrator.worker.output import TrialOutput
    from orchestrator.worker.process_group import Member, Peer
    from orchestrator.worker.runner import Worker
    from orchestrator.worker.stacks import StackFile

    gc.freeze()  # the worker's first collection would walk, and so copy, all that the fork server has loaded
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(1)
    peers = [Peer("node", "127.0.0.1", [], file=meeting) for _ in range(size)]
    member, link = Member(rank, size, peers[rank], DEVICES["cpu"], lambda me: peers), PipeLink(pipe, notices)
    worker = Worker(member, link, TrialOutput(), StackFile())
    pipe.send(None)
    while True:
        link.attempt = (assignment := pipe.recv()).attempt_id
        worker.work(assignment)


class PipedCluster:
    def __init__(self, driver, folder, cpus, watch):
        self.events, self.folder, self.cpus, self.watch = driver.events, folder, cpus, watch
        self.groups, self.started, self.lock = {}, 0, threading.Lock()

    def poll(self):
        return Capacity([{"CPU": self.cpus}])

    def start_group(self, group, shape, keep_off):
        meeting, ranks = str(Path(self.folder, f".meeting-{uuid.uuid4().hex}")), []
        for rank in range(shape.workers):
            (ours, theirs), (heard, said) = PROCESSES.Pipe(), PROCESSES.Pipe(duplex=False)
            process = PROCESSES.Process(
                target=_serve, args=(rank, shape.workers, meeting, {**os.environ}, theirs, heard)
            )
            process.start()
            ranks.append((process, ours, said))
        self.groups[group], self.started, ready = ranks, self.started + 1, threading.Barrier(len(ranks))
        for rank, (_, pipe, _) in enumerate(ranks):
            threading.Thread(target=self._listen, args=(group, rank, pipe, ready), daemon=True).start()

    def _listen(self, group, rank, pipe, ready):
        with contextlib.suppress(EOFError, OSError):
            pipe.recv()
            if ready.wait() == 0:
                self.events.put(GroupReady(group, "cpu", "cpu", False, ("node",) * ready.parties))
            while pipe.poll(None):
                with self.lock:
                    posted = pipe.recv()
                    if group not in self.groups:
                        return
                    if not isinstance(posted.messages[0], AttemptEnded):
                        if self.watch(posted.messages[0]):
                            break
                        self.events.put(posted)
                        continue
                self._end_after_other_ranks(group, pipe, posted)
        self.close_group(group, "a worker process died")

    def _end_after_other_ranks(self, group, pipe, ending):
        """On Ray, all that the ranks have sent reaches the driver before the attempt's end does."""
        while True:
            with self.lock:
                if group not in self.groups:
                    return
                if not any(
                    other.poll() and process.is_alive() for process, other, _ in self.groups[group] if other is not pipe
                ):
                    self.events.put(ending)
                    return
            time.sleep(0.001)

    def close_group(self, group, cause):
        with self.lock:
            if ranks := self.groups.pop(group, None):
                for process, _, _ in ranks:
                    process.kill()
                for process, _, _ in ranks:
                    process.join()
                self.events.put(GroupClosed(group, cause))

    def _send(self, group, item, channel=1, ranks=1):
        for own in self.groups.get(group, ())[:ranks]:
            with contextlib.suppress(OSError):
                own[channel].send(item)

    def assign(self, group, assignment):
        self._send(group, assignment, ranks=None)

    def answer(self, group, answer):
        self._send(group, answer)

    def notify(self, group, attempt_id, action):
        self._send(group, Notice(attempt_id, action), channel=2)

    def ask_for_forks(self, group, attempt_id, steps):
        self._send(group, Notice(attempt_id, Action.CONTINUE, steps), channel=2)

    def lend_cores(self, group, attempt_id, loan):
        self._send(group, Notice(attempt_id, loan=loan), channel=2)

    def ask_for_stacks(self, group, attempt_id):
        pass


def spec_in(folder, keys, name="s"):
    return load({"name": name, "store": str(Path(folder, "runs")), "tracking": False, **keys})


def run_sweep(
    folder, keys, name="s", cpus=1, kills=lambda message: False, records=math.inf, on_stale=OnStale.RERUN, board=None
):
    """A group is killed at each message that `kills` picks, and the driver after so many `records`."""
    spec = spec_in(folder, keys, name)
    with contextlib.closing(Journal(SweepStore(spec.settings.store_location, name))) as journal:
        emit, last, cluster = journal.emit, journal.count + records, None

        def emit_or_die(record):
            if journal.count >= last:
                journal.flush()
                raise Killed
            emit(record)

        journal.emit = emit_or_die
        try:
            coordinator, first = resume(spec, journal, on_stale=on_stale)
            if first:
                driver = Driver(coordinator, first, int, time.monotonic())
                driver.board = board
                driver.run(cluster := PipedCluster(driver, folder, cpus, kills))
            end_run(coordinator, slot_seconds=0.0, signals=[], cut_short=False)
            assert not coordinator.failure, coordinator.failure
        except Killed:
            return None
        finally:
            for group in list(cluster.groups) if cluster else ():
                cluster.close_group(group, "the test ended")
    return Results(from_spec(spec))


def run_chain(folder, source, overrides=(), cpus=1):
    """Gives the outcome, and how many groups were started."""
    clusters = []

    @contextlib.contextmanager
    def connect(driver):
        clusters.extend([] if clusters else [PipedCluster(driver, folder, cpus, lambda message: False)])
        yield clusters[0]

    try:
        outcome = chain.run(
            Chain(source, overrides), lambda _: connect, lambda _: named_sampler, DebugLog(), Progress(False)
        )
    finally:
        for group in list(clusters[0].groups) if clusters else ():
            clusters[0].close_group(group, "the test ended")
    return outcome, sum(cluster.started for cluster in clusters)
