"""Lends the cores of a sweep's idle worker groups to its running trials on the same node.

An idle group still holds its cores in the cluster, so no other work is placed on them while they are lent.
"""

from collections.abc import Sequence

from orchestrator.driver.pool import WorkerGroup


def share_out(busy: Sequence[WorkerGroup], idle: Sequence[WorkerGroup]) -> dict[WorkerGroup, list[WorkerGroup]]:
    """Return the idle groups whose cores each busy group gets, for those busy groups that can use any.

    Each idle group goes whole to the group on its node that has been given the fewest so far.
    """
    lenders_of: dict[WorkerGroup, list[WorkerGroup]] = {
        group: [] for group in busy if group.may_borrow_cores and _is_one_cpu_worker(group)
    }
    for lender in idle:
        if not _is_one_cpu_worker(lender) or not whole_cores(lender):
            continue
        neighbours = [group for group in lenders_of if _nodes(group) == _nodes(lender)]
        if neighbours:
            borrower = min(neighbours, key=lambda group: len(lenders_of[group]))
            lenders_of[borrower].append(lender)
    return lenders_of


def whole_cores(group: WorkerGroup) -> int:
    """Return the number of whole cores that each worker of a group holds."""
    return int(dict(group.shape.bundle)["CPU"])


def _is_one_cpu_worker(group: WorkerGroup) -> bool:
    return group.shape.device == "cpu" and group.shape.workers == 1 and not group.draining


def _nodes(group: WorkerGroup) -> tuple[str, ...]:
    assert group.hardware
    return group.hardware.nodes
