"""Answers what a spec asks of a sweep that it needs: from that sweep's results, or with stand-ins while it has none.

The asking spec is the one that has a reference such as `${best:NAME,KEY}`, or an axis `near` or `top`. The winner is
the needed sweep's best configuration. A stand-in is a trial that the needed sweep could run, which is treated as the
winner so that the asking spec can be checked. A secret is a value that came from an environment variable.
"""

import itertools
import random
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.chains.fit_references import FitReferences
from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.values import exact_json, flatten, format_value, is_within, nest, to_plain
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.warnings import ranking_warnings
from orchestrator.outcomes.weights import Weights
from orchestrator.recipes.size_model import Lookup
from orchestrator.reporting import findings, headline
from orchestrator.spec.axes import Setting
from orchestrator.spec.needs import REFERENCE, Answer, Winner
from orchestrator.spec.reference_syntax import escape, has_reference
from orchestrator.spec.space import at_random, walk
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

MAX_LISTED_DIFFERENCES = 6


class _Contender(NamedTuple):
    """The best trial of one configuration. A stand-in has no score."""

    trial: TrialSpec
    scored: ScoredTrial | None


class Answers:
    """Implements `spec.needs.Upstream` from a sweep's results. It remembers what it was asked, to warn of what matters.

    Attributes:
        asked: The kinds of question so far: "winner", "top" and "fit".
    """

    known = True

    def __init__(self, spec: Spec, outcome: SweepOutcome, why_unfinished: str, override_prefix: str) -> None:
        """Set up the answers of the needed sweep that has this spec and these results.

        `why_unfinished` says what the sweep still lacks, and is empty if it has finished. `override_prefix`, such as
        `needs.proxy.`, comes before a key in an override that is meant for this sweep.
        """
        self.spec = spec
        self.outcome = outcome
        self.name = spec.settings.name
        self.axes = frozenset(key for _, key, _ in walk(spec.document.space))
        self.secrets = spec.secrets
        self.passed_on: set[str] = set()
        self.asked: set[str] = set()
        self._why_unfinished = why_unfinished
        self._override_prefix = override_prefix
        self._analysis = Analysis(outcome)
        self._fit_references = FitReferences(spec, self._analysis)

    def best(self, key: str) -> Answer:
        """Answer `${best:NAME,KEY}` with the winner's value. A param may be named without `params.`.

        Raises SpecError if the winner has no such key, or if PBT changed its value in mid-run.
        """
        trial, scored = self._winner
        key = self._full_key(key)
        is_secret = _touches_secret(trial, key)
        if scored and scored.was_mutated and not is_secret:
            return Answer(value=self._constant_value(key, scored))
        self._note_passed_weights(trial)
        return Answer(value=_value_at(self._winning_values, key), secret=is_secret, tried=self._tried_values(key))

    def weights(self, key: str) -> str:
        """Answer `${weights:NAME}`, written under this key, with the address of the winner's weights."""
        self._refuse_adapter_as_model(key)
        return self._weights_address

    def fit(self, key: str, size_and_tokens: Sequence[str], lookup: Lookup) -> float:
        """Answer `${fit:NAME,KEY}` with the value that a fitted law gives for the asking trial."""
        self.asked.add("fit")
        return self._fit_references.predict(key, size_and_tokens, lookup)

    def winners(self) -> Iterator[Winner]:
        """Answer the axis `top` with the sweep's configurations, best first.

        Raises SpecError if the sweep has several objectives, or on reaching a trial whose values PBT has changed.
        """
        self._require_single_objective()
        self.asked.add("top")
        for trial, scored in self._contenders():
            if scored and scored.was_mutated:
                raise SpecError(
                    f"values changed in mid-run in {scored.trial.id} of {self.name}, so it has no single ones."
                )
            self._note_passed_weights(trial)
            yield self._as_winner(trial)

    def warnings(self) -> Iterator[str]:
        """Yield what the asking sweep's user should know before trusting these answers."""
        if self._why_unfinished:
            yield f"{self.name} is unfinished: {self._why_unfinished}. Its leader so far stands for its winner."
        texts = []
        if "winner" in self.asked:
            # The winner lies at the edge of a range. Advise overrides in the form that reaches this sweep.
            for advice in findings.edge_advice(self._analysis):
                overrides = [self._override_prefix + override for override in shlex.split(advice.arguments)]
                texts.append(f"{advice.text} with {shlex.join(overrides)}")
        texts += [*ranking_warnings(self.outcome), *self._fit_references.warnings]
        for text in dict.fromkeys(texts):
            yield f"{self.name}: {text}"

    def top_warnings(self, asking: Spec) -> Iterator[str]:
        """Warn if a spec that uses the axis `top` differs from this sweep's winner in keys that it does not set itself.

        `top` copies only the tuned keys, so such a spec would run other configurations than those that won.
        """
        if "top" not in self.asked:
            return
        winner_values = flatten(self._winner.trial.shown())
        asking_values = flatten(asking.cells[0].first.shown())
        may_differ = (*_deliberate_keys(asking), *self.axes)
        differences = [
            f"{key} is {format_value(asking_values[key])}, not {format_value(value)}"
            for key, value in winner_values.items()
            if not is_within(key, may_differ) and key in asking_values and asking_values[key] != value
        ]
        if differences:
            listed = "; ".join(differences[:MAX_LISTED_DIFFERENCES])
            yield f"top takes only what {self.name} tuned, and here {listed}. Extend its spec, or set these keys."

    def _contenders(self) -> Iterator[_Contender]:
        """Yield the best trial of each configuration that may win, best first."""
        for configuration in self._analysis.configurations:
            best = configuration.members[0]
            if best.may_win:
                yield _Contender(trial=self.outcome.planned[best.trial.id], scored=best)

    @cached_property
    def _winner(self) -> _Contender:
        self._require_single_objective()
        return next(self._contenders())

    @cached_property
    def _winning_values(self) -> dict[str, Any]:
        return _all_values(self._winner.trial)

    def _require_single_objective(self) -> None:
        """Note that a winner has been asked for, and raise SpecError if the sweep has a Pareto front instead."""
        self.asked.add("winner")
        if self.spec.settings.blocks:
            raise SpecError(f"{self.name} has blocks, and each has a winner of its own. Need a sweep of one block.")
        if len(self.spec.settings.objective) > 1:
            raise SpecError(f"{self.name} has several objectives, and a Pareto front has no winner. Give it one.")

    def _full_key(self, key: str) -> str:
        """Return the winner's key that is meant: this one, or else the same under `params`.

        Raises SpecError if the winner has neither, or if the key is a whole section outside `params`.
        """
        values = self._winning_values
        for candidate in (key, f"params.{key}"):
            inner_keys = [name for name in values if is_within(name, candidate)]
            if not inner_keys:
                continue
            if candidate not in values and not is_within(candidate, "params"):
                raise SpecError(f"{candidate} is a section. Name one of its keys, such as {inner_keys[0]}.")
            return candidate
        raise SpecError(f"the winner of {self.name} has no key {format_value(key)}.{did_you_mean(key, values)}")

    def _tried_values(self, key: str) -> list[float]:
        """Return the numbers that the sweep's space gives for a key: its listed values, or the ends of its range.

        An axis that is built around the winner's value uses them to tell whether the key is an integer or a fraction.
        Normal and lognormal axes add nothing, since they have no ends.
        """
        values = []
        for axis in self._analysis.axes(key):
            if axis.is_numeric and "normal" not in axis.form:
                is_continuous = "uniform" in axis.form  # then ends such as 1 and 10 must not pass for integers
                values += [float(value) if is_continuous else value for value in axis.values]
        return values

    def _note_passed_weights(self, trial: TrialSpec) -> None:
        """Add to `passed_on` the weights that a trial's params took from a still earlier sweep.

        An answer may hold their path. The asking spec then knows to hash their content into its ids, and not that path.
        """
        for key, input_file in trial.inputs.items():
            if is_within(key, "params") and input_file.content:
                self.passed_on.add(input_file.location)

    def _constant_value(self, key: str, scored: ScoredTrial) -> Any:
        """Return the one value that a key had throughout the training of a PBT winner's weights.

        The weights are followed back through the trials that they were copied from. Raises SpecError if the value
        changed.
        """
        assert scored.report
        values = []
        for period in self.outcome.stages(scored.trial, scored.report.step):
            period_values = flatten(period["params"]) | flatten(period["config"] or {})
            values.append(_value_at(period_values, key))
        if len({exact_json(value) for value in values}) > 1:
            raise SpecError(f"{key} changed in mid-run in the winner of {self.name}, so it has no single value.")
        return values[0]

    def _refuse_adapter_as_model(self, key: str) -> None:
        """Raise SpecError if the winner's weights are a LoRA adapter, and this key of the asking spec needs a model."""
        is_adapter = self._winning_values.get("lora.enabled")
        if is_adapter and key == "model.name":
            raise SpecError(
                f"the weights of {self.name} are a LoRA adapter, and no whole model. Give them as train.load.path, "
                "with the same model and lora keys."
            )

    @cached_property
    def _weights_address(self) -> str:
        """The address of the winner's weights. It is cached, since it reads the store and every trial asks for it."""
        scored = self._winner.scored
        assert scored and scored.report
        weights = Weights.of(self.outcome, scored.trial, scored.report)
        if weights:
            return self.outcome.store.files.address(weights.folder)
        if scored.trial.saves:
            why = (
                "They are gone, or checkpoints.save left them out. To train them again, give that sweep a new name, "
                f"as with {self._override_prefix}name={self.name}-2"
            )
        else:
            why = (
                "It saved none: a script writes them to {trial.checkpoint}, and a function gives `save` to trial.report"
            )
        raise SpecError(f"the winner of {self.name}, {scored.trial.id}, has no weights that go with its score. {why}.")

    def _as_winner(self, trial: TrialSpec) -> Winner:
        """Return a trial as the axis `top` takes it over.

        That is its values for the sweep's axes and for the keys that it took from other sweeps, and the names of the
        variants that it is in.
        """
        cell = trial.cell.fill(trial.point)
        base = self.spec.builder.base
        borrowed = {key: setting for key, setting in base.items() if REFERENCE.search(str(setting.value))}
        values = {key: _value_at(_all_values(trial), key) for key in borrowed} | trial.params
        settings = {}
        for key, value in values.items():
            if key in cell.labels:
                continue
            written = cell.fixed.get(key) or borrowed[key]
            # The value is final, so it is escaped to keep the asking spec from resolving any `${` in it.
            if not _touches_secret(trial, key):
                settings[key] = Setting(escape(value), written.origin)
            elif key in cell.fixed:  # hand on its reference to the environment, and not the secret itself
                settings[key] = written
        return Winner(values=settings, labels={key: trial.params[key] for key in cell.fixed if key in cell.labels})


