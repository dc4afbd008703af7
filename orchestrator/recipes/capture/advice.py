"""Suggests a value for `metrics.patterns` that reads the objective from a given printed line."""

import re

from orchestrator.recipes.capture.readings import phase_of

NUMBER = r"[-+]?[.\d]+(?:[eE][-+]?\d+)?"
WORD = re.compile(r"\b[^\W\d]{2,}\b")
REGEX_SYNTAX = re.compile(r"[][(){}.*+?^$|\\]")  # re.escape would also escape spaces, which is harder to read


def pattern_advice(line: str, objective: str, label: str) -> str:
    """Return a message that quotes the line, and gives a pattern for the first number after the last `label` in it."""
    landmark = _landmark_before(label, line)
    # The prefix keeps the pattern from matching other kinds of line, or an earlier label in this one.
    if not landmark:
        prefix = ""
    elif landmark == label:
        prefix = r".*"
    else:
        prefix = rf"\b{landmark}\b.*"

    boundary = r"\b" if label[0].isalnum() else ""
    escaped_label = REGEX_SYNTAX.sub(r"\\\g<0>", label)
    pattern = rf"{prefix}{boundary}{escaped_label}\D*?(?P<{objective}>{NUMBER})"
    return f"The line: `{shorten(line)}`. To say which number counts: {as_setting(pattern)}"


def _landmark_before(label: str, line: str) -> str:
    """Return a word before the line's last label that tells this kind of line from others, or "" if there is none.

    That is the nearest word for a phase, or else the nearest word.
    """
    label_starts = [match.start() for match in re.finditer(rf"(?<!\w){re.escape(label)}(?!\w)", line)]
    label_start = max(label_starts, default=line.rfind(label))
    words: list[str] = WORD.findall(line[: max(label_start, 0)])
    for word in reversed(words):
        if phase_of(word):
            return word
    return words[-1] if words else ""


def as_setting(pattern: str) -> str:
    """Return the line of YAML that sets this pattern, in backticks."""
    quoted = pattern.replace("'", "''")
    return f"`metrics.patterns: ['{quoted}']`"


def shorten(line: str, width: int = 200) -> str:
    """Return the line cut to a width. It is cut between words, since half of a secret would not be redacted."""
    line = line.strip()
    if len(line) <= width:
        return line
    return line[:width].rpartition(" ")[0] + " …"
