"""One division of a cluster, from plain descriptions of its tenants."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.driver.shares.accounts import OTHER_WORK
from orchestrator.driver.shares.division import divide
from orchestrator.driver.shares.tenants import HeldGroup, Occupancy, Release, Tenant, Want

GPU = (("CPU", 1), ("GPU", 1))
CPU = (("CPU", 1),)
WHOLE_NODE = (("CPU", 1), ("GPU", 4))
NODE = {"CPU": 16, "GPU": 4}


def sweep(name, on="", wants=99, bundle=GPU, workers=1, release=Release.AT_NEXT_SAVE, **fields):
    """`on` has one letter for each group of one worker: the name of its node."""
    groups = tuple(
        HeldGroup(number=number, bundle=bundle, nodes=(node,), release=release) for number, node in enumerate(on)
    )
    wanted = (Want(gang=(bundle,) * workers, count=wants),) if wants else ()
    return Tenant(key=name, sweep=name, groups=groups, wants=wanted, **{"is_new": not on, **fields})


def cluster(nodes, **fields):
    return Occupancy(nodes=dict.fromkeys(nodes, NODE), **fields)


def groups_afterwards(sweeps, occupancy):
    allotments = divide(sweeps, occupancy)
    return [len(one.groups) - len(allotments[one.key].give_back) + allotments[one.key].new_groups for one in sweeps]


@pytest.mark.parametrize(
    ("priority", "wants", "expected"), [(1, 99, [4, 4]), (3, 99, [2, 6]), (1 / 3, 99, [6, 2]), (3, 2, [6, 2])]
)
def test_a_newcomer_gets_its_share_but_no_more_than_it_wants(priority, wants, expected):
    sweeps = [sweep("old", on="aaaabbbb"), sweep("new", wants=wants, priority=priority)]
    assert groups_afterwards(sweeps, cluster("ab")) == expected


def test_even_the_lowest_priority_gets_a_first_group_at_once():
    sweeps = [sweep("old", on="aaaa", priority=1000), sweep("new", priority=0.001)]
    assert groups_afterwards(sweeps, cluster("a")) == [3, 1]


def test_sweeps_that_need_different_resources_leave_each_other_alone():
    sweeps = [sweep("gpu", on="aaaa"), sweep("cpu", bundle=CPU)]
    assert groups_afterwards(sweeps, cluster("a")) == [4, 12]


def test_a_sweep_on_cpus_gives_back_the_cpus_that_gpus_need():
    sweeps = [sweep("cpu", on="a" * 16, bundle=CPU), sweep("gpu")]
    assert groups_afterwards(sweeps, cluster("a")) == [13, 3]


def test_a_group_that_no_trial_needs_goes_first_and_to_anybody():
    sweeps = [sweep("resting", on="a", wants=0, release=Release.SPARE), sweep("busy", on="aaa")]
    assert groups_afterwards(sweeps, cluster("a")) == [0, 4]


def test_one_node_is_cleared_for_a_large_bundle_and_others_keep_off_it():
    narrow = sweep("narrow", on="aaabbc")
    allotments = divide([narrow, sweep("wide", bundle=WHOLE_NODE, wants=1)], cluster("abc"))
    assert allotments["narrow"].give_back == {5: "wide"}
    assert (allotments["narrow"].new_groups, allotments["narrow"].keep_off) == (3, {"c"})


def test_trials_that_can_pause_go_on_while_a_wide_trial_waits_for_others():
    sweeps = [
        sweep("pauses", on="aa"),
        sweep("runs on", on="aa", release=Release.AT_TRIAL_END),
        sweep("wide", workers=4),
    ]
    allotments = divide(sweeps, cluster("a"))
    assert [len(allotments[one.key].give_back) for one in sweeps] == [0, 2, 0]
    assert (allotments["wide"].new_groups, allotments["wide"].awaiting_trials) == (1, 1)


def test_a_whole_gpu_is_not_pieced_together_from_fractions_of_two():
    half = (("CPU", 1), ("GPU", 0.5))
    groups = [
        HeldGroup(number=number, bundle=half, nodes=("a",), release=Release.AT_NEXT_SAVE, shared_gpus=(gpu,))
        for number, gpu in enumerate("012233")
    ]
    halves = dataclasses.replace(sweep("halves", on="a", bundle=half), groups=tuple(groups))
    assert divide([halves, sweep("whole", wants=1)], cluster("a"))["halves"].give_back == {1: "whole"}


def test_a_fraction_needs_room_on_one_gpu():
    most = (("CPU", 1), ("GPU", 0.6))
    groups = [
        HeldGroup(number=gpu, bundle=most, nodes=("a",), release=Release.AT_NEXT_SAVE, shared_gpus=(str(gpu),))
        for gpu in range(4)
    ]
    old = dataclasses.replace(sweep("old", on="a", bundle=most), groups=tuple(groups))
    assert groups_afterwards([old, sweep("new", bundle=most, wants=1)], cluster("a")) == [3, 1]


@pytest.mark.parametrize(("tasks", "given_back"), [(1, 1), (99, 2)])
def test_other_work_gets_what_it_waits_for_up_to_an_equal_share(tasks, given_back):
    occupancy = cluster("a", waiting_work=(Want(gang=((("GPU", 1),),), count=tasks),))
    allotments = divide([sweep("only", on="aaaa")], occupancy)
    assert list(allotments["only"].give_back.values()) == [OTHER_WORK] * given_back


def test_sweeps_divide_what_other_work_leaves():
    occupancy = cluster("abc", held_by_other_work={"a": {"GPU": 4}, "b": {"GPU": 4}})
    assert groups_afterwards([sweep("old", on="cccc"), sweep("new", priority=3)], occupancy) == [1, 3]


@given(
    priorities=st.lists(st.sampled_from([1, 2, 3, 10]), min_size=2, max_size=4),
    owners=st.lists(st.integers(0, 3), min_size=16, max_size=16),
)
def test_a_division_fills_the_cluster_near_the_shares_and_then_stays(priorities, owners):
    occupancy = Occupancy(nodes={"a": {"CPU": 16, "GPU": 16}})

    def holding(counts):
        return [
            sweep(str(index), on="a" * count, priority=priority)
            for index, (count, priority) in enumerate(zip(counts, priorities, strict=True))
        ]

    counts = groups_afterwards(holding([owners.count(index) for index in range(len(priorities))]), occupancy)
    assert sum(counts) == 16
    for count, priority in zip(counts, priorities, strict=True):
        assert count >= 1 and abs(count - 16 * priority / sum(priorities)) < 2
    allotments = divide(holding(counts), occupancy)
    assert not any(allotment.give_back or allotment.new_groups for allotment in allotments.values())
