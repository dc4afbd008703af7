"""Defines what the driver tells a worker group about the attempt that it is to run.

An "attempt" is one stay of a trial on a worker group, from a start until it ends or pauses. A "branch" is a trial that
starts from another trial's checkpoint, because the two train alike up to that step, the "fork".
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from orchestrator.core.evaluation import EvaluationTask
from orchestrator.core.records import Checkpoint, Report
from orchestrator.core.scoring.objective import ScoredBy
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.usercode import CODE_KEY, SCRIPT_KEY


@dataclass(frozen=True)
class InputFile:
    """A file or a folder that a key of the spec names."""

    location: str  # an absolute path or an s3:// address. It is empty for globs, shards and an absent folder
    content: str  # a digest of what it holds
    identity: str  # this is hashed into the trial's id in place of the key's value
    matched: tuple[tuple[str, str], ...] = ()  # for globs: the path and the digest of each file
    shards: tuple["InputFile", ...] = ()  # for a split of several files, each of which is fetched and watched by itself
    # The content of a small file that is read once for the run and sent to the workers. Such a file has no location.
    data: bytes = field(default=b"", repr=False)

    @property
    def is_code(self) -> bool:
        """Whether it is a local Python file."""
        return self.location.startswith("/") and self.location.endswith(".py")

    def is_program(self, key: str) -> bool:
        """Tell whether this file, which the spec names under `key`, is code in any language, as opposed to data."""
        return self.is_code or key in (SCRIPT_KEY, CODE_KEY)

    def is_imported(self, key: str) -> bool:
        """Tell whether this file, which the spec names under `key`, is Python that the worker itself imports."""
        return self.is_code and key != SCRIPT_KEY

    @property
    def parts(self) -> tuple[tuple[str, str], ...]:
        """The path and the digest of each local file or folder of this input: its location, or its globs' matches."""
        if self.location.startswith("/"):
            return ((self.location, self.content),)
        return self.matched


def single_files(inputs: dict[str, InputFile]) -> dict[str, InputFile]:
    """Return the inputs, with each shard added under a key of its own such as `data.train[0]`."""
    files = dict(inputs)
    for key, input_file in inputs.items():
        for index, shard in enumerate(input_file.shards):
            files[f"{key}[{index}]"] = shard
    return files


@dataclass(repr=False)  # its configuration may hold secrets
class Task:
    """What the trial computes."""

    recipe: str = ""
    seed: int = 0
    config: dict[str, Any] = field(default_factory=dict)  # the keys that were set
    shown_config: dict[str, Any] = field(default_factory=dict)  # the same with its defaults, and without secrets
    params: dict[str, Any] = field(default_factory=dict)  # its value for each axis
    files: dict[str, InputFile] = field(default_factory=dict)  # by the key that names each
    pins: dict[str, str] = field(default_factory=dict)  # the commit of each hub repository, by its HubName.pin
    data_revision: int = 0  # of its recipe, which keeps data that an older revision prepared from being used
    fold: int | None = None  # under `folds`, the one that the trial holds out, from 0
    folds: int | None = None
    refers_to_fold: bool = False  # some key of the spec holds `${fold}`
    evaluation: EvaluationTask | None = None  # is set if the trial's stored weights are evaluated, and nothing trains

    @property
    def file_identities(self) -> dict[str, str]:
        """The text that stands for each input file in the trial's id, by key."""
        return {key: input_file.identity for key, input_file in self.files.items()}


@dataclass
class ParentHistory:
    """What a branch takes over from the trial whose checkpoint it starts from."""

    donor: TrialRecord  # with only the reports before the fork, and the weights that are to be copied
    length: int  # the steps in the branch's own schedule, or 0 if its recipe does not know the run's length


