"""Lets a command use a tracker from its own process, without a writer."""

import contextlib
from collections.abc import Iterator

from orchestrator.core.errors import SweepError
from orchestrator.core.redaction import Redactor, masked, passwords_in, without_password
from orchestrator.tracking.mlflow.environment import FAIL_FAST, QUIET, defaults_set
from orchestrator.tracking.mlflow.target import require_password
from orchestrator.tracking.targets import Target

MAX_REASON_LENGTH = 300


@contextlib.contextmanager
def direct_use(target: Target, failure: str) -> Iterator[None]:
    """Hold the tracker's lock during the block, and turn any error there into a SweepError without a password.

    `failure` follows the tracker's name in that error, as in "cannot delete the runs".
    """
    require_password(target.uri)
    try:
        with defaults_set(QUIET | FAIL_FAST), target.write_lock():
            yield
    except Exception as error:
        cause = str(error) if isinstance(error, SweepError) else f"{type(error).__name__}: {error}"
        reason = without_password(Redactor(masked(passwords_in(target.uri)))(cause))[:MAX_REASON_LENGTH]
        raise SweepError(f"{target.title} at {target.shown} {failure}: {reason}") from None
