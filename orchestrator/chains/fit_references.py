"""Answers `${fit:...}` from a needed sweep's scaling laws, at the size and the tokens of the trial that asks.

The needed sweep is a ladder: runs at several model sizes, to which the laws are fitted. The asking trial is the one
whose spec holds the reference. `${fit:NAME,KEY}` may end in two more arguments, SIZE and TOKENS, which the functions
here take as `size_and_tokens`. Each is a number or the name of a key.
"""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from orchestrator.analysis.scaling import from_sweep
from orchestrator.analysis.scaling.fit import FEWEST_SIZES, Fit
from orchestrator.analysis.scaling.ladder import amount
from orchestrator.analysis.size_axes import is_size_axis
from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_count
from orchestrator.core.metric_names import PARAMETERS, TOKENS
from orchestrator.core.values import exact_json, flatten, format_value, is_number, to_plain
from orchestrator.recipes import registry
from orchestrator.recipes.size_model import Lookup, Sibling
from orchestrator.spec.reference_syntax import Unresolved
from orchestrator.spec.space import walk
from orchestrator.spec.sweep import Spec

LONG_FORM_ADVICE = "Write ${fit:NAME,KEY,SIZE,TOKENS}, with numbers, or with keys that both specs have."
MAX_WARNINGS = 10


class FitReferences:
    """Fits the laws of one sweep as they are asked for, and collects the warnings about them."""

    def __init__(self, spec: Spec, analysis: Analysis) -> None:
        self.warnings: list[str] = []
        self._spec = spec
        self._name = spec.settings.name
        self._analysis = analysis
        self._fits: dict[tuple[str | None, ...], Fit] = {}

    def predict(self, key: str, size_and_tokens: Sequence[str], lookup: Lookup) -> float:
        """Return the best value of a tuned key, or the expected loss, for the trial whose keys `lookup` gives.

        `size_and_tokens` holds the reference's SIZE and TOKENS arguments. If it is empty, the trial's size and tokens
        are read under the same names as the sweep's.
        """
        axis = self._tuned_axis(key)
        fit = self._fit(axis, size_and_tokens, self._matching_choices(lookup))
        # A trial that has run tells what the keys alone cannot, such as the size of the tokenizer's vocabulary.
        best = self._analysis.outcome.ranking.order[0]
        sibling = Sibling(config=flatten(best.trial.config), metrics=best.report.metrics if best.report else {})
        size, tokens = (_planned_amount(name, lookup, sibling) for name in size_and_tokens or fit.ladder.keys)
        if axis:
            value = fit.setting(axis, size, tokens)
            warnings = list(fit.ladder_warnings())  # those about the loss law do not concern a setting
        else:
            value = float(f"{fit.predict(size, tokens)['loss']:.6g}")
            warnings = fit.warnings
        all_warnings = [*self.warnings, *warnings, *fit.warnings_at(size, tokens)]
        self.warnings = list(dict.fromkeys(all_warnings))[:MAX_WARNINGS]
        return value

    def stand_in(self, key: str, size_and_tokens: Sequence[str], lookup: Lookup, example: dict[str, Any]) -> float:
        """Check what can be known of a reference before the sweep has run, and return a placeholder to plan with.

        `example` holds the dotted keys of one of the sweep's trials. The placeholder is its value for the key, or else
        1. Raises SpecError if it is already clear that the reference cannot be answered.
        """
        axis = self._tuned_axis(key)
        if axis and not is_number(example.get(axis, 1)):
            raise SpecError(f"{axis} is {format_value(example[axis])} in {self._name}, and a law needs numbers.")
        size_key, tokens_key = _ladder_keys(size_and_tokens)
        size_key = size_key or self._guess_key(PARAMETERS, from_sweep.SIZE_NAMES, example)
        tokens_key = tokens_key or self._guess_key(TOKENS, from_sweep.TOKEN_NAMES, example)
        for name in size_and_tokens or (size_key, tokens_key):
            _planned_amount(name, lookup, sibling=None)  # raises if the asking trial's amount cannot be told
        sizes = self._count_planned_sizes(size_key)
        if sizes < FEWEST_SIZES:
            raise SpecError(f"{self._name} has {format_count(sizes, 'size')}, and a law needs {FEWEST_SIZES} or more.")
        return example.get(axis, 1) if axis else 1.0

    def _tuned_axis(self, key: str) -> str | None:
        """Return the sweep's axis that a reference's KEY means, or None if it asks for the loss.

        Raises SpecError if it is neither.
        """
        axes = [name for _, name, _ in walk(self._spec.document.space)]
        for candidate in (key, f"params.{key}"):
            if candidate in axes:
                return candidate
        if key in ("loss", self._spec.settings.objective[0].metric):
            return None
        raise SpecError(
            f"{self._name} does not tune {format_value(key)}, so it has no law for it.{did_you_mean(key, axes)}"
        )

    def _fit(self, axis: str | None, size_and_tokens: Sequence[str], choices: dict[str, Any]) -> Fit:
        """Return the scaling laws that are fitted to the sweep's trials with these choices, such as one optimizer.

        The fit has a law for the loss and, unless `axis` is None, one for the best value of that axis. It is cached,
        since every trial of the asking sweep needs it.
        """
        size_key, tokens_key = _ladder_keys(size_and_tokens)
        cache_key = (axis, size_key, tokens_key, exact_json(choices))
        if cache_key not in self._fits:
            tuned = [axis] if axis else []
            try:
                ladder = from_sweep.read(self._analysis.outcome, size_key, tokens_key, tuned=tuned, only=choices)
            except SpecError as error:  # it may advise an option of `sweep fit`, which a spec cannot give
                raise SpecError(re.sub(r"Name it with --\w+\.", LONG_FORM_ADVICE, str(error))) from None
            self._fits[cache_key] = Fit(ladder)
        return self._fits[cache_key]

    def _matching_choices(self, lookup: Lookup) -> dict[str, Any]:
        """Return the asking trial's value for each choice that the sweep compares, such as the optimizer.

        A choice here is a grid axis whose values are neither numbers nor variants, and that does not set the model's
        size. Each of its values has a law of its own. It is left out if the asking trial has none of those values.
        """
        choices = {}
        for axis in self._analysis.dimensions:
            if not (axis.makes_cells and axis.varies):
                continue
            if axis.is_numeric or axis.has_variants or is_size_axis(self._analysis, axis):
                continue
            with contextlib.suppress(Unresolved):
                value = to_plain(lookup(axis.key))
                if value in axis.values:
                    choices[axis.key] = value
        return choices

    def _guess_key(self, metric: str, usual_names: Sequence[str], example: dict[str, Any]) -> str:
        """Guess, before the sweep has run, under which name its trials will give their size or their tokens.

        A built-in training recipe reports `metric`. For other recipes, the guess is the first of `usual_names` that is
        a param in `example`, which holds the dotted keys of one of the sweep's trials.
        """
        is_training_recipe = self._spec.recipe.knows_run_length
        if is_training_recipe:
            return metric
        plain_name = usual_names[1]  # "size" or "tokens", which the user's code may yet report; [0] is `metric`
        return next((name for name in usual_names if f"params.{name}" in example), plain_name)

    def _count_planned_sizes(self, size_key: str) -> int:
        """Count the sizes that the sweep will run, up to as many as a law needs.

        If a size is searched, or cannot be told before its trial has run, the sweep is assumed to have enough.
        """
        sizes = set()
        for planned in self._spec.cells:
            if any(_may_set_size(name, size_key) for name in planned.cell.dimensions()):
                return FEWEST_SIZES
            config = flatten(planned.first.shown()) | {"recipe": self._spec.settings.recipe}
            try:
                sizes.add(_planned_amount(size_key, _lookup_in(config), sibling=None))
            except SpecError:
                return FEWEST_SIZES
            if len(sizes) == FEWEST_SIZES:
                break
        return len(sizes)


