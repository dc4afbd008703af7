"""Holds the rules that span several keys of a `chat` trial, which `sweep plan` reports together."""

import functools
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding, Level
from orchestrator.recipes.chat import rubrics, saved_settings
from orchestrator.recipes.chat.local_data import DataSummary
from orchestrator.recipes.chat.sections import Data, Evaluation, Generation, Judge, Lora, Model, Train

# What the common architectures call their input embeddings. The model itself is not at hand here.
EMBEDDING_NAMES = (
    "model.embed_tokens.weight",
    "gpt_neox.embed_in.weight",
    "transformer.wte.weight",
    "transformer.word_embeddings.weight",
)
URL_WITHOUT_PASSWORD = re.compile(r"https?://[^\s/@]+(/\S*)?")


def _error(key: str, message: str) -> Finding:
    return Finding(key=key, message=message, level=Level.ERROR)


def _warning(key: str, message: str) -> Finding:
    return Finding(key=key, message=message, level=Level.WARNING)


def check_saved_weights(model: Model, lora: Lora, train: Train) -> Iterator[Finding]:
    """Yield an error if a key contradicts the weights to start from, where those are on this machine."""
    names_an_adapter = saved_settings.is_adapter(model.name)
    if model.base and os.path.isdir(model.name) and not names_an_adapter:
        yield _error("model.base", f"model.base is set, but {model.name} holds no adapter. Leave it out.")
    try:
        loaded_folder = train.load.folder()
    except TrialError:  # the check of `train.load` tells of that
        return
    folder = loaded_folder or (Path(model.name) if names_an_adapter else None)
    if folder is None:
        return
    try:
        saved_settings.adopt(lora, saved_settings.read_adapter(folder), folder, model)
    except saved_settings.Conflict as conflict:
        yield _error(conflict.key, str(conflict))
    except TrialError as error:
        yield _error("train.load.path" if loaded_folder else "model.name", str(error))


def check_strategy(train: Train) -> Iterator[Finding]:
    """Yield an error for the one strategy that `chat` does not support."""
    if train.strategy == "pipeline":
        yield _error("train.strategy", "train.strategy is pipeline, which chat does not support. Use zero3 or ddp.")


def check_data_layout(data: Data, evaluation: Evaluation) -> Iterator[Finding]:
    """Yield an error for each key that does not go with `data.messages` or `data.text`."""
    if data.messages and data.parent_id:
        yield _error("data.parent_id", "data.messages holds whole conversations, so leave out data.parent_id.")
    if not data.text:
        return
    for name in ("messages", "history", "system", "parent_id"):
        if getattr(data, name):
            yield _error(f"data.{name}", f"data.text holds whole texts, so leave out data.{name}.")
    if evaluation.metric != "perplexity":
        yield _error("evaluation.metric", "data.text has no prompts to answer. Use the metric perplexity.")


def check_quantization(model: Model, lora: Lora, train: Train, accelerator: str) -> Iterator[Finding]:
    """Yield an error for each setting that a quantized model cannot run with."""
    if not model.quantized:
        return
    conflicts: list[str] = []
    if not model.pretrained:
        conflicts.append("needs pretrained weights. Leave out model.pretrained")
    if not lora.enabled and train.has_steps:
        conflicts.append("can only be trained through LoRA. Set lora.enabled")
    if not lora.enabled and train.load.path:
        conflicts.append("cannot take the weights of train.load.path. Name them as model.name")
    if train.sharded:
        conflicts.append(f"cannot be sharded by {train.strategy}. Use ddp")
    if accelerator == "trainium":
        conflicts.append("does not run on Trainium. Use a GPU or the CPU")
    for conflict in conflicts:
        yield _error("model.dtype", f"model.dtype is {model.dtype}, which {conflict}, or use a float type.")


def check_attention(model: Model, accelerator: str) -> Iterator[Finding]:
    """Yield an error if the attention kernel does not run on the accelerator."""
    if model.attention == "flash_attention_2" and accelerator in ("cpu", "trainium"):
        yield _error("model.attention", "model.attention is flash_attention_2, which needs a GPU. Use sdpa.")


def check_generation(generation: Generation) -> Iterator[Finding]:
    """Yield a finding for each pair of generation settings that contradict each other."""
    if generation.do_sample and not generation.temperature:
        yield _error("generation.do_sample", "generation.do_sample needs a generation.temperature above zero.")
    if generation.min_new_tokens > generation.max_new_tokens:
        yield _error(
            "generation.max_new_tokens",
            f"generation.max_new_tokens is {generation.max_new_tokens}, "
            f"below generation.min_new_tokens, {generation.min_new_tokens}.",
        )
    if generation.temperature and not generation.do_sample:
        yield _warning("generation.temperature", "generation.temperature has no effect without generation.do_sample.")


def warn_of_doubtful_training(model: Model, lora: Lora, data: Data, train: Train) -> Iterator[Finding]:
    """Yield a warning for each setting that runs, but is likely to give a poor or a misleading result."""
    if model.dtype == "float16" and not lora.enabled and train.has_steps:
        yield _warning("model.dtype", "Full training of float16 weights often diverges. Use bfloat16 or float32.")
    adds_tokens = data.add_marker_tokens and data.template != "model"
    if adds_tokens and train.has_steps and not lora.enabled and _matches_embeddings(model.freeze):
        yield _warning(
            "data.add_marker_tokens",
            "The marker tokens are not learned while the embeddings are frozen. Take them out of model.freeze.",
        )


def _matches_embeddings(substrings: Iterable[str]) -> bool:
    return any(substring in name for substring in substrings for name in EMBEDDING_NAMES)


def warn_of_missing_packages(packages: Iterable[str]) -> Iterator[Finding]:
    """Yield a warning for each package that this machine lacks. The workers' machines may still have it."""
    for package in packages:
        if not _is_installed(package):
            yield _warning(
                "recipe", f"The workers need {package}, which is not installed here. Install the extra `chat`."
            )


@functools.cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def warn_of_slow_generation(evaluation: Evaluation, accelerator: str) -> Iterator[Finding]:
    """Yield a warning if the metric would have Trainium generate text."""
    if accelerator == "trainium" and evaluation.metric != "perplexity":
        yield _warning(
            "evaluation.metric",
            "Generating on Trainium compiles again for each new length, which is slow. Prefer perplexity there.",
        )


def check_judge(judge: Judge, data_summary: DataSummary) -> Iterator[Finding]:
    """Yield an error for each thing that would keep the judge from grading, as far as that shows without a call."""
    section = "evaluation.judge"
    for name in ("url", "model"):
        if not getattr(judge, name):
            yield _error("evaluation.metric", f"evaluation.metric is judge, so {section}.{name} is required.")
    if judge.url and not URL_WITHOUT_PASSWORD.fullmatch(judge.url):
        yield _error(f"{section}.url", f"{section}.url must be an http:// or https:// address without a password.")
    for name in ("model", "messages", "stream"):
        if name in judge.request:
            yield _error(f"{section}.request", f"{section}.request cannot set {name}.")
    if judge.api_key_env and not os.environ.get(judge.api_key_env, "").strip():
        # The message leaves out the variable's name, in case the key itself was written there.
        yield _error(f"{section}.api_key_env", f"The variable that {section}.api_key_env names is not set.")
    template_is_at_hand = not rubrics.is_file(judge.template) or os.path.isfile(judge.template)
    for split in data_summary.scored if template_is_at_hand else ():
        yield from rubrics.check_against_data(judge, split.examples, split.columns, split.name)
