"""Finds the stored results that a run in an empty store would not give, since something that they rest on has changed.

Such a trial is called stale. Each reason is worded to follow "N trials are stale:", so it calls the trials "they".
"""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from orchestrator.core.history import History
from orchestrator.core.reads import Read
from orchestrator.core.records import Evaluation
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.trial_record import Span, TrialRecord
from orchestrator.core.usercode import CODE_KEY, SCRIPT_KEY, code_root
from orchestrator.core.values import flatten, is_within
from orchestrator.outcomes.changed_inputs import Change, ChangedInputs, Peers, verb_for
from orchestrator.outcomes.logged_objectives import needs_new_reading, needs_other_series
from orchestrator.outcomes.migrations.correction import Evidence
from orchestrator.outcomes.migrations.corrections import corrections_since
from orchestrator.recipes import registry
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.inputs import content_or_none
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.digests import Digests
from orchestrator.store.sweeps import SweepStore
from orchestrator.trial.dependencies.places import Place
from orchestrator.trial.dependencies.present import Present
from orchestrator.trial.overlay import on_disk

MAX_REASONS_SHOWN = 5
MAX_CHANGES_PER_TRIAL = 20  # that are given as reasons
PROGRAM_KEYS = ("function", SCRIPT_KEY, CODE_KEY)
FUNCTION_SUFFIX = re.compile(r"(?<=\.py):[\w.]+$")  # the `:main` of `train.py:main`

Program = tuple[tuple[str, str], ...]  # the digest of the code that counts in a trial's id, by its key
Variables = tuple[tuple[str, str], ...] | None  # a trial's `resources.env`, or None if there is no spec to say


