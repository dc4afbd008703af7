"""The laws of one ladder, their predictions, and what is to be said against them."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from orchestrator.analysis.scaling import laws
from orchestrator.analysis.scaling.ladder import Ladder, Run, merged
from orchestrator.analysis.scaling.laws import Line, LossLaw, Point, PowerLaw
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_count, format_magnitude
from orchestrator.core.values import format_value

FEWEST_SIZES = 3
NEAR_BEST = 0.0025  # runs within this share of a cell's best count as its best, as in Step Law (arXiv 2503.04715)
FAR, TOO_FAR = 10, 1000  # times the ladder's largest
OFF_LINE = 2  # times the tokens that a ladder with one length for each size would have
# An interval's least half-width, and its least growth for each tenfold reach. Published ladders miss by about so much,
# however well their laws fit.
NOISE, DRIFT = 0.01, 0.025
POOR, LOOSE = 0.05, 0.2  # a held-out error, and a range of the best size's exponent
SPARSE = 10.5  # the ratio of the values on either side of the best


@dataclass(repr=False)
class Fit:
    """`to_json()` is what `sweep fit --json` prints, and its fields can be read by key."""

    ladder: Ladder
    at: tuple[float, float] | None = None  # a size and its tokens, to predict
    compute: float | None = None  # FLOPs, to find the best size for

    def __post_init__(self) -> None:
        if len(self.ladder.sizes) < FEWEST_SIZES:
            sizes = ", ".join(map(format_magnitude, self.ladder.sizes))
            raise SpecError(
                f"{self.ladder.name} has whole runs at {format_count(len(self.ladder.sizes), 'size')} ({sizes}), and a law "
                f"needs {FEWEST_SIZES} or more: two to fit, and one to check it on."
            )

    @cached_property
    def points(self) -> list[Point]:
        """Each size and length at its own best settings."""
        return [Point(*cell[0][:3]) for cell in self.ladder.cells]

    @cached_property
    def line(self) -> Line | None:
        return Line.through(self.points)

    @cached_property
    def loss(self) -> LossLaw:
        if not self.ladder.minimized or min(x.value for x in self.points) <= 0:
            raise SpecError(
                f"The loss law needs a score above zero that is minimized, which {self.ladder.score} is not. "
                "Name another with --score."
            )
        return laws.fit_loss(self.points)

    @cached_property
    def held_out_error(self) -> float:
        """The mean miss at the largest size, of a law that has not seen it, as a share of the true loss."""
        largest = self.ladder.sizes[-1]
        law = laws.fit_loss([x for x in self.points if x.size < largest])
        return _mean_miss(law, [x for x in self.points if x.size == largest])

    @cached_property
    def _redrawn(self) -> list[LossLaw]:
        return laws.redrawn(self.loss, self.points)

    def _range(self, measure: Callable[[LossLaw], float]) -> list[float]:
        """Over the laws that noise might have given, without the two most extreme."""
        found = sorted(map(measure, self._redrawn))
        return [min(found[1], measure(self.loss)), max(found[-2], measure(self.loss))]

    @cached_property
    def settings(self) -> dict[str, PowerLaw]:
        return {key: self._law_of(key) for key in self.ladder.tuned}

    def best_values(self, key: str) -> list[Point]:
        """For each cell, the middle of its best runs. A single winner would bring the noise of the grid along."""
        found = []
        for cell in self.ladder.cells:
            if values := [run.settings[key] for run in _near_best(cell) if key in run.settings]:
                if min(values) <= 0:
                    raise SpecError(
                        f"The best {key} is {format_value(min(values))} at one size, so no power law can follow it."
                    )
                found.append(Point(cell[0].size, cell[0].tokens, statistics.geometric_mean(values)))
        return found

    def _law_of(self, key: str) -> PowerLaw:
        points = self.best_values(key)
        if len({x.size for x in points}) < FEWEST_SIZES:
            raise SpecError(f"Fewer than {FEWEST_SIZES} sizes of {self.ladder.name} have one best number for {key}.")
        return laws.fit_power(points)

    def setting(self, key: str, size: float, tokens: float) -> float:
        """Whole where all its values are. It may enter a trial's id, so the machine's last digits are cut off."""
        self._check_reach(size, tokens)
        value = self.settings[key](size, tokens)
        tried = (run.settings[key] for run in self.ladder.runs if key in run.settings)
        return max(round(value), 1) if all(isinstance(x, int) for x in tried) else float(f"{value:.9g}")

    def _reach(self, size: float, tokens: float) -> tuple[float, float]:
        """How many times beyond the ladder each lies, at either end."""
        sizes, lengths, _ = zip(*self.points, strict=True)
        beyond = [max(x / max(seen), min(seen) / x, 1.0) for x, seen in ((size, sizes), (tokens, lengths))]
        return beyond[0], beyond[1]

    def _check_reach(self, size: float, tokens: float) -> None:
        if (reach := max(self._reach(size, tokens))) > TOO_FAR:
            raise SpecError(
                f"The {_place(size, tokens)} lies {reach:,.0f} times beyond {self.ladder.name}, and no law is trusted "
                f"past {TOO_FAR:,}. Add runs nearer to it."
            )

    def _off_line(self, size: float, tokens: float) -> str:
        if not self.line or 1 / OFF_LINE <= tokens / self.line.tokens(size) <= OFF_LINE:
            return ""
        return (
            f"{self.ladder.name} has one length for each size, so it cannot say what other tokens would do. At "
            f"{format_magnitude(size)} their trend gives {format_magnitude(self.line.tokens(size))} tokens, not {format_magnitude(tokens)}."
        )

    def interval(self, size: float, tokens: float) -> tuple[float, float]:
        """The held-out error, grown by how much further this reaches than that check did."""
        in_size, in_tokens = map(math.log, self._reach(size, tokens))
        checked = math.log(self.ladder.sizes[-1] / self.ladder.sizes[-2])
        held_out = self.held_out_error * max(in_size / max(checked, math.log(1.5)), 1)
        drift = math.hypot(NOISE, DRIFT * math.hypot(in_size, in_tokens) / math.log(10))
        loss, (low, high) = self.loss(size, tokens), self._range(lambda law: law(size, tokens))
        error = min(max(held_out, drift, 1 - low / loss, 1 - loss / high, _mean_miss(self.loss, self.points)), 0.99)
        return loss * (1 - error), loss / (1 - error)

    def predict(self, size: float, tokens: float) -> dict[str, Any]:
        self._check_reach(size, tokens)
        if off := self._off_line(size, tokens):
            raise SpecError(f"{off} Ask for those, or add runs of other lengths.")
        loss = {"loss": self.loss(size, tokens), "interval": list(self.interval(size, tokens))}
        settings = {key: self.setting(key, size, tokens) for key in self.ladder.tuned}
        return {"size": size, "tokens": tokens, **loss, "settings": settings}

    @property
    def balances(self) -> bool:
        """Whether the law can trade size against tokens: more of each must be seen to help."""
        law, (sizes, lengths, losses) = self.loss, zip(*self.points, strict=True)
        gains = (
            law(x, y) - law(max(sizes), max(lengths))
            for x, y in ((min(sizes), max(lengths)), (max(sizes), min(lengths)))
        )
        return not self.line and min(gains) > 0.002 * min(losses)

    def best_for(self, flops: float) -> dict[str, Any]:
        if not self.balances:
            raise SpecError(
                f"{self.ladder.name} does not show what size and what tokens each bring, so it has no best size for a "
                "budget. Run each size at several lengths."
            )
        size = self.loss.best_size(flops)
        sizes = self._range(lambda law: law.best_size(flops))
        return {"flops": flops, **self.predict(size, flops / (6 * size)), "size_interval": sizes}

    def doubts_at(self, size: float, tokens: float) -> Iterator[str]:
        if (reach := max(self._reach(size, tokens))) > FAR:
            yield f"The {_place(size, tokens)} lies {reach:,.0f} times beyond the ladder, where laws promise too much."
        ratios = [x.tokens / x.size for x in self.points]
        if not self.line and not min(ratios) / FAR < tokens / size < max(ratios) * FAR:
            seen = f"{format_magnitude(min(ratios))} to {format_magnitude(max(ratios))}"
            yield f"The {_place(size, tokens)} has {format_magnitude(tokens / size)} for each parameter, and the ladder {seen}."
        if off := self._off_line(size, tokens):
            yield off

    def doubts(self) -> Iterator[str]:
        """Those that hold for every law."""
        ladder = self.ladder
        yield from ladder.warnings
        if len(ladder.sizes) == FEWEST_SIZES:
            yield f"There are only {FEWEST_SIZES} sizes, so the laws are rough. Add another."
        for key in ladder.tuned:
            if edges := [cell[0] for cell in ladder.cells if _at_edge(cell, key)]:
                yield (
                    f"The best {key} is at the edge of what was tried in {len(edges)} of {len(ladder.cells)} cells, "
                    f"such as {_place(*edges[-1][:2])}. Those may not be at their best settings: widen its range."
                )
            if sum(_is_sparse(cell, key) for cell in ladder.cells) >= len(ladder.cells) / 2:
                yield f"Too few values of {key} were tried near the best, so its law is a guess. Try a finer grid."

    @cached_property
    def warnings(self) -> list[str]:
        found = list(self.doubts())
        if self.line:
            found.append("Each size ran at one length, so the law holds only where the tokens follow the size as here.")
        if (best := self.best_size) and not laws.freedom(self.points)[1]:
            found.append("So few runs give size and tokens one exponent, so that of the best size, 0.5, is assumed.")
        elif best and (low := best["exponent_interval"][0]) + LOOSE < (high := best["exponent_interval"][1]):
            found.append(f"The best size is poorly known: its exponent may be {low:.2f} to {high:.2f}. Add runs.")
        if self.loss(self.ladder.sizes[0], self.points[0].tokens) < 1.002 * self.loss(
            self.ladder.sizes[-1], self.points[0].tokens
        ):
            found.append(f"{self.ladder.score} does not fall with the size, so this law does not describe it.")
        if self.held_out_error > POOR:
            found.append(f"Without its largest size the law misses that by {self.held_out_error:.1%}. Trust it little.")
        for asked in filter(None, (self.prediction, self.best)):
            found += self.doubts_at(asked["size"], asked["tokens"])
        return list(dict.fromkeys(found))

    @cached_property
    def prediction(self) -> dict[str, Any] | None:
        return self.predict(*self.at) if self.at else None

    @cached_property
    def best(self) -> dict[str, Any] | None:
        return self.best_for(self.compute) if self.compute else None

    @property
    def best_size(self) -> dict[str, Any] | None:
        """For any budget, it is scale * FLOPs^exponent."""
        if not self.balances:
            return None
        law = {"scale": self.loss.best_size(1), "exponent": self.loss.exponent}
        return law | {"exponent_interval": self._range(lambda other: other.exponent)}

    def to_json(self) -> dict[str, Any]:
        document = {"loss": asdict(self.loss), "held_out_error": self.held_out_error}
        document |= {"settings": {key: asdict(law) for key, law in self.settings.items()}, "best_size": self.best_size}
        document |= {name: found for name, found in (("at", self.prediction), ("compute", self.best)) if found}
        cells = [{**cell[0]._asdict(), "runs": len(cell)} for cell in self.ladder.cells]
        return document | {"warnings": self.warnings, "cells": cells}

    def __getitem__(self, field: str) -> Any:
        return self.to_json()[field]

    def __repr__(self) -> str:
        return f"<Fit of {self.ladder.name}: {format_count(len(self.ladder.sizes), 'size')}>"


def _place(size: float, tokens: float) -> str:
    return f"size {format_magnitude(size)} with {format_magnitude(tokens)} tokens"


def _mean_miss(law: LossLaw, points: list[Point]) -> float:
    return statistics.fmean(abs(law(x.size, x.tokens) / x.value - 1) for x in points)


def _near_best(cell: list[Run]) -> list[Run]:
    return [run for run in cell if run.loss - cell[0].loss <= NEAR_BEST * abs(cell[0].loss)]


def _at_edge(cell: list[Run], key: str) -> bool:
    """Whether all its best runs lie at one end of the values that were tried."""
    same = merged((run.settings[key] for run in cell if key in run.settings), 1.02)  # a rate may be spelt two ways
    best = {same[run.settings[key]] for run in _near_best(cell) if key in run.settings}
    return len(tried := set(same.values())) > 1 and best in ({min(tried)}, {max(tried)})


def _is_sparse(cell: list[Run], key: str) -> bool:
    tried = sorted({run.settings[key] for run in cell if key in run.settings})
    at = tried.index(cell[0].settings[key]) if key in cell[0].settings else 0
    around = tried[max(at - 1, 0) : at + 2]
    return len(tried) < 3 or around[-1] > around[0] * SPARSE ** ((len(around) - 1) / 2)
