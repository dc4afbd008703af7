"""Keeps the members of a PBT population in order, so that no decision has to go through them all.

A "boundary" is a progress at which members are compared: each multiple of `scheduler.every`, or else each report.
A "donor" is a good member whose checkpoint a bad one continues from.
"""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from orchestrator.core.records import Checkpoint
from orchestrator.core.trial_record import UNFINISHED, TrialRecord
from orchestrator.search.candidate import SLACK, Candidate, Phase

MAX_COHORTS = 4  # of the generations that were last asked for. Stragglers keep a few in use at a time

Item = TypeVar("Item", float, "Arrival", "_Turn")


class Generation(NamedTuple):
    """A place on the members' curves at which they are compared."""

    boundary: float  # as progress
    repeats: int  # without `every`: how many earlier reports of the member had that same progress


class Arrival(NamedTuple):
    """How a member stood at a generation. Arrivals sort from the best to the worst."""

    loss: float  # at the boundary, and not the best so far, since it is those weights that would be copied
    order: int  # in which the member joined
    member: Candidate
    point: int  # the index on the member's curve
    phase: Phase


class _Turn(NamedTuple):
    """A paused member's place in the queue: the oldest generation goes first, and within it the best member."""

    generation: Generation
    loss: float
    order: int
    member: Candidate


class _Entry(NamedTuple):
    """What the population has filed of one member."""

    turn: _Turn | None = None  # if it is paused
    resume_boundary: float | None = None  # that of the checkpoint that it would continue from, if it is unfinished
    copy_to_retry: tuple[str, int] | None = None  # the donor's id and the step that it copied last, if it has failed


class _Ranking:
    """Arrivals at one generation, sorted within each phase of the learning rate schedule."""

    def __init__(self) -> None:
        self.arrivals: dict[Candidate, Arrival] = {}
        self.by_phase: dict[Phase, list[Arrival]] = defaultdict(list)

    def put(self, member: Candidate, arrival: Arrival | None) -> None:
        """Replace the member's arrival, or only remove it if the new one is None."""
        previous = self.arrivals.pop(member, None)
        if previous:
            _remove(self.by_phase[previous.phase], previous)
        if arrival:
            self.arrivals[member] = arrival
            bisect.insort(self.by_phase[arrival.phase], arrival)


class _Cohort(NamedTuple):
    """The members that have passed one generation."""

    at_boundary: _Ranking  # those that were scored right there
    at_or_after: _Ranking  # those too that count with their first later report


