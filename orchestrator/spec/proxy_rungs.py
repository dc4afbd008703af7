"""Reads the key `proxy`, and derives the spec of each rung, which is a cheaper version of the trial."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.proxy import RUNG_ID_LENGTH, Rung, rung_sweep_name
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.values import digest, flatten, format_value, is_within, nest, to_plain
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec import loading, proxy_costs, reading, written_secrets
from orchestrator.spec.axes import Setting
from orchestrator.spec.document import Document
from orchestrator.spec.nodes import Origin
from orchestrator.spec.reference_syntax import escape
from orchestrator.spec.settings import is_steering
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trial_builder import STRUCTURE_KEYS
from orchestrator.spec.validation import Context, overlaps

MAX_RUNGS = 5
REPLICATE_KEYS = ("seed", "folds", "fold")
# A rung only looks for the best settings, so it has none of what reports, repeats, keeps or limits full-size trials.
FULL_SIZE_KEYS = (
    "proxy",
    "baseline",
    "blocks",
    "checkpoints",
    "evaluate",
    "limits.patience",
    "limits.trials",
    "notify",
    "objective",
    "scheduler",
    "search.learn_from",
    "search.share_cells",
    "search.trials",
    "seeds",
    "tune",
)


@dataclasses.dataclass(frozen=True)
class RungPlan:
    """A rung, with the document of the sweep in which it is searched."""

    rung: Rung
    document: Document


def plan_rungs(spec: Spec) -> list[RungPlan]:
    """Return the rungs of a spec from the cheapest up, or none if it has no `proxy`. Raises SpecError."""
    if not spec.settings.proxy:
        return []
    origin = Context(settings=spec.document.settings, fallback=spec.document.origin).origin_of("proxy")
    assert origin
    _refuse(_conflicts_with_spec(spec), origin)
    ladder = _cheaper_values(spec, origin)
    for values in ladder:
        _refuse(_mistakes_in_rung(spec, values), origin)

    rungs: list[Rung] = []
    trial_ids = {spec.cells[0].first.id}
    for index, values in enumerate(ladder):
        shown = {key: written_secrets.hide(key, to_plain(value), spec.document.redact) for key, value in values.items()}
        rung = Rung(id=digest(shown, RUNG_ID_LENGTH), values=shown, cost=1.0)
        cheap = _load(spec, _rung_document(spec, rung, values, origin, trials=1)).cells[0].first
        if cheap.id in trial_ids or _changes_nothing(spec, values):
            message = f"proxy: {_describe(shown)} gives the same trial as the full size or another rung. Change it."
            raise SpecError(message, origin)
        trial_ids.add(cheap.id)
        rung["cost"] = proxy_costs.relative_cost(cheap, spec.cells[0].first, values, len(ladder) - index)
        if rung["cost"] > 1:
            raise SpecError(f"proxy: {_describe(shown)} costs more than the full size. Give it smaller values.", origin)
        rungs.append(rung)

    axis_count = max(len(planned.cell.dimensions()) for planned in spec.cells)
    trial_counts = proxy_costs.trial_counts([rung["cost"] for rung in rungs], axis_count)
    return [
        RungPlan(rung=rung, document=_rung_document(spec, rung, values, origin, trials))
        for rung, values, trials in zip(rungs, ladder, trial_counts, strict=True)
    ]


def _refuse(messages: Iterator[str], origin: Origin) -> None:
    problems = [origin.problem(message) for message in messages]
    if problems:
        raise SpecError(problems)


def _conflicts_with_spec(spec: Spec) -> Iterator[str]:
    """Yield a message for each reason why the spec cannot be searched on a proxy."""
    settings = spec.settings
    if not spec.searched:
        yield "proxy needs a searched axis, and a grid runs whole. Write {choice: [...]} or a range, or set proxy=null."
    if len(settings.objective) > 1:
        yield "proxy follows the optimum of one objective. Remove it, or keep one objective."
    if settings.scheduler.kind.mutates:
        yield f"proxy cannot go with `{settings.scheduler.name}`, which changes values in mid-run. Remove one of them."
    if settings.search.kind is None:
        yield "proxy chooses the points itself, so search.sampler cannot be a class. Remove one of them."


def _cheaper_values(spec: Spec, origin: Origin) -> list[dict[str, Any]]:
    """Return the dotted keys of each rung: as the spec writes them, or for `auto` as the recipe chooses them."""
    if spec.settings.proxy == "auto":
        return _chosen_by_recipe(spec, origin)
    # The settings hold plain values. The written ones also remember how they were typed, which a text key needs.
    written = nest({key: setting.value for key, setting in spec.document.settings.items() if is_within(key, "proxy")})
    ladder = written["proxy"] if isinstance(written["proxy"], list) else [written["proxy"]]
    if len(ladder) > MAX_RUNGS:
        raise SpecError(f"proxy has {len(ladder)} rungs, but may have at most {MAX_RUNGS}. Two are usual.", origin)
    return [flatten(values) for values in ladder]


def _chosen_by_recipe(spec: Spec, origin: Origin) -> list[dict[str, Any]]:
    """Return the rungs of `proxy: auto`. A trial that its recipe cannot make cheaper is searched at full size."""
    recipe = spec.recipe
    if type(recipe).cheaper_versions is Recipe.cheaper_versions:
        raise SpecError(
            f"proxy is auto, but the recipe {recipe.name} knows no cheaper version of a trial. "
            "Name keys with cheaper values, as in `proxy: {params.epochs: 2}`, or remove proxy.",
            origin,
        )
    full_values = flatten(to_plain(spec.cells[0].first.config.model_dump(by_alias=True)))
    chosen = recipe.cheaper_versions(full_values, spec.builder.axes)
    if not chosen:
        message = "proxy: auto finds no cheaper version, since the trial is short or its length is an axis."
        spec.warnings.append(origin.problem(f"{message} The search runs at full size."))
    return [escape(values) for values in chosen]


def _mistakes_in_rung(spec: Spec, values: dict[str, Any]) -> Iterator[str]:
    """Yield a message for each key that a rung may not set. Loading the rung's spec finds the other mistakes."""
    params = [key for key in spec.builder.base if key.startswith("params.")]
    for key in values:
        axis = next((axis for axis in sorted(spec.builder.axes) if overlaps(key, axis)), None)
        is_unlisted_param = key.startswith("params.") and not any(overlaps(key, param) for param in params)
        if is_steering(key) or is_within(key, (*STRUCTURE_KEYS, *REPLICATE_KEYS)):
            yield f"proxy cannot set {key}, which steers the sweep. It takes keys that make one trial cheaper."
        elif axis:
            yield f"proxy sets {key}, but {axis} is an axis. Take it out of the proxy or out of the space."
        elif is_unlisted_param and spec.recipe.takes_params and not spec.recipe.has_own_defaults:
            hint = did_you_mean(key, params) or " Add its full value there."
            yield f"proxy sets {key}, which is not among the spec's params.{hint}"


