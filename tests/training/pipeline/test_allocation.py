import itertools
import random
import subprocess
import sys

import pytest

from orchestrator.training.pipeline import solver
from orchestrator.training.pipeline.allocation import DoesNotFit, allocate
from orchestrator.training.pipeline.partition import MIB, PartitionProblem

ALLOCATIONS = ("even", "dynamic", "optimal")


def brute_force(work, sizes, times, limits):
    """The best slowest stage over all orders and cuts, or None. An empty slice is an idle device."""
    found = []
    for order in itertools.permutations(range(len(times))):
        for inner in itertools.combinations_with_replacement(range(len(work) + 1), len(times) - 1):
            parts = list(zip(order, itertools.pairwise([0, *inner, len(work)]), strict=True))
            if all(sum(sizes[start:stop]) <= limits[device] for device, (start, stop) in parts):
                found.append(max(times[device] * sum(work[start:stop]) for device, (start, stop) in parts))
    return min(found, default=None)


def random_case(seed):
    draw = random.Random(seed)
    layers, devices = draw.randint(1, 8), draw.randint(1, 4)
    number = draw.randint if seed % 2 else draw.uniform  # whole numbers give ties and identical devices
    work, times = [number(0, 9) for _ in range(layers)], [number(1, 4) for _ in range(devices)]
    return work, [draw.randint(0, 5) for _ in work], times, [draw.choice([3, 6, 9, 99]) for _ in times]


def assert_valid(plan, problem):
    assert [x for part in plan.stages for x in range(part.start, part.stop)] == list(range(problem.layers))
    assert len({part.device for part in plan.stages}) == len(plan.stages)
    assert all(part.start < part.stop and problem.fits(part) for part in plan.stages)
    assert plan.slowest >= plan.lower_bound * (1 - 1e-9)


def test_the_worked_example():
    problem = PartitionProblem([6, 2, 2, 2], [1] * 4, [3, 1], [4, 4])
    assert [allocate(problem, name).slowest for name in ALLOCATIONS] == [24, 18, 10]
    plan = allocate(problem, "optimal")
    assert (plan.stages, plan.proven, plan.lower_bound) == ([(1, 0, 3), (0, 3, 4)], True, 9)
    assert plan.step_time(5) == 16 + 4 * 10
    assert allocate(PartitionProblem([6, 2, 2, 2], [1] * 4, [3, 1], [4, 2]), "optimal").slowest == 12


def test_optimal_equals_brute_force():
    refused = 0
    for seed in range(500):
        case = random_case(seed)
        problem, best = PartitionProblem(*case), brute_force(*case)
        if best is None:
            refused += 1
            with pytest.raises(DoesNotFit, match="no split fits"):
                allocate(problem, "optimal")
        else:
            plan = allocate(problem, "optimal", time_limit=600)
            assert_valid(plan, problem)
            assert plan.proven and plan.slowest == pytest.approx(best), seed
    assert 20 < refused < 250


def test_a_narrow_search_claims_no_false_proof(monkeypatch):
    monkeypatch.setattr(solver, "BEAM_WIDTHS", (1,))
    unproven = 0
    for seed in range(300):
        case = random_case(seed)
        problem = PartitionProblem(*case)
        stages, proven = solver.solve(problem, 600, [])
        unproven += not proven
        if proven:
            assert (problem.slowest(stages) if stages else None) == pytest.approx(brute_force(*case)), seed
    assert unproven


def test_dynamic_keeps_the_order_and_is_no_worse_than_even():
    for seed in range(300):
        problem, plans = PartitionProblem(*random_case(seed)), {}
        for name in ALLOCATIONS[:2]:
            try:
                plans[name] = allocate(problem, name)
            except DoesNotFit:
                continue
            assert_valid(plans[name], problem)
            assert plans[name].stages == sorted(plans[name].stages)
        assert "even" not in plans or plans["dynamic"].slowest <= plans["even"].slowest


def test_even_gives_the_first_devices_the_remainder():
    assert allocate(PartitionProblem([1] * 8, [1] * 8, [9, 1, 1], [8] * 3), "even").stages == [
        (0, 0, 3),
        (1, 3, 6),
        (2, 6, 8),
    ]


@pytest.mark.parametrize(("times", "cut"), [([4, 1], 2), ([1, 4], 8)])
def test_dynamic_both_gives_and_takes_layers(times, cut):
    assert allocate(PartitionProblem([1] * 10, [1] * 10, times, [10, 10]), "dynamic").stages == [
        (0, 0, cut),
        (1, cut, 10),
    ]


@pytest.mark.parametrize(("limits", "cut"), [([2, 10], 2), ([10, 2], 8)])
def test_dynamic_shifts_until_memory_fits(limits, cut):
    problem = PartitionProblem([1] * 10, [MIB] * 10, [1, 1], [x * MIB for x in limits])
    assert allocate(problem, "dynamic").stages[0].stop == cut
    with pytest.raises(DoesNotFit, match=f"puts 5.00 MiB on worker {limits.index(2)}, which has 2.00 MiB"):
        allocate(problem, "even")


@pytest.mark.parametrize("name", ALLOCATIONS)
def test_a_model_too_large_names_the_memory(name):
    with pytest.raises(DoesNotFit, match="needs 1,200 MiB, and 300 MiB for .* have 900 MiB, and the largest 500 MiB"):
        allocate(PartitionProblem([1] * 4, [300 * MIB] * 4, [1, 2], [400 * MIB, 500 * MIB]), name)


def test_many_identical_devices_are_solved_exactly():
    problem = PartitionProblem([1] * 100, [1] * 100, [1] * 20 + [3] * 20, [100] * 40)
    plan = allocate(problem, "optimal", time_limit=600)
    assert_valid(plan, problem)
    assert (plan.slowest, plan.proven) == (4, True)


def test_without_time_the_plan_is_unproven_and_has_its_bound():
    times = [2 + at / 13 for at in range(63)]
    problem = PartitionProblem([3, 2, 2] * 160, [1] * 480, times, [480] * 63)
    plan = allocate(problem, "optimal", time_limit=0)
    assert_valid(plan, problem)
    assert not plan.proven and plan.gap > 0
    assert plan.lower_bound == pytest.approx(7 * 160 / sum(1 / x for x in times))


def test_allocation_needs_no_torch():
    code = "import sys, orchestrator.training.pipeline.allocation; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
