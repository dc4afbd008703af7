"""Runs the Tune loop, with a searcher and a scheduler that defer to the driver."""

import warnings
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from orchestrator.engine.trainable import LeasedTrial
from orchestrator.trial import Event

# Tune keeps every trial and walks over them all, so a long sweep is a series of Tune runs that overlap.
TRIALS_PER_RUN = 1000


class Dispatcher(Protocol):
    def lease(self, wait: bool) -> dict[str, Any] | None:
        """The config of the next Tune trial. With `wait`, None means that there will be no more."""

    def deliver(self, ticket: str, events: list[Event]) -> None: ...

    def hand_over(self) -> None:
        """This Tune run takes no more trials, so start another."""


class _Searcher(Searcher):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher, self.count = dispatcher, 0
        self.tickets: dict[str, str] = {}

    def suggest(self, trial_id: str) -> Any:
        if self.count == TRIALS_PER_RUN:
            self.dispatcher.hand_over()
            return Searcher.FINISHED
        idle = not self.tickets  # Tune would then sleep for a second between its calls
        config = self.dispatcher.lease(wait=idle)
        if config is None:
            return Searcher.FINISHED if idle else None
        self.count += 1
        self.tickets[trial_id] = config["ticket"]
        return config

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        ticket = self.tickets.pop(trial_id)
        lost = [{"kind": "end", "broken": True, "lost": "its Tune actor died"}]
        self.dispatcher.deliver(ticket, result["events"].take() if result and not error else lost)

    def save(self, checkpoint_path: str) -> None:
        """The ledger is what a sweep resumes from."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Scheduler(FIFOScheduler):
    """The verdict goes to the workers, which stop themselves. Tune's own STOP would be a kill."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        self.dispatcher.deliver(result["config/ticket"], result["events"].take())
        return str(self.CONTINUE)

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Pending trials start in order without this, and the default walks over every trial."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


def run_tune(dispatcher: Dispatcher, name: str, scratch: str) -> None:
    """Call in a thread: there Tune installs no signal handlers."""
    warnings.filterwarnings("ignore", module=r"ray\.")
    # On the driver's node, or these actors would keep a GPU node from scaling down.
    place = tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.0001}])
    tune.Tuner(
        tune.with_resources(LeasedTrial, place),
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(dispatcher),
            scheduler=_Scheduler(dispatcher),
            num_samples=-1,
            reuse_actors=True,
            trial_name_creator=lambda trial: trial.config["trial"],
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name=name, storage_path=scratch, verbose=0, checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False)
        ),
    ).fit()
