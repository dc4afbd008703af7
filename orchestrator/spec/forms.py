"""Reads the axis forms under `space`."""

import difflib
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import as_text, canonical_json, exact_json, format_value, is_number, is_within, to_plain
from orchestrator.spec import needs
from orchestrator.spec.axes import Axis, Borrowed, Choice, Grid, Interval, Normal, Recommended, Setting, Space, Variants
from orchestrator.spec.foreign import as_axis
from orchestrator.spec.reading import Node, Origin

MAX_TRIALS = 100_000
LARGEST = 1e300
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
OPTIONS = dict.fromkeys(EXAMPLES, "step") | {"grid": "", "value": "", "logrange": "count", "choice": "weights"}
BORROWED_OPTIONS = {"near": "factor", "top": "count"}
# Other tools' spellings, in lower case and without separators.
FOREIGN = {
    "grid": "values gridsearch list",
    "choice": "choices categorical oneof options probabilities weights",
    "uniform": "quniform float randfloat interval distribution",
    "loguniform": "loguniformvalues qloguniform qloguniformvalues logfloat invloguniform invloguniformvalues",
    "int": "randint qrandint intuniform integer uniformint",
    "logint": "lograndint qlograndint intloguniform",
    "normal": "randn qrandn qnormal gaussian",
    "lognormal": "qlognormal",
    "range": "linspace arange step",
    "logrange": "logspace geomspace count",
    "value": "constant",
}
MEANT = {spelling: form for form, spellings in FOREIGN.items() for spelling in [form, *spellings.split()]}


def check_key(name: str, origin: Origin) -> None:
    if "" in name.split(".") or name.count(".") > 50:
        raise SpecError(f"{name[:80]!r} is not a key: dots go between names, at most 50 of them.", origin)


def is_distribution(mapping: dict[str, Node]) -> bool:
    """Whether a mapping outside `space` was meant as an axis."""
    forms = [name for name in mapping if name in EXAMPLES and isinstance(mapping[name].value, list)]
    return len(forms) == 1 and set(mapping) <= {forms[0], OPTIONS[forms[0]]}


def borrowing(mapping: dict[str, Node], needed: Collection[str]) -> str | None:
    """`near` or `top`, where it names a needed sweep. Anywhere else those are ordinary keys."""
    names = {form: as_text(mapping[form].value) for form in BORROWED_OPTIONS if form in mapping}
    return next((form for form, name in names.items() if isinstance(name, str) and name in needed), None)


def _misnamed(mapping: dict[str, Node], whole: bool) -> str | None:
    """The name in what is one of those forms but for that name. Unless it is `whole`, its option may be left out."""
    for form, option in BORROWED_OPTIONS.items():
        if mapping.keys() in ({form, option}, {form, option} if whole else {form}):
            return mapping[form].value if isinstance(mapping[form].value, str) else None
    return None


def _meant(mapping: dict[str, Node]) -> tuple[str, str] | None:
    """The key that is a near miss or another tool's spelling, and our form for it."""
    for low, high in (("min", "max"), ("low", "high"), ("lower", "upper")):
        if low in mapping and high in mapping:
            log = "log" in mapping or "log" in str(getattr(mapping.get("distribution"), "value", ""))
            whole = all(isinstance(mapping[end].value, int) for end in (low, high))
            return f"{low} with {high}", "loguniform" if log else "int" if whole else "uniform"
    for name, node in mapping.items():
        bare = re.sub(r"[-_:= ]", "", name.lower())
        if bare in MEANT:
            return name, MEANT[bare]
        if isinstance(node.value, list) and "." not in name:
            close = difflib.get_close_matches(bare, EXAMPLES, 1, 0.82) if 5 < len(bare) < 20 else []
            close += [form for form in EXAMPLES if len(form) > 3 and sorted(form) == sorted(bare)]
            if close:
                return name, close[0]
    return None


