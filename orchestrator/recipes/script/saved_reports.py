"""Works out which of a script's reports it has saved no weights for. In doubt, a report counts as saved."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.core.scoring.objective import ScoredBy
from orchestrator.recipes.capture.final_model import OutputModels
from orchestrator.recipes.capture.taps.events import Event
from orchestrator.recipes.script.timeline import Timeline


class MadeReport(NamedTuple):
    """A report that this attempt has made."""

    place: int  # among the trial's reports
    value: float  # of the first objective
    loop_saved: bool | None  # whether a tapped training loop saved for it, or None if there is no such loop


class SavedReports:
    """Follows when one attempt of a script saves, on rank 0.

    Attributes:
        reports: Those that have been made, which are the first so many of the timeline's.
        is_best_state: The script has gone back to its best state.
    """

    def __init__(self, timeline: Timeline, models: OutputModels, has_weights: bool, scored_by: ScoredBy) -> None:
        """`models` are those outside the checkpoint folder, and `has_weights` says that some were restored."""
        self.reports: list[MadeReport] = []
        self.is_best_state = False
        self.models = models
        self._timeline = timeline
        self._signs = {"min": [1], "max": [-1]}.get(scored_by, [1, -1])  # each turns a value into what may be its loss
        self._has_saved = has_weights
        self._unsaved_until = -1.0  # the script had saved no weights when the lines up to this time had been printed
        self._reports_looked_at = 0

    def note_poll(self, events: Sequence[Event], read_at: float, has_weights: bool) -> None:
        """Take in a poll's events, and whether the checkpoint folder had weights after its lines had been read."""
        for event in events:
            if event["kind"] == "best state":
                self.is_best_state = event["held"]
        if self._has_saved:
            return
        if any(event["kind"] == "saving" for event in events):  # the script waits, and has written nothing yet
            self._unsaved_until = read_at
            self._has_saved = True
        elif len(self._timeline.reports) != self._reports_looked_at:
            self._reports_looked_at = len(self._timeline.reports)
            self._has_saved = has_weights or bool(self.models.find())
            if not self._has_saved:
                self._unsaved_until = read_at

    def has_saved_only_at_end(self) -> bool:
        """Tell whether any weights that a script has left were all saved for its last report, or after it."""
        printed = self._timeline.reports
        if any(report.loop_saved for report in self.reports):
            return False
        before_first_save = sum(report.end <= self._unsaved_until for report in printed)
        if before_first_save == len(printed):
            return True
        # It may save just before its last line. Of two reports, that looks like saving the best after the first.
        is_before_last_line = before_first_save == len(printed) - 1 and len(printed) != 2
        return is_before_last_line and not self._timeline.has_save_for(len(printed) - 2)

    def unsaved(self, finished: bool) -> list[int]:
        """Return the places of the reports without weights, if the script saves for some reports only.

        `finished` says that the script has ended well, so that no save is still to come.
        """
        if any(report.loop_saved is not None for report in self.reports):
            lacking = [report.place for report in self.reports if report.loop_saved is False]
            return lacking if len(lacking) < len(self.reports) else []
        saved = self._timeline.reports_that_may_be_saved(finished)
        # One save at the start is as likely to be a vocabulary as weights.
        if not any(0 < index < len(self.reports) for index in saved) or self._saves_each_new_best(saved):
            return []
        return [report.place for index, report in enumerate(self.reports) if index not in saved]

    def _saves_each_new_best(self, saved: set[int]) -> bool:
        """Tell whether a save comes before each new best value, or after each, however near it is to other reports.

        `saved` has the indices of the reports that the times alone give a save to.
        """
        reports_before_saves = self._timeline.reports_before_distant_saves()
        for sign in self._signs:
            records = _new_lows([sign * report.value for report in self.reports])
            if len(records) < 2:  # that says too little
                continue
            for offset in (0, 1):
                if all(index in saved or index + offset in reports_before_saves for index in records):
                    return True
        return False


def _new_lows(values: Sequence[float]) -> list[int]:
    """Return the indices of the values that are lower than all before them."""
    lows: list[int] = []
    for index, value in enumerate(values):
        if not lows or value < values[lows[-1]]:
            lows.append(index)
    return lows
