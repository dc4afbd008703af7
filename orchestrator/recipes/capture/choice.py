"""Which stream each objective is read from, and what is said about the others."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from orchestrator.core.config import did_you_mean
from orchestrator.core.messages import ProfileUpdate, RunWarning
from orchestrator.recipes.capture.readings import (
    BAR,
    HELD_OUT,
    LOOSE,
    MEAN,
    OTHER_RUN,
    OWN,
    Stream,
    Trust,
    Value,
    phase_of,
)
from orchestrator.trial.trial import Trial

LAST_RESORT = (BAR, OTHER_RUN)  # these wait for the end, unless an earlier trial had nothing better
MOST_NAMES = 50
PICKS: dict[str, Callable[[list[float]], float]] = {"min": min, "max": max, "last": lambda numbers: numbers[-1]}


@dataclass
class _Given:
    line: str  # its first
    numbers: list[float] = field(default_factory=list)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


class Choice:
    """The most trusted stream that ever gives an objective wins, so an earlier choice may have to be taken back.

    To make that rare, what ranks below the `expected` stream waits until the program has ended.
    """

    def __init__(self, trial: Trial, trust: Trust) -> None:
        self.trial, self.trust, self.objectives = trial, trust, trial.context.judging.objectives
        self.chosen = {name: Stream(*x) for name, x in trial.context.resume.reader_state.get("streams", {}).items()}
        self.expected = {
            name: Stream(*x) for name, x in trial.context.options.program_profile.get("streams", {}).items()
        }
        self.names: dict[str, Counter[str]] = defaultdict(Counter)  # by source
        self._given: dict[str, dict[Stream, _Given]] = defaultdict(dict)

    def expect(self, stream: Stream) -> None:
        """A guess, for as long as no trial has shown better."""
        self.expected = dict.fromkeys(self.objectives, stream) | self.expected

    def note(self, value: Value, line: str) -> None:
        (names := self.names[value.stream.source])[value.name] += 1
        if value.name in self.objectives:
            given = self._given[value.name]
            is_new = value.stream not in given
            given.setdefault(value.stream, _Given(line)).numbers.append(value.number)
            if is_new:
                self._warn_of_phases(value.name)
        elif names[value.name] == 2:
            for missing in (x for x in self.objectives if _letters(x) == _letters(value.name) and not self._given[x]):
                said = f"No trial has given {missing} yet, but {value.stream} has {value.name}. Is that the objective?"
                self.trial.context.tell(RunWarning(said))

    def waits(self, value: Value) -> bool:
        if value.name in self.chosen:
            return False
        if expected := self.expected.get(value.name):
            return self.trust(value.stream) > self.trust(expected)
        return value.stream.shape in LAST_RESORT

    def sums_up(self, value: Value) -> bool:
        """The first from a better source that only repeats the score so far, as a closing line does."""
        chosen, given = self.chosen.get(value.name), self._given.get(value.name, {})
        pick = PICKS.get(self.trial.context.judging.scored_by)
        if not (pick and chosen) or chosen not in given or chosen.source == value.stream.source:
            return False
        curve, is_first = given[chosen].numbers, len(given[value.stream].numbers) == 1
        if not (is_first and len(curve) > 1 and self.trust(value.stream) < self.trust(chosen)):
            return False
        return math.isclose(value.number, pick(curve), rel_tol=1e-3, abs_tol=5.1e-5)

    def best_given(self, objective: str) -> Stream | None:
        return min(self._given[objective], key=self.trust, default=None)

    def falls_short(self, objective: str) -> bool:
        """It has only come from training, where other trials had it from an evaluation."""
        best, expected = self.best_given(objective), self.expected.get(objective)
        return bool(best and expected and best.phase == "train" and expected.phase in HELD_OUT)

    def displaces(self, value: Value) -> bool:
        """Chooses its stream if that is the best so far. True if another was chosen before."""
        before = self.chosen.get(value.name)
        if before and self.trust(before) <= self.trust(value.stream):
            return False
        self.chosen[value.name] = value.stream
        if before:
            self._share()
        return bool(before)

    def _share(self, ended: bool = False) -> None:
        streams = {name: list(stream) for name, stream in self.chosen.items()}
        habits: dict[str, object] = {"streams": streams}
        if ended:
            habits["phases"] = {name: stream.phase for name, stream in self.chosen.items()}
        if streams and self.names and not habits.items() <= self.trial.context.options.program_profile.items():
            self.trial.context.tell(ProfileUpdate(habits))

    def _warn_of_phases(self, objective: str) -> None:
        best = self.best_given(objective)
        rivals = {x.phase: given for x, given in self._given[objective].items() if best and x.source == best.source}
        if not best or len(rivals) < 2:
            return
        others = " and ".join(phase or "none" for phase in rivals if phase != best.phase)
        text = f"{objective} comes in several phases. It is read from {best.phase or 'the one without a name'}, "
        text += f"and not from {others}."
        if line := self._given[objective][best].line:
            text += f" {advice(line, objective)}"
        self.trial.warn(text, f"phases of {objective}")

    def finish(self) -> None:
        """The program has ended well."""
        self._share(ended=True)
        for objective, stream in self.chosen.items():
            for topic, text in self._doubts(objective, stream):
                self.trial.warn(text, f"{topic} of {objective}")

    def _doubts(self, objective: str, stream: Stream) -> Iterator[tuple[str, str]]:
        own = self._given[objective].get(stream, _Given(""))
        if stream.shape == BAR:
            yield (
                "bar",
                f"{objective} is read from a progress bar, which rounds it, and may show one batch: `{own.line}`",
            )
        if stream.shape == OTHER_RUN:
            yield "run", f"The trial's own run has no {objective}, so it is read from {stream}, as one curve."
        for other, given in self._given[objective].items():
            is_curve = (
                other.shape == LOOSE and other.phase == stream.phase and len(given.numbers) > len(own.numbers) == 1
            )
            if is_curve and not _is_among(own.numbers[0], given):
                said = f"{objective} is read from the one line `{shorten(own.line)}`, though others give a curve of it."
                yield "shape", f"{said} {advice(given.line, objective)}"
            if other.source == stream.source or other.shape in (*LAST_RESORT, MEAN):
                continue
            way = _way_to(other)
            if (
                self.trial.context.judging.every_report
                and self.trial.context.position.reports <= 1
                and len(given.numbers) > 2
            ):
                said = f"{objective} is read from {stream}, which gives it once, so the scheduler can stop nothing."
                yield "source", f"{said} {other} has a curve of it. {way}"
            elif own.numbers and OWN not in (stream.source, other.source) and not _is_among(given.numbers[-1], own):
                said = f"{objective} is read from {stream}, where it ends at {own.numbers[-1]:g}."
                yield "source", f"{said} In {other} it ends at {given.numbers[-1]:g}. {way}"

    def check_returned(self, objective: str, number: float) -> None:
        for stream, given in self._given[objective].items():
            if stream.shape not in LAST_RESORT and not _is_among(number, given):
                said = f"{objective} is what the function returns, {number:g}."
                other = f"In {stream} it ends at {given.numbers[-1]:g}. {_way_to(stream)}"
                self.trial.warn(f"{said} {other}", f"source of {objective}")

    def lacks(self, objective: str) -> bool:
        return objective not in self.chosen

    def missing(self) -> str:
        """The start of the error for a trial without a report."""
        objective = next((name for name in self.objectives if self.lacks(name)), self.objectives[0])
        if self.falls_short(objective):
            return f"did not report its objective, {objective}, except from training. Other trials had an evaluation."
        known = {name for names in self.names.values() for name in names}
        lists = [f"From {source}: {', '.join(sorted(names)[:MOST_NAMES])}." for source, names in self.names.items()]
        return f"did not report its objective, {objective}. {' '.join(lists)}".rstrip() + did_you_mean(objective, known)


def _way_to(stream: Stream) -> str:
    return f"To read that one, set `metrics.from: {stream.source}`."


def _is_among(number: float, given: _Given) -> bool:
    """As far as rounding for print lets one tell."""
    return any(math.isclose(number, x, rel_tol=0.01, abs_tol=0.0051) for x in given.numbers)


def advice(line: str, objective: str, word: str | None = None, bracket: bool = False, any_gap: bool = False) -> str:
    """The line, and a pattern for the number after the last `word` in it, or for the one in brackets after that."""
    word, number = word or objective, r"[-+]?[.\d]+(?:[eE][-+]?\d+)?"
    word = word if word in line else re.split(r"[ /.]", word)[-1] or word
    at = max((x.start() for x in re.finditer(rf"(?<!\w){re.escape(word)}(?!\w)", line)), default=line.rfind(word))
    before = re.findall(r"\b[^\W\d]{2,}\b", line[: max(at, 0)])
    mark = next((x for x in reversed(before) if phase_of(x)), before[-1] if before else "")
    lead = rf"\b{mark}\b.*" if mark and mark != word else r".*" if mark else r"^[^a-zA-Z]*"
    name = r"\b" * word[0].isalnum() + re.sub(r"[][(){}.*+?^$|\\]", r"\\\g<0>", word)
    gap = r"\D*?" if any_gap else r"\W*?" + rf"{number}%?\s*\(\D*?" * bracket
    pattern = f"{'' if any_gap and not mark else lead}{name}{gap}(?P<{objective}>{number})"
    return f"The line: `{shorten(line)}`. To say which number counts: {as_setting(pattern)}"


def as_setting(pattern: str) -> str:
    quoted = pattern.replace("'", "''")
    return f"`metrics.patterns: ['{quoted}']`"


def shorten(line: str, width: int = 200) -> str:
    """Between words, since half of a secret would not be redacted."""
    line = line.strip()
    return line if len(line) <= width else line[:width].rpartition(" ")[0] + " …"
