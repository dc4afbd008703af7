"""Notes when the user's code asks for its fold.

A look at `trial.fold` counts as one at the variable that holds it. So whatever is cached is known to rest on the fold,
in the way that it is known to rest on any other variable.
"""

from collections.abc import Iterable

from orchestrator.core.reads import Read
from orchestrator.trial.audit import ASKED
from orchestrator.trial.reads import Access, Seen

FOLD_VARIABLE = "SWEEP_TRIAL_FOLD"
FOLDS_VARIABLE = "SWEEP_TRIAL_FOLDS"
FOLD_ACCESS = Access(kind=ASKED, subject=FOLD_VARIABLE, detail="")


def asks_for_fold(accesses: Iterable[Seen]) -> bool:
    """Tell whether some code has asked for the fold, or has used something whose build did."""
    return any(item.name == FOLD_VARIABLE if isinstance(item, Read) else item == FOLD_ACCESS for item in accesses)


def without_folds(reads: list[Read]) -> list[Read]:
    """Leave out the reads of the two variables. Their values count in the trial's id, and only a worker sets them."""
    return [read for read in reads if read.kind != "variable" or read.name not in (FOLD_VARIABLE, FOLDS_VARIABLE)]
