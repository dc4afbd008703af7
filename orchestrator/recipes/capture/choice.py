"""Chooses the series that gives an objective's score. docs/scripts.md states the rules for users.

Each rule says when one series gives way to another. The rules are applied in order, to the series that are left. If
one is left at the end, the choice is evident. If several are, only the user can tell.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from orchestrator.core.series import REPEAT, WORSE_PHASE
from orchestrator.recipes.capture import readings
from orchestrator.recipes.capture.candidates import Candidate, candidates_in, joined
from orchestrator.recipes.capture.parts import is_mean_over, is_part
from orchestrator.recipes.capture.readings import HELD_OUT, OUTPUT
from orchestrator.recipes.capture.series import SeriesTable
from orchestrator.recipes.capture.summary import Summary, Value
from orchestrator.recipes.capture.trust import Trust

PHASES = ("val", "test", "", "train")  # the likeliest to be meant comes first
PERCENT = 100
PART = "a part of a whole"


@dataclass
class Choice:
    """What the rules make of an objective's series."""

    candidates: list[Candidate]  # all of them, in the order of their first values
    contenders: list[Candidate]  # those that no rule has set aside
    # Why each of the others gave way, by its name. A reason continues the sentence "It is not used, since it is ...".
    set_aside: dict[str, str] = field(default_factory=dict)

    @property
    def evident(self) -> Candidate | None:
        """The one series that counts, or None if there are none or several."""
        return self.contenders[0] if len(self.contenders) == 1 else None


def choose(
    table: SeriesTable, objective: str, trust: Trust, has_ended: bool, ends_with_mean: bool | None = None
) -> Choice:
    """Apply the rules to an objective's series so far. `candidates_in` explains the last two arguments."""
    rules = _Rules(trust, readings.phase_in_name(objective))
    candidates = candidates_in(table, has_ended, ends_with_mean)
    contenders = [candidate for candidate in candidates if has_ended or candidate.label.shape != readings.UNNAMED]
    choice = Choice(candidates=candidates, contenders=contenders)
    for reason, gives_way in rules.in_order():
        if len(choice.contenders) > 1:
            _apply(choice, reason, gives_way)
    _join_the_ends(choice, rules, has_ended)
    return choice


def _apply(choice: Choice, reason: str, gives_way: Callable[[Candidate, Candidate], bool]) -> None:
    """Set aside each contender that gives way to another. That one takes over its phase, if it has the same values."""
    # Of a kind's many parts or runs, the first and the last stand for all.
    rivals = [other for other in choice.contenders if other.run in (other.kind.runs[0], other.kind.runs[-1])]
    taken_phases: dict[Candidate, str] = {}
    for one in list(choice.contenders):
        others = (other for other in rivals if other is not one and other.name not in choice.set_aside)
        winner = next((other for other in others if gives_way(one, other)), None)
        if not winner:
            continue
        choice.contenders.remove(one)
        choice.set_aside[one.name] = reason
        if one.phase and (reason == REPEAT or (reason == PART and is_mean_over(winner, one))):
            taken_phases[winner] = min(one.phase, taken_phases.get(winner, one.phase), key=PHASES.index)
    for winner, phase in taken_phases.items():
        winner.phase = winner.phase or phase


