from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.core.grid import Grid
from orchestrator.core.replicates import NO_REPLICATES, Replicate, Replicates


@pytest.mark.parametrize(
    ("replicates", "total"),
    [
        (NO_REPLICATES, 10),
        (Replicates(seeds=(4, 5, 6)), 30),
        (Replicates(seeds=(4, 5), folds=3), 60),
        (Replicates(seeds=(4, 5, 6), top=2), 14),
        (Replicates(seeds=(4, 5, 6), top=50), 30),
        (Replicates(seeds=(4, 5, 6), top=1, grid=Grid(baseline={"x": 1})), 14),
        (Replicates(seeds=tuple(range(10)), top=10, races=True), 16),
    ],
)
def test_the_certain_trials_of_two_cells_with_five_configurations_each(replicates, total):
    assert 10 * replicates.certain_count + replicates.final_repeats([5, 5]) == total


@given(st.lists(st.integers(0, 20), unique=True, min_size=1), st.sets(st.integers(0, 20)))
def test_the_missing_seeds_complete_those_present_in_the_specs_order(seeds, present):
    trials = [SimpleNamespace(seed=seed, fold=None) for seed in present]
    missing = [replicate.seed for replicate in Replicates(seeds=tuple(seeds)).missing(trials)]
    assert missing == [seed for seed in seeds if seed not in present]


def test_each_fold_of_one_seed_comes_before_the_next_seed():
    order = Replicates(seeds=(7, 8), folds=2).in_order
    assert order == [Replicate(7, 0), Replicate(7, 1), Replicate(8, 0), Replicate(8, 1)]
