"""The `sweep` command. Each command imports what it needs when it runs, so that `plan` starts quickly."""

import gc
import os
import sys

from orchestrator.cli import browse, machines, manage, results, run, specs, trackers
from orchestrator.cli.common import app
from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.platforms import refuse_windows

__all__ = ["browse", "machines", "main", "manage", "results", "run", "specs", "trackers"]


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(100_000)  # a large sweep mostly adds objects, and collecting often costs a third of its plan
    status: object = 0
    try:
        refuse_windows()
        app(prog_name="sweep")
    except SweepError as error:
        print(error, file=sys.stderr)
        status = 2 if isinstance(error, SpecError) else 1
    except SystemExit as leaving:
        status = leaving.code or 0
    if "ray" in sys.modules and isinstance(status, int):  # all is shut down, and unloading Ray takes a second
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # or the exit would walk over all of them again
    sys.exit(status)  # type: ignore[arg-type]
