"""Takes one trial's keys from their written form to validated values: references, then paths, then pydantic.

A needed sweep is one that the spec lists in `needs`. A key is "hidden" if its value came from an environment variable
or holds a secret, and is then shown as it is written, with its `${env:...}` references and without passwords.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.findings import Finding, Level
from orchestrator.core.paths import MissingPath
from orchestrator.core.recipe_config import RecipeConfig
from orchestrator.core.redaction import Redactor
from orchestrator.core.values import as_text, digest, exact_json, format_value, is_number, is_within, to_plain
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec import trial_secrets, written_secrets
from orchestrator.spec.axes import Setting
from orchestrator.spec.document import Document
from orchestrator.spec.inputs import Finder, TrialLocator
from orchestrator.spec.reference_syntax import has_reference
from orchestrator.spec.references import Resolver
from orchestrator.spec.settings import Common
from orchestrator.spec.space import Cell
from orchestrator.spec.trials import Notice
from orchestrator.spec.validation import Context, overlaps, validate

COMMON_SECTIONS = frozenset(Common.model_fields)


class TrialDraft:
    """One trial while it is being built. Its public methods are the steps, and are called in the order given here.

    The steps collect mistakes, so that `validate` can raise all of them in one error. Only weights that cannot be read
    raise at once.

    Attributes:
        inputs: The files that the trial reads, by the key that names each.
        notices: What the recipe's checks found.
        stand_ins: For each key that holds a secret, a value that is the same whatever the secret is.
    """

    def __init__(
        self,
        document: Document,
        recipe: Recipe,
        cell: Cell,
        settings: dict[str, Setting],
        resolver: Resolver,
        finder: Finder,
        known_keys: Collection[str],
    ) -> None:
        self.cell = cell
        self.resolver = resolver
        self._document = document
        self._recipe = recipe
        self._settings = settings
        self._locator = TrialLocator(finder, {key: setting.origin.folder for key, setting in settings.items()})
        self.inputs = self._locator.inputs
        self.notices: list[Notice] = []
        self.stand_ins: dict[str, Any] = {}

        self._problems: list[Problem] = []
        self._broken = set(document.broken)
        self._resolved: dict[str, Any] = {}  # the values with their references resolved
        self._values: dict[str, Any] = {}  # the resolved values, with their paths made absolute
        self._awaited: set[str] = set()  # the keys that will hold the weights of a sweep that has not run
        self._context = Context(
            settings=settings,
            fallback=document.origin,
            known=known_keys,
            hidden=resolver.hidden,
            varied=cell.fixed,
            broken=self._broken,
        )

    @property
    def values(self) -> dict[str, Any]:
        """The trial's dotted keys after `resolve_paths`. They have not been validated."""
        return self._values

    def resolve_references(self) -> None:
        """Resolve each key's references, and add to `document.unknown` the keys that await a needed sweep's result."""
        resolver = self.resolver
        resolved = self._resolved
        for key, setting in self._settings.items():
            try:
                resolved[key] = resolver.value(key) if has_reference(setting.value) else setting.value
            except SpecError as error:
                self._problems += error.problems
                self._broken.add(key)
        self.stand_ins = trial_secrets.stand_ins(resolved, resolver, self._document.redact)
        if resolver.unknown:
            for key in resolver.unknown & self._settings.keys():
                self._document.unknown.setdefault(key, format_value(self._settings[key].value, 200))
            self._awaited = resolver.weights.keys() & resolver.unknown

    def resolve_paths(self) -> None:
        """Let the recipe make its paths absolute and record those files in `inputs`, whose digests enter the id.

        A path that the recipe objects to gives a notice, unless it will hold the weights of a sweep that has not run.
        """
        self._values = dict(self._resolved)
        for key, reason, level in self._recipe.resolve_paths(self._values, self._locator):
            if self._is_awaited(key):
                continue
            value = self._settings[key].value if key in self.resolver.hidden else self._resolved.get(key)
            subject = f"{key} is {format_value(value, 300)}, which" if value else key
            self._add_notice(level, key, f"{subject} {self._redact(reason)}.")

    def count_borrowed_weights(self) -> None:
        """Record a needed sweep's weights as inputs, so that the trial's id has their content and not their path.

        `resolve_paths` has done so for the keys that the recipe knows to be paths. This covers the others, such as a
        param. Raises SpecError if the weights cannot be read.
        """
        weights = self.resolver.weights
        # A value from `${best:...}` or `top` may hold the path of weights that its sweep took from an earlier one.
        for upstream in self._document.upstream.values():
            for folder in upstream.passed_on:
                for key, value in self._values.items():
                    if is_within(key, "params") and folder in str(value):
                        weights[key] = folder
        for key, folder in weights.items():
            is_counted = key in self.inputs and self.inputs[key].content
            if key in self._values and key not in self._awaited and not is_counted:
                self._count_weights(key, folder)

    def validate(self) -> tuple[RecipeConfig, Common]:
        """Return the recipe's keys and the common keys, validated. Raises SpecError with every mistake of any step."""
        recipe_values: dict[str, Any] = {}
        common_values: dict[str, Any] = {}
        for key, value in self._values.items():
            if key.partition(".")[0] in COMMON_SECTIONS:
                common_values[key] = value
            else:
                recipe_values[key] = value
        common = validate(Common, common_values, self._context, self._problems)
        config = validate(self._recipe.config_class, recipe_values, self._context, self._problems)

        if config and common:
            resources = common.resources
            if common.folds:
                config = config.under_folds(common.folds)
            findings = list(config.check(resources.workers, resources.accelerator))
            findings += self._recipe.check_inputs(config, self.inputs)
            for key in () if common.folds else self._recipe.keys_that_need_folds(config, self.inputs):
                message = (
                    f"{key} asks for the trial's fold, but the spec has no `folds`. Add a line such as `folds: 5`."
                )
                findings.append(Finding(key=key, message=message))
            self._add_findings([finding for finding in findings if not self._is_awaited(finding.key)])
            self._add_findings(resources.check(self._recipe.launches_process))
            self._refuse_secret_arguments(config)
        self._problems += [notice.problem for notice in self.notices if notice.level is Level.ERROR]
        if self._problems or not config or not common:
            raise SpecError(self._problems)
        return config, common

    def hidden_references(self) -> dict[str, Any]:
        """Return what to show in place of each value that came from the environment or holds a secret, by its key."""
        if not self.resolver.hidden and not self.stand_ins:
            return {}
        keys = [key for key in self._resolved if key in self.resolver.hidden or key in self.stand_ins]
        hidden = {key: self._as_written(key, self._settings[key]) for key in keys}
        # The paths of the files in a hidden folder would give that folder away.
        for folder_key, file_keys in self._recipe.keys.folders.items():
            if folder_key in hidden:
                for key in file_keys:
                    if key in self.inputs and key not in hidden:
                        hidden[key] = self._paths_in_hidden_folder(key, folder_key, hidden[folder_key])
        return hidden

    def axis_values(
        self, validated: Mapping[str, Any], hidden: Mapping[str, Any], inactive: Collection[str]
    ) -> dict[str, Any]:
        """Return the trial's value for each axis that has an effect in it, as tables show that value.

        `validated` holds the trial's values after pydantic, `hidden` the keys whose values came from the environment,
        and `inactive` the keys and sections without effect. An axis that holds a secret is shown as it is written.
        """
        values: dict[str, Any] = {}
        for key, setting in self.cell.fixed.items():
            holds_secret = hidden and any(overlaps(key, hidden_key) for hidden_key in hidden)
            if key in self.cell.labels or holds_secret:
                values[key] = self._as_written(key, setting)
            elif not (inactive and is_within(key, inactive)):
                value = self._resolved.get(key, setting.value)
                if key in validated and key not in self.inputs:  # a path is shown as it is written
                    value = _typed_but_not_respelled(value, validated[key])
                values[key] = to_plain(value)
        return values

    def written_axes(self) -> dict[str, Any]:
        """Return the trial's value for each axis as the spec spells it, without secrets."""
        return {key: self._as_written(key, setting) for key, setting in self.cell.fixed.items()}

    def _as_written(self, key: str, setting: Setting) -> Any:
        return written_secrets.hide(key, to_plain(setting.value), self._document.redact)

    def _refuse_secret_arguments(self, config: RecipeConfig) -> None:
        """Add an error for each key that would put a secret on a command line."""
        for key in self.stand_ins:
            if is_within(key, config.command_line_keys()):
                self._add_notice(Level.ERROR, key, trial_secrets.command_line_message(key, self.resolver.secrets))

    def counted_values(self, validated: dict[str, Any]) -> dict[str, Any]:
        """Return the validated values as they count in the trial's id, which is without the values of secrets."""
        return trial_secrets.counted_values(validated, self.stand_ins) if self.stand_ins else validated

    def _is_awaited(self, key: str) -> bool:
        """Tell whether a key or section waits for a needed sweep's weights, so that no file is there to be checked."""
        return any(is_within(awaited_key, key) for awaited_key in self._awaited)

    def _redact(self, text: str) -> str:
        secrets = self.resolver.secrets
        return Redactor(secrets)(text) if secrets else text

    def _add_notice(self, level: Level, key: str, message: str) -> None:
        self.notices.append(Notice(level=level, problem=self._context.problem(key, message)))

    def _add_findings(self, findings: Iterable[Finding]) -> None:
        for key, message, level in findings:
            self._add_notice(level, key, self._redact(message))

    def _count_weights(self, key: str, folder: str) -> None:
        """Record a folder of weights as a key's input, so that its content replaces the key's value in the id.

        If the value holds more than the folder's path, as in `FOLDER/model.pt`, a digest of the rest is added.
        """
        value = self._values[key]
        suffix = ""
        if value != folder:
            folder_in_json = exact_json(folder).strip('"')
            suffix = digest(exact_json(value).replace(folder_in_json, ""))
        try:
            self._locator.count(key, folder, suffix=suffix)
        except MissingPath as error:
            raise SpecError(f"{key} takes the weights at {folder}, which {error}.") from None

    def _paths_in_hidden_folder(self, key: str, folder_key: str, folder_reference: str) -> str | list[str]:
        """Return the path of a key's file, or the paths of its shards, without giving away the folder they lie in.

        `folder_key` names that folder, whose path came from the environment. Each returned path begins with
        `folder_reference` instead, as in `${env:DATA}/train.bin`.
        """
        folder_name = str(self._resolved[folder_key]).rstrip("/").rpartition("/")[2]
        paths: list[str] = []
        for file in self.inputs[key].shards or [self.inputs[key]]:
            separator = f"/{folder_name}/" if f"/{folder_name}/" in file.location else "/"
            relative_path = file.location.rpartition(separator)[2]
            paths.append(f"{folder_reference}/{relative_path}")
        return paths if len(paths) > 1 else paths[0]


def _typed_but_not_respelled(written: object, validated: object) -> object:
    """Return a value in the type that its key gives it, unless validation has changed its spelling.

    So `no` may become false, but a duration of 500 does not become "500 steps", nor `1GB` a number of bytes.
    """
    became_other_text = isinstance(validated, str) and validated != as_text(written)
    text_became_number = isinstance(written, str) and is_number(validated)
    return written if became_other_text or text_became_number else validated
