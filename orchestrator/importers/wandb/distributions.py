"""One W&B parameter to one of our axes."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.core.values import canonical_json, format_value, is_number, parse_scalar, to_plain
from orchestrator.spec.axes import stepped
from orchestrator.spec.forms import LARGEST, MAX_TRIALS
from orchestrator.spec.reading import Node

BOUNDS = ("min", "max")
CONTINUOUS = {"uniform": BOUNDS, "log_uniform": BOUNDS, "log_uniform_values": BOUNDS}
CONTINUOUS |= {"normal": ("mu", "sigma"), "log_normal": ("mu", "sigma"), "beta": ("a", "b")}
KEYS: dict[str, tuple[str, ...]] = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": BOUNDS,
    "inv_log_uniform": BOUNDS,
    "inv_log_uniform_values": BOUNDS,
    **CONTINUOUS,
    **{f"q_{name}": (*keys, "q") for name, keys in CONTINUOUS.items()},
}
DEFAULTS = {"mu": 0, "sigma": 1, "a": 1, "b": 1, "q": 1.0}
MOST_OPTIONS = 200  # in a weighted choice that stands for a distribution
QUANTILES = 50
LARGEST_EXPONENT = 690

Form = dict[str, Any]


def _ratio(value: float, step: float) -> Decimal:
    return Decimal(repr(value)) / Decimal(repr(step))


class Parameter:
    """`form` gives `{value: x}` for a constant. `notes` then says where ours differs, or what may surprise."""

    def __init__(self, name: str, node: Node) -> None:
        self.name, self.node = name, node
        self.notes: list[str] = []
        if not isinstance(node.value, dict) or not node.value:
            key = "values" if isinstance(node.value, list) else "value"
            example = f"{{{key}: {format_value(node.data()) if node.value not in (None, {}) else 'x'}}}"
            raise self.wrong(f"needs value, values, or min with max. Write {example}")
        self.given: dict[str, Node] = node.value

    def wrong(self, rule: str, key: str = "") -> SpecError:
        return SpecError(f"{self.name} {rule}.", (self.node.value[key] if key else self.node).origin)

    def form(self, grid: bool) -> Form:
        kind = self.kind()
        if kind == "constant":
            return {"value": to_plain(self.required("value").data())}
        if kind.startswith("categorical"):
            return self.categorical(grid)
        if grid and kind not in ("int_uniform", "q_uniform"):
            raise self.wrong(f"is {kind}, but a grid needs a list. Give it values, or use method: random or bayes")
        if kind == "int_uniform":
            low, high = self.bounds()
            if low != int(low) or high != int(high):
                raise self.wrong("is int_uniform, so min and max must be whole. For fractions use uniform")
            return self.range(int(low), int(high - low) + 1, 1) if grid else {"int": [int(low), int(high)]}
        step = self.positive("q") if kind.startswith("q_") else None
        base = kind.removeprefix("q_")
        if "normal" in base:
            normal = {base.replace("_", ""): [self.number("mu"), self.positive("sigma")]}
            if base == "log_normal" and abs(self.number("mu")) + 5 * self.positive("sigma") > 600:
                raise self.wrong("overflows, since mu and sigma are those of the value's logarithm")
            return normal | ({"step": step} if step else {})
        if base == "beta":
            return self.beta(self.positive("a"), self.positive("b"), step)
        low, high = self.bounds() if base == "uniform" else self.log_bounds(base)
        if step and grid:
            if _ratio(high, step) - _ratio(low, step) == (count := math.ceil(_ratio(high, step) - _ratio(low, step))):
                self.notes.append(f"As in W&B, a grid over q_uniform leaves out max, {format_value(high)}.")
            return self.range(low, count, step)
        if step:
            return self.rounded(low, high, step, log=base != "uniform")
        return {"uniform" if base == "uniform" else "loguniform": [low, high]}

    def kind(self) -> str:
        kind = self.given["distribution"].data() if "distribution" in self.given else self.infer()
        if not isinstance(kind, str) or kind not in KEYS:
            hint = did_you_mean(str(kind), KEYS) or f" There are {', '.join(KEYS)}."
            raise SpecError(
                f"{self.name} has the distribution {format_value(kind)}, which W&B does not know.{hint}",
                self.given["distribution"].origin,
            )
        for key in self.given:
            if key not in ("distribution", *KEYS[kind]):
                fix = f"Use q_{kind}" if key == "q" and kind in CONTINUOUS else f"It takes {', '.join(KEYS[kind])}"
                raise self.wrong(f"is {kind}, which does not take {key}. {fix}", key)
        return kind

    def infer(self) -> str:
        if "values" in self.given or "value" in self.given:
            return "categorical" if "values" in self.given else "constant"
        if "min" not in self.given and "max" not in self.given:
            hint = did_you_mean(next(iter(self.given)), ["value", "values", "parameters", "distribution"]).rstrip("?")
            raise self.wrong(f"needs value, values, min with max, a distribution, or parameters{hint and '.' + hint}")
        if "q" in self.given:
            raise self.wrong("has q but no distribution. Add distribution: q_uniform", "q")
        low, high = self.bounds()
        whole = isinstance(low, int) and isinstance(high, int)
        if whole and high - low == 1:
            self.notes.append(
                f"As in W&B, whole bounds give only {low} and {high}. For what lies between, use uniform."
            )
        return "int_uniform" if whole else "uniform"

    def required(self, key: str) -> Node:
        if key not in self.given:
            raise self.wrong(f"needs {key}")
        return self.given[key]

    def number(self, key: str) -> Any:
        if key in DEFAULTS and key not in self.given:
            return DEFAULTS[key]
        written = self.required(key).data()
        value = to_plain(parse_scalar(written.strip()) if isinstance(written, str) else written)
        if not is_number(value) or not abs(value) < LARGEST:
            raise self.wrong(f"has {key}: {format_value(written)}, but that must be a finite number", key)
        return value

    def positive(self, key: str) -> Any:
        if (value := self.number(key)) <= 0:
            raise self.wrong(f"has {key}: {format_value(value)}, but that must be above zero", key)
        return value

    def bounds(self) -> tuple[Any, Any]:
        low, high = self.number("min"), self.number("max")
        if low >= high:
            fix = f"Write {{value: {format_value(low)}}}" if low == high else "Swap them"
            raise self.wrong(
                f"has min {format_value(low)} and max {format_value(high)}, but min must be below max. {fix}", "min"
            )
        return low, high

    def log_bounds(self, base: str) -> tuple[float, float]:
        low, high = self.bounds()
        if base.endswith("_values"):
            return self.positive("min"), high
        if max(abs(low), abs(high)) > LARGEST_EXPONENT:
            raise self.wrong(f"is {base}, whose bounds are exponents, and these overflow. Use {base}_values")
        powers = (-high, -low) if base.startswith("inv") else (low, high)
        first, last = (float(f"{math.exp(power):.12g}") for power in powers)
        self.notes.append(
            f"The bounds of {base} are exponents of e, so it runs from {format_value(first)} to {format_value(last)}."
        )
        if low > 0 and not base.startswith("inv"):
            self.notes[-1] += f" If you meant {format_value(low)} to {format_value(high)}, write those."
        return first, last

    def categorical(self, grid: bool) -> Form:
        values = to_plain(self.required("values").data())
        if not isinstance(values, list) or not values:
            raise self.wrong(f"has values: {format_value(values)}, but that must be a list such as [1, 2]", "values")
        if "probabilities" not in self.given:
            distinct: dict[str, Any] = {}
            for value in values:
                distinct.setdefault(canonical_json(value), value)
            return {"grid": list(distinct.values())} if grid else {"choice": values}
        if grid:
            raise self.wrong("has probabilities, but a grid runs every value once. Remove them", "probabilities")
        weights = to_plain(self.given["probabilities"].data())
        if not (isinstance(weights, list) and len(weights) == len(values)):
            raise self.wrong(f"has {len(values)} values, so it needs {len(values)} probabilities", "probabilities")
        if not all(is_number(weight) and 0 <= weight < LARGEST for weight in weights) or not any(weights):
            raise self.wrong("has probabilities that are not numbers from 0 to 1 with a sum of 1", "probabilities")
        if not math.isclose(sum(weights), 1, abs_tol=1e-6):
            self.notes.append(f"The probabilities add up to {format_value(sum(weights))}, so they count as weights.")
        return {"choice": values, "weights": weights}

    def range(self, low: float, count: int, step: float) -> Form:
        if count > MAX_TRIALS:
            raise self.wrong(f"has more values than the limit of {MAX_TRIALS:,} trials. Use method: random or bayes")
        ends = [stepped(low, step, 0), stepped(low, step, count - 1)]
        return {"range": ends} | ({} if step == 1 and isinstance(ends[0], int) else {"step": step})

    def rounded(self, low: float, high: float, step: float, log: bool) -> Form:
        """W&B rounds a draw to a multiple of q, which may lie outside the bounds."""
        half = Decimal("0.5")
        first, last = math.floor(_ratio(low, step) + half), math.ceil(_ratio(high, step) - half)
        start, end = stepped(0, step, first), stepped(0, step, last)
        if first == last:
            self.notes.append(
                f"With q {format_value(step)}, every draw rounds to {format_value(start)}, in W&B too. Use a smaller q."
            )
            return {"value": start}
        if start < low or end > high:
            self.notes.append(
                f"W&B rounds to multiples of q, so it runs from {format_value(start)} to {format_value(end)}."
            )
        if log and first == 0:
            if last < MOST_OPTIONS:
                return _weighted(lambda x: math.log(min(max(x, low), high) / low) / math.log(high / low), last, step)
            start = step
            self.notes[-1] += f" A log range cannot hold 0, so this one starts at {format_value(step)}."
        name = ("logint" if log else "int") if isinstance(step, int) else "loguniform" if log else "uniform"
        return {name: [start, end]} | ({} if step == 1 and isinstance(step, int) else {"step": step})

    def beta(self, a: float, b: float, step: float | None) -> Form:
        if a == b == 1:
            return self.rounded(0, 1, step, log=False) if step else {"uniform": [0, 1]}
        from scipy.special import betainc, betaincinv

        if step and (last := round(1 / step)) < MOST_OPTIONS:
            return _weighted(lambda x: float(betainc(a, b, min(max(x, 0), 1))), last, step)
        self.notes.append(f"There is no beta axis. These are {QUANTILES} equally likely quantiles of Beta({a}, {b}).")
        values = [float(f"{betaincinv(a, b, (at + 0.5) / QUANTILES):.4g}") for at in range(QUANTILES)]
        return {"choice": [stepped(0, step, round(value / step)) for value in values] if step else values}


def _weighted(share_below: Callable[[float], float], last: int, step: float) -> Form:
    """The multiples of the step from zero, each with the chance that a draw rounds to it."""
    shares = {at: share_below((at + 0.5) * step) - share_below((at - 0.5) * step) for at in range(last + 1)}
    shares = {at: float(f"{share:.4g}") for at, share in shares.items() if share > 0}
    return {"choice": [stepped(0, step, at) for at in shares], "weights": list(shares.values())}