class Staleness:
    """Says why stored trials of one sweep are stale. It looks at each file only once.

    Attributes:
        digests: Those of the files that had to be read. A run should have them remembered.
    """

    def __init__(
        self, recipe: str | None, objectives: Sequence[Objective], store: SweepStore, history: History
    ) -> None:
        """Prepare to judge the trials of this history.

        Args:
            recipe: The name of the sweep's recipe. With None, no trial counts as stale.
            objectives: The sweep's objectives, which tell whether some fixes to a recipe affect a trial.
        """
        self.digests = Digests()
        self._recipe = registry.load_stored(recipe) if recipe else None
        self._metrics = tuple(objective.metric for objective in objectives)
        self._objectives = objectives
        self._store = store
        self._viewpoints: list[Present] = []
        self._history = history
        self._read_source = functools.cache(_read_source)
        self._content_digest = functools.cache(content_or_none)
        self._real_path = functools.cache(os.path.realpath)
        self._present = functools.cache(self._look_from)
        self._peers = functools.cache(self._find_peers)
        self._changed_inputs = functools.cache(self._compare_reads)
        self._old_module_today: Callable[[Present, Read], Read] = functools.cache(Present.of)

    @classmethod
    def of(cls, spec: Spec, store: SweepStore, history: History) -> "Staleness":
        """Return the judge of a spec's sweep."""
        return cls(spec.settings.recipe, spec.settings.objective, store, history)

    def among(self, trials: Iterable[tuple[TrialRecord, TrialSpec | None]]) -> dict[str, list[str]]:
        """Return the reasons of each stale trial among these, by its id.

        Each trial is given as a pair of the arguments of `reasons`.
        """
        reasons_by_id = {record.id: self.reasons(record, planned) for record, planned in trials}
        return {trial_id: reasons for trial_id, reasons in reasons_by_id.items() if reasons}

    def reasons(self, record: TrialRecord, planned: TrialSpec | None = None) -> list[str]:
        """Return the reasons why a trial is stale, or an empty list if it is not.

        `planned` is the trial as today's spec gives it. If it is None, the trial's code is looked for at the paths that
        it had when it ran, and variables are not compared. A trial that has never started is not stale.
        """
        if not record.starts or not self._recipe:
            return []
        reasons = self._later_fixes(self._recipe, record, planned)
        if self._recipe.launches_process and needs_new_reading(record, self._metrics, self._store):
            reasons.append("their output was read for another objective")
        if record.series and needs_other_series(record, self._objectives):
            reasons.append("they were read from another series, and the values of the one that counts are not stored")
        if planned:
            reasons += _steps_shared_too_long(record, planned)
        if record.reads or record.modules:
            changes = self._changes(record, planned)
            reasons += [_describe(change) for change in changes[:MAX_CHANGES_PER_TRIAL]]
        return list(dict.fromkeys(reasons))

    def as_donor(
        self, spec: Spec, members: Iterable[tuple[TrialRecord, TrialSpec]]
    ) -> Callable[[TrialRecord], list[str]]:
        """Return a function that says why the spec's trials must not start from a stored trial's checkpoints.

        That trial may be none of the spec's `members`, and may have run in another checkout. What counts is the code
        that the spec's own trials would run.
        """
        by_id = {record.id: planned for record, planned in members}
        by_program = {
            _program({key: file.identity for key, file in trial.inputs.items()}): trial
            for trial in spec.with_code.values()
        }

        def reasons(record: TrialRecord) -> list[str]:
            planned = by_id.get(record.id) or by_program.get(_program(record.inputs), spec.cells[0].first)
            return self.reasons(record, planned)

        return reasons

    def present_reads(self, record: TrialRecord, planned: TrialSpec) -> list[Read]:
        """Return all that a trial has read, with the contents that those things have today."""
        present = self._present(*self._viewpoint(record, planned))
        return [present.of(read) for read in all_reads(record, self._history) if read.kind != "lost"]

    def changes_since(self, result: Evaluation, program: TrialSpec) -> list[str]:
        """Describe each thing that an evaluation has read and that its present program would find different."""
        changes = self._changes(as_trial(result), program) if result["reads"] else []
        reader = f"evaluate.{result['name']}"
        return [_describe(change, reader) for change in changes[:MAX_CHANGES_PER_TRIAL]]

    def new_stamps(self) -> list[tuple[int, str]]:
        """Return the row and the present stamp of each file that had to be opened so far, and proved unchanged."""
        stamps = {read: stamp for present in self._viewpoints for read, stamp in present.new_stamps.items()}
        rows = self._history.reads.rows if stamps else []
        return [(number, stamps[read]) for number, read in enumerate(rows) if read in stamps]

    # What trials have read

    def _changes(self, record: TrialRecord, planned: TrialSpec | None) -> list[Change]:
        place, variables = self._viewpoint(record, planned)
        changes = self._changed_inputs(_program(record.inputs), place, variables).of(record) if record.reads else []
        for read in _old_modules(record):
            today = self._old_module_today(self._present(place, variables), read)
            if today.content != read.content:
                changes.append(Change(read=read, name=read.name, verb=verb_for(read, today)))
        return changes

    def _viewpoint(self, record: TrialRecord, planned: TrialSpec | None) -> tuple[Place, Variables]:
        """Return where a trial would run today, and the variables that its spec would give it."""
        root = _code_root(record, planned)
        folder = (getattr(planned.config, "folder", None) or os.getcwd()) if planned else ""
        place = Place(
            root=self._real_path(root) if root else "",
            folder=self._real_path(folder) if folder else "",
            store=self._real_path(self._store.location),
        )
        return place, tuple(planned.resources.env.items()) if planned else None

    def _look_from(self, place: Place, variables: Variables) -> Present:
        environment = None if variables is None else {**os.environ, **dict(variables)}
        self._viewpoints.append(Present(place, environment, self.digests))
        return self._viewpoints[-1]

    def _compare_reads(self, program: Program, place: Place, variables: Variables) -> ChangedInputs:
        return ChangedInputs(self._peers(program), self._present(place, variables))

    def _find_peers(self, program: Program) -> Peers:
        return Peers(self._history.reads, self._trials_by_program.get(program, []))

    @cached_property
    def _trials_by_program(self) -> dict[Program, list[TrialRecord]]:
        trials: dict[Program, list[TrialRecord]] = {}
        for record in self._history.trials.values():
            evaluations = [as_trial(result) for result in record.evaluations.values() if result["reads"]]
            for reader in (record, *evaluations):
                trials.setdefault(_program(reader.inputs), []).append(reader)
        return trials

    # Fixes to a recipe

    def _later_fixes(self, recipe: Recipe[Any], record: TrialRecord, planned: TrialSpec | None) -> list[str]:
        """Return a reason for each fix to the recipe that came after the trial, and would have changed its result."""
        evidence = Evidence(
            objectives=self._objectives,
            output=functools.partial(self._store.output, record.id),
            code=functools.partial(self._present_code, record, planned),
            file=functools.partial(self._unchanged_input, record, planned),
        )
        fixes = corrections_since(recipe, record.revision)
        return [f"they ran before a fix: {fix.summary}" for fix in fixes if fix.applies_to(record, evidence)]

    def _present_code(self, record: TrialRecord, planned: TrialSpec | None) -> str:
        """Return the text of the trial's Python inputs and of the local modules that it imported, as they are now."""
        if planned:
            paths = [input_file.location for input_file in planned.inputs.values()]
        else:
            paths = list(_stored_input_paths(record).values())
        paths += [f"{_code_root(record, planned)}/{name}" for name in modules_of(record, self._history)]
        return "\n".join(self._read_source(path) for path in paths if path.endswith(".py"))

    def _unchanged_input(self, record: TrialRecord, planned: TrialSpec | None, key: str) -> str | None:
        """Return the local path of the input under a key, or None unless it still holds what the trial read.

        The path in today's spec comes before the stored one, since the project may have moved since the trial ran. It
        can be another trial's, where this one is judged as a donor.
        """
        paths = [_stored_input_paths(record).get(key, "")]
        if planned and key in planned.inputs:
            paths.insert(0, planned.inputs[key].location)
        local_paths = (path for path in paths if path.startswith("/"))
        return next((path for path in local_paths if self._content_digest(path) == record.inputs.get(key)), None)


