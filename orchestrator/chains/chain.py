"""A spec with the sweeps that it needs, in the order in which they run."""

import dataclasses
from functools import cached_property
from pathlib import Path

from orchestrator.chains.upstream import Answers, StandIns, unfinished
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import canonical_json, is_within
from orchestrator.outcomes import sweep_outcome
from orchestrator.spec import loading, reading
from orchestrator.spec.axes import Setting
from orchestrator.spec.inputs import Finder
from orchestrator.spec.merging import Document, Overrides, Source, locate, merge, read_document
from orchestrator.spec.needs import Need
from orchestrator.spec.references import escape
from orchestrator.spec.settings import Settings
from orchestrator.spec.sweep import Spec
from orchestrator.store.sweeps import SweepStore

MOST_SWEEPS = 50
STAND_INS, CHECKED_AGAIN = 4, 200  # how many are tried, for a spec of up to so many cells
HANDED_DOWN = ("store", "tracking")


class Stage:
    """One sweep. Until those that it needs have finished, its spec is a provisional one."""

    def __init__(self, document: Document, needs: dict[str, "Stage"], leaders: bool, route: str) -> None:
        self.document, self.needs, self._leaders, self._route = document, needs, leaders, route
        self.has_run = False  # to its end, in this process
        self._finder: Finder | None = None

    def edited(self, document: Document) -> "Stage":
        """The same sweep under another spec. Code that has been edited meanwhile still counts as it was."""
        stage = Stage(document, self.needs, self._leaders, self._route)
        stage._finder = self.spec.builder.finder.continued()
        return stage

    def become(self, edited: "Stage") -> None:
        self.document, self.spec = edited.document, edited.spec
        self.forget(spec=False)

    @cached_property
    def spec(self) -> Spec:
        """A mistake that only some winners would bring is a warning, until one of them has won."""
        if not self.needs:
            return loading.from_document(self.document.copy(), self._finder)
        specs, errors = [], []
        for number in range(STAND_INS):
            upstream = {name: stage.answers(number) for name, stage in self.needs.items()}
            try:
                specs.append(self._load(upstream))
            except SpecError as error:
                errors.append(error)
            if not _is_guess(upstream) or (specs and len(specs[0].cells) > CHECKED_AGAIN):
                break
        if not specs:
            raise errors[0]
        for problem in errors[0].problems if errors else ():
            specs[0].warnings.append(Problem(problem.place, f"With some of the possible winners, {problem.message}"))
        return specs[0]

    def _load(self, upstream: dict[str, Answers]) -> Spec:
        spec = loading.from_document(dataclasses.replace(self.document.copy(), upstream=dict(upstream)), self._finder)
        spec.provisional = _is_guess(upstream)
        for name, answers in upstream.items():
            spec.secrets.update(answers.secrets)
            texts = [*answers.cautions(), *answers.differences(spec)]
            texts += [f"This sweep waits for {answers.name}."] * (self._leaders and not answers.known)
            spec.warnings += [self.document.needs[name].origin.problem(text) for text in texts]
        return spec

    @cached_property
    def results(self) -> sweep_outcome.SweepOutcome:
        return sweep_outcome.from_spec(self.spec)

    @property
    def name(self) -> str:
        return self.spec.settings.name

    @property
    def unfinished(self) -> str:
        """What it still lacks, if anything."""
        return "" if self.has_run else unfinished(self.spec, self.results)

    def answers(self, number: int) -> Answers:
        if self.results.best and (self._leaders or not self.unfinished):
            return Answers(self.spec, self.results, self.unfinished, self._route)
        return StandIns(self.spec, self.results, self.unfinished, number)

    def forget(self, spec: bool) -> None:
        """After it has run, or a sweep before it."""
        for name in ("spec", "results") if spec and self.needs else ("results",):
            vars(self).pop(name, None)


def _is_guess(upstream: dict[str, Answers]) -> bool:
    return any(answers.asked and not answers.known for answers in upstream.values())


def _settings(document: Document, only: tuple[str, ...] = ()) -> Settings | None:
    return loading.read_settings(document.copy(), only)[0]


