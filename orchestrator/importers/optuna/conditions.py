"""Works out which suggestions depend on which, and writes that as a space with variants.

A "decider" is a suggestion on whose value another depends. The program is walked once for each combination of the
deciders' values. Each name then gets a "rule": a small decision tree that gives its axis.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.core.errors import SpecError
from orchestrator.core.values import exact_json
from orchestrator.importers.optuna.program import Findings, ProgramWalker
from orchestrator.importers.optuna.suggestions import Suggestion
from orchestrator.importers.optuna.walk.modules import Sources
from orchestrator.importers.optuna.walk.values import NeedsDecision
from orchestrator.recipes.function.optuna.spelling import param_key

MAX_WALKS = 1000
MAX_TOTAL_STEPS = 2_000_000
MAX_DECIDERS_PER_CONDITION = 5
LABEL_SUFFIX = "_case"  # keeps a label apart from the keys of a spec, such as `scheduler`

WrittenSpace = dict[str, object]


@dataclass(frozen=True)
class Split:
    """A rule that depends on a decider, with one further rule for each of its values."""

    decider: str
    options: tuple["Rule", ...]


Rule = Split | Suggestion | None  # None says that the name is not asked for


class _TooManyCombinations(SpecError):
    """The deciders' values give more walks than can be made."""


def explore(sources: Sources, name: str) -> "Exploration":
    """Walk an objective. If its conditions have too many combinations, their suggestions become those of all trials."""
    try:
        return Exploration(sources, name, MAX_DECIDERS_PER_CONDITION)
    except _TooManyCombinations:
        return Exploration(sources, name, max_deciders=0)


class Exploration:
    """The walks of one objective.

    Attributes:
        findings: What each finished walk has found.
        rules: The rule of each name, in the order in which the program asks for them.
        entered: The definitions of the functions that any walk has followed.
    """

    def __init__(self, sources: Sources, name: str, max_deciders: int) -> None:
        self.findings: list[Findings] = []
        self.entered: set[object] = set()
        self._sources = sources
        self._name = name
        self._max_deciders = max_deciders
        self._steps = 0
        self.rules = self._explore({})

    def _explore(self, decisions: Mapping[str, int]) -> dict[str, Rule]:
        """Return the rules that hold under these decisions."""
        if len(self.findings) >= MAX_WALKS or self._steps > MAX_TOTAL_STEPS:
            raise _TooManyCombinations(
                f"The suggestions of {self._name} depend on too many combinations of {', '.join(decisions)}. "
                "Write the spec by hand: a trial that lacks a param gives the line to add."
            )
        walker = ProgramWalker(self._sources, self._name, decisions, self._max_deciders)
        try:
            walker.walk_file()
            walker.walk_objective()
        except NeedsDecision as needed:
            self._steps += walker.steps
            count = walker.value_counts[needed.name]
            branches = [self._explore({**decisions, needed.name: position}) for position in range(count)]
            names = dict.fromkeys(name for branch in branches for name in branch)
            return {name: _split(needed.name, [branch.get(name) for branch in branches]) for name in names}
        self._steps += walker.steps
        self.findings.append(walker.findings)
        self.entered |= walker.entered
        return dict(walker.findings.suggestions)


def _split(decider: str, options: list[Rule]) -> Rule:
    """Return the rule with these options, which leaves the decider out if it makes no difference."""
    return options[0] if all(option == options[0] for option in options) else Split(decider, tuple(options))


def _given(rule: Rule, decider: str, position: int) -> Rule:
    """Return what is left of a rule once a decider has its value."""
    if not isinstance(rule, Split):
        return rule
    if rule.decider == decider:
        return rule.options[position]
    return _split(rule.decider, [_given(option, decider, position) for option in rule.options])


def _deciders_of(rule: Rule) -> set[str]:
    if not isinstance(rule, Split):
        return set()
    return {rule.decider}.union(*(_deciders_of(option) for option in rule.options))


def _linked_to(decider: str, rules: Mapping[str, Rule]) -> set[str]:
    """Return a decider with all names that are tied to it by some chain of conditions."""
    linked = {decider}
    ties = [{name} | _deciders_of(rule) for name, rule in rules.items()]
    while True:
        grown = linked.union(*(tie for tie in ties if tie & linked))
        if grown == linked:
            return linked
        linked = grown


class SpaceWriter:
    """Writes rules as a space. Deciders that have nothing to do with each other stay separate axes."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules = rules
        self._keys = {name: param_key(name, rules) for name in rules}
        self._labels: dict[str, str] = {}
        for name in rules:
            label = re.sub(r"\W", "_", name) + LABEL_SUFFIX
            while label in self._labels.values():
                label += "_"
            self._labels[name] = label

    def space(self, rules: Mapping[str, Rule] | None = None) -> WrittenSpace:
        """Return the space for all names, or for these rules of one variant."""
        remaining = {name: rule for name, rule in (self._rules if rules is None else rules).items() if rule}
        first_deciders = {rule.decider for rule in remaining.values() if isinstance(rule, Split)}
        space: WrittenSpace = {}
        for name, rule in list(remaining.items()):
            if name not in remaining or not isinstance(rule, Suggestion):
                continue
            if name in first_deciders:
                linked = _linked_to(name, remaining) - {name}
                dependents = {other: remaining.pop(other) for other in list(remaining) if other in linked}
                space[self._labels[name]] = {"choice": self._variants(name, rule, dependents)} | _weights(rule)
                del remaining[name]
            elif not any(name in _deciders_of(other) for other in remaining.values()):
                space[self._keys[name]] = _fixed(rule.written[0]) if len(rule.written) == 1 else rule.form
                del remaining[name]
        if remaining:
            raise SpecError(f"The conditions of {', '.join(remaining)} cannot be written as variants.")
        return space

    def _variants(self, decider: str, suggestion: Suggestion, dependents: Mapping[str, Rule]) -> WrittenSpace:
        variants: WrittenSpace = {}
        for position, (variant, value) in enumerate(zip(_variant_names(suggestion), suggestion.written, strict=True)):
            rules = {name: _given(rule, decider, position) for name, rule in dependents.items()}
            variants[variant] = {self._keys[decider]: _fixed(value)} | self.space(rules)
        return variants


def _variant_names(suggestion: Suggestion) -> list[str]:
    """Return a distinct name for each value of a decider."""
    names = [value if isinstance(value, str) else exact_json(value) for value in suggestion.written]
    names = [re.sub(r"[^\w.@+-]+", "_", name).strip("_") for name in names]
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"{name}@{position}" for position, name in enumerate(names)]


def _weights(suggestion: Suggestion) -> WrittenSpace:
    """Return the weights that make the variants of a `logint` as likely as its values are, or else nothing."""
    if "logint" not in suggestion.form:
        return {}
    values = [value for value in suggestion.values if isinstance(value, int)]
    return {"weights": [round(math.log((value + 0.5) / (value - 0.5)), 3) for value in values]}


def _fixed(value: object) -> object:
    """Return how a space writes one fixed value. Anything but a number or a plain word could be read as an axis."""
    is_plain = isinstance(value, int | float) or (isinstance(value, str) and re.fullmatch(r"[\w@-]+", value))
    return value if is_plain else {"value": value}
