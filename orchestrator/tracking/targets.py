"""Lists the kinds of tracker, and says which trackers a sweep is shown in.

No tracker's library is imported until its adapter is asked for.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol, Self

from orchestrator.spec.settings import Tracking
from orchestrator.store.sweeps import TRACKERS, SweepStore
from orchestrator.tracking import ownership
from orchestrator.tracking.adapter import Adapter, Job, SendNews
from orchestrator.tracking.mlflow.target import Target as MlflowTarget
from orchestrator.tracking.tensorboard_target import TensorBoardTarget
from orchestrator.tracking.wandb_target import WandbTarget

AdapterClass = Callable[[Job, SendNews], Adapter]


class Target(Protocol):
    """The place in one tracker that a sweep is written to."""

    name: ClassVar[str]  # as in `store.sweeps.TRACKERS`
    title: ClassVar[str]  # as messages name it

    def __init__(self, uri: str) -> None: ...

    @classmethod
    def from_settings(cls, options: Tracking, store: SweepStore) -> Self | None:
        """Return the place that a sweep's settings name, or None if they turn this tracker off."""

    @property
    def uri(self) -> str:
        """All that the writer's process needs to find the place. It may hold a password."""

    @property
    def shown(self) -> str:
        """The address for messages, which holds no password."""

    @property
    def path(self) -> Path | None:
        """The tracker's file or folder, if it is on this machine."""

    def write_lock(self) -> contextlib.AbstractContextManager[object]:
        """Return a lock that a writer holds during each pass, which does nothing where writers need none."""


class TrackerKind(NamedTuple):
    """All that there is to know of one tracker, beyond its name."""

    target_class: type[Target]
    import_adapter: Callable[[], AdapterClass]  # this imports the tracker's library, which takes seconds


def _import_mlflow_adapter() -> AdapterClass:
    from orchestrator.tracking.mlflow.adapter import MlflowAdapter

    return MlflowAdapter


def _import_wandb_adapter() -> AdapterClass:
    from orchestrator.tracking.wandb import WandbAdapter

    return WandbAdapter


def _import_tensorboard_adapter() -> AdapterClass:
    from orchestrator.tracking.tensorboard import TensorBoardAdapter

    return TensorBoardAdapter


# This has an entry for each name in TRACKERS.
KINDS = {
    "mlflow": TrackerKind(target_class=MlflowTarget, import_adapter=_import_mlflow_adapter),
    "wandb": TrackerKind(target_class=WandbTarget, import_adapter=_import_wandb_adapter),
    "tensorboard": TrackerKind(target_class=TensorBoardTarget, import_adapter=_import_tensorboard_adapter),
}


def configured_targets(options: Tracking, store: SweepStore) -> list[Target]:
    """Return the place in each tracker that a sweep's settings turn on."""
    targets = [KINDS[name].target_class.from_settings(options, store) for name in TRACKERS]
    return [target for target in targets if target]


def written_to(options: Tracking, store: SweepStore) -> list[Target]:
    """Return the places that may hold a sweep's runs: where it was last written, and where these settings say.

    Only trackers that the sweep has been written to count. A local place must exist, and a server must be the one
    that was last written to. A copy of a sweep has no runs until it is written to a tracker itself.
    """
    states = {name: store.tracked(name) for name in TRACKERS}
    last_written = [KINDS[name].target_class(state["uri"]) for name, state in states.items() if state.get("uri")]
    for target in last_written:
        if ownership.is_unwritten_copy(store, target.name, target.path):
            states[target.name] = {}
    configured = configured_targets(options.model_copy(update={"enabled": True}), store)
    # If two targets have the same address, the configured one wins, since only the settings hold the password.
    by_address = {target.shown: target for target in (*last_written, *configured) if states[target.name]}
    return [
        target
        for target in by_address.values()
        if (target.path.exists() if target.path else target.shown == states[target.name]["uri"])
    ]
