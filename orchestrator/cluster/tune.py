"""Shows each trial to Ray Tune, with its params and reports. Tune follows the ledger, so nothing waits for it.

Tune trains nothing here. An attempt is one stretch of a trial's running, up to its end or a pause, and a feed holds one
attempt's results. A Tune trial replays its feeds through an actor, which counts as running until the feed is used up.
"""

import logging
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray
from ray import tune
from ray.actor import ActorHandle
from ray.tune.experiment import Experiment, Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import SearchAlgorithm

from orchestrator.cluster import hooks
from orchestrator.cluster.callbacks import SpecCallbacks
from orchestrator.cluster.hooks import patches
from orchestrator.cluster.tune_feeds import Feed, FeedWriter
from orchestrator.cluster.tune_trainable import PAUSED_KEY, RESULTS_KEY, SweepTrial
from orchestrator.core.history import History
from orchestrator.core.records import Record

if TYPE_CHECKING:
    from ray.tune.execution.tune_controller import TuneController

log = logging.getLogger(__name__)

# An attempt goes to Tune while it still runs once it is this many seconds old. A shorter one may go with all its
# results at once, which saves round trips and actors.
LIVE_AFTER = 2.0
STALL_TIMEOUT = 30.0  # seconds for which the sweep's end waits for each further step of Tune's
IDLE_POLL_INTERVAL = 0.05
NODE_SHARE = 0.0001  # the least amount of a resource that Ray can reserve


