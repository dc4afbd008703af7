"""Turns one point of the space into a validated trial, and names it by what it computes."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.assignment import InputFile
from orchestrator.core.config import keys_of
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.findings import Finding, Level
from orchestrator.core.paths import MissingPath
from orchestrator.core.recipe_config import RecipeConfig
from orchestrator.core.records import Definition
from orchestrator.core.redaction import Redactor
from orchestrator.core.trajectory import Trajectory
from orchestrator.core.usercode import code_root
from orchestrator.core.values import (
    as_text,
    digest,
    exact_json,
    flatten,
    format_value,
    is_number,
    is_within,
    keeps_null,
    nest,
    parent_keys,
    to_plain,
)
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec import lineage
from orchestrator.spec.axes import Setting
from orchestrator.spec.inputs import Finder, TrialLocator
from orchestrator.spec.merging import Document
from orchestrator.spec.references import Resolver, Unresolved, has_reference, parse
from orchestrator.spec.settings import Common, Resources, Settings
from orchestrator.spec.space import Cell, Point, walk
from orchestrator.spec.spellings import Spelling, Spellings, whole_floats
from orchestrator.spec.validation import Context, validate


@dataclass(slots=True)
class TrialSpec:
    id: str
    group: str  # the same for every seed of a configuration
    identity: dict[str, Any] = field(repr=False)  # what its id is a digest of
    neutral: dict[str, Any] = field(repr=False)  # the other keys that it sets
    seed: int
    params: dict[str, Any]
    written: dict[str, Any]  # the axes as the spec spells them, by which an edited space finds the trial again
    recipe: Recipe
    config: RecipeConfig
    resources: Resources
    inputs: dict[str, InputFile]
    hidden: dict[str, Any]  # key to its reference, for values from the environment
    secrets: dict[str, str]
    inactive: frozenset[str]
    notices: list[tuple[Level, Problem]] = field(default_factory=list)
    cell: Cell = field(init=False)
    point: Point = field(init=False)
    place: int = 0  # its number among the cell's trials
    spelling: Spelling | None = None  # for a recipe with `params`
    settings: Settings = field(init=False, repr=False)  # its sweep's
    _root: str | None = field(default=None, compare=False)
    _path: tuple[Sequence[float], Trajectory] | None = field(default=None, compare=False)

    @property
    def root(self) -> str:
        """The same for all trials of a lineage. Empty if it shares nothing."""
        if self._root is None:
            self._root = lineage.root(self, self.settings)
        return self._root

    def trajectory(self, measured: Sequence[float] = ()) -> Trajectory:
        if not self._path or self._path[0] != tuple(measured):
            self._path = tuple(measured), lineage.trajectory(self, self.settings, measured)
        return self._path[1]

    @property
    def code_root(self) -> str:
        return code_root({key: x.location for key, x in self.inputs.items()}, getattr(self.config, "folder", None))

    @property
    def imported_files(self) -> tuple[str, ...]:
        """The user's files that its worker imports. Two of them may each have a module `model` beside them."""
        return tuple(x.location for key, x in self.inputs.items() if x.is_imported(key))

    def shown(self) -> dict[str, Any]:
        """The whole configuration, fit to be stored and printed."""
        tree = self.config.model_dump(by_alias=True) | {"seed": self.seed, "resources": self.resources.model_dump()}
        if not self.hidden:
            return to_plain(tree)
        flat = {key: value for key, value in flatten(to_plain(tree)).items() if not is_within(key, self.hidden)}
        return nest(flat | self.hidden)

    def definition(self) -> Definition:
        names = self.id, self.group, None, self.seed
        inputs = {key: found.identity for key, found in self.inputs.items()}
        return Definition(*names, self.params, self.written, self.place, self.shown(), inputs)


@functools.cache
def defaults_of(recipe: Recipe) -> dict[str, Any]:
    fields = (item for model in (recipe.config_class, Common) for item in keys_of(model))
    return {key: info.get_default(call_default_factory=True) for key, info in fields if not info.is_required()}


