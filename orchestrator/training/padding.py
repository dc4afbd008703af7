"""Lays a step's examples out so that little of the work is padding. The step's batch itself never changes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from orchestrator.training.config import Train
from orchestrator.training.devices import Device

Arrays = dict[str, numpy.ndarray]
FIXED_WIDTHS = 4
NARROWEST = 32
LAUNCH_SECONDS = 0.0015  # that Python takes to start the work of one block, forward and backward


def fixed_widths(limit: int) -> tuple[int, ...]:
    """For a compiler, to which each shape is new: the limit and its halves."""
    halves = {8 * math.ceil(limit / 2**step / 8) for step in range(1, FIXED_WIDTHS)}
    return (*sorted(width for width in halves if NARROWEST <= width < limit), limit)


def width_for(longest: int, widths: Sequence[int]) -> int:
    return min((width for width in widths if width >= longest), default=longest)


@dataclass(frozen=True)
class Layout:
    packs: bool = False  # whether examples share rows
    widths: tuple[int, ...] = ()  # the only ones that a pass may have. Empty for any
    pass_tokens: float = math.inf  # what one more pass costs, in tokens. Infinite for as few passes as can be
    hidden: int = 1024  # the model's width, by which attention weighs against the rest
    widest: int = 0  # the most tokens that a packed row may hold

    @classmethod
    def choose(
        cls, shape: Any, separable: bool, limit: int, fixed: Sequence[int], train: Train, device: Device
    ) -> "Layout":
        """`shape` is the model's config. `separable` says that it can keep the examples in one row apart."""
        hidden = getattr(shape, "hidden_size", None) or cls.hidden
        if fixed or train.compile or device.fixed_shapes:
            return cls(widths=tuple(fixed) or fixed_widths(limit))
        if train.strategy == "pipeline":  # its stages were balanced for passes of one size
            return cls()
        # Each pass reads all weights, starts each block, and gathers sharded weights. A block has 12 hidden² of them.
        starting = LAUNCH_SECONDS * device.usual_flops / (6 * 12 * hidden**2)
        widest = getattr(shape, "max_position_embeddings", None) or limit
        return cls(separable, (), device.weight_tokens + starting + 1024 * train.sharded, hidden, widest)

    def passes(self, lengths: Sequence[int], workers: int, most: int) -> list[list[int]]:
        """Groups of like length, as places in `lengths`. The workers share each, and none takes over `most`.

        Short examples are cheapest packed into as few passes as can be. Long ones often are in passes of their own,
        where attention has less to mask.
        """
        order = numpy.argsort(lengths, kind="stable")[::-1]
        rounds = numpy.asarray(lengths)[order[::workers]]  # the longest of each example that the workers take together
        cuts = numpy.cumsum([0, *map(len, numpy.array_split(rounds, math.ceil(len(rounds) / most)))]).tolist()
        if math.isfinite(self.pass_tokens):
            cuts = min(cuts, _cheapest_cuts(rounds, most, self.pass_tokens), key=lambda own: self._cost(rounds, own))
        return [order[start * workers : stop * workers].tolist() for start, stop in itertools.pairwise(cuts)]

    def _cost(self, lengths: numpy.ndarray, cuts: list[int]) -> float:
        groups = numpy.split(lengths, cuts[1:-1])
        shapes = (_packed(x, self.widest, self.hidden)[1:] if self.packs else (len(x), x.max()) for x in groups)
        return sum(_work(rows, width, self.hidden) + self.pass_tokens for rows, width in shapes)

    def arrange(self, padded: Arrays, real: numpy.ndarray, fills: Mapping[str, int]) -> Arrays | None:
        """The padded rows' real tokens in fewer rows, where that pays.

        `slots` then has the padded shape, and holds each token's flat place, or the size for padding. `owners` holds
        each place's example.
        """
        lengths = real.sum(1)
        starts, rows, width = _packed(lengths, self.widest, self.hidden) if self.packs else ((), len(lengths), 0)
        if rows == len(lengths):
            return None
        slots = numpy.where(real, numpy.asarray(starts)[:, None] + real.cumsum(1) - 1, rows * width)
        padded = padded | {"owners": numpy.broadcast_to(numpy.arange(len(real))[:, None], real.shape)}
        packed = {"slots": slots}
        for name, values in padded.items():
            flat = numpy.full(rows * width, -1 if name == "owners" else fills.get(name, 0))
            flat[slots[real]] = values[real]
            packed[name] = flat.reshape(rows, width)
        return packed


def _work(rows: int, width: int, hidden: int) -> float:
    """In tokens. Attention costs by a row's whole width, whatever it masks."""
    return rows * width * (1 + width / (3 * hidden))


def _cheapest_cuts(lengths: numpy.ndarray, most: int, pass_tokens: float) -> list[int]:
    """Of falling lengths, so that a group is as wide as its first."""
    costs, firsts = numpy.zeros(len(lengths) + 1), [0]
    for stop in range(1, len(lengths) + 1):
        starts = numpy.arange(max(stop - most, 0), stop)
        options = costs[starts] + lengths[starts] * (stop - starts) + pass_tokens
        costs[stop] = options.min()
        firsts.append(int(starts[options.argmin()]))
    cuts = [len(lengths)]
    while cuts[0]:
        cuts.insert(0, firsts[cuts[0]])
    return cuts


def _packed(lengths: numpy.ndarray, widest: int, hidden: int) -> tuple[list[int], int, int]:
    """Each example's flat start, the rows and their width."""
    longest, total = int(lengths.max()), int(lengths.sum())
    order = numpy.argsort(-lengths, kind="stable").tolist()

    best = [at * longest for at in range(len(lengths))], len(lengths), longest
    # The first try keeps the width, and the others spread the tokens evenly over fewer rows.
    counts = {max(round(total / longest / stretch), 1) for stretch in (1, 1.15, 1.3, 1.6, 2)}
    for room in sorted({longest, *(max(math.ceil(total / count * 1.02), longest) for count in counts)}):
        filled, places = numpy.zeros(len(lengths), int), {}
        for at in order if room <= max(widest, longest) else ():
            row = int((filled + lengths[at] <= room).argmax())
            places[at] = row, int(filled[row])
            filled[row] += lengths[at]
        rows, width = int((filled > 0).sum()), int(filled.max())
        if places and _work(rows, width, hidden) < _work(*best[1:], hidden):
            best = [places[at][0] * width + places[at][1] for at in range(len(lengths))], rows, width
    return best
