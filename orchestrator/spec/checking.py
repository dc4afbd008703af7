"""Completes a Spec with its seeds and cells, and checks the rules that span several of its keys or trials."""

import importlib.util
import itertools
import os
import shutil
from collections.abc import Iterator

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.findings import Level
from orchestrator.core.redaction import Redactor
from orchestrator.core.scoring.objective import reported_objectives
from orchestrator.core.values import is_number, is_within
from orchestrator.spec.answer_checks import AnswerChecker
from orchestrator.spec.axes import Grid, Variants
from orchestrator.spec.cell_planning import CellPlanner, TooManyTrials, TrialSurvey
from orchestrator.spec.forms import MAX_TRIALS
from orchestrator.spec.placed_params import unplaced_axes
from orchestrator.spec.references import Resolver
from orchestrator.spec.settings import MAX_FOLDS
from orchestrator.spec.space import is_searched, variant_keys, walk
from orchestrator.spec.sweep import Spec
from orchestrator.spec.validation import Context, overlaps

MAX_SHARED_OUTPUT_WARNINGS = 3
MAX_SHOWN_COUNT = 10**18
SEED_LIMIT = 2**32


class Checker:
    """Completes and checks one Spec. Mistakes go to its document's `problems`, and doubts to its `warnings`."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._document = spec.document
        self._settings = spec.settings
        self._recipe = spec.recipe
        self._context = Context(settings=spec.document.settings, fallback=spec.document.origin)
        self._has_searched_axis = any(is_searched(entry.axis) for entry in walk(spec.document.space))

    def run(self) -> None:
        """Fill in the spec's seeds, cells, warnings and blockers, and note every mistake."""
        self._choose_replicates()
        try:
            survey = CellPlanner(self._spec).plan()
        except TooManyTrials as error:
            self._refuse_trial_count(error.count)
            return
        conditions = self._document.where
        if conditions and not self._spec.cells and not survey.invalid_trials:
            self._document.problems.append(conditions[0].origin.problem("where leaves no trial. Loosen it."))
        self._check_objective_is_given()
        self._check_objective_is_reported(survey)
        self._check_axes_are_placed(survey)
        self._check_starts(survey)
        self._check_sampler()
        self._check_scheduler()
        self._check_branch()
        self._check_learn_from()
        survey.notices.update(dict.fromkeys(AnswerChecker(self._spec).run()))

        self._spec.blockers = [
            *(notice.problem for notice in survey.notices if notice.level is Level.BLOCKER),
            *self._missing_tracker_packages(),
        ]
        self._spec.warnings = [
            *self._document.warnings,
            *(notice.problem for notice in survey.notices if notice.level is Level.WARNING),
            *self._missing_notify_program(),
            *itertools.islice(self._shared_outputs(survey), MAX_SHARED_OUTPUT_WARNINGS),
            *self._idle_axes(survey),
        ]

    def _refuse(self, key: str, message: str) -> None:
        """Note a mistake at the line of this key. Nothing is raised, so the other checks go on."""
        self._document.problems.append(self._context.problem(key, message))

    def _warn(self, key: str, message: str) -> None:
        self._document.warnings.append(self._context.problem(key, message))

    def _choose_replicates(self) -> None:
        """Set the spec's seeds, which count up from its `seed` unless they are listed, and its folds.

        An axis that would vary the same thing is refused.
        """
        spec = self._spec
        seeds = self._settings.seeds
        spec.seeds = seeds.listed_from(self._written_number("seed") or 0)
        if spec.seeds and "seed" in spec.builder.axes:
            self._refuse("seeds", "seeds repeats each configuration, so `seed` cannot also be an axis. Keep one.")
        for key in spec.builder.axes & {"fold", "folds"}:
            self._refuse(key, f"{key} cannot be an axis. `folds: 5` repeats each configuration over five folds.")
        folds = self._written_number("folds")
        fold = self._written_number("fold")
        if fold is None:
            spec.folds = folds if folds and 2 <= folds <= MAX_FOLDS else 0
        elif fold >= (folds or 0):
            self._refuse(
                "fold", f"fold is {fold}, but it counts from 0, so `folds` must be at least {max(fold + 1, 2)}."
            )
        if seeds.top and not spec.seeds and not spec.folds:
            self._refuse("seeds", "seeds must be a count, a list, auto, or {count: 5, top: 3}.")

    def _written_number(self, key: str) -> int | None:
        """Return the spec's whole number under a key, or None if it has none or an invalid one, which trials report."""
        try:
            value = Resolver(self._document.settings, {key: None}, self._document.upstream).lookup(key)
        except SpecError:
            return None
        if isinstance(value, str) and value.isascii() and value.isdecimal() and len(value) <= len(str(SEED_LIMIT)):
            value = int(value)
        return int(value) if is_number(value) and 0 <= value < SEED_LIMIT else None

    def _refuse_trial_count(self, count: int) -> None:
        """Note that the space has too many trials, at the line of its first axis."""
        origin = next((axis.origin for axis in self._document.space.values()), self._document.origin)
        amount = f"{count:,}" if count < MAX_SHOWN_COUNT else "far too many"
        message = (
            f"the space has {amount} trials or more, past the limit of {MAX_TRIALS:,}. "
            "Search some axes with {choice: [...]}, or split the sweep."
        )
        self._document.problems.append(origin.problem(message))

    def _check_objective_is_given(self) -> None:
        """Refuse a spec that has no objective, unless that only follows from another mistake.

        An objective that is written, or that the recipe has by default, is also missing from the settings if validation
        has dropped it. That mistake has been reported already.
        """
        if self._settings.objective:
            return
        written = {key: setting.value for key, setting in self._document.settings.items()}
        if any(is_within(key, "objective") for key in written):
            if not self._document.problems:
                self._refuse("objective", "objective must name at least one metric.")
        elif not self._recipe.default_objective(written):
            subject = "your own code" if self._recipe.takes_params else f"the recipe {self._recipe.name}"
            self._refuse("recipe", f"objective is required for {subject}, such as `objective: {{minimize: loss}}`.")

    def _check_objective_is_reported(self, survey: TrialSurvey) -> None:
        """Refuse an objective that some trial is known not to report."""
        for objective, metrics in itertools.product(
            reported_objectives(self._settings.objective), survey.reported_metrics
        ):
            if metrics is not None and objective.metric not in metrics:
                self._refuse(
                    "objective",
                    f"objective: {self._recipe.name} does not report {objective.metric}. "
                    f"It reports {', '.join(sorted(metrics))}.{did_you_mean(objective.metric, metrics)}",
                )

    def _check_axes_are_placed(self, survey: TrialSurvey) -> None:
        """Refuse each axis under `params` whose value no trial's program can see."""
        if survey.invalid_trials or not self._spec.cells:
            return
        unplaced = unplaced_axes(self._document.space, survey.placed_params)
        trials = self._spec.with_code.values()
        if not unplaced or any(self._recipe.fetches_params(trial.config, trial.inputs) for trial in trials):
            return
        for key, axis in unplaced.items():
            message = (
                f"space.{key} never reaches the program, so all its values would run the same command. Put "
                f'"${{{key}}}" into `command` or `resources.env`, choose a style under `arguments`, or name the '
                "program's own file as `config`. If the program reads SWEEP_PARAMS_FILE, list that code under `code`."
            )
            self._document.problems.append(axis.origin.problem(message))

    def _check_starts(self, survey: TrialSurvey) -> None:
        """Refuse each point of `search.start` that lies in no cell."""
        if survey.invalid_trials:  # a point may be unused only because its trial has another mistake
            return
        for index in range(len(self._settings.search.start)):
            if index not in survey.used_starts:
                message = f"search.start: point {index + 1} must set axes of the space, to values on them."
                self._refuse("search.start", message)

    def _check_sampler(self) -> None:
        """Refuse a sampler whose package is missing, or that cannot take all the objectives."""
        name = self._settings.search.sampler
        kind = self._settings.search.kind
        if not self._has_searched_axis or not kind:
            return
        if kind.package and not importlib.util.find_spec(kind.package):
            self._refuse("search.sampler", f"the {name} sampler needs a package: pip install {kind.package}")
        if len(self._settings.objective) > 1 and not kind.several_objectives:
            self._refuse("search.sampler", f"{name} takes one objective. Use tpe, gp or nsga2 for several.")

    def _check_scheduler(self) -> None:
        """Refuse a scheduler that does not fit the objectives, the space or the recipe."""
        scheduler = self._settings.scheduler
        if scheduler.kind.judges and len(self._settings.objective) > 1:
            self._refuse("scheduler", "a scheduler ranks trials by one objective. Remove it, or keep one objective.")
        if scheduler.name == "replay":
            self._check_replay()
        if scheduler.name == "pbt":
            self._check_pbt()
        # Such a recipe reports progress as a fraction of its run, while the user's own code reports steps.
        if self._recipe.knows_run_length:
            for key, progress in (("scheduler.grace", scheduler.grace), ("scheduler.every", scheduler.every)):
                if progress is not None and progress >= 1:
                    self._refuse(key, f"{key} is a share of a trial's duration, such as 0.25 or 25%.")

    def _check_replay(self) -> None:
        """Refuse each of a replay's changes that a checkpoint cannot survive, or that makes the first trial invalid.

        The scheduler `replay` gives a trial the values in `scheduler.changes` at set steps, as PBT once did.
        """
        if not self._spec.cells:
            return
        planned = self._spec.cells[0]
        scheduler = self._settings.scheduler
        for change in scheduler.changes:
            structural = [key for key in change.values if is_within(key, self._recipe.keys.structural)]
            if structural:
                self._refuse("scheduler.changes", f"scheduler.changes: {structural[0]} cannot change in mid-run.")
            try:
                self._spec.trial(planned.cell, planned.first.point, changed=scheduler.values_at(change.step))
            except SpecError as error:
                self._document.problems += error.problems

    def _check_pbt(self) -> None:
        """Refuse PBT without a searched axis or with replicates, and any axis that it could not change in mid-run."""
        if not self._has_searched_axis or self._spec.replicates:
            self._refuse(
                "scheduler", "pbt needs a searched axis to change, and cannot be repeated with `seeds` or `folds`."
            )
        for _, key, axis in walk(self._document.space):
            if not is_searched(axis):
                continue
            changed_keys = variant_keys({key: axis}) if isinstance(axis, Variants) else {key}
            if any(is_within(name, self._recipe.keys.structural) for name in changed_keys):
                message = f"space.{key} cannot change in mid-run, as pbt would have it. Make it a grid."
                self._document.problems.append(axis.origin.problem(message))

    def _check_branch(self) -> None:
        """Refuse a `branch` that the recipe has no use for, or that names anything but the spec's params.

        `branch` maps a param to the last step at which it has no effect yet, so that trials which differ only in that
        param can share the training up to there. A scheduler that changes values in mid-run rules such sharing out,
        which gives only a warning.
        """
        branch = self._settings.branch
        if not branch:
            return
        if self._recipe.forks_at_any_step:
            self._refuse("branch", f"branch is for your own code. {self._recipe.name} shares steps without it.")
            return
        if not self._recipe.takes_params:
            self._refuse("branch", f"branch names keys under params, which the recipe {self._recipe.name} lacks.")
            return
        builder = self._spec.builder
        params = [key for key in (*builder.base, *builder.axes) if key.startswith("params.")]
        for name in branch:
            if not name.startswith("params.") or not any(overlaps(name, param) for param in params):
                hint = did_you_mean(name, params) or did_you_mean(f"params.{name}", params)
                self._refuse(f"branch.{name}", f"branch.{name} is not among the spec's params.{hint}")
        scheduler = self._settings.scheduler
        if scheduler.kind.mutates:
            self._warn("branch", f"branch has no effect under {scheduler.name}, whose trials share no steps.")

    def _check_learn_from(self) -> None:
        """Warn if `search.learn_from` is given but no search can learn from it."""
        search = self._settings.search
        if not search.learn_from:
            return
        if not self._has_searched_axis:
            reason = "no axis is searched"
        elif not search.kind or not search.kind.learns:
            reason = "this sampler is not guided. Use tpe or gp"
        else:
            return
        message = f"search.learn_from guides no search, since {reason}. It serves only the plan's estimate."
        self._warn("search.learn_from", message)

    def _missing_tracker_packages(self) -> Iterator[Problem]:
        """Yield a problem for each tracker that is turned on but not installed."""
        tracking = self._settings.tracking
        for name, tracker in (("wandb", tracking.wandb), ("tensorboard", tracking.tensorboard)):
            if tracker.enabled and not _is_installed(name):
                yield self._context.problem(f"tracking.{name}", f"tracking.{name} needs a package: pip install {name}")

    def _missing_notify_program(self) -> Iterator[Problem]:
        """Yield a warning if the program that `notify` starts cannot be run on this machine."""
        if not self._settings.notify:
            return
        program = os.path.expanduser(self._settings.notify[0])
        path = self._document.folder_of("notify") / program if "/" in program else program
        if "\0" in program or not shutil.which(path):
            message = f"notify: {os.path.basename(program)} is no program that can be run here."
            yield self._context.problem("notify", Redactor(self._spec.secrets)(message))

    def _shared_outputs(self, survey: TrialSurvey) -> Iterator[Problem]:
        """Yield a warning for each output folder that several trials write to."""
        for (key, folder), trial_ids in survey.trials_by_output.items():
            if len(trial_ids) == 1 and self._spec.replicates.count == 1:
                continue
            fact = Redactor(self._spec.secrets)(f"{key} sends the output of several trials to {folder}")
            message = f"{fact}, where they overwrite each other. Use {{trial.folder}}, which is each trial's own."
            axes = [entry.axis for entry in walk(self._document.space) if entry.key == key]
            yield axes[0].origin.problem(message) if axes else self._context.problem(key, message)

    def _idle_axes(self, survey: TrialSurvey) -> Iterator[Problem]:
        """Yield a warning for each axis that varies nothing.

        Either its values were written as one string, such as "1,2,3" for [1, 2, 3], or other settings leave it without
        effect in every surveyed trial, as a constant schedule does to `optimizer.min_lr_ratio`.
        """
        entries = list(walk(self._document.space))
        for entry in entries:
            if isinstance(entry.axis, Grid) and entry.axis.warning:
                yield entry.axis.warning
        axis_by_key = {entry.key: entry.axis for entry in entries}  # several variants may have the same key
        for key, axis in axis_by_key.items():
            if key not in survey.active_keys:
                yield axis.origin.problem(f"space.{key} is inactive in every cell, so it varies nothing.")


def _is_installed(package: str) -> bool:
    """Tell whether a package is installed.

    A mere folder of that name, such as W&B's `wandb` logs, is found as a namespace package, which has no origin.
    """
    module = importlib.util.find_spec(package)
    return bool(module and module.origin)
