"""Runs the evaluators of `train.evaluators`, each at its own interval."""

from orchestrator.training.durations import RunLength, is_due
from orchestrator.training.evaluators.language_model import LanguageModelEvaluator
from orchestrator.training.evaluators.multiple_choice import MultipleChoiceEvaluator
from orchestrator.training.protocols import EvaluationContext
from orchestrator.training.sections.train import Train
from orchestrator.training.task import LanguageTask, Task


class Evaluators:
    """All of a trial's evaluators. There are none if `train.eval_every` is `never`."""

    def __init__(self, options: Train, task: Task, run_length: RunLength) -> None:
        self._task = task
        self._options = options.evaluators if options.eval_every != "never" else {}
        self._own_intervals: dict[str, int | None] = {}  # in steps, for those that set `every`
        self._loaded: dict[str, LanguageModelEvaluator | MultipleChoiceEvaluator] = {}
        for name, evaluator_options in self._options.items():
            if evaluator_options.every:
                self._own_intervals[name] = run_length.every(evaluator_options.every)
            if not evaluator_options.lazy:  # so that a fault in its data costs no training
                self._load(name)

    def is_any_due(self, step: int) -> bool:
        """Tell whether an evaluator with an interval of its own is due after this step."""
        return any(is_due(step, every) for every in self._own_intervals.values())

    def run(self, trainer: EvaluationContext, validating: bool, last: bool) -> dict[str, float]:
        """Run the evaluators that are due, and return their metrics as `eval/NAME/...`.

        `validating` says that the recipe's own validation runs at this step, which makes each evaluator without an
        interval of its own due. `last` says that this is the trial's last report, at which all are due.
        """
        metrics: dict[str, float] = {}
        for name in self._options:
            has_own_interval = name in self._own_intervals
            is_scheduled = is_due(trainer.step, self._own_intervals[name]) if has_own_interval else validating
            if is_scheduled or last:
                for metric, value in self._load(name).run(trainer).items():
                    metrics[f"eval/{name}/{metric}"] = value
        return metrics

    def _load(self, name: str) -> LanguageModelEvaluator | MultipleChoiceEvaluator:
        """Return an evaluator, which reads and tokenizes its data when it is first asked for."""
        if name not in self._loaded:
            assert isinstance(self._task, LanguageTask)  # the spec's checks refuse evaluators for other recipes
            options = self._options[name]
            evaluator_class = LanguageModelEvaluator if options.type == "lm" else MultipleChoiceEvaluator
            self._loaded[name] = evaluator_class(options, self._task)
        return self._loaded[name]
