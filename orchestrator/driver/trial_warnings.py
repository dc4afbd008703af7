"""Shows each kind of warning once in a run, and stores those that bear on a trial's result."""

import functools
import logging

from orchestrator.core.records import Warned
from orchestrator.core.trial_record import TrialRecord
from orchestrator.store.journal import Journal

log = logging.getLogger(__name__)
MAX_STORED_PER_TRIAL = 20


class TrialWarnings:
    """The warnings of one run. Those that share a topic, or that have none and share their text, are of one kind.

    Attributes:
        warn_once: Logs a warning, unless this run has logged the same text before.
    """

    def __init__(self, journal: Journal) -> None:
        self.warn_once = functools.cache(log.warning)
        self._journal = journal
        self._first_text_by_topic: dict[str, str] = {}
        self._deferred: dict[str, Warned] = {}  # by the trial's id

    def show(self, warning: Warned) -> None:
        """Log a warning, if it is the run's first of its kind."""
        first_text = self._first_text_by_topic.setdefault(_topic(warning), warning.text)
        self.warn_once(first_text)

    def add(self, record: TrialRecord, warning: Warned) -> None:
        """Show a trial's warning, and store it unless the trial has one of its kind or has too many."""
        self.show(warning)
        if _topic(warning) not in record.warnings and len(record.warnings) < MAX_STORED_PER_TRIAL:
            self._journal.emit(warning)

    def defer(self, warning: Warned) -> None:
        """Keep a warning until its trial has started again, since that start clears the trial's stored warnings."""
        self._deferred[warning.id] = warning

    def store_deferred(self, trial_id: str) -> None:
        """Store the warning that was kept for this trial's next start, if there is one."""
        warning = self._deferred.pop(trial_id, None)
        if warning:
            self._journal.emit(warning)


def _topic(warning: Warned) -> str:
    return warning.topic or warning.text
