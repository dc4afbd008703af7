import functools
import importlib.util
from collections.abc import Iterator
from typing import Self

from orchestrator.core.config import section
from orchestrator.core.findings import Finding
from orchestrator.core.recipe_config import HubName
from orchestrator.recipes.chat import checks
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

ACT_ON_TURNS = {"data.only_last_answer", "data.system_start", "data.eos_after.system"}
ACT_ON_TURNS |= {"augment.skip_parent", "augment.random_parent"}
FURTHER_METRICS = {"perplexity": (), "bleu": ("eval/bleu",), "judge": ("eval/judge", "eval/judge_failed")}


class Config(shared.TrainingConfig):
    causal = True
    reports = ("eval/loss", "eval/perplexity", "eval/perplexity_per_example")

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
