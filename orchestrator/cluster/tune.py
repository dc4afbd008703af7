"""Each trial is a Ray Tune trial too, with its params and reports. Tune follows the ledger, so nothing waits for it."""

import logging
import queue
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.result import RESULT_DUPLICATE
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import SearchAlgorithm

from orchestrator.cluster import hooks
from orchestrator.cluster.callbacks import PAUSED, SpecCallbacks
from orchestrator.cluster.hooks import patches
from orchestrator.core.errors import TrialError
from orchestrator.core.history import History
from orchestrator.core.records import Record, Report, Start, StateChange

log = logging.getLogger(__name__)
Result = dict[str, Any] | TrialError
COMMANDS = ("done", "should_checkpoint", PAUSED)  # Tune would obey a metric of such a name
OWN_ACTOR_AFTER = 1.0  # seconds. Shorter attempts take turns on the actors that there are
BATCH = 0.05  # seconds for which an idle Tune lets records gather
PATIENCE = 30.0  # at the end, for each further step of Tune's


class SweepTrial(tune.Trainable):
    """Its steps return what the trial's worker group has reported. It holds no CPU."""

    mailbox_name: str

    def setup(self, config: dict[str, Any]) -> None:
        self._mailbox, self._pending = ray.get_actor(self.mailbox_name), deque[Result]()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._pending.clear()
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


@dataclass
class _Turn:
    """An attempt to start, or with no `name` a paused trial to stop."""

    trial: str
    name: str = ""
    config: dict[str, Any] | None = None
    since: float = 0.0
    slot: int = 0


