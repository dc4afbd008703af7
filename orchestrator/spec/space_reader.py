"""Reads what one file or override writes under `space` into axes.

A form is the key that says which kind of axis a mapping is, such as `uniform`. A mapping without one is a section,
whose keys are read as further axes. A variant is a named set of values or axes under `grid` or `choice`.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import as_text, canonical_json, exact_json, format_value, is_number, is_within, to_plain
from orchestrator.spec import foreign_axes, foreign_syntax, forms, needs
from orchestrator.spec.axes import (
    Axis,
    Borrowed,
    Choice,
    Grid,
    Interval,
    Recommended,
    RecommendedSearch,
    Setting,
    Space,
    Variants,
)
from orchestrator.spec.forms import BORROWED_OPTIONS, EXAMPLES, MAX_NUMBER, MAX_TRIALS, OPTIONS
from orchestrator.spec.nodes import Node, Origin

DEFAULT_FACTOR_OR_COUNT = 3  # of `near` and `top`
MAX_FACTOR = 1e9


class SpaceReader:
    """Reads axes, and goes on after a mistake so that all mistakes are found.

    Args:
        problems: The list to which it adds each mistake.
        warnings: The list to which it adds what is valid but may not be meant.
        broken: The set to which it adds each key that has a mistake.
        needed: The names of the sweeps that `near` and `top` may name.
        layer: The number of the file or the override that is read.
    """

    def __init__(
        self, problems: list[Problem], warnings: list[Problem], broken: set[str], needed: Collection[str], layer: int
    ) -> None:
        self._problems = problems
        self._warnings = warnings
        self._broken = broken
        self._needed = needed
        self._layer = layer
        self._variant_depth = 0  # how many variants lie around the axis that is being read

    def read(self, entries: Iterable[tuple[str, Node]]) -> dict[str, Axis | None]:
        """Return the axes by dotted key. None stands for a key that is null, which removes an inherited axis."""
        space: dict[str, Axis | None] = {}
        lines: dict[str, int] = {}
        for name, node in entries:
            for key, axis, origin in self._axes_under(name, node):
                if key in space:
                    message = f"space.{key} is given twice, here and on line {lines[key]}. Keep one."
                    self._problems.append(origin.problem(message))
                space[key] = axis
                lines[key] = origin.line
        return space

    def _axes_under(self, key: str, node: Node) -> Iterator[tuple[str, Axis | None, Origin]]:
        """Yield the axis that a node is, or all the axes in it if it is a section, each with its key and place."""
        try:
            forms.check_key(key, node.origin)
            if node.value is None:
                yield key, None, node.origin
                return
            axis = self._read_axis(key, node)
            if axis:
                yield key, axis, node.origin
                return
            self._check_section(key, node)
            for name, child in node.value.items():
                yield from self._axes_under(f"{key}.{name}", child)
        except SpecError as error:
            self._problems += error.problems
            self._broken.add(key)

    def _read_axis(self, key: str, node: Node) -> Axis | None:
        """Return the axis that a node writes, or None if it is a mapping without any axis form."""
        if not isinstance(node.value, dict):
            self._refuse_list_of_foreign_axes(key, node)
            return Grid(_listed_values(key, node), node.origin, warning=self._text_meant_as_axis(key, node))
        if forms.is_recommended_search(node.value):
            if len(node.value) > 1:
                raise SpecError(f"space.{key}: {forms.RECOMMENDED_SEARCH} takes nothing else.", node.origin)
            return RecommendedSearch(node.origin)
        form = forms.borrowed_form(node.value, self._needed)
        if form:
            return self._read_borrowed(key, form, node)
        # This looks like `near` or `top`, but names no needed sweep. In a spec without `needs` it may be a section of
        # ordinary keys, so there `_check_section` only warns.
        unknown_sweep = _borrowed_sweep_name(node.value, require_option=True)
        if unknown_sweep and self._needed:
            message = needs.not_needed_message(unknown_sweep, sorted(self._needed))
            raise SpecError(f"space.{key}: {message}", node.origin)
        self._refuse_foreign_axis(key, node)
        if any(name in EXAMPLES for name in node.value):
            return self._read_form(key, node)
        return None

    def _refuse_foreign_axis(self, key: str, node: Node) -> None:
        """Raise SpecError if a mapping describes an axis in another tool's words."""
        axis = foreign_axes.recognise(node.data(), is_in_a_variant=self._variant_depth > 0)
        if not axis:
            return
        message = f"space.{key}: {axis.written} is not an axis form. Write {EXAMPLES[axis.form]}"
        message += f", which here is {axis.translation}." if axis.translation else "."
        message += f" To set keys of those names, write each dotted, as in {key}.{next(iter(node.value))}."
        raise SpecError(message, node.origin)

    def _refuse_list_of_foreign_axes(self, key: str, node: Node) -> None:
        """Raise SpecError if `params` itself is a list of axes with a name in each, as some tools write their space."""
        first = node.as_list()[:1]
        if key == "params" and first and isinstance(first[0].value, dict):
            name = first[0].value.get("name") or first[0].value.get("Name") or first[0].value.get("parameterId")
            if name:
                self._refuse_foreign_axis(f"params.{name.value}", first[0])

    def _check_section(self, key: str, node: Node) -> None:
        """Raise SpecError, or warn, if a mapping that has no axis form looks as if it was meant to be an axis."""
        suggestion = foreign_syntax.suggest_for_mapping(node.value)
        if suggestion:
            message = f"space.{key}: {suggestion.written} is not an axis form. Write {EXAMPLES[suggestion.form]}."
            if " " not in suggestion.written:
                message += f" To sweep a key of that name, write it dotted: {key}.{suggestion.written}."
            raise SpecError(message, node.origin)
        search = node.value["search"].value if node.value.keys() == {"search"} else None
        if isinstance(search, str) and did_you_mean(search, ["recommended"]):
            raise SpecError(f"space.{key}: the form is {forms.RECOMMENDED_SEARCH}, not {search}.", node.origin)
        if not node.value:
            raise SpecError(f"space.{key} is empty. Give it values, or null to remove it.", node.origin)
        unknown_sweep = _borrowed_sweep_name(node.value, require_option=False)
        if unknown_sweep:
            reason = needs.not_needed_message(unknown_sweep, sorted(self._needed))
            self._warnings.append(node.origin.problem(f"space.{key} is read as ordinary keys, since {reason}"))

    def _text_meant_as_axis(self, key: str, node: Node) -> Problem | None:
        """Return a warning if a key's only value is a text that looks like an axis, such as `range(5)` or `1,2`."""
        items = node.as_list()
        if len(items) != 1 or not isinstance(items[0].value, str):
            return None
        text = items[0].value
        # In a variant a fixed value is the usual thing, so there only a call is suspect.
        suggestion = foreign_syntax.suggest_for_text(text, calls_only=self._variant_depth > 0)
        if not suggestion:
            return None
        return node.origin.problem(
            f"space.{key} is one fixed value, the text `{format_value(text)}`. To sweep it, write {suggestion}. "
            "If the text is meant, write {value: ...}."
        )

    def _read_borrowed(self, key: str, form: str, node: Node) -> Borrowed:
        """Return the axis `{near: NAME, factor: 3}` or `{top: NAME, count: 3}`."""
        option = BORROWED_OPTIONS[form]
        for name in node.value:
            if name not in (form, option):
                message = f"space.{key}: {form} takes only {option}, not {name}. The form is {needs.FORMS[form]}."
                raise SpecError(message, node.origin)
        number = to_plain(node.value[option].data()) if option in node.value else DEFAULT_FACTOR_OR_COUNT
        if form == "near" and not (is_number(number) and 1 < number <= MAX_FACTOR):
            raise SpecError(f"space.{key}: factor must be a number above 1, not {format_value(number)}.", node.origin)
        if form == "top" and not (type(number) is int and 0 < number <= MAX_TRIALS):
            message = f"space.{key}: count must be a whole number above 0, not {format_value(number)}."
            raise SpecError(message, node.origin)
        sweep_name = as_text(node.value[form].value)
        return Borrowed(form=form, name=sweep_name, number=number, origin=node.origin, layer=self._layer)

    def _read_form(self, key: str, node: Node) -> Axis:
        """Return the axis of a mapping that has one of our forms among its keys."""
        form = next(name for name in node.value if name in EXAMPLES)
        body: Node = node.value[form]
        option_node = node.value.get(OPTIONS[form])
        option = to_plain(option_node.data()) if option_node else None
        try:
            _check_form_keys(key, form, node.value)
            if form == "value":
                return Grid([Setting(body.data(), node.origin)], node.origin)
            if form == "grid" and body.value == "recommended":
                return Recommended(node.origin)
            if form in ("grid", "choice"):
                return self._read_listed(key, form, body, option, node.origin)
            return self._read_numeric(key, form, body, option, node.origin)
        except ValueError as broken_rule:
            raise SpecError(f"space.{key}: {broken_rule}. The form is {EXAMPLES[form]}.", node.origin) from None

    def _read_listed(self, key: str, form: str, body: Node, weights: Any, origin: Origin) -> Axis:
        """Return a grid or a choice, over values or over named variants. Raises ValueError with the rule it breaks."""
        if not isinstance(body.value, list | dict) or not body.value:
            rule = f"{form} takes a list of values or named variants"
            hint = did_you_mean(body.value, ["recommended"]) if isinstance(body.value, str) else ""
            raise ValueError(f"{rule}.{hint.rstrip('?')}" if hint else rule)
        if weights is not None and not _are_valid_weights(weights, len(body.value)):
            raise ValueError(f"weights must be {len(body.value)} numbers, none negative and not all zero")

        if isinstance(body.value, list):
            options = _listed_values(key, body)
            return _choice(key, options, weights, origin) if form == "choice" else Grid(options, origin)
        variants = body.value
        if weights:  # a variant of weight zero is left out
            variants = {name: variants[name] for name, weight in zip(variants, weights, strict=True) if weight}
            weights = [weight for weight in weights if weight]
        spaces = {name: self._read_variant(key, name, variant) for name, variant in variants.items()}
        return Variants(spaces=spaces, searched=form == "choice", weights=weights, origin=origin)

    def _read_variant(self, key: str, name: str, node: Node) -> Space:
        """Return the space of the variant `name` of the axis `key`.

        Inside a variant, null is a fixed value, since there is no inherited axis for it to remove.
        """
        if node.value is not None and not isinstance(node.value, dict):
            raise SpecError(f"space.{key}: the variant {name} must map keys to values or axes.", node.origin)
        self._variant_depth += 1
        axes = self.read((node.value or {}).items())
        self._variant_depth -= 1
        null = Grid([Setting(None, node.origin)], node.origin)
        return {inner_key: null if axis is None else axis for inner_key, axis in axes.items()}

    def _read_numeric(self, key: str, form: str, body: Node, option: Any, origin: Origin) -> Axis:
        """Return the axis of a form that takes two numbers. Raises ValueError with the rule that it breaks."""
        pair = to_plain(body.data())
        is_pair = isinstance(pair, list) and len(pair) == 2
        if not is_pair or not all(is_number(number) and abs(number) < MAX_NUMBER for number in pair):
            raise ValueError(f"{form} takes two finite numbers, not {format_value(pair)}")
        if option is not None and not (is_number(option) and 0 < option < MAX_NUMBER):
            raise ValueError(f"{OPTIONS[form]} must be a number above zero, not {format_value(option)}")

        axis = forms.numeric_axis(form, pair[0], pair[1], option, origin)
        if isinstance(axis, Interval):
            _, last = axis.ends()
            if last != axis.high:
                message = (
                    f"space.{key}: steps of {format_value(axis.step)} from {format_value(axis.low)} "
                    f"end at {format_value(last)}, below {format_value(axis.high)}."
                )
                self._warnings.append(origin.problem(message))
        return axis


