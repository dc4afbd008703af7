"""Defines the keys that every spec has, whatever its recipe."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError

from orchestrator.core.config import (
    NOT_BOOLEAN,
    FreeMap,
    Hours,
    OneOf,
    Seconds,
    Section,
    Seed,
    Size,
    StepMap,
    Text,
    TextMap,
    Texts,
    as_list,
    key,
    section,
)
from orchestrator.core.findings import Finding, Level
from orchestrator.core.scoring.objective import EvaluatedObjective, Objective
from orchestrator.core.values import flatten, is_number
from orchestrator.recipes import registry
from orchestrator.spec.evaluations import Evaluations
from orchestrator.spec.methods import MAX_SCREENED_TRIALS, Plugin, Scheduler, Search
from orchestrator.training.devices import DEVICES

SPARE_FORKS = 8  # how many fork points are kept by default. See `Checkpoints.most_spares`
RACE_ENTRANTS = 10
MAX_FOLDS = 1000
MIN_PRIORITY = 0.001
MAX_PRIORITY = 1000
MIN_DEVICE_SHARE = 0.001
MAX_NAME_BYTES = 200
RESERVED_NAMES = ("mlflow.db", "format.json")  # the store keeps these files beside the sweeps' folders
SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>"}


class Seeds(Section):
    """How often each configuration is repeated, and with which seeds."""

    count: Annotated[int, Field(ge=1, le=10**5)] | Literal["auto"] | None = key(
        None, "Repeats of each configuration, from `seed` up. `auto` races the close contenders. `seeds: 3` is short."
    )
    values: list[Seed] | None = key(None, "The seeds themselves. `seeds: [1, 2]` is short for this.", min_length=1)
    top: PositiveInt | None = key(
        None, f"Repeat only this many of the best configurations. Under `auto`, by default {RACE_ENTRANTS}."
    )
    most: int = key(10, "Under `auto`, the most seeds that one configuration gets.", ge=2, le=1000)

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: object) -> object:
        if isinstance(value, list):
            return {"values": value}
        if is_number(value) or value == "auto":
            return {"count": value}
        if isinstance(value, dict) and "most" in value and "values" not in value:
            return {"count": "auto", **value}
        return value

    @model_validator(mode="after")
    def _require_count_or_values(self) -> Self:
        if self.count and self.values:
            raise ValueError("must be a count, a list, auto, or {count: 5, top: 3}")
        if "most" in self.model_fields_set and not self.races:
            raise ValueError("has `most`, which is for `seeds: auto`")
        return self

    @property
    def races(self) -> bool:
        """Whether the best configurations are repeated only until their order is clear."""
        return self.count == "auto"

    def listed_from(self, first: int) -> list[int]:
        """Return all seeds that a configuration may get, given the spec's own `seed`."""
        count = self.most if self.count == "auto" else self.count
        return list(dict.fromkeys(self.values or range(first, first + (count or 0))))


class Resources(Section):
    """What one trial needs to run."""

    workers: PositiveInt = key(1, "Worker processes for each trial.")
    accelerator: Annotated[str, OneOf(["auto", *DEVICES])] = key(
        "auto", "`auto` takes GPUs where the cluster has or could start any, then Trainium, then CPUs."
    )
    cpus: PositiveFloat = key(1.0, "CPUs for each worker.")
    devices: PositiveFloat = key(1.0, "GPUs or NeuronCores for each worker. A fraction shares a GPU.")
    memory: Size | None = key(None, "Host memory reserved for each worker, such as `24GB`.")
    accelerator_type: Text | None = key(None, "A Ray accelerator type, such as `A10G`.")
    placement: Literal["pack", "spread"] = key("pack", "Put a trial's workers on few nodes, or on many.")
    env: TextMap = key({}, "Environment variables for the workers.")
    packages: list[Text] = key([], "pip requirements that Ray installs for the workers.")
    reuse: bool = key(True, "Keep a worker group for the next trial. False starts a new one each time.")
    priority: Annotated[float, Field(ge=MIN_PRIORITY, le=MAX_PRIORITY), NOT_BOOLEAN] = key(
        1.0, "This sweep's weight where several want one cluster. One with 3 gets three times as much as one with 1."
    )
    price: Annotated[NonNegativeFloat, NOT_BOOLEAN] | None = key(
        None, "Of one device for an hour, in any currency. A CPU worker is a device."
    )

    @field_validator("cpus", "devices")
    @classmethod
    def _require_schedulable_amount(cls, amount: float) -> float:
        if amount < MIN_DEVICE_SHARE or (amount > 1 and not amount.is_integer()):
            raise ValueError(f"must be a whole number, or a fraction from {MIN_DEVICE_SHARE} to 1")
        return amount

    def check(self, launches_process: bool) -> Iterator[Finding]:
        """Yield what is wrong with `devices`, given whether the recipe trains in a process that it launches."""
        devices_key = "resources.devices"
        on_trainium = self.accelerator == "trainium"
        one_program_gets_all = launches_process and self.workers == 1
        has_launched_ranks = launches_process and self.workers > 1
        if on_trainium and self.devices < 1:
            message = f"{devices_key} is {self.devices:g}, but two processes cannot share a NeuronCore. Use 1."
            yield Finding(key=devices_key, message=message)
        elif on_trainium and self.devices > 1 and not one_program_gets_all:
            message = (
                f"{devices_key} is {self.devices:g}, but a worker uses one NeuronCore. Raise resources.workers instead."
            )
            yield Finding(key=devices_key, message=message, level=Level.WARNING)
        elif has_launched_ranks and self.devices < 1 and self.accelerator != "cpu":
            message = "The script's ranks may share a GPU. NCCL refuses that, so use Gloo. Each then has LOCAL_RANK 0."
            yield Finding(key=devices_key, message=message, level=Level.WARNING)


