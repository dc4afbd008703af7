"""What a recipe's configuration tells the spec."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from orchestrator.core.config import Section
from orchestrator.core.history import TrialRecord
from orchestrator.core.trajectory import Trajectory
from orchestrator.core.values import digest

# In every report of a built-in recipe. Scaling laws are fitted to the first two.
PARAMETERS, TOKENS, FLOPS = "model/parameters", "train/tokens", "train/flops"


class Level(enum.Enum):
    ERROR = "error"
    BLOCKER = "blocker"  # `plan` warns, and `run` refuses
    WARNING = "warning"


class Finding(NamedTuple):
    key: str
    message: str
    level: Level = Level.ERROR


class HubName(NamedTuple):
    """A repository on the Hugging Face hub, which a sweep pins to one commit."""

    key: str
    kind: str  # model or dataset
    name: str
    revision: str = "main"

    @property
    def pin(self) -> str:
        """Its name in the ledger. A digest, because the name may have come from the environment."""
        return digest([self.kind, self.name, self.revision])


class Correction(NamedTuple):
    """A release's fix to how a recipe reads or trains. Trials from before it that it affects are stale."""

    summary: str  # continues "they ran before a fix: ..."
    affects: Callable[[TrialRecord], bool] = bool
    data: bool = False  # whether prepared data must be made again
    shown_by: Callable[[TrialRecord, "Evidence"], bool] | None = None  # a further test, where the record cannot tell


class Evidence(NamedTuple):
    """What else there is of one stored trial."""

    objectives: tuple[str, ...]
    output: Callable[[], str]  # what rank 0 printed
    code: Callable[[], str]  # its script or function, and the local modules that it imported, as they are now
    file: Callable[[str], str | None]  # an input on this machine, if it still holds what it read


class Sibling(NamedTuple):
    """A trial that has run, from which another's size can be told."""

    config: Mapping[str, Any]  # by dotted key
    metrics: Mapping[str, float]


class Missing(Exception):
    """A path leads nowhere. The text continues the sentence "KEY is VALUE, which ..."."""

    def __init__(self, reason: str, level: Level = Level.ERROR) -> None:
        super().__init__(reason)
        self.level = level


class Locator(Protocol):
    def folder(self, key: str) -> Path:
        """The folder of the file in which the key was written."""

    def existing(self, key: str, name: str) -> str | None:
        """The absolute path or s3:// address, if something is there."""

    def require(self, key: str, name: str) -> str:
        """The same, raising Missing."""

    def module(self, key: str, name: str) -> str | None:
        """The file of a Python module."""

    def names(self, location: str) -> list[str]:
        """The files in a folder."""

    def beneath(self, location: str) -> list[str]:
        """The same at any depth, by their paths from it, without hidden ones."""

    def matching(self, key: str, pattern: str) -> list[str]:
        """The files that a glob matches, and those in the folders that it matches."""

    def count_files(self, key: str, locations: Sequence[str]) -> None:
        """As `count`, for files that are read one after another. Their names do not count."""

    def count(self, key: str, location: str, suffix: str = "", identity: str | None = None) -> None:
        """In the trial's id, this content, or else `identity`, stands for the key. Other nodes are sent a copy."""

    def count_globs(self, key: str, patterns: Iterable[str]) -> None:
        """The same, for all the files that match."""

    def identify(self, key: str, value: str) -> None:
        """In the trial's id, this text stands for the key."""


# Gives the value that the worker sees for a key, from the value that was written.
PathResolver = Callable[[str, Any, Locator], Any]


