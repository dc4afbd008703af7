"""Runs a `sweep` command in the test's own process, which saves the second that a new one takes to start."""

import contextlib
import io
import sys
from unittest import mock

from orchestrator import cli
from tests.support.project import Finished


def sweep(*arguments, status=0):
    out, err = io.StringIO(), io.StringIO()
    command_line = mock.patch.object(sys, "argv", ["sweep", *map(str, arguments)])
    with command_line, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        actual_status = cli._run_command()
    return Finished(actual_status, out.getvalue(), err.getvalue()).expecting(status)
