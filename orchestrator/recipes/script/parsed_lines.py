"""Parses each kind of line only once.

A script prints the same few lines again and again, with other numbers. Parsing treats all digits of a number alike, so
its result holds for every line that differs only in those digits. The result gives the places of the numbers, and all
that is left to do for a line is to cut them out.
"""

import operator
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from orchestrator.recipes.capture.readings import MAX_CACHED_LAYOUTS
from orchestrator.recipes.script import parsing
from orchestrator.recipes.script.headings import Heading, find_heading
from orchestrator.recipes.script.line_labels import FRACTION, PATTERNS_WITH_DIGITS
from orchestrator.recipes.script.parsing import Pair, Span

Cutter = Callable[[str], tuple[str, ...]]

ALL_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
FULL_WIDTH_TO_ASCII = str.maketrans("：，＝（）％", ":,=()%")
MAX_CACHED_LINE_LENGTH = 5000
TQDM = re.compile(r"\[\d[\d:]*(?:<[\d:?]+)?, +[\d.?]+ ?(?:\w+/s|s/\w+)(?:[^][]|\[[^][]*\])*\]?")
OTHER_BAR = re.compile(r"\d%\||[━╸╺] .* • [\d-]+:[\d-]{2}")  # tqdm in a format of its own, and Rich
KERAS_BAR = re.compile(r"\s*(?P<done>\d+)/(?P<total>\d+) (?:\[[=>.]+\]|━)")
JSON_MEMBER = re.compile(r'\s+"(?P<key>[^"]+)": (?:(?P<opens_object>\{)|[-\w.+]+,?)')
SECTION_ROW = re.compile(r"\|\s*(?P<section>\S+)/\s*\|\s*\|")  # as Stable-Baselines3 prints them
# A line without the objective may still give its mean, as `0.81 (+/- 0.08)` and `Mean score over 5 folds: 0.81` do.
UNNAMED_MEAN = re.compile(
    r"(?:^\s*(?=[-\d.]+%?\s*\(?(?:±|\+/-))|(?<![a-z])(?:mean|average|avg|cv|oof)(?![a-z]).{0,60}?)(?<![\w.])(-?\d+\.\d+)",
    re.IGNORECASE,
)
WORD_WITH_DIGITS = re.compile(r"(?<![\w.])[^\W\d][^\W\d]*+(?:[\w/@-]|\.\w)*?\d(?:[\w/@-]|\.\w)*")
# A line without any of these, and without an objective's name, holds no metric, bar or heading.
SIGNS = re.compile(r"[=:|│┃：＝━]")
TELLING_WORDS = (
    *("epoch", "step", "iter", "val", "dev", "test", "train", "fold", "split", "seed", "run", "repe"),
    *("cv", "oof", "overall", "average", "avg", "mean", "summary", "±", "+/-"),
)
MAY_HOLD_A_NUMBER = re.compile(r"[=:|│┃\s][\s\"'(\[]*(?:[\w.]+\(\[?)?[-+]?(?:\.?\d|nan|inf)", re.IGNORECASE)


@dataclass(slots=True)
class ParsedLine:
    """What a kind of line holds, and where."""

    text: str  # the first such line, with filler in place of its progress bar
    bar_end: int  # 0 if the line has no progress bar
    is_rich_bar: bool
    keras_progress: Cutter | None  # gives the batches that are done, and their total
    pairs: list[Pair]
    heading: Heading | None
    indent: int
    json_member: re.Match[str] | None
    section: str | None  # the section of a table that the line begins
    unnamed_mean: Span | None = None  # of a number that may be the mean of an objective
    # What its reader has made of it, for each context in which it has come.
    forms: dict[Hashable, object] = field(default_factory=dict)


PROSE = ParsedLine(
    text="",
    bar_end=0,
    is_rich_bar=False,
    keras_progress=None,
    pairs=[],
    heading=None,
    indent=0,
    json_member=None,
    section=None,
)


def split_bar(line: str) -> tuple[str, str]:
    """Return a line's progress bar and the text that was printed after it. Either may be empty."""
    match = TQDM.search(line)
    if match:
        return line[: match.end()], line[match.end() :].lstrip()
    return (line, "") if OTHER_BAR.search(line) else ("", line)


def cutter(spans: Sequence[Span]) -> Cutter:
    """Return a function that gives the texts at these places of a line."""
    slices = [slice(start, end) for start, end in spans]
    if len(slices) > 1:
        return operator.itemgetter(*slices)
    if slices:
        only = slices[0]
        return lambda line: (line[only],)
    return lambda line: ()


