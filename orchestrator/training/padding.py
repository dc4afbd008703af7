"""Arranges a step's examples so that little of the work is padding. Which examples a step has never changes.

A pass is one forward and backward run over one micro-batch, and its width is the number of tokens in each row. To pack
is to put several examples into one row. Costs are given in tokens: as the number that take as long to compute.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy

from orchestrator.training.devices import Device
from orchestrator.training.packing import Packing, batch_cost, cheapest_packing
from orchestrator.training.sections.train import Train

if TYPE_CHECKING:
    from transformers import PretrainedConfig

Arrays = dict[str, numpy.ndarray]

MAX_HALVINGS = 3  # of the length limit, to give the fixed widths
MIN_FIXED_WIDTH = 32
WIDTH_ALIGNMENT = 8
BLOCK_LAUNCH_SECONDS = 0.0015  # that Python takes to start the work of one block, forward and backward
GATHER_COST_TOKENS = 1024  # what gathering a sharded model's weights for a pass is taken to cost
NO_OWNER = -1  # marks padding in a packed batch's `owners`


def fixed_widths(limit: int) -> tuple[int, ...]:
    """Return a few widths to pad to, in rising order, for a compiler that compiles each shape anew.

    They are about an eighth, a quarter and a half of `limit`, unless those are very small, and `limit` itself.
    """
    halves = {
        WIDTH_ALIGNMENT * math.ceil(limit / 2**halvings / WIDTH_ALIGNMENT) for halvings in range(1, MAX_HALVINGS + 1)
    }
    return (*sorted(width for width in halves if MIN_FIXED_WIDTH <= width < limit), limit)


def width_for(longest: int, widths: Sequence[int]) -> int:
    """Return the smallest of these widths that holds the longest example, or else that example's own length."""
    return min((width for width in widths if width >= longest), default=longest)


