"""Generates the final answer of each validation example."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from orchestrator.recipes.chat.sections import Generation
from orchestrator.recipes.chat.templates import Template
from orchestrator.training.trainer import Trainer


def settings(options: Generation, template: Template) -> GenerationConfig:
    """Nothing is inherited from the model's own settings, which often turn sampling on."""
    sampling = {"temperature", "top_k", "top_p"} if options.do_sample else set()
    plain = {"min_new_tokens", "max_new_tokens", "do_sample", "num_beams", "repetition_penalty"}
    return GenerationConfig(
        **options.model_dump(include=plain | sampling),
        max_time=options.max_time or None,
        use_cache=True,
        bos_token_id=template.tokenizer.bos_token_id,
        eos_token_id=template.stop_tokens,
        pad_token_id=template.tokenizer.pad_token_id,
    )


class Stops(StoppingCriteria):
    """Ends each row on its own, at a string that it has generated, however that was tokenized."""

    def __init__(self, template: Template, strings: Sequence[str], prompt_width: int) -> None:
        self.tokenizer, self.tokens, self.start = template.tokenizer, set(template.stop_tokens), prompt_width
        self.strings = [text for text in (*strings, *template.stop_strings) if text]
        self._window = max((len(text.encode()) for text in self.strings), default=0) + 1  # a token is a byte or more

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        tails = map(self._decode, input_ids[:, self.start :][:, -self._window :].tolist())
        return torch.tensor([any(text in tail for text in self.strings) for tail in tails], device=input_ids.device)

    def text(self, row: list[int]) -> str:
        text = self._decode(list(itertools.takewhile(lambda token: token not in self.tokens, row[self.start :])))
        return text[: min((at for stop in self.strings if (at := text.find(stop)) >= 0), default=None)].strip()


def generate(
    model: Any, template: Template, prompts: Sequence[list[int]], stop: Sequence[str], in_step: bool = False
) -> list[str]:
    """One batch. With `in_step`, a worker that has finished keeps making the passes that shards depend on."""
    width, pad = max(map(len, prompts)), template.tokenizer.pad_token_id
    tokens = torch.tensor([[pad] * (width - len(x)) + x for x in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(x)) + [1] * len(x) for x in prompts], device=model.device)
    stops = Stops(template, stop, width)
    criteria = StoppingCriteriaList([stops] if stops.strings else [])
    rows = model.generate(input_ids=tokens, attention_mask=mask, stopping_criteria=criteria, synced_gpus=in_step)
    return [stops.text(row) for row in rows.tolist()]


def predict(trainer: Trainer, template: Template, prompts: Sequence[list[int]], stop: Sequence[str]) -> list[str]:
    """The workers share the prompts, and each gets all the answers."""
    options, rank, workers = trainer.options, trainer.trial.rank, trainer.trial.world_size
    size = options.eval_size(workers)
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    own, answers = order[rank::workers], dict[int, str]()
    in_step = workers > 1 and options.strategy != "ddp"
    # Each new token is a new shape, which would compile again.
    eager = torch.compiler.set_stance("force_eager") if options.compile else contextlib.nullcontext()
    with trainer.strategy.autocast(), eager:
        for start in range(0, math.ceil(len(order) / workers), size):
            indices = own[start : start + size]
            texts = generate(trainer.model, template, [prompts[x] for x in indices or order[:1]], stop, in_step)
            answers |= zip(indices, texts, strict=False)
    for theirs in trainer.peers.gather(answers):
        answers |= theirs
    return [answers[index] for index in range(len(prompts))]
