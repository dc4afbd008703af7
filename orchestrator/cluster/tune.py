"""Each trial is a Ray Tune trial too, with its params and reports. Tune follows the ledger, so nothing waits for it."""

import contextlib
import logging
import queue
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.result import AUTO_RESULT_KEYS, EPISODES_TOTAL, RESULT_DUPLICATE, TIMESTEPS_TOTAL
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import SearchAlgorithm

from orchestrator.cluster import hooks
from orchestrator.cluster.callbacks import PAUSED, RESULTS, SpecCallbacks
from orchestrator.cluster.hooks import patches
from orchestrator.core.errors import TrialError
from orchestrator.core.history import History
from orchestrator.core.records import Record, Report, Start, StateChange

log = logging.getLogger(__name__)
Result = dict[str, Any] | TrialError
# Tune would obey or overwrite a metric of such a name.
RESERVED = {"done", "should_checkpoint", "trial_id", PAUSED, *AUTO_RESULT_KEYS} - {EPISODES_TOTAL, TIMESTEPS_TOTAL}
LIVE_AFTER = 2.0  # seconds. A shorter attempt reaches Tune whole, which saves round trips and actors
MOST_UNSENT = 4  # results of one trial, where no callback waits for them
PATIENCE = 30.0  # at the end, for each further step of Tune's


