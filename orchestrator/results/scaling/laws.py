"""The laws, and the numerics that fit them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy

HUBER = 1e-3  # on the log of the loss, as in Hoffmann et al. (arXiv 2203.15556)
APART = math.log(1.5)  # tokens must stray this far from one power of the size, or their effects cannot be told apart
STEEPEST = 3.0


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

    def best_size(self, flops: float) -> float:
        """Where FLOPs are 6 * size * tokens."""
        balance = math.log(self.alpha * self.A / (self.beta * self.B)) + self.beta * math.log(flops / 6)
        return math.exp(min(max(balance / (self.alpha + self.beta), -200), 200))


def fit_loss(points: Sequence[Point]) -> LossLaw:
    """Too few points get a simpler law: first with one exponent for both terms, and then without E."""
    from scipy.optimize import least_squares

    logs = numpy.log(points)
    centre = logs.mean(0)  # around it, the same starts suit any units
    sizes, tokens, losses = (logs - centre).T
    both, distinct = Line.through(points) is None, len({x.size for x in points})
    own_beta = both and len(points) > 5 and distinct > 2
    floor = len(points) > 3 if both else distinct > 2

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

    starts = [
        [math.log(share), *[math.log((1 - share) / 2)] * 2, exponent, exponent]
        for share, exponent in itertools.product((0.2, 0.5, 0.8), (0.15, 0.5))
    ]
    bounds = [-30, -30, -30, 1e-3, 1e-3], [5, 5, 5, STEEPEST, STEEPEST]
    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-12)
    fits = (least_squares(misses, x, slopes, bounds, loss="huber", f_scale=HUBER, **tight) for x in starts)
    e, a, b, alpha, beta = map(float, spelled_out(min(fits, key=lambda fit: fit.cost).x))
    scales = (math.exp(x + centre[2]) for x in (e, a + alpha * centre[0], b + beta * centre[1]))
    return LossLaw(*scales, alpha=alpha, beta=beta if both else 0.0)  # type: ignore[misc]


@dataclass(frozen=True)
class PowerLaw:
    """scale * size^size_exponent * tokens^tokens_exponent"""

    scale: float
    size_exponent: float
    tokens_exponent: float

    def __call__(self, size: float, tokens: float) -> float:
        return float(self.scale * size**self.size_exponent * tokens**self.tokens_exponent)


def fit_power(points: Sequence[Point]) -> PowerLaw:
    logs = numpy.log(points)
    centre = logs.mean(0)
    columns = 1 if Line.through(points) else 2
    exponents = [*numpy.linalg.lstsq((logs - centre)[:, :columns], logs[:, 2] - centre[2])[0].tolist(), 0.0][:2]
    return PowerLaw(math.exp(centre[2] - centre[:2] @ exponents), *exponents)
