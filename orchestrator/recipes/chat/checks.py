"""The rules across keys, and the faults of local data, which `sweep plan` reports together."""

import functools
import importlib.util
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding, Level
from orchestrator.data import tables
from orchestrator.recipes.chat import conversations, rubrics, splits
from orchestrator.recipes.chat.sections import Data, Judge

if TYPE_CHECKING:
    from orchestrator.recipes.chat.config import Config

# What the common architectures call their input embeddings. The model itself is not at hand here.
EMBEDDINGS = (
    "model.embed_tokens.weight",
    "gpt_neox.embed_in.weight",
    "transformer.wte.weight",
    "transformer.word_embeddings.weight",
)


class DataSummary(NamedTuple):
    findings: tuple[Finding, ...] = ()
    examples: int | None = None  # for validation, where the data could be read
    columns: tuple[str, ...] = ()


def findings(config: "Config", accelerator: str) -> Iterator[Finding]:
    summary = _summarize(config.data)
    yield from summary.findings
    yield from _errors(config, accelerator)
    yield from (Finding(key, message, Level.WARNING) for key, message in _warnings(config))
    if accelerator == "trainium" and config.evaluation.metric != "perplexity":
        text = "Generating on Trainium compiles again for each new length, which is slow. Prefer perplexity there."
        yield Finding("evaluation.metric", text, Level.WARNING)
    if config.judged:
        yield from _judge(config.evaluation.judge, summary)


def _errors(config: "Config", accelerator: str) -> Iterator[Finding]:
    model, train, generation = config.model, config.train, config.generation
    if train.strategy == "pipeline":
        yield Finding("train.strategy", "train.strategy is pipeline, which chat does not support. Use zero3 or ddp.")
    if config.data.messages and config.data.parent_id:
        yield Finding("data.parent_id", "data.messages holds whole conversations, so leave out data.parent_id.")
    if config.data.text:
        for name in (x for x in ("messages", "history", "system", "parent_id") if getattr(config.data, x)):
            yield Finding(f"data.{name}", f"data.text holds whole texts, so leave out data.{name}.")
        if config.evaluation.metric != "perplexity":
            yield Finding("evaluation.metric", "data.text has no prompts to answer. Use the metric perplexity.")
    if model.quantized:
        conflicts = {
            "needs pretrained weights. Leave out model.pretrained": not model.pretrained,
            "can only be trained through LoRA. Set lora.enabled": not config.lora.enabled
            and train.duration != "0 steps",
            "cannot take the weights of train.load.path. Name them as model.name": not config.lora.enabled
            and train.load.path,
            f"cannot be sharded by {train.strategy}. Use ddp": train.sharded,
            "does not run on Trainium. Use a GPU or the CPU": accelerator == "trainium",
        }
        for conflict in (text for text, holds in conflicts.items() if holds):
            yield Finding("model.dtype", f"model.dtype is {model.dtype}, which {conflict}, or use a float type.")
    if model.attention == "flash_attention_2" and accelerator in ("cpu", "trainium"):
        yield Finding("model.attention", "model.attention is flash_attention_2, which needs a GPU. Use sdpa.")
    if generation.do_sample and not generation.temperature:
        yield Finding("generation.do_sample", "generation.do_sample needs a generation.temperature above zero.")
    if generation.min_new_tokens > generation.max_new_tokens:
        yield Finding(
            "generation.max_new_tokens",
            f"generation.max_new_tokens is {generation.max_new_tokens}, "
            f"below generation.min_new_tokens, {generation.min_new_tokens}.",
        )


def _warnings(config: "Config") -> Iterator[tuple[str, str]]:
    model, lora, data = config.model, config.lora, config.data
    trains = config.train.duration != "0 steps"
    if config.generation.temperature and not config.generation.do_sample:
        yield "generation.temperature", "generation.temperature has no effect without generation.do_sample."
    if model.dtype == "float16" and not lora.enabled and trains:
        yield "model.dtype", "Full training of float16 weights often diverges. Use bfloat16 or float32."
    if data.train_on_validation:
        yield "data.train_on_validation", "data.train_on_validation makes the scores look better than they are."
    named = any(part in name for part in (lora.unfreeze if lora.enabled else model.freeze) for name in EMBEDDINGS)
    if data.add_marker_tokens and data.template != "model" and trains and named != lora.enabled:
        advice = "Add them to lora.unfreeze" if lora.enabled else "Take them out of model.freeze"
        yield "data.add_marker_tokens", f"The marker tokens are not learned while the embeddings are frozen. {advice}."
    for package in config.packages():
        if not _installed(package):
            yield "recipe", f"The workers need {package}, which is not installed here. Install the extra `chat`."


@functools.cache
def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _judge(judge: Judge, summary: DataSummary) -> Iterator[Finding]:
    section = "evaluation.judge"
    for name in ("url", "model"):
        if not getattr(judge, name):
            yield Finding("evaluation.metric", f"evaluation.metric is judge, so {section}.{name} is required.")
    if judge.url and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", judge.url):
        yield Finding(f"{section}.url", f"{section}.url must be an http:// or https:// address without a password.")
    for name in (name for name in ("model", "messages", "stream") if name in judge.request):
        yield Finding(f"{section}.request", f"{section}.request cannot set {name}.")
    if judge.api_key_env and not os.environ.get(judge.api_key_env, "").strip():
        # Without the name, in case the key itself was written there.
        yield Finding(f"{section}.api_key_env", f"The variable that {section}.api_key_env names is not set.")
    if summary.examples is not None and (not rubrics.is_file(judge.template) or os.path.isfile(judge.template)):
        yield from rubrics.faults(judge, summary.examples, summary.columns)


def _summarize(data: Data) -> DataSummary:
    """Data on the hub or on S3 is checked in the same way by the first trial that reads it."""
    local = {split: files for split in splits.NAMES if (files := tables.local(getattr(data, split)))}
    if not local or (data.messages and data.parent_id):
        return DataSummary()
    complete = "train" in local and ("validation" in local or not (data.validation or data.path))
    return _read(tuple(local.items()), complete, data.model_dump_json(include=splits.KEYS))


@functools.cache
def _read(files: tuple[tuple[str, tuple[tuple[str, int], ...]], ...], complete: bool, options: str) -> DataSummary:
    data = Data.model_validate_json(options)
    readings = {split: conversations.read(tables.Files([x for x, _ in own]), data, split) for split, own in files}
    found = tuple(finding for reading in readings.values() for finding in reading.findings)
    if not complete or any(reading.has_failed for reading in readings.values()):
        return DataSummary(found)
    try:
        [held] = splits.split(readings, data)["validation"]
    except TrialError as error:
        return DataSummary((*found, Finding("data.validation_fraction", str(error))))
    return DataSummary(found, int(held.is_example.sum()), tuple(readings[held.source].columns))
