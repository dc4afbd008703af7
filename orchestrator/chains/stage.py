"""Loads one sweep of a chain, with the answers of the sweeps that it needs.

A needed sweep that has not finished answers with stand-ins: it treats a trial that it could run as its winner. A spec
that is loaded with such answers is provisional. It can be checked and planned, but its trials are not the real ones.
"""

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.chains.progress import why_unfinished
from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.proxy import Rung
from orchestrator.outcomes import spec_owner, sweep_outcome
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.spec import loading
from orchestrator.spec.document import Document
from orchestrator.spec.inputs import Finder
from orchestrator.spec.proxy_rungs import plan_rungs
from orchestrator.spec.settings import Settings
from orchestrator.spec.sweep import Spec
from orchestrator.store.sweeps import SweepStore

if TYPE_CHECKING:
    from orchestrator.chains.answers import Answers

STAND_IN_VARIANTS = 4  # a spec is checked against this many possible winners of an unfinished sweep
MAX_CELLS_TO_CHECK_AGAIN = 200  # a larger spec is checked against only one


class RungStage(NamedTuple):
    """One rung of a stage's `proxy`, with the stage in which it is searched."""

    rung: Rung
    stage: "Stage"


class Stage:
    """One sweep of a chain. Until the sweeps that it needs have finished, its spec is a provisional one.

    Attributes:
        needs: The stages that it needs, by the names that its spec has for them.
        has_run: Whether it has run to its end in this process.
    """

    def __init__(self, document: Document, needs: dict[str, "Stage"], leaders: bool, override_prefix: str) -> None:
        """Set up the stage. Its spec is not validated until it is first used.

        Args:
            leaders: Whether the sweep, while it is unfinished, answers with its best trial so far as the winner.
            override_prefix: What the user writes before a key to override it in this sweep, such as `needs.proxy.`.
                It is empty for the chain's last sweep.
        """
        self.document = document
        self.needs = needs
        self.has_run = False
        self._leaders = leaders
        self._override_prefix = override_prefix
        self._finder: Finder | None = None

    @property
    def name(self) -> str:
        return self.spec.settings.name

    @cached_property
    def spec(self) -> Spec:
        """The validated spec.

        While a needed sweep is unfinished, the spec is loaded several times, each with another possible winner, and the
        first valid result is kept. A mistake under only some of the winners is a warning. If all give mistakes, the
        first SpecError is raised.
        """
        if not self.needs:
            return loading.from_document(self.document.copy(), self._finder)
        valid_specs: list[Spec] = []
        errors: list[SpecError] = []
        for variant in range(STAND_IN_VARIANTS):
            upstream = {name: stage.answers(variant) for name, stage in self.needs.items()}
            try:
                valid_specs.append(self._load(upstream))
            except SpecError as error:
                errors.append(error)
            is_large = valid_specs and len(valid_specs[0].cells) > MAX_CELLS_TO_CHECK_AGAIN
            if is_large or not _used_stand_ins(upstream):
                break
        if not valid_specs:
            raise errors[0]
        spec = valid_specs[0]
        if errors:
            for problem in errors[0].problems:
                message = f"With some of the possible winners, {problem.message}"
                spec.warnings.append(Problem(place=problem.place, message=message))
        return spec

    @cached_property
    def rungs(self) -> list[RungStage]:
        """The rungs of the spec's `proxy`, from the cheapest up. Raises SpecError if one is invalid."""
        rungs = []
        for planned in plan_rungs(self.spec):
            stage = Stage(planned.document, {}, self._leaders, self._override_prefix)
            stage._finder = self.spec.builder.finder.continued()
            stage.spec.provisional = self.spec.provisional
            rungs.append(RungStage(rung=planned.rung, stage=stage))
        return rungs

    @cached_property
    def results(self) -> SweepOutcome:
        """The stored trials that lie inside the spec, as they were when this was first read.

        Raises SpecError if the stored sweep is another spec's.
        """
        outcome = sweep_outcome.from_spec(self.spec)
        spec_owner.require_owner(self.spec, outcome.store, outcome.history)
        return outcome

    def own_store(self, settings: Settings) -> SweepStore:
        """Return the store that the stage's settings name. Raises SpecError if the sweep there is another spec's."""
        return spec_owner.own_store(self.document, settings, lambda: self.spec)

    @property
    def unfinished(self) -> str:
        """What the sweep still lacks, or an empty text if it has finished."""
        return "" if self.has_run else why_unfinished(self.spec, self.results)

    def answers(self, variant: int) -> "Answers":
        """Return the object that answers other specs' references to this sweep, such as `${best:...}`.

        The answers come from the results if the sweep has a best trial, and has finished or may answer with its leader
        so far. Otherwise they come from stand-ins: trials that the sweep could run, of which one is treated as the
        winner. `variant`, from 0 up, picks the stand-ins, and has no effect on real answers.
        """
        from orchestrator.chains.answers import Answers, StandIns  # slow to import, and most specs need no sweep

        if self.results.best and (self._leaders or not self.unfinished):
            return Answers(self.spec, self.results, self.unfinished, self._override_prefix)
        return StandIns(self.spec, self.results, self.unfinished, variant)

    def edited(self, document: Document) -> "Stage":
        """Return a new stage for this sweep under an edited spec.

        Its trials' ids use the input files as they were first read, even if the user's code has changed since.
        """
        stage = Stage(document, self.needs, self._leaders, self._override_prefix)
        stage._finder = self.spec.builder.finder.continued()
        return stage

    def become(self, edited: "Stage") -> None:
        """Take over the spec of a stage that `Stage.edited` returned, once the running sweep has accepted the edit."""
        self.document = edited.document
        self.spec = edited.spec
        self.forget(spec=False)

    def forget(self, spec: bool) -> None:
        """Drop the cached results, so that they are read again on next use.

        If `spec` is true and this stage needs other sweeps, its cached spec is dropped too, to pick up their new
        results.
        """
        vars(self).pop("results", None)
        if spec and self.needs:
            vars(self).pop("spec", None)
            vars(self).pop("rungs", None)

    def _load(self, upstream: dict[str, "Answers"]) -> Spec:
        """Return the spec as loaded with the answers in `upstream`, which has each needed sweep by its name.

        Each sweep's secrets are added to the spec, and so are its warnings, at the line that names that sweep.
        """
        document = dataclasses.replace(self.document.copy(), upstream=dict(upstream))
        spec = loading.from_document(document, self._finder)
        spec.provisional = _used_stand_ins(upstream)
        for name, answers in upstream.items():
            spec.secrets.update(answers.secrets)
            texts = [*answers.warnings(), *answers.top_warnings(spec)]
            if self._leaders and not answers.known:
                texts.append(f"This sweep waits for {answers.name}.")
            origin = self.document.needs[name].origin
            spec.warnings += [origin.problem(text) for text in texts]
        return spec


def _used_stand_ins(upstream: dict[str, "Answers"]) -> bool:
    """Tell whether loading a spec has asked anything of a sweep that could only answer with stand-ins."""
    return any(answers.asked and not answers.known for answers in upstream.values())