@dataclass
class Resume:
    """Where the attempt begins. The defaults describe a start from nothing."""

    source: tuple[str, str] | None = None  # the trial and the name of the checkpoint to continue from
    checkpoint: Checkpoint | None = None  # the record of that checkpoint, by which its files are checked
    parent: ParentHistory | None = None  # only a branch has one
    step: int = 0  # of the last report that is kept
    reports: int = 0  # how many of the trial's earlier reports are kept. Later ones will be made again
    void_reports: list[Report] = field(default_factory=list)  # those later ones, in case it goes on from its own files
    # Metrics that are logged without a step are numbered automatically. This has the latest such step of each.
    logged_steps: dict[str, int] = field(default_factory=dict)
    reader_state: dict[str, Any] = field(default_factory=dict)  # how far the program's metrics had been read
    # Only at a start from a PBT donor: the donor's and the new value of each numeric key that differs.
    changed_numbers: dict[str, tuple[float, float]] | None = None


@dataclass
class ForkPlan:
    """Where other trials can branch off from this one."""

    mode: Literal["", "steps", "reports"] = ""  # "" is nowhere, "steps" at any step, and "reports" only at a report
    steps: frozenset[int] = frozenset()  # the steps at which this trial must save a checkpoint for them


@dataclass
class Judging:
    """How the trial's reports are scored and judged."""

    objectives: tuple[str, ...] = ()  # the names of their metrics
    series: dict[str, str] = field(default_factory=dict)  # `objective.series`, by metric, where it is written
    scored_by: ScoredBy = ""
    every_report: bool = False  # whether each report waits for the scheduler's answer
    mutates: bool = False  # whether the scheduler changes values in mid-run, for which it resumes trials often
    signs: tuple[int, ...] = ()  # for each objective, 1 if it is minimized and -1 if it is maximized


@dataclass(repr=False)  # it holds secrets
class Environment:
    """What the worker's process needs in order to run the trial."""

    variables: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)  # by the reference that takes the place of each in output
    folder: str = ""  # the driver's working folder
    umask: int | None = None  # the driver's, since a cluster may have been started with another
    # The user's source files by path, as they were when the run began. Those that the group already has are left out.
    code: dict[str, bytes] = field(default_factory=dict)
    uploads: dict[str, tuple[str, str]] = field(default_factory=dict)  # by key: a copy's cache entry and file name


@dataclass
class Storage:
    """Where and how the trial's files are stored."""

    store: str = ""
    sweep: str = ""
    upload_threads: int | None = None
    upload_in_background: bool = True
    cache_folder: str | None = None
    prepare_with: list[str] | None = None  # the packages of a Ray task that fills the cache, if one is wanted
    compiler_cache: bool = True
    keeps_weights: bool = True  # false if `checkpoints` asks for none


@dataclass
class AttemptOptions:
    """How this attempt is run, as opposed to what it computes."""

    program_profile: dict[str, Any] = field(default_factory=dict)  # what earlier trials learned of the user's program
    max_micro_batch_size: int = 0  # set once a trial of this shape has run out of device memory
    pulse_every: float = 30.0  # the seconds between signs of life
    may_borrow_cores: bool = False  # the driver may lend it the cores of idle slots
    debug: bool = False  # under `sweep debug` the trial tells of all that it reads, and a script can read the terminal
    debugger: bool = False  # under `sweep debug`, an exception opens pdb


@dataclass(repr=False)  # it holds secrets
class Assignment:
    """One attempt at a trial, for a worker group."""

    id: str  # the trial's
    attempt_id: str = ""
    number: int = 0  # the trial's place among all trials of the sweep, from 0
    start_count: int = 1  # how many times the trial has been started, this time included
    refresh_count: int = 0  # how many times it has begun anew, as a stale trial does
    varied_values: dict[str, Any] = field(default_factory=dict)  # its values for the keys in which the trials differ
    task: Task = field(default_factory=Task)
    resume: Resume = field(default_factory=Resume)
    fork_plan: ForkPlan = field(default_factory=ForkPlan)
    judging: Judging = field(default_factory=Judging)
    environment: Environment = field(default_factory=Environment)
    storage: Storage = field(default_factory=Storage)
    options: AttemptOptions = field(default_factory=AttemptOptions)
