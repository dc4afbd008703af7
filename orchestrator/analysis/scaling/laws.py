"""Defines the scaling laws, and the numerics that fit them.

Every plan and every ranking imports this module, so NumPy and SciPy are imported on use.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.core.errors import SpecError

if TYPE_CHECKING:
    from numpy import float64
    from numpy.typing import NDArray

FLOPS_PER_PARAMETER_AND_TOKEN = 6
HUBER_DELTA = 1e-3  # on the log of the loss, as in Hoffmann et al. (arXiv 2203.15556)
TOLERANCE = 1e-12  # at which the optimizer stops
MIN_EXPONENT = 1e-3
MAX_EXPONENT = 3.0
MIN_LOG_SCALE = -30  # the bounds on the log of E, A and B, relative to the ladder's typical loss
MAX_LOG_SCALE = 5
MAX_LOG_SIZE = 200  # the log of a best size is clipped to this, so that it cannot overflow
MAX_LOG_SETTING = 600  # a power law whose log goes beyond this is refused, before it can overflow
# The log of the tokens must stray this far from one power of the size, or their effects cannot be told apart.
MIN_TOKENS_SPREAD = math.log(1.5)
BOOTSTRAP_SAMPLES = 20


class Point(NamedTuple):
    """A loss, or the best value of a setting, at one size and length."""

    size: float
    tokens: float
    value: float


class InitialGuess(NamedTuple):
    """A place from which the optimizer starts to fit the loss law."""

    floor_share: float  # the fraction of the typical loss that is E. The other two terms each get half of the rest
    exponent: float  # for both alpha and beta


INITIAL_GUESSES = [InitialGuess(share, exponent) for share in (0.2, 0.5, 0.8) for exponent in (0.15, 0.5)]
BOOTSTRAP_GUESS = InitialGuess(floor_share=0.5, exponent=0.3)


@dataclass(frozen=True)
class TokensTrend:
    """The tokens as a power of the size, in a ladder that has one length for each size."""

    intercept: float
    slope: float

    @classmethod
    def through(cls, points: Sequence[Point]) -> "TokensTrend | None":
        """Fit a line to log tokens against log size, and return it, or None if the points do not lie close to it."""
        import numpy

        log_sizes, log_tokens = numpy.log([(point.size, point.tokens) for point in points]).T
        slope, intercept = numpy.polyfit(log_sizes, log_tokens, 1)
        spread = numpy.ptp(log_tokens - slope * log_sizes)
        return cls(intercept=intercept, slope=slope) if spread < MIN_TOKENS_SPREAD else None

    def tokens(self, size: float) -> float:
        """Return the tokens that the ladder would train this size on."""
        return math.exp(self.intercept + self.slope * math.log(size))


@dataclass(frozen=True)
class LossLaw:
    """The law loss = E + A / size^alpha + B / tokens^beta. The field names are keys of the JSON of `sweep fit`."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def __call__(self, size: float, tokens: float) -> float:
        loss: float = self.E + self.A / size**self.alpha + self.B / tokens**self.beta
        return loss

    @property
    def best_size_exponent(self) -> float:
        """The power of the FLOPs by which the compute-optimal size grows."""
        return self.beta / (self.alpha + self.beta)

    def best_size(self, flops: float) -> float:
        """Return the size that has the least loss for a budget, where FLOPs = 6 * size * tokens."""
        log_ratio = math.log(self.alpha * self.A / (self.beta * self.B))
        log_budget = math.log(flops / FLOPS_PER_PARAMETER_AND_TOKEN)
        log_size = (log_ratio + self.beta * log_budget) / (self.alpha + self.beta)
        return math.exp(min(max(log_size, -MAX_LOG_SIZE), MAX_LOG_SIZE))


class LawTerms(NamedTuple):
    """Says which optional parts of the loss law are fitted. A and alpha always are."""

    has_tokens_term: bool  # if not, B is 0
    has_own_beta: bool  # if not, beta is alpha
    has_floor: bool  # if not, E is 0

    @property
    def parameter_count(self) -> int:
        """The number of the law's parameters that are free."""
        return 2 + sum(self)