class _Rules:
    """The rules. Each method tells whether the series `one` gives way to the series `other`."""

    def __init__(self, trust: Trust, phase_in_name: str) -> None:
        self._trust = trust
        self._phase_in_name = phase_in_name

    def in_order(self) -> Sequence[tuple[str, Callable[[Candidate, Candidate], bool]]]:
        """Return each rule, with the reason that it gives."""
        return (
            ("not what `metrics` asks for", self._is_not_asked_for),
            ("of another rank", self._is_of_another_rank),
            ("an exit status", self._is_exit_status),
            ("a remark", self._is_remark),
            (PART, self._is_part),
            ("less exact", self._is_less_exact),
            (REPEAT, self._is_repeat),
            (WORSE_PHASE, self._has_worse_phase),
            ("from before training", self._precedes_training),
        )

    def phase(self, curve: Candidate) -> str:
        """Return the phase that the program has stated for a series, or else the one in the objective's name."""
        return curve.phase or self._phase_in_name

    def may_share_phase(self, one: Candidate, other: Candidate) -> bool:
        """Tell whether nothing says that two series are of different phases."""
        return not self.phase(one) or not self.phase(other) or self.phase(one) == self.phase(other)

    def _is_not_asked_for(self, one: Candidate, other: Candidate) -> bool:
        if self._trust.is_set_by_user and one.label.source != other.label.source:
            return self._trust.rank(other.label) < self._trust.rank(one.label)
        return other.label.shape == readings.PATTERN and one.label.shape != readings.PATTERN

    def _is_of_another_rank(self, one: Candidate, other: Candidate) -> bool:
        return one.label.rank > 0 and one.label._replace(rank=0) == other.label and one.run.part in _parts_of(other)

    def _is_exit_status(self, one: Candidate, other: Candidate) -> bool:
        return one.label.source == "hydra" and one.summary.last.number == 0

    def _is_remark(self, one: Candidate, other: Candidate) -> bool:
        """A baseline, a standard deviation or a value from before training gives way to any other series."""
        remarks = (readings.ASIDE, readings.INITIAL)
        is_occasional = one.summary.count == 1 or one.summary.count == other.summary.count
        return one.label.role in remarks and other.label.role not in remarks and is_occasional

    def _is_part(self, one: Candidate, other: Candidate) -> bool:
        return self.may_share_phase(one, other) and is_part(one, other, self.phase(one) == self.phase(other))

    def _is_less_exact(self, one: Candidate, other: Candidate) -> bool:
        """A bar, a nested run, a running mean and a line for each batch give way to a result of their phase.

        So does an unnamed mean that is not the mean of any series, and a value whose mean follows it in brackets.
        """
        if readings.UNNAMED in (one.label.shape, other.label.shape):
            return one.label.shape == readings.UNNAMED and not one.is_mean
        if other.label == one.label._replace(shape=readings.BRACKETS):  # as in `Averaged stats: loss: 0.25 (0.30)`
            return one.label.role == readings.OVERALL
        shapes_from_least_exact = (readings.OTHER_RUN, readings.BAR, readings.RUNNING_MEAN)
        if one.label.shape not in shapes_from_least_exact:
            is_for_each_epoch = other.has_epoch and not other.label.is_per_batch
            return one.label.is_per_batch and is_for_each_epoch and self.phase(one) == self.phase(other)
        as_rough = shapes_from_least_exact[: shapes_from_least_exact.index(one.label.shape) + 1]
        if other.label.shape in as_rough:
            return False
        if one.label.shape == readings.RUNNING_MEAN:
            is_for_each_pass = 2 * other.summary.count > one.summary.count
            is_result = other.label.role not in (readings.BEST, readings.FINAL)
            return is_for_each_pass and is_result and self.phase(one) == self.phase(other)
        return self.phase(one) == self.phase(other) or not self.phase(one)

    def _is_repeat(self, one: Candidate, other: Candidate) -> bool:
        """A series gives way to one whose values it repeats. Of two sources with one curve, the less trusted does."""
        if one.kind is other.kind or not self.may_share_phase(one, other):
            return False
        is_single = one.summary.count == 1
        if one.label.source == other.label.source:
            is_best_of_other = one.label.role == readings.BEST and other.summary.ends_or_peaks_at(one.summary.last)
            return one.repeats(other) or (is_best_of_other and other.label.role != readings.BEST)
        if is_single and other.summary.count > 1:
            return other.summary.ends_or_peaks_at(one.summary.last)
        is_less_trusted = self._trust.rank(one.label) > self._trust.rank(other.label)
        return is_less_trusted and _are_one_curve(one.summary, other.summary)

    def _has_worse_phase(self, one: Candidate, other: Candidate) -> bool:
        """Validation comes first, then test, then a series without a phase, and then training.

        A series without a phase gives way to no progress bar. And it may be validation itself, so `_is_test_of` and
        `_is_training_beside` decide between it and a test.
        """
        phases = (self.phase(one), self.phase(other))
        if phases == ("test", ""):
            return _is_test_of(one, other)
        if phases == ("", "test"):
            return _is_training_beside(one, other)
        if not phases[0] and other.label.shape == readings.BAR:
            return False
        return PHASES.index(phases[0]) > PHASES.index(phases[1])

    def _precedes_training(self, one: Candidate, other: Candidate) -> bool:
        """One line of its own before a curve, such as an echo of the settings, gives way to that curve."""
        is_lone_line = one.summary.count == 1 and one.label.source == other.label.source == OUTPUT
        is_before_curve = one.index < other.index and other.summary.count > 1 and one.kind is not other.kind
        return is_lone_line and is_before_curve and self.phase(one) == self.phase(other)


