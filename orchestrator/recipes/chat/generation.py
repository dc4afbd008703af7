"""Generates the final answer of each validation example."""

import contextlib
import itertools
import math
from collections.abc import Sequence

import torch
from transformers import GenerationConfig, PreTrainedModel, StoppingCriteria, StoppingCriteriaList

from orchestrator.recipes.chat.sections import Generation
from orchestrator.recipes.chat.templates import Template
from orchestrator.training.protocols import EvaluationContext


def generation_config(options: Generation, template: Template) -> GenerationConfig:
    """Return transformers' settings for generating, without the model's own defaults, which often turn sampling on."""
    copied_keys = {"min_new_tokens", "max_new_tokens", "do_sample", "num_beams", "repetition_penalty"}
    if options.do_sample:
        copied_keys |= {"temperature", "top_k", "top_p"}
    return GenerationConfig(
        **options.model_dump(include=copied_keys),
        max_time=options.max_time or None,
        use_cache=True,
        bos_token_id=template.tokenizer.bos_token_id,
        eos_token_id=template.stop_tokens,
        pad_token_id=template.tokenizer.pad_token_id,
    )


class StopStrings(StoppingCriteria):
    """Ends each row on its own once it has generated a stop string, however that string was tokenized."""

    def __init__(self, template: Template, strings: Sequence[str], prompt_width: int) -> None:
        self.strings = [string for string in (*strings, *template.stop_strings) if string]
        self._tokenizer = template.tokenizer
        self._stop_tokens = set(template.stop_tokens)
        self._prompt_width = prompt_width
        # A token is a byte or more, so this many tokens hold any stop string.
        self._tail_length = max((len(string.encode()) for string in self.strings), default=0) + 1

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def __call__(self, input_ids: torch.Tensor, scores: object, **options: object) -> torch.Tensor:
        """Tell for each row whether its newest tokens hold a stop string."""
        generated = input_ids[:, self._prompt_width :]
        tails = [self._decode(tokens) for tokens in generated[:, -self._tail_length :].tolist()]
        has_stopped = [any(string in tail for string in self.strings) for tail in tails]
        return torch.tensor(has_stopped, device=input_ids.device)

    def answer_text(self, row: list[int]) -> str:
        """Return the text that follows the prompt in a finished row, up to its first stop token or stop string."""
        generated = row[self._prompt_width :]
        text = self._decode(list(itertools.takewhile(lambda token: token not in self._stop_tokens, generated)))
        end = min((text.index(string) for string in self.strings if string in text), default=len(text))
        return text[:end].strip()


def generate(
    model: PreTrainedModel, template: Template, prompts: Sequence[list[int]], stop: Sequence[str], synced: bool = False
) -> list[str]:
    """Return the answers to one batch of prompts.

    With `synced`, a worker that has finished keeps making forward passes, which the other workers' shards depend on.
    """
    width = max(map(len, prompts))
    pad_token = template.tokenizer.pad_token_id
    padded = [[pad_token] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    stops = StopStrings(template, stop, prompt_width=width)
    rows = model.generate(
        input_ids=torch.tensor(padded, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        stopping_criteria=StoppingCriteriaList([stops] if stops.strings else []),
        synced_gpus=synced,
    )
    return [stops.answer_text(row) for row in rows.tolist()]


def predict(
    trainer: EvaluationContext, template: Template, prompts: Sequence[list[int]], stop: Sequence[str]
) -> list[str]:
    """Return an answer to every prompt. The workers share the work, and each of them gets all the answers."""
    options = trainer.options
    workers = trainer.trial.world_size
    batch_size = options.eval_size(workers)
    shortest_first = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    this_workers_share = shortest_first[trainer.trial.rank :: workers]
    largest_share = math.ceil(len(prompts) / workers)
    synced = workers > 1 and options.strategy != "ddp"
    # Each new token is a new shape, which would compile again.
    without_compiling = torch.compiler.set_stance("force_eager") if options.compile else contextlib.nullcontext()
    answers: dict[int, str] = {}
    with trainer.strategy.autocast(), without_compiling:
        for start in range(0, largest_share, batch_size):
            indices = this_workers_share[start : start + batch_size]
            # A worker that has run out of prompts answers the shortest one and discards the result, so that all
            # workers call `generate` equally often.
            batch = [prompts[index] for index in indices or shortest_first[:1]]
            texts = generate(trainer.model, template, batch, stop, synced)
            answers.update(zip(indices, texts, strict=False))
    for workers_answers in trainer.peers.gather(answers):
        answers.update(workers_answers)
    return [answers[index] for index in range(len(prompts))]
