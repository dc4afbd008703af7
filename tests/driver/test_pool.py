"""Placement and the pool's policy, without Ray."""

from unittest import mock

import pytest

from orchestrator.driver.capacity import Capacity, Shape
from orchestrator.driver.pool import Cluster, Pool

NARROW, WIDE = (Shape(workers, "gpu", (("CPU", 1), ("GPU", 1))) for workers in (1, 4))
NODE = {"CPU": 16, "GPU": 4}


@pytest.fixture
def pool():
    return Pool(mock.Mock(spec=Cluster))


def shapes(pool):
    return [group.shape for group in pool.groups.values()]


def test_room():
    assert Capacity([NODE], [NODE] * 2).room(WIDE, [NARROW]) == 2
    assert Capacity([NODE]).room(Shape(1, "gpu", (("CPU", 1), ("GPU", 0.6)))) == 4
    assert Capacity([NODE, NODE]).room(Shape(1, "gpu", (("CPU", 1), ("GPU", 8)))) == 0
    assert [Capacity([{"CPU": 2}], kinds).accelerator for kinds in ([], [NODE], [{"neuron_cores": 64}])] == [
        "cpu",
        "gpu",
        "trainium",
    ]


def test_a_wide_trial_is_not_starved_by_narrow_ones(pool):
    pool.resize([(NARROW, 9)], Capacity([NODE]), 5)
    for group, state in zip(pool.groups.values(), ["busy", "idle", "idle", "idle"], strict=True):
        group.state = state
    pool.resize([(WIDE, 1), (NARROW, 9)], Capacity([NODE]), 5)
    assert shapes(pool) == [NARROW]
    pool.give_back(*pool.groups.values(), broken=False)
    pool.resize([(WIDE, 1), (NARROW, 9)], Capacity([NODE]), 5)
    assert shapes(pool) == [WIDE]


def test_groups_ask_for_nodes_that_could_start_and_stop_asking(pool):
    pool.resize([(WIDE, 2)], Capacity([{"CPU": 0}], [NODE] * 3), 5)
    assert shapes(pool) == [WIDE] * 2
    pool.resize([], Capacity([{"CPU": 0}], [NODE] * 3), -1)
    assert shapes(pool) == [] and pool.cluster.close_group.call_count == 2
