"""Describes which series of a user's program a trial's reports came from, and whether that is the one that counts.

A program may give an objective's name in several series, such as one for training and one for each fold.
`recipes.capture` tells them apart, and chooses one where that is evident. Otherwise `objective.series` must name one.
"""

from typing import NotRequired, TypedDict

from orchestrator.core.formatting import format_table

SERIES_FILE = "series.jsonl"  # in a trial's folder. A line has an objective, a series, a step and a report's metrics
# These are two of the reasons for which a series is not used.
REPEAT = "a repeat"
WORSE_PHASE = "of another phase"


class SeriesRow(TypedDict):
    """One series, as users are shown it."""

    name: str
    count: int  # of its values
    last: str  # its last value
    sample: str  # its first line, or "" if it comes from a library
    reason: str  # why it is not used, or "" if it may be
    is_stored: bool  # its values are in SERIES_FILE


class SeriesChoice(TypedDict):
    """How one objective of a trial was read."""

    counted: str  # the series that the reports came from
    evident: str  # the one that counts without `objective.series`, or "" if that is not evident
    has_ended: bool  # the program ran to its end. Otherwise `series` is empty
    series: list[SeriesRow]
    ends_with_mean: NotRequired[bool]  # the evident series ends with the mean of its values, if that can be told


def wanted_series(choice: SeriesChoice, picked: str | None) -> str:
    """Return the series that should give the score, or "" if the user has yet to pick one."""
    return picked or choice["evident"]


def row_of(choice: SeriesChoice, name: str) -> SeriesRow | None:
    """Return the trial's series of this name, or None if it has none."""
    return next((row for row in choice["series"] if row["name"] == name), None)


def series_error(metric: str, choice: SeriesChoice, picked: str | None) -> str | None:
    """Return why a trial's reports cannot give its score, or None if they are of the series that counts."""
    wanted = wanted_series(choice, picked)
    if wanted == choice["counted"]:
        return None
    offered = ", ".join(row["name"] for row in choice["series"] if not row["reason"])
    if not wanted and choice["has_ended"]:
        return f"It is not evident which series of {metric} is the score. `objective.series` picks one of {offered}."
    if row_of(choice, wanted) or not choice["has_ended"]:
        return f"Its {metric} was read from the series {choice['counted']}, and not from {wanted or 'the evident one'}."
    if picked:
        return f"The trial has no series {picked} of {metric}. It has {offered}."
    return f"The trial has {metric} only in the series {choice['counted']}, while other trials have it in {wanted}."


def series_refusal(metric: str, choice: SeriesChoice, picked: str | None) -> str | None:
    """Return `series_error` together with the trial's series, as the reason for which a sweep stops."""
    error = series_error(metric, choice, picked)
    if error is None:
        return None
    advice = "Add one of those settings to the command or to the spec. The trials that have run are not trained again."
    return f"{error}\n{series_table(choice)}\n{advice}"


def series_table(choice: SeriesChoice) -> str:
    """Return a table of a trial's series, each with the setting that picks it and a sample line."""
    rows = []
    for row in choice["series"]:
        is_evident = row["name"] == choice["evident"]
        remark = "counts" if is_evident else row["reason"]
        rows.append([f"objective.series={row['name']}", f"{row['count']:,}", row["last"], remark, row["sample"]])
    table = format_table(["to pick it", "values", "last", "remark", "first line"], rows)
    return "\n".join(f"  {line}" for line in table.splitlines())
