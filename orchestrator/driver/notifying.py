"""`notify`: runs the user's command with a JSON event on its input. Whatever it does, the sweep goes on."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
from typing import Any

from orchestrator.core.redaction import Redactor
from orchestrator.core.values import json_safe
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import findings, summary
from orchestrator.spec.sweep import Spec
from orchestrator.store.backends.files import open_files

log = logging.getLogger(__name__)
PATIENCE = 30.0  # seconds


def ended(spec: Spec, event: str, results: SweepOutcome | None, why: str | None = None) -> None:
    """`event` is finished, stopped or failed."""
    if not spec.settings.notify:
        return
    best = results.row(results.ranking.best) if results and results.ranking.best else None
    standing = [findings.tally(results) + ".", summary.winner(results).partition("\n")[0]] if results else []
    text = " ".join(filter(None, [f"Sweep {spec.settings.name} has {event}:", *standing, why]))
    facts = {"compute": results.compute, "warnings": results.warnings} if results else {}
    _send(spec, {"event": event, "text": text, "error": why, "best": best, "compute": None, "warnings": [], **facts})


def stalled(spec: Spec, trial: str, seconds: float, text: str) -> None:
    if spec.settings.notify:
        event = {"event": "stalled", "text": f"Sweep {spec.settings.name}: {text}", "trial": trial, "seconds": seconds}
        threading.Thread(target=_send, args=(spec, event), name="notify").start()


def _send(spec: Spec, event: dict[str, Any]) -> None:
    settings = spec.settings
    place = open_files(settings.store_location).address(settings.name)
    event = Redactor(spec.secrets)(json_safe(event | {"sweep": settings.name, "store": place, "time": time.time()}))
    if fault := _run(settings.notify, json.dumps(event).encode() + b"\n", str(spec.document.folder_of("notify"))):
        log.warning(f"notify: {os.path.basename(settings.notify[0])} {fault}")  # its arguments may hold a token


def _run(command: list[str], event: bytes, folder: str) -> str:
    """Gives what went wrong. Files stand in for pipes, which a child that it leaves behind would hold open."""
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(event)
        given.seek(0)
        try:
            words = [os.path.expanduser(command[0]), *command[1:]]
            process = subprocess.Popen(words, cwd=folder, stdin=given, stdout=said, stderr=said, start_new_session=True)
        except (OSError, ValueError) as error:
            return f"cannot be started: {getattr(error, 'strerror', None) or error}."
        try:
            status = process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"was ended after {PATIENCE:g} s."
        said.seek(max(said.seek(0, os.SEEK_END) - 4096, 0))
        last = said.read().decode(errors="replace").strip().rpartition("\n")[2]
    last = Redactor({"(an argument)" + " " * at: word for at, word in enumerate(command) if "://" in word})(last)
    return f"exited with status {status}. {last}".rstrip() if status else ""
