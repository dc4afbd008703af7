"""Turns a script's output into readings, and warns where a line could be read in two ways."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator

from orchestrator.recipes.capture.choice import advice, shorten
from orchestrator.recipes.capture.readings import (
    BAR,
    LOOSE,
    MEAN,
    PATTERN,
    PLAIN,
    STEPS,
    Reading,
    Stream,
    Value,
    names_a_phase,
    phase_of,
    whole,
)
from orchestrator.recipes.script import parsing
from orchestrator.recipes.script.parsing import Pair
from orchestrator.recipes.script.patterns import Patterns

OUTPUT = "output"
TQDM = re.compile(r"\[\d[\d:]*(?:<[\d:?]+)?, +[\d.?]+ ?(?:\w+/s|s/\w+)(?:[^][]|\[[^][]*\])*\]?")
OTHER_BAR = re.compile(r"\d%\||[━╸╺] .* • [\d-]+:[\d-]{2}")  # tqdm in a format of its own, and Rich
JSON_LINE = re.compile(r'\s+"([^"]+)": (?:(\{)|[-\w.+]+,?)')
SECTION_ROW = re.compile(r"\|\s*(\S+/)\s*\|\s*\|")  # as Stable-Baselines3 prints them
BATCH = re.compile(r"(epoch\W*)?(?<![\d./])(\d+) */ *(\d++)(?!/|\s\d\d:\d\d)", re.IGNORECASE)  # and no date
KERAS_BAR = re.compile(r"\s*(\d+)/(\d+) (?:\[[=>.]+\]|━)")
BEST = re.compile(r"(?<![a-z])best(?:\W+|[ -]+(?!true|false)[a-z]\w*\W+)$", re.IGNORECASE)
AVERAGE = re.compile(r"(?:avg|mean|average|running|ema)", re.IGNORECASE)
MOST_FORMS = 100


def split_bar(line: str) -> tuple[str, str]:
    """A progress bar, and what was printed after it on its line."""
    if found := TQDM.search(line):
        return line[: found.end()], line[found.end() :].lstrip()
    return (line, "") if OTHER_BAR.search(line) else ("", line)


def _last_batch(text: str) -> re.Match[str] | None:
    """The last `3/9` that does not count epochs."""
    return next((x for x in reversed(list(BATCH.finditer(text))) if not x[1]), None)


class OutputReader:
    def __init__(self, objectives: tuple[str, ...], patterns: list[str], warn: Callable[[str, str], object]) -> None:
        self._objectives, self._patterns, self._warn = objectives, Patterns(patterns, objectives), warn
        self._warned: set[str] = set()
        self._inside: list[tuple[int, str]] = []  # the open objects of JSON that spans lines, with their indents
        self._table = self._heading = ""
        self._after_bar = False
        self._pass: tuple[Reading, int] | None = None  # the latest running mean, and its batch
        self._numbers: set[tuple[str, float]] = set()
        self._forms: dict[tuple[str, ...], tuple[str, list[float]]] = {}  # the kinds of line that hold the objective
        self._latest_form: tuple[str, ...] = ()
        self._returns: Counter[tuple[str, ...]] = Counter()

    def read(self, line: str, from_errors: bool) -> Iterator[Reading]:
        if len(line) > parsing.LONGEST or ((drawn := KERAS_BAR.match(line)) and drawn[1] != drawn[2]):
            return
        bar, text = (line, "") if self._after_bar and line.startswith(" " * 8) else split_bar(line)
        self._after_bar = bool(bar) and "|" not in bar and not TQDM.search(bar)  # Rich wraps what follows its bar
        # How often a bar is drawn depends on the clock, so only its last state counts.
        if bar and ("100%" in bar or self._after_bar):
            found = {x.name: x for x in parsing.pairs(bar, self._objectives) if x.name in self._objectives}
            values = [Value(x.name, x.number, Stream(OUTPUT, BAR, x.phase)) for x in found.values()]
            yield from [Reading(values, line=bar)] if values and not found.keys() & self._patterns.names else []
        matched = dict(self._patterns.find(line))
        # Tracebacks and warnings quote source code.
        is_code = from_errors and text.startswith(("  ", "\t")) and not JSON_LINE.fullmatch(text)
        found_pairs = [x for x in ([] if is_code else self._pairs(text)) if x.name not in self._patterns.names]
        if matched or found_pairs:
            yield from self._readings(text or line, found_pairs, matched)
        elif len(text) < 60 and (word := parsing.PHASE.search(text)):
            self._heading = str(word.lastgroup)

    def finish(self) -> Iterator[Reading]:
        yield from self._end_pass()
        if len(self._forms) > 1:
            (line, first), *others = self._forms.values()
            rest = max((numbers for _, numbers in others), key=len)
            beyond = first[0] < min(rest) if rest[-1] < rest[0] else first[0] > max(rest)
            if len(first) == 1 and rest[-1] != rest[0] and beyond:
                self._warn_of_forms(line, next(other for other, numbers in others if numbers is rest))

    def _pairs(self, text: str) -> list[Pair]:
        """With the names and phases that earlier lines give them."""
        indent = len(text) - len(text.lstrip())
        self._inside = [item for item in self._inside if item[0] < indent]
        if (member := JSON_LINE.fullmatch(text)) and member[2]:
            self._inside.append((indent, member[1]))
        if section := SECTION_ROW.fullmatch(text):
            self._table = section[1]
        self._table = self._table if text.startswith("|") else ""
        above = [name for _, name in self._inside] if member else [self._table[:-1]] if self._table else []
        found = parsing.pairs(text, self._objectives)
        for at, pair in enumerate(found if above else ()):
            whole_names = [joint.join([*above, pair.name]) for joint in "/."]
            name = next((x for x in whole_names if x in self._objectives), pair.name)
            name = name if member or name in self._objectives else whole_names[0]
            found[at] = pair._replace(name=name, phase="" if names_a_phase(name) else phase_of(above[-1]))
        return found

    def _readings(self, line: str, found: list[Pair], matched: dict[str, float]) -> Iterator[Reading]:
        scored = self._one_each([x for x in found if x.name in self._objectives], line)
        others = [x for x in found if x.name not in self._objectives]
        values = [Value(x.name, x.number, Stream(OUTPUT, x.shape, x.phase)) for x in (*others, *scored)]
        values += [Value(name, number, Stream(OUTPUT, PATTERN)) for name, number in matched.items()]
        # `step 3: loss=0.2` counts its reports, and `step 3: loss 0.2` does not.
        plain = any(x.shape == PLAIN for x in scored or others)
        counters = {x.name: x.number for x in found if x.shape == PLAIN or not plain} | matched
        step = whole(next((counters[name] for name in STEPS if name in counters), None))
        reading = Reading(values, step, parsing.position(line) or ((step,) if step is not None else ()), line)
        batch = self._batch(scored[0]) if scored else None
        if not batch or (
            self._pass and (batch[0] <= self._pass[1] or self._pass[0].values[0].stream.phase != batch[2])
        ):
            yield from self._end_pass()
        if batch:
            self._say("mean", f"Lines hold two values of {scored[0].name}.", self._of_a_mean(line, scored[0]))
            means = [x for x in (*scored, *others) if x.bracket is not None]
            values = [Value(x.name, x.bracket or 0.0, Stream(OUTPUT, MEAN, x.phase)) for x in means]
            self._pass = Reading(values, None, reading.position[:1], line), batch[0]
            yield from self._end_pass() if batch[0] >= batch[1] else ()
            return
        for pair in scored:
            average = next((x.name for x in others if self._is_average(x.name, pair.name)), None)
            if pair.bracket is not None or average:
                how = f"{pair.number:g} counts. {advice(line, pair.name, average, bracket=not average)}"
                self._say("mean", f"Lines hold two values of {pair.name}, of which one may be a running mean.", how)
            if pair.name == self._objectives[0]:
                self._note_form(pair, line)
        yield reading

    def _one_each(self, found: list[Pair], line: str) -> list[Pair]:
        """For each objective and phase. A line that recalls the best value so far is no evaluation."""
        kept: dict[tuple[str, str, str], Pair] = {}
        fresh = {x.name for x in found if not BEST.search(x.lead)}
        for pair in found:
            if BEST.search(pair.lead) and (pair.name in fresh or (pair.name, pair.number) in self._numbers):
                continue
            if repr(kept.get(key := (pair.name, pair.shape, pair.phase), pair).number) != repr(pair.number):  # nan too
                self._say("twice", f"A line holds {pair.name} twice. The last counts.", advice(line, pair.name))
            kept[key] = pair
        self._numbers.update((x.name, x.number) for x in kept.values())
        return list(kept.values())

    def _batch(self, pair: Pair) -> tuple[int, int, str] | None:
        """For a line with one batch's value and the mean so far: which batch of how many, and the phase."""
        if pair.bracket is None or not (batch := _last_batch(pair.lead)):
            return None
        alike = abs(pair.bracket - pair.number) <= max(abs(pair.bracket), abs(pair.number)) / 2  # no deviation is
        return (int(batch[2]), int(batch[3]), pair.phase) if alike or self._pass else None

    def _of_a_mean(self, line: str, pair: Pair) -> str:
        how = "The one in brackets is taken for a running mean, and the last of each pass counts"
        return f"{how}, unless a line of its own has the result. {advice(line, pair.name, bracket=True)}"

    def _is_average(self, name: str, objective: str) -> bool:
        return name != objective and AVERAGE.fullmatch(name.replace(objective, "").strip("_/- ")) is not None

    def _end_pass(self) -> Iterator[Reading]:
        ended, self._pass = self._pass, None
        yield from ended[:1] if ended else ()

    def _note_form(self, pair: Pair, line: str) -> None:
        """Lines of two forms that take turns are of two phases, even if no word says so."""
        heading = "" if names_a_phase(pair.name) or pair.phase else self._heading
        batches = [batch[3]] if (batch := _last_batch(line)) else []
        form = (pair.shape, pair.phase, heading, *batches, *re.findall(r"\b[^\W\d]{2,}\b", pair.lead))
        if BEST.search(pair.lead) or (form not in self._forms and len(self._forms) >= MOST_FORMS):
            return
        self._forms.setdefault(form, (line, []))[1].append(pair.number)
        self._returns[form] += form != self._latest_form
        self._latest_form = form
        rivals = (x for x, count in self._returns.items() if count > 1 and x[:2] == form[:2])
        if len(both := list(itertools.islice(rivals, 2))) == 2:
            lines = sorted((self._forms[x] for x in both), key=lambda item: -len(item[1]))
            if not {*lines[1][1]} <= {*lines[0][1]} or pair.shape == LOOSE:  # or one only repeats the other
                self._warn_of_forms(lines[0][0], lines[1][0])

    def _warn_of_forms(self, one: str, other: str) -> None:
        what = f"{self._objectives[0]} comes in lines of two kinds, and both count. One is `{shorten(one)}`."
        self._say("forms", what, advice(other, self._objectives[0]))

    def _say(self, topic: str, what: str, how: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(f"{what} {how}", f"{topic} in the output")