def _is_test_of(test: Candidate, unnamed: Candidate) -> bool:
    """Tell whether a test is the single one that follows a validation which is not named as such."""
    return test.summary.count == 1 and _seems_to_be_validation(unnamed)


def _is_training_beside(unnamed: Candidate, test: Candidate) -> bool:
    """Tell whether a series without a phase is training, since it is given for batches or the test is made often."""
    is_for_batches = unnamed.label.is_per_batch or unnamed.label.shape == readings.RUNNING_MEAN
    is_part_of_training = test.summary.count > 1 and test.label.shape != readings.BAR
    return (is_for_batches or is_part_of_training) and not _seems_to_be_validation(unnamed)


def _seems_to_be_validation(unnamed: Candidate) -> bool:
    """Tell whether a series is a mean of folds, or the program follows its best value or prints its training apart."""
    if unnamed.label.is_per_batch:
        return False
    for other in unnamed.family:
        is_fold = unnamed.is_mean and (other is unnamed or other.run.part.startswith("fold"))
        is_its_best = other.label.role == readings.BEST and other.repeats(unnamed)
        is_training = other.phase == "train" and not other.summary.last.matches(unnamed.summary.last)
        is_same_measure = other.label.is_per_batch or other.label.shape == readings.RUNNING_MEAN
        if is_fold or is_its_best or (is_training and not is_same_measure):
            return True
    return False


def _parts_of(candidate: Candidate) -> set[str]:
    return {run.part for run in candidate.kind.runs}


def _are_one_curve(one: Summary, other: Summary) -> bool:
    """Tell whether two sources give the same curve, one perhaps with fewer of its values or in percent."""
    sparse, dense = sorted((one, other), key=lambda summary: summary.count)
    if sparse.count == dense.count:
        pairs = [(sparse.first, dense.first), (sparse.last, dense.last), (sparse.lowest, dense.lowest)]
        return all(_match_in_any_unit(*pair) for pair in pairs)
    begins_alike = any(_match_in_any_unit(sparse.first, value) for value in dense.earliest)
    ends_alike = any(_match_in_any_unit(sparse.last, value) for value in dense.latest)
    return sparse.count > 1 and begins_alike and ends_alike


def _match_in_any_unit(one: Value, other: Value) -> bool:
    return one.matches(other) or one.matches(other.scaled(PERCENT)) or other.matches(one.scaled(PERCENT))


def _join_the_ends(choice: Choice, rules: _Rules, has_ended: bool) -> None:
    """Add to a curve the evaluations that come on lines of their own, before its start and after its end.

    The first is one that is marked as initial. The last is one that is marked as best or final, which is known to be of
    the same data only if both are of validation.
    """
    if has_ended and len(choice.contenders) == 2:
        curve, closing = choice.contenders
        is_closing = closing.summary.count == 1 and closing.label.role in (readings.BEST, readings.FINAL)
        if is_closing and rules.phase(curve) == rules.phase(closing) == "val" and not curve.has_siblings:
            choice.contenders = [joined(curve, closing)]
            choice.set_aside[closing.name] = REPEAT
    evident = choice.evident
    if evident and evident.is_whole_series and not evident.is_mean:
        for opening in choice.candidates:
            is_opening = opening.label.role == readings.INITIAL and opening.index < evident.index
            is_comparable = rules.phase(opening) == rules.phase(evident) or rules.phase(evident) not in HELD_OUT
            if is_opening and is_comparable and opening.summary.count == 1 and rules.may_share_phase(opening, evident):
                choice.contenders = [joined(evident, opening)]
                choice.set_aside[opening.name] = REPEAT
                return