class Limits(Section):
    """The bounds on what a sweep and its trials may spend."""

    concurrency: PositiveInt | None = key(None, "Trials at once. By default, as many as fit.")
    trials: PositiveInt | None = key(None, "Trials in all.")
    time: Seconds | None = key(None, "How long this command may run, such as `8h`. Running trials then pause.")
    trial_time: Seconds | None = key(None, "How long one trial may run. It is then cancelled, and keeps its score.")
    device_hours: Hours | None = key(None, "A budget for the sweep's whole life, across runs, such as `40` or `90m`.")
    cost: Annotated[PositiveFloat, NOT_BOOLEAN] | None = key(None, "The same in money, by `resources.price`.")
    patience: Annotated[PositiveInt, NOT_BOOLEAN] | None = key(
        None, "End after this many ended trials in a row without a new best."
    )
    stall: Seconds | None = key(
        None, "A trial that is silent for this long has lost its workers. By default it only gets a warning."
    )
    retries: NonNegativeInt = key(2, "How often a trial continues after losing a worker.")
    failures: PositiveInt = key(5, "Failed trials in a row before the sweep gives up.")

    def cap_trials(self, count: int) -> int:
        """Return a number of trials, or `trials` if that is set and lower."""
        return count if self.trials is None else min(count, self.trials)


class Checkpoints(Section):
    """Which weights are saved, kept and shared."""

    keep: NonNegativeInt | Literal["all"] = key(3, "How many of the best trials keep their weights, or `all`.")
    save: Literal["best", "last", "all", "none"] = key("best", "Which of a trial's reports keep weights.")
    share: bool | None = key(
        None,
        "Train the steps that trials share once. By default yes, but with `train.callbacks` only up to a hard stop.",
    )
    forks: NonNegativeInt | None = key(
        None, f"Fork points that are kept for later runs. By default {SPARE_FORKS}, or 0 where no weights are kept."
    )
    background: bool = key(True, "Upload to S3 while training goes on.", alias="async")
    threads: PositiveInt | None = key(None, "Threads for uploads and downloads. By default 8.")

    @property
    def most_spares(self) -> int:
        """The most fork points that are kept although no trial of this run needs them.

        A fork point is a checkpoint from which another trial with the same first steps can start. A later run may add
        such trials.
        """
        if self.forks is not None:
            return self.forks
        keeps_weights = self.keep != 0 and self.save != "none"
        return SPARE_FORKS if keeps_weights else 0


def _require_local_folder(folder: str | None) -> str | None:
    if folder and ("://" in folder or "\0" in folder):
        raise ValueError("must be a local folder")
    return folder


LocalFolder = Annotated[Text | None, AfterValidator(_require_local_folder)]