class Population:
    """An index of the members. Call `watch` whenever one has changed or is about to, and it is read again on demand."""

    def __init__(self, every: float | None) -> None:
        self._every = every
        self._order: dict[Candidate, int] = {}
        self._entries: dict[Candidate, _Entry] = {}
        self._watched: dict[Candidate, int | None] = {}  # each with its number of records when it was last read
        self._turns: list[_Turn] = []
        self._resume_boundaries: list[float] = []
        self._copies_to_retry: Counter[tuple[str, int]] = Counter()
        self._cohorts: dict[Generation, _Cohort] = {}

    def watch(self, member: Candidate) -> None:
        """Have the member read again before the next answer, and after each of its records for as long as it runs."""
        self._order.setdefault(member, len(self._order))
        self._watched[member] = None

    def boundary(self, progress: float) -> float:
        """Return the last boundary at or before this progress. Without `every`, each report is one."""
        return math.floor(progress / self._every / SLACK) * self._every if self._every else progress

    def generation(self, member: Candidate) -> Generation:
        """Return the latest generation that the member has reached."""
        boundary = self.boundary(member.reached)
        if self._every:
            return Generation(boundary=boundary, repeats=0)
        first_with_same_progress = bisect.bisect_left(member.progress, member.reached)
        return Generation(boundary=boundary, repeats=len(member.progress) - 1 - first_with_same_progress)

    def waiting(self) -> Iterator[Candidate]:
        """Yield the paused members: the oldest generation first, and within it the best."""
        self._catch_up()
        for turn in self._turns:
            yield turn.member

    def first_to_join(self, members: list[Candidate]) -> Candidate:
        """Return the one among these members that joined the population first."""
        return min(members, key=lambda member: self._order[member])

    def standing(self, member: Candidate, generation: Generation) -> tuple[int, list[Arrival]] | None:
        """Return the member's rank at a generation, counted from 0, and the arrivals of its phase from the best down.

        The result is None if it was not scored there. Members that report at different steps never meet at a boundary,
        so each then counts with its first later report.
        """
        self._catch_up()
        cohort = self._cohort(generation)
        ranking = cohort.at_boundary if len(cohort.at_boundary.arrivals) > 1 else cohort.at_or_after
        arrival = ranking.arrivals.get(member)
        if not arrival:
            return None
        rivals = ranking.by_phase[arrival.phase]
        return bisect.bisect_left(rivals, arrival), rivals

    def may_be_copied(self, donor: TrialRecord, checkpoint: Checkpoint) -> bool:
        """Tell whether another member may still start from this checkpoint of the donor.

        That is so at or after the boundary of the unfinished member that is furthest behind. It is also so if a failed
        member copied it last, since its retry will need it again.
        """
        self._catch_up()
        oldest_boundary = self._resume_boundaries[0] if self._resume_boundaries else math.inf
        is_ahead = _progress_at(donor, checkpoint) >= oldest_boundary * SLACK
        return is_ahead or self._copies_to_retry[donor.id, checkpoint.step] > 0

    def _catch_up(self) -> None:
        """Read the watched members that have changed, and stop watching those that are not running."""
        for member, count_when_read in list(self._watched.items()):
            if count_when_read != member.record.count:
                self._file(member)
                self._watched[member] = member.record.count
            if member.record.state != "running":
                del self._watched[member]

    def _file(self, member: Candidate) -> None:
        """Replace all that the index holds of a member."""
        old = self._entries.get(member, _Entry())
        if old.turn:
            _remove(self._turns, old.turn)
        if old.resume_boundary is not None:
            _remove(self._resume_boundaries, old.resume_boundary)
        if old.copy_to_retry:
            self._copies_to_retry[old.copy_to_retry] -= 1

        new = self._entry(member)
        self._entries[member] = new
        if new.turn:
            bisect.insort(self._turns, new.turn)
        if new.resume_boundary is not None:
            bisect.insort(self._resume_boundaries, new.resume_boundary)
        if new.copy_to_retry:
            self._copies_to_retry[new.copy_to_retry] += 1
        for generation, cohort in self._cohorts.items():
            self._enrol(member, generation, cohort)

    def _entry(self, member: Candidate) -> _Entry:
        record = member.record
        turn = None
        if member.waiting:
            generation = self.generation(member)
            arrival = self._arrival(member, generation)
            loss = arrival.loss if arrival else math.inf
            turn = _Turn(generation=generation, loss=loss, order=self._order[member], member=member)
        resume_boundary = None
        if member.active or record.state in UNFINISHED:
            resume_boundary = self.boundary(_progress_at(record, record.resume_point))
        copy_to_retry = None
        if record.state == "failed" and record.changes:
            copy_to_retry = (record.changes[-1]["donor"], record.changes[-1]["step"])
        return _Entry(turn=turn, resume_boundary=resume_boundary, copy_to_retry=copy_to_retry)

    def _arrival(self, member: Candidate, generation: Generation) -> Arrival | None:
        """Return how the member stood when it passed a generation, or None if it has not, or has failed since."""
        point = bisect.bisect_left(member.progress, generation.boundary * SLACK) + generation.repeats
        if not 0 <= point < len(member.progress) or member.record.state == "failed":
            return None
        return Arrival(
            loss=member.smoothed_losses[point],
            order=self._order[member],
            member=member,
            point=point,
            phase=member.phase_at(generation.boundary),
        )

    def _cohort(self, generation: Generation) -> _Cohort:
        """Return the cohort of a generation. Only a generation that has not been asked for lately needs all members."""
        cohort = self._cohorts.pop(generation, None)
        if cohort is None:
            cohort = _Cohort(at_boundary=_Ranking(), at_or_after=_Ranking())
            for member in self._order:
                self._enrol(member, generation, cohort)
        self._cohorts[generation] = cohort
        if len(self._cohorts) > MAX_COHORTS:
            del self._cohorts[next(iter(self._cohorts))]
        return cohort

    def _enrol(self, member: Candidate, generation: Generation, cohort: _Cohort) -> None:
        """Bring the member's place in a cohort up to date."""
        arrival = self._arrival(member, generation)
        boundary = generation.boundary
        if not arrival or self.boundary(member.progress[arrival.point]) * SLACK <= boundary:
            cohort.at_boundary.put(member, arrival)
            cohort.at_or_after.put(member, arrival)
            return
        cohort.at_boundary.put(member, None)
        reported_without_objective = any(report.progress == boundary for report in member.record.reports)
        cohort.at_or_after.put(member, None if reported_without_objective else arrival)


def _remove(ordered: list[Item], item: Item) -> None:
    """Remove an item from a sorted list that holds it."""
    del ordered[bisect.bisect_left(ordered, item)]


def _progress_at(record: TrialRecord, checkpoint: Checkpoint | None) -> float:
    """Return the progress of the last report before a checkpoint, or zero if there is none."""
    if checkpoint and 0 < checkpoint.reports <= len(record.reports):
        return record.reports[checkpoint.reports - 1].progress
    return 0.0
