"""Encoded examples to batches, with the augmentations of training."""

import contextlib
import itertools
import math
from collections.abc import Sequence

import numpy
import torch

from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat.prepared import Prepared
from orchestrator.recipes.chat.sections import Augment
from orchestrator.recipes.chat.templates import Encoded, Template
from orchestrator.recipes.chat.turns import exchanges, options_of
from orchestrator.training.padding import Layout, width_for
from orchestrator.training.task import IGNORED, Batch

TURNS, TOKENS, NOISE = range(3)  # each augmentation has its own stream, so that one does not shift another


class Conversations:
    """Batches are packed, or padded on the left. `labels[t]` is the token after `input_ids[t]`."""

    def __init__(self, prepared: Prepared, template: Template, layout: Layout, fixed_shapes: bool = False) -> None:
        self.prepared, self.template, self.layout, self.fixed_shapes = prepared, template, layout, fixed_shapes
        tokenizer = template.tokenizer
        self.pad = tokenizer.pad_token_id
        self.blank = next(x for x in (tokenizer.unk_token_id, tokenizer.mask_token_id, self.pad) if x is not None)

    def __len__(self) -> int:
        return len(self.prepared)

    def batch(self, indices: Sequence[int]) -> Batch:
        return self.collate([self.prepared[index] for index in indices])

    def collate(
        self, examples: Sequence[Encoded], hidden: Sequence[numpy.ndarray] = (), seeds: Sequence[int] = ()
    ) -> Batch:
        """`hidden` marks each example's masked tokens, and `seeds` are those of its noise."""
        lengths = numpy.array([len(example.tokens) for example in examples])
        width = width_for(int(lengths.max()), self.layout.widths)
        tokens = numpy.full((len(examples), width), self.pad)
        real, labelled, masked = numpy.zeros((3, *tokens.shape), bool)
        for row, example in enumerate(examples):
            own = row, slice(width - len(example.tokens), width)
            tokens[own], labelled[own], real[own] = example.tokens, example.labelled, True
            masked[own] = hidden[row] if hidden else False
        labels = numpy.full_like(tokens, IGNORED)
        labels[:, :-1] = numpy.where(real[:, :-1] & (labelled & ~masked)[:, 1:], tokens[:, 1:], IGNORED)
        arrays = {"input_ids": numpy.where(masked, self.blank, tokens), "labels": labels}
        arrays["position_ids"] = (real.cumsum(1) - 1).clip(0)
        # Without a mask, transformers lets no token attend across a place where the positions start again.
        packed = None if hidden else self.layout.arrange(arrays, real, {"input_ids": self.pad, "labels": IGNORED})
        arrays = packed or arrays | {"attention_mask": real & ~masked}
        # The flat positions that need logits. Their number varies, which would compile again and again.
        arrays["scored"] = numpy.flatnonzero((arrays["labels"] != IGNORED) | self.fixed_shapes)
        if seeds:
            ends = packed["slots"][:, -1] + 1 if packed else width * numpy.arange(1, len(examples) + 1)
            arrays["noise"] = numpy.stack([seeds, ends - lengths, lengths], axis=1)
        return {name: torch.from_numpy(array.astype("int64")) for name, array in arrays.items()}


class Augmenter:
    """Every choice depends only on the seed, the epoch and the example, never on how a batch is divided."""

    def __init__(self, examples: Conversations, options: Augment, quantile: float, seed: int) -> None:
        self.examples, self.options, self.quantile, self.seed = examples, options, quantile, seed
        self._last: tuple[object, dict[int, Encoded]] = None, {}

    def _generator(self, stream: int, epoch: int, index: int) -> numpy.random.Generator:
        return numpy.random.default_rng([self.seed, epoch, index, stream])

    def example(self, epoch: int, index: int) -> Encoded:
        options, prepared, template = self.options, self.examples.prepared, self.examples.template
        if not (options.skip_parent or options.random_parent):
            return prepared[index]
        generator, chain = self._generator(TURNS, epoch, index), prepared.text.example(index).turns
        replace, stranger = generator.random() < options.random_parent, generator.integers(len(prepared.text.rows))
        *before, last = exchanges(chain)
        earlier = [exchange for exchange in before if generator.random() >= options.skip_parent]
        if replace:
            earlier[:1] = exchanges(prepared.text.rows[stranger].turns)[-1:]
        if earlier != before:
            turns = [*itertools.chain(*earlier), *last]
            turns[-1].options = options_of([*turns, *chain])
            with contextlib.suppress(Invalid):  # the template may refuse the stranger, or the new order
                return template.encode(chain[0].system, turns)
        return prepared[index]

    def whole_batch(self, whole: Sequence[int], epoch: int) -> dict[int, Encoded]:
        """Each example of a global batch, cut as training takes it."""
        if self._last[0] != (key := (tuple(whole), epoch)):
            examples = {index: self.example(epoch, index) for index in whole}
            if 0 < self.quantile < 1:
                limit = math.ceil(numpy.quantile([len(x.tokens) for x in examples.values()], self.quantile))
                examples = {index: example.last(limit) for index, example in examples.items()}
            self._last = key, examples
        return self._last[1]

    def batches(self, parts: Sequence[Sequence[int]], whole: Sequence[int], epoch: int) -> list[Batch]:
        examples = self.whole_batch(whole, epoch)
        return [self._batch(part, [examples[index] for index in part], epoch) for part in parts]

    def _batch(self, indices: Sequence[int], examples: list[Encoded], epoch: int) -> Batch:
        chance, alpha = self.options.token_mask, self.options.neftune_alpha
        hidden = [
            self._generator(TOKENS, epoch, index).random(len(example.tokens))[::-1] < chance
            for index, example in zip(indices, examples, strict=True)
            if chance
        ]
        seeds = [int(self._generator(NOISE, epoch, index).integers(2**62)) for index in indices if alpha]
        return self.examples.collate(examples, hidden, seeds)