class StandIns(Answers):
    """Answers from trials that the sweep would run, so that a spec which needs it can be checked before it has run."""

    known = False

    def __init__(self, spec: Spec, outcome: SweepOutcome, why_unfinished: str, variant: int) -> None:
        """Set up the stand-ins. Each `variant`, a number from 0 up, pretends that other trials have won."""
        super().__init__(spec, outcome, why_unfinished, override_prefix="")
        self._variant = variant

    def weights(self, key: str) -> str:
        """Return a placeholder for the address of the weights. Raises SpecError if they will be of no use."""
        self._refuse_adapter_as_model(key)  # this reads the winner, which also notes the question in `asked`
        if self.spec.settings.checkpoints.save == "none":
            raise SpecError(f"{self.name} keeps no weights, since its checkpoints.save is none.")
        return f"<weights of {self.name}>"

    def fit(self, key: str, size_and_tokens: Sequence[str], lookup: Lookup) -> float:
        self.asked.add("fit")
        example = next(self._contenders()).trial
        return self._fit_references.stand_in(key, size_and_tokens, lookup, _all_values(example))

    def warnings(self) -> Iterator[str]:
        """Yield why there are no real answers, unless the sweep simply has not begun."""
        if not self._why_unfinished:
            yield f"{self.name} has no winner. {headline.no_winner(self.outcome)}"
        elif self.outcome.records:
            yield f"{self.name} is unfinished: {self._why_unfinished}."

    def _contenders(self) -> Iterator[_Contender]:
        """Yield a random trial of each cell, and then further draws of the searched cells.

        Variant 0 begins with the first cell, and the later variants with the last, the last but one, and so on.
        """
        generator = random.Random(self._variant)
        cells = list(self.spec.cells)
        generator.shuffle(cells)
        cells.insert(0, self.spec.cells[-self._variant % len(cells)])
        further_draws = (planned for planned in cells if planned.cell.searched for _ in range(planned.nominal_size))
        for planned in itertools.chain(cells, further_draws):
            try:
                trial = self.spec.trial(planned.cell, planned.cell.draw(at_random(generator)))
            except SpecError:  # the sweep itself would skip this point
                continue
            # `trial` is None if `where` rules the draw out.
            yield _Contender(trial=trial or planned.first, scored=None)
        yield _Contender(trial=cells[0].first, scored=None)  # so that there is one even if every draw was invalid


