"""Decides which stored trials run again because of stale ones."""

from collections.abc import Collection, Sequence

from orchestrator.core.trial_record import TrialRecord
from orchestrator.spec.sweep import Spec


def trials_to_rerun(spec: Spec, records: Sequence[TrialRecord], stale_ids: Collection[str]) -> dict[str, None]:
    """Return the ids of the trials that must run again, as an ordered set.

    Those are the stale trials. If one of them has reported, so are all trials that were pruned or took part in PBT,
    since these may have been judged against its scores.
    """
    has_stale_scores = any(record.reports for record in records if record.id in stale_ids)
    return dict.fromkeys(
        record.id
        for record in records
        if record.id in stale_ids or (has_stale_scores and _rested_on_rivals(record, spec))
    )


def _rested_on_rivals(record: TrialRecord, spec: Spec) -> bool:
    """Tell whether other trials' scores decided how this one ran: it was pruned, or it took part in PBT."""
    if not record.starts or record.pruned_itself:
        return False
    return record.state == "pruned" or spec.settings.scheduler.name == "pbt"