class Cache(Section):
    """The cache of prepared data and compiled graphs."""

    folder: LocalFolder = key(None, "Each node's working copy of the shared cache. By default `~/.cache/sweep`.")
    prepare_remotely: bool = key(False, "Prepare data in a Ray task of its own, not in the first trial's worker.")
    packages: list[Text] = key([], "pip requirements for that task.")
    compiler: bool = key(True, "Keep compiled graphs in the store.")


class View(Section):
    """A further tracker. Any of its keys turns it on."""

    enabled: bool = key(False, "`true` in place of the section is short for this. Any other key turns it on too.")

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: object) -> object:
        return {"enabled": bool(value), **value} if isinstance(value, dict) else {"enabled": value}


class Wandb(View):
    """Tracking in Weights & Biases."""

    project: Annotated[Text, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = key(
        None, "By default `$WANDB_PROJECT`, else `sweeps`. The sweep's runs are one group in it."
    )
    entity: Text | None = key(None, "The team or user. By default W&B's own.")
    mode: Literal["online", "offline"] | None = key(None, "By default `$WANDB_MODE`, else online.")


class TensorBoard(View):
    """Tracking in TensorBoard."""

    folder: LocalFolder = key(None, "A local folder, in which each sweep gets its own. By default in the store.")


class Tracking(Section):
    """The trackers that show the sweep. The keys directly in this section are for MLflow."""

    enabled: bool = key(True, "Whether MLflow is on. `tracking: false` turns every tracker off.")
    uri: Text | None = key(None, "By default `$MLFLOW_TRACKING_URI`, else SQLite `mlflow.db` in the store.")
    experiment: Text | None = key(None, "The MLflow experiment. By default the sweep's name.")
    tags: TextMap = key({}, "Tags for every run.")
    max_points: PositiveInt | None = key(
        None, "The most points of one logged metric that a tracker gets for a trial. By default all. Reports all go."
    )
    wandb: Wandb = section(Wandb)
    tensorboard: TensorBoard = section(TensorBoard)

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: object) -> object:
        return value if isinstance(value, dict) else {"enabled": value}

    @field_validator("uri")
    @classmethod
    def _require_server_or_database(cls, uri: str | None) -> str | None:
        if uri and not re.match(r"(?!file:)[a-z][\w+]*://|databricks", uri):
            raise ValueError("must be a server or a database, such as http://host:5000 or sqlite:///mlflow.db")
        return uri


class Tune(Section):
    """What is handed to Ray Tune as it is."""

    callbacks: Annotated[list[Plugin], BeforeValidator(as_list)] = key(
        [], "Ray Tune callbacks, each as `{class, args}`. They see every trial's params and reports."
    )


def _parse_proxy(value: object) -> object:
    """Return `auto`, or a list of rungs. One mapping is short for a list of one, and `false` stands for none."""
    if value == "auto":
        return value
    rungs = [] if value is False else as_list(value)
    if not all(isinstance(rung, dict) for rung in rungs):
        raise ValueError("must be keys with cheaper values, as in {train.duration: 100 steps}, a list of such, or auto")
    return rungs


Proxy = Annotated[
    list[FreeMap] | Literal["auto"],
    BeforeValidator(_parse_proxy),
    WithJsonSchema({"type": ["object", "array", "string", "boolean"]}),
]


