"""Reads from a line's words what kind of value it gives: its role, its fold or class, and its rank."""

import re
from typing import NamedTuple

from orchestrator.recipes.capture import readings
from orchestrator.recipes.capture.readings import OUTPUT, Field, Label, phase_in_name
from orchestrator.recipes.script.parsing import FILE_SUFFIX, PHASE_WORD, Pair, Span, blanked, find_counters

WORD = re.compile(r"(?<![\w.])(?<!\w')[^\W\d][\w@]*")
PATH = re.compile(rf"""(?<![^\s'"=(])(?:~|\.\.?)?/[^\s,;|'"]+|(?<![^\s'"=(])[^\s,;|'"]+?{FILE_SUFFIX}""")
# These change from line to line, and say nothing of the line's kind.
NOISE = re.compile(
    r"nan|inf|true|false|none|null|it|s|am|pm|mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov"
    r"|dec|info|debug|warning|root|__main__|(?:.*\d){3}.*|(?:ep|epoch|step|iter|it|batch)_?\d+"
)
# After the number, these only remark on it.
REMARK = re.compile(r"new|best|so|far|sav(?:ed|ing)|to|model|checkpoint|improve\w*|no|not|did|patience")
WHEN_WORDS = re.compile(r"\b(?:epoch|step|iter|iteration|end|of|at|after|the|for|in|on)\b", re.IGNORECASE)
FLAG = re.compile(r"""\b\w+["']?\s*[=:]\s*(?:true|false|none|null)\b""", re.IGNORECASE)
TENSOR_DETAILS = re.compile(r"\btensor\(|\bnp\.\w+\(|\b(?:device|dtype|grad_fn)=[^,)]+")
ROLE_WORDS = {
    readings.ASIDE: re.compile(r"\b(?:std|stde?v|stddev|deviation|variance|baseline|majority|dummy|chance)\b"),
    readings.INITIAL: re.compile(r"\b(?:initial|untrained|zero shot|before training|sanity)\b"),
    readings.OVERALL: re.compile(r"\b(?:mean|averaged?|avg|overall|total|m[ai]cro|weighted|cv|oof|aggregated?|all)\b"),
    readings.BEST: re.compile(r"\b(?:best|max|min|lowest|highest)\b"),
    readings.FINAL: re.compile(r"\bfinal\b"),
}
PLUS_OR_MINUS = re.compile(r"%?\s*\(?(?:±|\+/?-)\s*[\d.]")

BEFORE_ID = r"""["']?[\s_=:#\[(-]{0,3}"""
PART = re.compile(
    rf"""(?<![\w-])(?:(?P<fold>fold|split){BEFORE_ID}(?P<fold_id>\d+)(?![.\d])"""
    rf"""|(?P<class>class|label|category){BEFORE_ID}["']?"""
    rf"""(?P<class_id>\d+(?![.\d])|(?<=[\s=:"'])[a-z]\w*+(?!\s*[=:]\s*[\d.])))""",
    re.IGNORECASE,
)
RUN = re.compile(rf"(?<![\w-])(?:seed|run|repeat|repetition){BEFORE_ID}\d+(?![\w.])", re.IGNORECASE)
PROCESS = r"(?:local_|global_)?rank|(?<=\[)(?:gpu|default|worker|process|proc)|^gpu"
RANK = re.compile(
    rf"(?<![\w-])(?<!lora )(?:{PROCESS}){BEFORE_ID}(?P<rank>\d+)(?![\w.])|^\[\d+,(?P<mpi_rank>\d+)\]<std",
    re.IGNORECASE,
)
# This matches `3/9`, but no date. The word before it may say that it counts something other than batches.
FRACTION = re.compile(
    r"(?P<counted>(?:epoch|fold|split|run|seed|rank)\W*)?(?<![\d./])(?P<done>\d+) */ *(?P<total>\d++)"
    r"(?!/|\s\d\d:\d\d)",
    re.IGNORECASE,
)
STEP_BEFORE = re.compile(r"(?:step|iter|iteration|round)\W*$", re.IGNORECASE)
BATCH = re.compile(r"(?<![\w-])(?:mini-?)?batch(?:_idx)?\W{1,3}\d", re.IGNORECASE)
# Lines that differ in a digit of one of these matches differ in their labels.
PATTERNS_WITH_DIGITS = (PART, RUN, RANK)


class Vocabulary(NamedTuple):
    """What a trial's params say about the words in its lines."""

    values: frozenset[str] = frozenset()  # the words of their values, which differ between trials
    has_rank: bool = False  # one is a rank, such as LoRA's, so `rank=8` in a line means no process

    @classmethod
    def of(cls, params: dict[str, object]) -> "Vocabulary":
        """Return the vocabulary for a trial's value of each axis."""
        texts = " ".join(value for value in params.values() if isinstance(value, str))
        has_rank = any("rank" in key.lower() or key.endswith(".r") for key in params)
        return cls(values=frozenset(WORD.findall(texts.lower())), has_rank=has_rank)


