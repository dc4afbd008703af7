"""Lists the forms in which an axis is written, and builds the axis of each form that takes two numbers.

A form is the key that says which kind of axis a mapping is, such as `uniform` in `{uniform: [0, 1]}`.
"""

import math
from collections.abc import Collection, Mapping

from orchestrator.core.errors import SpecError
from orchestrator.core.values import as_text, format_value
from orchestrator.spec.axes import Grid, Interval, Normal, Setting, without_float_noise
from orchestrator.spec.nodes import Node, Origin

MAX_TRIALS = 100_000
MAX_NUMBER = 1e300
MAX_STEPS = 1e18  # between the ends of a stepped axis
MAX_KEY_DOTS = 50
NORMAL_REACH = 5  # the deviations from the mean within which a normal axis draws
MAX_LOGARITHM = 600  # e to this power is still well within a float

EXAMPLES = {
    "grid": "{grid: [a, b]}",
    "range": "{range: [2, 8], step: 2}",
    "logrange": "{logrange: [1e-5, 1e-3], count: 3}",
    "choice": "{choice: [a, b]}",
    "uniform": "{uniform: [lo, hi]}",
    "loguniform": "{loguniform: [lo, hi]}",
    "int": "{int: [lo, hi]}",
    "logint": "{logint: [lo, hi]}",
    "normal": "{normal: [mean, sd]}",
    "lognormal": "{lognormal: [mean, sd]}",
    "value": "{value: x}",
}
# The one further key that each form takes, if any.
OPTIONS = dict.fromkeys(EXAMPLES, "step") | {"grid": "", "value": "", "logrange": "count", "choice": "weights"}
RECOMMENDED_SEARCH = "{search: recommended}"
BORROWED_OPTIONS = {"near": "factor", "top": "count"}


def check_key(key: str, origin: Origin) -> None:
    """Raise SpecError if a dotted key has an empty part or too many parts."""
    if "" in key.split(".") or key.count(".") > MAX_KEY_DOTS:
        raise SpecError(f"{key[:80]!r} is not a key: dots go between names, at most {MAX_KEY_DOTS} of them.", origin)


def is_recommended_search(mapping: Mapping[str, Node]) -> bool:
    """Tell whether a mapping holds `search: recommended`. With any other value, `search` is an ordinary key."""
    return "search" in mapping and mapping["search"].value == "recommended"


def looks_like_axis(mapping: Mapping[str, Node]) -> bool:
    """Tell whether a mapping holds one axis form with a list, and nothing else but that form's option."""
    if is_recommended_search(mapping):
        return True
    forms = [name for name, node in mapping.items() if name in EXAMPLES and isinstance(node.value, list)]
    return len(forms) == 1 and set(mapping) <= {forms[0], OPTIONS[forms[0]]}


def borrowed_form(mapping: Mapping[str, Node], needed: Collection[str]) -> str | None:
    """Return "near" or "top" if the mapping has that key and its value is among the `needed` sweeps, or else None."""
    for form in BORROWED_OPTIONS:
        if form in mapping:
            name = as_text(mapping[form].value)
            if isinstance(name, str) and name in needed:
                return form
    return None


def numeric_axis(
    form: str, first: float, second: float, option: float | None, origin: Origin
) -> Grid | Interval | Normal:
    """Return the axis `{form: [first, second]}`. Raises ValueError with the rule that it breaks.

    `option` is the `count` of a `logrange`, or the `step` of any other form. It is None if the spec gives none.
    """
    if form in ("normal", "lognormal"):
        return _normal(form, mean=first, deviation=second, step=option, origin=origin)
    if first > second:
        raise ValueError(f"the bounds are reversed, so write [{format_value(second)}, {format_value(first)}]")
    if form.startswith("log") and first < 1 / MAX_NUMBER:
        raise ValueError(f"a log range must lie above zero, but starts at {format_value(first)}")
    if form == "logrange":
        return _log_range(low=first, high=second, count=option, origin=origin)
    interval = _interval(form, low=first, high=second, step=option, origin=origin)
    return _grid_of_steps(interval) if form == "range" else interval


def _normal(form: str, mean: float, deviation: float, step: float | None, origin: Origin) -> Normal:
    """Return a normal or log-normal axis. Raises ValueError if its draws would overflow, or have too many steps."""
    if deviation <= 0:
        raise ValueError(f"the deviation must be above zero, not {format_value(deviation)}")
    largest_draw = abs(mean) + NORMAL_REACH * deviation
    if form == "lognormal":
        if largest_draw > MAX_LOGARITHM:
            raise ValueError("the mean and deviation are those of the logarithm, and these overflow")
        largest_draw = math.exp(mean + NORMAL_REACH * deviation)
    if step and largest_draw / step > MAX_STEPS:
        raise ValueError("the step is too small for these values")
    return Normal(form=form, mean=mean, deviation=deviation, step=step, origin=origin)


def _log_range(low: float, high: float, count: float | None, origin: Origin) -> Grid:
    """Return a grid of `count` values from `low` to `high`, evenly spaced in their logarithm."""
    if count is None or count != int(count) or not 2 <= count <= MAX_TRIALS:
        raise ValueError(f"count must be a whole number from 2 to {MAX_TRIALS:,}")
    log_low = math.log(low)
    log_step = (math.log(high) - log_low) / (count - 1)
    inner = [without_float_noise(math.exp(log_low + index * log_step)) for index in range(1, int(count) - 1)]
    if isinstance(low, int) and isinstance(high, int):
        inner = [int(value) if value.is_integer() else value for value in inner]
    return Grid([Setting(value, origin) for value in [low, *inner, high]], origin)


def _interval(form: str, low: float, high: float, step: float | None, origin: Origin) -> Interval:
    """Return an interval. The integer forms, and a `range` without a step, take whole numbers and step by 1."""
    if "int" in form or (form == "range" and step is None):
        if any(number != int(number) for number in (low, high, step or 1)):
            raise ValueError("a step is needed" if form == "range" else "the bounds and the step must be whole")
        low = int(low)
        high = int(high)
        step = int(step or 1)
    if step and (high - low) / step > MAX_STEPS:
        raise ValueError("the step is too small for these bounds")
    return Interval(form=form, low=low, high=high, step=step, origin=origin)


def _grid_of_steps(interval: Interval) -> Grid:
    """Return a grid with every value of a stepped interval."""
    count = interval.count
    assert count is not None
    if count > MAX_TRIALS:
        raise ValueError(f"its {count:,} values pass the limit of {MAX_TRIALS:,} trials")
    return Grid([Setting(interval.nth(index), interval.origin) for index in range(count)], interval.origin)
