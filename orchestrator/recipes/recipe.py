"""Defines the one object that says what a recipe is and what it can do.

`sweep plan` imports every recipe that a spec names, so a recipe's module must not import torch or the like.

A trial's id is a hash of its settings, and a key "counts in the id" if changing its value gives another trial. An axis
is a key that the sweep varies. Trials "share steps" when they would train alike up to some step: one of them trains
that far, and the others branch off, which means that they start from its checkpoint. A late key is one that has no
effect before some step, so trials that differ in it can still share the steps before that.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from orchestrator.core.assignment import InputFile
from orchestrator.core.findings import Finding
from orchestrator.core.paths import Locator, MissingPath, PathResolver
from orchestrator.core.recipe_config import RecipeConfig
from orchestrator.core.trajectory import Trajectory
from orchestrator.core.trial_record import TrialRecord
from orchestrator.recipes.memory_model import MemoryModel
from orchestrator.recipes.prior import Prior
from orchestrator.recipes.serving import ServedModel
from orchestrator.recipes.size_model import SizeModel
from orchestrator.training.footprint import Footprint

if TYPE_CHECKING:
    from orchestrator.trial.trial import Trial

Config = TypeVar("Config", bound=RecipeConfig)
Runner = Callable[[Config, "Trial"], object]  # runs one trial, and may return its last metrics


@dataclass(frozen=True, kw_only=True)
class KeyRoles:
    """Says what a recipe's dotted keys mean for the sweep. A section's name stands for all the keys in it.

    Attributes:
        neutral: Keys that do not change the result. They count in a trial's id only when they are an axis.
        never_neutral: Exceptions to `neutral`, which always count.
        exact: The neutral keys that do not even change the rounding, so trials that differ in them can share steps.
        structural: Keys that a checkpoint cannot survive a change of, so PBT may not change them.
        sizes: Keys of which more is better and costs more, so a winner at the top of their range is no surprise.
        device: Keys that choose the device or its arithmetic. If one is an axis, differing devices are intended.
        nullable: Sections in which null is a value. Elsewhere null brings a key's default back.
        folders: Each key that may name a folder, with the keys that then name files inside that folder.
        hard_stop: The key that only says after how many steps to stop, if there is one.
        test_data: The key that names the test rows, if there is one. A trial neither sees it nor counts it in its id.
        uncounted_values: For some keys, a value that gives the same result as the default, and so the same id.
        former_defaults: For some keys, the default of an earlier release, whose ids left that value out.
        recommended: The values that the axis `recommended` stands for, by key.
    """

    neutral: tuple[str, ...] = ("resources",)
    never_neutral: tuple[str, ...] = ("resources.workers", "resources.env", "resources.packages")
    exact: tuple[str, ...] = ()
    structural: tuple[str, ...] = ("resources",)
    sizes: tuple[str, ...] = ()
    device: tuple[str, ...] = ("resources.accelerator", "resources.accelerator_type")
    nullable: tuple[str, ...] = ("params",)
    folders: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    hard_stop: str = ""
    test_data: str = ""
    uncounted_values: Mapping[str, Any] = field(default_factory=dict)
    former_defaults: Mapping[str, Any] = field(default_factory=dict)
    recommended: Mapping[str, list[Any]] = field(default_factory=dict)

    def keeps_null(self, key: str) -> bool:
        """Tell whether null is a value of this key, and not a request for its default."""
        return any(key.startswith(f"{section}.") for section in self.nullable)


class Recipe(Generic[Config]):
    """What a trial runs. A subclass sets `config_class` and defines `runner`, and all else has a safe default.

    Attributes:
        name: The name by which a spec asks for it.
        config_class: The keys of one trial.
        starter: The keys that `sweep init` fills in.
        revision: Raise this when a change to the code changes results. Trials of an older revision are then stale,
            which means that their stored results no longer match the code.
        data_revision: Raise this when a change alters what `trial.shared` builds, so that it is built again.
    """

    config_class: ClassVar[type[Any]] = RecipeConfig
    starter: ClassVar[Mapping[str, Any]] = {}
    revision: ClassVar[int] = 0
    data_revision: ClassVar[int] = 0
    keys: ClassVar[KeyRoles] = KeyRoles()
    size_model: ClassVar[SizeModel] = SizeModel()
    memory_model: ClassVar[MemoryModel[Any]] = MemoryModel()

    # The recipe hands `params` to the user's code, for which 1 and 1.0 are different values.
    takes_params: ClassVar[bool] = False
    # The user's code has defaults of its own, so an axis need not be listed under `params`.
    has_own_defaults: ClassVar[bool] = False
    # Another process does the training, so the worker leaves the device to that process.
    launches_process: ClassVar[bool] = False
    # The program saves when it likes, so the step of its weights is unknown until an Attribution record gives it.
    saves_unasked: ClassVar[bool] = False
    # A trial saves whenever it is asked to, and its weights are those of the report that they go with.
    saves_on_request: ClassVar[bool] = False
    # A report's progress is the fraction of the run that is done, and the last report says that it is the last.
    knows_run_length: ClassVar[bool] = False
    # Early reports may lack the objective. Otherwise a first report without it fails the trial at once.
    reports_objective_later: ClassVar[bool] = False
    # `trajectory` says when each late key begins to act, and a trial can save at any step. Otherwise trials share steps
    # only where the spec's key `branch` says so.
    forks_at_any_step: ClassVar[bool] = False
    # A worker that has run this recipe can go on to run any other recipe that also sets this flag.
    shares_workers: ClassVar[bool] = False
    # A trial on CPUs can take up further cores in mid-run, which changes its result only by rounding.
    borrows_cores: ClassVar[bool] = False
    # A trial holds out the fold `trial.fold` of `trial.folds`.
    splits_folds: ClassVar[bool] = False
    # The recipe defines `dry_run`.
    has_dry_run: ClassVar[bool] = False
    # The recipe defines `served_model`, so its winner becomes a model in MLflow.
    serves_model: ClassVar[bool] = False

    # A log that holds this metric shows that training has reached the log's step.
    step_metric: ClassVar[str | None] = None
    # The warning for a trial that passed a step at which others wanted to branch off, but left no checkpoint that they
    # can use. `{step}` is filled in.
    missed_fork_warning: ClassVar[str] = (
        "branch: a trial had no checkpoint that is known to be from step {step}, so the others train those steps too. "
        "Give `save` to trial.report, and go on from trial.checkpoint."
    )

    def __init__(self, name: str) -> None:
        self.name = name

    def runner(self) -> Runner[Config]:
        """Return the function that runs one trial. Only workers call this, so import heavy libraries in here."""
        raise NotImplementedError(f"The recipe {self.name} must define runner().")

    def data_preparer(self) -> Runner[Config] | None:
        """Return a function that only fills the store's cache with a trial's data, or None if there is nothing to fill.

        It needs no device, so it can run before any is taken. It may use the trial's `shared`, `cached` and `warn`.
        """
        return None

    def tester(self) -> Runner[Config]:
        """Return the function that scores the weights in `trial.checkpoint` on the rows of `KeyRoles.test_data`.

        Every rank calls that function, and it returns `Measurements` on rank 0.
        """
        raise NotImplementedError(f"The recipe {self.name} must define tester().")

    def how_to_pass_fold(self, config: Config, inputs: Mapping[str, InputFile]) -> str | None:
        """Return a sentence on what the spec lacks for each trial to hold out its fold, or None if it lacks nothing."""
        return None if self.splits_folds else f"The recipe {self.name} cannot divide its data into folds."

    def keys_that_need_folds(self, config: Config, inputs: Mapping[str, InputFile]) -> Iterable[str]:
        """Return the keys that hold a placeholder such as `{trial.fold}`, which is a mistake without `folds`."""
        return ()

    def refit_changes(self, values: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the dotted keys that make a trial's settings train on all rows, or None if there are no such keys.

        `values` holds the trial's dotted keys as its exported spec writes them. A key that maps to None is removed.
        The changed trial holds nothing out and evaluates nothing.
        """
        return None

    def priors(self, values: Mapping[str, Any]) -> dict[str, Prior]:
        """Return what `{search: recommended}` stands for, by key, for trials whose other keys have these values.

        `values` holds dotted keys with their defaults and with absolute paths, and has not been validated yet. The
        result must be the same on every machine, so it may depend only on those values and on the files they name.
        """
        return {}

    def cheaper_versions(self, values: Mapping[str, Any], axes: Collection[str]) -> list[dict[str, Any]]:
        """Return the rungs that `proxy: auto` stands for, the cheapest first, or an empty list if there are none.

        Each rung maps dotted keys to values that make a trial cheaper, and leave its best settings much the same.
        `values` holds a full trial's dotted keys with their defaults, and `axes` the keys that no rung may set.
        """
        return []

    def doubts_about_winner(self, metrics: Mapping[str, float]) -> Iterable[str]:
        """Return a sentence for each sign that the best trial has learned nothing, given the report that it won by."""
        return ()

    def user_code_loader(self) -> Callable[[Config], object] | None:
        """Return a function that imports the user's own module, or None if there is no such module.

        A worker calls that function once, before it seeds its first trial.
        """
        return None

    def default_objective(self, written: Mapping[str, Any]) -> dict[str, str]:
        """Return the objective for a spec that names none, such as `{"minimize": "loss"}`.

        `written` holds the values that the spec sets, by dotted key. An empty result means that the spec must name an
        objective.
        """
        return {}

    def path_keys(self, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        """Yield each key that holds a path, with its resolver from `core.paths`, in the order in which to resolve them.

        Those files then count in a trial's id by their content, and are sent to other nodes. `values` holds the
        trial's dotted keys, and may be changed, as when a mapping of paths is split into one key for each.
        """
        return iter(())

    def resolve_paths(self, values: dict[str, Any], locator: Locator) -> Iterator[Finding]:
        """Make the paths in `values`, a trial's settings by dotted key, absolute in place.

        Yield a finding for each path that cannot be resolved. This is a generator, so it changes nothing until it is
        iterated.
        """
        for key, resolve in self.path_keys(values):
            if values.get(key) is None:
                continue
            try:
                values[key] = resolve(key, values[key], locator)
            except MissingPath as error:
                yield Finding(key=key, message=str(error), level=error.level)

    def check_inputs(self, config: Config, inputs: Mapping[str, InputFile]) -> Iterable[Finding]:
        """Return the mistakes that show only beside the content of the trial's input files, which are given by key."""
        return ()

    def outputs(self, config: Config, inputs: Mapping[str, InputFile]) -> Iterable[tuple[str, str]]:
        """Return each key that names a folder which the trial writes to, itself or in its file, with that folder."""
        return config.outputs()

    def passes_params(self, config: Config) -> bool:
        """Tell whether the user's code is handed all params, without a reference to each in some other key."""
        return True

    def fetches_params(self, config: Config, inputs: Mapping[str, InputFile]) -> bool:
        """Tell whether code that is not handed its params seems to fetch them by itself. This may read its files."""
        return False

    def how_to_pass_seed(self, config: Config, code: Iterable[bytes]) -> str | None:
        """Return a sentence on what the spec lacks for the trial's seed to take effect, or None if it lacks nothing.

        `code` yields the content of each of the trial's own files. A recipe that trains in the worker is always seeded.
        """
        return None

    def ran_alike_under_both_defaults(self, record: TrialRecord) -> bool:
        """Tell whether a stored trial ran with `KeyRoles.former_defaults`, where today's would give the same.

        A spec that writes the former values out then still finds that trial.
        """
        return False

    def stops_early(self, config: Config) -> bool:
        """Tell whether the trial is set to stop after some step (`KeyRoles.hard_stop`), and may be continued later."""
        return False

    def late_keys(self, config: Config, vouched: bool) -> tuple[str, ...]:
        """Return the keys that may act only from some step on, so that trials which differ in them can share steps.

        `trajectory` gives the step for each. `vouched` says that the user has promised, by setting `checkpoints.share`,
        that none of their own code acts on these keys early.
        """
        return ()

    def trajectory(self, config: Config, measured: Sequence[float], varied: Sequence[str]) -> Trajectory:
        """Return the step at which each of the late keys begins to act.

        Args:
            measured: The steps in an epoch and the tokens in a step, or nothing if no trial has seen the data yet.
            varied: The keys of the sweep's axes.
        """
        return Trajectory()

    def served_model(self, record: TrialRecord, weights: Path) -> ServedModel | None:
        """Return how a trial's weights make predictions, or None if that folder holds no model.

        This needs `serves_model` set. The tracker's process calls it, so it must not import torch or load the weights.
        """
        return None

    def dry_run(self, config: Config, workers: int, accelerator: str, device_bytes: float) -> Footprint:
        """Measure a worker's peak memory on fake tensors, without a device or data. This needs `has_dry_run` set."""
        raise NotImplementedError
