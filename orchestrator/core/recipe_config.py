"""Defines the base class for the keys of one trial."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from orchestrator.core.config import Section
from orchestrator.core.findings import Finding
from orchestrator.core.values import digest


class HubName(NamedTuple):
    """A repository on the Hugging Face hub, which a sweep pins to one commit."""

    key: str  # the dotted key that names it
    kind: str  # "model" or "dataset"
    name: str
    revision: str = "main"

    @property
    def pin(self) -> str:
        """The key under which the ledger stores this repository's pinned commit.

        It is a digest, because the repository's name may come from the environment, whose values are never stored.
        """
        return digest([self.kind, self.name, self.revision])


class RecipeConfig(Section):
    """The validated keys of one trial. A recipe adds its keys as fields, and overrides the methods that it needs."""

    def check(self, workers: int, accelerator: str) -> Iterable[Finding]:
        """Return the mistakes and doubts that involve several keys, for a trial on so many workers of this accelerator.

        This runs for every combination of the grid axes, so cache anything that reads a file.
        """
        return ()

    def under_folds(self, folds: int) -> Self:
        """Return this configuration as `check` and `inactive` must see it where the spec has so many folds."""
        return self

    def inactive(self) -> Iterable[str]:
        """Return the keys and sections that have no effect under the other keys' values. Ids leave those out."""
        return ()

    def outputs(self) -> Iterable[tuple[str, str]]:
        """Return each key that names a folder which the trial writes to, with that folder."""
        return ()

    def reported(self) -> frozenset[str] | None:
        """Return the names of the metrics that the trial will report, or None if they cannot be known beforehand."""
        return None

    def preload(self) -> list[str]:
        """Return the modules that are worth importing once, before the workers start."""
        return []

    def secret_variables(self) -> Iterable[str]:
        """Return the environment variables that the workers get from the driver, and that all output must hide."""
        return ()

    def command_line_keys(self) -> Iterable[str]:
        """Return the keys and sections whose values become a program's arguments. A secret there is refused."""
        return ()

    def hub_names(self) -> Iterable[HubName]:
        """Return the repositories on the hub that the trial reads."""
        return ()
