"""Counts the device hours and the money that trials have used."""

from collections.abc import Iterable
from typing import NamedTuple


class Usage(NamedTuple):
    """An amount of compute, and what it cost."""

    device_hours: float = 0.0
    cost: float = 0.0

    @classmethod
    def total(cls, parts: Iterable["Usage"]) -> "Usage":
        """Add up several amounts."""
        columns = zip(*parts, strict=True)
        return cls(*(sum(column) for column in columns))


class Bill(NamedTuple):
    """A stretch of a trial's time during which its devices and their price stayed the same."""

    seconds: float
    devices: float
    price: float | None  # of a device hour, if the spec gave one

    def usage(self, default_price: float | None) -> Usage:
        """Return what the stretch used. `default_price` applies if it had no price of its own."""
        device_hours = self.seconds * self.devices / 3600
        price = default_price if self.price is None else self.price
        return Usage(device_hours=device_hours, cost=device_hours * (price or 0))
