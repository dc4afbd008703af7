"""Which trackers a sweep is shown in. No tracker's library is imported until its adapter is asked for."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from orchestrator.spec.settings import Tracking, lasting_folder
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import Adapter, Job, Say
from orchestrator.tracking.mlflow import target as mlflow


class Target(Protocol):
    name: ClassVar[str]  # as under `tracking`
    title: ClassVar[str]

    @property
    def uri(self) -> str:
        """All that the writer's process needs to find it. It may hold a password."""

    @property
    def shown(self) -> str: ...

    @property
    def path(self) -> Path | None:
        """Its file or folder, if it is on this machine."""

    def write_lock(self) -> contextlib.AbstractContextManager[object]: ...

    def adapter(self, job: Job, say: Say) -> Adapter: ...


@dataclass(frozen=True)
class _Plain:
    uri: str

    @property
    def shown(self) -> str:
        return self.uri

    def write_lock(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


class TensorBoardTarget(_Plain):
    """`uri` is the sweep's folder of event files."""

    name: ClassVar[str] = "tensorboard"
    title: ClassVar[str] = "TensorBoard"

    @property
    def path(self) -> Path:
        return Path(self.uri)

    def adapter(self, job: Job, say: Say) -> Adapter:
        from orchestrator.tracking.tensorboard import TensorBoardAdapter

        return TensorBoardAdapter(job, say)


class WandbTarget(_Plain):
    """`uri` is `[ENTITY/]PROJECT`, and for offline runs their folder follows after a colon."""

    name: ClassVar[str] = "wandb"
    title: ClassVar[str] = "W&B"

    @property
    def shown(self) -> str:
        return self.uri.partition(": ")[2] or self.uri

    @property
    def path(self) -> Path | None:
        return Path(folder) if (folder := self.uri.partition(": ")[2]) else None

    def adapter(self, job: Job, say: Say) -> Adapter:
        from orchestrator.tracking.wandb import WandbAdapter

        entity, _, project = self.uri.partition(": ")[0].rpartition("/")
        return WandbAdapter(job, say, entity or None, project, self.path)


KINDS: dict[str, type] = {kind.name: kind for kind in (mlflow.Target, WandbTarget, TensorBoardTarget)}


def targets(options: Tracking, store: SweepStore) -> list[Target]:
    found: list[Target] = [mlflow.target(options, store.location)] * options.enabled
    own = mlflow.local_folder(store.location) / store.name
    if (wandb := options.wandb).enabled:
        entity, project = wandb.entity or os.getenv("WANDB_ENTITY"), wandb.project or os.getenv("WANDB_PROJECT")
        offline = (wandb.mode or os.getenv("WANDB_MODE", "online")) != "online"
        place = "/".join(filter(None, [entity, project or "sweeps"]))
        found.append(WandbTarget(place + f": {own / 'wandb'}" * offline))
    if options.tensorboard.enabled:
        folder = options.tensorboard.folder
        found.append(TensorBoardTarget(f"{lasting_folder(folder)}/{store.name}" if folder else f"{own}/tensorboard"))
    return found


def written_to(options: Tracking, store: SweepStore) -> list[Target]:
    """Those that may hold the sweep: where these settings say, and where it was last written."""
    given = targets(options.model_copy(update={"enabled": True}), store)
    tracked = {name: store.tracked(name) for name in KINDS}
    last = [kind(uri) for name, kind in KINDS.items() if (uri := tracked[name].get("uri"))]
    found = {target.shown: target for target in (*last, *given) if tracked[target.name]}
    return [x for x in found.values() if (x.path.exists() if x.path else x.shown == tracked[x.name]["uri"])]
