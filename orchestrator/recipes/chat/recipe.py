"""Describes the recipe `chat`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.core import paths
from orchestrator.core.paths import PathResolver
from orchestrator.recipes.chat import rubrics
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.recipe import Runner
from orchestrator.recipes.training_recipe import TRAINING_KEYS, TrainingRecipe

if TYPE_CHECKING:
    from orchestrator.training.dry_run import Outline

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


class ChatRecipe(TrainingRecipe[Config]):
    """Fine-tunes a pretrained language model on conversations, by default with LoRA."""

    config_class = Config
    revision = 2
    data_revision = 1
    keys = dataclasses.replace(
        TRAINING_KEYS,
        neutral=(*TRAINING_KEYS.neutral, "evaluation.judge.api_key_env", "evaluation.judge.concurrency"),
        nullable=(*TRAINING_KEYS.nullable, "evaluation.judge.request"),
        recommended=RECOMMENDED,
    )
    starter = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": "train.csv", "prompt": "instruction", "answer": "output", "validation_fraction": 0.05},
        "space": {"lora.r": [4, 16], "optimizer.lr": {"loguniform": [0.00003, 0.003]}},
    }

    def evaluation_objective(self, written: Mapping[str, Any]) -> dict[str, str]:
        metric = written.get("evaluation.metric")
        return {"maximize": f"eval/{metric}"} if metric in ("bleu", "judge") else {"minimize": "eval/perplexity"}

    def path_keys(self, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        yield from super().path_keys(values)
        yield "model.name", paths.folder_or_hub_name
        uses_judge = values.get("evaluation.metric") == "judge"
        if uses_judge and rubrics.is_file(str(values.get("evaluation.judge.template"))):
            yield "evaluation.judge.template", paths.data_file

    def runner(self) -> Runner[Config]:
        from orchestrator.recipes.chat.run import run

        return run

    def outline(self, config: Config) -> "Outline":
        from orchestrator.recipes.chat.outline import outline

        return outline(config)
