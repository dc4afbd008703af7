"""Tells the user what a sweep waits for, who holds it, and for whom it gives groups back."""

import logging
import time

from orchestrator.driver.capacity import Node, describe, describe_workers
from orchestrator.driver.shares.accounts import DIVIDED_RESOURCES, OTHER_WORK, Scale
from orchestrator.driver.shares.membership import Membership
from orchestrator.driver.shares.tenants import Gang, Tenant, sum_of, total_of

log = logging.getLogger(__name__)
HOLDERS_NAMED = 5
MIN_SECONDS_BETWEEN_NOTICES = 30.0


class ShareNotices:
    """Logs each change in why a sweep waits, and each tenant for which it begins to give groups back.

    Attributes:
        waiting_for: What the sweep lacks of its share, such as "1 worker with 1 GPU". It is empty if nothing.
    """

    def __init__(self, membership: Membership) -> None:
        self.waiting_for = ""
        self._membership = membership
        self._last_notice = ""
        self._last_notice_at = -MIN_SECONDS_BETWEEN_NOTICES
        self._takers_named: set[str] = set()

    def update(self) -> None:
        """Log what is new in the latest division."""
        self._tell_of_waiting()
        self._tell_of_giving_back()

    def _tell_of_waiting(self) -> None:
        awaited = _awaited_gang(self._membership)
        self.waiting_for = describe_gang(awaited) if awaited else ""
        now = time.monotonic()
        if not awaited or now - self._last_notice_at < MIN_SECONDS_BETWEEN_NOTICES:
            return
        notice = waiting_notice(self._membership, awaited)
        if notice != self._last_notice:
            log.info(notice)
            self._last_notice = notice
            self._last_notice_at = now

    def _tell_of_giving_back(self) -> None:
        membership = self._membership
        names = {sweep.key: _name(sweep) for sweep in membership.occupancy.sweeps}
        if membership.occupancy.waiting_work:
            names[OTHER_WORK] = "other Ray work"
        self._takers_named &= names.keys()
        takers = set(membership.allotment.give_back.values() if membership.allotment else ())
        for key in sorted((takers & names.keys()) - self._takers_named):
            log.info(f"Making room for {names[key]}. Groups are given back as their trials end or save.")
            self._takers_named.add(key)


def _awaited_gang(membership: Membership) -> Gang | None:
    """Return the next group that the sweep wants, if others hold its room and the sweep is short of its share."""
    tenant = membership.tenant
    allotment = membership.allotment
    if allotment is None or not tenant.wants:
        return None
    waits_for_its_due = allotment.new_groups > len(allotment.in_free_room)
    has_no_room_at_all = not tenant.groups and not allotment.new_groups
    is_anything_held = membership.occupancy.held_by_other_work or any(
        sweep.groups or sweep.promised for sweep in membership.occupancy.sweeps
    )
    return tenant.wants[0].gang if is_anything_held and (waits_for_its_due or has_no_room_at_all) else None


def waiting_notice(membership: Membership, gang: Gang) -> str:
    """Return the sentences that say what the sweep waits for, who holds that, and what its share is."""
    occupancy = membership.occupancy
    totals = sum_of(occupancy.nodes.values())
    scale = Scale(totals)
    needed = total_of(gang)
    shown = [name for name in DIVIDED_RESOURCES if name in needed]
    assert membership.allotment
    groups_due = membership.allotment.share / (scale.size_of_gang(gang) or 1)
    return (
        f"Waiting for {describe_gang(gang)}. Of the cluster's {describe(_only(shown, totals))}, "
        f"{_holders_text(membership, shown, scale)}. {_share_text(membership, needed, groups_due)}"
    )


def _holders_text(membership: Membership, shown: list[str], scale: Scale) -> str:
    """Return who holds or is about to get how much of the resources in `shown`, the largest amounts first."""
    occupancy = membership.occupancy
    names = {sweep.key: _name(sweep) for sweep in occupancy.sweeps} | {OTHER_WORK: "other Ray work"}
    held = {sweep.key: sum_of(total_of(group.gang) for group in sweep.groups) for sweep in occupancy.sweeps}
    held[OTHER_WORK] = sum_of(occupancy.held_by_other_work.values())
    uses = []
    for key, name in names.items():
        coming = sum_of(map(total_of, membership.allotments[key].granted))
        for verb, resources in (("holds", _only(shown, held[key])), ("is about to get", _only(shown, coming))):
            if resources:
                uses.append((scale.size_of(resources), f"{name} {verb} {describe(resources)}"))
    holders = [text for _, text in sorted(uses, reverse=True)[:HOLDERS_NAMED]]
    if len(uses) > HOLDERS_NAMED:
        holders.append("others have the rest")
    return "; ".join(holders) or "others are starting their workers"


def _share_text(membership: Membership, group_resources: Node, groups_due: float) -> str:
    """Return the sentence that gives a sweep's share, which is so many groups with these resources."""
    due = {name: round(amount * groups_due, 1) for name, amount in group_resources.items()}
    at_priority = f"At resources.priority {membership.tenant.priority:g}"
    if round(groups_due, 2) == 0 and membership.occupancy.held_by_other_work:
        return "No sweep can take that from other Ray work, so this sweep's share is what that work frees."
    if round(groups_due, 2) < 1:
        return (
            f"{at_priority}, this sweep's share is {describe(due)}. That is less than a trial needs, so it gets turns."
        )
    return f"{at_priority}, this sweep's share will be {describe(due)}."


def describe_gang(gang: Gang) -> str:
    """Return a text such as "2 workers with 1 CPU each" for a sweep's group."""
    return describe_workers(len(gang), gang[0])


def _name(sweep: Tenant) -> str:
    return f"the sweep {sweep.sweep} (job {sweep.job}, priority {sweep.priority:g})"


def _only(names: list[str], resources: Node) -> Node:
    return {name: resources[name] for name in names if resources.get(name)}
