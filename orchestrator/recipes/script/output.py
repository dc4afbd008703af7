"""Turns a script's output into readings, and warns where a line could be read in two ways.

A reading holds the values of one line, and a pair is one name with its number. A phase is training, validation or test,
and a shape is the way in which a value is written (see `capture.readings`). A pass is one run over the data, during
which a script may print a running mean at each batch.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from orchestrator.core.metric_names import STEP_NAMES
from orchestrator.recipes.capture.advice import pattern_advice, shorten
from orchestrator.recipes.capture.readings import (
    BAR,
    MEAN,
    PATTERN,
    PLAIN,
    Reading,
    Stream,
    Value,
    as_step,
    names_a_phase,
    phase_of,
)
from orchestrator.recipes.script import parsing
from orchestrator.recipes.script.line_forms import LineForms, MixedLines
from orchestrator.recipes.script.parsing import Pair
from orchestrator.recipes.script.patterns import Patterns

OUTPUT = "output"  # the name of this source
TQDM = re.compile(r"\[\d[\d:]*(?:<[\d:?]+)?, +[\d.?]+ ?(?:\w+/s|s/\w+)(?:[^][]|\[[^][]*\])*\]?")
OTHER_BAR = re.compile(r"\d%\||[━╸╺] .* • [\d-]+:[\d-]{2}")  # tqdm in a format of its own, and Rich
KERAS_BAR = re.compile(r"\s*(?P<done>\d+)/(?P<total>\d+) (?:\[[=>.]+\]|━)")
RICH_WRAP_INDENT = " " * 8
JSON_MEMBER = re.compile(r'\s+"(?P<key>[^"]+)": (?:(?P<opens_object>\{)|[-\w.+]+,?)')
SECTION_ROW = re.compile(r"\|\s*(?P<section>\S+)/\s*\|\s*\|")  # as Stable-Baselines3 prints them
# This matches `3/9`, but no date.
FRACTION = re.compile(r"(?P<epoch>epoch\W*)?(?<![\d./])(?P<done>\d+) */ *(?P<total>\d++)(?!/|\s\d\d:\d\d)", re.I)
# This matches the text before a metric that is called the best so far, as in `best loss: 0.3`.
ENDS_IN_BEST = re.compile(r"(?<![a-z])best(?:\W+|[ -]+(?!true|false)[a-z]\w*\W+)$", re.IGNORECASE)
AVERAGE = re.compile(r"(?:avg|mean|average|running|ema)", re.IGNORECASE)
MAX_HEADING_LENGTH = 60


class _OpenObject(NamedTuple):
    """An object in JSON that spans lines, whose end has not come yet."""

    indent: int
    key: str


class _Batch(NamedTuple):
    """The place of a line with a running mean in its pass over the data."""

    number: int
    total: int
    phase: str


class _RunningMean(NamedTuple):
    """The latest means of a pass over the data. They count once that pass has ended."""

    reading: Reading
    batch: _Batch


def split_bar(line: str) -> tuple[str, str]:
    """Return a line's progress bar and the text that was printed after it. Either may be empty."""
    match = TQDM.search(line)
    if match:
        return line[: match.end()], line[match.end() :].lstrip()
    return (line, "") if OTHER_BAR.search(line) else ("", line)


