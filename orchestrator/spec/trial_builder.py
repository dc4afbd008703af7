"""Turns one point of the space into a validated trial. This runs for every trial of a plan, so it must stay fast."""

import functools
from typing import Any

from orchestrator.core.config import keys_of
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.recipe_config import RecipeConfig
from orchestrator.core.replicates import Replicate
from orchestrator.core.values import flatten, is_within, parent_keys
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec import evaluations
from orchestrator.spec.axes import Setting
from orchestrator.spec.document import Document
from orchestrator.spec.earlier_ids import EarlierIds
from orchestrator.spec.identity import identify
from orchestrator.spec.inputs import Finder
from orchestrator.spec.placed_params import referenced_params
from orchestrator.spec.reference_syntax import Unresolved, parse
from orchestrator.spec.references import Resolver
from orchestrator.spec.settings import Common, Settings, is_steering
from orchestrator.spec.space import Cell, axis_keys
from orchestrator.spec.spellings import Spelling, Spellings, whole_floats
from orchestrator.spec.trial_draft import TrialDraft
from orchestrator.spec.trials import TrialSpec, defaults_of

# Valid keys that are not among the dotted keys of any configuration class.
STRUCTURE_KEYS = ("extends", "needs", "space", "where", "scheduler", "seeds", "tracking")


