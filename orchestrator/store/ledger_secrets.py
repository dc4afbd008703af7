"""Keeps secrets out of the records that go into a ledger, and out of what is read from an older release's."""

import dataclasses
import json
from typing import Any

from orchestrator.core.encoding import to_json
from orchestrator.core.records import Evaluated, Record, Run, StateChange, Warned
from orchestrator.core.redaction import Redactor, is_credential

# These fields hold what users and their programs wrote. Ids, names of files and metrics are never changed.
FREE_FIELDS = frozenset(
    ("spec", "config", "params", "written", "change", "changes", "values", "logged_params", "error", "text", "warnings")
)
VARIABLES_START = b'"env":{"'


def without_secrets(record: Record) -> Record:
    """Return a record whose messages lack this process's secrets and the passwords of addresses.

    Workers and specs hide the secrets that they know, but a message may also come from Ray or from the driver itself.
    """
    if isinstance(record, StateChange) and record.error:
        return dataclasses.replace(record, error=Redactor()(record.error))
    if isinstance(record, Evaluated) and record.result["error"]:
        result = record.result.copy()
        result["error"] = Redactor()(result["error"])
        return dataclasses.replace(record, result=result)
    if isinstance(record, Warned):
        return dataclasses.replace(record, text=Redactor()(record.text))
    if isinstance(record, Run):
        return dataclasses.replace(record, warnings=Redactor()(record.warnings))
    return record


class StoredSecrets:
    """Hides the secrets that earlier releases wrote into ledgers. The next snapshot is then written without them."""

    def __init__(self) -> None:
        self._redact = Redactor()

    def may_be_in(self, data: bytes) -> bool:
        """Tell quickly whether some lines of a ledger may hold a secret."""
        return VARIABLES_START in data or bool(self._redact.found_in(data.decode(errors="replace")))

    def hide(self, line: bytes) -> bytes:
        """Return a line of a ledger without secrets. Raises ValueError if it is no JSON object."""
        if not self.may_be_in(line):
            return line
        fields = json.loads(line)
        if not isinstance(fields, dict):
            raise ValueError("not a record")
        for name in FREE_FIELDS.intersection(fields):
            fields[name] = self._redact.data(_with_references(fields[name]))
        return to_json(fields).encode() + b"\n"


def _with_references(value: Any) -> Any:
    """Return a stored spec or configuration with a reference for each credential that `resources.env` writes out."""
    if not isinstance(value, dict) or not isinstance(value.get("resources"), dict):
        return value
    variables = value["resources"].get("env")
    if isinstance(variables, dict):
        for name, written in variables.items():
            if "${" not in str(written) and is_credential(name, str(written)):
                variables[name] = f"${{env:{name}}}"
    return value