class Chain:
    """With `leaders`, an unfinished sweep answers with its leader so far."""

    def __init__(self, source: Source, overrides: Overrides = (), leaders: bool = False) -> None:
        self.stages: list[Stage] = []
        self._leaders = leaders
        self._by_source: dict[str, Stage] = {}
        self._homes: dict[tuple[str, str], Document] = {}
        document = read_document(source, overrides or ())
        self._common = [node for node in document.overrides if _is_handed_down(node)]
        self._add(document, (document.path,) if document.path else (), "")

    @property
    def spec(self) -> Spec:
        """The last one's. Every mistake in the chain is in the one SpecError, as far as the earlier ones allow."""
        problems, broken = [], set[Stage]()
        for stage in self.stages:
            try:
                if broken.isdisjoint(stage.needs.values()) and stage.spec:
                    continue
            except SpecError as error:
                problems += error.problems
            broken.add(stage)
        if problems:
            raise SpecError(problems)
        return self.stages[-1].spec

    def stores(self) -> dict[Stage, SweepStore]:
        """No trial is built for this."""
        found = {stage: _settings(stage.document, only=("name", "recipe", "store")) for stage in self.stages}
        return {stage: SweepStore(x.store_location, x.name) for stage, x in found.items() if x}

    def running(self) -> tuple[Stage, SweepStore] | None:
        """The last sweep that a driver holds now."""
        return next(
            ((stage, x) for stage, x in reversed(self.stores().items()) if x.ledger.exists() and x.holder()), None
        )

    def _add(self, document: Document, above: tuple[Path, ...], route: str) -> Stage:
        needs = {
            name: self._needed(name, need, document, above, f"{route}needs.{name}.")
            for name, need in document.needs.items()
        }
        if (needs or route) and (settings := _settings(document)):
            other = self._homes.setdefault((settings.store_location, settings.name), document)
            if other is not document:
                raise SpecError(
                    f"two sweeps of this chain are named {settings.name}: this one, and that of {other.origin.source}. "
                    "Give one another name.",
                    document.origin,
                )
        self.stages.append(stage := Stage(document, needs, self._leaders, route))
        return stage

    def _needed(self, name: str, need: Need, parent: Document, above: tuple[Path, ...], route: str) -> Stage:
        if len(self.stages) + route.count("needs.") > MOST_SWEEPS:
            raise SpecError(f"a chain may have at most {MOST_SWEEPS} sweeps.", need.origin)
        if not need.path:
            return self._add(self._inline(name, need, parent), above, route)
        path = locate(need.path.value, need.origin.folder)
        if path.is_dir() or path.suffix in (".csv", ".tsv"):
            raise SpecError(f"needs.{name} takes a sweep's spec, which {need.path.value} is not.", need.origin)
        if (real := path.resolve()) in above:
            cycle = " -> ".join(reading.display(item) for item in (*above[above.index(real) :], real))
            raise SpecError(f"needs goes round in a cycle: {cycle}.", need.origin)
        if (source := canonical_json([str(real), *(layer.data() for layer in need.layers)])) not in self._by_source:
            document = merge(reading.read_file(path, need.origin), path, [*self._common, *need.layers])
            self._by_source[source] = self._add(document, (*above, real), route)
        return self._by_source[source]

    def _inline(self, name: str, need: Need, parent: Document) -> Document:
        """It is named after the spec that holds it, and is stored and tracked as that one is."""
        document = merge(need.layers[0], None, [*self._common, *need.layers[1:]])
        if "recipe" not in document.settings:
            raise SpecError(
                f"needs.{name} has no recipe, and is no entry that this spec has. A sweep further up is reached "
                f"through the one that needs it, as in needs.OTHER.needs.{name}.KEY=VALUE.",
                need.origin,
            )
        theirs = _settings(parent)
        document.settings.setdefault("name", Setting(escape(f"{theirs.name if theirs else ''}-{name}"), need.origin))
        for section in HANDED_DOWN:
            if not any(is_within(key, section) for key in document.settings):
                document.settings |= {key: x for key, x in parent.settings.items() if is_within(key, section)}
        return document


def _is_handed_down(override: reading.Node) -> bool:
    """Where a command says to store and track, it means the whole chain."""
    return all(is_within(key, HANDED_DOWN) for key in override.value)


def load(source: Source, overrides: Overrides = ()) -> Spec:
    return Chain(source, overrides).spec
