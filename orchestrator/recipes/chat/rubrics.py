"""Holds the rubrics: the templates of the question that a judge is asked about each answer."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding
from orchestrator.data import streams
from orchestrator.recipes.chat.sections import Judge

PLACEHOLDER = re.compile(r"\{(\w[\w .-]*)\}")
STANDARD_FIELDS = ("prompt", "reference", "prediction")  # a rubric may also name any column of the data
EXAMPLE_SECTION = """\
[Conversation]
{prompt}

[Reference answer]
{reference}

[Answer to grade]
{prediction}

"""
REPLY_FORMAT = "Explain your grade briefly. Then end with a line of the form SCORE: number"


@dataclass(frozen=True)
class Rubric:
    """A question with `{placeholders}`, and the range of the scores that it asks for."""

    text: str
    lowest: float = -math.inf
    highest: float = math.inf
    group_by: str | None = None  # a column whose values each get a mean score

    def fill(self, fields: Mapping[str, str]) -> str:
        """Return the question about one example. It takes one pass, so that braces in the data stay as they are."""
        return PLACEHOLDER.sub(lambda match: fields[match[1]], self.text)


BUILT_IN = {
    "general": Rubric(
        text=f"Grade an assistant's answer to the last message of a conversation.\n\n{EXAMPLE_SECTION}"
        "Give 1 to an answer as correct and helpful as the reference, 0 to a wrong or useless one, and a number "
        f"between to the rest. Wording and length do not count. {REPLY_FORMAT}",
        lowest=0,
        highest=1,
    ),
    "rag": Rubric(
        text="Grade an assistant's answer, which should rest on the context.\n\n"
        f"[Context]\n{{context}}\n\n{EXAMPLE_SECTION}"
        "Give 1 to an answer that agrees with the reference and claims nothing beyond the context, 0 to a wrong or "
        f"unsupported one, and a number between to the rest. {REPLY_FORMAT}",
        lowest=0,
        highest=1,
    ),
    "mt-bench": Rubric(
        text=f"Grade an assistant's answer to the last message of a conversation.\n\n{EXAMPLE_SECTION}"
        "Weigh correctness first, then relevance, depth and clarity. Use the reference to find mistakes. "
        f"Give a whole number from 1, the worst, to 10, the best. {REPLY_FORMAT}",
        lowest=1,
        highest=10,
        group_by="category",
    ),
}


def is_file(template: str) -> bool:
    """Tell whether `evaluation.judge.template` is a path, and neither a built-in name nor the rubric's own text."""
    return template not in BUILT_IN and "{" not in template and "\n" not in template


def load(template: str) -> Rubric:
    """Return the rubric that `evaluation.judge.template` gives. Raises TrialError if its file cannot be read."""
    if template in BUILT_IN:
        return BUILT_IN[template]
    if not is_file(template):
        return Rubric(text=template)
    with streams.open_text(template) as file:
        return Rubric(text=file.read())


def check_against_data(
    judge: Judge, examples: int, columns: Sequence[str], split: str = "validation"
) -> Iterator[Finding]:
    """Yield an error for each thing that keeps this judge from grading a split of this size and these columns."""
    is_test = split == "test"
    if examples > judge.max_rows:
        yield Finding(
            key="evaluation.judge.max_rows",
            message=f"There are {examples:,} {split} examples, but evaluation.judge.max_rows is {judge.max_rows}. "
            f"Raise it, or keep fewer {'in data.test' if is_test else 'with data.sample'}.",
        )
    key = "evaluation.judge.template"
    try:
        rubric = load(judge.template)
    except TrialError as error:
        yield Finding(key=key, message=f"{key}: {error}")
        return
    used_fields = dict.fromkeys(PLACEHOLDER.findall(rubric.text))
    if "prediction" not in used_fields:
        yield Finding(key=key, message=f"{key} must hold {{prediction}}.")
    known_fields = [*STANDARD_FIELDS, *columns]
    for name in used_fields:
        if name not in known_fields:
            suggestion = did_you_mean(name, known_fields)
            data = "data.test" if is_test else "the data"
            yield Finding(key=key, message=f"{key} holds {{{name}}}, but {data} has no such column.{suggestion}")
