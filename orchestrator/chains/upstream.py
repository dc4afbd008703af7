"""What a sweep tells those that need it: from its results, or with stand-ins while it has none."""

import contextlib
import itertools
import random
import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.chains import fit_references
from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_count
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import exact_json, flatten, format_value, is_within, nest, to_plain
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import findings
from orchestrator.reporting.export import Weights
from orchestrator.search.stored_trials import is_done
from orchestrator.spec.axes import Setting
from orchestrator.spec.needs import REFERENCE, Answer, Winner
from orchestrator.spec.references import escape, has_reference
from orchestrator.spec.space import at_random, walk
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

NO_SAVE = "It saved none: a script writes them to {trial.checkpoint}, and a function gives `save` to trial.report"


def is_complete(spec: Spec, records: list[TrialRecord]) -> bool:
    return len(records) >= spec.total and _ended(spec, records) == len(records)


def _ended(spec: Spec, records: list[TrialRecord]) -> int:
    return sum(is_done(record, spec.settings) or record.state == "failed" for record in records)


def unfinished(spec: Spec, results: SweepOutcome) -> str:
    """A search may end below its total, at its target or with no point left. The ledger then says that it finished."""
    if spec.provisional:
        return "it waits for the sweeps that it needs"
    records, last = results.records, results.history.runs[-1] if results.history.runs else None
    if is_complete(spec, records):
        return ""
    if records and last and last.end and last.end.state == "finished":
        if (last.spec, last.total, set(last.trials)) == (results.spec, spec.total, {x.id for x in records}):
            return ""
    return f"{_ended(spec, records):,} of its {format_count(max(spec.total, len(records)), 'trial')} have ended"


class Answers:
    """An Upstream. It remembers what it was asked, to warn of what bears on that."""

    known = True

    def __init__(self, spec: Spec, results: SweepOutcome, lacks: str, route: str) -> None:
        """`route` comes before a key in an override that is meant for this sweep."""
        self._route, self.passed_on = route, set[str]()
        self.spec, self.results, self.name, self._lacks = spec, results, spec.settings.name, lacks
        self.axes, self.secrets = frozenset(key for _, key, _ in walk(spec.document.space)), spec.secrets
        self.asked: set[str] = set()
        self._analysis = Analysis(results)
        self._laws = fit_references.Laws(spec, self._analysis)

    def _ranked(self) -> Iterator[tuple[TrialSpec, ScoredTrial | None]]:
        for group in self._analysis.configurations:
            if not (first := group.members[0]).tier:
                yield self.results.planned[first.trial.id], first

    @cached_property
    def _winner(self) -> tuple[TrialSpec, ScoredTrial | None]:
        self._ask_for_a_winner()
        return next(self._ranked())

    @cached_property
    def _winning_values(self) -> dict[str, Any]:
        return _values(self._winner[0])

    def _ask_for_a_winner(self) -> None:
        self.asked.add("winner")
        if len(self.spec.settings.objective) > 1:
            raise SpecError(f"{self.name} has several objectives, and a Pareto front has no winner. Give it one.")

    def best(self, key: str) -> Answer:
        trial, scored = self._winner
        values = self._winning_values
        name = next((x for x in (key, f"params.{key}") if any(is_within(other, x) for other in values)), "")
        if not name:
            raise SpecError(f"the winner of {self.name} has no key {format_value(key)}.{did_you_mean(key, values)}")
        if name not in values and not is_within(name, "params"):
            inner = next(other for other in values if is_within(other, name))
            raise SpecError(f"{name} is a section. Name one of its keys, such as {inner}.")
        secret = is_within(name, trial.hidden) or any(is_within(x, name) for x in trial.hidden)
        if scored and scored.was_mutated and not secret:  # its weights may have begun as another member's
            return Answer(self._only_value(name, scored))
        self._pass_on(trial)
        return Answer(_at(values, name), secret, self._tried(name))

    def _tried(self, key: str) -> list[float]:
        axes = self._analysis.axes(key)
        return [
            float(x) if "uniform" in axis.form else x
            for axis in axes
            if axis.numeric and "normal" not in axis.form
            for x in axis.values
        ]

    def _pass_on(self, trial: TrialSpec) -> None:
        self.passed_on |= {x.location for key, x in trial.inputs.items() if is_within(key, "params") and x.content}

    def _only_value(self, key: str, scored: ScoredTrial) -> Any:
        assert scored.report
        stages = self.results.stages(scored.trial, scored.report.step)
        seen = [_at(flatten(x["params"]) | flatten(x["config"] or {}), key) for x in stages]
        if len(set(map(exact_json, seen))) > 1:
            raise SpecError(f"{key} changed in mid-run in the winner of {self.name}, so it has no single value.")
        return seen[0]

    def _check_use(self, key: str) -> None:
        lora = self._winning_values.get("lora.enabled")
        if key == "model.name" and lora:
            raise SpecError(
                f"the weights of {self.name} are a LoRA adapter, and no whole model. Give them as train.load.path, "
                "with the same model and lora keys."
            )

    def weights(self, key: str) -> str:
        self._check_use(key)
        return self._weights

    @cached_property
    def _weights(self) -> str:
        """Every trial asks, a searched one on the driver's loop, and this reads the store."""
        scored = self._winner[1]
        assert scored and scored.report
        if not (found := Weights.of(self.results, scored.trial, scored.report)):
            why = "They are gone, or checkpoints.save left them out" if scored.trial.saves else NO_SAVE
            raise SpecError(
                f"the winner of {self.name}, {scored.trial.id}, has no weights that go with its score. {why}."
            )
        return self.results.store.files.address(found.folder)

    def fit(self, key: str, place: Sequence[str], lookup: Callable[[str], Any]) -> float:
        self.asked.add("fit")
        return self._laws.value(key, place, lookup)

    def winners(self) -> Iterator[Winner]:
        self._ask_for_a_winner()
        self.asked.add("top")
        for trial, scored in self._ranked():
            if scored and scored.was_mutated:
                raise SpecError(
                    f"values changed in mid-run in {scored.trial.id} of {self.name}, so it has no single ones."
                )
            self._pass_on(trial)
            cell = trial.cell.fill(trial.point)
            settings = {key: x for key, x in self.spec.builder.base.items() if REFERENCE.search(str(x.value))}
            given = {key: _at(_values(trial), key) for key in settings} | trial.params
            values = {}
            for key in (key for key in given if key not in cell.labels):
                setting = cell.fixed.get(key) or settings[key]
                if not any(is_within(x, key) or is_within(key, x) for x in trial.hidden):
                    values[key] = Setting(escape(given[key]), setting.origin)
                elif key in cell.fixed:  # its reference to the environment
                    values[key] = setting
            yield Winner(values, {key: trial.params[key] for key in cell.fixed if key in cell.labels})

    def differences(self, spec: Spec) -> Iterator[str]:
        """Where `top` gives other configurations than this sweep's, by keys that the asking spec does not mention."""
        if "top" not in self.asked:
            return
        winner, first, document = self._winner[0], spec.cells[0].first, spec.document
        theirs, ours = flatten(winner.shown()), flatten(first.shown())
        own = [key for key, x in document.settings.items() if x.origin.source in (document.origin.source, "<override>")]
        derived = [key for key, x in document.settings.items() if has_reference(x.value)]
        meant = (*own, *derived, *spec.builder.axes, *self.axes, *first.recipe.keys.neutral, "seed", *first.inactive)
        if other := [key for key in theirs if not is_within(key, meant) and key in ours and theirs[key] != ours[key]]:
            listed = "; ".join(
                f"{key} is {format_value(ours[key])}, not {format_value(theirs[key])}" for key in other[:6]
            )
            yield f"top takes only what {self.name} tuned, and here {listed}. Extend its spec, or set these keys."

    def cautions(self) -> Iterator[str]:
        if self._lacks:
            yield f"{self.name} is unfinished: {self._lacks}. Its leader so far stands for its winner."
        found = [*self.results.warnings, *self._laws.doubts]
        if "winner" in self.asked:
            for advice in findings.edge_advice(self._analysis):
                found.append(f"{advice.text} with {shlex.join(self._route + x for x in shlex.split(advice.arguments))}")
        yield from (f"{self.name}: {text}" for text in dict.fromkeys(found))


