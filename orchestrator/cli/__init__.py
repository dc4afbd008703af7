"""Defines the `sweep` command. Each command imports what it needs only when it runs, so that all start quickly."""

import gc
import os
import sys

# Importing these modules registers their commands.
from orchestrator.cli import browse, export, machines, manage, results, run, specs, trackers  # noqa: F401
from orchestrator.cli.common import app
from orchestrator.cli.console import redacted_console
from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.platforms import refuse_windows
from orchestrator.core.redaction import Redactor

STATUS_FAILED = 1
STATUS_WRONG_INPUT = 2


def main() -> None:
    """Run the command that the process was given, and exit with its status."""
    gc.set_threshold(100_000)  # a large sweep mostly adds objects, and collecting often costs a third of its plan
    with redacted_console():
        status = _run_command()
    if "ray" in sys.modules and isinstance(status, int):  # all is shut down, and unloading Ray would take a second
        os._exit(status)
    gc.freeze()  # or the interpreter would walk over all objects once more as it exits
    sys.exit(status)


def _run_command() -> int | str:
    """Run the command, print any error that is meant for users, and return the exit status.

    If the command ended with `sys.exit("message")`, the status is that message, which `main` passes to `sys.exit`.
    """
    try:
        refuse_windows()
        app(prog_name="sweep")
    except SweepError as error:
        print(Redactor()(str(error)), file=sys.stderr)
        return STATUS_WRONG_INPUT if isinstance(error, SpecError) else STATUS_FAILED
    except SystemExit as exit_request:  # Typer raises this even on success. It is caught so that `main` can exit fast
        return exit_request.code or 0
    return 0
