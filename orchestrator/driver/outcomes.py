"""Why a trial that ran without an error has no score."""

from collections.abc import Collection, Sequence

from orchestrator.core.config import nearest


def never_reported(objectives: Sequence[str], reported: Collection[str], returned: str | None = None) -> str:
    """`returned` describes what its function gave back, if that was no result."""
    names = sorted(reported)
    metric = next((metric for metric in objectives if metric not in names), ", ".join(objectives))
    said = f"It reported: {', '.join(names[:50])}." if names else "It reported nothing."
    if returned:
        example = ", ".join(f"{name!r}: ..." for name in objectives)
        number = "a number, or " * (len(objectives) == 1)
        said = f"It returned {returned}. Return {number}a dict such as {{{example}}}."
    return f"The trial did not report its objective, {metric}. {said}{nearest(metric, names)}"