class SweepTrial(tune.Trainable):
    """Its steps return what the trial's worker group has reported. It holds no CPU."""

    mailbox_name: str

    def setup(self, config: dict[str, Any]) -> None:
        self._mailbox = ray.get_actor(self.mailbox_name)
        self.reset_config(self.config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._pending = deque[Result](new_config.pop(RESULTS))
        return True

    def step(self) -> dict[str, Any]:
        self._pending = self._pending or deque(ray.get(self._mailbox.collect.remote(self.trial_name)))
        if isinstance(result := self._pending.popleft(), TrialError):
            raise result
        return result

    def train_buffered(self, *_: Any, **__: Any) -> list[dict[str, Any]]:
        """All that has arrived, in one round trip. An error is raised alone, or it would take the others with it."""
        results = [self.train()]
        while self._pending and not isinstance(self._pending[0], TrialError):
            results.append(self.train())
        return results


@dataclass(eq=False)
class _Feed:
    """One attempt's results, on their way to Tune's thread. One without a name stops a paused trial."""

    trial: str
    name: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    latest: dict[str, Any] = field(default_factory=dict)
    unsent: deque[Result] = field(default_factory=deque)
    since: float = field(default_factory=time.monotonic)
    ended: bool = False

    def take(self) -> list[Result]:
        taken = []
        with contextlib.suppress(IndexError):
            for _ in range(len(self.unsent)):
                taken.append(self.unsent.popleft())
        return taken


class TuneFollower(SearchAlgorithm):
    """Tune's source of trials. `follow` and `finish` are for the driver's thread, and all else runs on Tune's."""

    def __init__(self, history: History, mailbox: Any, callbacks: list[SpecCallbacks]) -> None:
        self._history, self._mailbox, self._callbacks = history, mailbox, callbacks
        self._open: dict[str, _Feed] = {}  # by trial, while its attempt runs
        self._new: queue.SimpleQueue[_Feed | None] = queue.SimpleQueue()
        self._waiting: deque[_Feed] = deque()
        self._running: dict[str, _Feed] = {}  # in Tune
        self._trials: dict[str, Trial] = {}  # those, and the paused ones
        self._actors, self._slots, self._ending, self.stepped = 1, 1, False, 0.0

    def follow(self, record: Record) -> None:
        if not isinstance(record, Start | Report | StateChange) or not self._thread.is_alive():
            return
        trial, feed = self._history.trials[record.id], self._open.get(record.id)
        if isinstance(record, Start):
            params = trial.changes[-1]["params"] if trial.changes else trial.params
            params = params | ({"seed": trial.seed} if self._history.runs[-1].seeds else {})
            self._open[trial.id] = _Feed(trial.id, f"{trial.id}.{trial.starts}", params, {"timestamp": record.time})
            self._slots = max(self._slots, len(self._open))
            self._new.put(self._open[trial.id])
        elif not feed:
            self._new.put(_Feed(trial.id, ended=True))
        elif isinstance(record, Report):
            metrics = {f"metrics/{key}" if key in RESERVED else key: value for key, value in record.metrics.items()}
            times = {"timestamp": record.time, "time_this_iter_s": record.time - feed.latest["timestamp"]}
            feed.latest = {"step": record.step, **metrics, "training_iteration": len(trial.reports), **times}
            feed.unsent.append(feed.latest)
            if len(feed.unsent) > MOST_UNSENT and not self._callbacks:  # Tune is slow, and itself keeps only the last
                with contextlib.suppress(IndexError):
                    feed.unsent.popleft()
        else:
            last = {**feed.latest, PAUSED: True} if record.state == "paused" else {RESULT_DUPLICATE: True}
            if "step" not in feed.latest and not self._callbacks and PAUSED not in last:
                last = {"done": True}  # Tune prints a line for a trial that ends without any result
            erred = self._callbacks and record.state in ("failed", "diverged")  # an error costs Tune an actor
            feed.unsent.append(TrialError(record.error) if erred else last)
            self._open.pop(trial.id).ended = True

    def start(self, name: str, scratch: str, node: str) -> None:
        """In a thread, where Tune installs no signal handlers. `node` is a resource that only the driver's node has."""
        trainable = type(SweepTrial.__name__, (SweepTrial,), {"mailbox_name": name})
        self._lean = hooks.LEAN_TRIAL.on and not self._callbacks
        self._trial_class = patches.lean_trial_class(trainable) if self._lean else Trial
        self._resources = tune.PlacementGroupFactory([{node: 0.0001}])  # an actor elsewhere would keep a GPU node up
        search = tune.TuneConfig(search_alg=self, scheduler=_Scheduler(self), num_samples=-1, reuse_actors=True)
        saving = tune.CheckpointConfig(checkpoint_at_end=False)
        options = tune.RunConfig(name, scratch, verbose=0, callbacks=self._callbacks, checkpoint_config=saving)

        def fit() -> None:
            try:
                warnings.filterwarnings("ignore", module=r"ray\.")
                tune.Tuner(trainable, tune_config=search, run_config=options).fit()
            except Exception as error:
                log.debug("Tune failed.", exc_info=True)
                log.warning(f"Tune has stopped, and the sweep goes on without it: {str(error).strip()[-300:]}")

        self._thread = threading.Thread(target=fit, name="tune", daemon=True)
        self._thread.start()

    def finish(self, hurry: Callable[[], bool]) -> None:
        self._new.put(None)
        self.stepped, say_at = time.monotonic(), time.monotonic() + 2 * LIVE_AFTER
        while self._thread.is_alive() and not hurry():
            self._thread.join(0.1)
            if time.monotonic() > say_at:
                say_at += PATIENCE
                log.info("Waiting for Tune and its callbacks to take the last results.")
            if time.monotonic() - self.stepped > PATIENCE:
                return log.warning(f"Tune has not moved for {PATIENCE:g} s, so its callbacks miss the last results.")
        return None

    def add_configurations(self, experiments: Any) -> None:
        self._experiment = experiments[0].spec

    def next_trial(self) -> Trial | None:
        self._catch_up()
        if not self._waiting or self._waiting[0].trial in self._trials or not (feed := self._admit()):
            return None
        self._trials[feed.trial] = self._trial_class(
            self._experiment["run"],
            config={**feed.params, RESULTS: feed.take()},
            evaluated_params=feed.params,
            trial_id=feed.trial,
            storage=self._experiment["storage"],
            placement_group_factory=self._resources,
            trial_name_creator=lambda _: feed.name,
            trial_dirname_creator=lambda _: feed.trial,
        )
        return self._trials[feed.trial]

    def _catch_up(self) -> None:
        """With nothing to do this waits, since Tune would sleep for a second at a time."""
        if results := [(feed.name, feed.take()) for feed in self._running.values() if feed.unsent]:
            ray.get(self._mailbox.publish.remote(results))
        while True:
            while self._new.qsize() or not (self._running or self._waiting or self._ending):
                self._waiting += filter(None, [feed := self._new.get()])
                self._ending |= feed is None
            while self._waiting and not self._waiting[0].name and self._waiting[0].trial not in self._trials:
                self._waiting.popleft()  # it was paused in an earlier run
            if self._ending and not (self._waiting or self._running):
                self._waiting += (_Feed(name, ended=True) for name in self._trials)
                if not self._waiting:
                    return self.set_finished()
            if self._running or (self._waiting and self._is_due(self._waiting[0])):
                return None
            time.sleep(0.05)

    def _is_due(self, feed: _Feed) -> bool:
        """The first goes at once, so that its actor starts while it runs.

        So does one beside others: Tune keeps one idle actor, so each that waited would cost a new process.
        """
        return feed.ended or not self.stepped or bool(self._running) or time.monotonic() - feed.since > LIVE_AFTER

    def _admit(self) -> _Feed | None:
        """The next attempt, if an actor is free for it or worth starting."""
        feed, busy = self._waiting[0], len(self._running)
        lasting = time.monotonic() - feed.since > LIVE_AFTER and busy < self._slots
        if not self._is_due(feed) or (busy >= self._actors and not lasting):
            return None
        self._running[feed.trial], self._actors = self._waiting.popleft(), max(self._actors, busy + 1)
        self.stepped = time.monotonic()
        return feed

    def resume_or_stop(self, controller: Any) -> Trial | None:
        if self._lean:
            patches.forget_finished(controller)
        while self._waiting and (trial := self._trials.get(self._waiting[0].trial)) and trial.status == Trial.PAUSED:
            if self._waiting[0].name:
                if feed := self._admit():
                    trial.config = {**feed.params, RESULTS: feed.take()}
                    trial.evaluated_params, trial.custom_trial_name = feed.params, feed.name
                return trial if feed else None
            self._waiting.popleft()
            controller.stop_trial(trial)
        return None

    def release(self, name: str, actor_lives: bool = True) -> None:
        self.stepped = time.monotonic()
        if self._running.pop(name, None):  # Tune keeps one idle actor
            self._actors = max(min(self._actors - (not actor_lives), len(self._running) + 1), 1)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.release(trial_id, actor_lives=not error)
        self._trials.pop(trial_id).config.pop(RESULTS, None)

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Scheduler(FIFOScheduler):
    def __init__(self, follower: TuneFollower) -> None:
        super().__init__()
        self._follower = follower

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        self._follower.stepped = time.monotonic()
        if not result.get(PAUSED):
            return str(self.CONTINUE)
        self._follower.release(trial.trial_id)
        tune_controller.pause_trial(trial, should_checkpoint=False)
        return str(self.NOOP)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        return self._follower.resume_or_stop(tune_controller)

    def __getstate__(self) -> dict[str, Any]:
        return {}
