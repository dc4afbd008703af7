"""Finds the stored results that today's code would not give, since an imported module or the recipe has changed.

Such a trial is called stale. Each reason is worded to follow "N trials are stale:", so it calls the trials "they".
"""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from orchestrator.core.scoring.objective import Objective
from orchestrator.core.trial_record import MIXED, TrialRecord
from orchestrator.core.usercode import code_root
from orchestrator.core.values import flatten, is_within
from orchestrator.outcomes.migrations.correction import Evidence
from orchestrator.outcomes.migrations.corrections import corrections_since
from orchestrator.recipes import registry
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.inputs import content_or_none
from orchestrator.spec.trials import TrialSpec
from orchestrator.trial.overlay import on_disk

MAX_REASONS_SHOWN = 5
FUNCTION_SUFFIX = re.compile(r"(?<=\.py):[\w.]+$")  # the `:main` of `train.py:main`


class Staleness:
    """Says why stored trials of one sweep are stale. It reads each file only once.

    Args:
        recipe: The name of the sweep's recipe. With None, no trial counts as stale.
        objectives: The sweep's objectives, which are needed to tell whether some fixes to a recipe affect a trial.
        output: A function that returns what a trial printed, given its id.
    """

    def __init__(
        self, recipe: str | None, objectives: Sequence[Objective] = (), output: Callable[[str], str] = lambda _: ""
    ) -> None:
        self._recipe = registry.load_stored(recipe) if recipe else None
        self._metrics = tuple(objective.metric for objective in objectives)
        self._output = output
        self._read_source = functools.cache(_read_source)
        self._content_digest = functools.cache(content_or_none)
        self._is_folder = functools.cache(os.path.isdir)

    def among(self, trials: Iterable[tuple[TrialRecord, TrialSpec | None]]) -> dict[str, list[str]]:
        """Return the reasons of each stale trial among these, by its id.

        Each trial is given as a pair of the arguments of `reasons`.
        """
        reasons_by_id = {record.id: self.reasons(record, planned) for record, planned in trials}
        return {trial_id: reasons for trial_id, reasons in reasons_by_id.items() if reasons}

    def reasons(self, record: TrialRecord, planned: TrialSpec | None = None) -> list[str]:
        """Return the reasons why a trial is stale, or an empty list if it is not.

        `planned` is the trial as today's spec gives it. If it is None, the trial's code is looked for at the paths that
        it had when it ran. A trial that has never started is not stale.
        """
        if not record.starts or not self._recipe:
            return []
        reasons = self._later_fixes(self._recipe, record, planned)
        if planned:
            reasons += _steps_shared_too_long(record, planned)
        if record.modules:
            reasons += self._changed_modules(record.modules, _code_root(record, planned))
        return reasons

    def _later_fixes(self, recipe: Recipe[Any], record: TrialRecord, planned: TrialSpec | None) -> list[str]:
        """Return a reason for each fix to the recipe that came after the trial, and would have changed its result."""
        evidence = Evidence(
            objectives=self._metrics,
            output=functools.partial(self._output, record.id),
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
        paths += [f"{_code_root(record, planned)}/{name}" for name in record.modules]
        return "\n".join(self._read_source(path) for path in paths if path.endswith(".py"))

    def _unchanged_input(self, record: TrialRecord, planned: TrialSpec | None, key: str) -> str | None:
        """Return the local path of the input under a key, or None unless it still holds what the trial read.

        The path in today's spec comes before the stored one, since the project may have moved since the trial ran.
        """
        if planned and key in planned.inputs:
            path = planned.inputs[key].location
        else:
            path = _stored_input_paths(record).get(key, "")
        is_local = path.startswith("/")
        is_unchanged = is_local and self._content_digest(path) == record.inputs.get(key)
        return path if is_unchanged else None

    def _changed_modules(self, modules: dict[str, str], root: str) -> Iterator[str]:
        """Yield a reason for each local module whose content has changed since the trial imported it.

        `modules` holds the digest that each module had then, by its path relative to the folder `root`. If that folder
        is not on this machine, the files cannot be compared, and are taken to be unchanged.
        """
        for name, imported_digest in modules.items():
            if imported_digest == MIXED:  # the trial ran two versions of this module
                yield f"{name} changed while they were unfinished"
            elif self._is_folder(root):
                present_digest = self._content_digest(f"{root}/{name}")
                # A module outside the project stays behind when the project is moved, which is no change.
                was_left_behind = not present_digest and name.startswith("..")
                if present_digest != imported_digest and not was_left_behind:
                    yield f"{name} changed since they imported it"


def _steps_shared_too_long(record: TrialRecord, planned: TrialSpec) -> Iterator[str]:
    """Yield a reason for each key for which the trial took over more steps from another trial than is now allowed.

    A trial may start from another trial's checkpoint, which `record.origin` notes. The spec's `branch` section gives
    the last step up to which a key has no effect, so that trials with other values of the key can share those steps. If
    the user has since lowered that step, the trial holds steps that were trained with the wrong value. A key that
    `branch` no longer covers allows no steps, but a spec without any `branch` is not checked.
    """
    if not record.origin or not planned.settings.branch:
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


def warning(stale: Mapping[str, list[str]], total: int) -> list[str]:
    """Return one warning about all stale trials, or an empty list if there are none.

    `stale` holds the reasons of each stale trial, and `total` is the number of all trials.
    """
    if not stale:
        return []
    reasons = list(dict.fromkeys(reason for trial_reasons in stale.values() for reason in trial_reasons))
    shown = reasons[:MAX_REASONS_SHOWN]
    if len(reasons) > len(shown):
        shown.append(f"and {len(reasons) - len(shown)} more")
    verb = "is" if len(stale) == 1 else "are"
    return [
        f"{len(stale):,} of {total:,} trials {verb} stale: {'; '.join(shown)}. "
        "`sweep run --refresh` runs them again, and keeps the old results aside."
    ]
