"""Loads a spec: from a file to a validated Spec, or to one error that lists every mistake."""

from collections import Counter
from pathlib import Path
from typing import Any

from orchestrator.core.config import keys_of
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.redaction import Redactor, lacks_password
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.values import is_within
from orchestrator.recipes import registry
from orchestrator.spec import borrowed_axes, dotenv_secrets, written_secrets
from orchestrator.spec.axes import Setting
from orchestrator.spec.checking import Checker
from orchestrator.spec.document import DEFINING_KEYS, Document
from orchestrator.spec.evaluations import is_resolved_for_each_trial
from orchestrator.spec.inputs import Finder
from orchestrator.spec.merging import Overrides, Source, read_document
from orchestrator.spec.references import Resolver
from orchestrator.spec.search_defaults import with_default_scheduler
from orchestrator.spec.settings import Settings, is_steering
from orchestrator.spec.space_checks import usable_space
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trial_builder import TrialBuilder
from orchestrator.spec.validation import Context, validate

MAX_SIMILAR_PROBLEMS = 5  # about one key on one line, as when many values of a grid are wrong


def load(source: Source, overrides: Overrides = ()) -> Spec:
    """Return the Spec of a sweep that needs no other sweep. One that has `needs` is loaded by its chain."""
    return from_document(read_document(source, overrides))


def from_document(document: Document, finder: Finder | None = None) -> Spec:
    """Return the Spec of a document, after every check that needs no worker. Raises one SpecError with all mistakes.

    The document is changed, since its axes are filled in and its problems are added. `finder` holds the input files
    that have been looked up already, and by default a new one is made.
    """
    secrets = _note_written_secrets(document)
    settings, resolver = read_settings(document)
    secrets |= resolver.secrets
    if settings is None:
        written_recipe = document.settings.get("recipe")
        if not written_recipe or not registry.exists(written_recipe.value):
            raise _error_for(document.problems, secrets)
        settings = Settings(name="unnamed", recipe=written_recipe.value)  # to go on and find the other mistakes
    recipe = registry.load(settings.recipe)
    borrowed_axes.fill(document)
    document.space = usable_space(document.space, document, recipe)
    settings = with_default_scheduler(settings, document.space, recipe)
    builder = TrialBuilder(document, recipe, settings.name, finder)
    spec = Spec(settings=settings, document=document, builder=builder, secrets=secrets)
    Checker(spec).run()
    spec.secrets |= dotenv_secrets.secrets_in(_project_folders(spec))
    if document.problems:
        raise _error_for(document.problems, spec.secrets)
    return spec


def _project_folders(spec: Spec) -> set[Path]:
    """Return the spec's folder, the working folder and the root of the trials' code."""
    code_roots = {trial.code_root for trial in spec.with_code.values()}
    return {spec.document.origin.folder, Path(), *map(Path, code_roots)}


def _note_written_secrets(document: Document) -> dict[str, str]:
    """Return the secrets that a spec writes out, and tell its redactor of them. A hidden password is a mistake."""
    secrets = written_secrets.secrets_in(document)
    document.redact = Redactor(secrets)
    context = Context(settings=document.settings, fallback=document.origin)
    for key, value in written_secrets.written_values(document):
        if isinstance(value, str) and lacks_password(value):
            document.problems.append(context.problem(key, written_secrets.missing_password_message(key)))
    return secrets


def read_settings(document: Document, only: tuple[str, ...] = ()) -> tuple[Settings | None, Resolver]:
    """Return the sweep-wide settings, or None if they cannot be validated, and the resolver that read them.

    The resolver holds the secrets that it has read from the environment. This builds no trial, and is
    enough to find a sweep in its store. `only` limits it to some keys or sections. Mistakes are added to the document's
    `problems`, and the wrong keys are left at their defaults where that is possible.
    """
    written = dict(document.settings)
    if document.stem and "name" not in written:
        written["name"] = Setting(document.stem, document.origin)
    keys = [key for key in written if is_within(key, only)] if only else [key for key in written if is_steering(key)]

    resolver = Resolver(written, defaults={})
    values: dict[str, Any] = {}
    broken = set(document.broken)
    for key in keys:
        may_use_needs = is_within(key, "search.start")
        if may_use_needs and document.needs and not document.upstream:  # the needed sweeps have not been read yet
            continue
        if is_resolved_for_each_trial(key) or is_within(key, "proxy"):
            values[key] = written[key].value
            continue
        resolver.upstream = document.upstream if may_use_needs else None
        try:
            values[key] = resolver.value(key)
        except SpecError as error:
            document.problems += error.problems
            broken.add(key)

    names_metric = "objective" in values or any(is_within(key, DEFINING_KEYS["objective"]) for key in values)
    if not names_metric:
        values |= _default_objective(values.get("recipe"), written)
    for key, value in values.items():
        if key.startswith("tracking.tags."):  # tags are published, so they keep any reference
            shown = written[key].value if key in resolver.hidden else value
            values[key] = written_secrets.hide(key, shown, document.redact)

    valid_keys = [key for key, _ in keys_of(Settings)] + [f"objective.{name}" for name in Objective.model_fields]
    context = Context(
        settings=written, fallback=document.origin, known=valid_keys, hidden=resolver.hidden, broken=broken
    )
    return validate(Settings, values, context, document.problems), resolver


def _default_objective(recipe_name: Any, written: dict[str, Setting]) -> dict[str, str]:
    """Return the recipe's default objective as dotted keys, or nothing if it has none or there is no such recipe."""
    if not registry.exists(recipe_name):
        return {}
    values = {key: setting.value for key, setting in written.items()}
    objective = registry.load(recipe_name).default_objective(values)
    return {f"objective.{direction}": metric for direction, metric in objective.items()}


def _error_for(problems: list[Problem], secrets: dict[str, str] | None = None) -> SpecError:
    """Return an error that lists problems by file and line, without repeats or secrets, and few of each kind."""
    redact = Redactor(secrets)
    similar: Counter[tuple[str, str]] = Counter()
    kept: list[Problem] = []
    for problem in dict.fromkeys(problems):
        first_word = problem.message.partition(" ")[0]  # which is mostly the key
        similar[problem.place, first_word] += 1
        if similar[problem.place, first_word] <= MAX_SIMILAR_PROBLEMS:
            kept.append(Problem(place=problem.place, message=redact(problem.message)))

    sources = list(dict.fromkeys(problem.place.rpartition(":")[0] for problem in kept))

    def file_and_line(problem: Problem) -> tuple[int, int]:
        source, _, line = problem.place.rpartition(":")
        return sources.index(source), int(line) if line.isdigit() else 0  # some problems belong to no line

    return SpecError(sorted(kept, key=file_and_line))
