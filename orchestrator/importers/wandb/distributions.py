"""Turns one W&B parameter into one of our axes."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.core.values import canonical_json, format_value, is_number, parse_scalar, to_plain
from orchestrator.spec.axes import stepped, without_float_noise
from orchestrator.spec.forms import MAX_LOGARITHM, MAX_NUMBER, MAX_TRIALS, NORMAL_REACH
from orchestrator.spec.nodes import Node

BOUNDS = ("min", "max")
# The keys of each distribution that also has a quantized form, `q_NAME`, which rounds its draws to multiples of q.
QUANTIZABLE = {
    "uniform": BOUNDS,
    "log_uniform": BOUNDS,
    "log_uniform_values": BOUNDS,
    "normal": ("mu", "sigma"),
    "log_normal": ("mu", "sigma"),
    "beta": ("a", "b"),
}
KEYS_BY_DISTRIBUTION: dict[str, tuple[str, ...]] = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": BOUNDS,
    "inv_log_uniform": BOUNDS,
    "inv_log_uniform_values": BOUNDS,
    **QUANTIZABLE,
    **{f"q_{name}": (*keys, "q") for name, keys in QUANTIZABLE.items()},
}
DEFAULTS = {"mu": 0, "sigma": 1, "a": 1, "b": 1, "q": 1.0}
MAX_WEIGHTED_OPTIONS = 200  # in a weighted choice that stands for a distribution
BETA_QUANTILES = 50
MAX_EXPONENT = 690  # e to this power is just below MAX_NUMBER

Form = dict[str, Any]  # an axis as a spec writes it, such as {"uniform": [0, 1]}


class ParameterConverter:
    """Converts one parameter. Afterwards `notes` says where our axis differs from W&B's, or what may surprise."""

    def __init__(self, name: str, node: Node) -> None:
        self._name = name
        self._origin = node.origin
        self.notes: list[str] = []
        if not isinstance(node.value, dict) or not node.value:
            key = "values" if isinstance(node.value, list) else "value"
            value = "x" if node.value in (None, {}) else format_value(node.data())
            raise self._error(f"needs value, values, or min with max. Write {{{key}: {value}}}")
        self._given: dict[str, Node] = node.value

    def convert(self, is_grid: bool) -> Form:
        """Return our axis, which is `{value: ...}` for a constant. `is_grid` tells whether the method is grid."""
        distribution = self._distribution()
        if distribution == "constant":
            return {"value": to_plain(self._required("value").data())}
        if distribution.startswith("categorical"):
            return self._categorical(is_grid)
        if distribution == "int_uniform":
            return self._int_uniform(is_grid)
        if is_grid and distribution != "q_uniform":
            raise self._error(
                f"is {distribution}, but a grid needs a list. Give it values, or use method: random or bayes"
            )

        step = self._positive("q") if distribution.startswith("q_") else None
        family = distribution.removeprefix("q_")
        if family in ("normal", "log_normal"):
            return self._normal(log=family == "log_normal", step=step)
        if family == "beta":
            return self._beta(self._positive("a"), self._positive("b"), step)
        log = family != "uniform"
        low, high = self._log_bounds(family) if log else self._bounds()
        if step is None:
            return {"loguniform" if log else "uniform": [low, high]}
        return self._quantized_grid(low, high, step) if is_grid else self._quantized(low, high, step, log)

    def _error(self, fault: str, key: str = "") -> SpecError:
        """Return the error "NAME FAULT.", at the line of one of the parameter's keys or else at its own."""
        return SpecError(f"{self._name} {fault}.", self._given[key].origin if key else self._origin)

    def _distribution(self) -> str:
        """Return the name of the distribution. Raises SpecError if it is unknown or does not take the given keys."""
        written = self._given.get("distribution")
        name = written.data() if written else self._infer_distribution()
        if not isinstance(name, str) or name not in KEYS_BY_DISTRIBUTION:
            hint = did_you_mean(str(name), KEYS_BY_DISTRIBUTION) or f" There are {', '.join(KEYS_BY_DISTRIBUTION)}."
            message = f"{self._name} has the distribution {format_value(name)}, which W&B does not know.{hint}"
            raise SpecError(message, self._given["distribution"].origin)
        allowed = KEYS_BY_DISTRIBUTION[name]
        for key in self._given:
            if key not in ("distribution", *allowed):
                hint = f"Use q_{name}" if key == "q" and name in QUANTIZABLE else f"It takes {', '.join(allowed)}"
                raise self._error(f"is {name}, which does not take {key}. {hint}", key)
        return name

    def _infer_distribution(self) -> str:
        """Return the distribution that W&B infers from the keys of a parameter that names none."""
        if "values" in self._given:
            return "categorical"
        if "value" in self._given:
            return "constant"
        if "min" not in self._given and "max" not in self._given:
            fault = "needs value, values, min with max, a distribution, or parameters"
            first_key = next(iter(self._given))
            hint = did_you_mean(first_key, ["value", "values", "parameters", "distribution"])
            raise self._error(f"{fault}.{hint.rstrip('?')}" if hint else fault)
        if "q" in self._given:
            raise self._error("has q but no distribution. Add distribution: q_uniform", "q")
        low, high = self._bounds()
        if not isinstance(low, int) or not isinstance(high, int):
            return "uniform"
        if high - low == 1:
            self.notes.append(
                f"As in W&B, whole bounds give only {low} and {high}. For what lies between, use uniform."
            )
        return "int_uniform"

    def _required(self, key: str) -> Node:
        if key not in self._given:
            raise self._error(f"needs {key}")
        return self._given[key]

    def _number(self, key: str) -> float:
        """Return the finite number that a key holds, even in quotes, or else its default."""
        if key in DEFAULTS and key not in self._given:
            return DEFAULTS[key]
        written = self._required(key).data()
        value = to_plain(parse_scalar(written.strip()) if isinstance(written, str) else written)
        if not is_number(value) or not abs(value) < MAX_NUMBER:
            raise self._error(f"has {key}: {format_value(written)}, but that must be a finite number", key)
        return value

    def _positive(self, key: str) -> float:
        value = self._number(key)
        if value <= 0:
            raise self._error(f"has {key}: {format_value(value)}, but that must be above zero", key)
        return value

    def _bounds(self) -> tuple[float, float]:
        """Return `min` and `max`. Raises SpecError unless the first is below the second."""
        low = self._number("min")
        high = self._number("max")
        if low >= high:
            hint = f"Write {{value: {format_value(low)}}}" if low == high else "Swap them"
            fault = f"has min {format_value(low)} and max {format_value(high)}, but min must be below max. {hint}"
            raise self._error(fault, "min")
        return low, high

    def _log_bounds(self, family: str) -> tuple[float, float]:
        """Return the least and the greatest value of a log-uniform distribution.

        For a family that ends in `_values`, `min` and `max` are those values. For the others they are exponents of e,
        which `inv_log_uniform` also negates, and a note says what they come to.
        """
        low, high = self._bounds()
        if family.endswith("_values"):
            return self._positive("min"), high
        if max(abs(low), abs(high)) > MAX_EXPONENT:
            raise self._error(f"is {family}, whose bounds are exponents, and these overflow. Use {family}_values")
        is_inverse = family.startswith("inv")
        least = without_float_noise(math.exp(-high if is_inverse else low))
        greatest = without_float_noise(math.exp(-low if is_inverse else high))
        note = f"The bounds of {family} are exponents of e, so it runs from {_format_span(least, greatest)}."
        if low > 0 and not is_inverse:
            note += f" If you meant {_format_span(low, high)}, write those."
        self.notes.append(note)
        return least, greatest

    def _categorical(self, is_grid: bool) -> Form:
        """Return a grid of the distinct `values`, or a choice of them with any `probabilities` as its weights."""
        values = to_plain(self._required("values").data())
        if not isinstance(values, list) or not values:
            raise self._error(f"has values: {format_value(values)}, but that must be a list such as [1, 2]", "values")
        if "probabilities" in self._given:
            if is_grid:
                raise self._error("has probabilities, but a grid runs every value once. Remove them", "probabilities")
            return {"choice": values, "weights": self._probabilities(len(values))}
        if not is_grid:
            return {"choice": values}
        distinct: dict[str, object] = {}
        for value in values:
            distinct.setdefault(canonical_json(value), value)
        return {"grid": list(distinct.values())}

    def _probabilities(self, count: int) -> list[float]:
        """Return `probabilities`. Raises SpecError unless they are `count` numbers that can serve as weights."""
        weights = to_plain(self._given["probabilities"].data())
        if not isinstance(weights, list) or len(weights) != count:
            raise self._error(f"has {count} values, so it needs {count} probabilities", "probabilities")
        if not all(is_number(weight) and 0 <= weight < MAX_NUMBER for weight in weights) or not any(weights):
            raise self._error("has probabilities that are not numbers from 0 to 1 with a sum of 1", "probabilities")
        if not math.isclose(sum(weights), 1, abs_tol=1e-6):
            self.notes.append(f"The probabilities add up to {format_value(sum(weights))}, so they count as weights.")
        return weights

    def _int_uniform(self, is_grid: bool) -> Form:
        low, high = self._bounds()
        if low != int(low) or high != int(high):
            raise self._error("is int_uniform, so min and max must be whole. For fractions use uniform")
        if is_grid:
            return self._range(int(low), count=int(high - low) + 1, step=1)
        return {"int": [int(low), int(high)]}

    def _normal(self, log: bool, step: float | None) -> Form:
        mean = self._number("mu")
        deviation = self._positive("sigma")
        if log and abs(mean) + NORMAL_REACH * deviation > MAX_LOGARITHM:
            raise self._error("overflows, since mu and sigma are those of the value's logarithm")
        form: Form = {"lognormal" if log else "normal": [mean, deviation]}
        if step:
            form["step"] = step
        return form

    def _quantized_grid(self, low: float, high: float, step: float) -> Form:
        """Return W&B's grid over q_uniform, which steps from `low` and stops short of `high`."""
        steps_to_high = _in_steps(high, step) - _in_steps(low, step)
        count = math.ceil(steps_to_high)
        if count == steps_to_high:
            self.notes.append(f"As in W&B, a grid over q_uniform leaves out max, {format_value(high)}.")
        return self._range(low, count, step)

    def _range(self, low: float, count: int, step: float) -> Form:
        """Return a grid of `count` values, from `low` up in steps of `step`."""
        if count > MAX_TRIALS:
            raise self._error(f"has more values than the limit of {MAX_TRIALS:,} trials. Use method: random or bayes")
        first = stepped(low, step, 0)  # `low`, but as a float if the step is one
        form: Form = {"range": [first, stepped(low, step, count - 1)]}
        if step != 1 or not isinstance(first, int):
            form["step"] = step
        return form

    def _quantized(self, low: float, high: float, step: float, log: bool) -> Form:
        """Return the axis for a uniform or log-uniform draw that is rounded to a multiple of `step`.

        As in W&B, such a multiple may lie outside the bounds.
        """
        half = Decimal("0.5")
        first_multiple = math.floor(_in_steps(low, step) + half)
        last_multiple = math.ceil(_in_steps(high, step) - half)
        start = stepped(0, step, first_multiple)
        end = stepped(0, step, last_multiple)
        if first_multiple == last_multiple:
            self.notes.append(
                f"With q {format_value(step)}, every draw rounds to {format_value(start)}, in W&B too. Use a smaller q."
            )
            return {"value": start}
        if start < low or end > high:
            self.notes.append(f"W&B rounds to multiples of q, so it runs from {_format_span(start, end)}.")

        # A log axis cannot hold 0. So list the multiples with their chances, or if they are too many, leave 0 out.
        if log and first_multiple == 0:
            if last_multiple < MAX_WEIGHTED_OPTIONS:
                return _weighted_multiples(lambda value: _log_uniform_cdf(value, low, high), last_multiple, step)
            start = step
            # The last note is the one just above, since 0 lies below `low`.
            self.notes[-1] += f" A log range cannot hold 0, so this one starts at {format_value(step)}."
        name = "int" if isinstance(step, int) else "uniform"
        form: Form = {f"log{name}" if log else name: [start, end]}
        if step != 1 or not isinstance(step, int):
            form["step"] = step
        return form

    def _beta(self, a: float, b: float, step: float | None) -> Form:
        """Return an axis that comes close to Beta(a, b), for which we have no form.

        With a step that gives few values, it is a choice of those with their exact chances. Otherwise it is a choice of
        equally likely quantiles. Beta(1, 1) is simply uniform.
        """
        if a == b == 1:
            return self._quantized(0, 1, step, log=False) if step else {"uniform": [0, 1]}
        from scipy.special import betainc, betaincinv

        def cdf(value: float) -> float:
            return float(betainc(a, b, min(max(value, 0), 1)))

        if step and round(1 / step) < MAX_WEIGHTED_OPTIONS:
            return _weighted_multiples(cdf, round(1 / step), step)
        self.notes.append(
            f"There is no beta axis. These are {BETA_QUANTILES} equally likely quantiles of Beta({a}, {b})."
        )
        quantiles = [(index + 0.5) / BETA_QUANTILES for index in range(BETA_QUANTILES)]
        values = [float(f"{betaincinv(a, b, quantile):.4g}") for quantile in quantiles]
        if step:
            values = [stepped(0, step, round(value / step)) for value in values]
        return {"choice": values}


def _in_steps(value: float, step: float) -> Decimal:
    """Return `value / step`, computed in decimal so that 0.3 is exactly three steps of 0.1."""
    return Decimal(repr(value)) / Decimal(repr(step))


def _format_span(low: float, high: float) -> str:
    return f"{format_value(low)} to {format_value(high)}"


def _log_uniform_cdf(value: float, low: float, high: float) -> float:
    """Return the chance that a log-uniform draw between two bounds is below a value."""
    within_bounds = min(max(value, low), high)
    return math.log(within_bounds / low) / math.log(high / low)


def _weighted_multiples(cdf: Callable[[float], float], last_multiple: int, step: float) -> Form:
    """Return a choice of the multiples of a step from zero, each weighted by the chance that a draw rounds to it."""
    values: list[float] = []
    weights: list[float] = []
    for multiple in range(last_multiple + 1):
        chance = cdf((multiple + 0.5) * step) - cdf((multiple - 0.5) * step)
        if chance > 0:
            values.append(stepped(0, step, multiple))
            weights.append(float(f"{chance:.4g}"))
    return {"choice": values, "weights": weights}