class RecipeConfig(Section):
    name: ClassVar[str]
    own_code: ClassVar[bool] = False
    launches: ClassVar[bool] = False  # another process trains, so the worker leaves the device to it
    own_defaults: ClassVar[bool] = False  # an axis need not be among `params`
    saves_unasked: ClassVar[bool] = False  # so the step of its weights is unknown, until an Attribution gives it
    neutral: ClassVar[tuple[str, ...]] = ("resources",)  # keys that do not change the result
    harmless: ClassVar[tuple[str, ...]] = ()  # those of them that do not even change its rounding
    structural: ClassVar[tuple[str, ...]] = ("resources",)  # keys that a checkpoint cannot survive a change of
    recommended: ClassVar[Mapping[str, list[Any]]] = {}
    horizon_key: ClassVar[str] = ""  # the key that only says when to stop
    corrections: ClassVar[tuple[Correction, ...]] = ()  # only ever append: the ledger holds their count
    sizes: ClassVar[tuple[str, ...]] = ()  # keys of which more is better, and costs more
    starter: ClassVar[dict[str, Any]] = {}  # the keys that `sweep init` fills in

    @classmethod
    def objective(cls, written: Mapping[str, Any]) -> dict[str, str]:
        """The default objective, given the spec's keys as written."""
        return {}

    @classmethod
    def path_keys(cls, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        """The keys that hold paths, in the order in which to look them up."""
        return iter(())

    @classmethod
    def locate(cls, values: dict[str, Any], locator: Locator) -> Iterator[Finding]:
        """Make the paths among these dotted keys absolute."""
        for key, place in cls.path_keys(values):
            try:
                if values.get(key) is not None:
                    values[key] = place(key, values[key], locator)
            except Missing as error:
                yield Finding(key, str(error), error.level)

    @classmethod
    def parameters_of(cls, lookup: Callable[[str], Any], sibling: Sibling | None) -> float | None:
        """What it will report as PARAMETERS, where its keys tell. `lookup` gives them, not yet validated."""
        return None

    @classmethod
    def tokens_of(cls, lookup: Callable[[str], Any]) -> float | None:
        """The same for TOKENS, at its end."""
        return None

    @classmethod
    def workload(cls, values: Mapping[str, Any]) -> object:
        """Trials that agree in it can be timed by each other. `values` is a whole configuration, by dotted key."""
        return None

    @classmethod
    def steps_of(cls, values: Mapping[str, Any], sibling: TrialRecord) -> tuple[int, int] | None:
        """Its last step, and the length of its schedule, by what the sibling has found in the data."""
        return None

    @classmethod
    def work_of(cls, values: Mapping[str, Any], sibling: TrialRecord) -> float | None:
        """In proportion to the FLOPs of a whole run, within the sibling's workload. None where keys do not tell."""
        return None

    def inactive(self) -> Iterable[str]:
        """The keys and sections that have no effect under the other keys' values."""
        return ()

    def check(self, workers: int, accelerator: str) -> Iterable[Finding]:
        """Rules across keys. It runs for every cell, so anything that reads a file is cached."""
        return ()

    def outputs(self) -> Iterable[tuple[str, str]]:
        """The keys that name a folder which it writes to, with that folder."""
        return ()

    def reported(self) -> frozenset[str] | None:
        """What its reports hold, where that is known."""
        return None

    def preload(self) -> list[str]:
        """Modules worth importing once, before the workers start."""
        return []

    def secret_variables(self) -> Iterable[str]:
        """Environment variables that the workers get from the driver, and that are kept out of all output."""
        return ()

    def hub_names(self) -> Iterable[HubName]:
        return ()

    def precision(self, device: str, has_bf16: bool) -> str | None:
        return None

    def memory(self, workers: int, accelerator: str, device_bytes: float) -> tuple[int, int] | None:
        """The parameter count and an estimate of each worker's bytes, where the spec alone gives them."""
        return None

    def largest_pass(self, workers: int) -> int:
        """The most examples that a worker takes at once, where that can be lowered without changing the result."""
        return 0

    def memory_keys(self) -> dict[str, Any]:
        """Trials that agree in these need the same memory for such a pass."""
        return {}

    @property
    def stops_early(self) -> bool:
        """Whether `horizon_key` is set."""
        return False

    def late_keys(self, vouched: bool) -> tuple[str, ...]:
        """The keys that `trajectory` accounts for. `vouched` says that no code of the user's acts on them early."""
        return ()

    def trajectory(self, measured: Sequence[float], varied: Sequence[str]) -> Trajectory:
        """`measured` is as a TrialRecord has it, and `varied` are the sweep's axes."""
        return Trajectory()
