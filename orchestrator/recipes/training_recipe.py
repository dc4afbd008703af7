"""Holds what is common to the recipes that run on the shared trainer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.core import paths
from orchestrator.core.paths import PathResolver
from orchestrator.core.trajectory import Trajectory
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import canonical_json, flatten
from orchestrator.recipes.memory_model import MemoryModel
from orchestrator.recipes.recipe import KeyRoles, Recipe
from orchestrator.recipes.size_model import Lookup, SizeModel
from orchestrator.training import data_paths, durations, timing
from orchestrator.training.config import TrainingConfig
from orchestrator.training.footprint import Footprint
from orchestrator.training.sections.evaluator import evaluator_path_keys
from orchestrator.training.sections.train import Train

if TYPE_CHECKING:
    from orchestrator.training.dry_run import Outline

Config = TypeVar("Config", bound=TrainingConfig)

_BOOKKEEPING_KEYS = (
    "train.log_every",
    "train.log_all_ranks",
    "train.checkpoint_every",
    "train.cancel_check_every",
    "train.bookkeeping",
    "train.loader_workers",
)
TRAINING_KEYS = KeyRoles(
    neutral=(
        "resources",
        "pipeline",
        *_BOOKKEEPING_KEYS,
        "train.micro_batch_size",
        "train.strategy",
        "train.eval_batch_size",
        "train.reduce_gradients",
        "train.activation_checkpointing",
        "train.find_unused_parameters",
    ),
    never_neutral=(),  # the batch is split over the workers, so their number changes only the rounding
    exact=_BOOKKEEPING_KEYS,
    structural=(
        "resources",
        "model",
        "data",
        "lora",
        "train.batch_size",
        "train.duration",
        "optimizer.name",
        "optimizer.class",
    ),
    sizes=(
        "model.depth",
        "model.width",
        "model.context",
        "model.vocab_size",
        "lora.r",
        "resources",
        "train.duration",
        "train.hard_stop",
        "data.sample",
        "data.max_length",
        "data.sequence_length",
    ),
    device=("resources.accelerator", "resources.accelerator_type", "train.precision"),
    folders={"data.path": ("data.train", "data.validation", "data.test")},
    hard_stop="train.hard_stop",
    test_data="data.test",
    uncounted_values={"train.load.strategy": "if_available"},
)


class TrainingSizeModel(SizeModel):
    """Works out a run's length from `train.duration`, and its work from the batch size."""

    def tokens(self, lookup: Lookup) -> float | None:
        amount, unit = durations.parse(Train(duration=lookup("train.duration")).duration)
        return float(amount) if unit == "token" else None

    def workload(self, values: Mapping[str, Any]) -> str:
        """Return a key made of the model's name, and also of the data if the run's length is given in epochs."""
        is_in_epochs = "epoch" in str(values.get("train.duration"))
        data = [values.get("data.train"), values.get("data.path"), values.get("data.sample")]
        return canonical_json([values.get("model.name"), data if is_in_epochs else None])

    def steps(self, values: Mapping[str, Any], sibling: TrialRecord) -> tuple[int, int] | None:
        """Return the trial's last step and its schedule's length, scaling the sibling's measurements by step size."""
        try:
            steps_per_epoch, tokens_per_step = sibling.scale
            batch_ratio = self.step_size(values) / self.step_size(flatten(sibling.config))
            length = durations.RunLength(
                math.ceil(steps_per_epoch / batch_ratio), tokens_per_step * batch_ratio, values["train.duration"]
            )
            last_step = min(length.total, length.steps(values["train.hard_stop"] or "100%"))
        except (KeyError, TypeError, ValueError):  # the sibling has not seen its data, or a size is a secret
            return None
        return last_step, length.total

    def work(self, values: Mapping[str, Any], sibling: TrialRecord) -> float | None:
        steps = self.steps(values, sibling)
        if steps is None:
            return None
        last_step = max(steps[0], 1)
        return last_step * (self.step_size(values) * self.token_cost(values))

    def step_size(self, values: Mapping[str, Any]) -> float:
        """Return a number that is proportional to the tokens in one step."""
        return values["train.batch_size"]

    def token_cost(self, values: Mapping[str, Any]) -> float:
        """Return a number that is proportional to the FLOPs for one token."""
        return 1.0


class TrainingMemoryModel(MemoryModel[Config]):
    """The trainer accumulates gradients, so it can lower its micro batch without changing the result."""

    def precision(self, config: Config, device: str, has_bf16: bool) -> str:
        return config.precision(device, has_bf16)

    def max_micro_batch_size(self, config: Config, workers: int) -> int:
        return config.max_micro_batch_size(workers)

    def shape_keys(self, config: Config) -> dict[str, object]:
        return config.memory_keys()


class TrainingRecipe(Recipe[Config]):
    """A recipe whose trials run on the shared trainer."""

    keys = TRAINING_KEYS
    size_model = TrainingSizeModel()
    memory_model = TrainingMemoryModel()
    saves_on_request = True
    knows_run_length = True
    reports_objective_later = True
    forks_at_any_step = True
    shares_workers = True
    borrows_cores = True
    splits_folds = True
    has_dry_run = True
    step_metric = "train/lr"
    missed_fork_warning = "A callback changes its attributes and has no state_dict, so trials cannot share their steps."

    def default_objective(self, written: Mapping[str, Any]) -> dict[str, str]:
        if written.get("train.eval_every") == "never":
            return {"minimize": "train/loss"}
        return self.evaluation_objective(written)

    def evaluation_objective(self, written: Mapping[str, Any]) -> dict[str, str]:
        """Return the default objective of a spec that evaluates, given its dotted keys."""
        return {"minimize": "eval/loss"}

    def path_keys(self, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        yield from data_paths.path_keys(values)
        load_strategy = values.get("train.load.strategy")
        if load_strategy == "if_available":
            yield "train.load.path", paths.optional_folder
        elif load_strategy != "never":
            yield "train.load.path", paths.required_folder
        for key in list(values):
            names_a_callback = key.startswith("train.callbacks.") and key.endswith(".class") and key.count(".") == 3
            if names_a_callback:
                yield key, paths.python_name
        yield "optimizer.class", paths.class_name
        yield from evaluator_path_keys(values)

    def refit_changes(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"data.train_on_validation": True, "train.eval_every": "never", self.keys.test_data: None}

    def stops_early(self, config: Config) -> bool:
        return config.train.hard_stop is not None

    def late_keys(self, config: Config, vouched: bool) -> tuple[str, ...]:
        if config.train.callbacks and not vouched:  # a callback can read the duration or the schedule at the first step
            return (self.keys.hard_stop,)
        return timing.LATE_KEYS

    def trajectory(self, config: Config, measured: Sequence[float], varied: Sequence[str]) -> Trajectory:
        return timing.trajectory(config, measured, varied)

    def dry_run(self, config: Config, workers: int, accelerator: str, device_bytes: float) -> Footprint:
        from orchestrator.training import dry_run

        return dry_run.measure(config, self.outline(config), workers, accelerator, device_bytes)

    def outline(self, config: Config) -> "Outline":
        """Return the model and a batch in the shapes that a dry run needs. This imports torch."""
        raise NotImplementedError