@dataclass(frozen=True)
class Layout:
    """The rules by which examples of different lengths are grouped into passes, and padded or packed.

    Attributes:
        packs: Whether several examples may share a row.
        one_row: Whether all examples of a pass then share one row, since attention does no work between them.
        widths: The only widths that a pass may have. If there are none, it may have any.
        pass_cost: What one more pass costs, in tokens. If that is infinite, a step has as few passes as possible.
        hidden_size: The model's width, by which attention is weighed against the rest of the work.
        max_width: The most tokens that each of several packed rows may hold.
        max_tokens: The most tokens that a pass of several examples may have, with its padding.
    """

    packs: bool = False
    widths: tuple[int, ...] = ()
    pass_cost: float = math.inf
    hidden_size: int = 1024
    max_width: int = 0
    one_row: bool = False
    max_tokens: float = math.inf

    @classmethod
    def choose(
        cls, shape: "PretrainedConfig", separable: bool, limit: int, fixed: Sequence[int], train: Train, device: Device
    ) -> "Layout":
        """Return the layout that suits a model and its device.

        Args:
            shape: The model's config.
            separable: Whether the model can keep the examples in one row apart.
            limit: The most tokens in an example.
            fixed: The widths that the spec asks to pad to, if any.
        """
        if fixed:
            return cls(widths=tuple(fixed))
        if train.compile or device.fixed_shapes:
            return cls(widths=fixed_widths(limit))
        if train.strategy == "pipeline":  # its stages were balanced for passes of one size
            return cls()

        # Each pass reads all weights, starts each block, and gathers the weights if they are sharded.
        hidden_size = getattr(shape, "hidden_size", None) or cls.hidden_size
        block_flops_per_token = 6 * 12 * hidden_size**2  # 6 for each weight, of which a block has 12 hidden²
        launch_cost = BLOCK_LAUNCH_SECONDS * device.typical_flops / block_flops_per_token
        gather_cost = GATHER_COST_TOKENS if train.sharded else 0
        return cls(
            packs=separable,
            pass_cost=device.weight_read_tokens + launch_cost + gather_cost,
            hidden_size=hidden_size,
            max_width=getattr(shape, "max_position_embeddings", None) or limit,
        )

    def passes(self, lengths: Sequence[int], workers: int, max_examples: int) -> list[list[int]]:
        """Group a global batch's examples into passes of similar length, and return each as indices into `lengths`.

        Each list holds one pass of all workers together. A worker takes `indices[rank::workers]` from it, which is at
        most `max_examples`. Short examples are cheapest packed into as few passes as possible. Long ones are often
        cheaper in passes of their own, where attention has less to mask. Both divisions are tried.
        """
        longest_first = numpy.argsort(lengths, kind="stable")[::-1]
        # Examples are dealt out like cards. Rank 0 gets the longest of every round, so its examples decide the cost.
        rank_0_lengths = numpy.asarray(lengths)[longest_first[::workers]]
        cuts = _cuts_for_fewest_passes(rank_0_lengths, max_examples)
        extra_passes_may_pay = math.isfinite(self.pass_cost)
        if extra_passes_may_pay:
            cuts_by_length = _cuts_for_least_padding(rank_0_lengths, max_examples, self.pass_cost)
            # That search counts only padded tokens. `_cost` also knows of packing and attention, so it decides.
            if self._cost(rank_0_lengths, cuts_by_length) < self._cost(rank_0_lengths, cuts):
                cuts = cuts_by_length
        cuts = self._with_cuts_for_memory(rank_0_lengths, cuts)
        # The cuts count rank 0's examples, each of which stands for one round of `workers` examples.
        return [longest_first[start * workers : stop * workers].tolist() for start, stop in itertools.pairwise(cuts)]

    def _with_cuts_for_memory(self, lengths: numpy.ndarray, cuts: list[int]) -> list[int]:
        """Return the cuts with further ones, so that no pass of several examples has more than `max_tokens`."""
        if math.isinf(self.max_tokens):
            return cuts
        all_cuts = [0]
        for end in range(1, len(lengths) + 1):
            with_next_example = lengths[all_cuts[-1] : end + 1]
            if end in cuts or self._tokens(with_next_example) > self.max_tokens:
                all_cuts.append(end)
        return all_cuts

    def _tokens(self, lengths: numpy.ndarray) -> int:
        """Return at least the number of tokens, with padding, in a pass of examples of these lengths."""
        if self.packs and self.one_row:
            return int(lengths.sum())
        return len(lengths) * width_for(int(lengths.max()), self.widths)

    def _cost(self, lengths: numpy.ndarray, cuts: list[int]) -> float:
        """Return the work, in tokens, of these examples when `cuts`, from 0 to the end, bound the passes."""
        return sum(self._work(lengths[start:stop]) + self.pass_cost for start, stop in itertools.pairwise(cuts))

    def _work(self, lengths: numpy.ndarray) -> float:
        """Return the work, in tokens, for examples of these lengths in one padded or packed batch."""
        if not self.packs:
            return batch_cost(len(lengths), lengths.max(), self.hidden_size)
        if self.one_row:
            return sum(batch_cost(1, length, self.hidden_size) for length in lengths.tolist())
        packing = cheapest_packing(lengths, self.max_width, self.hidden_size)
        return batch_cost(packing.rows, packing.width, self.hidden_size)

    def arrange(self, padded: Arrays, real: numpy.ndarray, fills: Mapping[str, int]) -> Arrays | None:
        """Pack the real tokens of a padded batch into fewer rows, or return None if that does not pay.

        The result has two further arrays. `slots` has the padded shape, and holds each token's index in the flattened
        packed rows, or their size for padding. `owners` has the packed shape, and holds each token's example.

        Args:
            padded: The batch's arrays by name, with one row for each example.
            real: A mask of the same shape, which is false for padding.
            fills: The value that pads each packed array, by name. It is 0 by default.
        """
        if not self.packs:
            return None
        lengths = real.sum(1)
        if self.one_row:
            packing = Packing(starts=(lengths.cumsum() - lengths).tolist(), rows=1, width=int(lengths.sum()))
        else:
            packing = cheapest_packing(lengths, self.max_width, self.hidden_size)
            if packing.rows == len(lengths):
                return None
        size = packing.rows * packing.width
        offsets_in_example = real.cumsum(1) - 1
        slots = numpy.where(real, numpy.asarray(packing.starts)[:, None] + offsets_in_example, size)
        owners = numpy.broadcast_to(numpy.arange(len(real))[:, None], real.shape)
        fills = {**fills, "owners": NO_OWNER}

        packed = {"slots": slots}
        for name, values in (padded | {"owners": owners}).items():
            flat = numpy.full(size, fills.get(name, 0))
            flat[slots[real]] = values[real]
            packed[name] = flat.reshape(packing.rows, packing.width)
        return packed


def _cuts_for_fewest_passes(lengths: numpy.ndarray, max_examples: int) -> list[int]:
    """Return the boundaries, from 0 to the end, that divide examples evenly into as few passes as possible."""
    groups = numpy.array_split(lengths, math.ceil(len(lengths) / max_examples))
    return [0, *itertools.accumulate(len(group) for group in groups)]


def _cuts_for_least_padding(lengths: numpy.ndarray, max_examples: int, pass_cost: float) -> list[int]:
    """Return the boundaries, from 0 to the end, that divide examples into passes with the least padding and overhead.

    The lengths must be in falling order, so that a pass is as wide as its first example. This is dynamic programming.
    """
    best_cost = numpy.zeros(len(lengths) + 1)  # for the first n examples
    last_pass_start = [0]  # in the best division of the first n examples
    for stop in range(1, len(lengths) + 1):
        starts = numpy.arange(max(stop - max_examples, 0), stop)
        costs = best_cost[starts] + lengths[starts] * (stop - starts) + pass_cost
        best_cost[stop] = costs.min()
        last_pass_start.append(int(starts[costs.argmin()]))
    cuts = [len(lengths)]
    while cuts[0] > 0:
        cuts.insert(0, last_pass_start[cuts[0]])
    return cuts