def supported_terms(points: Sequence[Point]) -> LawTerms:
    """Return the parts of the loss law that these points can determine.

    Where the tokens follow the size, their effects cannot be told apart, so the tokens get no term. Otherwise, too few
    points get a simpler law: first with one exponent for both terms, and then without E.
    """
    has_three_sizes = len({point.size for point in points}) >= 3
    if TokensTrend.through(points):
        return LawTerms(has_tokens_term=False, has_own_beta=False, has_floor=has_three_sizes)
    return LawTerms(has_tokens_term=True, has_own_beta=len(points) > 5 and has_three_sizes, has_floor=len(points) > 3)


class _LogParameters(NamedTuple):
    """The loss law in log space. A term that is left out has a log of minus infinity."""

    log_e: float
    log_a: float
    log_b: float
    alpha: float
    beta: float


class _LossProblem:
    """The least-squares problem for the loss law, over a vector that has the order of _LogParameters.

    The logs of the points are centred on their mean, so that the same initial guesses suit any units.
    """

    def __init__(self, points: Sequence[Point]) -> None:
        import numpy

        logs = numpy.log(points)
        self._centre = logs.mean(axis=0)
        self._log_sizes, self._log_tokens, self._log_losses = (logs - self._centre).T
        self._terms = supported_terms(points)

    def _parameters(self, vector: Sequence[float]) -> _LogParameters:
        """Return the parameters that a vector stands for. Its entries for the parts that are left out are ignored."""
        log_e, log_a, log_b, alpha, beta = vector
        return _LogParameters(
            log_e=log_e if self._terms.has_floor else -math.inf,
            log_a=log_a,
            log_b=log_b if self._terms.has_tokens_term else -math.inf,
            alpha=alpha,
            beta=beta if self._terms.has_own_beta else alpha,
        )

    def _log_terms(self, vector: Sequence[float]) -> "NDArray[float64]":
        """Return the log of each of the law's three terms (the rows) at each point (the columns)."""
        import numpy

        law = self._parameters(vector)
        floor = numpy.full_like(self._log_sizes, law.log_e)
        size_term = law.log_a - law.alpha * self._log_sizes
        tokens_term = law.log_b - law.beta * self._log_tokens
        return numpy.array([floor, size_term, tokens_term])

    def residuals(self, vector: Sequence[float]) -> "NDArray[float64]":
        """Return the log of the predicted loss minus the log of the true one, for each point."""
        import numpy

        floor, size_term, tokens_term = self._log_terms(vector)
        predicted = numpy.logaddexp(floor, numpy.logaddexp(size_term, tokens_term))
        return numpy.asarray(predicted - self._log_losses)

    def jacobian(self, vector: Sequence[float]) -> "NDArray[float64]":
        """Return the derivative of each point's residual (the rows) by each entry of the vector (the columns).

        The derivative by the log of a term is that term's fraction of the predicted loss, which is called its share
        here.
        """
        import numpy

        log_terms = self._log_terms(vector)
        floor_share, size_share, tokens_share = numpy.exp(log_terms - numpy.logaddexp.reduce(log_terms))
        by_alpha = -size_share * self._log_sizes
        by_beta = -tokens_share * self._log_tokens
        # The chain rule: beta is either the vector's last entry, or the same entry as alpha.
        beta_by_last_entry = 1.0 if self._terms.has_own_beta else 0.0
        by_alpha_entry = by_alpha + by_beta * (1.0 - beta_by_last_entry)
        by_last_entry = by_beta * beta_by_last_entry
        return numpy.array([floor_share, size_share, tokens_share, by_alpha_entry, by_last_entry]).T

    def to_law(self, vector: Sequence[float]) -> LossLaw:
        """Return the law that a vector stands for, in the points' own units."""
        law = self._parameters([float(entry) for entry in vector])
        mean_log_size, mean_log_tokens, mean_log_loss = self._centre
        return LossLaw(
            E=math.exp(law.log_e + mean_log_loss),
            A=math.exp(law.log_a + law.alpha * mean_log_size + mean_log_loss),
            B=math.exp(law.log_b + law.beta * mean_log_tokens + mean_log_loss),
            alpha=law.alpha,
            beta=law.beta if self._terms.has_tokens_term else 0.0,
        )


