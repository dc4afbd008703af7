"""Runs the user's `notify` command with a JSON event on its input. Whatever that command does, the sweep goes on."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
from typing import Literal

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.formatting import printable
from orchestrator.core.log_tail import log_tail
from orchestrator.core.redaction import Redactor, masked
from orchestrator.core.values import json_safe
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.warnings import ranking_warnings
from orchestrator.reporting import answer_documents, documents, findings
from orchestrator.spec.sweep import Spec
from orchestrator.store.backends.factory import open_files

log = logging.getLogger(__name__)
TIMEOUT = 30.0  # seconds
OUTPUT_TAIL_BYTES = 4096

EndEvent = Literal["finished", "stopped", "failed"]


def notify_of_end(spec: Spec, event: EndEvent, results: SweepOutcome | None, error: str | None = None) -> None:
    """Tell the `notify` command, if there is one, how a sweep has ended, and wait for it."""
    if not spec.settings.notify:
        return
    sentences = [f"Sweep {spec.settings.name} has {event}:"]
    best_row = None
    answer = None
    if results:
        answer = answer_documents.answer_row(Analysis(results))
        sentences += [f"{findings.tally(results)}.", printable(answer["text"])]
        if results.ranking.best:
            best_row = documents.trial_row(results, results.ranking.best)
    if error:
        sentences.append(error)
    fields: dict[str, object] = {
        "event": event,
        "text": " ".join(sentence for sentence in sentences if sentence),
        "error": error,
        "best": best_row,
        "answer": answer,
        "compute": documents.compute_totals(results) if results else None,
        "warnings": ranking_warnings(results) if results else [],
    }
    _send(spec, fields)


def notify_of_stall(spec: Spec, trial_id: str, seconds: float, text: str) -> None:
    """Tell the `notify` command, if there is one, that a trial has been silent. This does not wait for it."""
    if not spec.settings.notify:
        return
    fields = {"event": "stalled", "text": f"Sweep {spec.settings.name}: {text}", "trial": trial_id, "seconds": seconds}
    threading.Thread(target=_send, args=(spec, fields), name="notify").start()


def _send(spec: Spec, fields: dict[str, object]) -> None:
    """Run the command with an event of these fields, without secrets, and warn if it fails."""
    settings = spec.settings
    store_address = open_files(settings.store_location).address(settings.name)
    event = fields | {"sweep": settings.name, "store": store_address, "time": time.time()}
    redact = Redactor(spec.secrets)
    line = json.dumps(redact(json_safe(event))) + "\n"
    problem = _run_command(settings.notify, line.encode(), folder=str(spec.document.folder_of("notify")))
    if problem:
        program = os.path.basename(settings.notify[0])  # its arguments may hold a token
        log.warning(f"notify: {program} {_without_secrets(problem, settings.notify, spec.secrets)}")


def _run_command(command: list[str], event: bytes, folder: str) -> str | None:
    """Run the command with the event on its input. Return what went wrong, in words that follow the program's name."""
    # Files stand in for pipes, which a child that the command leaves behind would hold open.
    with tempfile.TemporaryFile() as input_file, tempfile.TemporaryFile() as output_file:
        input_file.write(event)
        input_file.seek(0)
        try:
            process = subprocess.Popen(
                [os.path.expanduser(command[0]), *command[1:]],
                cwd=folder,
                stdin=input_file,
                stdout=output_file,
                stderr=output_file,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            return f"cannot be started: {getattr(error, 'strerror', None) or error}."
        try:
            status = process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"was ended after {TIMEOUT:g} s."
        if status == 0:
            return None
        last_line = log_tail(output_file, OUTPUT_TAIL_BYTES).strip().rpartition("\n")[2]
    return f"exited with status {status}. {last_line}".rstrip()


def _without_secrets(text: str, command: list[str], secrets: dict[str, str]) -> str:
    """Hide the spec's secrets and the command's URLs in a text, since a webhook's address is a secret."""
    urls = masked(word for word in command if "://" in word)
    hidden: str = Redactor(secrets | urls)(text)
    return hidden
