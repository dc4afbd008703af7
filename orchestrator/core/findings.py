"""Describes what the checks of a spec find wrong with a key."""

import enum
from typing import NamedTuple


class Level(enum.Enum):
    """How serious a finding is."""

    ERROR = "error"  # both `plan` and `run` refuse the spec
    BLOCKER = "blocker"  # `plan` warns, and `run` refuses
    WARNING = "warning"


class Finding(NamedTuple):
    """A mistake or a doubt about one dotted key of a spec."""

    key: str
    message: str
    level: Level = Level.ERROR
