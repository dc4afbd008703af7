"""Several real pools over hours of simulated time, each going by what the others said a moment ago."""

import pytest

from benchmarks.shares import GROUP_START, Workload, World, mixed_workloads, shape_of

HOUR = 3600


def endless(name, workers=1, gpus=1, **fields):
    defaults = {"trials": 2000, "trial_seconds": 300, "can_pause": False}
    return Workload(name=name, shape=shape_of(workers, gpus), **defaults | fields)


def simulate(nodes, hours, *workloads):
    figures = World(nodes, list(workloads), seed=0, at_once=99).run(hours * HOUR)
    total = sum(figures.gpu_seconds.values())
    return figures, [figures.gpu_seconds[workload.name] / total for workload in workloads]


def test_priorities_give_the_shares_and_then_no_group_changes_hands():
    figures, shares = simulate(1, 2, endless("low"), endless("high", priority=3, arrives_at=60))
    assert shares == pytest.approx([0.25, 0.75], abs=0.04)
    assert (figures.given_back, figures.came_back) == (6, 0)


@pytest.mark.parametrize("priority", [1, 3])
def test_a_trial_as_wide_as_the_cluster_gets_turns_by_its_priority(priority):
    wide = endless("wide", workers=8, priority=priority, arrives_at=60, can_pause=True)
    figures, shares = simulate(1, 3, endless("narrow", can_pause=True), wide)
    assert figures.first_waits["wide"] < 120
    assert shares[1] == pytest.approx(priority / (priority + 1), abs=0.06)
    assert figures.longest_drought < HOUR / 2


def test_a_group_works_for_longer_than_it_took_to_start_before_a_newcomer_gets_its_room():
    sweeps = [endless(name, workers=8, can_pause=True, arrives_at=at) for name, at in [("first", 0), ("second", 40)]]
    figures, _ = simulate(1, 0.05, *sweeps)
    assert figures.gpu_seconds["first"] >= 2 * GROUP_START * 8
    assert "second" in figures.first_waits


def test_whole_nodes_are_cleared_of_trials_that_cannot_pause():
    figures, shares = simulate(4, 2, endless("narrow"), endless("whole", gpus=8, arrives_at=200))
    assert figures.first_waits["whole"] < 1.3 * 300 + 60
    assert shares == pytest.approx([0.5, 0.5], abs=0.05)


def test_mixed_sweeps_keep_the_cluster_busy_and_none_starves():
    figures = World(20, mixed_workloads(20, node_count=20, at_once=4, seed=1), seed=1, at_once=4).run(0.75 * HOUR)
    assert figures.busy_share > 0.9
    assert len(figures.first_waits) == 3
    assert figures.came_back <= figures.given_back / 10
