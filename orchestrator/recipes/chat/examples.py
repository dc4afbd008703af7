"""Collates encoded examples into batches, and applies the augmentations of training."""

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
from orchestrator.recipes.chat.turns import group_exchanges, options_of
from orchestrator.training.examples import Batch
from orchestrator.training.losses import IGNORED
from orchestrator.training.padding import Layout, width_for

# Each augmentation has its own random stream, so that turning one on does not change another.
TURNS_STREAM = 0
TOKEN_MASK_STREAM = 1
NOISE_STREAM = 2
NOISE_SEED_LIMIT = 2**62


class Conversations:
    """The examples of one split, as batches that are packed or else padded on the left.

    Besides the model's inputs, a batch has:
        labels: At each position the next token, or IGNORED.
        scored: The positions that need logits, as indices into the flattened batch.
        noise: With NEFTune, each example's seed, its start in the flattened batch, and its length.
    """

    def __init__(self, prepared: Prepared, template: Template, layout: Layout, fixed_shapes: bool = False) -> None:
        self.prepared = prepared
        self.template = template
        self.layout = layout
        self.fixed_shapes = fixed_shapes
        tokenizer = template.tokenizer
        self.pad_token = tokenizer.pad_token_id
        mask_candidates = (tokenizer.unk_token_id, tokenizer.mask_token_id, tokenizer.pad_token_id)
        self.mask_token = next(token for token in mask_candidates if token is not None)

    def __len__(self) -> int:
        return len(self.prepared)

    def batch(self, indices: Sequence[int]) -> Batch:
        """Return these examples as a batch, without augmentation."""
        return self.collate([self.prepared[index] for index in indices])

    def collate(
        self, examples: Sequence[Encoded], token_masks: Sequence[numpy.ndarray] = (), seeds: Sequence[int] = ()
    ) -> Batch:
        """Return the examples as one batch.

        Args:
            token_masks: For each example, the tokens to hide from the model and to leave without a label.
            seeds: For each example, the seed of its NEFTune noise.
        """
        lengths = numpy.array([len(example.tokens) for example in examples])
        width = width_for(int(lengths.max()), self.layout.widths)
        tokens = numpy.full((len(examples), width), self.pad_token)
        is_real = numpy.zeros(tokens.shape, bool)
        is_labelled = numpy.zeros(tokens.shape, bool)
        is_masked = numpy.zeros(tokens.shape, bool)
        for row, example in enumerate(examples):
            start = width - len(example.tokens)
            tokens[row, start:] = example.tokens
            is_real[row, start:] = True
            is_labelled[row, start:] = example.labelled
            if token_masks:
                is_masked[row, start:] = token_masks[row]
        is_target = is_labelled & ~is_masked
        labels = numpy.full_like(tokens, IGNORED)
        # A position's label is the next token. Padding gets none, so an example's first token is never predicted.
        labels[:, :-1] = numpy.where(is_real[:, :-1] & is_target[:, 1:], tokens[:, 1:], IGNORED)
        padded = {
            "input_ids": numpy.where(is_masked, self.mask_token, tokens),
            "labels": labels,
            "position_ids": (is_real.cumsum(1) - 1).clip(0),
        }

        # Packed rows have no attention mask: transformers then lets no token attend across a place where the
        # positions start again. Masked tokens need an attention mask, so they rule packing out.
        fills = {"input_ids": self.pad_token, "labels": IGNORED}
        packed = None if token_masks else self.layout.arrange(padded, is_real, fills)
        arrays = packed or {**padded, "attention_mask": is_real & ~is_masked}
        if self.fixed_shapes:  # a varying number of scored positions would compile again and again
            arrays["scored"] = numpy.arange(arrays["labels"].size)
        else:
            arrays["scored"] = numpy.flatnonzero(arrays["labels"] != IGNORED)
        if seeds:
            # `slots` holds each token's index in the flattened packed rows. Examples end in its last column.
            flat_ends = packed["slots"][:, -1] + 1 if packed else width * numpy.arange(1, len(examples) + 1)
            arrays["noise"] = numpy.stack([seeds, flat_ends - lengths, lengths], axis=1)
        return {name: torch.from_numpy(array.astype("int64")) for name, array in arrays.items()}


