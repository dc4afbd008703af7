"""Describes the recipe `chat`."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.core import paths
from orchestrator.core.errors import TrialError
from orchestrator.core.paths import Locator, MissingPath, PathResolver
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import is_within
from orchestrator.recipes.chat import priors, rubrics, saved_settings, serving
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.prior import Prior
from orchestrator.recipes.recipe import Runner
from orchestrator.recipes.serving import ServedModel
from orchestrator.recipes.shorter_runs import fewer_rows, shorter_runs
from orchestrator.recipes.training_recipe import TRAINING_KEYS, TrainingRecipe

if TYPE_CHECKING:
    from orchestrator.training.dry_run import Outline

LAST_REVISION_WITH_FORMER_DEFAULTS = 2
FEWEST_PROXY_STEPS = 8
PROXY_GENERATION_SAMPLE = 0.25  # of the validation rows
PROBABILITIES = [0, 0.1, 0.2, 0.3]
RECOMMENDED: dict[str, list[Any]] = {
    "optimizer.lr": [1e-6, 5e-6, 1e-5, 5e-5, 1e-4, 3e-4, 5e-4],
    "optimizer.weight_decay": [0, 0.01, 0.1, 0.2],
    "optimizer.warmup": [0, "0.25 epochs"],
    "train.grad_clip": [0, 0.5, 1, 2, 4, 8],
    "train.duration": ["1 epoch", "2 epochs", "4 epochs"],
    "train.loss": ["token", "sample"],
    "train.micro_batch_size": [1, 2, 4, 8, 16, 32, 64],
    "train.batch_size": [1, 2, 4, 8, 16, 32],
    "lora.r": [2, 4, 8, 16, 32, 64, 128],
    "lora.alpha": [4, 8, 16, 32, 64, 128, 256],
    "data.max_length": [256, 512, 1024],
    "model.dropout": [0, 0.05, 0.1, 0.15],
    "augment.token_mask": PROBABILITIES,
    "augment.skip_parent": PROBABILITIES,
    "augment.random_parent": PROBABILITIES,
    "augment.neftune_alpha": [0, 5, 10, 15],
}


def _base_of_adapter(key: str, adapter_folder: str, locator: Locator) -> object:
    """Resolve the base model that an adapter names. A relative path is tried beside it, and beside the spec."""
    try:
        name = saved_settings.base_name(adapter_folder)
    except TrialError as error:
        raise MissingPath(f"cannot be found: {str(error).rstrip('.')}") from None
    candidates = (Path(adapter_folder).parent / name, locator.folder("model.name") / name, Path(name).absolute())
    folder = next((candidate for candidate in candidates if candidate.is_dir()), None)
    if folder is None and not paths.HUB_NAME.fullmatch(name):
        raise MissingPath(f"is needed, since the adapter's own base, {name}, is not there")
    return paths.folder_or_hub_name(key, str(folder or name), locator)


def cut_splits(record: TrialRecord) -> set[str]:
    """Return the splits in which a stored trial has cut examples, as its warnings tell."""
    warnings = " ".join(record.warnings.values())
    return {split for split in ("train", "validation") if f"{split} examples were cut" in warnings}


class ChatRecipe(TrainingRecipe[Config]):
    """Fine-tunes a pretrained language model on conversations, by default with LoRA."""

    config_class = Config
    revision = 7
    data_revision = 1
    keys = dataclasses.replace(
        TRAINING_KEYS,
        neutral=(*TRAINING_KEYS.neutral, "evaluation.judge.api_key_env", "evaluation.judge.concurrency"),
        nullable=(*TRAINING_KEYS.nullable, "evaluation.judge.request"),
        uncounted_values={**TRAINING_KEYS.uncounted_values, "train.activation_checkpointing": True},
        former_defaults={"data.max_length": 512},
        recommended=RECOMMENDED,
    )
    serves_model = True
    starter = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": "train.csv", "prompt": "instruction", "answer": "output", "validation_fraction": 0.05},
        "space": {"lora.r": [4, 16], "optimizer.lr": {"search": "recommended"}},
        "proxy": "auto",
    }

    def ran_alike_under_both_defaults(self, record: TrialRecord) -> bool:
        return record.revision <= LAST_REVISION_WITH_FORMER_DEFAULTS and not cut_splits(record)

    def evaluation_objective(self, written: Mapping[str, Any]) -> dict[str, str]:
        metric = written.get("evaluation.metric")
        return {"maximize": f"eval/{metric}"} if metric in ("bleu", "judge") else {"minimize": "eval/perplexity"}

    def priors(self, values: Mapping[str, Any]) -> dict[str, Prior]:
        return priors.priors(values)

    def cheaper_versions(self, values: Mapping[str, Any], axes: Collection[str]) -> list[dict[str, Any]]:
        """Return shorter runs, or runs on fewer rows where the number of epochs is an axis.

        Generating answers would take longer than a short run's training, so that is done for a sample of the rows.
        """
        rungs = shorter_runs(values, axes, FEWEST_PROXY_STEPS)
        if not rungs:
            return fewer_rows(values, axes) if "train" in values["data.sample_splits"] else []
        sample = {"data.sample": PROXY_GENERATION_SAMPLE, "data.sample_splits": ["validation"]}
        may_sample = values["data.sample"] == 1 and not any(is_within(key, axes) for key in sample)
        generates = values["evaluation.metric"] != "perplexity"
        return [rung | sample for rung in rungs] if generates and may_sample else rungs

    def path_keys(self, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        yield from super().path_keys(values)
        yield "model.name", paths.folder_or_hub_name
        name = values.get("model.name")
        if "model.base" not in values and isinstance(name, str) and saved_settings.is_adapter(name):
            # The base counts in the trial's id, and is sent to other nodes, as if the spec had named it.
            values["model.base"] = name
            yield "model.base", _base_of_adapter
        else:
            yield "model.base", paths.folder_or_hub_name
        uses_judge = values.get("evaluation.metric") == "judge"
        if uses_judge and rubrics.is_file(str(values.get("evaluation.judge.template"))):
            yield "evaluation.judge.template", paths.data_file

    def runner(self) -> Runner[Config]:
        from orchestrator.recipes.chat.run import run

        return run

    def data_preparer(self) -> Runner[Config]:
        from orchestrator.recipes.chat.dataset import prepare

        return prepare

    def tester(self) -> Runner[Config]:
        from orchestrator.recipes.chat.tester import score_test_rows

        return score_test_rows

    def served_model(self, record: TrialRecord, weights: Path) -> ServedModel | None:
        return serving.served_model(record, weights)

    def outline(self, config: Config) -> "Outline":
        from orchestrator.recipes.chat.outline import outline

        return outline(config)
