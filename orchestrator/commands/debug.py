"""Carries out `sweep debug`: it runs one trial and its evaluations in this process, in a temporary store."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.commands.debug_link import ConsoleLink
from orchestrator.commands.lookup import require_evaluation
from orchestrator.core.assignment import Assignment, AttemptOptions, Resume
from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.formatting import format_params
from orchestrator.core.records import Evaluation
from orchestrator.core.redaction import Redactor, secrets_among
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import flatten, is_within
from orchestrator.driver.assignments import build_assignment
from orchestrator.outcomes import sweep_outcome
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.search.evaluation_results import measured_result
from orchestrator.search.evaluation_schedule import evaluation_task
from orchestrator.spec import written_secrets
from orchestrator.spec.axes import Axis, Choice, Grid, Setting, Variants
from orchestrator.spec.document import Document
from orchestrator.spec.space import Cell, walk
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.cache import SharedCache
from orchestrator.store.sweeps import SweepStore
from orchestrator.worker.descriptor_filter import filtered_descriptors

if TYPE_CHECKING:
    from orchestrator.worker.debugging import DebugWorker


def choose(spec: Spec, name: str | None) -> TrialSpec:
    """Return the trial to debug: the one whose id begins with `name`, the `best` one, or by default the first.

    From a stored trial only the values of the axes and the seed are taken. All else comes from the spec as it is now,
    so that a fix can be tried on that trial. Raises SpecError if the spec's `where` rules those values out.
    """
    if name is None:
        return spec.cells[0].first
    results = sweep_outcome.from_spec(spec)
    planned_matches = [planned.first for planned in spec.cells if name and planned.first.id.startswith(name)]
    is_stored = any(trial_id.startswith(name) for trial_id in results.history.trials)
    if len(planned_matches) == 1 and not is_stored:
        return planned_matches[0]
    return _as_in_spec(_find_stored(results, name)[1], spec)


def _find_stored(results: SweepOutcome, name: str) -> tuple[SweepOutcome, TrialRecord]:
    """Return the stored trial whose id begins with `name`, or the `best` one, after the outcome that it is from."""
    # After an edit to the code, no stored trial may match the spec any more. The latest run's winner is then meant.
    if name == "best" and not results.best and results.history.runs:
        results = sweep_outcome.from_history(results.store, results.history)
    return results, results.find(name)


def _as_in_spec(record: TrialRecord, spec: Spec) -> TrialSpec:
    """Return today's trial for a stored one's values. Raises SpecError if `where` rules those out."""
    trial = spec.trial(_cell_of(record, spec), {}, spec.replicates.replicate_of(record))
    if not trial:
        raise SpecError(f"`where` rules out the values of trial {record.id}. Add where=null to the command.")
    return trial


def _cell_of(record: TrialRecord, spec: Spec) -> Cell:
    """Return a cell, which is a choice of values for axes, that fixes every axis at a stored trial's value.

    A key that the command line overrides does not take the stored value.
    """
    document = spec.document
    overridden_keys = list(_overrides(spec))
    axes = {key: axis for _, key, axis in walk(document.space)}
    fixed: dict[str, Setting] = {}
    for key, value in record.written.items():
        if not is_within(key, overridden_keys):
            fixed[key] = _setting_for(key, value, axes.get(key), document)
    # An axis that is newer than the trial takes its first value.
    first_trial = spec.cells[0].first
    for key, setting in first_trial.cell.fill(first_trial.point).fixed.items():
        if key in document.space and key not in fixed:
            fixed[key] = setting
    variant_keys = frozenset(key for key in fixed if isinstance(axes.get(key), Variants))
    return Cell(fixed, variant_keys)


def _setting_for(key: str, stored_value: object, axis: Axis | None, document: Document) -> Setting:
    """Return the setting for a stored value of an axis. A secret is not stored, and comes from the axis."""
    if isinstance(axis, Grid | Choice):
        for option in axis.options:
            as_stored = written_secrets.hide(key, option.value, document.redact)
            if as_stored != option.value and as_stored == stored_value:
                return option
    return Setting(stored_value, axis.origin if axis else document.origin)


def _overrides(spec: Spec) -> dict[str, object]:
    """Return the values that the command line gives, by dotted key."""
    return {key: value for layer in spec.document.overrides for key, value in flatten(layer.data()).items()}


def run(spec: Spec, trial: TrialSpec, debugger: bool = True) -> None:
    """Run a trial and each entry of `evaluate`, and print its score. Raises SweepError where a sweep would give none.

    The test rows are left alone, so that no look at them can steer an edit. With `debugger`, an exception opens pdb.
    """
    with _session(spec, trial, debugger) as session:
        link = session.link
        link.conclude(session.worker.train(session.assignment(trial), link))
        for name in spec.settings.evaluate:
            link.add_evaluation(session.evaluate(name, link.weights_to_evaluate()))
        link.print_score()


def run_evaluation(spec: Spec, trial_name: str, name: str, debugger: bool = True) -> None:
    """Run one evaluation on the stored weights of a trial, which is named as for `choose`, and print its metrics."""
    require_evaluation(name, spec.evaluations)
    results, record = _find_stored(sweep_outcome.from_spec(spec), trial_name)
    report = score_trial(record, results.objectives).report
    if not report or report.weights not in record.checkpoints:
        raise SpecError(f"Trial {record.id} has no stored weights. Leave out --evaluation to train it here first.")
    trial = _as_in_spec(record, spec)
    with _session(spec, trial, debugger) as session:
        copy = Path(session.store.files.address(session.store.checkpoint(trial.id, report.weights)))
        results.store.files.download(results.store.checkpoint(record.id, report.weights), copy)
        session.evaluate(name, report.weights)
        print("Nothing was stored.")


@dataclass(kw_only=True)
class _Session:
    """What the trial and its evaluations share under one `sweep debug`."""

    spec: Spec
    trial: TrialSpec
    store: SweepStore  # a temporary one
    link: ConsoleLink
    worker: "DebugWorker"
    assignment: Callable[..., Assignment]  # takes a program, and further keywords of `build_assignment`

    def evaluate(self, name: str, weights: str) -> Evaluation:
        """Run an evaluation on a checkpoint of the temporary store, print its metrics, and return its record."""
        program = self.spec.evaluation(self.trial, name)
        if program is None:
            raise SpecError(f"Trial {self.trial.id} has no test rows.")
        self.link.say(f"Evaluation {name}")
        task = evaluation_task(name, self.trial, self.spec.settings.objective)
        assignment = self.assignment(program, evaluation=task, resume=Resume(source=(self.trial.id, weights)))
        result = measured_result(task, program, weights, self.worker.evaluate(assignment, self.link))
        if result["error"]:
            raise SweepError(f"The evaluation {name} failed. {result['error']}")
        self.link.print_evaluation(result)
        return result


@contextlib.contextmanager
def _session(spec: Spec, trial: TrialSpec, debugger: bool) -> Iterator[_Session]:
    """Make this process a worker with a temporary store for the block, and hide secrets in its output and errors."""
    from orchestrator.worker.debugging import DebugWorker

    if spec.provisional:
        raise SpecError(f"{spec.settings.name} takes values from a sweep that has no winner yet. Run that one first.")
    real_store = SweepStore(spec.settings.store_location, spec.settings.name)
    with contextlib.ExitStack() as cleanup:
        scratch_folder = tempfile.TemporaryDirectory(prefix="sweep-debug-", ignore_cleanup_errors=True)
        store = SweepStore(cleanup.enter_context(scratch_folder), real_store.name)
        assignment = functools.partial(
            build_assignment,
            spec=spec,
            trial_id=trial.id,
            store=store,
            pins=real_store.history().pins,
            judge_every_report=True,
            options=AttemptOptions(debug=True, debugger=debugger),
        )
        environment = assignment(trial).environment
        redact = Redactor(environment.secrets)
        link = ConsoleLink(spec, trial, store, SharedCache(real_store.files), redact)
        _introduce(link, spec, trial)
        cleanup.enter_context(_filtered_output(environment.secrets))
        try:
            worker = DebugWorker(trial.resources, environment.variables, trial.recipe.launches_process)
            cleanup.callback(worker.close)
            yield _Session(spec=spec, trial=trial, store=store, link=link, worker=worker, assignment=assignment)
        except SweepError as error:
            raise SweepError(redact(str(error))) from None


def _filtered_output(secrets: dict[str, str]) -> contextlib.AbstractContextManager[None]:
    """Hide secrets in all that the trial prints. If there are none, pdb keeps the terminal and its line editing."""
    if secrets or secrets_among(os.environ):
        return filtered_descriptors(secrets)
    return contextlib.nullcontext()


def _introduce(link: ConsoleLink, spec: Spec, trial: TrialSpec) -> None:
    """Say which trial runs, and warn of the spec's problems and of how this run differs from one in a sweep."""
    overrides = _overrides(spec).items()
    redact = spec.document.redact
    overridden = {key: written_secrets.hide(key, value, redact) for key, value in overrides if key in spec.builder.base}
    link.say(f"Trial {trial.id} of {spec.settings.name}: {format_params(trial.params | overridden)}".rstrip(": "))
    if trial.folds:
        link.say(f"It holds out fold {trial.fold} of the {trial.folds}, which count from 0. fold=N picks another.")
    for problem in spec.warnings:
        link.warn(str(problem))
    if trial.resources.workers > 1:
        link.warn(f"It runs on one worker here, and on {trial.resources.workers} in a sweep.")
    if trial.resources.packages:
        link.warn("resources.packages are not installed here.")