class Augmenter:
    """Makes the training batches, with the `augment` keys and `data.padding_quantile` applied.

    Every random choice depends only on the seed, the epoch and the example, and never on how a batch is divided.
    """

    def __init__(self, examples: Conversations, options: Augment, padding_quantile: float, seed: int) -> None:
        self.examples = examples
        self.options = options
        self.padding_quantile = padding_quantile
        self.seed = seed
        # Each step asks for its global batch twice: for the lengths, and then for the batches.
        self._cached_key: tuple[tuple[int, ...], int] | None = None
        self._cached_examples: dict[int, Encoded] = {}

    def _generator(self, stream: int, epoch: int, index: int) -> numpy.random.Generator:
        return numpy.random.default_rng([self.seed, epoch, index, stream])

    def example(self, epoch: int, index: int) -> Encoded:
        """Return an example with `augment.skip_parent` and `augment.random_parent` applied.

        An exchange is a prompt with all that answers it. Each exchange before the last may be dropped. The last
        exchange of a random row may then replace the first that is left, or be put in front if none is. If the template
        refuses the result, the example is returned unchanged.
        """
        options = self.options
        prepared = self.examples.prepared
        if not options.skip_parent and not options.random_parent:
            return prepared[index]
        generator = self._generator(TURNS_STREAM, epoch, index)
        uses_random_parent = generator.random() < options.random_parent
        random_row = generator.integers(len(prepared.text.rows))

        original_turns = prepared.text.example(index).turns
        *original_history, last_exchange = group_exchanges(original_turns)
        history = [exchange for exchange in original_history if generator.random() >= options.skip_parent]
        if uses_random_parent:
            history[:1] = group_exchanges(prepared.text.rows[random_row].turns)[-1:]
        if history != original_history:
            turns = [*itertools.chain.from_iterable(history), *last_exchange]
            turns[-1].options = options_of([*turns, *original_turns])
            with contextlib.suppress(Invalid):  # the template may refuse the random row, or the new order
                return self.examples.template.encode(original_turns[0].system, turns)
        return prepared[index]

    def global_batch(self, indices: Sequence[int], epoch: int) -> dict[int, Encoded]:
        """Return the augmented examples of a global batch by index, cut to the padding quantile of their lengths."""
        key = (tuple(indices), epoch)
        if key != self._cached_key:
            examples = {index: self.example(epoch, index) for index in indices}
            if 0 < self.padding_quantile < 1:
                lengths = [len(example.tokens) for example in examples.values()]
                limit = math.ceil(numpy.quantile(lengths, self.padding_quantile))
                examples = {index: example.keep_last(limit) for index, example in examples.items()}
            self._cached_key = key
            self._cached_examples = examples
        return self._cached_examples

    def batches(self, micro_batches: Sequence[Sequence[int]], global_batch: Sequence[int], epoch: int) -> list[Batch]:
        """Return a batch for each list of indices in `micro_batches`, all of which are part of `global_batch`."""
        examples = self.global_batch(global_batch, epoch)
        return [self._collate(indices, [examples[index] for index in indices], epoch) for indices in micro_batches]

    def _collate(self, indices: Sequence[int], examples: list[Encoded], epoch: int) -> Batch:
        """Collate the examples, with random token masks and noise seeds where the options ask for them."""
        token_masks: list[numpy.ndarray] = []
        seeds: list[int] = []
        for index, example in zip(indices, examples, strict=True):
            if self.options.token_mask:
                draws = self._generator(TOKEN_MASK_STREAM, epoch, index).random(len(example.tokens))
                # The draws count from the end, so that cutting an example's start leaves the rest masked alike.
                token_masks.append(draws[::-1] < self.options.token_mask)
            if self.options.neftune_alpha:
                seeds.append(int(self._generator(NOISE_STREAM, epoch, index).integers(NOISE_SEED_LIMIT)))
        return self.examples.collate(examples, token_masks, seeds)