class ParsedLines:
    """A cache of parsed lines, of a bounded size."""

    def __init__(self, objectives: tuple[str, ...], redact: Callable[[str], str]) -> None:
        self._objectives = objectives
        self._redact = redact
        any_digit = [re.sub(r"\d", r"\\d", re.escape(name)) for name in objectives if re.search(r"\d", name)]
        self._patterns_with_digits = [WORD_WITH_DIGITS, *PATTERNS_WITH_DIGITS, *map(re.compile, any_digit)]
        last_words = (re.split(r"[ /.]", name)[-1].lower() for name in objectives)
        self._telling_words = (*last_words, *TELLING_WORDS)
        # The key is a line with zeros for its digits. Digits in names and labels matter, and make a second key.
        self._by_mask: dict[bytes, tuple[Cutter, dict[tuple[str, ...], ParsedLine]]] = {}
        self._size = 0

    def parse(self, line: str) -> tuple[ParsedLine, str]:
        """Return what a line holds, and the line in which to look for its numbers, which has no secrets."""
        mask = line.encode(errors="replace").translate(ALL_DIGITS_TO_ZERO)
        cached = self._by_mask.get(mask)
        if cached:
            cut_digits, variants = cached
            parsed = variants.get(cut_digits(line))
            if parsed:
                return parsed, line
        if not self._has_hint(line):
            return PROSE, line
        parsed = self._parse(line)
        if parsed.pairs or parsed.bar_end:
            redacted = self._redact(line)
            if redacted != line:
                return self._parse(redacted), redacted
        if len(line) <= MAX_CACHED_LINE_LENGTH:
            self._remember(mask, line, parsed)
        return parsed, line

    def _has_hint(self, line: str) -> bool:
        """Tell quickly whether a line may mean anything. Generated text never repeats, and seldom does."""
        if line.startswith(" ") or SIGNS.search(line):
            return True
        lowered = line.lower()
        return any(word in lowered for word in self._telling_words)

    def _remember(self, mask: bytes, line: str, parsed: ParsedLine) -> None:
        if self._size >= MAX_CACHED_LAYOUTS:
            self._by_mask.clear()
            self._size = 0
        if mask not in self._by_mask:
            self._by_mask[mask] = (cutter(self._telling_digits(line, parsed)), {})
        cut_digits, variants = self._by_mask[mask]
        variants[cut_digits(line)] = parsed
        self._size += 1

    def _telling_digits(self, line: str, parsed: ParsedLine) -> list[Span]:
        """Return the places of the digits that belong to a name or a label, and to no number."""
        if not MAY_HOLD_A_NUMBER.search(line) and not parsed.heading and not parsed.json_member:
            return []
        spans = [match.span() for pattern in self._patterns_with_digits for match in pattern.finditer(line)]
        spans += [match.span("total") for match in FRACTION.finditer(line, parsed.bar_end)]
        names = ((pair.start, pair.start + len(pair.name) + 1) for pair in parsed.pairs)
        spans += [(start, end) for start, end in names if re.search(r"\d", line[start : end - 1])]
        if parsed.json_member:
            spans.append(parsed.json_member.span("key"))
        return spans

    def _parse(self, line: str) -> ParsedLine:
        if not line.isascii():
            line = line.translate(FULL_WIDTH_TO_ASCII)
        bar, after_bar = split_bar(line)
        text = after_bar.rjust(len(line))
        keras = KERAS_BAR.match(line)
        section_row = SECTION_ROW.fullmatch(after_bar)
        pairs = parsing.find_pairs(text, self._objectives) if MAY_HOLD_A_NUMBER.search(after_bar) else []
        has_objective = any(pair.name in self._objectives for pair in pairs)
        unnamed_mean = None if has_objective else UNNAMED_MEAN.search(text)
        return ParsedLine(
            text=text,
            bar_end=len(bar),
            is_rich_bar=bool(bar) and "|" not in bar and not TQDM.search(bar),  # it shows no sign of tqdm
            keras_progress=cutter([keras.span("done"), keras.span("total")]) if keras else None,
            pairs=pairs,
            heading=None if has_objective or bar else find_heading(text, pairs),
            indent=0 if bar else len(line) - len(line.lstrip()),
            json_member=None if bar else JSON_MEMBER.fullmatch(line),
            section=section_row["section"] if section_row else None,
            unnamed_mean=unnamed_mean.span(1) if unnamed_mean else None,
        )
