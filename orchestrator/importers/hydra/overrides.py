"""One Hydra override, read by Hydra's own parser, as a value or an axis."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.importers.hydra.app import App
from orchestrator.spec.forms import MAX_TRIALS
from orchestrator.spec.reading import Origin


@dataclass
class Override:
    text: str
    key: str  # with its + or ~, and its package
    origin: Origin
    parsed: Any

    @property
    def name(self) -> str:
        return self.key.lstrip("+~")

    @property
    def is_sweep(self) -> bool:
        return bool(self.parsed.is_sweep_override())

    @property
    def value(self) -> Any:
        return _plain(self.parsed.value())

    def options(self, app: App) -> list[Any]:
        """All its values, as Hydra's basic sweeper runs them."""
        sweep = self.parsed.value()
        if self.parsed.is_interval_sweep():
            raise SpecError(f"{self.key} is an interval, which needs a search. Add hydra/sweeper=optuna.", self.origin)
        if hasattr(sweep, "include"):  # a glob
            if not (names := sweep.filter(app.options(self.parsed.key_or_group))):
                raise SpecError(f"{self.text} matches no config in {app.root / self.parsed.key_or_group}.", self.origin)
            return list(names)
        values = list(itertools.islice(sweep.range(), MAX_TRIALS + 1)) if self.parsed.is_range_sweep() else sweep.list
        if not 0 < len(values) <= MAX_TRIALS:
            raise SpecError(f"{self.key} must have from 1 to {MAX_TRIALS:,} values.", self.origin)
        # Hydra adds up a float's steps in binary.
        return [float(f"{x:.15g}") if self.parsed.is_range_sweep() and type(x) is float else _plain(x) for x in values]

    def distribution(self, app: App) -> dict[str, Any]:
        """As the Optuna sweeper reads it. There a range includes its end."""
        sweep = self.parsed.value()
        if self.parsed.is_interval_sweep():
            whole = type(sweep.start) is int and type(sweep.end) is int
            return numeric(sweep.start, sweep.end, whole, "log" in sweep.tags, None)
        if self.parsed.is_range_sweep() and not sweep.shuffle and sweep.step > 0:
            whole = all(type(x) is int for x in (sweep.start, sweep.stop, sweep.step))
            return numeric(sweep.start, sweep.stop, whole, False, sweep.step)
        return {"choice": self.options(app)}


def numeric(low: float, high: float, whole: bool, log: bool, step: float | None) -> dict[str, Any]:
    form = "log" * log + ("int" if whole else "uniform")
    if log or not step or step < 0 or (whole and step == 1):
        return {form: [low, high]}
    return {form: [low, round(low + math.floor((high - low) / step + 1e-9) * step, 12)], "step": step}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(_plain(name)): _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else getattr(value, "text", value)


def parse(text: str, origin: Origin) -> Override:
    try:
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException
    except ImportError:
        raise SpecError("Overrides are read by Hydra's own parser: pip install hydra-core") from None
    try:
        parsed = OverridesParser.create().parse_overrides([text])[0]
    except (HydraException, RecursionError) as error:
        raise SpecError(f"Hydra cannot read {text[:200]}: {str(error).splitlines()[0][:300]}", origin) from None
    return Override(text, parsed.get_key_element(), origin, parsed)
