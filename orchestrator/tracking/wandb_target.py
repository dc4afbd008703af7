"""Says which W&B project a sweep is shown in."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from orchestrator.spec.settings import Tracking
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.local_folder import local_folder

FOLDER_SEPARATOR = ": "


@dataclass(frozen=True)
class WandbTarget:
    """A W&B project. `uri` is `[ENTITY/]PROJECT`, and for offline runs their folder follows after a colon."""

    name: ClassVar[str] = "wandb"
    title: ClassVar[str] = "W&B"
    uri: str

    @classmethod
    def from_settings(cls, options: Tracking, store: SweepStore) -> Self | None:
        """Return the project that the settings or W&B's own variables name, or None if W&B is turned off."""
        settings = options.wandb
        if not settings.enabled:
            return None
        entity = settings.entity or os.getenv("WANDB_ENTITY")
        project = settings.project or os.getenv("WANDB_PROJECT") or "sweeps"
        mode = settings.mode or os.getenv("WANDB_MODE", "online")
        uri = f"{entity}/{project}" if entity else project
        if mode != "online":
            offline_folder = local_folder(store.location) / store.name / "wandb"
            uri += f"{FOLDER_SEPARATOR}{offline_folder}"
        return cls(uri)

    @property
    def entity(self) -> str | None:
        """The user or the team, or None for the account's default."""
        return self._entity_and_project.rpartition("/")[0] or None

    @property
    def project(self) -> str:
        return self._entity_and_project.rpartition("/")[2]

    @property
    def shown(self) -> str:
        return self._offline_folder or self.uri

    @property
    def path(self) -> Path | None:
        return Path(self._offline_folder) if self._offline_folder else None

    def write_lock(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    @property
    def _entity_and_project(self) -> str:
        return self.uri.partition(FOLDER_SEPARATOR)[0]

    @property
    def _offline_folder(self) -> str:
        return self.uri.partition(FOLDER_SEPARATOR)[2]
