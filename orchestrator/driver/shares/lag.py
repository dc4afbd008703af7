"""Remembers how far a sweep has fallen behind its share, so that groups too large to divide are used in turns.

A lag of 1 is what a sweep gathers by holding nothing for LAG_UNIT. It is negative after holding more than its share.
"""

import math

LAG_UNIT = 3600.0  # seconds
MEMORY = 4 * LAG_UNIT  # seconds after which most of a lag is forgotten
NEAR_ENOUGH = 0.1  # a sweep that is within this fraction of its share gathers no lag


def lag_after(lag: float, seconds: float, fraction_held: float) -> float:
    """Return a sweep's lag once it has held this fraction of its share for so many seconds."""
    shortfall = 1 - fraction_held
    if abs(shortfall) < NEAR_ENOUGH:
        shortfall = 0.0
    final_lag = shortfall * MEMORY / LAG_UNIT
    return final_lag + (lag - final_lag) * math.exp(-seconds / MEMORY)
