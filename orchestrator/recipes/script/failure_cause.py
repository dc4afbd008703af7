"""Works out why a script has failed, from what each of its Python processes recorded as it failed.

The last failure is the script's cause, unless it only passes on that of a child, as a launcher's does. Of ranks that
fail together, the first is the cause. An exception that was handled is never recorded, and so is never taken for it.
"""

import dataclasses
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.core.error_text import CAUSE_LABEL, EXCEPTION_LINE, cause_line
from orchestrator.recipes.script.supervisor import SIGNAL_STATUS_BASE

TAIL_LINES = 20
TAIL_WIDTH = 600
# A rank that fails closes its connections before it gets to its exception, so the others may be recorded first.
LOST_PEER = re.compile(r"(closed|reset) by (remote )?peer|Connection was likely closed|remote process exited")


@dataclass(kw_only=True)
class Failure:
    """An uncaught exception of one Python process, or its call of `sys.exit` with a message or a status."""

    process_id: int
    started: float  # when the process began
    rank: int | None  # as a launcher in the command has given it
    status: int
    leads_session: bool  # as the script's own process does
    is_uncaught: bool
    message: str  # as given to `sys.exit`
    exception: str = ""  # its type and message. For an exit, the exception that was being handled
    traceback: str = ""
    child_status: int | None = None  # set if the exception only says that a child has failed
    earlier_lines: Sequence[str] = ()  # the last that its rank had printed, if those are known

    @property
    def says_why(self) -> bool:
        """Whether it has more to tell than a status."""
        return bool(self.message or self.exception)

    @property
    def exception_line(self) -> str:
        """The line that names the exception. One that quotes another, as a DataLoader's does, gives the other's."""
        lines: list[str] = EXCEPTION_LINE.findall(self.exception)
        return lines[-1] if lines else self.exception.strip().partition("\n")[0]


def describe_last_lines(lines: Sequence[str], when: str = "") -> str:
    """Return the last lines of output, for an error message. `when` continues the words "Its last lines"."""
    if not lines:
        return "It printed nothing."
    return "\n".join([f"Its last lines{when}:", *map(_cut_to_width, lines[-TAIL_LINES:])])


def describe_failure(status: int, last_lines: Sequence[str], failures: Sequence[Failure], was_watched: bool) -> str:
    """Return a script's exit status, last lines and cause, in words that continue "The script ...".

    Args:
        failures: What its Python processes have recorded, in order.
        was_watched: Some process was able to record a failure.
    """
    failure, was_passed_on = _first_cause(_last_of_each_process(failures), status)
    when = ""
    if failure is None:
        cause = _unrecorded_cause(status, last_lines) if was_watched else ""
    elif failure.child_status is not None:
        cause = _childs_cause(failure.child_status)
    elif was_passed_on:  # the script's last lines are the launcher's
        last_lines = _lines_until(failure) or last_lines
        when = "" if failure.rank is None else f" as rank {failure.rank} failed"
        cause = _own_cause(failure, last_lines, is_traceback_shown=True)
    else:
        is_shown = failure.is_uncaught or any(failure.exception_line in line for line in last_lines)
        cause = _own_cause(failure, last_lines, is_traceback_shown=is_shown)

    signal_name = _signal_name(status - SIGNAL_STATUS_BASE)
    text = f"exited with status {status}" + (f" ({signal_name})" if signal_name else "")
    text += f". {describe_last_lines(last_lines, when)}"
    cause = _cut_to_width(cause)
    if cause and cause != cause_line(text):
        text += f"\n{CAUSE_LABEL}{cause}"
    return text


def _last_of_each_process(failures: Sequence[Failure]) -> list[Failure]:
    """Return one failure for each process, since a program can catch its own exit and fail later."""
    by_process: dict[int, Failure] = {}
    for failure in failures:
        earlier = by_process.get(failure.process_id)
        if earlier and not failure.says_why and failure.status == earlier.status:
            # multiprocessing catches a child's exit, and then exits with the same status.
            by_process[failure.process_id] = dataclasses.replace(earlier, earlier_lines=failure.earlier_lines)
        else:
            by_process.pop(failure.process_id, None)
            by_process[failure.process_id] = failure
    return list(by_process.values())


def _first_cause(failures: Sequence[Failure], status: int) -> tuple[Failure | None, bool]:
    """Return the failure that has ended a script with this status, and whether a launcher has passed it on."""
    if not failures:
        return None, False
    *earlier, last = failures
    cannot_be_survived = last.rank is not None or (last.is_uncaught and last.leads_session)
    if last.status != status and not cannot_be_survived:
        return None, False  # the script went on after it, and ended for another reason

    launcher = None
    while earlier and _passes_on(last, earlier[-1]):
        launcher = last
        last = earlier.pop()
    ranks = [last]
    while earlier and last.rank is not None and earlier[-1].rank not in (None, *(other.rank for other in ranks)):
        ranks.insert(0, earlier.pop())

    own_failures = [failure for failure in ranks if not LOST_PEER.search(failure.exception)]
    if not own_failures and launcher and launcher.child_status not in (None, last.status):
        return launcher, False  # the peer that they have lost was killed
    was_passed_on = launcher is not None or last.rank is not None
    return (own_failures or ranks)[0], was_passed_on


def _passes_on(failure: Failure, previous: Failure) -> bool:
    """Tell whether a process has failed only because another one did, which it had started."""
    if previous.started < failure.started:
        return False
    if failure.child_status is not None:
        # A rank may be killed between its exception and its exit.
        return failure.child_status == previous.status or previous.rank is not None
    return not failure.says_why and failure.status == previous.status


def _lines_until(failure: Failure) -> list[str]:
    """Return what a rank had printed when it failed, and then its traceback or its message."""
    lines = list(failure.earlier_lines)
    has_printed_traceback = not failure.is_uncaught and any(failure.exception_line in line for line in lines)
    if not has_printed_traceback:
        lines += failure.traceback.splitlines()
    lines += failure.message.splitlines()
    return [line for line in lines if line.strip()]


def _own_cause(failure: Failure, last_lines: Sequence[str], is_traceback_shown: bool) -> str:
    """Return the line that says why a process has failed. After a bare status, that is the last that it printed."""
    if failure.message.strip():
        return failure.message.strip().partition("\n")[0]
    if failure.exception and is_traceback_shown:
        return failure.exception_line
    lines = failure.earlier_lines or last_lines
    return lines[-1] if lines else ""


def _childs_cause(child_status: int) -> str:
    """Return the cause where only a launcher has recorded anything. Its own message differs from trial to trial."""
    signal_name = _signal_name(-child_status)
    if signal_name:
        return f"A process that it started was killed by {signal_name}"
    return f"A process that it started exited with status {child_status}"


def _unrecorded_cause(status: int, last_lines: Sequence[str]) -> str:
    """Return the cause where no process has recorded one, so that any traceback before the last line was handled."""
    last_line = last_lines[-1] if last_lines else ""
    signal_name = _signal_name(status - SIGNAL_STATUS_BASE)
    if signal_name and EXCEPTION_LINE.match(last_line):
        return f"It was killed by {signal_name}"
    return last_line


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else ""


def _cut_to_width(line: str) -> str:
    """Cut a long line between words, since half of a secret would not be redacted."""
    if len(line) <= TAIL_WIDTH:
        return line
    return line[:TAIL_WIDTH].rpartition(" ")[0] + " …"
