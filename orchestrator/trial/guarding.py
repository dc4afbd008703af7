"""Puts a `ResumeGuard` between a trial's code and its reporter."""

from contextlib import AbstractContextManager

from orchestrator.trial.context import TrialContext
from orchestrator.trial.resume_guard import ResumeGuard


def guarding(context: TrialContext) -> AbstractContextManager[None]:
    """Have the attempt's reports checked for a restart, and return the block in which its code must run."""
    guard = ResumeGuard(
        trial_id=context.id,
        resume=context.resume,
        objectives=context.judging.objectives,
        channel=context.channel,
        workspace=context.workspace,
        position=context.position,
        saver=context.saver,
        retract=context.retract,
    )
    context.reporter.resume_guard = guard
    return guard.watching()
