"""Which growth of a worker's memory gets it replaced."""

import itertools
from types import SimpleNamespace

import pytest

from orchestrator.worker import memory

MIB = 2**20
TRIALS = 3000


def trials_until_replaced(monkeypatch, rises):
    """`rises` are the MiB that each trial after the first adds, on a machine with 64 GiB. None means never."""
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * 2**30))
    detector = memory.LeakDetector()
    totals = itertools.accumulate(itertools.chain(rises, itertools.repeat(0)), initial=1000)
    for trials, total in enumerate(itertools.islice(totals, TRIALS), start=1):
        monkeypatch.setattr(memory, "memory_in_use", lambda trim=False, total=total: int(total * MIB))
        detector.measure(cached_bytes=0)
        if detector.is_leaking():
            return trials
    return None


@pytest.mark.parametrize(
    "rises",
    [
        pytest.param([300 * 0.8**n for n in range(99)], id="a plan for each new shape, of which ever fewer come"),
        pytest.param([30 * 0.97**n for n in range(999)], id="the same, slowly"),
        pytest.param([2, 3, 2, 0, 900], id="one late import"),
        pytest.param([900, 700, 2, 2, 2], id="libraries that warm up"),
    ],
)
def test_growth_that_levels_off_keeps_the_worker(monkeypatch, rises):
    assert sum(rises) > 512 and trials_until_replaced(monkeypatch, rises) is None


@pytest.mark.parametrize(
    ("rises", "trials"),
    [
        pytest.param([200] * TRIALS, 4, id="steady"),
        pytest.param([1] * TRIALS, 769, id="slow"),
        pytest.param([0] * 1000 + [200] * 99, 1004, id="late"),
        pytest.param([2000] + [50] * TRIALS, 13, id="after a warm-up"),
        pytest.param([0, 0, 0, 400] * 99, 13, id="in some trials only"),
        pytest.param([4000, 2000, 1000], 4, id="slowing, but a tenth of the machine"),
    ],
)
def test_a_leak_does_not(monkeypatch, rises, trials):
    assert trials_until_replaced(monkeypatch, rises) == trials
