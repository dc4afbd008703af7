"""Deals with the stale trials of a sweep before it goes on: it runs them again, accepts them, or leaves them."""

import enum
import logging
from collections.abc import Callable, Collection, Mapping, Sequence

from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_count
from orchestrator.core.records import Accepted, Record, Restamped
from orchestrator.outcomes import staleness
from orchestrator.outcomes.evaluation_reuse import EvaluationReview
from orchestrator.outcomes.needed_weights import refuse_if_in_use
from orchestrator.outcomes.staleness import Staleness
from orchestrator.search.budget.limits import check_refresh
from orchestrator.search.stored_trials import Member
from orchestrator.spec.sweep import Spec
from orchestrator.store import refresh
from orchestrator.store.journal import Journal

log = logging.getLogger(__name__)
MIN_FILES_TO_RESTAMP = 100  # fewer are read in no time, and a rerun that changes nothing should store nothing


class OnStale(enum.Enum):
    """What a run does with stale trials."""

    RERUN = enum.auto()
    LEAVE = enum.auto()
    ACCEPT = enum.auto()

    @classmethod
    def from_options(cls, refresh: bool, accept_changes: bool) -> "OnStale":
        """Return what the options of `sweep run` ask for. Raises SpecError if they contradict each other."""
        if accept_changes and not refresh:
            raise SpecError("--no-refresh leaves stale trials stale, and --accept-changes marks them fresh. Give one.")
        if accept_changes:
            return cls.ACCEPT
        return cls.RERUN if refresh else cls.LEAVE


def remember_unchanged(journal: Journal, judge: Staleness) -> None:
    """Spare later commands from reading the files again that were touched or moved, and have proved unchanged."""
    judge.digests.remember()
    stamps = judge.new_stamps()
    if len(stamps) >= MIN_FILES_TO_RESTAMP:
        journal.emit(Restamped(stamps))


def require_rerun_is_possible(spec: Spec, journal: Journal, trial_ids: Collection[str]) -> None:
    """Raise SpecError if the budget cannot pay for these trials again, or a running sweep needs their weights."""
    check_refresh(spec, journal.history, trial_ids)
    refuse_if_in_use(journal.store, trial_ids)


def rerun(journal: Journal, trial_ids: Collection[str], stale: Mapping[str, list[str]], total: int) -> None:
    """Archive these trials' results, so that they run again. Those that are not `stale` were judged against such."""
    archive = refresh.refresh(journal, trial_ids)
    judged_count = len(trial_ids) - len(stale)
    others = f", with {judged_count:,} that were judged against them" if judged_count > 0 else ""
    log.info(f"{staleness.summary(stale, total)} They run again{others}. The old results are in {archive.address}")


def accept(journal: Journal, judge: Staleness, stale: Sequence[Member]) -> None:
    """Record that these stale trials hold for today's inputs. A later change makes them stale again."""
    table = journal.history.reads
    for record, planned in stale:
        new_reads, rows = table.number(judge.present_reads(record, planned))
        journal.emit(
            Accepted(
                id=record.id, rows=rows, first_new=len(table.rows), new=new_reads, revision=planned.recipe.revision
            )
        )
    log.info(f"The changes are accepted for {format_count(len(stale), 'stale trial')}.")


def review_evaluations(
    review: EvaluationReview, members: Sequence[Member], on_stale: OnStale, emit: Callable[[Record], None]
) -> None:
    """Set aside the stored evaluations that no longer hold, so that they run again, unless the user accepts them."""
    if on_stale is OnStale.ACCEPT:
        for acceptance in review.acceptances(members):
            emit(acceptance)
    for change in review.changes(members, leaves_stale=on_stale is OnStale.LEAVE):
        emit(change)
