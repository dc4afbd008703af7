"""Which stored results today's code would not give: a module that they imported, or their recipe, has changed."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from orchestrator.core.scoring.objective import Objective
from orchestrator.core.trial_record import MIXED, TrialRecord
from orchestrator.core.usercode import code_root
from orchestrator.core.values import flatten, is_within
from orchestrator.outcomes.migrations.correction import Evidence
from orchestrator.outcomes.migrations.corrections import corrections_since
from orchestrator.recipes import registry
from orchestrator.spec.inputs import content_or_none
from orchestrator.spec.trials import TrialSpec
from orchestrator.trial.overlay import on_disk

SHOWN = 5
Output = Callable[[str], str]  # what a trial printed, by its id


class Staleness:
    def __init__(self, recipe: str | None, objectives: Sequence[Objective] = (), output: Output = lambda _: "") -> None:
        self._recipe, self._objectives, self._output = (
            registry.load_stored(recipe) if recipe else None,
            tuple(x.metric for x in objectives),
            output,
        )
        self._source = functools.cache(_source)
        self._content, self._exists = functools.cache(content_or_none), functools.cache(os.path.isdir)

    def among(self, trials: Iterable[tuple[TrialRecord, TrialSpec | None]]) -> dict[str, list[str]]:
        """The stale ones, each with its reasons."""
        return {record.id: reasons for record, planned in trials if (reasons := self.reasons(record, planned))}

    def reasons(self, record: TrialRecord, planned: TrialSpec | None = None) -> list[str]:
        """Without `planned`, its code is looked for where it lay when it ran."""
        if not record.starts or not self._recipe:
            return []
        later = corrections_since(self._recipe, record.revision)
        code, file = functools.partial(self._code, record, planned), functools.partial(self._file, record, planned)
        evidence = Evidence(self._objectives, lambda: self._output(record.id), code, file)
        affected = (x for x in later if x.applies_to(record, evidence))
        found = [f"they ran before a fix: {x.summary}" for x in affected]
        if record.origin and planned and (now := planned.settings.branch):
            early = (key for key, step in record.origin["branch"].items() if _allowed(now, key) < step)
            found += [f"they took steps from another trial in which `branch` now has {key} act" for key in early]
        if record.modules:
            found += self._changed(record.modules, _root_of(record, planned))
        return found

    def _code(self, record: TrialRecord, planned: TrialSpec | None) -> str:
        files = [x.location for x in planned.inputs.values()] if planned else list(_files_of(record).values())
        files += [f"{_root_of(record, planned)}/{name}" for name in record.modules]
        return "\n".join(self._source(file) for file in files if file.endswith(".py"))

    def _file(self, record: TrialRecord, planned: TrialSpec | None, key: str) -> str | None:
        path = planned.inputs[key].location if planned and key in planned.inputs else _files_of(record).get(key, "")
        return path if path.startswith("/") and self._content(path) == record.inputs.get(key) else None

    def _changed(self, modules: dict[str, str], root: str) -> Iterator[str]:
        for name, content in modules.items():
            if content == MIXED:
                yield f"{name} changed while they were unfinished"
            elif self._exists(root) and (now := self._content(f"{root}/{name}")) != content:
                if now or not name.startswith(".."):  # one outside the project stays behind when that is moved
                    yield f"{name} changed since they imported it"


def _allowed(branch: dict[str, int], key: str) -> int:
    return min((step for name, step in branch.items() if is_within(key, name) or is_within(name, key)), default=0)


def _root_of(record: TrialRecord, planned: TrialSpec | None) -> str:
    if planned:
        return planned.code_root
    return code_root(_files_of(record), record.config.get("folder"))


def _files_of(record: TrialRecord) -> dict[str, str]:
    values = flatten(record.config)
    return {key: re.sub(r"(?<=\.py):[\w.]+$", "", str(values.get(key))) for key in record.inputs}


def _source(file: str) -> str:
    return (on_disk(file) or b"").decode(errors="replace")


def warning(stale: Mapping[str, list[str]], total: int) -> list[str]:
    """At most one text. `stale` holds each stale trial's reasons."""
    if not stale:
        return []
    reasons = list(dict.fromkeys(reason for own in stale.values() for reason in own))
    why = "; ".join(reasons[:SHOWN]) + f"; and {len(reasons) - SHOWN} more" * (len(reasons) > SHOWN)
    return [
        f"{len(stale):,} of {total:,} trials {'is' if len(stale) == 1 else 'are'} stale: {why}. "
        "`sweep run --refresh` runs them again, and keeps the old results aside."
    ]
