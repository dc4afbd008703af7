"""Ties a script's saves to its reports, from when each happened. Scripts save before they print as often as after."""

import bisect
import itertools
from dataclasses import dataclass

QUIET = 0.2  # a folder that stays the same for this long is taken to be whole, or for a twentieth of a long epoch
LONGEST_QUIET, LONGEST_WAIT, FIRST_WAIT = 10.0, 300.0, 2.0
ONE_SAVE = 0.15  # changes that follow each other this closely, with no report between
NEARER, BESIDE = 2, 10  # how much nearer to its report a save must be: where all are, and where some are not
NOISE = 0.02  # of a file's time, and of when a line is read
PATIENT_REPORTS = 3  # that wait for a first save


@dataclass
class Moment:
    """Something that happened between these times."""

    start: float
    end: float


@dataclass
class Printed(Moment):
    step: int


class Timeline:
    """`lag` is how long after a report its save is whole, if that is known. `may_save` says that one is likely."""

    def __init__(self, started: float, may_save: bool, lag: float | None = None) -> None:
        self.started, self.may_save, self.lag = started, may_save, lag
        self.reports: list[Printed] = []
        self.saves: list[Moment] = []
        self._copies: dict[str, tuple[int, float]] = {}  # the latest save in each, and where that had come to

    def changed(self, when: float) -> None:
        last = self.saves[-1] if self.saves else None
        if last and when - last.end < ONE_SAVE and not (self.reports and last.end < self.reports[-1].end <= when):
            last.end = max(last.end, when)
        else:
            self.saves.append(Moment(when, when))

    def printed(self, step: int, earliest: float, latest: float) -> None:
        if self.reports and self.saves and (before := self.reports[-1].end) <= (save := self.saves[-1]).start:
            saves_first = self.saves[0].end < self.reports[0].start - NOISE
            if (save.end - before) * (BESIDE / 2 if saves_first else 1 / NEARER) <= latest - save.end:
                self.lag = max(self.lag or 0, save.end - before)
        self.reports.append(Printed(earliest, latest, step))

    def copied(self, name: str) -> None:
        self._copies[name] = (len(self.saves) - 1, self.saves[-1].end) if self.saves else (-1, 0)

    def forget_reports(self) -> None:
        self.reports, self._copies = [], {}

    def is_ripe(self, now: float) -> bool:
        """Whether the folder will come no nearer to the weights of the latest report."""
        at = self.reports[-1].end
        gap = at - (self.reports[-2].end if self.reports[1:] else self.started)
        quiet = min(max(gap / 20, min(QUIET, gap / 4)), LONGEST_QUIET)
        if self.saves and self.saves[-1].end > at:
            whole = now - self.saves[-1].end >= quiet and now - at >= min(self.lag or 0, gap / 2)
            return whole or now - at > max(gap / 2, FIRST_WAIT)
        if self.lag:
            return now - at >= min(2 * self.lag + quiet, max(gap / 2, self.lag + NOISE), LONGEST_WAIT)
        if self.saves:
            return now - at >= quiet
        if self.may_save and self.lag is None and len(self.reports) <= PATIENT_REPORTS:
            return now - at >= min(max(gap / 2, FIRST_WAIT), LONGEST_WAIT)
        return now - at >= (min(QUIET, gap / 10) if self.reports[1:] else QUIET)  # many save once, at their end

    def is_behind(self) -> bool:
        """Whether the latest save is of no later step than the latest report."""
        if not self.reports:
            return False
        last = self.reports[-1]
        later = [save for save in self.saves if save.end > last.end]
        if not later or (self.reports[1:] and later[-1].end < last.end + NOISE / 2):
            return True
        gap = last.end - (self.reports[-2].end if self.reports[1:] else self.started)
        prints_first = len(self.saves) == len(self.reports) and self.saves[0].start > self.reports[0].start - NOISE
        return prints_first and len(later) == 1 and (later[0].end - last.end) * BESIDE / 2 < gap

    def steps(self, finished: bool) -> dict[str, int | None]:
        """For each copy, the step whose weights it holds, or None where that cannot be told."""
        owners, found = self._owners(finished), dict[str, int | None].fromkeys(self._copies)
        for name, (at, end) in self._copies.items():
            if at >= 0 and (owner := owners[at]) is not None and owners[at + 1 : at + 2] != [owner]:
                found[name] = self.reports[owner].step if self.saves[at].end == end else None
        return found

    def _owners(self, finished: bool) -> list[int | None]:
        """The report of each save. Where the order of the two and their times disagree, there is none."""
        count, ends = len(self.reports), [report.end for report in self.reports]
        if not count:
            return [None] * len(self.saves)
        after = [bisect.bisect_right(ends, save.start) for save in self.saves]  # how many reports precede it
        inner = [x for x in after if 0 < x < count]
        shift = None
        if inner == list(range(1, count)) and after and not self._has_split_save():  # they take turns
            shift = 0 if after[0] == 0 else -1 if after[-1] == count or not finished else None
        owners = [self._nearest(at, before, NEARER) for at, before in enumerate(after)]
        if shift is not None:
            turns = [min(before + shift, count - 1) for before in after]
            if any(owner not in (None, turn) for owner, turn in zip(owners, turns, strict=True)):
                return [None] * len(after)
            if finished and len(after) == count:
                return list(turns)
        if any(owner is None for owner, before in zip(owners, after, strict=True) if 0 < before < count):
            return [self._nearest(at, before, BESIDE) for at, before in enumerate(after)]
        return owners

    def _has_split_save(self) -> bool:
        """A report that is read while its save is being written makes two saves of one."""
        epoch = min((y.end - x.end for x, y in itertools.pairwise(self.reports)), default=0)
        return any(y.start - x.end < min(ONE_SAVE, epoch / BESIDE) for x, y in itertools.pairwise(self.saves))

    def _nearest(self, at: int, before: int, ratio: float) -> int | None:
        save, reports = self.saves[at], self.reports
        earlier = reports[before - 1] if before else None
        later = reports[before] if before < len(reports) else None
        last = earlier.end if earlier else self.started
        if later and max(later.end - save.end, 0) * ratio + NOISE < save.start - last:
            if any(report.start < later.end + NOISE for report in reports[before + 1 : before + 2]):
                return None  # several were read at once, and it may have come anywhere among them
            previous = self.saves[at - 1].end if at and not earlier else last
            return before if max(later.end - save.end, 0) * ratio < save.start - previous else None
        if not earlier:
            return None
        # After the last report, the one before it gives the length of an epoch.
        following = later.start if later else 2 * earlier.end - (reports[-2].end if reports[1:] else self.started)
        return before - 1 if (save.start - earlier.start) * ratio + NOISE < following - save.end else None
