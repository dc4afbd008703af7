"""Works out which of a script's saves belongs to which report, from when each happened.

A script may save before or after it prints an evaluation, and does not say which. A save is a burst of changes to its
files of weights, and the report that it belongs to is its "owner". A copy is a checkpoint that we make of the script's
folder. All times are seconds on the script's own clock, which stands still while the script is suspended. An "epoch" is
the time from one report to the next.
"""

import bisect
import itertools
from dataclasses import dataclass
from typing import NamedTuple

# A save is taken to be complete once the folder has stayed the same for this long. `is_ready_to_copy` adapts the time
# to the length of an epoch, up to LONGEST_QUIET.
QUIET = 0.2
LONGEST_QUIET = 10.0
SHORTEST_WAIT = 2.0  # for a save that is expected, or that is still being written
LONGEST_WAIT = 300.0
ONE_SAVE = 0.15  # changes that follow each other this closely, with no report between, are one save
NOISE = 0.02  # the error that is allowed for in a file's time, and in when a line is read
NEARER = 2  # a save belongs to a report if it is this many times nearer to that than to the one on its other side
MUCH_NEARER = 10  # this takes the place of NEARER once some save is not near to any report
PATIENT_REPORTS = 3  # only so many reports wait for a first save


@dataclass
class Span:
    """Something that happened between two times."""

    start: float
    end: float


@dataclass
class PrintedReport(Span):
    """A report. It was read at `end`, and may have waited in its pipe since `start`."""

    step: int


class _Copy(NamedTuple):
    """The save that was the latest when the script's folder was copied into a checkpoint."""

    save_index: int
    save_end: float  # the save's end as known then. If the end moves later, the copy caught it half written