def fit_loss(points: Sequence[Point], guesses: Sequence[InitialGuess] = INITIAL_GUESSES) -> LossLaw:
    """Fit the loss law under a Huber loss from each initial guess, and return the best of those fits."""
    from scipy.optimize import least_squares

    problem = _LossProblem(points)
    lower_bounds = [MIN_LOG_SCALE] * 3 + [MIN_EXPONENT] * 2
    upper_bounds = [MAX_LOG_SCALE] * 3 + [MAX_EXPONENT] * 2
    solutions = []
    for guess in guesses:
        log_term_share = math.log((1 - guess.floor_share) / 2)
        start = [math.log(guess.floor_share), log_term_share, log_term_share, guess.exponent, guess.exponent]
        solution = least_squares(
            problem.residuals,
            start,
            jac=problem.jacobian,
            bounds=(lower_bounds, upper_bounds),
            loss="huber",
            f_scale=HUBER_DELTA,
            ftol=TOLERANCE,
            xtol=TOLERANCE,
            gtol=TOLERANCE,
        )
        solutions.append(solution)
    return problem.to_law(min(solutions, key=lambda solution: solution.cost).x)


def bootstrap_laws(law: LossLaw, points: Sequence[Point]) -> list[LossLaw]:
    """Return laws that the same runs might have given under other noise, to show how uncertain `law` is.

    Each is fitted to the predictions of `law`, with its residuals resampled and added with random signs. The random
    seed is fixed, so the result is repeatable.
    """
    import numpy

    residuals = [abs(math.log(law(point.size, point.tokens) / point.value)) for point in points]
    # The fit passes through as many points as it has parameters, so only the other residuals show the noise.
    degrees_of_freedom = max(len(points) - supported_terms(points).parameter_count, 1)
    largest_residuals = sorted(residuals, reverse=True)[:degrees_of_freedom]
    signed_residuals = [*largest_residuals, *numpy.negative(largest_residuals)]
    noise_rows = numpy.random.default_rng(0).choice(signed_residuals, (BOOTSTRAP_SAMPLES, len(points)))
    laws = []
    for noise_row in noise_rows:
        noisy_points = [
            point._replace(value=law(point.size, point.tokens) * math.exp(noise))
            for point, noise in zip(points, noise_row, strict=True)
        ]
        laws.append(fit_loss(noisy_points, [BOOTSTRAP_GUESS]))
    return laws


def mean_relative_error(law: LossLaw, points: Sequence[Point]) -> float:
    """Return the mean of the law's errors at these points, each as a fraction of the true loss."""
    errors = [abs(law(point.size, point.tokens) / point.value - 1) for point in points]
    return math.fsum(errors) / len(errors)


@dataclass(frozen=True)
class PowerLaw:
    """The law value = scale * size^size_exponent * tokens^tokens_exponent. The field names are JSON keys."""

    scale: float
    size_exponent: float
    tokens_exponent: float

    def __call__(self, size: float, tokens: float) -> float:
        return _checked_exp(
            math.log(self.scale) + self.size_exponent * math.log(size) + self.tokens_exponent * math.log(tokens)
        )


def fit_power(points: Sequence[Point]) -> PowerLaw:
    """Fit a power law by least squares on log axes. Where the tokens follow the size, their exponent is zero."""
    import numpy

    logs = numpy.log(points)
    centre = logs.mean(axis=0)
    centred = logs - centre
    log_values = centred[:, 2]
    if TokensTrend.through(points):
        (size_exponent,) = numpy.linalg.lstsq(centred[:, :1], log_values)[0].tolist()
        tokens_exponent = 0.0
    else:
        size_exponent, tokens_exponent = numpy.linalg.lstsq(centred[:, :2], log_values)[0].tolist()
    log_scale = centre[2] - centre[:2] @ [size_exponent, tokens_exponent]
    return PowerLaw(scale=_checked_exp(log_scale), size_exponent=size_exponent, tokens_exponent=tokens_exponent)


def _checked_exp(power: float) -> float:
    """Return e to this power. Raises SpecError where that comes near to overflow or underflow."""
    if abs(power) > MAX_LOG_SETTING:
        raise SpecError("The best values differ too wildly between the sizes for any power law.")
    return math.exp(power)