class TuneFollower:
    """`follow` and `finish` are for the driver's thread, and all else runs on Tune's."""

    def __init__(self, history: History, seeds: bool, mailbox: Any, callbacks: SpecCallbacks) -> None:
        self.history, self.seeds, self.mailbox, self.callbacks = history, seeds, mailbox, callbacks
        self._news: queue.SimpleQueue[_Turn | tuple[str, Result] | None] = queue.SimpleQueue()
        self._attempts: dict[str, tuple[str, dict[str, Any]]] = {}  # each running trial's name and latest result
        self._turns: deque[_Turn] = deque()
        self._trials: dict[str, Trial] = {}  # those that run or are paused
        self._running, self._slots, self._spare_actor, self._ending = 0, 0, False, False
        self.stepped = time.monotonic()

    def follow(self, record: Record) -> None:
        if not self._thread.is_alive() or not isinstance(record, Start | Report | StateChange):
            return
        trial = self.history.trials[record.id]
        if isinstance(record, Start):
            params = trial.changes[-1]["params"] if trial.changes else trial.params
            config = params | ({"seed": trial.seed} if self.seeds else {})
            self._attempts[trial.id] = (name := f"{trial.id}.{trial.starts}"), {"timestamp": record.time}
            self._news.put(_Turn(trial.id, name, config, time.monotonic(), record.slot))
        elif isinstance(record, Report):
            name, before = self._attempts[trial.id]
            result = {f"metrics/{key}" if key in COMMANDS else key: value for key, value in record.metrics.items()}
            result = {"step": record.step, **result, "training_iteration": len(trial.reports)}
            result |= {"timestamp": record.time, "time_this_iter_s": record.time - before["timestamp"]}
            self._attempts[trial.id] = name, result
            self._news.put((name, result))
        elif trial.id in self._attempts:
            name, last = self._attempts.pop(trial.id)
            ending = {**last, PAUSED: True} if record.state == "paused" else {RESULT_DUPLICATE: True}
            self._news.put((name, TrialError(record.error) if record.state in ("failed", "diverged") else ending))
        else:
            self._news.put(_Turn(trial.id))

    def finish(self, hurry: Callable[[], bool]) -> None:
        self._news.put(None)
        self.stepped = time.monotonic()
        while self._thread.is_alive() and not hurry():
            self._thread.join(0.1)
            if time.monotonic() - self.stepped > PATIENCE:
                return log.warning(f"Tune has not moved for {PATIENCE:g} s, so its callbacks miss the last results.")
        return None

    def start(self, name: str, scratch: str, node: str) -> None:
        """In a thread, where Tune installs no signal handlers. `node` is a resource that only the driver's node has."""
        trainable = type(SweepTrial.__name__, (SweepTrial,), {"mailbox_name": name})
        self._trial_class = (
            patches.lean_trial_class(trainable) if hooks.LEAN_TRIAL.on and not self.callbacks.any else Trial
        )
        self._resources = tune.PlacementGroupFactory([{node: 0.0001}])  # an actor elsewhere would keep a GPU node up
        search = tune.TuneConfig(
            search_alg=_Search(self), scheduler=_Scheduler(self), num_samples=-1, reuse_actors=True
        )
        saving = tune.CheckpointConfig(checkpoint_at_end=False)
        options = tune.RunConfig(name, scratch, verbose=0, callbacks=[self.callbacks], checkpoint_config=saving)

        def fit() -> None:
            try:
                warnings.filterwarnings("ignore", module=r"ray\.")
                tune.Tuner(trainable, tune_config=search, run_config=options).fit()
            except Exception as error:
                log.debug("Tune failed.", exc_info=True)
                log.warning(f"Tune has stopped, and the sweep goes on without it: {str(error).strip()[-300:]}")

        self._thread = threading.Thread(target=fit, name="tune", daemon=True)
        self._thread.start()

    def read_news(self) -> bool:
        """False when all is done. With nothing to do it waits, since Tune would sleep for a second at a time."""
        news = []
        if not (self._running or self._turns or self._ending):
            news.append(self._news.get())
            time.sleep(BATCH if news[0] else 0)
        news += [self._news.get() for _ in range(self._news.qsize())]
        self._turns += [item for item in news if isinstance(item, _Turn)]
        self._ending |= None in news
        if results := [item for item in news if isinstance(item, tuple)]:
            ray.get(self.mailbox.publish.remote(results))
        if self._ending and not (self._turns or self._running):
            self._turns += map(_Turn, self._trials)
        return bool(self._turns or self._running or not self._ending)

    def _take_turn(self) -> _Turn | None:
        turn = self._turns[0]
        self._slots = max(self._slots, turn.slot + 1)
        lasting = time.monotonic() - turn.since > OWN_ACTOR_AFTER and self._running < self._slots
        if self._running and not (self._spare_actor or lasting):
            return None
        self._running, self._spare_actor = self._running + 1, False
        return self._turns.popleft()

    def new_trial(self, experiment: dict[str, Any]) -> Trial | None:
        while self._turns and not self._turns[0].name and self._turns[0].trial not in self._trials:
            self._turns.popleft()  # it has not run in this run
        if not self._turns or self._turns[0].trial in self._trials or not (turn := self._take_turn()):
            return None
        self._trials[turn.trial] = self._trial_class(
            experiment["run"],
            config=turn.config,
            evaluated_params=turn.config,
            trial_id=turn.trial,
            storage=experiment["storage"],
            placement_group_factory=self._resources,
            trial_name_creator=lambda _: turn.name,
            trial_dirname_creator=lambda _: turn.trial,
        )
        return self._trials[turn.trial]

    def resumed_trial(self, controller: Any) -> Trial | None:
        while self._turns and (trial := self._trials.get(self._turns[0].trial)) and trial.status == Trial.PAUSED:
            if not self._turns[0].name:
                self._turns.popleft()
                controller.stop_trial(trial)
            elif turn := self._take_turn():
                trial.config, trial.evaluated_params, trial.custom_trial_name = turn.config, turn.config, turn.name
                return trial
            else:
                break
        return None

    def left_actor(self, trial: Trial, paused: bool = False, error: bool = False) -> None:
        self.stepped = time.monotonic()
        if trial.status != Trial.PAUSED:
            self._running, self._spare_actor = self._running - 1, self._spare_actor or not error
        if not paused:
            del self._trials[trial.trial_id]


class _Search(SearchAlgorithm):
    def __init__(self, follower: TuneFollower) -> None:
        self.follower = follower

    def add_configurations(self, experiments: Any) -> None:
        self.experiment = experiments[0].spec

    def next_trial(self) -> Trial | None:
        if not self.follower.read_news():
            self.set_finished()
        return self.follower.new_trial(self.experiment)

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Scheduler(FIFOScheduler):
    def __init__(self, follower: TuneFollower) -> None:
        super().__init__()
        self.follower = follower

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        self.follower.stepped = time.monotonic()
        if not result.get(PAUSED):
            return str(self.CONTINUE)
        self.follower.left_actor(trial, paused=True)
        tune_controller.pause_trial(trial, should_checkpoint=False)
        return str(self.NOOP)

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Any = None) -> None:
        self.follower.left_actor(trial)

    on_trial_remove = on_trial_complete

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        self.follower.left_actor(trial, error=True)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        return self.follower.resumed_trial(tune_controller)

    def __getstate__(self) -> dict[str, Any]:
        return {}
