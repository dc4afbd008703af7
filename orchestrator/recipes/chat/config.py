import functools
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any, Self

from orchestrator.core import paths
from orchestrator.core.config import section
from orchestrator.core.recipe import Finding, HubName, PathResolver
from orchestrator.recipes.chat import checks, corrections, rubrics
from orchestrator.recipes.chat.sections import (
    MARKERS,
    Augment,
    Data,
    Evaluation,
    Generation,
    Lora,
    Model,
    Optimizer,
    Train,
)
from orchestrator.training import config as shared

CHANCES = [0, 0.1, 0.2, 0.3]
ACT_ON_TURNS = {"data.only_last_answer", "data.system_start", "data.eos_after.system"}
ACT_ON_TURNS |= {"augment.skip_parent", "augment.random_parent"}
FURTHER_METRICS = {"perplexity": (), "bleu": ("eval/bleu",), "judge": ("eval/judge", "eval/judge_failed")}


class Config(shared.TrainingConfig):
    name = "chat"
    causal = True
    corrections = corrections.ALL
    reports = ("eval/loss", "eval/perplexity", "eval/perplexity_per_example")
    neutral = (*shared.TrainingConfig.neutral, *(f"evaluation.judge.{x}" for x in ("api_key_env", "concurrency")))
    recommended = {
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
        "augment.token_mask": CHANCES,
        "augment.skip_parent": CHANCES,
        "augment.random_parent": CHANCES,
        "augment.neftune_alpha": [0, 5, 10, 15],
    }
    starter = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": "train.csv", "prompt": "instruction", "answer": "output", "validation_fraction": 0.05},
        "space": {"lora.r": [4, 16], "optimizer.lr": {"loguniform": [0.00003, 0.003]}},
    }

    model: Model = section(Model)
    data: Data = section(Data)
    lora: Lora = section(Lora)
    augment: Augment = section(Augment)
    train: Train = section(Train)
    optimizer: Optimizer = section(Optimizer)  # type: ignore[valid-type]
    generation: Generation = section(Generation)
    evaluation: Evaluation = section(Evaluation)

    @property
    def judged(self) -> bool:
        return self.evaluation.metric == "judge" and self.train.eval_every != "never"

    def without_idle_keys(self) -> tuple[Self, list[str]]:
        """Lists in the prompt's column bring turns that no key tells of. What is not in the id must not act on them.

        Also gives those of the keys that were set.
        """
        config, idle = self.model_copy(deep=True), set(self.inactive())
        changed = []
        for name in idle & ACT_ON_TURNS:
            *path, last = name.split(".")
            part = functools.reduce(getattr, path, config)
            changed += [name] * (getattr(part, last) != (default := type(part).model_fields[last].default))
            part.__dict__[last] = default
        return config, sorted(changed)

    @property
    def autocasts(self) -> bool:
        """Loss scaling cannot unscale 16-bit gradients."""
        return "16" not in self.model.dtype or (self.lora.enabled and not self.lora.unfreeze)

    @classmethod
    def evaluated(cls, written: Mapping[str, Any]) -> dict[str, str]:
        metric = written.get("evaluation.metric")
        return {"maximize": f"eval/{metric}"} if metric in ("bleu", "judge") else {"minimize": "eval/perplexity"}

    @classmethod
    def path_keys(cls, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        yield from super().path_keys(values)
        yield "model.name", paths.folder_or_hub_name
        if values.get("evaluation.metric") == "judge" and rubrics.is_file(str(values.get("evaluation.judge.template"))):
            yield "evaluation.judge.template", paths.data_file

    def inactive(self) -> Iterator[str]:
        yield from super().inactive()
        data = self.data
        idle = [
            (data.sample == 1, ["data.sample_splits"]),
            (data.sample == 1 and data.validation, ["data.split_seed"]),
            (not data.parent_id, ["data.id", "data.leaves_only"]),
            (not data.has_turns, ["augment.skip_parent"]),
            (not (data.has_turns and data.mask_prompt), ["data.only_last_answer"]),
            (not (data.system or data.messages), ["data.system_start", "data.eos_after.system"]),
            (data.messages or data.text, ["data.prompt", "data.prompt_separator", "data.answer"]),
            (data.text, ["augment.random_parent"]),
            (data.template == "model", [f"data.{x}" for x in (*MARKERS, "eos_after", "add_marker_tokens")]),
            (self.train.compile, ["data.padding_quantile"]),
            (self.lora.enabled, ["model.freeze"]),
            (not self.lora.enabled, [f"lora.{x}" for x in Lora.model_fields if x != "enabled"]),
            (not self.generation.do_sample, [f"generation.{x}" for x in ("temperature", "top_k", "top_p")]),
            (self.evaluation.metric != "judge", ["evaluation.judge"]),
        ]
        yield from (name for unused, names in idle if unused for name in names)

    def reported(self) -> frozenset[str]:
        further = FURTHER_METRICS[self.evaluation.metric] if self.train.eval_every != "never" else ()
        return super().reported() | frozenset(further)

    def check(self, workers: int, accelerator: str) -> Iterator[Finding]:
        yield from super().check(workers, accelerator)
        yield from checks.findings(self, accelerator)

    def packages(self) -> list[str]:
        """The optional ones that this trial imports."""
        needed = {
            "peft": self.lora.enabled,
            "bitsandbytes": self.model.quantized,
            "sacrebleu": self.evaluation.metric == "bleu",
        }
        return [name for name, used in needed.items() if used]

    def preload(self) -> list[str]:
        installed = [name for name in self.packages() if importlib.util.find_spec(name)]
        return ["orchestrator.recipes.chat.run", "transformers.modeling_layers", *installed]

    def secret_variables(self) -> list[str]:
        variable = self.evaluation.judge.api_key_env
        return [variable] if variable and self.judged else []

    def hub_names(self) -> Iterator[HubName]:
        yield from super().hub_names()
        if shared.is_hub_name(self.model.name):
            yield HubName("model.name", "model", self.model.name, self.model.revision)
