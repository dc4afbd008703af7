"""Recognizes the lines without an objective that say what the next lines are about."""

import re
from typing import NamedTuple

from orchestrator.core.metric_names import COUNTERS
from orchestrator.recipes.capture.readings import BEST, OVERALL, phase_of
from orchestrator.recipes.script.line_labels import PART, RUN
from orchestrator.recipes.script.parsing import Pair, Span

MAX_HEADING_LENGTH = 200
# A logger's prefix, or an earlier part of the line, ends in one of these.
PREFIX = re.compile(r".*(?:\] |\s[-|]\s|\b(?:INFO|DEBUG)\b(?::[\w.]*:)?)(?=.*[^\W\d]{2})")
WORD = re.compile(r"(?<![\w.])[^\W\d]+")
# A heading for a phase has no other words than these. So "Loading the test set" is none.
HEADING_WORD = re.compile(
    r"on|the|of|for|at|with|now|set|data|dataset|split|model|best|final|results?|metrics|scores|performance|epoch|step"
    r"|total|time|phase|stage|loop|start(?:ing)?|begin(?:ning)?|run(?:ning)?|fold|s|it|root"
)
# With one of these, a heading about training announces results. Otherwise it may only announce the start of the run.
TRAINING_RESULTS = re.compile(r"\b(?:set|data|dataset|split|results?|metrics|scores|performance)\b|:\s*$")
EPOCH_HEADING = re.compile(r"\W*(?:start(?:ing)?\s+)?epoch\W{1,3}(\d+)", re.IGNORECASE)
ROLE_HEADINGS = {
    BEST: re.compile(r"best iteration"),  # as LightGBM and XGBoost announce it
    OVERALL: re.compile(r"\b(?:cv|oof|overall|averaged?|mean|summary|all (?:runs|folds|seeds))\b"),
}


class Heading(NamedTuple):
    """What a line announces."""

    phase: str | None = None  # "" ends the phase before it, and begins none
    run: str = ""  # a fold, a seed or a repeat
    epoch: Span | None = None
    role: str = ""


def find_heading(line: str, pairs: list[Pair]) -> Heading | None:
    """Return what a line with these pairs announces, or None if it is no heading."""
    if len(line) > MAX_HEADING_LENGTH:
        return None
    prefix = PREFIX.match(line)
    start = prefix.end() if prefix else 0
    message = line[start:].lower()
    part = PART.search(line)
    run = part if part and part["fold"] else RUN.search(line)
    epoch = EPOCH_HEADING.match(line, start) or EPOCH_HEADING.match(line)
    has_results = any(pair.start >= start and pair.name.lower() not in (*COUNTERS, "time", "fold") for pair in pairs)
    roles = (role for role, pattern in ROLE_HEADINGS.items() if pattern.search(message))
    heading = Heading(
        phase=None if has_results else _announced_phase(message),
        run=re.sub(r"[\W_]", "", run[0].lower()) if run else "",
        epoch=epoch.span(1) if epoch else None,
        role="" if has_results or run else next(roles, ""),
    )
    return heading if heading != Heading() else None


def _announced_phase(message: str) -> str | None:
    words = (word.strip("_") for word in WORD.findall(message))
    phases = {phase_of(word) for word in words if not HEADING_WORD.fullmatch(word)}
    if not phases or "" in phases:
        return None
    if "train" in phases:
        return "train" if TRAINING_RESULTS.search(message) and not re.search("start|begin", message) else ""
    return "test" if "test" in phases else "val"
