"""Reads the Markdown tables in which benchmarks such as lm-evaluation-harness print their results.

Such a table has the columns `Metric` and `Value`, and as a rule one for the task. A blank cell before the metric
repeats the cell above it, and a task that begins with a dash belongs to the group above it.
"""

import re
from collections import defaultdict
from typing import NamedTuple

TASK_COLUMNS = ("tasks", "task", "groups")
MEMBER_PREFIX = re.compile(r"\s*- ")
VALUE = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|-?inf", re.IGNORECASE)


class Result(NamedTuple):
    """One value of a table."""

    text: str
    standard_error: float | None
    line: str

    @property
    def value(self) -> float:
        """The value as a number."""
        return float(self.text)


class _Variant(NamedTuple):
    """What tells apart the rows that have the same task and the same metric."""

    group: str
    filter: str
    shots: str


class _Task(NamedTuple):
    """A task or a group, with the length of the indent and the dash before it."""

    name: str
    depth: int


class ResultTables:
    """Collects the results of all tables in a command's output."""

    def __init__(self) -> None:
        self._columns: list[str] = []  # those of the table that is being printed, if there is one
        self._tasks: list[_Task] = []  # the latest row's task, after the groups that it belongs to
        self._filter = ""
        self._shots = ""
        self._results: dict[tuple[str, str], dict[_Variant, Result]] = defaultdict(dict)  # by the task and the metric

    def read(self, line: str) -> bool:
        """Take in the next line, and tell whether it is a row of a table of results."""
        text = line.strip()
        if not text.startswith("|") or not text.endswith("|"):
            self._columns = []
            return False
        cells = text[1:-1].split("|")
        headings = [cell.strip().lower() for cell in cells]
        if "metric" in headings and "value" in headings:
            self._columns = ["task" if heading in TASK_COLUMNS else heading for heading in headings]
            self._tasks = []
            self._filter = ""
            self._shots = ""
        elif len(cells) == len(self._columns):
            self._read_row(dict(zip(self._columns, cells, strict=True)), line)
        return bool(self._columns)

    def _read_row(self, row: dict[str, str], line: str) -> None:
        if row.get("task", "").strip():
            self._begin_task(row["task"])
        self._filter = row.get("filter", "").strip() or self._filter
        self._shots = row.get("n-shot", "").strip() or self._shots
        metric = row["metric"].strip()
        value = row["value"].strip()
        if not metric or not VALUE.fullmatch(value):  # a group may have no value of its own
            return
        error = row.get("stderr", "").strip()
        has_error = VALUE.fullmatch(error) is not None and float(error) > 0
        *groups, task = [task.name for task in self._tasks] or [""]
        variant = _Variant(group="/".join(groups), filter=self._filter, shots=self._shots)
        self._results[task, metric][variant] = Result(value, float(error) if has_error else None, line)

    def _begin_task(self, cell: str) -> None:
        prefix = MEMBER_PREFIX.match(cell)
        depth = prefix.end() if prefix else 0
        groups = [task for task in self._tasks if task.depth < depth]
        self._tasks = [*groups, _Task(name=cell[depth:].strip(), depth=depth)]
        self._filter = ""
        self._shots = ""

    def results(self) -> dict[str, Result]:
        """Return the results by name, such as `arc_easy/acc`.

        Where several rows would have one name, each also gets what tells it apart, as in `gsm8k/exact_match/strict`.
        """
        named: dict[str, Result] = {}
        for (task, metric), by_variant in self._results.items():
            groups, filters, shots = (set(values) for values in zip(*by_variant, strict=True))
            for variant, result in by_variant.items():
                parts = [
                    variant.group if len(groups) > 1 else "",
                    task,
                    metric,
                    variant.filter if len(filters) > 1 else "",
                    f"{variant.shots}-shot" if len(shots) > 1 and variant.shots else "",
                ]
                named["/".join(filter(None, parts))] = result
        return named