class StandIns(Answers):
    """Answers from trials that it would run, so that what depends on it can be checked. `number` varies them."""

    known = False

    def __init__(self, spec: Spec, results: SweepOutcome, lacks: str, number: int) -> None:
        super().__init__(spec, results, lacks, "")
        self._number = number

    def _ranked(self) -> Iterator[tuple[TrialSpec, ScoredTrial | None]]:
        generator, cells = random.Random(self._number), list(self.spec.cells)
        generator.shuffle(cells)
        cells.insert(0, self.spec.cells[0 if self._number == 0 else -self._number % len(cells)])
        draws = itertools.chain.from_iterable([x] * x.size for x in cells if x.cell.searched)
        for planned in itertools.chain(cells, draws):
            with contextlib.suppress(SpecError):
                point = planned.cell.draw(at_random(generator))
                yield self.spec.trial(planned.cell, point) or planned.first, None
        yield cells[0].first, None

    def weights(self, key: str) -> str:
        self._check_use(key)
        if self.spec.settings.checkpoints.save == "none":
            raise SpecError(f"{self.name} keeps no weights, since its checkpoints.save is none.")
        return f"<weights of {self.name}>"

    def fit(self, key: str, place: Sequence[str], lookup: Callable[[str], Any]) -> float:
        self.asked.add("fit")
        return self._laws.stand_in(key, place, lookup, _values(next(self._ranked())[0]))

    def cautions(self) -> Iterator[str]:
        if not self._lacks:
            yield f"{self.name} has no winner. {findings.no_winner(self.results)}"
        elif self.results.records:
            yield f"{self.name} is unfinished: {self._lacks}."


def _values(trial: TrialSpec) -> dict[str, Any]:
    """Every key that it has, with paths made absolute, and the names of its variants."""
    tree = trial.config.model_dump(by_alias=True) | {"seed": trial.seed, "resources": trial.resources.model_dump()}
    return flatten(to_plain(tree)) | {key: trial.params[key] for key in trial.cell.fill(trial.point).labels}


def _at(values: dict[str, Any], key: str) -> Any:
    inner = {name.removeprefix(f"{key}."): x for name, x in values.items() if name.startswith(f"{key}.")}
    return nest(inner) if inner else values.get(key)
