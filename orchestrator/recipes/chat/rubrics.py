"""The templates that a judge is given."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding
from orchestrator.data import streams
from orchestrator.recipes.chat.sections import Judge

FIELD = re.compile(r"\{(\w[\w .-]*)\}")
OWN_FIELDS = ("prompt", "reference", "prediction")
CASE = """\
[Conversation]
{prompt}

[Reference answer]
{reference}

[Answer to grade]
{prediction}

"""
VERDICT = "Explain your grade briefly. Then end with a line of the form SCORE: number"


@dataclass(frozen=True)
class Rubric:
    text: str
    lowest: float = -math.inf
    highest: float = math.inf
    group_by: str | None = None  # a column whose values each get a mean

    def fill(self, fields: Mapping[str, str]) -> str:
        """In one pass, so that braces in the data stay as they are."""
        return FIELD.sub(lambda found: fields[found[1]], self.text)


BUILT_IN = {
    "general": Rubric(
        f"Grade an assistant's answer to the last message of a conversation.\n\n{CASE}"
        "Give 1 to an answer as correct and helpful as the reference, 0 to a wrong or useless one, and a number "
        f"between to the rest. Wording and length do not count. {VERDICT}",
        0,
        1,
    ),
    "rag": Rubric(
        f"Grade an assistant's answer, which should rest on the context.\n\n[Context]\n{{context}}\n\n{CASE}"
        "Give 1 to an answer that agrees with the reference and claims nothing beyond the context, 0 to a wrong or "
        f"unsupported one, and a number between to the rest. {VERDICT}",
        0,
        1,
    ),
    "mt-bench": Rubric(
        f"Grade an assistant's answer to the last message of a conversation.\n\n{CASE}"
        "Weigh correctness first, then relevance, depth and clarity. Use the reference to find mistakes. "
        f"Give a whole number from 1, the worst, to 10, the best. {VERDICT}",
        1,
        10,
        "category",
    ),
}


def is_file(template: str) -> bool:
    return template not in BUILT_IN and "{" not in template and "\n" not in template


def load(template: str) -> Rubric:
    if not is_file(template):
        return BUILT_IN.get(template) or Rubric(template)
    with streams.open_text(template) as file:
        return Rubric(file.read())


def faults(judge: Judge, examples: int, columns: Sequence[str]) -> Iterator[Finding]:
    """What keeps this judge from grading this validation data."""
    if examples > judge.max_rows:
        yield Finding(
            "evaluation.judge.max_rows",
            f"There are {examples:,} validation examples, but evaluation.judge.max_rows is {judge.max_rows}. "
            "Raise it, or keep fewer with data.sample.",
        )
    key, known = "evaluation.judge.template", [*OWN_FIELDS, *columns]
    try:
        fields = dict.fromkeys(FIELD.findall(load(judge.template).text))
    except TrialError as error:
        yield Finding(key, f"{key}: {error}")
        return
    if "prediction" not in fields:
        yield Finding(key, f"{key} must hold {{prediction}}.")
    for name in (name for name in fields if name not in known):
        yield Finding(key, f"{key} holds {{{name}}}, but the data has no such column.{did_you_mean(name, known)}")