def _deliberate_keys(spec: Spec) -> list[str]:
    """Return the keys in which a spec may differ from a needed sweep's winner without a warning.

    These are the keys that it sets on purpose (in its own file, by an override, by a reference or as an axis), its
    seed, and the keys that do not affect its results.
    """
    document = spec.document
    first = spec.cells[0].first
    own_sources = (document.origin.source, "<override>")
    written = [
        key
        for key, setting in document.settings.items()
        if setting.origin.source in own_sources or has_reference(setting.value)
    ]
    return [*written, *spec.builder.axes, *spec.recipe.keys.neutral, "seed", *first.inactive]


def _touches_secret(trial: TrialSpec, key: str) -> bool:
    """Tell whether a key lies in, or holds, a value that came from the environment."""
    return any(is_within(key, hidden) or is_within(hidden, key) for hidden in trial.hidden)


def _all_values(trial: TrialSpec) -> dict[str, Any]:
    """Return every dotted key of a trial, with its paths made absolute, and the names of the variants that it is in."""
    tree = trial.config.model_dump(by_alias=True) | {"seed": trial.seed, "resources": trial.resources.model_dump()}
    variants = {key: trial.params[key] for key in trial.cell.fill(trial.point).labels}
    return flatten(to_plain(tree)) | variants


def _value_at(values: dict[str, Any], key: str) -> Any:
    """Return the value of a dotted key, or all the values beneath it as a nested mapping."""
    prefix = f"{key}."
    inner = {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
    return nest(inner) if inner else values.get(key)
