"""What the driver sends to a worker group."""

from dataclasses import dataclass
from typing import Any

from orchestrator.spec.inputs import Input
from orchestrator.spec.settings import Cache, Checkpoints
from orchestrator.trial import Brief


@dataclass
class Assignment:
    ticket: str  # names one stretch of one trial
    brief: Brief
    recipe: str
    config: dict[str, Any]
    params: dict[str, Any]  # for the log
    inputs: dict[str, Input]
    env: dict[str, str]
    secrets: dict[str, str]
    store: str
    sweep: str
    folder: str  # the driver's working folder
    shipped: dict[str, tuple[str, str]]  # copies of the inputs, for other nodes
    checkpoints: Checkpoints
    cache: Cache