class TrialBuilder:
    def __init__(self, document: Document, recipe: Recipe, name: str, finder: Finder | None = None) -> None:
        self.document, self.recipe = document, recipe
        self.base = {key: value for key, value in document.settings.items() if not is_steering(key)}
        self.steering = {key: value for key, value in document.settings.items() if key not in self.base}
        self.steering.setdefault("name", Setting(name, document.origin))
        self.sections = {parent for key in self.base for parent in parent_keys(key)}
        self.defaults = defaults_of(recipe)
        self.known = [key for model in (recipe.config_class, Common, Settings) for key, _ in keys_of(model)]
        self.known += ["extends", "needs", "space", "where", "scheduler", "seeds", "tracking"]
        self.axes = {key for _, key, _ in walk(document.space)}
        self.unknown_axes = frozenset(document.unknown)
        self.finder, self.spellings = finder or Finder(), Spellings()

    def build(self, cell: Cell, seed: int | None = None, salt: Any = None) -> TrialSpec | None:
        """The trial for a filled cell, or None when `where` rules it out."""
        settings, document = self._overlay(cell, seed), self.document
        labels = {key: cell.fixed[key] for key in cell.labels}
        resolver = Resolver(
            {**self.steering, **labels, **settings}, self.defaults, document.upstream, self.unknown_axes
        )
        if not all(self._holds(condition, resolver) for condition in self.document.where):
            return None
        problems: list[Problem] = []
        values, broken = {}, set(self.document.broken)
        for key, setting in settings.items():
            try:
                values[key] = resolver.value(key) if has_reference(setting.value) else setting.value
            except SpecError as error:
                problems += error.problems
                broken.add(key)
        context = Context(settings, self.document.origin, self.known, resolver.hidden, cell.fixed, broken)
        written = dict(values)
        locator = TrialLocator(self.finder, {key: setting.origin.folder for key, setting in settings.items()})
        for key in resolver.unknown & settings.keys():
            document.unknown.setdefault(key, format_value(settings[key].value, 200))
        awaited = resolver.weights.keys() & resolver.unknown  # no file is there yet to be checked
        notices = []
        for key, reason, level in _except(awaited, self.recipe.resolve_paths(values, locator)):
            reason = _redact(reason, resolver)
            value = settings[key].value if key in resolver.hidden else written.get(key)
            notices.append(
                (
                    level,
                    context.problem(key, f"{key}{f' is {format_value(value, 300)}, which' * bool(value)} {reason}."),
                )
            )
        for folder in (x for upstream in document.upstream.values() for x in upstream.passed_on):
            resolver.weights |= {
                key: folder for key, x in values.items() if is_within(key, "params") and folder in str(x)
            }
        for key in (resolver.weights.keys() & values.keys()) - awaited:
            _count_weights(key, values[key], resolver.weights[key], locator)
        shared = {key: values.pop(key) for key in list(values) if key.partition(".")[0] in Common.model_fields}
        common = validate(Common, shared, context, problems)
        config = validate(self.recipe.config_class, values, context, problems)
        if config and common:
            asked = common.resources
            findings = [
                *_except(awaited, config.check(asked.workers, asked.accelerator)),
                *asked.check(self.recipe.launches_process),
            ]
            notices += [(level, context.problem(key, _redact(text, resolver))) for key, text, level in findings]
        problems += [problem for level, problem in notices if level is Level.ERROR]
        if problems or not (config and common):
            raise SpecError(problems)
        trial = self._name(cell, config, common, locator.inputs, resolver, written, salt)
        trial.notices = notices
        if self.recipe.takes_params:
            given = trial.shown()["params"] if trial.hidden else config.params  # type: ignore[attr-defined]
            trial.spelling = Spelling(trial.id, trial.group, whole_floats(given))
            trial.id, trial.group = self.spellings.names(trial.spelling)
        return trial

    def _overlay(self, cell: Cell, seed: int | None) -> dict[str, Setting]:
        settings = dict(self.base)
        for key, setting in cell.fixed.items():
            if key in cell.labels:
                continue
            if key in self.sections and not isinstance(setting.value, dict):
                settings = {name: value for name, value in settings.items() if not is_within(name, key)}
            settings.pop(key, None)
            leaves = flatten({key: setting.value}) if isinstance(setting.value, dict) else {key: setting.value}
            for name, value in leaves.items():
                if value is not None or keeps_null(name):
                    settings[name] = setting if name == key else Setting(value, setting.origin)
        if seed is not None:
            settings["seed"] = Setting(seed, self.document.origin)
        return settings

    def _holds(self, condition: Setting, resolver: Resolver) -> bool:
        if not isinstance(condition.value, str):
            raise SpecError("where takes conditions such as `model.width % model.heads == 0`.", condition.origin)
        try:
            result = resolver.calculate(parse(condition.value))
        except Unresolved as error:
            if error.key in self.document.ever_varied or error.key in self.document.broken:
                return True  # the condition is about another variant's key
            raise SpecError(f"where: {error}", condition.origin) from None
        if not isinstance(result, bool):
            raise SpecError(
                f"where: `{condition.value[:200]}` must be true or false. Add a comparison.", condition.origin
            )
        return result

    def _name(
        self,
        cell: Cell,
        config: RecipeConfig,
        common: Common,
        inputs: dict[str, InputFile],
        resolver: Resolver,
        written: dict[str, Any],
        salt: Any,
    ) -> TrialSpec:
        """Changing what enters `identity` renames stored trials. tests/spec/pinned_ids.yaml guards it."""
        given = flatten(config.model_dump(by_alias=True, exclude_unset=True))
        given |= flatten(common.model_dump(exclude_unset=True))
        varied = cell.fixed.keys() - cell.labels
        inactive = frozenset(config.inactive())
        counted = (*varied, *self.recipe.keys.never_neutral)
        identity: dict[str, Any] = {"recipe": self.recipe.name}
        neutral: dict[str, Any] = {}
        for key, value in given.items():
            if value == self.defaults.get(key, ...) or (value == {} and not key.startswith("params.")):
                continue
            if key == "resources.price" or (inactive and is_within(key, inactive)):
                continue
            if not (key in resolver.hidden and key.startswith("resources.env.")):
                (neutral if is_within(key, self.recipe.keys.neutral) and not is_within(key, counted) else identity)[
                    key
                ] = value
        for key, found in inputs.items():
            if not is_within(key, inactive):
                identity[key] = found.identity
        if salt is not None:
            identity["population"] = salt
        hidden = {key: to_plain(resolver.settings[key].value) for key in resolver.hidden if key in written}
        if "data.path" in hidden:  # the files in that folder would give it away
            inside = [key for key in ("data.train", "data.validation") if key in inputs and key not in hidden]
            folder = str(written["data.path"]).rstrip("/").rpartition("/")[2]
            for key in inside:
                files = [x.location for x in inputs[key].shards or [inputs[key]]]
                names = [f"{hidden['data.path']}/{_from_folder(file, folder)}" for file in files]
                hidden[key] = names if len(names) > 1 else names[0]
        params = {}
        for key, setting in cell.fixed.items():
            if key in cell.labels or is_within(key, hidden) or any(is_within(name, key) for name in hidden):
                params[key] = to_plain(setting.value)
            elif not (inactive and is_within(key, inactive)):
                params[key] = _typed(written.get(key, setting.value), ... if key in inputs else given.get(key, ...))
        return TrialSpec(
            id=(name := digest(identity)),
            group=digest(_without(identity, "seed")) if "seed" in identity and "seed" not in varied else name,
            identity=identity,
            neutral=neutral,
            seed=common.seed,
            params=params,
            written={key: to_plain(setting.value) for key, setting in cell.fixed.items()},
            recipe=self.recipe,
            config=config,
            resources=common.resources,
            inputs=inputs,
            hidden=hidden,
            secrets=resolver.secrets,
            inactive=inactive,
        )