def _changes_nothing(spec: Spec, values: dict[str, Any]) -> bool:
    """Tell whether a rung's values are those that a full-size trial has."""
    full_values = flatten(spec.cells[0].first.shown())
    return all(key in full_values and full_values[key] == value for key, value in values.items())


def _rung_document(spec: Spec, rung: Rung, values: dict[str, Any], origin: Origin, trials: int) -> Document:
    """Return the spec's document with a rung's values laid over it, as a sweep of so many trials for each cell.

    Its axes are those that loading has filled in, so that every rung searches the very same space.
    """
    name = spec.settings.name
    objective = spec.settings.objective[0]
    document = spec.document.copy()
    document.full_size = spec.document.copy()
    document.warnings = []
    document.settings = {key: setting for key, setting in document.settings.items() if _is_kept(key, spec, objective)}
    own_keys = {
        "name": rung_sweep_name(name, rung),
        "description": f"A proxy of {name}, with {_describe(rung['values'])}. Its scores are no results.",
        "objective": objective.model_dump(exclude={"target", "constraints"}, exclude_unset=True, exclude_none=True),
        "scheduler": "none",
        "search.trials": trials,
        "checkpoints.keep": 0,
    }
    if "tracking" not in document.settings:  # which would be `true` or `false`, and cannot take a key beneath it
        own_keys["tracking.tags.proxy_of"] = name
    if spec.folds:  # the trial's keys may refer to its fold
        own_keys["fold"] = 0
    document.add(reading.from_python(escape(own_keys), origin))
    document.add(reading.from_python(values, origin))
    if spec.seeds:
        document.settings["seed"] = Setting(spec.seeds[0], origin)
    return document


def _is_kept(key: str, spec: Spec, objective: Objective) -> bool:
    """Tell whether a rung has this key of the full-size spec. It keeps only an evaluation that gives the objective."""
    if objective.is_evaluated and is_within(key, f"evaluate.{objective.metric.partition('/')[0]}"):
        return True
    return not is_within(key, FULL_SIZE_KEYS) and key != spec.recipe.keys.test_data


def _load(spec: Spec, document: Document) -> Spec:
    """Return the spec of a rung. Its mistakes are raised as the proxy's, since the full-size spec is valid."""
    try:
        return loading.from_document(document, spec.builder.finder.continued())
    except SpecError as error:
        raise SpecError(Problem(problem.place, f"proxy: {problem.message}") for problem in error.problems) from None


def _describe(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in values.items()) or "an empty rung"
