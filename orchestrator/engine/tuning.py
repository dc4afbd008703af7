"""Runs the Tune loop, with a search and a scheduler that defer to the driver."""

import warnings
from typing import Any, Protocol

from ray import tune
from ray.tune.experiment import Experiment, Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import SearchAlgorithm

from orchestrator.engine.trainable import LeasedTrial
from orchestrator.trial import Event


class Dispatcher(Protocol):
    def lease(self, wait: bool) -> dict[str, Any] | None:
        """The config of the next Tune trial. With `wait`, None means that there will be no more."""

    def deliver(self, ticket: str, events: list[Event]) -> None: ...


class _Trial(Trial):
    """Without what Tune spends on each trial for nothing here: five round trips, a folder and a snapshot."""

    def __init__(self, config: dict[str, Any], experiment: Experiment) -> None:
        super().__init__(
            experiment.spec["run"],
            stub=True,  # the class is not looked up in the cluster's registry
            config=config,
            trial_id=config["ticket"],
            storage=experiment.spec["storage"],
        )
        self.custom_trial_name = config["trial"]
        self.relative_logdir = self.storage.trial_dir_name = "trials"

    def get_json_state(self) -> tuple[str, str]:
        return "{}", "{}"  # the ledger is what a sweep resumes from

    def get_trainable_cls(self) -> type[LeasedTrial]:
        return LeasedTrial

    def set_ray_actor(self, ray_actor: Any) -> None:
        self.temporary_state.ray_actor = ray_actor


class _Search(SearchAlgorithm):
    """Tune's wrapper for a plain Searcher would pass each trial through JSON and argparse."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self.running = dispatcher, 0

    def add_configurations(self, experiments: Any) -> None:
        (self.experiment,) = experiments

    def next_trial(self) -> Trial | None:
        if self.is_finished():
            return None
        idle = not self.running  # Tune would then sleep for a second between its calls
        config = self.dispatcher.lease(wait=idle)
        if config is None:
            if idle:
                self.set_finished()
            return None
        self.running += 1
        return _Trial(config, self.experiment)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.running -= 1
        lost = [{"kind": "end", "broken": True, "lost": "its Tune actor died"}]
        self.dispatcher.deliver(trial_id, result["events"].take() if result and not error else lost)

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Scheduler(FIFOScheduler):
    """The verdict goes to the workers, which stop themselves. Tune's own STOP would be a kill."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        self.dispatcher.deliver(trial.trial_id, result["events"].take())
        return str(self.CONTINUE)

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Pending trials start in order without this, and the default walks over every trial."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Forget(tune.Callback):
    """Tune keeps every trial to the end, with a window of each of its metrics."""

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        trial.run_metadata.metric_analysis, trial.run_metadata.metric_n_steps = {}, {}


def run_tune(dispatcher: Dispatcher, name: str, scratch: str) -> None:
    """Call in a thread: there Tune installs no signal handlers."""
    warnings.filterwarnings("ignore", module=r"ray\.")
    tune.Tuner(
        LeasedTrial,
        tune_config=tune.TuneConfig(
            search_alg=_Search(dispatcher), scheduler=_Scheduler(dispatcher), num_samples=-1, reuse_actors=True
        ),
        run_config=tune.RunConfig(
            name=name,
            storage_path=scratch,
            verbose=0,
            callbacks=[_Forget()],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
