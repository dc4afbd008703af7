"""The real driver in a thread, on a cluster whose workers the test plays."""

import concurrent.futures
import contextlib
import queue
import time

from orchestrator.chains.chain import Chain
from orchestrator.commands import steering
from orchestrator.core.messages import AttemptEnded, GroupClosed, GroupReady, Posted, Reported, Stacks
from orchestrator.core.records import Report
from orchestrator.driver.capacity import Capacity
from orchestrator.driver.loop import Driver
from orchestrator.driver.resume import resume
from orchestrator.driver.updates import Updates
from orchestrator.search.samplers.named import named_sampler
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.support.simulation import __file__ as FUNCTION

PATIENCE = 60  # seconds, and only a failing test waits that long


class ScriptedCluster:
    """Its groups are ready at once, unless it has a `start_error`. What the driver sends them lands in queues."""

    def __init__(self, nodes, start_error):
        self.nodes, self.start_error, self.signals = nodes, start_error, []
        self.assigned, self.answers, self.notices, self.forks, self.closed = (queue.Queue() for _ in range(5))
        self.started, self.data_tasks, self.data_outcomes = (queue.Queue() for _ in range(3))
        self.loans = queue.Queue()
        self.draining = {}  # each group has a node of its own, unless the cluster is shared
        self.groups = {}  # by the attempt's uid

    def poll(self):
        return Capacity(self.nodes, draining=dict(self.draining))

    def start_group(self, group, shape, keep_off):
        self.started.put(shape)
        node = "node" if self.driver.board else f"node-{group}"
        failed = self.start_error and GroupClosed(group, "it died", self.start_error)
        self.driver.events.put(failed or GroupReady(group, "cpu", "cpu", False, (node,)))

    def close_group(self, group, cause):
        self.closed.put(cause)
        self.driver.events.put(GroupClosed(group, cause))

    def assign(self, group, assignment):
        self.groups[assignment.attempt_id] = group
        self.assigned.put(assignment)

    def answer(self, group, answer):
        self.answers.put(answer)

    def notify(self, group, attempt_id, action):
        self.notices.put((attempt_id, action))

    def ask_for_forks(self, group, attempt_id, steps):
        self.forks.put((attempt_id, steps))

    def lend_cores(self, group, attempt_id, loan):
        self.loans.put((attempt_id, loan.cores))

    def ask_for_stacks(self, group, attempt_id):
        self.driver.events.put(Stacks(attempt_id, "\nRank 0:\n  its stack"))

    def run_data_task(self, task, show_progress):
        self.data_tasks.put(task)
        return self.data_outcomes.get(timeout=PATIENCE)

    # What the test does

    def take(self):
        return self.assigned.get(timeout=PATIENCE)

    def post(self, assignment, *messages):
        self.driver.events.put(Posted(assignment.attempt_id, list(messages)))

    def ask(self, assignment, step, loss):
        self.post(assignment, Reported(Report(assignment.id, step, step, {"loss": loss}, 0), waits=True))
        return self.answers.get(timeout=PATIENCE).action

    def complete(self, assignment, loss):
        self.post(assignment, Reported(Report(assignment.id, 1, 1, {"loss": loss}, 0)), AttemptEnded())

    def update(self, **keys):
        """As `sweep update` does. A key that is None is taken out."""
        return steering.update({key: x for key, x in (self.keys | keys).items() if x is not None})

    def states(self):
        """Of all trials, once the driver's loop has ended."""
        self.ended.result(PATIENCE)
        return [trial.state for trial in self.driver.journal.history.trials.values()]


@contextlib.contextmanager
def driving(folder, nodes=({"CPU": 2},), start_error=None, prepares_data=False, board=None, **keys):
    base = {"name": "s", "recipe": "function", "function": f"{FUNCTION}:main", "objective": {"minimize": "loss"}}
    keys = {key: x for key, x in {**base, "store": str(folder), "tracking": False, **keys}.items() if x is not None}
    cluster, (stage,) = ScriptedCluster(nodes, start_error), Chain(keys).stages
    cluster.keys = keys
    with contextlib.closing(Journal(SweepStore(keys["store"], "s"))) as journal:
        updates, begun = Updates(stage, journal, lambda _: named_sampler), resume(stage.spec, journal, named_sampler)
        cluster.driver = Driver(*begun, cluster.signals.__len__, time.monotonic(), updates=updates)
        cluster.driver.board = board
        if prepares_data:
            cluster.driver.data.run_task = cluster.run_data_task
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            cluster.ended = thread.submit(cluster.driver.run, cluster)
            try:
                yield cluster
            finally:
                cluster.signals += [2, 2]
