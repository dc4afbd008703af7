"""Defines what arrives on the driver's queue, beside the worker groups' own events."""

from dataclasses import dataclass, field

from orchestrator.chains.stage import Stage
from orchestrator.core.data_task import DataOutcome
from orchestrator.core.messages import GroupEvent
from orchestrator.core.records import Pin
from orchestrator.driver.capacity import Capacity
from orchestrator.driver.shares.tenants import Occupancy
from orchestrator.search.samplers.interface import MakeSampler
from orchestrator.search.warm_start.sources import EarlierSweep
from orchestrator.spec.trials import TrialSpec


@dataclass
class Requested:
    """Other commands have left these requests in the store: a stop, updates, or the ids of trials to cancel."""

    names: list[str]


@dataclass
class Prepared:
    """The hub has been asked and the files have been copied, so a trial can start."""

    pins: list[Pin]  # these are still to be recorded


@dataclass
class DataPrepared:
    """The task that prepares a trial's data has ended."""

    trial: TrialSpec
    outcome: DataOutcome


@dataclass
class EditedSpec:
    """An edited spec that has passed its checks, with all that a new planner needs."""

    stage: Stage
    make_sampler: MakeSampler
    earlier: list[EarlierSweep] = field(default_factory=list)
    pins: list[Pin] = field(default_factory=list)


@dataclass
class Update:
    """A request of `sweep update` has been read. With neither an edit nor a refusal, it had been withdrawn."""

    name: str
    edit: EditedSpec | None = None
    refusal: str = ""


Event = GroupEvent | Capacity | Occupancy | Prepared | DataPrepared | Requested | Update | Exception
