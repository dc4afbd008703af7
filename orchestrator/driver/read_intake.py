"""Turns what a worker has seen a trial read into the record for the ledger."""

import functools
import os
from collections.abc import Iterable, Mapping

from orchestrator.core.reads import ABSENT, Read, ReadTable
from orchestrator.core.records import Used
from orchestrator.spec.trials import TrialSpec
from orchestrator.trial.dependencies.contents import variable_content


def used_record(trial_id: str, trial: TrialSpec, reads: Iterable[Read], table: ReadTable) -> Used:
    """Return the record of those reads that a later run can check from this machine.

    Left out are a variable that the worker did not get from here, and a file on a disk that only its node has. Either
    would make the trial stale at every run.
    """
    variables = {**os.environ, **trial.resources.env}
    new_reads, rows = table.number(read for read in reads if _can_be_checked(read, variables))
    return Used(id=trial_id, rows=rows, first_new=len(table.rows), new=new_reads)


def _can_be_checked(read: Read, variables: Mapping[str, str]) -> bool:
    if read.kind == "variable":
        return read.content == variable_content(read.name, variables)
    if read.kind in ("file", "listing") and read.given.startswith("/") and read.content != ABSENT:
        return _is_filled(read.given if read.kind == "listing" else os.path.dirname(read.given))
    return True


@functools.lru_cache(maxsize=1000)
def _has_entries(folder: str, _modified_ns: int) -> bool:
    with os.scandir(folder) as entries:
        return any(entries)


def _is_filled(folder: str) -> bool:
    """Tell whether a folder exists here and holds something. The mount point of another node's disk is empty."""
    try:
        return _has_entries(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return False
