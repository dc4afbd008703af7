"""The laws, and the numerics that fit them. Every plan and ranking imports this, so NumPy is imported on use."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.core.errors import SpecError

HUBER = 1e-3  # on the log of the loss, as in Hoffmann et al. (arXiv 2203.15556)
APART = math.log(1.5)  # tokens must stray this far from one power of the size, or their effects cannot be told apart
STEEPEST = 3.0
STARTS = list(itertools.product((0.2, 0.5, 0.8), (0.15, 0.5)))  # E's share of the loss, and the exponents
REDRAWS = 20


class Point(NamedTuple):
    size: float
    tokens: float
    value: float


@dataclass(frozen=True)
class Line:
    """The tokens as a power of the size, where a ladder has no others."""

    intercept: float
    slope: float

    @classmethod
    def through(cls, points: Sequence[Point]) -> "Line | None":
        import numpy

        sizes, tokens = numpy.log([point[:2] for point in points]).T
        slope, intercept = numpy.polyfit(sizes, tokens, 1)
        return cls(intercept, slope) if numpy.ptp(tokens - slope * sizes) < APART else None

    def tokens(self, size: float) -> float:
        return math.exp(self.intercept + self.slope * math.log(size))


@dataclass(frozen=True)
class LossLaw:
    """L = E + A / size^alpha + B / tokens^beta"""

    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def __call__(self, size: Any, tokens: Any) -> Any:
        return self.E + self.A / size**self.alpha + self.B / tokens**self.beta

    @property
    def exponent(self) -> float:
        """By which the best size grows with the FLOPs."""
        return self.beta / (self.alpha + self.beta)

    def best_size(self, flops: float) -> float:
        """Where FLOPs are 6 * size * tokens."""
        balance = math.log(self.alpha * self.A / (self.beta * self.B)) + self.beta * math.log(flops / 6)
        return math.exp(min(max(balance / (self.alpha + self.beta), -200), 200))


def freedom(points: Sequence[Point]) -> tuple[bool, bool, bool]:
    """Whether they can bear a term for the tokens, an exponent of its own for that, and E."""
    both, sizes = Line.through(points) is None, len({x.size for x in points})
    return both, both and len(points) > 5 and sizes > 2, len(points) > 3 if both else sizes > 2


def fit_loss(points: Sequence[Point], starts: Sequence[tuple[float, float]] = STARTS) -> LossLaw:
    """Too few points get a simpler law: first with one exponent for both terms, and then without E."""
    import numpy
    from scipy.optimize import least_squares

    logs = numpy.log(points)
    centre = logs.mean(0)  # around it, the same starts suit any units
    sizes, tokens, losses = (logs - centre).T
    both, own_beta, floor = freedom(points)

    def spelled_out(x: Sequence[float]) -> tuple[float, ...]:
        return x[0] if floor else -math.inf, x[1], x[2] if both else -math.inf, x[3], x[4 if own_beta else 3]

    def misses(x: Sequence[float]) -> Any:
        e, a, b, alpha, beta = spelled_out(x)
        return numpy.logaddexp(e, numpy.logaddexp(a - alpha * sizes, b - beta * tokens)) - losses

    def slopes(x: Sequence[float]) -> Any:
        e, a, b, alpha, beta = spelled_out(x)
        terms = numpy.array([numpy.full_like(sizes, e), a - alpha * sizes, b - beta * tokens])
        shares = numpy.exp(terms - numpy.logaddexp.reduce(terms))
        by_alpha, by_beta = -shares[1] * sizes, -shares[2] * tokens
        return numpy.array([*shares, by_alpha + by_beta * (not own_beta), by_beta * own_beta]).T

    begun = [[math.log(share), *[math.log((1 - share) / 2)] * 2, power, power] for share, power in starts]
    bounds = [-30, -30, -30, 1e-3, 1e-3], [5, 5, 5, STEEPEST, STEEPEST]
    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-12)
    fits = (least_squares(misses, x, slopes, bounds, loss="huber", f_scale=HUBER, **tight) for x in begun)
    e, a, b, alpha, beta = map(float, spelled_out(min(fits, key=lambda fit: fit.cost).x))
    scales = (math.exp(x + centre[2]) for x in (e, a + alpha * centre[0], b + beta * centre[1]))
    return LossLaw(*scales, alpha=alpha, beta=beta if both else 0.0)  # type: ignore[misc]


def redrawn(law: LossLaw, points: Sequence[Point]) -> list[LossLaw]:
    """The laws that the same runs might as well have given: a bootstrap of the misses, with random signs."""
    import numpy

    both, own_beta, floor = freedom(points)
    spare = max(len(points) - (2 + both + own_beta + floor), 1)
    # The fit passes through as many points as it has numbers, so only the other misses show the noise.
    misses = sorted((abs(math.log(law(x.size, x.tokens) / x.value)) for x in points), reverse=True)[:spare]
    noise = numpy.random.default_rng(0).choice([*misses, *numpy.negative(misses)], (REDRAWS, len(points)))
    ladders = (
        [x._replace(value=law(x.size, x.tokens) * math.exp(e)) for x, e in zip(points, row, strict=True)]
        for row in noise
    )
    return [fit_loss(ladder, [(0.5, 0.3)]) for ladder in ladders]


@dataclass(frozen=True)
class PowerLaw:
    """scale * size^size_exponent * tokens^tokens_exponent"""

    scale: float
    size_exponent: float
    tokens_exponent: float

    def __call__(self, size: float, tokens: float) -> float:
        return _exp(
            math.log(self.scale) + self.size_exponent * math.log(size) + self.tokens_exponent * math.log(tokens)
        )


def fit_power(points: Sequence[Point]) -> PowerLaw:
    import numpy

    logs = numpy.log(points)
    centre = logs.mean(0)
    columns = 1 if Line.through(points) else 2
    exponents = [*numpy.linalg.lstsq((logs - centre)[:, :columns], logs[:, 2] - centre[2])[0].tolist(), 0.0][:2]
    return PowerLaw(_exp(centre[2] - centre[:2] @ exponents), *exponents)


def _exp(power: float) -> float:
    if abs(power) > 600:
        raise SpecError("The best values differ too wildly between the sizes for any power law.")
    return math.exp(power)
