"""Collates encoded examples into batches, and applies the augmentations of training."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence

import numpy
import torch

from orchestrator.data.faults import Invalid
from orchestrator.recipes.chat.prepared import Prepared
from orchestrator.recipes.chat.sections import Augment
from orchestrator.recipes.chat.templates import Encoded, Template
from orchestrator.recipes.chat.turns import Turn, group_exchanges, options_of
from orchestrator.training.examples import Batch, by_example
from orchestrator.training.losses import IGNORED, scored_positions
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
        weights: In training, the weight of each of those positions' losses.
        offsets, lengths: If it is packed, the offsets between its examples, and on the host their lengths.
        noise: With NEFTune, on the host, each example's seed, its start in the flattened batch, and its length.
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

        # Masked tokens need an attention mask, so they rule packing out.
        packed = None if token_masks else self.layout.arrange(padded, is_real, fills={})
        arrays = packed or {**padded, "attention_mask": is_real & ~is_masked}
        arrays["scored"] = scored_positions(arrays["labels"], self.fixed_shapes)
        on_host = {}
        if packed:
            arrays["offsets"] = numpy.concatenate([[0], lengths.cumsum()])
            on_host["lengths"] = lengths
        if seeds:
            flat_ends = lengths.cumsum() if packed else width * numpy.arange(1, len(examples) + 1)
            on_host["noise"] = numpy.stack([seeds, flat_ends - lengths, lengths], axis=1)
        return {name: torch.from_numpy(array.astype("int64")) for name, array in arrays.items()} | on_host


def loss_weights(batch: Batch, by_sample: bool) -> torch.Tensor:
    """Return the weight of each scored position's loss: 1, or `by_sample` one over its example's number of labels."""
    if not by_sample:
        return torch.ones(len(batch["scored"]))
    labels = batch["labels"]
    label_counts = by_example(labels != IGNORED, batch).sum(1).clamp(min=1)
    owners = batch["owners"] if "owners" in batch else torch.arange(len(labels))[:, None].expand_as(labels)
    return 1 / label_counts[owners.flatten()[batch["scored"]]]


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

    def example(self, epoch: int, index: int, max_length: int | None = None) -> Encoded:
        """Return an augmented example, with at most `max_length` tokens if that is given.

        If the template refuses the augmented conversation, the example keeps its own turns.
        """
        prepared = self.examples.prepared
        changes_turns = self.options.skip_parent or self.options.random_parent
        if not changes_turns and max_length is None:
            return prepared[index]
        turns = prepared.text.example(index).turns
        encode = functools.partial(
            self.examples.template.encode, turns[0].system, max_length=max_length or prepared.max_length
        )
        changed_turns = self._changed_turns(turns, epoch, index) if changes_turns else None
        if changed_turns:
            with contextlib.suppress(Invalid):  # the template may refuse the random row, or the new order
                return encode(changed_turns)
        return encode(turns) if max_length else prepared[index]

    def _changed_turns(self, original_turns: list[Turn], epoch: int, index: int) -> list[Turn] | None:
        """Return the turns with `augment.skip_parent` and `augment.random_parent` applied, or None if none changes.

        An exchange is a prompt with all that answers it. Each exchange before the last may be dropped. The last
        exchange of a random row may then replace the first that is left, or be put in front if none is.
        """
        options = self.options
        prepared = self.examples.prepared
        generator = self._generator(TURNS_STREAM, epoch, index)
        uses_random_parent = generator.random() < options.random_parent
        random_row = generator.integers(len(prepared.text.rows))

        *original_history, last_exchange = group_exchanges(original_turns)
        history = [exchange for exchange in original_history if generator.random() >= options.skip_parent]
        if uses_random_parent:
            history[:1] = group_exchanges(prepared.text.rows[random_row].turns)[-1:]
        if history == original_history:
            return None
        turns = [*itertools.chain.from_iterable(history), *last_exchange]
        turns[-1].options = options_of([*turns, *original_turns])
        return turns

    def global_batch(self, indices: Sequence[int], epoch: int) -> dict[int, Encoded]:
        """Return the augmented examples of a global batch by index, cut to the padding quantile of their lengths."""
        key = (tuple(indices), epoch)
        if key != self._cached_key:
            examples = {index: self.example(epoch, index) for index in indices}
            if 0 < self.padding_quantile < 1:
                lengths = [len(example.tokens) for example in examples.values()]
                limit = math.ceil(numpy.quantile(lengths, self.padding_quantile))
                too_long = [index for index, example in examples.items() if len(example.tokens) > limit]
                examples |= {index: self.example(epoch, index, limit) for index in too_long}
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