class OutputReader:
    """Reads a script's lines in order. It remembers as much of earlier lines as gives later ones their meaning."""

    def __init__(self, objectives: tuple[str, ...], patterns: list[str], warn: Callable[[str, str], object]) -> None:
        """`warn` is given a warning's text and its topic, once for each topic."""
        self._objectives = objectives
        self._patterns = Patterns(patterns, objectives)
        self._warn = warn
        self._warned_topics: set[str] = set()
        self._open_objects: list[_OpenObject] = []
        self._table_section = ""
        self._heading_phase = ""  # from the latest short line that named a phase and had no metrics
        self._is_in_rich_bar = False  # Rich wraps its bar's metrics onto further lines
        self._running_mean: _RunningMean | None = None
        self._seen_objective_values: set[tuple[str, float]] = set()
        self._forms = LineForms()

    def read(self, line: str, is_stderr: bool) -> Iterator[Reading]:
        """Yield the readings that the next line gives. One of them may be a mean that earlier lines have led up to."""
        if len(line) > parsing.MAX_LINE_LENGTH or _is_unfinished_keras_bar(line):
            return
        if self._is_in_rich_bar and line.startswith(RICH_WRAP_INDENT):
            bar = line
            text = ""
        else:
            bar, text = split_bar(line)
        # A bar that shows no sign of tqdm is taken for Rich's.
        self._is_in_rich_bar = bool(bar) and "|" not in bar and not TQDM.search(bar)
        # How often a bar is drawn depends on the clock, so only its last state counts.
        if "100%" in bar or self._is_in_rich_bar:
            yield from self._read_bar(bar)

        pattern_metrics = self._patterns.find(line)
        # Tracebacks and warnings quote source code.
        is_source_code = is_stderr and text.startswith(("  ", "\t")) and not JSON_MEMBER.fullmatch(text)
        pairs = [] if is_source_code else self._find_pairs(text)
        pairs = [pair for pair in pairs if pair.name not in self._patterns.names]
        if pattern_metrics or pairs:
            yield from self._read_metrics(text or line, pairs, pattern_metrics)
        elif len(text) < MAX_HEADING_LENGTH:
            phase_word = parsing.PHASE_WORD.search(text)
            if phase_word:
                self._heading_phase = str(phase_word.lastgroup)

    def finish(self) -> Iterator[Reading]:
        """At the end of the output, yield the means of an unfinished pass, and warn if the first line is a stray."""
        yield from self._end_pass()
        self._warn_of_mixed_lines(self._forms.stray_first_line())

    def _read_bar(self, bar: str) -> Iterator[Reading]:
        """Yield the objectives that a progress bar shows, unless a pattern reads any of them."""
        pairs = {pair.name: pair for pair in parsing.find_pairs(bar, self._objectives) if pair.name in self._objectives}
        if pairs and self._patterns.names.isdisjoint(pairs):
            yield Reading(values=[_value(pair, pair.number, BAR) for pair in pairs.values()], line=bar)

    def _find_pairs(self, text: str) -> list[Pair]:
        """Return a line's pairs, with the names and phases that an enclosing JSON object or table section gives."""
        indent = len(text) - len(text.lstrip())
        self._open_objects = [outer for outer in self._open_objects if outer.indent < indent]
        json_member = JSON_MEMBER.fullmatch(text)
        if json_member and json_member["opens_object"]:
            self._open_objects.append(_OpenObject(indent=indent, key=json_member["key"]))
        section_row = SECTION_ROW.fullmatch(text)
        if section_row:
            self._table_section = section_row["section"]
        elif not text.startswith("|"):
            self._table_section = ""

        pairs = parsing.find_pairs(text, self._objectives)
        if json_member and self._open_objects:
            outer_keys = [outer.key for outer in self._open_objects]
            return [self._nested_pair(pair, outer_keys, is_in_table=False) for pair in pairs]
        if self._table_section:
            return [self._nested_pair(pair, [self._table_section], is_in_table=True) for pair in pairs]
        return pairs

    def _nested_pair(self, pair: Pair, outer_keys: list[str], is_in_table: bool) -> Pair:
        """Return a pair from inside a JSON object or a table section, with its final name and phase.

        The name is joined to the outer keys, by slashes or by dots, if that gives an objective. Otherwise a pair in
        JSON keeps its short name, and one in a table is joined by slashes unless its short name is an objective. The
        phase is that of the innermost outer key, or "" if the final name holds a phase itself.
        """
        slashed_name = "/".join([*outer_keys, pair.name])
        dotted_name = ".".join([*outer_keys, pair.name])
        candidates = (slashed_name, dotted_name, pair.name)
        default_name = slashed_name if is_in_table else pair.name
        name = next((candidate for candidate in candidates if candidate in self._objectives), default_name)
        return pair._replace(name=name, phase="" if names_a_phase(name) else phase_of(outer_keys[-1]))

    def _read_metrics(self, line: str, pairs: list[Pair], pattern_metrics: dict[str, float]) -> Iterator[Reading]:
        """Yield the reading of a line with metrics, preceded by the last running means of any pass that the line ends.

        A line with one batch's value and a running mean gives no reading of its own. Only its pass's last mean counts.
        """
        objective_pairs = self._distinct_objectives([pair for pair in pairs if pair.name in self._objectives], line)
        other_pairs = [pair for pair in pairs if pair.name not in self._objectives]
        step = _named_step(pairs, objective_pairs or other_pairs, pattern_metrics)
        position = parsing.find_position(line)
        if not position and step is not None:
            position = (step,)

        batch = self._batch_of(objective_pairs[0]) if objective_pairs else None
        if batch:
            yield from self._follow_running_mean(line, objective_pairs + other_pairs, batch, position)
            return
        yield from self._end_pass()
        for pair in objective_pairs:
            self._warn_of_possible_mean(pair, other_pairs, line)
            if pair.name == self._objectives[0]:
                self._note_form(pair, line)
        values = [_value(pair, pair.number, pair.shape) for pair in other_pairs + objective_pairs]
        for name, number in pattern_metrics.items():
            values.append(Value(name=name, number=number, stream=Stream(source=OUTPUT, shape=PATTERN)))
        yield Reading(values=values, step=step, position=position, line=line)

    def _distinct_objectives(self, pairs: list[Pair], line: str) -> list[Pair]:
        """Return the last of a line's pairs for each objective, shape and phase, and warn if two of them disagree.

        A pair that follows the word "best" is left out if the line also gives the current value, or if its number has
        been seen before. It then only recalls the best value so far, and is no evaluation.
        """
        current_names = {pair.name for pair in pairs if not ENDS_IN_BEST.search(pair.text_before)}
        latest: dict[tuple[str, str, str], Pair] = {}
        for pair in pairs:
            if ENDS_IN_BEST.search(pair.text_before):
                if pair.name in current_names or (pair.name, pair.number) in self._seen_objective_values:
                    continue
            key = (pair.name, pair.shape, pair.phase)
            if key in latest and repr(latest[key].number) != repr(pair.number):  # as text, NaN equals NaN
                advice = pattern_advice(line, pair.name)
                self._warn_once("twice", f"A line holds {pair.name} twice. The last counts. {advice}")
            latest[key] = pair
        self._seen_objective_values.update((pair.name, pair.number) for pair in latest.values())
        return list(latest.values())

    def _batch_of(self, pair: Pair) -> _Batch | None:
        """Return the batch of a line like `[3/9] loss 0.3 (0.4)`, or None unless its brackets hold a running mean."""
        if pair.in_brackets is None:
            return None
        fraction = _batch_fraction(pair.text_before)
        if not fraction:
            return None
        # A standard deviation, which is printed in the same way, is seldom so near to its value.
        is_near = abs(pair.in_brackets - pair.number) <= max(abs(pair.in_brackets), abs(pair.number)) / 2
        if not is_near and not self._running_mean:  # within a pass that has begun, any distance is accepted
            return None
        return _Batch(number=int(fraction["done"]), total=int(fraction["total"]), phase=pair.phase)

    def _follow_running_mean(
        self, line: str, pairs: list[Pair], batch: _Batch, position: tuple[float, ...]
    ) -> Iterator[Reading]:
        """Keep a line's running means, and yield those of each pass that has ended. `pairs` begin with an objective."""
        if self._running_mean:
            previous = self._running_mean.batch
            if batch.number <= previous.number or batch.phase != previous.phase:
                yield from self._end_pass()
        objective = pairs[0].name
        self._warn_once(
            "mean",
            f"Lines hold two values of {objective}. The one in brackets is taken for a running mean, and the last of "
            "each pass counts, unless a line of its own has the result. "
            + pattern_advice(line, objective, in_brackets=True),
        )
        # Adding zero turns -0.0 into 0.0.
        means = [_value(pair, pair.in_brackets + 0.0, MEAN) for pair in pairs if pair.in_brackets is not None]
        reading = Reading(values=means, position=position[:1], line=line)  # the epoch, if the line names one
        self._running_mean = _RunningMean(reading=reading, batch=batch)
        if batch.number >= batch.total:
            yield from self._end_pass()

    def _end_pass(self) -> Iterator[Reading]:
        """Yield the latest running means, if there are any, and forget them."""
        ended = self._running_mean
        self._running_mean = None
        if ended:
            yield ended.reading

    def _warn_of_possible_mean(self, pair: Pair, other_pairs: list[Pair], line: str) -> None:
        """Warn if an objective has a second number in brackets, or a neighbour with a name like `avg_loss`."""
        average_name = next((other.name for other in other_pairs if _names_average_of(other.name, pair.name)), None)
        if pair.in_brackets is None and not average_name:
            return
        advice = pattern_advice(line, pair.name, average_name, in_brackets=not average_name)
        problem = f"Lines hold two values of {pair.name}, of which one may be a running mean."
        self._warn_once("mean", f"{problem} {pair.number:g} counts. {advice}")

    def _note_form(self, pair: Pair, line: str) -> None:
        """Note which kind of line has given the first objective, and warn if two kinds take turns."""
        if ENDS_IN_BEST.search(pair.text_before):
            return
        fraction = _batch_fraction(line)
        batch_count = fraction["total"] if fraction else ""
        self._warn_of_mixed_lines(self._forms.add(pair, line, self._heading_phase, batch_count))

    def _warn_of_mixed_lines(self, lines: MixedLines | None) -> None:
        if lines:
            objective = self._objectives[0]
            problem = f"{objective} comes in lines of two kinds, and both count. One is `{shorten(lines.one)}`."
            self._warn_once("forms", f"{problem} {pattern_advice(lines.other, objective)}")

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            self._warn(text, f"{topic} in the output")


