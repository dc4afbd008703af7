import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.core.replicates import NO_REPLICATES, Replicates


@pytest.mark.parametrize(
    ("replicates", "total"),
    [
        (NO_REPLICATES, 10),
        (Replicates(seeds=(4, 5, 6)), 30),
        (Replicates(seeds=(4, 5, 6), top=2), 14),
        (Replicates(seeds=(4, 5, 6), top=50), 30),
    ],
)
def test_the_trials_of_ten_configurations(replicates, total):
    assert replicates.total_trials(10) == total


@given(st.lists(st.integers(0, 20), unique=True), st.sets(st.integers(0, 20)))
def test_the_missing_seeds_complete_those_present_in_the_specs_order(seeds, present):
    missing = Replicates(seeds=tuple(seeds)).missing_seeds(present)
    assert set(missing) == set(seeds) - present
    assert missing == sorted(missing, key=seeds.index)