def as_trial(result: Evaluation) -> TrialRecord:
    """Return a stand-in for a trial that has run an evaluation's program and read what that has read."""
    return TrialRecord(
        id=result["key"],
        group=result["key"],
        lineage=None,
        seed=0,
        params={},
        written={},
        place=0,
        config=result["config"],
        inputs=result["inputs"],
        reads=result["reads"],
        spans=[Span(slot=0, start=result["time"], end=result["time"])],
    )


def all_reads(record: TrialRecord, history: History) -> list[Read]:
    """Return all that a trial is known to have read."""
    return [*history.reads.select(record.reads), *_old_modules(record)]


def modules_of(record: TrialRecord, history: History) -> dict[str, str]:
    """Return the digest of each local module that a trial has run, by its path from the root of the code."""
    return {read.name: read.content for read in all_reads(record, history) if read.kind == "module"}


def _old_modules(record: TrialRecord) -> list[Read]:
    """Return as reads the modules that formats 1 and 2 have recorded. Those lack the digest of their syntax."""
    return [Read(kind="module", name=name, content=content) for name, content in record.modules.items()]


def _program(inputs: Mapping[str, str]) -> Program:
    """Return what tells a trial's program from others. Its command does not, since options may be axes."""
    return tuple(sorted((key, content) for key, content in inputs.items() if key in PROGRAM_KEYS))


def _describe(change: Change, reader: str = "they") -> str:
    """Return a change as a reason. `reader` is the subject for what has read the thing, by default the trials."""
    if change.read.kind == "lost":
        return f"the record of what {reader} read was lost"
    if change.read.kind == "variable":
        verb = {"removed": "is no longer set", "created": "is now set"}.get(change.verb, "changed")
        return f"the variable {change.name} {verb}"
    name = change.name
    if change.read.given.startswith("/"):
        name = change.read.given + name.removeprefix(change.read.name)
    if change.read.kind == "listing":
        return f"{name} was {change.verb} since {reader} listed its folder"
    use = "imported" if change.read.kind == "module" else "read"
    if change.verb == "created":
        return f"{name} was created since {reader} looked for it"
    if change.verb == "changed":
        return f"{name} changed since {reader} {use} it"
    return f"{name} was removed since {reader} {use} it"


def _steps_shared_too_long(record: TrialRecord, planned: TrialSpec) -> Iterator[str]:
    """Yield a reason for each key for which the trial took over more steps from another trial than is now allowed.

    A trial may start from another trial's checkpoint, which `record.origin` notes. The spec's `branch` section gives
    the last step up to which a key has no effect, so that trials with other values of the key can share those steps. If
    the user has since lowered that step, the trial holds steps that were trained with the wrong value. A key that
    `branch` no longer covers allows no steps.
    """
    if not record.origin:
        return
    for key, last_shared_step in record.origin["branch"].items():
        # Today's `branch` may name the key itself, a section that holds it, or keys beneath it.
        allowed_steps = [
            step for name, step in planned.settings.branch.items() if is_within(key, name) or is_within(name, key)
        ]
        if min(allowed_steps, default=0) < last_shared_step:
            yield f"they took steps from another trial, and `branch` now says that {key} affects those steps"


def _code_root(record: TrialRecord, planned: TrialSpec | None) -> str:
    """Return the folder that the names of a trial's modules are relative to."""
    if planned:
        return planned.code_root
    return code_root(_stored_input_paths(record), record.config.get("folder"))


def _stored_input_paths(record: TrialRecord) -> dict[str, str]:
    """Return the path that each of a trial's inputs had when it ran, by the key that names it."""
    values = flatten(record.config)
    return {key: FUNCTION_SUFFIX.sub("", str(values.get(key))) for key in record.inputs}


def _read_source(path: str) -> str:
    """Return the text of a file on disk, or an empty text if it cannot be read."""
    return (on_disk(path) or b"").decode(errors="replace")


def summary(stale: Mapping[str, list[str]], total: int) -> str:
    """Return a sentence that counts the stale trials and gives their reasons.

    `stale` holds the reasons of each stale trial, and `total` is the number of all trials.
    """
    reasons = list(dict.fromkeys(reason for trial_reasons in stale.values() for reason in trial_reasons))
    shown = reasons[:MAX_REASONS_SHOWN]
    if len(reasons) > len(shown):
        shown.append("and more")
    verb = "is" if len(stale) == 1 else "are"
    return f"{len(stale):,} of {total:,} trials {verb} stale: {'; '.join(shown)}."


def warning(stale: Mapping[str, list[str]], total: int) -> list[str]:
    """Return one warning about all stale trials, or an empty list if there are none. See `summary`."""
    if not stale:
        return []
    advice = "`sweep run` runs them again. If the change cannot matter, `sweep run --accept-changes` keeps them."
    return [f"{summary(stale, total)} {advice}"]