def _value(pair: Pair, number: float, shape: str) -> Value:
    return Value(name=pair.name, number=number, stream=Stream(source=OUTPUT, shape=shape, phase=pair.phase))


def _is_unfinished_keras_bar(line: str) -> bool:
    bar = KERAS_BAR.match(line)
    return bar is not None and bar["done"] != bar["total"]


def _batch_fraction(text: str) -> re.Match[str] | None:
    """Return the last fraction such as `3/9` in a text that does not count epochs."""
    fractions = [match for match in FRACTION.finditer(text) if not match["epoch"]]
    return fractions[-1] if fractions else None


def _named_step(pairs: list[Pair], main_pairs: list[Pair], pattern_metrics: dict[str, float]) -> int | None:
    """Return the step that a line gives as one of its metrics, or None.

    `main_pairs` are the line's objectives or, if it has none, all its pairs. If any of them is written with `=` or `:`,
    the step must be too. So `step 3: loss=0.2` gives no step, and has its reports counted, while `step 3: loss 0.2`
    gives step 3.
    """
    needs_sign = any(pair.shape == PLAIN for pair in main_pairs)
    numbers = {pair.name: pair.number for pair in pairs if pair.shape == PLAIN or not needs_sign}
    numbers |= pattern_metrics
    for name in STEP_NAMES:
        if name in numbers:
            return as_step(numbers[name])
    return None


def _names_average_of(name: str, objective: str) -> bool:
    """Tell whether a name is the objective's with a word such as `avg` added, or is only such a word."""
    remainder = name.replace(objective, "").strip("_/- ")
    return name != objective and AVERAGE.fullmatch(remainder) is not None
