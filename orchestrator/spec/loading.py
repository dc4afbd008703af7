"""From a file to a Spec, or to one error with every mistake."""

import dataclasses
import difflib
import re
from collections import Counter
from typing import Any

from orchestrator.core.config import did_you_mean, keys_of
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.values import is_number, is_within, parent_keys
from orchestrator.recipes import registry
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec import borrowed_axes
from orchestrator.spec.axes import Grid, Recommended, Setting, Space, Variants
from orchestrator.spec.checking import Checker
from orchestrator.spec.inputs import Finder
from orchestrator.spec.merging import Document, Overrides, Source, read_document
from orchestrator.spec.references import Resolver
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import walk
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialBuilder, is_steering
from orchestrator.spec.validation import Context, validate

SAID_PER_LINE = 5


def read_settings(document: Document, only: tuple[str, ...] = ()) -> tuple[Settings | None, Resolver]:
    """The steering keys alone, or `only` some of them, which is all that is needed to find a sweep in its store."""
    written = dict(document.settings)
    if document.stem and "name" not in written:
        written["name"] = Setting(document.stem, document.origin)
    resolver = Resolver(written, {})
    values, broken = {}, set(document.broken)
    for key in (key for key in written if (is_within(key, only) if only else is_steering(key))):
        if is_within(key, "search.start") and document.needs and not document.upstream:
            continue
        resolver.upstream = document.upstream if is_within(key, "search.start") else None
        try:
            values[key] = resolver.value(key)
        except SpecError as error:
            document.problems += error.problems
            broken.add(key)
    if (
        not any(is_within(key, ("objective.minimize", "objective.maximize")) for key in values)
        and "objective" not in values
    ):
        values |= _default_objective(values, resolver)
    for key in resolver.hidden:
        if key.startswith("tracking.tags."):  # tags are published, so they keep the reference
            values[key] = written[key].value
    known = [key for key, _ in keys_of(Settings)] + [f"objective.{name}" for name in Objective.model_fields]
    context = Context(written, document.origin, known, resolver.hidden, broken=broken)
    return validate(Settings, values, context, document.problems), resolver


def _default_objective(values: dict[str, Any], resolver: Resolver) -> dict[str, str]:
    if not registry.exists(values.get("recipe")):
        return {}
    written = {key: setting.value for key, setting in resolver.settings.items()}
    return {
        f"objective.{goal}": metric
        for goal, metric in registry.load(values["recipe"]).default_objective(written).items()
    }


def load(source: Source, overrides: Overrides = ()) -> Spec:
    """Of a spec that needs no other sweep. A chain loads those that do."""
    return from_document(read_document(source, overrides))


def from_document(document: Document, finder: Finder | None = None) -> Spec:
    """Check everything that can be checked without a worker. Every mistake is in the one SpecError."""
    settings, resolver = read_settings(document)
    if settings is None:
        recipe = document.settings.get("recipe")
        if not recipe or not registry.exists(recipe.value):
            raise _refusal(document.problems)
        settings = Settings(name="unnamed", recipe=recipe.value)  # to go on and find the other mistakes
    config = registry.load(settings.recipe)
    borrowed_axes.fill(document)
    document.space = _usable(document.space, document, config)
    spec = Spec(settings, document, TrialBuilder(document, config, settings.name, finder), resolver.secrets)
    Checker(spec).run()
    if document.problems:
        raise _refusal(document.problems)
    return spec


def _refusal(problems: list[Problem]) -> SpecError:
    said: Counter[tuple[str, str]] = Counter()
    kept = []
    for problem in dict.fromkeys(problems):
        topic = problem.place, problem.message.partition(" ")[0]
        said[topic] += 1
        if said[topic] <= SAID_PER_LINE:
            kept.append(problem)
    order = {source: at for at, source in enumerate(dict.fromkeys(x.place.rpartition(":")[0] for x in kept))}
    return SpecError(sorted(kept, key=lambda x: (order[x.place.rpartition(":")[0]], int(x.place.rpartition(":")[2]))))


def _is_a_slip(key: str, name: str) -> bool:
    """Names that differ in a digit, such as beta1 and beta2, are two names."""
    one, other = (re.sub(r"^params\.|\d", "", x) for x in (key, name))
    return one != other and difflib.SequenceMatcher(None, one[:200], other[:200]).ratio() >= 0.8


def _usable(space: Space, document: Document, recipe: Recipe) -> Space:
    """The space with the recipe's menus filled in, and without the axes that cannot be."""
    listed = [key for key in document.settings if key.startswith("params.")]
    listed = [] if set(listed) <= document.pinned else listed  # pinning an axis is not listing the params
    usable: Space = {}
    for key, axis in space.items():
        mistake = None
        if isinstance(axis, Variants):
            spaces = {name: _usable(inner, document, recipe) for name, inner in axis.spaces.items()}
            axis = dataclasses.replace(axis, spaces=spaces)
            if both := sorted({name for inner in spaces.values() for _, name, _ in walk(inner)} & set(space) - {key}):
                mistake = f"sets {both[0]} in a variant, but that is also an axis beside it. Keep one."
        elif is_steering(key) or key in ("extends", "where", "space", "needs"):
            mistake = "cannot be an axis, since it steers the whole sweep." + " Use `seed`." * (key == "seeds")
        elif (
            listed and key.startswith("params.") and not any(is_within(x, key) or x in parent_keys(key) for x in listed)
        ):
            if not recipe.has_own_defaults:
                mistake = f"is not among the spec's params.{did_you_mean(key, listed) or ' Add it there.'}"
            elif meant := [name for name in listed if name not in space and _is_a_slip(key, name)]:
                doubt = f"space.{key} is not among the spec's params. Did you mean {meant[0]}?"
                document.warnings.append(axis.origin.problem(doubt))
        elif isinstance(axis, Recommended):
            if key in recipe.keys.recommended:
                axis = Grid([Setting(value, axis.origin) for value in recipe.keys.recommended[key]], axis.origin)
            else:
                mistake = f"has no recommended values. These have: {', '.join(recipe.keys.recommended) or 'none'}."
        elif key in listed and isinstance(document.settings[key].value, list) and isinstance(axis, Grid):
            if all(is_number(option.value) for option in axis.options):
                mistake = "is a grid of numbers, but the key holds a list. Write {value: [a, b]} or a list of lists."
        if mistake:
            document.problems.append(axis.origin.problem(f"space.{key} {mistake}"))
            document.broken.add(key)
        else:
            usable[key] = axis
    return usable
