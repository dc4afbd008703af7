"""Generates learning curves, of which each kind is hard for early stopping in its own way."""

import numpy

KINDS = {
    "steady": "early ranks hold",
    "late": "the best runs start slowest, and overtake late",
    "plateau": "runs sit flat, and the best take off last",
    "noisy": "noise hides the early ranks",
    "diverging": "the fastest runs diverge in mid-run",
}
INITIAL_LOSS = 4


def generate(kind, rows=400, length=30):
    """Return a table of curves of this kind, in the format that `replay` reads. It is the same at every call."""
    generator = numpy.random.default_rng(list(KINDS).index(kind))
    table = []
    # Each of the four params is a position from 0 to 1. `idle` has no effect on the curve.
    for rate, decay, size, idle in generator.random((rows, 4)):
        best_rate = 0.3 if kind in ("late", "plateau") else 0.65
        final_loss = 1 + 2 * (rate - best_rate) ** 2 + (decay - 0.6) ** 2 + 0.4 * (1 - size) + generator.normal(0, 0.02)
        curve = _curve(kind, rate, final_loss, length, generator)
        params = {
            "rate": 10 ** (3 * rate - 5),
            "decay": 10 ** (4 * decay - 5),
            "idle": 10**idle,
            "size": 2 ** (4 + 4 * size),
        }
        table.append({"params": params, "curve": curve})
    return {"metric": "loss", "goal": "min", "rows": table}


def _curve(kind, rate, final_loss, length, generator):
    """Return a noisy exponential decay towards the final loss. A curve that diverges ends early, with None."""
    steps = numpy.arange(1, length + 1)
    speed = 0.08 * 25**rate if kind == "late" else 0.15 + 0.2 * rate
    delay = 0
    if kind == "plateau":
        delay = 14 * (1 - rate)
        speed *= 2
    losses = final_loss + (INITIAL_LOSS - final_loss) * numpy.exp(-speed * numpy.maximum(steps - delay, 0))
    noise = 0.15 / steps**0.7 if kind == "noisy" else 0.004
    curve = (losses + generator.normal(0, noise, length)).tolist()
    if kind == "diverging" and generator.random() < 3 * (rate - 0.6):
        last_step = generator.integers(3, length // 2)
        return [*curve[:last_step], None]
    return curve
