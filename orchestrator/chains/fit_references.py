"""`${fit:...}`: a needed sweep's laws, at the size and the tokens of the trial that asks."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.analysis.range_advice import buys_compute
from orchestrator.analysis.scaling import from_sweep
from orchestrator.analysis.scaling.fit import FEWEST_SIZES, Fit
from orchestrator.analysis.scaling.ladder import amount
from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_count
from orchestrator.core.metric_names import PARAMETERS, TOKENS
from orchestrator.core.values import exact_json, flatten, format_value, is_number, to_plain
from orchestrator.recipes import registry
from orchestrator.recipes.size_model import Sibling
from orchestrator.spec.references import Unresolved
from orchestrator.spec.space import walk
from orchestrator.spec.sweep import Spec

Lookup = Callable[[str], Any]
LONG_FORM = "Write ${fit:NAME,KEY,SIZE,TOKENS}, with numbers, or with keys that both specs have."


class Laws:
    def __init__(self, spec: Spec, analysis: Analysis) -> None:
        self.spec, self.analysis, self.results, self.name = spec, analysis, analysis.results, spec.settings.name
        self.doubts: list[str] = []
        self._fits: dict[tuple[str | None, ...], Fit] = {}

    def _axis(self, key: str) -> str | None:
        """None for the score."""
        axes = [name for _, name, _ in walk(self.spec.document.space)]
        if found := next((name for name in (key, f"params.{key}") if name in axes), None):
            return found
        if key in ("loss", self.spec.settings.objective[0].metric):
            return None
        raise SpecError(
            f"{self.name} does not tune {format_value(key)}, so it has no law for it.{did_you_mean(key, axes)}"
        )

    def value(self, key: str, place: Sequence[str], lookup: Lookup) -> float:
        axis, keys = self._axis(key), _keys(place)
        only = self._choices(lookup)
        if (name := (axis, *keys, exact_json(only))) not in self._fits:
            try:
                ladder = from_sweep.read(self.results, keys[0], keys[1], None, [axis] if axis else [], only)
            except SpecError as error:
                raise SpecError(re.sub(r"Name it with --\w+\.", LONG_FORM, str(error))) from None
            self._fits[name] = Fit(ladder)
        fit, first = self._fits[name], self.results.ranking.order[0]
        sibling = Sibling(flatten(first.trial.config), first.report.metrics if first.report else {})
        size, tokens = (_locate(x, lookup, sibling) for x in place or fit.ladder.keys)
        value = fit.setting(axis, size, tokens) if axis else float(f"{fit.predict(size, tokens)['loss']:.6g}")
        doubts = [*(fit.doubts() if axis else fit.warnings), *fit.doubts_at(size, tokens)]
        self.doubts = list(dict.fromkeys([*self.doubts, *doubts]))[:10]
        return value

    def _choices(self, lookup: Lookup) -> dict[str, Any]:
        """Where the ladder compares choices, such as optimizers, the asking trial's own gives its law."""
        analysis, found = self.analysis, {}
        for axis in analysis.dimensions:
            if axis.compared and axis.varies and not (axis.numeric or axis.label or buys_compute(analysis, axis)):
                with contextlib.suppress(Unresolved):
                    if (value := to_plain(lookup(axis.key))) in axis.values:
                        found[axis.key] = value
        return found

    def stand_in(self, key: str, place: Sequence[str], lookup: Lookup, values: dict[str, Any]) -> float:
        """Checks what can be known before the ladder has run. `values` are those of one of its trials."""
        axis = self._axis(key)
        if axis and not is_number(values.get(axis, 1)):
            raise SpecError(f"{axis} is {format_value(values[axis])} in {self.name}, and a law needs numbers.")
        usual = [PARAMETERS, TOKENS]
        if not self.spec.recipe.knows_run_length:
            names = from_sweep.SIZE_NAMES, from_sweep.TOKEN_NAMES
            usual = [next((x for x in own if f"params.{x}" in values), own[1]) for own in names]
        keys = [given or name for given, name in zip(_keys(place), usual, strict=True)]
        for name in place or keys:
            _locate(name, lookup, None)
        if (sizes := self._planned_sizes(keys[0])) < FEWEST_SIZES:
            raise SpecError(f"{self.name} has {format_count(sizes, 'size')}, and a law needs {FEWEST_SIZES} or more.")
        return values.get(axis, 1) if axis else 1.0

    def _planned_sizes(self, key: str) -> int:
        """Up to as many as a law needs, which is also the answer where only its reports will tell."""
        sizes = set()
        for planned in self.spec.cells:
            config = flatten(planned.first.shown()) | {"recipe": self.spec.settings.recipe}
            searched = planned.cell.dimensions()
            if any(name.startswith("model.") or name in (key, f"params.{key}") or "=" in name for name in searched):
                return FEWEST_SIZES
            try:
                sizes.add(_locate(key, _lookup_in(config), None))
            except SpecError:
                return FEWEST_SIZES
            if len(sizes) == FEWEST_SIZES:
                break
        return len(sizes)


def _keys(place: Sequence[str]) -> list[str | None]:
    """Those that the ladder is read by. A number stands only for the asking trial."""
    return [None if amount(text) else text for text in place] or [None, None]


def _lookup_in(config: dict[str, Any]) -> Lookup:
    def lookup(key: str) -> Any:
        if key not in config:
            raise Unresolved(key, key)
        return config[key]

    return lookup


def _locate(name: str, lookup: Lookup, sibling: Sibling | None) -> float:
    """A trial's size or tokens, before it has run."""
    if number := amount(name):
        return number
    name = TOKENS if name == "train.duration" else name
    for key in (name, f"params.{name}"):
        with contextlib.suppress(Unresolved):
            if number := amount(lookup(key)):
                return number
    with contextlib.suppress(Unresolved, ValueError, TypeError):
        recipe = registry.load(lookup("recipe"))
        if name == PARAMETERS and (number := recipe.size_model.parameters(lookup, sibling)):
            return number
        if name == TOKENS and (number := recipe.size_model.tokens(lookup)):
            return number
    advice = " It can where train.duration is in tokens, or for gpt in steps." * (name == TOKENS)
    raise SpecError(f"this trial's {name} cannot be told before it runs.{advice} {LONG_FORM}")