class SpaceReader:
    """Collects every mistake, and notes in `broken` the keys that had one."""

    def __init__(
        self, problems: list[Problem], warnings: list[Problem], broken: set[str], needed: Collection[str], layer: int
    ) -> None:
        self.problems, self.warnings, self.broken = problems, warnings, broken
        self.needed, self.layer = needed, layer
        self._variants = 0  # how many lie around the axis that is being read

    def read(self, entries: Iterator[tuple[str, Node]]) -> dict[str, Axis | None]:
        """None stands for an axis that is removed."""
        space: dict[str, Axis | None] = {}
        lines: dict[str, int] = {}
        for name, node in entries:
            for key, axis, origin in self._axes(name, node):
                if key in space:
                    twice = f"space.{key} is given twice, here and on line {lines[key]}. Keep one."
                    self.problems.append(origin.problem(twice))
                space[key], lines[key] = axis, origin.line
        return space

    def _axes(self, key: str, node: Node) -> Iterator[tuple[str, Axis | None, Origin]]:
        try:
            check_key(key, node.origin)
            if node.value is None:
                yield key, None, node.origin
            elif not isinstance(node.value, dict):
                yield key, Grid(self._options(key, node), node.origin, self._doubt(key, node)), node.origin
            elif form := borrowing(node.value, self.needed):
                yield key, self._borrowed(key, form, node), node.origin
            elif self.needed and (name := _misnamed(node.value, whole=True)):
                raise SpecError(f"space.{key}: {needs.lacking(name, sorted(self.needed))}", node.origin)
            elif set(node.value) & set(EXAMPLES):
                yield key, self._form(key, node), node.origin
            elif mistake := _meant(node.value):
                written, form = mistake
                dotted = "" if " " in written else f" To sweep a key of that name, write it dotted: {key}.{written}."
                message = f"space.{key}: {written} is not an axis form. Write {EXAMPLES[form]}.{dotted}"
                raise SpecError(message, node.origin)
            elif not node.value:
                raise SpecError(f"space.{key} is empty. Give it values, or null to remove it.", node.origin)
            else:
                if name := _misnamed(node.value, whole=False):
                    doubt = f"space.{key} is read as ordinary keys, since {needs.lacking(name, sorted(self.needed))}"
                    self.warnings.append(node.origin.problem(doubt))
                for name, child in node.value.items():
                    yield from self._axes(f"{key}.{name}", child)
        except SpecError as error:
            self.problems += error.problems
            self.broken.add(key)

    def _borrowed(self, key: str, form: str, node: Node) -> Borrowed:
        option, example = BORROWED_OPTIONS[form], needs.FORMS[form]
        if extra := [name for name in node.value if name not in (form, option)]:
            raise SpecError(
                f"space.{key}: {form} takes only {option}, not {extra[0]}. The form is {example}.", node.origin
            )
        number = to_plain(node.value[option].data()) if option in node.value else 3
        if form == "near" and not (is_number(number) and 1 < number <= 1e9):
            raise SpecError(f"space.{key}: factor must be a number above 1, not {format_value(number)}.", node.origin)
        if form == "top" and not (type(number) is int and 0 < number <= MAX_TRIALS):
            raise SpecError(
                f"space.{key}: count must be a whole number above 0, not {format_value(number)}.", node.origin
            )
        return Borrowed(form, as_text(node.value[form].value), number, node.origin, self.layer)

    def _doubt(self, key: str, node: Node) -> Problem | None:
        """In a variant a fixed value is the usual thing, so there only a call is doubted."""
        text = node.value[0].value if isinstance(node.value, list) and len(node.value) == 1 else node.value
        if not isinstance(text, str) or not (form := as_axis(text, MEANT, calls_only=self._variants > 0)):
            return None
        return node.origin.problem(
            f"space.{key} is one fixed value, the text `{format_value(text)}`. To sweep it, write {EXAMPLES.get(form, form)}. "
            "If the text is meant, write {value: ...}."
        )

    def _options(self, key: str, node: Node) -> list[Setting]:
        items = node.value if isinstance(node.value, list) else [node]
        if not items:
            raise SpecError(f"space.{key} has no values. Write {{value: []}} for an empty list.", node.origin)
        if len(items) > MAX_TRIALS:
            raise SpecError(f"space.{key} has more values than the limit of {MAX_TRIALS:,} trials.", node.origin)
        return [Setting(item.data(), item.origin) for item in items]

    def _form(self, key: str, node: Node) -> Axis:
        origin = node.origin
        form, *others = [name for name in node.value if name in EXAMPLES]
        body: Node = node.value[form]

        def wrong(rule: str) -> SpecError:
            return SpecError(f"space.{key}: {rule}. The form is {EXAMPLES[form]}.", origin)

        if others:
            raise wrong(f"an axis has one form, but this has {form} and {others[0]}")
        if extra := [name for name in node.value if name not in (form, OPTIONS[form])]:
            allowed = f"only {OPTIONS[form]}" if OPTIONS[form] else "nothing else"
            raise wrong(f"{form} takes {allowed}, not {extra[0]} (to sweep a key named {form}, write {key}.{form})")
        option = to_plain(node.value[OPTIONS[form]].data()) if OPTIONS[form] in node.value else None
        if form == "value":
            return Grid([Setting(body.data(), origin)], origin)
        if form == "grid" and body.value == "recommended":
            return Recommended(origin)
        if form in ("grid", "choice"):
            if not isinstance(body.value, list | dict) or not body.value:
                hint = did_you_mean(body.value, ["recommended"]).rstrip("?") if isinstance(body.value, str) else ""
                raise wrong(f"{form} takes a list of values or named variants{hint and '.' + hint}")
            if option is not None and not (
                isinstance(option, list)
                and len(option) == len(body.value)
                and all(is_number(weight) and 0 <= weight < LARGEST for weight in option)
                and any(option)
            ):
                raise wrong(f"weights must be {len(body.value)} numbers, none negative and not all zero")
            return self._listed(key, body, form == "choice", option, origin)
        pair = to_plain(body.data())
        if not (isinstance(pair, list) and len(pair) == 2 and all(is_number(x) and abs(x) < LARGEST for x in pair)):
            raise wrong(f"{form} takes two finite numbers, not {format_value(pair)}")
        if option is not None and not (is_number(option) and 0 < option < LARGEST):
            raise wrong(f"{OPTIONS[form]} must be a number above zero, not {format_value(option)}")
        try:
            return self._numeric(key, form, pair[0], pair[1], option, origin)
        except ValueError as error:
            raise wrong(str(error)) from None

    def _listed(self, key: str, body: Node, searched: bool, weights: list[float] | None, origin: Origin) -> Axis:
        if isinstance(body.value, dict):
            shares = dict(zip(body.value, weights or [1] * len(body.value), strict=True))
            spaces = {name: self._variant(key, name, node) for name, node in body.value.items() if shares[name]}
            return Variants(spaces, searched, weights and [shares[name] for name in spaces], origin)
        options = self._options(key, body)
        if not searched:
            return Grid(options, origin)
        merged: dict[str, tuple[Setting, float]] = {}
        named = exact_json if is_within(key, "params") else canonical_json
        for option, weight in zip(options, weights or [1] * len(options), strict=True):
            first, total = merged.get(named(option.value), (option, 0))
            if weight:
                merged[named(option.value)] = first, total + weight
        return Choice(
            [item for item, _ in merged.values()], weights and [total for _, total in merged.values()], origin
        )

    def _variant(self, key: str, name: str, node: Node) -> Space:
        if node.value is not None and not isinstance(node.value, dict):
            raise SpecError(f"space.{key}: the variant {name} must map keys to values or axes.", node.origin)
        self._variants += 1
        read = self.read(iter((node.value or {}).items()))
        self._variants -= 1
        return {inner: axis or Grid([Setting(None, node.origin)], node.origin) for inner, axis in read.items()}

    def _numeric(self, key: str, form: str, low: Any, high: Any, option: Any, origin: Origin) -> Axis:
        if "normal" in form:
            if high <= 0:
                raise ValueError(f"the deviation must be above zero, not {format_value(high)}")
            if form == "lognormal" and abs(low) + 5 * high > 600:
                raise ValueError("the mean and deviation are those of the logarithm, and these overflow")
            if option and (math.exp(low + 5 * high) if form == "lognormal" else abs(low) + 5 * high) / option > 1e18:
                raise ValueError("the step is too small for these values")
            return Normal(form, low, high, option, origin)
        if low > high:
            raise ValueError(f"the bounds are reversed, so write [{format_value(high)}, {format_value(low)}]")
        if form.startswith("log") and low < 1 / LARGEST:
            raise ValueError(f"a log range must lie above zero, but starts at {format_value(low)}")
        if form == "logrange":
            if option is None or option != int(option) or not 2 <= option <= MAX_TRIALS:
                raise ValueError(f"count must be a whole number from 2 to {MAX_TRIALS:,}")
            start, ratio = math.log(low), (math.log(high) - math.log(low)) / (option - 1)
            values: list[Any] = [float(f"{math.exp(start + at * ratio):.12g}") for at in range(int(option))]
            if isinstance(low, int) and isinstance(high, int):
                values = [int(value) if value.is_integer() else value for value in values]
            return Grid([Setting(value, origin) for value in [low, *values[1:-1], high]], origin)
        if "int" in form or (form == "range" and option is None):
            if any(number != int(number) for number in (low, high, option or 1)):
                raise ValueError("a step is needed" if form == "range" else "the bounds and the step must be whole")
            low, high, option = int(low), int(high), int(option or 1)
        if option and (high - low) / option > 1e18:
            raise ValueError("the step is too small for these bounds")
        interval = Interval(form, low, high, option, origin)
        if form == "range":
            count = interval.count
            assert count is not None
            if count > MAX_TRIALS:
                raise ValueError(f"its {count:,} values pass the limit of {MAX_TRIALS:,} trials")
            return Grid([Setting(interval.nth(at), origin) for at in range(count)], origin)
        if (last := interval.ends()[1]) != high:
            short = f"space.{key}: steps of {format_value(option)} from {format_value(low)} end at {format_value(last)}, below {format_value(high)}."
            self.warnings.append(origin.problem(short))
        return interval
