"""Generated learning curves, each kind hard for early stopping in its own way."""

import numpy

KINDS = {
    "steady": "early ranks hold",
    "late": "the best runs start slowest, and overtake late",
    "plateau": "runs sit flat, and the best take off last",
    "noisy": "noise hides the early ranks",
    "diverging": "the fastest runs diverge in mid-run",
}


def generate(kind, rows=400, length=30):
    generator = numpy.random.default_rng(list(KINDS).index(kind))
    steps, table = numpy.arange(1, length + 1), []
    for rate, decay, size, idle in generator.random((rows, 4)):
        peak = 0.3 if kind in ("late", "plateau") else 0.65
        floor = 1 + 2 * (rate - peak) ** 2 + (decay - 0.6) ** 2 + 0.4 * (1 - size) + generator.normal(0, 0.02)
        speed = 0.08 * 25**rate if kind == "late" else 0.15 + 0.2 * rate
        delay = 14 * (1 - rate) if kind == "plateau" else 0
        curve = floor + (4 - floor) * numpy.exp(-speed * numpy.maximum(steps - delay, 0) * (1 + (kind == "plateau")))
        curve = (curve + generator.normal(0, 0.15 / steps**0.7 if kind == "noisy" else 0.004, length)).tolist()
        if kind == "diverging" and generator.random() < 3 * (rate - 0.6):
            curve = [*curve[: generator.integers(3, length // 2)], None]
        params = {"rate": 10 ** (3 * rate - 5), "decay": 10 ** (4 * decay - 5), "idle": 10**idle}
        table.append({"params": {**params, "size": 2 ** (4 + 4 * size)}, "curve": curve})
    return {"metric": "loss", "goal": "min", "rows": table}
