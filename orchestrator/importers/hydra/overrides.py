"""Reads one Hydra override with Hydra's own parser, and gives it as a value or as one of our axes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.errors import HydraException

from orchestrator.core.errors import SpecError
from orchestrator.spec.forms import MAX_TRIALS
from orchestrator.spec.nodes import Origin


@dataclass
class Override:
    """One argument of a Hydra command line, such as `lr=0.1,0.01`."""

    text: str
    key: str  # with its + or ~, and its package
    origin: Origin
    parsed: HydraOverride

    @property
    def name(self) -> str:
        """The key without its + or ~."""
        return self.key.lstrip("+~")

    @property
    def group(self) -> str:
        """The name without its package, which is a config group's if it selects from one."""
        return str(self.parsed.key_or_group)

    @property
    def is_sweep(self) -> bool:
        """Whether it gives several values."""
        return bool(self.parsed.is_sweep_override())

    @property
    def is_deletion(self) -> bool:
        """Whether it removes its key from the config."""
        return self.key.startswith("~")

    @property
    def value(self) -> Any:
        """The one value of an override that is no sweep."""
        return _to_plain(self.parsed.value())

    def as_grid(self, options: Sequence[str]) -> list[Any]:
        """Return all values of a sweep, as Hydra's basic sweeper runs them. A glob chooses among `options`."""
        sweep = self.parsed.value()
        if self.parsed.is_interval_sweep():
            raise SpecError(f"{self.key} is an interval, which needs a search. Add hydra/sweeper=optuna.", self.origin)
        is_glob = hasattr(sweep, "include")
        if is_glob:
            names = sweep.filter(list(options))
            if not names:
                raise SpecError(f"{self.text} matches no config in the group {self.group}.", self.origin)
            return list(names)

        if self.parsed.is_range_sweep():
            # Hydra adds up a float's steps in binary, so they are rounded.
            numbers = itertools.islice(sweep.range(), MAX_TRIALS + 1)
            values = [float(f"{number:.15g}") if type(number) is float else number for number in numbers]
        else:
            values = [_to_plain(value) for value in sweep.list]
        if not 0 < len(values) <= MAX_TRIALS:
            raise SpecError(f"{self.key} must have from 1 to {MAX_TRIALS:,} values.", self.origin)
        return values

    def as_searched_axis(self, options: Sequence[str]) -> dict[str, Any]:
        """Return a sweep as the axis that the Optuna sweeper makes of it. For that sweeper a range includes its end."""
        sweep = self.parsed.value()
        if self.parsed.is_interval_sweep():
            whole = type(sweep.start) is int and type(sweep.end) is int
            return numeric_axis(sweep.start, sweep.end, whole=whole, log="log" in sweep.tags, step=None)
        if self.parsed.is_range_sweep() and not sweep.shuffle and sweep.step > 0:
            whole = all(type(number) is int for number in (sweep.start, sweep.stop, sweep.step))
            return numeric_axis(sweep.start, sweep.stop, whole=whole, log=False, step=sweep.step)
        return {"choice": self.as_grid(options)}


def parse_override(text: str, origin: Origin) -> Override:
    """Return the override that a text writes. Raises SpecError if Hydra cannot read it."""
    try:
        parsed = OverridesParser.create().parse_overrides([text])[0]
    except (HydraException, RecursionError) as error:
        first_line = str(error).splitlines()[0]
        raise SpecError(f"Hydra cannot read {text[:200]}: {first_line[:300]}", origin) from None
    return Override(text=text, key=parsed.get_key_element(), origin=origin, parsed=parsed)


def numeric_axis(low: float, high: float, *, whole: bool, log: bool, step: float | None) -> dict[str, Any]:
    """Return our axis for one of Optuna's numeric distributions. With a step, it ends at the last whole step.

    `whole` asks for integers. A log axis ignores `step`.
    """
    form = "int" if whole else "uniform"
    if log:
        return {f"log{form}": [low, high]}
    if not step or step < 0 or (whole and step == 1):
        return {form: [low, high]}
    step_count = math.floor((high - low) / step + 1e-9)  # rounding in the division must not lose the last step
    return {form: [low, round(low + step_count * step, 12)], "step": step}


def _to_plain(value: object) -> Any:
    """Return a parsed value with plain texts in place of Hydra's quoted strings."""
    if isinstance(value, dict):
        return {str(_to_plain(name)): _to_plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_to_plain(item) for item in value]
    return getattr(value, "text", value)
