"""Chooses the stream that each objective is read from, and warns when another stream might be meant.

A stream is a source of metrics, such as the printed output or MLflow, with a shape and a phase (see `readings`). The
program's profile is what earlier trials have learned of the user's program, which includes the streams that they chose.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.config import did_you_mean
from orchestrator.core.messages import ProfileUpdate, RunWarning
from orchestrator.recipes.capture.advice import pattern_advice, shorten
from orchestrator.recipes.capture.readings import BAR, FROM_CODE, HELD_OUT, LOOSE, MEAN, OTHER_RUN, Stream, Trust, Value
from orchestrator.trial.trial import Trial

LAST_RESORT = (BAR, OTHER_RUN)  # these are held back until the end, unless an earlier trial had nothing better
MAX_LISTED_NAMES = 50
SCORE_OF_CURVE: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "last": lambda numbers: numbers[-1],
}


@dataclass
class _Series:
    """All that one stream has given for one objective."""

    first_line: str
    numbers: list[float] = field(default_factory=list)

    def holds(self, number: float) -> bool:
        """Tell whether the series has this number, allowing for the rounding of a printed value."""
        return any(math.isclose(number, given, rel_tol=0.01, abs_tol=0.0051) for given in self.numbers)


class StreamChoice:
    """The choice of a stream for each objective.

    The most trusted stream that ever gives an objective wins, so an earlier choice may have to be taken back. To make
    that rare, a stream that ranks below the expected one waits until the program has ended.

    Attributes:
        chosen: The stream that each objective is read from so far.
        expected: The stream that each objective is expected from, as earlier trials have shown or by a guess.
        names_by_source: How often each source has given each metric.
    """

    def __init__(self, trial: Trial, trust: Trust) -> None:
        self._trial = trial
        self._context = trial.context
        self._trust = trust
        self._objectives = trial.context.judging.objectives
        self._series: dict[str, dict[Stream, _Series]] = defaultdict(dict)  # by objective
        self.chosen = _stored_streams(trial.context.resume.reader_state)
        self.expected = _stored_streams(trial.context.options.program_profile)
        self.names_by_source: dict[str, Counter[str]] = defaultdict(Counter)

    def expect(self, stream: Stream) -> None:
        """Guess that the objectives will come from this stream, unless something is expected of them already."""
        self.expected = dict.fromkeys(self._objectives, stream) | self.expected

    def record(self, value: Value, line: str) -> None:
        """Remember that a stream has given this value, whether or not that stream is chosen.

        This also warns if an objective comes in several phases, or if a metric that comes for the second time is named
        almost like a missing objective. `line` is the printed line, or "" for a call to a library.
        """
        name_counts = self.names_by_source[value.stream.source]
        name_counts[value.name] += 1
        if value.name in self._objectives:
            series_by_stream = self._series[value.name]
            is_new_stream = value.stream not in series_by_stream
            series_by_stream.setdefault(value.stream, _Series(first_line=line)).numbers.append(value.number)
            if is_new_stream:
                self._warn_of_phases(value.name)
        elif name_counts[value.name] == 2:
            self._warn_of_similar_name(value)

    def must_wait(self, value: Value) -> bool:
        """Tell whether an objective's value is held back until the end, since a better stream may still come."""
        if value.name in self.chosen:
            return False
        expected = self.expected.get(value.name)
        if expected:
            return self._trust.rank(value.stream) > self._trust.rank(expected)
        return value.stream.shape in LAST_RESORT

    def is_summary(self, value: Value) -> bool:
        """Tell whether a value only repeats the score of the curve so far, as a closing line such as `best=0.3` does.

        That is assumed if it is the first value of a more trusted stream from another source, and equals the score of
        the chosen stream's curve. Choosing that stream would replace a whole curve by one point. The value must have
        been recorded already.
        """
        chosen = self.chosen.get(value.name)
        series_by_stream = self._series.get(value.name, {})
        score_of = SCORE_OF_CURVE.get(self._context.judging.scored_by)
        if not score_of or not chosen or chosen not in series_by_stream or chosen.source == value.stream.source:
            return False
        curve = series_by_stream[chosen].numbers
        is_first = len(series_by_stream[value.stream].numbers) == 1
        if not is_first or len(curve) <= 1 or self._trust.rank(value.stream) >= self._trust.rank(chosen):
            return False
        return math.isclose(value.number, score_of(curve), rel_tol=1e-3, abs_tol=5.1e-5)

    def best_stream(self, objective: str) -> Stream | None:
        """Return the most trusted stream that has given the objective, if any has."""
        return min(self._series[objective], key=self._trust.rank, default=None)

    def lacks_evaluation(self, objective: str) -> bool:
        """Tell whether the objective has only come from training, while other trials had it from an evaluation."""
        best = self.best_stream(objective)
        expected = self.expected.get(objective)
        return bool(best and expected and best.phase == "train" and expected.phase in HELD_OUT)

    def choose_if_better(self, objective: str, stream: Stream) -> bool:
        """Choose the stream for the objective if none is chosen yet, or if it is more trusted than the chosen one.

        Return True only if it replaces an earlier choice, whose reports the caller must then take back. The driver is
        told of such a change, so that later trials expect the new stream.
        """
        previous = self.chosen.get(objective)
        if previous and self._trust.rank(previous) <= self._trust.rank(stream):
            return False
        self.chosen[objective] = stream
        if previous:
            self._update_program_profile()
        return previous is not None

    def chosen_as_json(self) -> dict[str, list[str]]:
        """Return the chosen streams as a checkpoint and the program's profile hold them."""
        return {objective: list(stream) for objective, stream in self.chosen.items()}

    def finish(self) -> None:
        """Once the program has ended without an error, tell the driver the final choice, and warn if it is doubtful."""
        self._update_program_profile(has_ended=True)
        for objective, stream in self.chosen.items():
            for topic, text in self._final_warnings(objective, stream):
                self._trial.warn(text, f"{topic} of {objective}")

    def check_returned(self, objective: str, returned: float) -> None:
        """Warn if the value that a function has returned is not on a curve that it gave to a library."""
        for stream, series in self._series[objective].items():
            if stream.shape not in LAST_RESORT and not series.holds(returned):
                self._trial.warn(
                    f"{objective} is what the function returns, {returned:g}. "
                    f"In {stream} it ends at {series.numbers[-1]:g}. {_how_to_choose(stream)}",
                    f"source of {objective}",
                )

    def explain_missing_objective(self) -> str:
        """Return the error for a trial without a report. It continues a subject such as "The script"."""
        missing = (name for name in self._objectives if name not in self.chosen)
        objective = next(missing, self._objectives[0])
        if self.lacks_evaluation(objective):
            return f"did not report its objective, {objective}, except from training. Other trials had an evaluation."
        sentences = [f"did not report its objective, {objective}."]
        known_names: set[str] = set()
        for source, names in self.names_by_source.items():
            known_names.update(names)
            sentences.append(f"From {source}: {', '.join(sorted(names)[:MAX_LISTED_NAMES])}.")
        return " ".join(sentences) + did_you_mean(objective, known_names)

    def _update_program_profile(self, has_ended: bool = False) -> None:
        """Tell the driver the chosen streams, if that is news, so that later trials expect them."""
        profile: dict[str, object] = {"streams": self.chosen_as_json()}
        if has_ended:
            profile["phases"] = {objective: stream.phase for objective, stream in self.chosen.items()}
        is_known = profile.items() <= self._context.options.program_profile.items()
        if self.chosen and self.names_by_source and not is_known:
            self._context.tell(ProfileUpdate(profile))

    def _warn_of_similar_name(self, value: Value) -> None:
        """Warn if a metric's name differs from that of a missing objective only in case and punctuation."""
        for objective in self._objectives:
            if _letters(objective) == _letters(value.name) and not self._series[objective]:
                text = f"No trial has given {objective} yet, but {value.stream} has {value.name}."
                self._context.tell(RunWarning(f"{text} Is that the objective?"))

    def _warn_of_phases(self, objective: str) -> None:
        """Warn if the best source gives the objective in several phases, such as training and validation."""
        best = self.best_stream(objective)
        if not best:
            return
        series_by_stream = self._series[objective]
        phases = dict.fromkeys(stream.phase for stream in series_by_stream if stream.source == best.source)
        if len(phases) < 2:
            return
        used_phase = best.phase or "the one without a name"
        other_phases = " and ".join(phase or "none" for phase in phases if phase != best.phase)
        text = f"{objective} comes in several phases. It is read from {used_phase}, and not from {other_phases}."
        line = series_by_stream[best].first_line
        if line:
            text += f" {pattern_advice(line, objective)}"
        self._trial.warn(text, f"phases of {objective}")

    def _final_warnings(self, objective: str, chosen: Stream) -> Iterator[tuple[str, str]]:
        """Yield the topic and the text of each warning about the stream that an objective was read from."""
        used = self._series[objective].get(chosen, _Series(first_line=""))
        if chosen.shape == BAR:
            text = f"{objective} is read from a progress bar, which rounds it, and may show one batch"
            yield "bar", f"{text}: `{used.first_line}`"
        if chosen.shape == OTHER_RUN:
            yield "run", f"The trial's own run has no {objective}, so it is read from {chosen}, as one curve."
        scheduler_saw_no_curve = self._context.judging.every_report and self._context.position.reports <= 1
        for other, series in self._series[objective].items():
            is_loose_curve = other.shape == LOOSE and other.phase == chosen.phase and len(series.numbers) > 1
            if is_loose_curve and len(used.numbers) == 1 and not series.holds(used.numbers[0]):
                line = shorten(used.first_line)
                text = f"{objective} is read from the one line `{line}`, though others give a curve of it."
                yield "shape", f"{text} {pattern_advice(series.first_line, objective)}"
            if other.source == chosen.source or other.shape in (*LAST_RESORT, MEAN):
                continue
            if scheduler_saw_no_curve and len(series.numbers) > 2:
                text = f"{objective} is read from {chosen}, which gives it once, so the scheduler can stop nothing."
                yield "source", f"{text} {other} has a curve of it. {_how_to_choose(other)}"
            elif used.numbers and FROM_CODE not in (chosen.source, other.source) and not used.holds(series.numbers[-1]):
                text = f"{objective} is read from {chosen}, where it ends at {used.numbers[-1]:g}."
                yield "source", f"{text} In {other} it ends at {series.numbers[-1]:g}. {_how_to_choose(other)}"


def _stored_streams(stored: Mapping[str, Any]) -> dict[str, Stream]:
    """Return each objective's stream from a checkpoint's reader state, or from the program's profile."""
    return {objective: Stream(*fields) for objective, fields in stored.get("streams", {}).items()}


def _letters(name: str) -> str:
    """Return a name in lower case and without punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def _how_to_choose(stream: Stream) -> str:
    return f"To read that one, set `metrics.from: {stream.source}`."