def _may_set_size(searched_name: str, size_key: str) -> bool:
    """Tell whether a searched dimension may change the model's size.

    A name with "=" lies inside a searched variant, and is assumed to.
    """
    return (
        searched_name.startswith("model.") or searched_name in (size_key, f"params.{size_key}") or "=" in searched_name
    )


def _ladder_keys(size_and_tokens: Sequence[str]) -> tuple[str | None, str | None]:
    """Return the keys under which the needed sweep's trials give their size and their tokens.

    Each is None, which asks for the default key, if the reference leaves that argument out or gives a number.
    """
    if not size_and_tokens:
        return None, None
    size, tokens = size_and_tokens
    return None if amount(size) else size, None if amount(tokens) else tokens


def _lookup_in(config: dict[str, Any]) -> Lookup:
    """Return a function that looks up a dotted key in this config, and raises Unresolved for a missing one."""

    def lookup(key: str) -> Any:
        if key not in config:
            raise Unresolved(key, key)
        return config[key]

    return lookup


def _planned_amount(name: str, lookup: Lookup, sibling: Sibling | None) -> float:
    """Return a trial's size or tokens before it has run.

    `name` is a number, one of the trial's keys or params, or a metric that its recipe can work out.

    `lookup` gives the trial's keys. `sibling` is a trial that has run, if there is one, from which the recipe learns
    what the keys do not tell. Raises SpecError if the amount cannot be told.
    """
    number = amount(name)
    if number:
        return number
    if name == "train.duration":  # it may be in steps, so the recipe must convert it
        name = TOKENS
    for key in (name, f"params.{name}"):
        with contextlib.suppress(Unresolved):
            number = amount(lookup(key))
            if number:
                return number
    number = _amount_by_recipe(name, lookup, sibling)
    if number:
        return number
    advice = " It can where train.duration is in tokens, or for gpt in steps." if name == TOKENS else ""
    raise SpecError(f"this trial's {name} cannot be told before it runs.{advice} {LONG_FORM_ADVICE}")


def _amount_by_recipe(metric: str, lookup: Lookup, sibling: Sibling | None) -> float | None:
    """Return the parameters or the tokens that the trial's recipe expects it to report, if its keys tell."""
    with contextlib.suppress(Unresolved, ValueError, TypeError):  # its keys have not been validated yet
        size_model = registry.load(lookup("recipe")).size_model
        if metric == PARAMETERS:
            return size_model.parameters(lookup, sibling)
        if metric == TOKENS:
            return size_model.tokens(lookup)
    return None
