"""Shortens the stored error of a trial, which may be a whole traceback, to the line that matters."""

import re

MISSING_OBJECTIVE = re.compile(r"The \w+ did not report its objective.*")
EXCEPTION_LINE = re.compile(r"^[\w.]+(?:Error|Exception): .*", re.MULTILINE)
SCRIPT_EXIT = re.compile(r"The script.*? (exited with status .*?)\. Its last lines[\w ]*:$")
CAUSE_LABEL = "The cause: "  # it begins a line that names the cause, where the quoted output would suggest another
STATED_CAUSE = re.compile(f"^{CAUSE_LABEL}(.*)", re.MULTILINE)
# What differs between trials that fail alike: addresses, ids, the names of temporary files, and numbers.
INCIDENTALS = re.compile(r"0x[0-9a-f]+|[0-9a-f]{12,}|(?:sweep-script-|\btmp)\w{8}\b|\d+(?:\.\d+)?(?:e-?\d+)?")


def error_summary(error: str | None) -> str:
    """Return the line of an error that names its cause, or "" for no error.

    For a script that failed, the line also says how the script exited.
    """
    first_line, _, rest = _without_quoted_output(error or "").partition("\n")
    cause = cause_line(rest)
    script_exit = SCRIPT_EXIT.match(first_line)
    if script_exit:
        return f"{cause} (the script {script_exit[1]})"
    return cause or first_line


def error_signature(error: str) -> str:
    """Return a text that errors share when they have one cause: the line that names it, less numbers and ids."""
    cause = cause_line(_without_quoted_output(error))
    return INCIDENTALS.sub("N", cause)[:300]


def _without_quoted_output(error: str) -> str:
    """Cut an error about a missing objective to its first line. The rest quotes the program, and names no cause."""
    missing_objective = MISSING_OBJECTIVE.match(error)
    return missing_objective[0] if missing_objective else error.strip()


def cause_line(error: str) -> str:
    """Return the cause that an error states, or else the last line that names an exception, or else the last line.

    The exception is not always last, since Hydra prints advice after it.
    """
    exception_lines: list[str] = STATED_CAUSE.findall(error) or EXCEPTION_LINE.findall(error)
    return exception_lines[-1] if exception_lines else error.rpartition("\n")[2]
