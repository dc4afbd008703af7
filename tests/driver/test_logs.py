import contextlib
import logging
import threading

import pytest

from orchestrator.core.redaction import Redactor
from orchestrator.driver import logs
from orchestrator.driver.progress import Progress
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.support.servers import wait_for

log = logging.getLogger("orchestrator.somewhere")


@contextlib.contextmanager
def logged_run(folder):
    debug = logs.DebugLog()
    with (
        logs.capturing(Progress(), debug, Redactor({"${env:KEY}": "hunter2-hunter2"})),
        contextlib.closing(Journal(SweepStore(str(folder), "s"))) as journal,
        debug.saved_in(journal),
    ):
        yield


def test_each_run_leaves_a_log_with_what_the_console_does_not_show(tmp_path, capsys):
    for word in ("first", "second"):
        with logged_run(tmp_path):
            log.debug("detail of the %s run", word)
            log.warning("a warning")
    first, second = (path.read_text() for path in sorted(tmp_path.glob("s/logs/*.log")))
    assert "detail of the first run" in first and "a warning" in first and "first" not in second
    shown = capsys.readouterr().err
    assert shown.count("Warning: a warning") == 2 and "detail" not in shown


def test_the_error_that_ends_a_run_is_logged_without_secrets(tmp_path):
    with pytest.raises(ValueError), logged_run(tmp_path):
        raise ValueError("refused " + "-".join(["hunter2"] * 2))
    text = (tmp_path / "s/logs/000001.log").read_text()
    assert "ValueError: refused ${env:KEY}" in text and "hunter2-hunter2" not in text


def test_no_secret_reaches_the_console_or_the_callers_log(tmp_path, capsys, caplog):
    caplog.set_level(logging.DEBUG)
    with logged_run(tmp_path):
        log.debug("A callback failed.", exc_info=OSError("no hunter2-hunter2"))
        log.warning("It raised %r.", OSError("hunter2-hunter2"))
    shown = capsys.readouterr().err
    assert "It raised OSError('${env:KEY}')" in shown and "OSError: no ${env:KEY}" in caplog.text
    assert "hunter2" not in shown + caplog.text


def test_a_hang_is_explained_while_it_lasts(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "SAVE_EVERY", 0.01)
    monkeypatch.setattr(logs, "HANG_AFTER", 0.05)
    over, path = threading.Event(), tmp_path / "s/logs/000001.log"

    def stuck_in_a_library():
        over.wait()

    with logged_run(tmp_path):
        threading.Thread(target=stuck_in_a_library, name="stuck", daemon=True).start()
        wait_for(lambda: path.exists() and "in stuck_in_a_library" in path.read_text(), "the stacks")
    over.set()
    assert "Thread stuck:" in path.read_text()


def test_the_callers_logging_is_left_as_it_was(tmp_path, caplog):
    package = logging.getLogger("orchestrator")
    before = package.level, list(package.handlers)
    with logged_run(tmp_path):
        log.debug("detail")
        log.warning("a warning")
    assert caplog.messages == ["a warning"] and (package.level, package.handlers) == before
