"""Recognizes the lines without an objective that say what the next lines are about."""

import re
from typing import NamedTuple

from orchestrator.recipes.capture.readings import phase_of
from orchestrator.recipes.script.line_labels import PART, RUN
from orchestrator.recipes.script.parsing import Span

MAX_HEADING_LENGTH = 120
LOG_PREFIX = re.compile(r".*\b(?:INFO|DEBUG)\b(?:\W+(?:root|\w*[_.][\w.]*)\b)*")
WORD = re.compile(r"(?<![\w.])[^\W\d]\w*")
# A heading for a phase has no other words than these. So "Loading the test set" is none.
HEADING_WORD = re.compile(
    r"on|the|of|for|at|with|now|set|data|dataset|split|model|best|final|results?|metrics|scores|performance|epoch|step"
    r"|total|time|phase|stage|loop|start(?:ing)?|begin(?:ning)?|run(?:ning)?|fold|s|it"
)
EPOCH_HEADING = re.compile(r"\W*(?:start(?:ing)?\s+)?epoch\W{1,3}(\d+)", re.IGNORECASE)
BEST_ITERATION = re.compile(r"best iteration", re.IGNORECASE)  # as LightGBM and XGBoost announce it


class Heading(NamedTuple):
    """What a line announces."""

    phase: str | None = None  # "" announces training, which may just as well mean the whole run
    run: str = ""  # a fold, a seed or a repeat
    epoch: Span | None = None
    announces_best: bool = False


def find_heading(line: str) -> Heading | None:
    """Return what a line announces, or None if it is no heading."""
    if len(line) > MAX_HEADING_LENGTH:
        return None
    prefix = LOG_PREFIX.match(line)
    start = prefix.end() if prefix else 0
    part = PART.search(line, start)
    run = part if part and part["fold"] else RUN.search(line, start)
    epoch = EPOCH_HEADING.match(line, start)
    heading = Heading(
        phase=_announced_phase(WORD.findall(line.lower(), start)),
        run=re.sub(r"\W", "", run[0].lower()) if run else "",
        epoch=epoch.span(1) if epoch else None,
        announces_best=BEST_ITERATION.search(line) is not None,
    )
    return heading if heading != Heading() else None


def _announced_phase(words: list[str]) -> str | None:
    phases = {phase_of(word) for word in words if not HEADING_WORD.fullmatch(word)}
    if not phases or "" in phases:
        return None
    if "train" in phases:
        return "" if len(phases) == 1 or "on" not in words else "train"
    return "test" if "test" in phases else "val"
