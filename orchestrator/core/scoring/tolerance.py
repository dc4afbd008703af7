"""Reads `search.tolerance`, which is a gap between scores that is not worth more compute."""

import re

SHARE = re.compile(r"(\d{1,9}(?:\.\d{0,20})?|\.\d{1,20})\s*%")


def parse_tolerance(value: object) -> object:
    """Return a number above zero, or a share such as `1%`, as it is written. Raises ValueError for anything else."""
    share = SHARE.fullmatch(value) if isinstance(value, str) else None
    amount = float(share[1]) if share else value
    if isinstance(amount, bool) or not isinstance(amount, int | float) or amount <= 0:
        raise ValueError("must be a number above zero, or a share such as 1%")
    return value


def in_units(tolerance: float | str, score: float) -> float:
    """Return a tolerance in the objective's units. A share is one of this score."""
    if isinstance(tolerance, str):
        return float(tolerance.removesuffix("%")) / 100 * abs(score)
    return tolerance
