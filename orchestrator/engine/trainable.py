"""A Tune trial. It leases a warm group, and each step lets the group train to what it has to say next."""

from typing import Any

import ray
from ray import tune

MAILBOX = "sweep-mailbox-{}"


class LeasedTrial(tune.Trainable):
    """It holds no CPU, so it never competes with its own workers."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """On the driver's node, or these actors would keep a GPU node from scaling down."""
        return tune.PlacementGroupFactory([{config["node"]: 0.0001}])

    def setup(self, config: dict[str, Any]) -> None:
        self.mailbox = ray.get_actor(MAILBOX.format(config["run"]))
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.group, self.ticket = new_config["group"], new_config["ticket"]
        return True

    def step(self) -> dict[str, Any]:
        events = ray.get(self.mailbox.collect.remote(self.group, self.ticket))
        metrics = next((event["metrics"] for event in reversed(events) if event["kind"] == "report"), {})
        return {"metrics": metrics, "events": Events(events), "done": any(event["kind"] == "end" for event in events)}


class Events:
    """Opaque to Tune, which would otherwise copy and keep every one."""

    def __init__(self, events: list[dict[str, Any]]) -> None:
        self._events = events

    def take(self) -> list[dict[str, Any]]:
        events, self._events = self._events, []
        return events
