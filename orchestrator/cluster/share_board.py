"""Lets the drivers on a cluster read each other's descriptions, through the key-value store of Ray's head.

A description counts only while its driver's mailbox actor lives, and Ray ends that with the driver. So the share of a
killed driver lapses at once. That of a driver which hangs lapses when its description has not been renewed for a while.
"""

import contextlib
import dataclasses
import logging
import threading
import time
from dataclasses import dataclass

import pydantic
import ray

from orchestrator.cluster.hooks.head_state import HeadState
from orchestrator.cluster.other_work import OtherWork
from orchestrator.driver.shares.tenants import Occupancy, Tenant

log = logging.getLogger(__name__)
SILENT_AFTER = 60.0  # seconds
# Reading the cluster's state takes time in proportion to its nodes, so a large cluster is read less often.
SECONDS_BETWEEN_READS_PER_NODE = 0.02


@dataclass(frozen=True, kw_only=True)
class _Entry:
    """What a driver writes on the board. Drivers of other releases read it too, so fields may only be added."""

    tenant: Tenant
    ray_job: str  # Ray's own id of the job, with which the ids of its placement groups end
    serial: int  # rises with each renewal, so that no clocks are compared


_ENTRY = pydantic.TypeAdapter(_Entry)


class ShareBoard:
    """The `Board` of a Ray cluster.

    Args:
        key: The name of this driver's mailbox actor.
    """

    def __init__(self, key: str) -> None:
        self.key = key
        self.ray_job = ray.get_runtime_context().get_job_id()
        self._head = HeadState()
        self._serial = 0
        self._last_renewals: dict[str, tuple[int, float]] = {}  # each other driver's serial, and when it was first seen
        self._other_work = OtherWork()
        self._occupancy = Occupancy(nodes={})
        self._next_read_at = 0.0
        self._lock = threading.Lock()
        self._is_closed = False

    def exchange(self, tenant: Tenant) -> Occupancy:
        """Leave this driver's description, and return who else is on the cluster.

        While Ray's head does not answer, the last view stands. The health monitor reports a head that has died.
        """
        with self._lock:
            if self._is_closed or time.monotonic() < self._next_read_at:
                return self._occupancy
            try:
                self._serial += 1
                entry = _Entry(tenant=tenant, ray_job=self.ray_job, serial=self._serial)
                self._head.write(self.key, _ENTRY.dump_json(entry))
                self._occupancy = self._read()
            except ray.exceptions.RayError as error:
                log.debug("The other sweeps could not be read: %s", error)
            self._next_read_at = time.monotonic() + SECONDS_BETWEEN_READS_PER_NODE * len(self._occupancy.nodes)
            return self._occupancy

    def close(self) -> None:
        """Take this driver's description off the board."""
        with self._lock:
            self._is_closed = True
            with contextlib.suppress(ray.exceptions.RayError):
                self._head.erase(self.key)

    def _read(self) -> Occupancy:
        entries = self._entries_of_others()
        sweep_jobs = {self.ray_job, *(entry.ray_job for entry in entries)}
        occupancy = self._other_work.look(self._head.resources(), sweep_jobs)
        return dataclasses.replace(occupancy, sweeps=[entry.tenant for entry in entries])

    def _entries_of_others(self) -> list[_Entry]:
        """Return the entries of the other drivers that are alive and renew them. Erase those of dead drivers."""
        written = self._head.read_all_but(self.key)
        if not written:
            return []
        alive = {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}
        entries = []
        for key, text in written.items():
            if key not in alive:
                self._head.erase(key)
                continue
            try:
                entry = _ENTRY.validate_json(text)
            except pydantic.ValidationError:  # its groups then count as other Ray work
                continue
            if not self._has_gone_silent(key, entry.serial):
                entries.append(entry)
        return entries

    def _has_gone_silent(self, key: str, serial: int) -> bool:
        now = time.monotonic()
        last_serial, seen_at = self._last_renewals.get(key, (0, now))
        if serial != last_serial:
            self._last_renewals[key] = (serial, now)
            return False
        return now - seen_at > SILENT_AFTER
