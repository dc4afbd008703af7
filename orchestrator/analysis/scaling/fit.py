"""Fits the laws of one ladder, predicts from them, and warns where they should not be trusted.

A ladder is a set of training runs at several model sizes and lengths, where a length is a number of tokens.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, TypedDict

from orchestrator.analysis.scaling import laws, tuning
from orchestrator.analysis.scaling.ladder import Ladder, describe_run_size
from orchestrator.analysis.scaling.laws import LossLaw, Point, PowerLaw, TokensTrend
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_count, format_magnitude
from orchestrator.core.json_document import JsonDocument
from orchestrator.core.scoring.intervals import Interval

FEWEST_SIZES = 3  # two to fit a law, and one to check it on
FAR_EXTRAPOLATION = 10  # a prediction so many times beyond the ladder gets a warning
MAX_EXTRAPOLATION = 1000  # and one beyond this is refused
MAX_TREND_DEVIATION = 2  # the factor by which tokens may differ from the trend, where each size has one length
# The next two set the least relative error of a predicted loss. Predictions from published ladders miss by about this
# much, however well their laws fit.
MIN_ERROR = 0.01
MIN_ERROR_PER_DECADE = 0.025  # for each tenfold extrapolation
MAX_ERROR = 0.99
MIN_HELD_OUT_RATIO = 1.5  # the held-out check counts as having extrapolated at least this far
POOR_HELD_OUT_ERROR = 0.05
WIDE_EXPONENT_RANGE = 0.2  # for the exponent of the best size
MIN_GAIN = 0.002  # the fraction by which more size or more tokens must lower the loss, to be seen to help


class Prediction(TypedDict):
    """The loss and the best settings that the laws predict for one run."""

    size: float
    tokens: float
    loss: float
    interval: list[float]
    settings: dict[str, float]


class ComputeOptimalRun(Prediction):
    """The prediction for the size and the tokens that make the best use of a budget."""

    flops: float
    size_interval: list[float]


class BestSizeLaw(TypedDict):
    """The law best size = scale * FLOPs^exponent."""

    scale: float
    exponent: float
    exponent_interval: list[float]


@dataclass(repr=False)
class Fit(JsonDocument):
    """The scaling laws of one ladder. `to_json()` is what `sweep fit --json` prints, and its fields can be read by key.

    Each law is fitted when it is first used, and raises SpecError then if the ladder cannot support it.
    """

    ladder: Ladder
    at: tuple[float, float] | None = None  # a size and its tokens, to predict the loss for
    compute: float | None = None  # a budget in FLOPs, to find the best size for

    def __post_init__(self) -> None:
        sizes = self.ladder.sizes
        if len(sizes) < FEWEST_SIZES:
            listed = ", ".join(format_magnitude(size) for size in sizes)
            raise SpecError(
                f"{self.ladder.name} has whole runs at {format_count(len(sizes), 'size')} ({listed}), and a law "
                f"needs {FEWEST_SIZES} or more: two to fit, and one to check it on."
            )

    @cached_property
    def points(self) -> list[Point]:
        """The loss of each size and length at its own best settings, the smallest first."""
        return [Point(size=run.size, tokens=run.tokens, value=run.loss) for run in self.ladder.best_runs]

    @cached_property
    def tokens_trend(self) -> TokensTrend | None:
        """The tokens as a power of the size if each size ran at one length, or None if the two vary independently."""
        return TokensTrend.through(self.points)

    @cached_property
    def loss_law(self) -> LossLaw:
        """The law that gives the loss from the size and the tokens."""
        if not self.ladder.minimized or min(point.value for point in self.points) <= 0:
            raise SpecError(
                f"The loss law needs a score above zero that is minimized, which {self.ladder.score} is not. "
                "Name another with --score."
            )
        return laws.fit_loss(self.points)

    @cached_property
    def held_out_error(self) -> float:
        """The mean relative error at the largest size, of a law that was fitted without that size."""
        largest_size = self.ladder.sizes[-1]
        law = laws.fit_loss([point for point in self.points if point.size < largest_size])
        return laws.mean_relative_error(law, [point for point in self.points if point.size == largest_size])

    @cached_property
    def setting_laws(self) -> dict[str, PowerLaw]:
        """The law of each tuned setting's best value."""
        law_by_key = {}
        for key in self.ladder.tuned:
            points = tuning.best_values(self.ladder, key)
            if len({point.size for point in points}) < FEWEST_SIZES:
                name = self.ladder.name
                raise SpecError(f"Fewer than {FEWEST_SIZES} sizes of {name} have one best number for {key}.")
            law_by_key[key] = laws.fit_power(points)
        return law_by_key

    @property
    def best_size_law(self) -> BestSizeLaw | None:
        """The law of the compute-optimal size, or None if the ladder does not show it."""
        if not self._can_trade_size_for_tokens():
            return None
        return BestSizeLaw(
            scale=self.loss_law.best_size(flops=1),
            exponent=self.loss_law.best_size_exponent,
            exponent_interval=list(self._bootstrap_interval(lambda law: law.best_size_exponent)),
        )

    @cached_property
    def prediction(self) -> Prediction | None:
        """The prediction for `at`, if that was given."""
        return self.predict(*self.at) if self.at else None

    @cached_property
    def compute_optimal(self) -> ComputeOptimalRun | None:
        """The best run for the budget in `compute`, if that was given."""
        return self.best_run_for(self.compute) if self.compute else None

    def setting(self, key: str, size: float, tokens: float) -> float:
        """Predict a setting's best value for one run. It is an integer if all the values that were tried are.

        The value may be used in a later sweep, whose trial ids are digests of their values. It is therefore rounded to
        nine digits, since the last ones differ between machines. Raises SpecError for a run too far beyond the ladder.
        """
        self._refuse_if_too_far(size, tokens)
        value = self.setting_laws[key](size, tokens)
        if all(isinstance(tried, int) for tried in tuning.tried_values(self.ladder.runs, key)):
            return max(round(value), 1)
        return float(f"{value:.9g}")

    def interval(self, size: float, tokens: float) -> Interval:
        """Return the bounds of the predicted loss of one run, from the largest of several estimates of its error.

        All estimates are relative errors. They are the error on the held-out largest size, a floor that grows with the
        distance from the ladder, the spread of the bootstrap, and the law's mean error on its own points.
        """
        size_factor, tokens_factor = self._extrapolation_factors(size, tokens)
        size_distance = math.log(size_factor)
        tokens_distance = math.log(tokens_factor)

        # The held-out check extrapolated from the second largest size to the largest. Its error is scaled up in
        # proportion where this prediction reaches further, on a log scale.
        checked_distance = max(math.log(self.ladder.sizes[-1] / self.ladder.sizes[-2]), math.log(MIN_HELD_OUT_RATIO))
        held_out_error = self.held_out_error * max(size_distance / checked_distance, 1)
        extrapolation_error = MIN_ERROR_PER_DECADE * math.hypot(size_distance, tokens_distance) / math.log(10)
        least_error = math.hypot(MIN_ERROR, extrapolation_error)
        loss = self.loss_law(size, tokens)
        bootstrap = self._bootstrap_interval(lambda law: law(size, tokens))
        fitting_error = laws.mean_relative_error(self.loss_law, self.points)

        error = max(held_out_error, least_error, 1 - bootstrap.low / loss, 1 - loss / bootstrap.high, fitting_error)
        error = min(error, MAX_ERROR)
        return Interval(low=loss * (1 - error), high=loss / (1 - error))

    def predict(self, size: float, tokens: float) -> Prediction:
        """Predict the loss and the best settings of one run. Raises SpecError where the ladder cannot tell."""
        self._refuse_if_too_far(size, tokens)
        off_trend = self._off_trend_warning(size, tokens)
        if off_trend:
            raise SpecError(f"{off_trend} Ask for those, or add runs of other lengths.")
        return Prediction(
            size=size,
            tokens=tokens,
            loss=self.loss_law(size, tokens),
            interval=list(self.interval(size, tokens)),
            settings={key: self.setting(key, size, tokens) for key in self.ladder.tuned},
        )

    def best_run_for(self, flops: float) -> ComputeOptimalRun:
        """Predict the run that has the least loss for a budget. Raises SpecError where the ladder cannot tell."""
        if not self._can_trade_size_for_tokens():
            raise SpecError(
                f"{self.ladder.name} does not show what size and what tokens each bring, so it has no best size for a "
                "budget. Run each size at several lengths."
            )
        size = self.loss_law.best_size(flops)
        size_interval = self._bootstrap_interval(lambda law: law.best_size(flops))
        tokens = flops / (laws.FLOPS_PER_PARAMETER_AND_TOKEN * size)
        return {"flops": flops, **self.predict(size, tokens), "size_interval": list(size_interval)}

    @cached_property
    def warnings(self) -> list[str]:
        """All warnings about the ladder, the loss law, and the predictions that were asked for."""
        warnings = [*self.ladder_warnings(), *self._loss_law_warnings()]
        for prediction in (self.prediction, self.compute_optimal):
            if prediction:
                warnings += self.warnings_at(prediction["size"], prediction["tokens"])
        return list(dict.fromkeys(warnings))

    def ladder_warnings(self) -> Iterator[str]:
        """Yield the warnings about the ladder's runs, which apply to the loss law and the settings' laws alike."""
        yield from self.ladder.warnings
        if len(self.ladder.sizes) == FEWEST_SIZES:
            yield f"There are only {FEWEST_SIZES} sizes, so the laws are rough. Add another."
        for key in self.ladder.tuned:
            yield from tuning.grid_warnings(self.ladder, key)

    def warnings_at(self, size: float, tokens: float) -> Iterator[str]:
        """Yield the warnings about a prediction for a run that is unlike those of the ladder."""
        run = describe_run_size(size, tokens)
        factor = max(self._extrapolation_factors(size, tokens))
        if factor > FAR_EXTRAPOLATION:
            yield f"The {run} lies {factor:,.0f} times beyond the ladder, where laws promise too much."
        tokens_per_parameter = tokens / size
        ladder_ratios = [point.tokens / point.size for point in self.points]
        is_usual_ratio = (
            min(ladder_ratios) / FAR_EXTRAPOLATION < tokens_per_parameter < max(ladder_ratios) * FAR_EXTRAPOLATION
        )
        if not self.tokens_trend and not is_usual_ratio:
            seen = f"{format_magnitude(min(ladder_ratios))} to {format_magnitude(max(ladder_ratios))}"
            yield f"The {run} has {format_magnitude(tokens_per_parameter)} for each parameter, and the ladder {seen}."
        off_trend = self._off_trend_warning(size, tokens)
        if off_trend:
            yield off_trend

    def to_json(self) -> dict[str, Any]:
        """Return the document that `sweep fit --json` prints."""
        document: dict[str, object] = {
            "loss": asdict(self.loss_law),
            "held_out_error": self.held_out_error,
            "settings": {key: asdict(law) for key, law in self.setting_laws.items()},
            "best_size": self.best_size_law,
        }
        if self.prediction:
            document["at"] = self.prediction
        if self.compute_optimal:
            document["compute"] = self.compute_optimal
        document["warnings"] = self.warnings
        document["cells"] = [{**cell[0]._asdict(), "runs": len(cell)} for cell in self.ladder.cells]
        return document

    def __repr__(self) -> str:
        return f"<Fit of {self.ladder.name}: {format_count(len(self.ladder.sizes), 'size')}>"

    @cached_property
    def _bootstrap_laws(self) -> list[LossLaw]:
        return laws.bootstrap_laws(self.loss_law, self.points)

    def _bootstrap_interval(self, measure: Callable[[LossLaw], float]) -> Interval:
        """Return the range of a measure over the bootstrap's laws, without the least and the greatest of them.

        Those laws are refitted to resampled noise, and `measure` computes one number from a law. The range always
        includes the fitted law's own value.
        """
        values = sorted(measure(law) for law in self._bootstrap_laws)
        fitted_value = measure(self.loss_law)
        return Interval(low=min(values[1], fitted_value), high=max(values[-2], fitted_value))

    def _extrapolation_factors(self, size: float, tokens: float) -> tuple[float, float]:
        """Return how many times beyond the ladder the size lies, and how many times the tokens do."""
        size_factor = _factor_outside(size, [point.size for point in self.points])
        tokens_factor = _factor_outside(tokens, [point.tokens for point in self.points])
        return size_factor, tokens_factor

    def _refuse_if_too_far(self, size: float, tokens: float) -> None:
        """Raise SpecError if a run lies too far beyond the ladder for any prediction."""
        factor = max(self._extrapolation_factors(size, tokens))
        if factor > MAX_EXTRAPOLATION:
            raise SpecError(
                f"The {describe_run_size(size, tokens)} lies {factor:,.0f} times beyond {self.ladder.name}, and no law "
                f"is trusted past {MAX_EXTRAPOLATION:,}. Add runs nearer to it."
            )

    def _off_trend_warning(self, size: float, tokens: float) -> str | None:
        """Return a warning if the ladder has one length for each size, and these tokens are far from that trend."""
        if not self.tokens_trend:
            return None
        usual_tokens = self.tokens_trend.tokens(size)
        if 1 / MAX_TREND_DEVIATION <= tokens / usual_tokens <= MAX_TREND_DEVIATION:
            return None
        return (
            f"{self.ladder.name} has one length for each size, so it cannot say what other tokens would do. At "
            f"{format_magnitude(size)} their trend gives {format_magnitude(usual_tokens)} tokens, "
            f"not {format_magnitude(tokens)}."
        )

    def _can_trade_size_for_tokens(self) -> bool:
        """Tell whether the ladder shows that more size and more tokens each lower the loss on their own."""
        law = self.loss_law
        if self.tokens_trend:
            return False
        sizes, lengths, losses = zip(*self.points, strict=True)
        least_loss = law(max(sizes), max(lengths))
        gain_from_size = law(min(sizes), max(lengths)) - least_loss
        gain_from_tokens = law(max(sizes), min(lengths)) - least_loss
        return bool(min(gain_from_size, gain_from_tokens) > MIN_GAIN * min(losses))

    def _loss_law_warnings(self) -> Iterator[str]:
        """Yield the warnings about the loss law, and about the law of the best size that follows from it."""
        if self.tokens_trend:
            yield "Each size ran at one length, so the law holds only where the tokens follow the size as here."
        best_size_law = self.best_size_law
        if best_size_law:
            low, high = best_size_law["exponent_interval"]
            if not laws.supported_terms(self.points).has_own_beta:
                yield "So few runs give size and tokens one exponent, so that of the best size, 0.5, is assumed."
            elif low + WIDE_EXPONENT_RANGE < high:
                yield f"The best size is poorly known: its exponent may be {low:.2f} to {high:.2f}. Add runs."
        tokens = self.points[0].tokens
        loss_of_smallest = self.loss_law(self.ladder.sizes[0], tokens)
        loss_of_largest = self.loss_law(self.ladder.sizes[-1], tokens)
        if loss_of_smallest < (1 + MIN_GAIN) * loss_of_largest:
            yield f"{self.ladder.score} does not fall with the size, so this law does not describe it."
        if self.held_out_error > POOR_HELD_OUT_ERROR:
            yield f"Without its largest size the law misses that by {self.held_out_error:.1%}. Trust it little."


def _factor_outside(value: float, seen: list[float]) -> float:
    """Return how many times a value lies above the greatest or below the least of those seen, or 1 between them."""
    return max(value / max(seen), min(seen) / value, 1.0)