class TrialBuilder:
    """Builds the trials of one spec.

    Attributes:
        base: The keys that every trial starts from, before its cell's values are laid over them.
        axes: The keys of all axes.
        finder: The cache of the files that the trials read.
        spellings: The record of which spelling of a whole number owns each id.
        earlier_ids: The ids that an earlier release gave to trials with secrets, once the store has been read.
    """

    def __init__(self, document: Document, recipe: Recipe, name: str, finder: Finder | None = None) -> None:
        self.document = document
        self.recipe = recipe
        self.base = {key: setting for key, setting in document.settings.items() if not is_steering(key)}
        self.axes = axis_keys(document.space)
        self.finder = finder or Finder()
        self.spellings = Spellings()
        self.earlier_ids: EarlierIds | None = None

        self._steering = {key: setting for key, setting in document.settings.items() if key not in self.base}
        self._steering.setdefault("name", Setting(name, document.origin))
        self._base_sections = {parent for key in self.base for parent in parent_keys(key)}
        self._defaults = defaults_of(recipe)
        self._known_keys = [key for model in (recipe.config_class, Common, Settings) for key, _ in keys_of(model)]
        self._known_keys += STRUCTURE_KEYS
        self._unknown_axes = frozenset(document.unknown)

    def build(self, cell: Cell, replicate: Replicate, salt: str | None = None) -> TrialSpec | None:
        """Return the trial of a filled cell, or None if `where` rules it out. Raises SpecError with all its mistakes.

        Args:
            cell: A cell from `Cell.fill`, in which every axis has one value.
            replicate: The seed and the fold of one trial of the configuration, in place of the spec's own.
            salt: A further text to hash into the id, from `identity.population_salt`.
        """
        settings = self._trial_settings(cell, replicate)
        resolver = self._resolver(cell, settings)
        for condition in self.document.where:
            if not self._meets(condition, resolver):
                return None
        settings.pop(self.recipe.keys.test_data, None)  # so that nothing that trains or selects can depend on it
        trial = self._validated(self.recipe, cell, settings, resolver, salt)
        if self.recipe.takes_params or trial.names_by_value:
            # The id does not tell 1 from 1.0, but the user's code can, so such trials may need different ids.
            params = trial.shown().get("params") if trial.hidden else getattr(trial.config, "params", None)
            floats = whole_floats(params)
            trial.spelling = Spelling(id=trial.id, group=trial.group, floats=floats)
            self.settle_names(trial)
        return trial

    def unchecked_values(self, cell: Cell) -> dict[str, Any]:
        """Return a filled cell's dotted keys with their defaults, and with references and paths resolved.

        Nothing is validated, and `where` is not asked. A key whose reference is broken has its default.
        """
        settings = self._trial_settings(cell, Replicate())
        resolver = self._resolver(cell, settings)
        draft = TrialDraft(self.document, self.recipe, cell, settings, resolver, self.finder, self._known_keys)
        draft.resolve_references()
        draft.resolve_paths()
        return self._defaults | draft.values

    def build_test(self, cell: Cell, replicate: Replicate) -> TrialSpec | None:
        """Return what scores a trial's weights on the test rows, or None if it has none. Raises SpecError."""
        settings = self._trial_settings(cell, replicate)
        if self.recipe.keys.test_data not in settings:
            return None
        return self._validated(self.recipe, cell, settings, self._resolver(cell, settings))

    def build_evaluation(self, cell: Cell, replicate: Replicate, name: str, recipe: Recipe) -> TrialSpec:
        """Return the program of an entry of `evaluate` for one trial, as a trial of `recipe`. Raises SpecError.

        It has that trial's seed, fold and resources, and the `params` of the user's own code.
        """
        trial_settings = self._trial_settings(cell, replicate)
        inherited = (*Common.model_fields, "params") if self.recipe.takes_params else tuple(Common.model_fields)
        settings = {key: setting for key, setting in trial_settings.items() if is_within(key, inherited)}
        settings |= evaluations.program_settings(name, self.document.settings)
        resolver = self._resolver(cell, trial_settings | settings)
        try:
            return self._validated(recipe, Cell(), settings, resolver)
        except SpecError as error:
            problems = (Problem(problem.place, f"evaluate.{name}: {problem.message}") for problem in error.problems)
            raise SpecError(problems) from None

    def _resolver(self, cell: Cell, settings: dict[str, Setting]) -> Resolver:
        # References may also name the sweep-wide keys, and the labels, whose values are the names of variants.
        labels = {key: cell.fixed[key] for key in cell.labels}
        known = {**self._steering, **labels, **settings}
        return Resolver(known, self._defaults, self.document.upstream, self._unknown_axes)

    def _validated(
        self, recipe: Recipe, cell: Cell, settings: dict[str, Setting], resolver: Resolver, salt: str | None = None
    ) -> TrialSpec:
        """Take the keys of one trial of a recipe through all steps, up to its id."""
        draft = TrialDraft(self.document, recipe, cell, settings, resolver, self.finder, self._known_keys)
        draft.resolve_references()
        draft.resolve_paths()
        draft.count_borrowed_weights()
        config, common = draft.validate()
        return self._assemble(recipe, draft, config, common, salt)

    def settle_names(self, trial: TrialSpec) -> None:
        """Give a trial its final id and group, to which the trials that came before it have first claim."""
        spelling = trial.spelling
        if not spelling:
            return
        if trial.names_by_value and self.earlier_ids:
            spelling = self.earlier_ids.spelling_of(trial)
        trial.id, trial.group = self.spellings.names(spelling)

    def _trial_settings(self, cell: Cell, replicate: Replicate) -> dict[str, Setting]:
        """Return the base keys with a cell's values, and then the replicate's, laid over them.

        A value that is a mapping is merged into the keys beneath its key, and any other value replaces them. Null is
        left out, unless the recipe takes it as a value for that key.
        """
        settings = dict(self.base)
        for key, setting in cell.fixed.items():
            if key in cell.labels:
                continue
            settings.pop(key, None)
            if isinstance(setting.value, dict):
                for leaf_key, value in flatten({key: setting.value}).items():
                    if value is not None or self.recipe.keys.keeps_null(leaf_key):
                        settings[leaf_key] = Setting(value, setting.origin)
                continue
            if key in self._base_sections:
                settings = {name: kept for name, kept in settings.items() if not is_within(name, key)}
            if setting.value is not None or self.recipe.keys.keeps_null(key):
                settings[key] = setting
        if replicate.seed is not None:
            settings["seed"] = Setting(replicate.seed, self.document.origin)
        if replicate.fold is not None:
            settings["fold"] = Setting(replicate.fold, self.document.origin)
        return settings

    def _meets(self, condition: Setting, resolver: Resolver) -> bool:
        """Tell whether a trial meets one condition of `where`. Raises SpecError if the condition is invalid.

        A condition counts as met if it names a key that only another variant sets, or a key whose own mistake has been
        reported already.
        """
        if not isinstance(condition.value, str):
            raise SpecError("where takes conditions such as `model.width % model.heads == 0`.", condition.origin)
        try:
            result = resolver.calculate(parse(condition.value))
        except Unresolved as error:
            if error.key in self.document.ever_varied or error.key in self.document.broken:
                return True
            raise SpecError(f"where: {error}", condition.origin) from None
        if not isinstance(result, bool):
            message = f"where: `{condition.value[:200]}` must be true or false. Add a comparison."
            raise SpecError(message, condition.origin)
        return result

    def _assemble(
        self, recipe: Recipe, draft: TrialDraft, config: RecipeConfig, common: Common, salt: str | None
    ) -> TrialSpec:
        """Return the TrialSpec of a validated draft, with its id."""
        cell = draft.cell
        validated = flatten(config.model_dump(by_alias=True, exclude_unset=True))
        validated |= flatten(common.model_dump(exclude_unset=True))
        inactive = frozenset(config.inactive())
        identity_of = functools.partial(
            identify,
            recipe=recipe,
            defaults=defaults_of(recipe),
            inputs=draft.inputs,
            varied=cell.fixed.keys() - cell.labels,
            inactive=inactive,
            hidden=draft.resolver.hidden,
            salt=salt,
        )
        identity = identity_of(draft.counted_values(validated))
        former_defaults = [key for key, value in recipe.keys.former_defaults.items() if validated.get(key) == value]
        by_value = None
        if draft.stand_ins or former_defaults:
            by_value = identity_of({key: value for key, value in validated.items() if key not in former_defaults})
        hidden = draft.hidden_references()
        return TrialSpec(
            id=identity.id,
            group=identity.group,
            identity=identity.counted,
            neutral=identity.neutral,
            seed=common.seed,
            fold=common.fold,
            folds=common.folds,
            params=draft.axis_values(validated, hidden, inactive),
            written=draft.written_axes(),
            recipe=recipe,
            config=config,
            resources=common.resources,
            inputs=draft.inputs,
            hidden=hidden,
            secrets=draft.resolver.secrets,
            inactive=inactive,
            notices=draft.notices,
            referenced=referenced_params(draft.resolver.links),
            refers_to_fold=any(target == "fold" for _, target in draft.resolver.links),
            names_by_value=(by_value.id, by_value.group) if by_value else None,
            has_former_default=bool(former_defaults),
        )
