"""Encoded examples to batches, with the augmentations of training."""

import functools
import math
from collections.abc import Sequence

import numpy
import torch

from orchestrator.recipes.chat.prepared import Prepared
from orchestrator.recipes.chat.sections import Augment
from orchestrator.recipes.chat.templates import Encoded, Template
from orchestrator.training.task import IGNORED, Batch

TURNS, TOKENS, NOISE = range(3)  # each augmentation has its own stream, so that one does not shift another


class Conversations:
    """Batches are padded on the left. `labels[t]` is the token after `input_ids[t]`."""

    def __init__(self, prepared: Prepared, template: Template, width: int | None, fixed_shapes: bool) -> None:
        """`width` pads every batch alike."""
        self.prepared, self.template, self.width, self.fixed_shapes = prepared, template, width, fixed_shapes
        tokenizer = template.tokenizer
        self.pad = tokenizer.pad_token_id
        self.blank = next(x for x in (tokenizer.unk_token_id, tokenizer.mask_token_id, self.pad) if x is not None)

    def __len__(self) -> int:
        return len(self.prepared)

    def batch(self, indices: Sequence[int]) -> Batch:
        return self.collate([self.prepared[index] for index in indices])

    def collate(self, examples: Sequence[Encoded], hidden: Sequence[numpy.ndarray] = ()) -> Batch:
        """`hidden` marks each example's masked tokens."""
        width = self.width or max(len(example.tokens) for example in examples)
        tokens = numpy.full((len(examples), width), self.pad)
        real, labelled, masked = numpy.zeros((3, *tokens.shape), bool)
        for row, example in enumerate(examples):
            own = row, slice(width - len(example.tokens), width)
            tokens[own], labelled[own], real[own] = example.tokens, example.labelled, True
            masked[own] = hidden[row] if hidden else False
        labels = numpy.full_like(tokens, IGNORED)
        labels[:, :-1] = numpy.where(real[:, :-1] & (labelled & ~masked)[:, 1:], tokens[:, 1:], IGNORED)
        arrays = {
            "input_ids": numpy.where(masked, self.blank, tokens),
            "attention_mask": real & ~masked,
            "position_ids": (real.cumsum(1) - 1).clip(0),
            "labels": labels,
            # The flat positions that need logits. Their number varies, which would compile again and again.
            "scored": numpy.flatnonzero((labels != IGNORED) | self.fixed_shapes),
        }
        return {name: torch.from_numpy(array.astype("int64")) for name, array in arrays.items()}


class Augmenter:
    """Every choice depends only on the seed, the epoch and the example, never on how a batch is divided."""

    def __init__(self, examples: Conversations, options: Augment, quantile: float, seed: int) -> None:
        self.examples, self.options, self.quantile, self.seed = examples, options, quantile, seed

    def _generator(self, stream: int, epoch: int, index: int) -> numpy.random.Generator:
        return numpy.random.default_rng([self.seed, epoch, index, stream])

    @functools.cached_property
    def _rows(self) -> list[int]:
        return [at for at, turn in enumerate(self.examples.prepared.text.turns) if turn.cells is not None]

    def example(self, epoch: int, index: int) -> Encoded:
        options, prepared = self.options, self.examples.prepared
        if not (options.skip_parent or options.random_parent):
            return prepared[index]
        generator, chain = self._generator(TURNS, epoch, index), prepared.text.chain(index)
        replace, stranger = generator.random() < options.random_parent, generator.integers(len(self._rows))
        earlier = [turn for turn in chain[:-1] if generator.random() >= options.skip_parent]
        if replace:
            earlier[:1] = [prepared.text.turns[self._rows[stranger]]]
        if earlier == chain[:-1]:
            return prepared[index]
        return self.examples.template.encode(chain[0].system, [*earlier, chain[-1]])

    def batches(self, parts: Sequence[Sequence[int]], whole: Sequence[int], epoch: int) -> list[Batch]:
        example = functools.cache(functools.partial(self.example, epoch))
        limit = self.examples.template.data.max_length
        if 0 < self.quantile < 1:
            limit = math.ceil(numpy.quantile([len(example(index).tokens) for index in whole], self.quantile))
        return [self._batch(part, [example(index).last(limit) for index in part], epoch) for part in parts]

    def _batch(self, indices: Sequence[int], examples: list[Encoded], epoch: int) -> Batch:
        chance = self.options.token_mask
        hidden = [
            self._generator(TOKENS, epoch, index).random(len(example.tokens))[::-1] < chance
            for index, example in zip(indices, examples, strict=True)
            if chance
        ]
        batch = self.examples.collate(examples, hidden)
        if self.options.neftune_alpha:
            seeds = [int(self._generator(NOISE, epoch, index).integers(2**62)) for index in indices]
            batch["noise"] = torch.tensor([[seed, len(x.tokens)] for seed, x in zip(seeds, examples, strict=True)])
        return batch