def is_steering(key: str) -> bool:
    return key.partition(".")[0] in Settings.model_fields


def _except(keys: Collection[str], findings: Iterable[Finding]) -> Iterator[Finding]:
    return (found for found in findings if not any(is_within(key, found.key) for key in keys))


def _count_weights(key: str, value: Any, folder: str, locator: TrialLocator) -> None:
    """In a key that its recipe does not read as a path, they still count by their content, and not by their place."""
    if key not in locator.inputs or not locator.inputs[key].content:
        around = digest(exact_json(value).replace(exact_json(folder).strip('"'), ""))
        try:
            locator.count(key, folder, suffix="" if value == folder else around)
        except MissingPath as error:
            raise SpecError(f"{key} takes the weights at {folder}, which {error}.") from None


def _from_folder(file: str, folder: str) -> str:
    return file.rpartition(f"/{folder}/" if f"/{folder}/" in file else "/")[2]


def _without(identity: Mapping[str, Any], left_out: str) -> dict[str, Any]:
    return {key: value for key, value in identity.items() if key != left_out}


def _typed(written: Any, validated: Any) -> Any:
    """The value as its key reads it (`no` may be false), but not respelled (a duration of 500 stays 500)."""
    respelled = isinstance(validated, str) and validated != as_text(written)
    converted = is_number(validated) and isinstance(written, str)
    return to_plain(written if validated is ... or respelled or converted else validated)


def _redact(text: str, resolver: Resolver) -> str:
    return Redactor(resolver.secrets)(text) if resolver.secrets else text
