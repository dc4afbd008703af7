"""What a sweep tells those that need it: from its results, or with stand-ins while it has none."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from orchestrator.core.config import nearest
from orchestrator.core.errors import SpecError
from orchestrator.core.ranking import ScoredTrial
from orchestrator.core.values import flatten, nest, plain, show, spelled, within
from orchestrator.results import findings
from orchestrator.results.analysis import Analysis
from orchestrator.results.export import Weights
from orchestrator.results.scaling import borrowing
from orchestrator.results.text import count
from orchestrator.results.view import Results
from orchestrator.search.stored_trials import is_done
from orchestrator.spec.axes import Setting
from orchestrator.spec.needs import Answer, Winner
from orchestrator.spec.references import escape
from orchestrator.spec.space import at_random, walk
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec


def unfinished(spec: Spec, results: Results) -> str:
    """A search may end below its total, at its target or with no point left. The ledger then says that it finished."""
    if spec.provisional:
        return "it waits for the sweeps that it needs"
    last = results.history.runs[-1] if results.history.runs else None
    ended = sum(is_done(record, spec.settings) or record.state == "failed" for record in results.records)
    if ended == len(results.records) >= spec.total:
        return ""
    if last and last.end and last.end.state == "finished" and last.spec == results.spec and results.records:
        return "" if set(last.trials) == {record.id for record in results.records} else "its trials have changed"
    return f"{ended:,} of its {count(max(spec.total, len(results.records)), 'trial')} have ended"


class Answers:
    """An Upstream. It remembers what it was asked, to warn of what bears on that."""

    known = True

    def __init__(self, spec: Spec, results: Results, lacks: str) -> None:
        self.spec, self.results, self.name, self._lacks = spec, results, spec.settings.name, lacks
        self.axes, self.secrets = frozenset(key for _, key, _ in walk(spec.document.space)), spec.secrets
        self.asked: set[str] = set()
        self._laws = borrowing.Laws(spec, results)

    def _ranked(self) -> Iterator[tuple[TrialSpec, ScoredTrial | None]]:
        for group in Analysis(self.results).configurations:
            if not (first := group.members[0]).tier:
                yield self.results.planned[first.trial.id], first

    @cached_property
    def _winner(self) -> tuple[TrialSpec, ScoredTrial | None]:
        self._ask_for_a_winner()
        return next(self._ranked())

    def _ask_for_a_winner(self) -> None:
        self.asked.add("winner")
        if len(self.spec.settings.objective) > 1:
            raise SpecError(f"{self.name} has several objectives, and a Pareto front has no winner. Give it one.")

    def best(self, key: str) -> Answer:
        trial, scored = self._winner
        values = _values(trial)
        name = next((x for x in (key, f"params.{key}") if any(within(other, x) for other in values)), "")
        if not name:
            raise SpecError(f"the winner of {self.name} has no key {show(key)}.{nearest(key, values)}")
        if name not in values and not within(name, "params"):
            inner = next(other for other in values if within(other, name))
            raise SpecError(f"{name} is a section. Name one of its keys, such as {inner}.")
        secret = within(name, trial.hidden) or any(within(x, name) for x in trial.hidden)
        if scored and scored.changed and not secret:  # its weights may have begun as another member's
            return Answer(self._only_value(name, scored))
        return Answer(_at(values, name), secret)

    def _only_value(self, key: str, scored: ScoredTrial) -> Any:
        assert scored.report
        stages = self.results.stages(scored.trial, scored.report.step)
        seen = [_at(flatten(x["params"]) | flatten(x["config"] or {}), key) for x in stages]
        if len(set(map(spelled, seen))) > 1:
            raise SpecError(f"{key} changed in mid-run in the winner of {self.name}, so it has no single value.")
        return seen[0]

    def weights(self) -> str:
        scored = self._winner[1]
        assert scored and scored.report
        if not (found := Weights.of(self.results, scored.trial, scored.report)):
            why = "They are gone, or checkpoints.save left them out" if scored.trial.saves else "It saved none"
            raise SpecError(
                f"the winner of {self.name}, {scored.trial.id}, has no weights that go with its score. {why}."
            )
        return self.results.store.files.address(found.folder)

    def fit(self, key: str, place: Sequence[str], lookup: Callable[[str], Any]) -> float:
        self.asked.add("fit")
        return self._laws.value(key, place, lookup)

    def winners(self) -> Iterator[Winner]:
        self._ask_for_a_winner()
        for trial, scored in self._ranked():
            if scored and scored.changed:
                raise SpecError(
                    f"values changed in mid-run in {scored.trial.id} of {self.name}, so it has no single ones."
                )
            cell = trial.cell.fill(trial.point)
            given = {key: x for key, x in trial.params.items() if key not in cell.labels}
            hidden = {key for key in given if any(within(x, key) or within(key, x) for x in trial.hidden)}
            values = {
                key: Setting(x if key in hidden else escape(x), cell.fixed[key].origin) for key, x in given.items()
            }
            yield Winner(values, {key: trial.params[key] for key in cell.fixed if key in cell.labels})

    def cautions(self) -> Iterator[str]:
        if self._lacks:
            yield f"{self.name} is unfinished: {self._lacks}. Its leader so far stands for its winner."
        found = [*self.results.warnings, *self._laws.doubts]
        if "winner" in self.asked:
            found += [f"{x.text} with {x.arguments}" for x in findings.edge_advice(Analysis(self.results))]
        yield from (f"{self.name}: {text}" for text in dict.fromkeys(found))


class StandIns(Answers):
    """Answers from trials that it would run, so that what depends on it can be checked. `number` varies them."""

    known = False

    def __init__(self, spec: Spec, results: Results, lacks: str, number: int) -> None:
        super().__init__(spec, results, lacks)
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

    def weights(self) -> str:
        self._ask_for_a_winner()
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
    return flatten(plain(tree)) | {key: trial.params[key] for key in trial.cell.fill(trial.point).labels}


def _at(values: dict[str, Any], key: str) -> Any:
    inner = {name.removeprefix(f"{key}."): x for name, x in values.items() if name.startswith(f"{key}.")}
    return nest(inner) if inner else values.get(key)