class TuneFollower(SearchAlgorithm):
    """Tune's source of trials, which gives it one for each trial that the driver starts.

    `start`, `follow` and `finish` are for the driver's thread. All else runs on Tune's.
    """

    def __init__(self, history: History, mailbox: ActorHandle, callbacks: list[SpecCallbacks]) -> None:
        self._mailbox = mailbox
        self._callbacks = callbacks
        self._feeds = FeedWriter(history, has_callbacks=bool(callbacks))
        self._waiting: deque[Feed] = deque()  # Tune has not begun these yet
        self._running: dict[str, Feed] = {}  # those that Tune is running, by trial
        self._tune_trials: dict[str, Trial] = {}  # the running ones and the paused ones
        self._actor_count = 1  # how many actors Tune is thought to have
        self._sweep_has_ended = False
        self._last_progress = 0.0  # when Tune last moved, or 0 before its first trial

    # Called by the driver

    def start(self, name: str, scratch: str, node_resource: str) -> None:
        """Start Tune on a thread, where it installs no signal handlers.

        Args:
            name: The name of the mailbox actor, which Tune's experiment takes too.
            scratch: A folder for Tune's own files.
            node_resource: A resource that only the driver's node has, so that Tune's actors run on that node. An actor
                elsewhere would keep an autoscaler from removing a GPU node.
        """
        trainable = type(SweepTrial.__name__, (SweepTrial,), {"mailbox_name": name})
        self._uses_lean_trials = hooks.LEAN_TRIAL.on and not self._callbacks
        self._trial_class = patches.lean_trial_class(trainable) if self._uses_lean_trials else Trial
        self._resources = tune.PlacementGroupFactory([{node_resource: NODE_SHARE}])
        tune_config = tune.TuneConfig(search_alg=self, scheduler=_Scheduler(self), num_samples=-1, reuse_actors=True)
        run_config = tune.RunConfig(
            name=name,
            storage_path=scratch,
            verbose=0,
            callbacks=self._callbacks,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        )

        def fit() -> None:
            try:
                warnings.filterwarnings("ignore", module=r"ray\.")
                tune.Tuner(trainable, tune_config=tune_config, run_config=run_config).fit()
            except Exception as error:
                log.debug("Tune failed.", exc_info=True)
                log.warning(f"Tune has stopped, and the sweep goes on without it: {str(error).strip()[-300:]}")

        self._thread = threading.Thread(target=fit, name="tune", daemon=True)
        self._thread.start()

    def follow(self, record: Record) -> None:
        """Pass a new record of the ledger on to Tune, unless Tune has stopped."""
        if self._thread.is_alive():
            self._feeds.follow(record)

    def finish(self, hurry: Callable[[], bool]) -> None:
        """Tell Tune that the sweep has ended, and wait until it has taken the last results.

        The wait also ends when Tune makes no progress for STALL_TIMEOUT seconds, or when `hurry` returns True.
        """
        self._feeds.new_feeds.put(None)
        self.note_progress()
        next_message_time = time.monotonic() + 2 * LIVE_AFTER
        while self._thread.is_alive() and not hurry():
            self._thread.join(0.1)
            if time.monotonic() > next_message_time:
                next_message_time += STALL_TIMEOUT
                log.info("Waiting for Tune and its callbacks to take the last results.")
            if time.monotonic() - self._last_progress > STALL_TIMEOUT:
                log.warning(f"Tune has not moved for {STALL_TIMEOUT:g} s, so its callbacks miss the last results.")
                break
        if self._thread.is_alive():
            self._abandon()

    def _abandon(self) -> None:
        """Keep Tune's thread, which will outlive the connection, from starting another Ray or logging its errors."""
        patches.forbid_auto_start()
        thread_id = self._thread.ident
        logging.getLogger("ray.tune.execution.tune_controller").addFilter(lambda record: record.thread != thread_id)

    # Called by Tune

    def add_configurations(self, experiments: list[Experiment]) -> None:
        self._experiment = experiments[0].spec

    def next_trial(self) -> Trial | None:
        """Return a new Tune trial for the first waiting feed, or None if there is none to make now.

        Tune calls this in its loop, so it also sends out the running attempts' results, and blocks while Tune has
        nothing to do. A feed of a trial that Tune already has is left to `resume_or_stop`.
        """
        self._publish_results()
        self._wait_for_work()
        if not self._waiting or self._waiting[0].trial_id in self._tune_trials:
            return None
        feed = self._admit_next()
        if not feed:
            return None
        trial = self._trial_class(
            self._experiment["run"],
            config={**feed.params, RESULTS_KEY: feed.take_unsent()},
            evaluated_params=feed.params,
            trial_id=feed.trial_id,
            storage=self._experiment["storage"],
            placement_group_factory=self._resources,
            trial_name_creator=lambda _: feed.attempt_name,
            trial_dirname_creator=lambda _: feed.trial_id,
        )
        self._tune_trials[feed.trial_id] = trial
        return trial

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self.release_actor(trial_id, actor_died=error)
        trial = self._tune_trials.pop(trial_id)
        trial.config.pop(RESULTS_KEY, None)

    def __getstate__(self) -> dict[str, object]:
        return {}  # Tune pickles its search algorithm, but a sweep resumes from the ledger

    # Called by the scheduler

    def note_progress(self) -> None:
        """Note that Tune has just moved."""
        self._last_progress = time.monotonic()

    def resume_or_stop(self, controller: "TuneController") -> Trial | None:
        """Return the paused Tune trial that the first waiting feed resumes, or None if there is none to resume now.

        Stop requests for paused trials at the front of the line are carried out first.
        """
        if self._uses_lean_trials:
            patches.forget_finished(controller)
        while self._waiting:
            trial = self._tune_trials.get(self._waiting[0].trial_id)
            if not trial or trial.status != Trial.PAUSED:
                return None
            if not self._waiting[0].is_stop_request:
                return self._resume(trial)
            self._waiting.popleft()
            controller.stop_trial(trial)
        return None

    def release_actor(self, trial_id: str, actor_died: bool = False) -> None:
        """Note that a Tune trial has paused or ended, and update the estimate of how many actors Tune still has."""
        self.note_progress()
        if not self._running.pop(trial_id, None):
            return
        survivors = self._actor_count - 1 if actor_died else self._actor_count
        most_kept = len(self._running) + 1  # Tune keeps one idle actor
        self._actor_count = max(min(survivors, most_kept), 1)

    def _resume(self, trial: Trial) -> Trial | None:
        """Give a paused Tune trial the next waiting attempt, and return it. Return None if that has to wait."""
        feed = self._admit_next()
        if not feed:
            return None
        trial.config = {**feed.params, RESULTS_KEY: feed.take_unsent()}
        trial.evaluated_params = feed.params
        trial.custom_trial_name = feed.attempt_name
        return trial

    def _publish_results(self) -> None:
        """Put the running attempts' new results into the mailbox, from which their actors collect them."""
        results = [(feed.attempt_name, feed.take_unsent()) for feed in self._running.values() if feed.unsent]
        if results:
            ray.get(self._mailbox.publish.remote(results))

    def _wait_for_work(self) -> None:
        """Block until Tune has a trial to run, or until the sweep is over and Tune has been told to finish.

        The waiting is done here, because an idle Tune would sleep for a second at a time. After the sweep's end, the
        trials that Tune still holds are paused ones, and each gets a stop request.
        """
        while True:
            self._receive_feeds()
            if self._sweep_has_ended and not self._waiting and not self._running:
                if not self._tune_trials:
                    self.set_finished()
                    return
                self._waiting.extend(Feed.stop_request(trial_id) for trial_id in self._tune_trials)
            if self._running or (self._waiting and self._is_due(self._waiting[0])):
                return
            time.sleep(IDLE_POLL_INTERVAL)

    def _receive_feeds(self) -> None:
        """Move the driver's new feeds into the waiting line. If there is nothing else to do, block until one comes."""
        new_feeds = self._feeds.new_feeds
        while new_feeds.qsize() or not (self._running or self._waiting or self._sweep_has_ended):
            feed = new_feeds.get()
            if feed is None:
                self._sweep_has_ended = True
            else:
                self._waiting.append(feed)
        # A trial that was paused in an earlier run is unknown to Tune, so there is nothing to stop.
        while self._waiting and self._waiting[0].is_stop_request and self._waiting[0].trial_id not in self._tune_trials:
            self._waiting.popleft()

    def _is_due(self, feed: Feed) -> bool:
        """Tell whether an attempt should go to Tune now, rather than be held back in case it ends within LIVE_AFTER.

        The sweep's first attempt goes at once, so that Tune's actor starts while it runs. An attempt also goes at once
        while Tune is running others: Tune keeps only one idle actor, so holding attempts back would cost new processes.
        """
        is_first = not self._last_progress
        return feed.has_ended or is_first or bool(self._running) or feed.age > LIVE_AFTER

    def _admit_next(self) -> Feed | None:
        """Mark the first waiting feed as running and return it, or return None if it must wait.

        The feed must be due, and needs an actor. If none is free, a new one is worth starting only for a feed older
        than LIVE_AFTER, and only up to the most attempts that the sweep has run at once.
        """
        feed = self._waiting[0]
        busy_actors = len(self._running)
        has_free_actor = busy_actors < self._actor_count
        is_worth_new_actor = feed.age > LIVE_AFTER and busy_actors < self._feeds.peak_attempts
        if not self._is_due(feed) or not (has_free_actor or is_worth_new_actor):
            return None
        self._running[feed.trial_id] = self._waiting.popleft()
        self._actor_count = max(self._actor_count, busy_actors + 1)
        self.note_progress()
        return feed


class _Scheduler(FIFOScheduler):
    """Pauses, resumes and stops Tune's trials as the ledger says. It decides nothing itself."""

    def __init__(self, follower: TuneFollower) -> None:
        super().__init__()
        self._follower = follower

    def on_trial_result(self, tune_controller: "TuneController", trial: Trial, result: dict[str, Any]) -> str:
        self._follower.note_progress()
        if not result.get(PAUSED_KEY):
            return str(self.CONTINUE)
        self._follower.release_actor(trial.trial_id)
        tune_controller.pause_trial(trial, should_checkpoint=False)
        return str(self.NOOP)

    def choose_trial_to_run(self, tune_controller: "TuneController") -> Trial | None:
        return self._follower.resume_or_stop(tune_controller)

    def __getstate__(self) -> dict[str, object]:
        return {}  # Tune pickles its scheduler, but a sweep resumes from the ledger
