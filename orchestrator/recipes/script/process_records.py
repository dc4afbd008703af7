"""Holds the worker's end of the folder in which a script's Python processes record their starts and failures.

`trial/startup/script_process.py` is the sending end.
"""

import ast
import contextlib
import marshal
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.recipes.script.events import MARSHAL_VERSION
from orchestrator.recipes.script.failure_cause import Failure
from orchestrator.trial.startup import script_process


class ProcessRecords:
    """The records of one script's processes.

    Attributes:
        folder: A temporary folder, which lasts until `close`.
    """

    def __init__(self, pipes: Sequence[int], environment: Mapping[str, str], separates_ranks: bool) -> None:
        """Create the folder, with the settings that each process reads.

        Args:
            pipes: The writing ends of the script's standard output and standard error.
            environment: The variables that the script starts with.
            separates_ranks: A process of a rank other than 0 is to print to pipes of its own.
        """
        self._temporary = tempfile.TemporaryDirectory(prefix="sweep-script-", ignore_cleanup_errors=True)
        self.folder = self._temporary.name
        settings = {
            "pipes": [script_process.pipe_identity(descriptor) for descriptor in pipes],
            "separates_ranks": separates_ranks,
            "rank_variables": {name: environment.get(name, "") for name in script_process.RANK_VARIABLES},
        }
        Path(self.folder, script_process.SETTINGS_FILE).write_bytes(marshal.dumps(settings, MARSHAL_VERSION))
        self._file = Path(self.folder, script_process.RECORDS_FILE)
        self._file.touch()

    def has_python_started(self) -> bool:
        """Tell whether any process of the script has loaded our sitecustomize."""
        return bool(self._records())

    def failures(self, lines_before_failure: Mapping[int, list[str]]) -> list[Failure]:
        """Return the failures in the order in which they came, each with the lines that its process id is given."""
        return [
            Failure(**fields, earlier_lines=lines_before_failure.get(fields["process_id"], ()))
            for kind, fields in self._records()
            if kind == "failure"
        ]

    def close(self) -> None:
        """Remove the folder."""
        self._temporary.cleanup()

    def _records(self) -> list[tuple[str, dict[str, Any]]]:
        """Return the kind and the fields of each record. One that a full disk has cut short is left out."""
        records = []
        with contextlib.suppress(OSError):
            for line in self._file.read_text().splitlines():
                with contextlib.suppress(SyntaxError, ValueError):
                    fields = ast.literal_eval(line)
                    records.append((fields.pop("kind"), fields))
        return records
