"""Defines the Optuna trial that an objective is given."""

import warnings
from collections.abc import Mapping, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalChoiceType
from optuna.study import StudyDirection

from orchestrator.core.errors import UnusableParam
from orchestrator.recipes.function.optuna.progress import Progress
from orchestrator.recipes.function.optuna.values import suggested_value
from orchestrator.trial.trial import Trial


class _SoleTrialStudy(optuna.Study):
    """A study in memory that has the sweep's name and directions, and only the running trial."""

    def stop(self) -> None:
        warnings.warn("study.stop() does not end a sweep. See objective.target and limits.", stacklevel=2)


class SweepTrial(optuna.Trial):
    """Optuna's own trial, with its values from the spec, and its pruning left to the sweep's scheduler.

    Attributes:
        unusable_param: The error that a suggestion has raised, which counts even if the objective has caught it.
    """

    def __init__(self, trial: Trial, params: Mapping[str, object], progress: Progress) -> None:
        context = trial.context
        # With several ranks, Lightning's pruning callback insists on a database.
        storage = optuna.storages.get_storage("sqlite:///:memory:" if trial.world_size > 1 else None)
        directions = [
            StudyDirection.MINIMIZE if sign > 0 else StudyDirection.MAXIMIZE for sign in context.judging.signs
        ]
        study_id = storage.create_new_study(directions, context.storage.sweep)
        sampler = optuna.samplers.RandomSampler(seed=0)
        study = _SoleTrialStudy(context.storage.sweep, storage, sampler=sampler, pruner=optuna.pruners.NopPruner())
        super().__init__(study, storage.create_new_trial(study_id))
        self.unusable_param: UnusableParam | None = None
        self._number = context.number
        self._spec_params = params
        self._progress: Progress | None = progress

    def __getstate__(self) -> dict[str, object]:
        """Leave the link to the driver out of a pickle, such as a checkpoint's. That copy reports nothing."""
        return vars(self) | {"_progress": None}

    def __deepcopy__(self, memo: dict[int, object]) -> "SweepTrial":
        """Return the trial itself, so that a copy of a callback, as scikit-learn makes, still reports."""
        return self

    @property
    def number(self) -> int:
        return self._number

    @property
    def attributes(self) -> Mapping[str, object]:
        """The user attributes themselves. `user_attrs` gives a deep copy, which a model or a tensor may not allow."""
        return self._cached_frozen_trial.user_attrs

    def suggest_categorical(self, name: str, choices: Sequence[CategoricalChoiceType]) -> CategoricalChoiceType:  # type: ignore[override]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Choices for a categorical distribution")  # they are about its storage
            return super().suggest_categorical(name, choices)

    def suggest_int(self, name: str, low: int, high: int, step: int = 1, log: bool = False) -> int:
        distribution = optuna.distributions.IntDistribution(low, high, log=log, step=step)
        return self._suggest(name, distribution)  # type: ignore[return-value]

    def _suggest(self, name: str, distribution: BaseDistribution) -> object:
        """Return the spec's value. All of Optuna's `suggest_*` methods end here."""
        frozen = self._cached_frozen_trial
        if name not in frozen.params:
            try:
                frozen.params[name] = suggested_value(self._spec_params, name, distribution)
            except UnusableParam as error:
                self.unusable_param = UnusableParam(str(error))  # without the traceback, which holds the model
                raise
            frozen.distributions[name] = distribution
        return frozen.params[name]

    def report(self, value: float, step: int) -> None:
        super().report(value, step)  # which checks both
        if self._progress:
            self._progress.report(float(value), int(step))

    def should_prune(self) -> bool:
        return self._progress is not None and self._progress.should_prune()
