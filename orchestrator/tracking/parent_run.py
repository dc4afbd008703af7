"""Writes the sweep's own run, the parent of its trials' runs: its spec, its winner, its table and its status."""

import contextlib
import time
from pathlib import Path

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.git_commits import Checkout
from orchestrator.core.values import format_value
from orchestrator.outcomes.sweep_outcome import SweepOutcome, from_history
from orchestrator.reporting.answer_documents import answer_row
from orchestrator.spec.writing import to_yaml
from orchestrator.tracking.adapter import DESCRIPTION_TAG, PARENT_KEY, Refused
from orchestrator.tracking.ray_jobs import job_tags
from orchestrator.tracking.tracked_sweep import TrackedSweep, status_of
from orchestrator.tracking.winner_models import push_winner_models


def push_parent_run(sweep: TrackedSweep, last: bool) -> None:
    """Bring the parent run up to date.

    `last` says that the sweep has ended, so the job's files are attached too, and the winners get their models.
    """
    adapter = sweep.adapter
    run = sweep.runs[PARENT_KEY]
    invocation = sweep.latest_invocation
    outcome = from_history(sweep.store, sweep.history)
    try:
        adapter.put_text(run, "spec.yaml", to_yaml(invocation.spec))
        if last:
            for path in sweep.job.attach:
                adapter.put(run, Path(path))
    except Refused as error:
        sweep.record_refusal(PARENT_KEY, "files", f"the files of the parent run: {error}")
    tags = _parent_tags(sweep, outcome) | {DESCRIPTION_TAG: _description(sweep)}
    adapter.write(run, points=[], params={}, tags=tags)

    score_columns = [f"best/{objective.metric}" for objective in outcome.objectives]
    with contextlib.suppress(Refused):  # saving the table takes the right to edit the experiment, and is optional
        adapter.show_table(sweep.varied_keys, score_columns, ascending=bool(outcome.objectives[0].minimize))

    if invocation.end:
        adapter.set_status(run, status_of(invocation.end.state), invocation.end.time)
    else:
        adapter.set_status(run, status_of("stopped" if last else "running"), time.time())
    if last:
        push_winner_models(sweep, outcome)


def _description(sweep: TrackedSweep) -> str | None:
    """Return the spec's description, or "" if it has lost it. None leaves one that was typed into the tracker alone."""
    descriptions = [invocation.spec.get("description") for invocation in sweep.history.runs]
    if descriptions[-1]:
        return str(descriptions[-1])
    return "" if any(descriptions) else None


def _parent_tags(sweep: TrackedSweep, outcome: SweepOutcome) -> dict[str, str | None]:
    """Return the tags that name the winner, its commit, and the Ray jobs."""
    # None leaves a tag unwritten. But an earlier `sweep run` may have named a winner, which only "" can overwrite.
    no_winner = "" if len(sweep.history.runs) > 1 else None
    winner = outcome.ranking.best
    answer = answer_row(Analysis(outcome))
    estimate = answer["estimate"]
    checkout = outcome.checkout or Checkout.from_stored(sweep.latest_invocation.git)
    return {
        "sweep.answer": answer["text"] if outcome.records else no_winner,
        "sweep.estimate": format_value(estimate["value"]) if estimate else no_winner,
        "sweep.best": outcome.best or no_winner,
        **job_tags(sweep.history.runs),
        "sweep.git": checkout.commit if checkout else None,
        "sweep.git_dirty": str(checkout.is_dirty).lower() if checkout else None,
        "sweep.best_score": format_value(outcome.score(winner.losses)) if winner else no_winner,
    }
