"""Defines the keys of one `chat` trial."""

import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from orchestrator.core.config import section
from orchestrator.core.findings import Finding
from orchestrator.core.recipe_config import HubName
from orchestrator.recipes.chat import checks, local_data, saved_settings
from orchestrator.recipes.chat.sections import (
    MARKER_KEYS,
    Augment,
    Data,
    Evaluation,
    Generation,
    Lora,
    Model,
    Optimizer,
    Train,
)
from orchestrator.training.config import TrainingConfig
from orchestrator.training.sections.model import is_hub_name
from orchestrator.training.sections.train import Load

# The keys that act only on examples with earlier turns or a system text.
MULTI_TURN_KEYS = {
    "data.only_last_answer",
    "data.system_start",
    "data.eos_after.system",
    "augment.skip_parent",
    "augment.random_parent",
}
EXTRA_METRICS = {"perplexity": (), "bleu": ("eval/bleu",), "judge": ("eval/judge", "eval/judge_failed")}


class Config(TrainingConfig):
    """The keys of one `chat` trial."""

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
    def uses_judge(self) -> bool:
        """Whether the trial will call the judge."""
        is_scored = self.train.eval_every != "never" or self.data.test is not None
        return self.evaluation.metric == "judge" and is_scored

    @property
    def autocasts(self) -> bool:
        """Whether autocast may be used, which is so unless 16-bit weights are trained.

        The gradients of such weights cannot be unscaled.
        """
        has_16_bit_base = self.model.dtype in ("float16", "bfloat16")
        trains_only_adapters = self.lora.enabled and not self.lora.unfreeze
        return trains_only_adapters or not has_16_bit_base

    def loading(self, folder: Path) -> Self:
        """Return a copy that starts from the weights in this folder."""
        return self.model_copy(update={"train": self.train.model_copy(update={"load": Load(path=str(folder))})})

    def reset_inactive_multi_turn_keys(self) -> tuple[Self, list[str]]:
        """Return a copy in which the inactive multi-turn keys have their defaults, and the keys that this changed.

        A key is inactive if the other keys show that it has no effect, and it is then left out of the trial's id. But
        the prompt's column may hold lists of messages, which bring earlier turns that no key tells of. If an inactive
        key acted on those turns, trials with one id could differ in their results.
        """
        config = self.model_copy(deep=True)
        changed_keys: list[str] = []
        for dotted_key in sorted(MULTI_TURN_KEYS.intersection(self.inactive())):
            *section_names, field_name = dotted_key.split(".")
            owner = functools.reduce(getattr, section_names, config)
            default = type(owner).model_fields[field_name].default
            if getattr(owner, field_name) != default:
                changed_keys.append(dotted_key)
            owner.__dict__[field_name] = default  # sections are frozen
        return config, changed_keys

    def inactive(self) -> Iterator[str]:
        yield from super().inactive()
        yield from self._inactive_data_keys()
        if self.lora.enabled:
            yield "model.freeze"
        else:
            yield from (f"lora.{name}" for name in Lora.model_fields if name != "enabled")
        if not self.generation.do_sample:
            yield from ("generation.temperature", "generation.top_k", "generation.top_p")
        if self.evaluation.metric != "judge":
            yield "evaluation.judge"

    def _inactive_data_keys(self) -> Iterator[str]:
        """Yield the keys of `data` and `augment` that have no effect on this trial's kind of data."""
        data = self.data
        if data.sample == 1:
            yield "data.sample_splits"
            if data.validation and not self.planned_folds:
                yield "data.split_seed"
        if not data.parent_id:
            yield from ("data.id", "data.leaves_only")
        if not data.has_turns:
            yield "augment.skip_parent"
        if not (data.has_turns and data.mask_prompt):
            yield "data.only_last_answer"
        if not (data.system or data.messages):
            yield from ("data.system_start", "data.eos_after.system")
        if data.messages or data.text:
            yield from ("data.prompt", "data.prompt_separator", "data.answer")
        if data.text:
            yield "augment.random_parent"
        if data.template == "model":
            yield from (f"data.{name}" for name in (*MARKER_KEYS, "eos_after", "add_marker_tokens"))
        if self.train.compile:
            yield "data.padding_quantile"

    def reported(self) -> frozenset[str]:
        if self.train.eval_every == "never":
            return super().reported()
        return super().reported() | frozenset(EXTRA_METRICS[self.evaluation.metric])

    def check(self, workers: int, accelerator: str) -> Iterator[Finding]:
        yield from super().check(workers, accelerator)
        data_summary = local_data.summarize(self.data, self.planned_folds)
        yield from data_summary.findings
        yield from checks.check_saved_weights(self.model, self.lora, self.train)
        yield from checks.check_strategy(self.train)
        yield from checks.check_data_layout(self.data, self.evaluation)
        yield from checks.check_quantization(self.model, self.lora, self.train, accelerator)
        yield from checks.check_attention(self.model, accelerator)
        yield from checks.check_generation(self.generation)
        yield from checks.warn_of_doubtful_training(self.model, self.lora, self.data, self.train)
        yield from checks.warn_of_missing_packages(self.optional_packages())
        yield from checks.warn_of_slow_generation(self.evaluation, accelerator)
        if self.uses_judge:
            yield from checks.check_judge(self.evaluation.judge, data_summary)

    def optional_packages(self) -> list[str]:
        """Return the packages of the extra `chat` that this trial imports."""
        is_needed = {
            "peft": self.lora.enabled,
            "bitsandbytes": self.model.quantized,
            "sacrebleu": self.evaluation.metric == "bleu",
        }
        return [package for package, needed in is_needed.items() if needed]

    def preload(self) -> list[str]:
        installed = [package for package in self.optional_packages() if importlib.util.find_spec(package)]
        return ["orchestrator.recipes.chat.run", "transformers.modeling_layers", *installed]

    def secret_variables(self) -> list[str]:
        variable = self.evaluation.judge.api_key_env
        return [variable] if variable and self.uses_judge else []

    def hub_names(self) -> Iterator[HubName]:
        yield from super().hub_names()
        if is_hub_name(self.model.name):
            yield HubName(key="model.name", kind="model", name=self.model.name, revision=self.model.revision)
        if self.model.base and is_hub_name(self.model.base):
            revision = saved_settings.base_revision(self.model.name, self.model.base)
            yield HubName(key="model.base", kind="model", name=self.model.base, revision=revision)
