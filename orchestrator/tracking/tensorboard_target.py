"""Says which folder a sweep's TensorBoard files go to."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from orchestrator.spec.settings import Tracking, lasting_folder
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.local_folder import local_folder


@dataclass(frozen=True)
class TensorBoardTarget:
    """One sweep's folder of event files, whose path is `uri`."""

    name: ClassVar[str] = "tensorboard"
    title: ClassVar[str] = "TensorBoard"
    uri: str

    @classmethod
    def from_settings(cls, options: Tracking, store: SweepStore) -> Self | None:
        """Return the sweep's folder of event files, or None if TensorBoard is turned off."""
        settings = options.tensorboard
        if not settings.enabled:
            return None
        if settings.folder:
            return cls(f"{lasting_folder(settings.folder)}/{store.name}")
        return cls(f"{local_folder(store.location) / store.name}/tensorboard")

    @property
    def shown(self) -> str:
        return self.uri

    @property
    def path(self) -> Path:
        return Path(self.uri)

    def write_lock(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()