class Timeline:
    """The times of one script's reports and saves, and of the copies that were made of its folder.

    Attributes:
        lag: The longest delay seen between a report and the end of its save. It is 0 if the script is known not to
            save after its reports, and None while that is unknown.
    """

    def __init__(self, started: float, may_save: bool, lag: float | None = None) -> None:
        """Begin an empty timeline.

        Args:
            started: When the script started, on the same clock as the reports and saves.
            may_save: Whether the script is likely to save. If so, and `lag` is unknown, the copies for its first few
                reports are put off to give a first save time to appear.
            lag: The lag that earlier trials of this script have shown, if any has.
        """
        self.lag = lag
        self.reports: list[PrintedReport] = []
        self._saves: list[Span] = []
        self._started = started
        self._may_save = may_save
        # The keys are checkpoints' names. A value is None if the folder was copied before any save was seen.
        self._copies: dict[str, _Copy | None] = {}

    def add_change(self, when: float) -> None:
        """Take note that a file of weights has changed, which begins a save or continues the latest."""
        if self._saves:
            save = self._saves[-1]
            has_report_between = bool(self.reports) and save.end < self.reports[-1].end <= when
            if when - save.end < ONE_SAVE and not has_report_between:
                save.end = max(save.end, when)
                return
        self._saves.append(Span(start=when, end=when))

    def add_report(self, step: int, earliest: float, latest: float) -> None:
        """Take note of a report that was printed between these times."""
        self._learn_lag(next_report_time=latest)
        self.reports.append(PrintedReport(start=earliest, end=latest, step=step))

    def _learn_lag(self, next_report_time: float) -> None:
        """Raise `lag` if the latest save has followed the latest report, and is early enough to belong to it."""
        if not self.reports or not self._saves:
            return
        report = self.reports[-1]
        save = self._saves[-1]
        if save.start < report.end:
            return
        # The save must be `required_ratio` times nearer to this report than to the next. The test is strict for a
        # script whose first save came before its first report, since the save then probably belongs to the next.
        saves_before_printing = self._saves[0].end < self.reports[0].start - NOISE
        required_ratio = MUCH_NEARER / 2 if saves_before_printing else 1 / NEARER
        delay = save.end - report.end
        if delay * required_ratio <= next_report_time - save.end:
            self.lag = max(self.lag or 0, delay)

    def add_copy(self, name: str) -> None:
        """Take note that the folder, as it is now, has been copied into the named checkpoint."""
        if self._saves:
            self._copies[name] = _Copy(save_index=len(self._saves) - 1, save_end=self._saves[-1].end)
        else:
            self._copies[name] = None

    def forget_reports(self) -> None:
        """Drop the reports and the copies, since the curve begins anew."""
        self.reports = []
        self._copies = {}

    def is_ready_to_copy(self, now: float) -> bool:
        """Tell whether the folder should be copied now for the latest report, since waiting is unlikely to help.

        A save that has begun since the report is given time to finish. If none has begun, the wait depends on whether
        the script is known to save after its reports. Every wait has a limit. There must be at least one report.
        """
        reported_at = self.reports[-1].end
        waited = now - reported_at
        epoch = self._latest_epoch()
        # This is QUIET, but at least a twentieth and at most a quarter of the epoch.
        quiet = min(max(epoch / 20, min(QUIET, epoch / 4)), LONGEST_QUIET)
        if self._saves and self._saves[-1].end > reported_at:  # it has saved since the report
            is_whole = now - self._saves[-1].end >= quiet and waited >= min(self.lag or 0, epoch / 2)
            return is_whole or waited > max(epoch / 2, SHORTEST_WAIT)
        if self.lag:  # it usually saves after a report
            return waited >= min(2 * self.lag + quiet, max(epoch / 2, self.lag + NOISE), LONGEST_WAIT)
        if self._saves:  # it has saved before, and is not known to do so after a report
            return waited >= quiet
        if self._may_save and self.lag is None and len(self.reports) <= PATIENT_REPORTS:
            return waited >= min(max(epoch / 2, SHORTEST_WAIT), LONGEST_WAIT)
        # Many scripts save only once, at their end.
        return waited >= (min(QUIET, epoch / 10) if len(self.reports) > 1 else QUIET)

    def has_not_saved_ahead(self) -> bool:
        """Tell whether the latest save is known to be of no later step than the latest report."""
        if not self.reports:
            return False
        report = self.reports[-1]
        later_saves = [save for save in self._saves if save.end > report.end]
        if not later_saves:
            return True
        # A save that ends so soon after the report may really have come before it.
        if len(self.reports) > 1 and later_saves[-1].end < report.end + NOISE / 2:
            return True
        # Otherwise the script must be one that prints and then saves, and this must be its save for the report.
        has_one_save_per_report = len(self._saves) == len(self.reports)
        prints_before_saving = has_one_save_per_report and self._saves[0].start > self.reports[0].start - NOISE
        is_soon_after = (later_saves[0].end - report.end) * MUCH_NEARER / 2 < self._latest_epoch()
        return prints_before_saving and len(later_saves) == 1 and is_soon_after

    def steps_of_copies(self, finished: bool) -> dict[str, int | None]:
        """Return the step whose weights each copy holds, or None where that cannot be told.

        `finished` says that the script has ended well, so that no save is still to come.
        """
        owners = self._owners(finished)
        return {name: self._step_of(copy, owners) if copy else None for name, copy in self._copies.items()}

    def reports_before_distant_saves(self) -> set[int]:
        """Return how many reports precede each save, of those that did not come at the same time as a report."""
        starts = [report.start for report in self.reports]
        ends = [report.end for report in self.reports]
        counts: set[int] = set()
        for save in self._saves:
            count = bisect.bisect_left(ends, save.start - NOISE)
            if count == bisect.bisect_right(starts, save.end + NOISE):
                counts.add(count)
        return counts

    def reports_that_may_be_saved(self, finished: bool) -> set[int]:
        """Return the indices of the reports that a save belongs to, or may. `finished` is as in `steps_of_copies`."""
        starts = [report.start for report in self.reports]
        ends = [report.end for report in self.reports]
        indices: set[int] = set()
        for save, owner in zip(self._saves, self._owners(finished), strict=True):
            first = bisect.bisect_left(ends, save.start - NOISE)
            past_last = bisect.bisect_right(starts, save.end + NOISE)
            indices.update(range(first, past_last))  # printed so near to the save that their order is unknown
            indices.update((first - 1, past_last) if owner is None else (owner,))
        if not finished:  # the script may have been about to save
            indices.add(len(self.reports) - 1)
        return indices

    def has_save_for(self, report_index: int) -> bool:
        """Tell whether a script that has ended well is known to have saved for a report."""
        return report_index in self._owners(finished=True)

    def _step_of(self, copy: _Copy, owners: list[int | None]) -> int | None:
        """Return the step of the report that the copied save belongs to, or None.

        It is None if that report is unknown, or if the script went on saving for it after the copy was made.
        """
        owner = owners[copy.save_index]
        if owner is None:
            return None
        next_index = copy.save_index + 1
        saved_again = next_index < len(owners) and owners[next_index] == owner
        was_unfinished = self._saves[copy.save_index].end != copy.save_end
        return None if saved_again or was_unfinished else self.reports[owner].step

    def _owners(self, finished: bool) -> list[int | None]:
        """Return, for each save, the index of the report that it belongs to, or None where that cannot be told.

        There are two clues: saves and reports may take turns, and a save may be near to a report. Where the two
        disagree, no save has an owner.
        """
        no_owners: list[int | None] = [None] * len(self._saves)
        report_count = len(self.reports)
        if not report_count:
            return no_owners
        report_ends = [report.end for report in self.reports]
        reports_before = [bisect.bisect_right(report_ends, save.start) for save in self._saves]
        by_time = self._owners_by_time(reports_before, NEARER)
        by_turns = self._owners_by_turns(reports_before, finished)
        if by_turns is not None:
            if any(owner not in (None, turn) for owner, turn in zip(by_time, by_turns, strict=True)):
                return no_owners
            if finished and len(self._saves) == report_count:
                return by_turns
        # If any save between two reports is near to neither, nearness is a weak clue, so a stricter ratio is used.
        inner_owners = [owner for owner, count in zip(by_time, reports_before, strict=True) if 0 < count < report_count]
        if None in inner_owners:
            return self._owners_by_time(reports_before, MUCH_NEARER)
        return by_time

    def _owners_by_turns(self, reports_before: list[int], finished: bool) -> list[int | None] | None:
        """Return the index of each save's report by their order alone, if saves and reports alternate.

        Return None unless exactly one save lies between each two reports, and it is clear which of the two comes first.
        `reports_before` says how many reports precede each save, and `finished` says that no save is still to come.
        """
        report_count = len(self.reports)
        inner_counts = [count for count in reports_before if 0 < count < report_count]
        if not reports_before or inner_counts != list(range(1, report_count)) or self._has_split_save():
            return None
        if reports_before[0] == 0:  # it saves and then prints
            return [min(count, report_count - 1) for count in reports_before]
        if reports_before[-1] == report_count or not finished:  # it prints and then saves
            return [count - 1 for count in reports_before]
        return None

    def _has_split_save(self) -> bool:
        """Tell whether two saves are so close that they are probably one, during which a report was read."""
        epochs = [later.end - earlier.end for earlier, later in itertools.pairwise(self.reports)]
        shortest_pause = min(ONE_SAVE, min(epochs, default=0) / MUCH_NEARER)
        return any(later.start - earlier.end < shortest_pause for earlier, later in itertools.pairwise(self._saves))

    def _owners_by_time(self, reports_before: list[int], ratio: float) -> list[int | None]:
        return [self._nearest_report(index, count, ratio) for index, count in enumerate(reports_before)]

    def _nearest_report(self, save_index: int, reports_before: int, ratio: float) -> int | None:
        """Return the index of the report just before or just after a save, whichever is `ratio` times nearer to it.

        Return None if neither is. `reports_before` is the number of reports before the save, and so also the index of
        the report after it. Before the first report, the script's start takes the place of the earlier one.
        """
        save = self._saves[save_index]
        earlier = self.reports[reports_before - 1] if reports_before else None
        later = self.reports[reports_before] if reports_before < len(self.reports) else None
        if later:
            scaled_distance = max(later.end - save.end, 0) * ratio
            epoch_start = earlier.end if earlier else self._started
            if scaled_distance + NOISE < save.start - epoch_start:
                if self._was_read_with_next(reports_before):
                    return None  # the save may have come anywhere among those reports
                if not earlier and save_index:  # it must also stand out from the other saves before the first report
                    epoch_start = self._saves[save_index - 1].end
                return reports_before if scaled_distance < save.start - epoch_start else None
        if not earlier:
            return None
        # After the last report, the next is expected one epoch later.
        next_report_time = later.start if later else 2 * earlier.end - self._start_of_latest_epoch()
        is_near_earlier = (save.start - earlier.start) * ratio + NOISE < next_report_time - save.end
        return reports_before - 1 if is_near_earlier else None

    def _was_read_with_next(self, report_index: int) -> bool:
        """Tell whether a report and the one after it were read at once, so that their true times are unknown."""
        if report_index + 1 >= len(self.reports):
            return False
        return self.reports[report_index + 1].start < self.reports[report_index].end + NOISE

    def _start_of_latest_epoch(self) -> float:
        return self.reports[-2].end if len(self.reports) > 1 else self._started

    def _latest_epoch(self) -> float:
        """Return the time that led up to the latest report, from the one before or from the script's start."""
        return self.reports[-1].end - self._start_of_latest_epoch()
