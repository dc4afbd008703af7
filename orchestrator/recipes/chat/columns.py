"""Matches the columns that the `data` keys name to a table's header."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.core.findings import Finding, Level
from orchestrator.data import tables
from orchestrator.data.cells import fold
from orchestrator.data.faults import TableError
from orchestrator.recipes.chat import advice, layouts
from orchestrator.recipes.chat.sections import PROMPT_COLUMNS, Data

# A table of several files needs the columns of these keys in only some of its files.
KEYS_OPTIONAL_PER_FILE = ("system", "history", "parent_id")


class WantedColumn(NamedTuple):
    """A column to look for."""

    key: str  # the name under `data.` that asks for it
    name: str
    required: bool


def wanted_columns(data: Data, split: str) -> list[WantedColumn]:
    """Return the columns that the `data` keys ask of a split's table."""
    if data.text:
        return [WantedColumn(key="text", name=data.text, required=True)]
    if data.messages:
        wanted = [WantedColumn(key="messages", name=data.messages, required=True)]
    else:
        has_default_prompt = data.prompt == PROMPT_COLUMNS
        wanted = [WantedColumn(key="prompt", name=name, required=not has_default_prompt) for name in data.prompt]
        wanted.append(WantedColumn(key="answer", name=data.answer, required=True))
    is_training = split == "train"
    if data.system:  # a list of messages may bring its own system text
        wanted.append(WantedColumn(key="system", name=data.system, required=is_training and not data.messages))
    if data.history:
        wanted.append(WantedColumn(key="history", name=data.history, required=is_training))
    if data.parent_id:
        wanted.append(WantedColumn(key="parent_id", name=data.parent_id, required=is_training))
    return [column for column in wanted if column.name]


class ColumnSelection:
    """The columns of one table that training uses. `findings` tells of those that are missing or ambiguous."""

    def __init__(self, table_name: str, header: Sequence[str], data: Data, split: str) -> None:
        self.findings: list[Finding] = []
        self._table_name = table_name
        self._header = header
        self._needed_in_every_file: dict[str, bool] = {}  # for each column that was found
        for column in wanted_columns(data, split):
            self._look_for(column)
        self._require_a_default_prompt(data)
        self._look_for_id(data)
        if split == "train":
            self._warn_of_missing_system(data)
        if not data.text:
            self._look_for_template_columns()

    @property
    def required(self) -> list[str]:
        """The columns that every file of the table must have."""
        return [name for name, needed in self._needed_in_every_file.items() if needed]

    @property
    def optional(self) -> list[str]:
        """The columns that count in the files which have them."""
        return [name for name, needed in self._needed_in_every_file.items() if not needed]

    def _has(self, name: str | None) -> bool:
        """Tell whether a column of this name has been looked for and found."""
        return name in self._needed_in_every_file

    def _look_for(self, column: WantedColumn) -> None:
        """Select the column if the header has it. Add a finding if it is ambiguous, or required and missing."""
        required = [column.name] if column.required else []
        try:
            matches = tables.match_columns(self._table_name, self._header, required, optional=[column.name])
        except TableError as error:
            guess = "" if self.findings else advice.guess_layout(self._header)
            self.findings.append(Finding(key=f"data.{column.key}", message=f"data.{column.key}: {error}{guess}"))
            return
        if matches:
            self._needed_in_every_file[column.name] = column.required and column.key not in KEYS_OPTIONAL_PER_FILE

    def _require_a_default_prompt(self, data: Data) -> None:
        """Add a finding if `data.prompt` is at its default and the table has none of those columns. One is enough."""
        uses_default_prompt = not data.messages and not data.text and data.prompt == PROMPT_COLUMNS
        if uses_default_prompt and not any(map(self._has, PROMPT_COLUMNS)):
            self._look_for(WantedColumn(key="prompt", name=PROMPT_COLUMNS[0], required=True))

    def _look_for_id(self, data: Data) -> None:
        """Require the column of ids if the table has a column of parents. Add a finding if the two are one column."""
        if data.parent_id == data.id:
            message = f"data.id and data.parent_id are both {data.id}. Name two columns."
            self.findings.append(Finding(key="data.parent_id", message=message))
        elif self._has(data.parent_id):
            self._look_for(WantedColumn(key="id", name=data.id, required=True))

    def _warn_of_missing_system(self, data: Data) -> None:
        if data.system and data.messages and not self._has(data.system) and not self.findings:
            message = f"data.system has no effect, since {self._table_name} has no column {data.system}."
            self.findings.append(Finding(key="data.system", message=message, level=Level.WARNING))

    def _look_for_template_columns(self) -> None:
        """Select the columns of tools and of template variables, unless a `data` key already uses them."""
        taken = {fold(name) for name in self._needed_in_every_file}
        for name in layouts.TEMPLATE_COLUMNS:
            if fold(name) not in taken:
                self._look_for(WantedColumn(key=name, name=name, required=False))
