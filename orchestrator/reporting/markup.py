"""Writes a table as Markdown or as LaTeX, in which every cell shows exactly its text."""

import re
from collections.abc import Callable, Sequence

from orchestrator.core.formatting import Table, printable

MARKDOWN_SPECIAL = re.compile(
    r"""[\\`*\[\]|~$&<>]
      | (?<![^\W_])_ | _(?![^\W_])  # an underscore within a word means nothing
      | :(?=[\w/+-]) | (?<=www)\. | @ | \#(?=\d)  # these would make links, emoji and mentions
    """,
    re.VERBOSE,
)
MARKDOWN_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "&#64;"}
LATEX_REPLACEMENTS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "…": r"\ldots{}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # at the start of a row, these would belong to `\\`
}


def markdown(table: Table) -> str:
    """Return a table in GitHub's Markdown, followed by its title as a caption."""
    header = _cells(table.header, _markdown_text)
    rows = [header, ["---"] * len(header), *(_cells(row, _markdown_text) for row in table.rows)]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", _markdown_text(_caption(table))])


def latex(table: Table) -> str:
    """Return a table as a `tabular` that needs no package, under a comment with its title."""
    header, *rows = (" & ".join(_cells(row, _latex_text)) + r" \\" for row in (table.header, *table.rows))
    return "\n".join(
        [
            f"% {_latex_text(_caption(table))}",
            rf"\begin{{tabular}}{{{'l' * len(table.header)}}}",
            r"\hline",
            header,
            r"\hline",
            *rows,
            r"\hline",
            r"\end{tabular}",
        ]
    )


def _caption(table: Table) -> str:
    return f"{table.title} {table.more}".rstrip()


def _cells(row: Sequence[str], escape: Callable[[str], str]) -> list[str]:
    return [escape(cell) for cell in row]


def _markdown_text(text: str) -> str:
    return MARKDOWN_SPECIAL.sub(lambda match: MARKDOWN_ENTITIES.get(match[0], f"\\{match[0]}"), printable(text))


def _latex_text(text: str) -> str:
    escaped = "".join(LATEX_REPLACEMENTS.get(character, character) for character in printable(text))
    return re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would become a dash
