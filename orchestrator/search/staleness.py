"""Which stored results today's code would not give: a module that they imported, or their recipe, has changed."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from orchestrator import recipes
from orchestrator.core.history import MIXED, TrialRecord
from orchestrator.core.usercode import code_root
from orchestrator.core.values import flatten
from orchestrator.spec.inputs import content_or_none
from orchestrator.spec.trials import TrialSpec

SHOWN = 5


class Staleness:
    def __init__(self, recipe: str | None) -> None:
        self._recipe = recipe
        self._content, self._exists = functools.cache(content_or_none), functools.cache(os.path.isdir)

    def among(self, trials: Iterable[tuple[TrialRecord, TrialSpec | None]]) -> dict[str, list[str]]:
        """The stale ones, each with its reasons."""
        return {record.id: reasons for record, planned in trials if (reasons := self.reasons(record, planned))}

    def reasons(self, record: TrialRecord, planned: TrialSpec | None = None) -> list[str]:
        """Without `planned`, its code is looked for where it lay when it ran."""
        if not record.starts or self._recipe not in recipes.NAMES:
            return []
        later = recipes.load(self._recipe).corrections[record.revision :]
        found = [f"they ran before a fix: {x.summary}" for x in later if x.affects(record)]
        if record.modules:
            found += self._changed(record.modules, _root_of(record, planned))
        return found

    def _changed(self, modules: dict[str, str], root: str) -> Iterator[str]:
        for name, content in modules.items():
            if content == MIXED:
                yield f"{name} changed while they were unfinished"
            elif self._exists(root) and (now := self._content(f"{root}/{name}")) != content:
                if now or not name.startswith(".."):  # one outside the project stays behind when that is moved
                    yield f"{name} changed since they imported it"


def _root_of(record: TrialRecord, planned: TrialSpec | None) -> str:
    if planned:
        return planned.code_root
    values = flatten(record.config)
    files = {key: re.sub(r"(?<=\.py):[\w.]+$", "", str(values.get(key))) for key in record.inputs}
    return code_root(files, values.get("folder"))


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
