"""Defines the actor behind each Tune trial. It trains nothing, and hands Tune what a worker group has reported."""

from collections import deque
from typing import Any

import ray
from ray import tune

from orchestrator.core.errors import TrialError

TuneResult = dict[str, Any] | TrialError  # an error is raised in the actor, which fails the Tune trial
PAUSED_KEY = "sweep_paused"  # marks the result that pauses a Tune trial. It repeats the last, so callbacks skip it
RESULTS_KEY = "sweep_results"  # under this key of its config, an attempt's results so far travel to its actor


class SweepTrial(tune.Trainable):
    """A Trainable that replays one attempt's results, one for each step, and reserves no CPU.

    The results that existed when Tune began the attempt come in the config. Later ones come from the mailbox actor.
    """

    mailbox_name: str  # a subclass for each sweep sets this

    def setup(self, config: dict[str, Any]) -> None:
        self._mailbox = ray.get_actor(self.mailbox_name)
        self.reset_config(self.config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._pending: deque[TuneResult] = deque(new_config.pop(RESULTS_KEY))
        return True

    def step(self) -> dict[str, Any]:
        if not self._pending:
            self._pending = deque(ray.get(self._mailbox.collect.remote(self.trial_name)))
        result = self._pending.popleft()
        if isinstance(result, TrialError):
            raise result
        return result

    def train_buffered(self, *_: object, **__: object) -> list[dict[str, Any]]:
        """Return all results that have arrived, in one round trip.

        An error that follows them is left for the next call, since raising it now would lose those results.
        """
        results = [self.train()]
        while self._pending and not isinstance(self._pending[0], TrialError):
            results.append(self.train())
        return results