def _borrowed_sweep_name(mapping: Mapping[str, Node], require_option: bool) -> str | None:
    """Return NAME if a mapping is exactly `{near: NAME, factor: ...}` or `{top: NAME, count: ...}`, or else None.

    Unless `require_option` is set, `factor` or `count` may be missing.
    """
    for form, option in BORROWED_OPTIONS.items():
        has_both_keys = mapping.keys() == {form, option}
        if has_both_keys or (not require_option and mapping.keys() == {form}):
            name = mapping[form].value
            return name if isinstance(name, str) else None
    return None


def _check_form_keys(key: str, form: str, names: Collection[str]) -> None:
    """Raise ValueError if an axis has any key beside its form and that form's option."""
    for name in names:
        if name in EXAMPLES and name != form:
            raise ValueError(f"an axis has one form, but this has {form} and {name}")
    for name in names:
        if name not in (form, OPTIONS[form]):
            allowed = f"only {OPTIONS[form]}" if OPTIONS[form] else "nothing else"
            raise ValueError(f"{form} takes {allowed}, not {name} (to sweep a key named {form}, write {key}.{form})")


def _listed_values(key: str, node: Node) -> list[Setting]:
    """Return the values of a list, or a single value as a list of one."""
    items = node.as_list()
    if not items:
        raise SpecError(f"space.{key} has no values. Write {{value: []}} for an empty list.", node.origin)
    if len(items) > MAX_TRIALS:
        raise SpecError(f"space.{key} has more values than the limit of {MAX_TRIALS:,} trials.", node.origin)
    return [Setting(item.data(), item.origin) for item in items]


def _are_valid_weights(weights: object, count: int) -> bool:
    """Tell whether this is a list of `count` numbers, none negative and not all zero."""
    if not isinstance(weights, list) or len(weights) != count:
        return False
    return all(is_number(weight) and 0 <= weight < MAX_NUMBER for weight in weights) and any(weights)


def _choice(key: str, options: list[Setting], weights: list[float] | None, origin: Origin) -> Choice:
    """Return a choice in which equal options are one, with their weights added, and options of weight zero are gone."""
    to_json = exact_json if is_within(key, "params") else canonical_json  # the user's code tells 1 from 1.0
    distinct: dict[str, Setting] = {}
    totals: dict[str, float] = {}
    for option, weight in zip(options, weights or [1] * len(options), strict=True):
        if weight:
            text = to_json(option.value)
            distinct.setdefault(text, option)
            totals[text] = totals.get(text, 0) + weight
    return Choice(options=list(distinct.values()), weights=list(totals.values()) if weights else None, origin=origin)