class Settings(Section):
    """The keys that steer a sweep. None is part of a trial's id, and none can be an axis."""

    name: Text = key(..., "The sweep's folder in the store and its MLflow experiment. By default the file's stem.")
    recipe: Annotated[str, OneOf(registry.BUILT_IN, accepts=registry.exists)] = key(..., "What a trial runs.")
    description: Text | None = key(None, "Free text, which `sweep list`, the report and MLflow show.")
    evaluate: Evaluations = key({}, "Evaluations of the best trials' weights, by name.")
    objective: Annotated[list[Objective], BeforeValidator(as_list)] = key([], "By default the recipe's.")
    search: Search = section(Search)
    scheduler: Scheduler = section(Scheduler)
    proxy: Proxy = key(
        [], "Keys with cheaper values to search on first, a list of such from the cheapest up, or `auto`."
    )
    branch: StepMap = key({}, "For your own code: params mapped to the last step at which they have no effect yet.")
    seeds: Seeds = section(Seeds)
    baseline: Annotated[FreeMap, AfterValidator(flatten)] = key(
        {}, "Dotted keys with values: the configuration, or the grid's cell, that the others are compared with."
    )
    blocks: Texts = key([], "Grid axes whose values are different problems. Trials compete only within a block.")
    limits: Limits = section(Limits)
    checkpoints: Checkpoints = section(Checkpoints)
    cache: Cache = section(Cache)
    store: Text | None = key(None, "A folder or `s3://bucket/prefix`. By default `$SWEEP_STORE`, else `runs`.")
    tracking: Tracking = section(Tracking)
    tune: Tune = section(Tune)
    notify: Texts = key([], "A command that gets a JSON event on its input when the sweep ends or a trial stalls.")

    @field_validator("recipe", mode="before")
    @classmethod
    def _require_known_recipe(cls, name: object) -> object:
        """Refuse an unknown recipe with a list that has the installed ones too, which `OneOf` would leave out."""
        if not registry.exists(name):
            *others, last = map(repr, registry.names())
            raise PydanticKnownError("literal_error", {"expected": f"{', '.join(others)} or {last}"})
        return name

    @field_validator("objective")
    @classmethod
    def _mark_evaluated_objectives(cls, objectives: list[Objective], info: ValidationInfo) -> list[Objective]:
        prefixes = tuple(f"{name}/" for name in info.data.get("evaluate", ()))
        return [
            EvaluatedObjective(**objective.model_dump(exclude_unset=True))
            if objective.metric.startswith(prefixes)
            else objective
            for objective in objectives
        ]

    @field_validator("notify", mode="before")
    @classmethod
    def _split_command(cls, command: object) -> object:
        """Split a command that is one text into its words. `false` stands for no command."""
        if command is False:
            return []
        if not isinstance(command, str):
            return command
        words = shlex.split(command)
        if SHELL_OPERATORS.intersection(words):
            raise ValueError("runs without a shell. For a pipe or a redirection, write [sh, -c, '...'] or use a script")
        return words

    @field_validator("name")
    @classmethod
    def _require_folder_name(cls, name: str) -> str:
        is_one_visible_folder = re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]*", name)
        if not is_one_visible_folder or len(name.encode(errors="replace")) > MAX_NAME_BYTES:
            raise ValueError(f"must be a folder's name: no slash, no leading dot, at most {MAX_NAME_BYTES} bytes")
        if name in RESERVED_NAMES:
            raise ValueError("is used by the store itself")
        return name

    @field_validator("store")
    @classmethod
    def _require_folder_or_s3(cls, store: str | None) -> str | None:
        if not store:
            return store
        is_other_address = "://" in store and not re.match(r"s3://[^/]", store)
        if is_other_address or "\0" in store:
            raise ValueError("must be a folder or s3://bucket/prefix")
        return store

    @property
    def is_open_ended(self) -> bool:
        """Whether each cell's search stops by itself. That takes one objective, and trials that are no population."""
        return self.search.trials is None and len(self.objective) == 1 and not self.scheduler.kind.mutates

    @property
    def most_configurations(self) -> int:
        """The most configurations that the search of one cell may try."""
        if self.is_open_ended and self.scheduler.kind.prunes:
            return MAX_SCREENED_TRIALS
        return self.search.nominal_trials

    @property
    def store_location(self) -> str:
        """The absolute path or the s3:// address of the store."""
        store = self.store or os.environ.get("SWEEP_STORE") or "runs"
        return store.rstrip("/") if "://" in store else lasting_folder(store)


class Common(Section):
    """The keys that each trial has beside its recipe's."""

    seed: Seed = key(0, "Seeds Python, NumPy and torch at the start of each trial.")
    folds: int | None = key(None, "Cross-validate each configuration over so many folds.", ge=2, le=MAX_FOLDS)
    fold: NonNegativeInt | None = key(None, "Run only this one of the `folds`, from 0.")
    resources: Resources = section(Resources)


STEERING_SECTIONS = frozenset(Settings.model_fields)


def is_steering(dotted_key: str) -> bool:
    """Tell whether a key steers the whole sweep, as opposed to being a key of each trial."""
    return dotted_key.partition(".")[0] in STEERING_SECTIONS


def inside_job() -> bool:
    """Tell whether this process was started as a Ray job."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def lasting_folder(path: str) -> str:
    """Return a folder's absolute path, such that the folder outlives this process.

    A relative path starts from the working folder. In a Ray job, whose working folder is thrown away, it starts from
    the home folder instead.
    """
    base = os.path.expanduser("~") if inside_job() else os.getcwd()
    return os.path.abspath(os.path.join(base, os.path.expanduser(path)))