class LineLabels:
    """The labels of the pairs in one line.

    Attributes:
        run: The seed or the run that the line names, or "".
        fraction: The line's last count of batches, such as `3/9`.
    """

    def __init__(self, line: str, pairs: list[Pair], vocabulary: Vocabulary, rank: int) -> None:
        """`rank` is that of the process which printed the line, as far as that is known."""
        self._line = line
        self._pairs = pairs
        self._vocabulary = vocabulary
        part = PART.search(line)
        if part and part["class_id"] and any(pair.start == part.start("class_id") for pair in pairs):
            part = None
        run = RUN.search(line)
        named_rank = RANK.search(line)
        if named_rank and vocabulary.has_rank and not line[: named_rank.start()].endswith("["):
            named_rank = None
        self.part = _part_name(part) if part else ""
        self.run = run[0].lower() if run else ""
        self.rank = int(named_rank["rank"] or named_rank["mpi_rank"]) if named_rank else rank
        fractions = [match for match in FRACTION.finditer(line) if not match["counted"]]
        self.fraction = fractions[-1] if fractions else None
        ids = [match.span() for match in (part, run, named_rank) if match]
        self._text = blanked(
            line, ids + [match.span() for pattern in (PATH, FLAG, TENSOR_DETAILS) for match in pattern.finditer(line)]
        )

    def field(self, pair: Pair) -> Field:
        """Return the field for a pair that is an objective."""
        earlier = [other for other in self._pairs if other.start < pair.start]
        namesakes = [other for other in earlier if other.name == pair.name]
        nearest_words = self._words((earlier[-1].span[1] if earlier else 0, pair.start))
        opening_words = self._words((0, self._pairs[0].start)) if earlier and not namesakes else []
        qualifier = self._words((pair.start + len(pair.name), pair.span[0]))  # as in `loss (mean): 0.3`
        role = _role(nearest_words + qualifier) or _role(opening_words)
        if not role and PLUS_OR_MINUS.match(self._line, pair.span[1]):
            role = readings.OVERALL
        title_start = namesakes[-1].span[1] if namesakes else 0
        title = [*self._words((title_start, pair.start)), pair.name]
        label = Label(
            source=OUTPUT,
            shape=pair.shape,
            phase=self._phase(pair, nearest_words),
            role=role,
            words=self._form(pair, len(namesakes)),
            is_per_batch=self.is_per_batch(pair),
            rank=self.rank,
        )
        return Field(name=pair.name, label=label, title=" ".join([self.part.partition("-")[0], *title]), part=self.part)

    def is_per_batch(self, pair: Pair) -> bool:
        """Tell whether the line counts batches before it gives this pair."""
        before = self._line[: pair.start]
        fraction = self.fraction
        if fraction and fraction.start() < pair.start and not STEP_BEFORE.search(before, 0, fraction.start()):
            return True
        return BATCH.search(before) is not None

    def _phase(self, pair: Pair, nearest_words: list[str]) -> str:
        """Return a pair's phase. If its name has one, only a word for a test just before it can say otherwise."""
        if not phase_in_name(pair.name):
            return pair.phase
        is_called_a_test = any(match.lastgroup == "test" for match in PHASE_WORD.finditer(" ".join(nearest_words)))
        return "test" if is_called_a_test and phase_in_name(pair.name) != "test" else ""

    def _form(self, pair: Pair, namesakes_before: int) -> tuple[str, ...]:
        """Return the words that tell this kind of line from others, and this pair from its namesakes in the line.

        The names of the other metrics are among them, unless the pair's own name already says of which phase it is.
        Marks at the end say that the line has a counter, a part or a count of batches, and which namesake this is.
        """
        text = self._text
        if phase_in_name(pair.name):
            text = blanked(text, [(other.start, other.span[1]) for other in self._pairs if other is not pair])
            text = blanked(text, [match.span() for match in WHEN_WORDS.finditer(text)])
        before = self._words((0, pair.span[0]), text)
        after = [word for word in self._words((pair.span[1], len(text)), text) if not REMARK.fullmatch(word)]
        form = [*before, *after]
        if any(find_counters(self._line)):
            form.append("@")
        if self.part:
            form.append(self.part.partition("-")[0])
        if self.fraction:
            form.append(f"/{self.fraction['total']}")
        if namesakes_before:
            form.append(f"#{namesakes_before}")
        return tuple(form)

    def _words(self, span: Span, text: str | None = None) -> list[str]:
        """Return the telling words in a stretch of the line, in lower case."""
        words = (word.lower() for word in WORD.findall(self._text if text is None else text, *span))
        return [word for word in words if word not in self._vocabulary.values and not NOISE.fullmatch(word)]


def _part_name(match: re.Match[str]) -> str:
    return f"fold-{match['fold_id']}" if match["fold"] else f"class-{match['class_id'].lower()}"


def _role(words: list[str]) -> str:
    text = " ".join(words)
    return next((role for role, pattern in ROLE_WORDS.items() if pattern.search(text)), "")
