"""Checks the keys that shape a sweep's answer: its evaluations, constraints, folds and blocks."""

from collections.abc import Iterator

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.evaluation import TEST, WEIGHTS_PLACEHOLDER
from orchestrator.core.scoring.objective import constraints_of, deciding_metrics
from orchestrator.core.scoring.target import has_target
from orchestrator.spec.axes import Grid, Variants
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import Notice
from orchestrator.spec.validation import Context

MAX_CELLS_CHECKED = 100  # for their evaluations. A mistake that only a later cell has fails that evaluation


class AnswerChecker:
    """Checks a spec whose cells are planned. Mistakes go to its document's `problems`."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._settings = spec.settings
        self._context = Context(settings=spec.document.settings, fallback=spec.document.origin)

    def run(self) -> list[Notice]:
        """Fill in the spec's `has_test` and `programs`, and return the warnings and blockers of its evaluations."""
        notices = list(self._build_evaluations())
        self._check_evaluations()
        self._check_deciding_metrics()
        self._check_folds()
        self._check_blocks()
        self._check_comparisons()
        return notices

    def _refuse(self, key: str, message: str) -> None:
        self._spec.document.problems.append(self._context.problem(key, message))

    def _build_evaluations(self) -> Iterator[Notice]:
        """Build the evaluations of some trials, which brings out their mistakes, and yield their other notices."""
        spec = self._spec
        test_key = spec.recipe.keys.test_data
        spec.has_test = test_key in spec.builder.base or test_key in spec.builder.axes
        stride = len(spec.cells) // MAX_CELLS_CHECKED + 1
        for name in spec.evaluations:
            for planned in spec.cells[::stride]:
                try:
                    program = spec.evaluation(planned.first, name)
                except SpecError as error:
                    spec.document.problems += error.problems
                    break
                if program is None:
                    continue
                spec.secrets.update(program.secrets)
                if name == TEST:
                    yield from program.notices
                    continue
                if all(program.inputs != known.inputs for known in spec.programs):
                    spec.programs.append(program)
                for level, problem in program.notices:
                    yield Notice(level, Problem(problem.place, f"evaluate.{name}: {problem.message}"))

    def _check_evaluations(self) -> None:
        for name, evaluation in self._settings.evaluate.items():
            if evaluation.command and not any(WEIGHTS_PLACEHOLDER in word for word in evaluation.command):
                self._refuse(
                    f"evaluate.{name}.command",
                    f"evaluate.{name}.command lacks {WEIGHTS_PLACEHOLDER}, so it would judge no trial's weights. "
                    f'Add an item such as "--model={WEIGHTS_PLACEHOLDER}".',
                )
        if self._spec.evaluations and self._settings.checkpoints.save == "none":
            subject = "evaluate" if self._settings.evaluate else self._spec.recipe.keys.test_data
            self._refuse(
                "checkpoints.save",
                f"{subject} needs weights, but checkpoints.save is none. To keep none, set checkpoints.keep: 0.",
            )

    def _check_deciding_metrics(self) -> None:
        """Refuse a test metric that would choose the winner, and a scheduler that has nothing to go by."""
        objectives = self._settings.objective
        for metric in deciding_metrics(objectives) if self._spec.recipe.keys.test_data else ():
            if metric.startswith(f"{TEST}/"):
                self._refuse(
                    "objective",
                    f"objective: {metric} is of the test rows, which must take no part in choosing the winner. "
                    f"Use eval/{metric.removeprefix(f'{TEST}/')}.",
                )
        kind = self._settings.scheduler.kind
        for objective in objectives:
            if objective.is_evaluated and kind.judges:
                self._refuse(
                    "scheduler",
                    f"a scheduler judges trials while they train, but {objective.metric} is known only after that. "
                    "Remove the scheduler, or optimize a metric that the trials report.",
                )
            if objective.is_evaluated and (objective.is_at_written or objective.smooth > 1):
                self._refuse("objective", f"{objective.metric} has one value for each trial. Remove `at` and `smooth`.")
        if constraints_of(objectives) and kind.judges and kind.mutates:
            self._refuse("scheduler", "pbt would copy trials that break objective.constraints. Use another scheduler.")

    def _check_folds(self) -> None:
        """Refuse folds that would all run alike, since the trial is never given its own."""
        for trial in self._spec.with_code.values():
            remedy = trial.recipe.how_to_pass_fold(trial.config, trial.inputs) if self._spec.folds else None
            if remedy and not trial.refers_to_fold:
                self._refuse("folds", f"folds: every fold would run alike. {remedy}")

    def _check_blocks(self) -> None:
        space = self._spec.document.space
        for key in self._settings.blocks:
            axis = space.get(key)
            is_grid = isinstance(axis, Grid) or (isinstance(axis, Variants) and not axis.searched)
            if not is_grid:
                hint = "" if axis else did_you_mean(key, space)
                self._refuse("blocks", f"blocks names {key}, which is no grid axis at the top of `space`.{hint}")
            if key in self._settings.baseline:
                self._refuse(
                    "baseline", f"baseline names {key}, but each block has a baseline of its own. Leave it out."
                )

    def _check_comparisons(self) -> None:
        """Refuse what would end a comparison of cells early, or needs a single objective."""
        settings = self._settings
        has_several_objectives = len(settings.objective) > 1
        if settings.seeds.races and has_several_objectives:
            self._refuse("seeds", "seeds: auto races by one objective. Give a count, or keep one objective.")
        for key in ("baseline", "blocks"):
            if not getattr(settings, key):
                continue
            if has_several_objectives:
                self._refuse(key, f"{key} compares by one objective. Make the others objective.constraints.")
            if has_target(settings.objective):
                self._refuse("objective", f"objective.target would end the sweep before the cells under `{key}` ran.")
            if settings.limits.patience:
                self._refuse(
                    "limits.patience", f"limits.patience would judge cells by each other, which `{key}` rules out."
                )
