"""Finds the metrics in one printed line. What is found depends on no digit that is part of a number.

A metric is written either with a sign, which here means `=` or `:`, or loosely, as in `loss 0.3`. Those are the shapes
PLAIN and LOOSE. A phase is "train", "val" or "test", or "" if the line names none. A counter is a name such as `epoch`
or `step`.
"""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from orchestrator.core.metric_names import COUNTERS
from orchestrator.recipes.capture.readings import ANY_PHASE, LOOSE, PLAIN, phase_of
from orchestrator.recipes.script.printed_dicts import NUMBER, PrintedDict, parse_dict

Match = re.Match[str]
Span = tuple[int, int]

LOOKBEHIND = 200  # how many characters before a name are looked at

# A name and its value.
NAME = r"[^\W\d](?:[\w/@-]|\.\w){0,100}+"
WRAPPER = r"(?:(?:tensor|Array|array|np\.\w+)\(\[?|\[(?=[-+.\de]+\])|\((?=[.\d]+%\)))?"
# A unit, a date, a clock or a thousands mark after the digits means that they are not the whole value.
QUALIFIER = r"(?: ?[(\[](?i:mean|avg|average|overall|std|train(?:ing)?|val(?:id|idation)?|dev|eval|test)[)\]])?"
VALUE_AFTER_SIGN = rf"""{QUALIFIER}["']?[ \t]*[=:][ \t]*{WRAPPER}["']?(?P<number>(?>{NUMBER}))(?!\w|[-.,:]\d)"""
VALUE_AFTER_SPACE = rf"[ \t]+{WRAPPER}(?P<number>(?>{NUMBER}))(?!\w|[-.,:/]\d|\s*(?:-+>|→|to \d))"
NUMBER_IN_BRACKETS = re.compile(rf"%?\s*\(\s*(?:(?:avg|mean|average)\W*?)?({NUMBER})%?\s*\)", re.IGNORECASE)
TABLE_ROW = re.compile(rf"\s*[|│┃]\s*(?P<name>[^|│┃]{{1,200}}?)\s*[|│┃]\s*(?P<number>{NUMBER})\s*[|│┃]\s*")

# Words for a phase. The name of the group that matches is the phase.
PHASE_WORD = re.compile(rf"(?<![\w/.-])(?:{ANY_PHASE})(?![\w/-]|\.\w|\s*=|:\s*(?>{NUMBER})(?!%\|))", re.IGNORECASE)
PHASE_IN_BRACKETS = re.compile(rf"%?\s*[(\[](?:{ANY_PHASE})[)\]]", re.IGNORECASE)
UNTRAINED = re.compile(r"\b(?:initial|baseline|untrained|zero-shot)\s+$", re.IGNORECASE)

# What looks like a metric, but is none.
FILE_SUFFIX = (
    r"\.(?:ckpt|pt[hx]?|bin|safetensors|h(?:df)?5|keras|pkl|np[yz]|onnx|jsonl?|ya?ml|csv|txt|log|png|jpe?g|pdf|"
    r"tar|zip|gz|py|cpp|cc|cu)\b"
)
REST_OF_A_FILE_NAME = re.compile(rf"[^\s,;|]{{0,200}}?{FILE_SUFFIX}")
START_OF_A_PATH = re.compile(r"""(?:(?:^|[\s'"=(])(?:~|\.\.?)?/|://)[^\s,;|'"]*$""")
FILE_OR_DEVICE = re.compile(rf".*{FILE_SUFFIX}|cuda|xla|mps|cpu|gpu|localhost|using")
PROSE = re.compile(r" [a-z]+(?: [a-z]+\b(?!\s*[=:])|\.?$)")  # as after the number in "Note: 3 files were skipped"
SMALL_WORD = re.compile(r"to|from|in|of|by|at|on|is|was|for|and|with|than|after|took|version|python|torch", re.I)

COUNTER_AND_VALUE = r"""(?<![\w/])(?<!best )(?:{})\b["']?[\s=:#(\["']{{0,5}}(\d+(?:\.\d+)?)"""
EPOCH = re.compile(COUNTER_AND_VALUE.format("epoch"), re.IGNORECASE)
STEP = re.compile(COUNTER_AND_VALUE.format("|".join(name for name in COUNTERS if name != "epoch")), re.IGNORECASE)
ROUND = re.compile(r"(?:^\s*|\b(?:train|val|valid|eval|test) )\[(\d+)\]\s", re.IGNORECASE)


class Pair(NamedTuple):
    """A name and the place of its number in a line."""

    name: str
    start: int  # of its name
    span: Span  # of its number
    shape: str = PLAIN
    phase: str = ""
    brackets: Span | None = None  # of a second number, as in `0.3 (0.4)`


def find_pairs(line: str, objectives: tuple[str, ...] = ()) -> list[Pair]:
    """Return a line's metrics: from a table's row, a JSON object or a dict, `name=1`, `name: 1` and `name 1`."""
    if line.lstrip().startswith("Namespace("):  # that is how argparse prints the arguments
        return []
    row = TABLE_ROW.fullmatch(line)
    if row:
        return [Pair(name=row["name"], start=row.start("name"), span=row.span("number"), shape=LOOSE)]

    split_objectives = _split_objectives(line, objectives)
    wanted_names = (*objectives, *(name for _, name in split_objectives))
    dict_pairs: list[Pair] = []
    dict_start = line.find("{")
    mapping = parse_dict(line, dict_start) if dict_start >= 0 else None
    if mapping:
        dict_pairs = _pairs_in_dict(mapping, line[:dict_start], wanted_names)
        line = blanked(line, [(dict_start, mapping.end)])
    pairs = _pairs_in_text(line, wanted_names) + dict_pairs
    pairs = [_without_phase_prefix(_with_final_name(pair, split_objectives), objectives) for pair in pairs]
    return sorted(pairs, key=lambda pair: pair.start)


def find_counters(line: str) -> tuple[Span | None, Span | None]:
    """Return where a line gives its epoch, and where its step. A boosting round such as `[12]` counts as a step."""
    epoch = EPOCH.search(line)
    step = STEP.search(line) or (None if epoch else ROUND.search(line))
    return epoch.span(1) if epoch else None, step.span(1) if step else None


def blanked(line: str, spans: Iterable[Span]) -> str:
    """Return the line with filler in these places, so that all other places in it stay the same."""
    pieces = []
    at = 0
    for start, end in sorted(spans):
        start = max(start, at)
        end = max(end, start)
        pieces += [line[at:start], ";" * (end - start)]
        at = end
    return "".join(pieces) + line[at:]


def _split_objectives(line: str, objectives: tuple[str, ...]) -> dict[tuple[str, str], str]:
    """Return the objectives such as `val Acc` that begin with a phase and do not occur in the line as they are.

    The keys are the phase and the rest of the name, such as ("val", "Acc"). With them, the `Acc` of a line that is
    about validation can be read as that objective.
    """
    by_phase_and_name: dict[tuple[str, str], str] = {}
    for objective in objectives:
        if " " in objective:
            first_word, _, name = objective.partition(" ")
            by_phase_and_name[phase_of(first_word), name] = objective
    return {
        (phase, name): objective
        for (phase, name), objective in by_phase_and_name.items()
        if phase and objective not in line
    }


def _with_final_name(pair: Pair, split_objectives: dict[tuple[str, str], str]) -> Pair:
    """Return the pair under the objective that its phase and its name stand for together, if there is one."""
    return pair._replace(name=split_objectives.get((pair.phase, pair.name), pair.name))


def _without_phase_prefix(pair: Pair, objectives: tuple[str, ...]) -> Pair:
    """Return a pair such as XGBoost's `eval-logloss` as `logloss` in that phase, if that is an objective."""
    prefix, _, rest = pair.name.partition("-")
    if pair.name in objectives or rest not in objectives or not phase_of(prefix):
        return pair
    return pair._replace(name=rest, start=pair.start + len(prefix) + 1, phase=phase_of(prefix))


def _pairs_in_dict(mapping: PrintedDict, text_before: str, objectives: tuple[str, ...]) -> list[Pair]:
    """Return the numbers of a printed dict. Their phase is named by one of its values, or by the text before it.

    Nested keys are joined by slashes, or by dots if that gives the name of an objective.
    """
    phase = next(filter(None, map(phase_of, mapping.words)), "")
    if not phase:
        phase_words = _phase_words(text_before)
        phase = str(phase_words[-1].lastgroup) if phase_words else ""
    pairs = []
    for entry in mapping.numbers:
        dotted_name = ".".join(entry.keys)
        name = dotted_name if dotted_name in objectives else "/".join(entry.keys)
        pairs.append(Pair(name=name, start=entry.key_start, span=entry.span, phase=phase))
    return pairs


def _pairs_in_text(line: str, objectives: tuple[str, ...]) -> list[Pair]:
    """Return the pairs that are written with a sign, as `name=1` or `name: 1`, and then those written as `name 1`."""
    sign_pattern = _pair_pattern(objectives, VALUE_AFTER_SIGN)
    with_sign = list(sign_pattern.finditer(line))
    matches = [(match, PLAIN) for match in with_sign if _is_metric(match, objectives)]
    # The pairs with a sign are overwritten by filler of the same length, so that positions in the line stay valid.
    rest = sign_pattern.sub(lambda match: ";" * len(match[0]), line) if with_sign else line
    matches += [(match, LOOSE) for match in _loose_matches(rest, objectives)]
    if not matches:
        return []

    phase_words = _phase_words(line)
    end_of_numbers = max(match.end() for match, _ in matches)
    pairs: list[Pair] = []
    for match, shape in matches:
        name = match["name"]
        start = match.start()
        if shape == LOOSE and name not in objectives:  # in `val loss 0.3`, the phase is part of the name
            name = next((f"{word[0]} {name}" for word in phase_words if word.end() + 1 == start), name)
        second_number = NUMBER_IN_BRACKETS.match(line, match.end())
        pair = Pair(
            name=name,
            start=start,
            span=match.span("number"),
            shape=shape,
            phase=_phase_of_match(match, _unclaimed(phase_words, match, matches), end_of_numbers)
            if phase_words
            else "",
            brackets=second_number.span(1) if second_number else None,
        )
        pairs.append(pair)
    return pairs


@functools.cache
def _pair_pattern(objectives: tuple[str, ...], value_pattern: str) -> re.Pattern[str]:
    """Return the pattern for a name and its value. It finds an objective whatever its name holds, spaces too."""
    longest_first = sorted(objectives, key=len, reverse=True)
    any_name = "|".join([*map(re.escape, longest_first), NAME])
    return re.compile(rf"(?<![\w/@-])(?<!\w\.)(?P<name>{any_name}){value_pattern}")


def _is_metric(match: Match, objectives: tuple[str, ...]) -> bool:
    """Tell whether a name and a number are a metric, and not part of a path, of quoted code or of a sentence."""
    line = match.string
    name, number = match.group("name", "number")
    start, end = match.span()
    suffix_start = end - 1 if number.endswith(".") else end  # the number has taken the dot of `epoch=1.ckpt`
    if REST_OF_A_FILE_NAME.match(line, suffix_start):
        return False
    if START_OF_A_PATH.search(line[max(start - LOOKBEHIND, 0) : start]):
        return False
    if name in objectives or name.lower() in COUNTERS:
        return True
    is_in_backticks = line.count("`", 0, start) % 2 == 1  # as a library quotes code in its advice
    is_in_folder_name = line.startswith("/", end) and "/" in name and not line[end + 1 : end + 2].isdigit()
    counts_things = number.isdigit() and "=" not in match[0] and PROSE.match(line, end)
    return not (is_in_backticks or is_in_folder_name or counts_things or FILE_OR_DEVICE.fullmatch(name))


def _loose_matches(line: str, objectives: tuple[str, ...]) -> list[Match]:
    """Return the metrics that are written as `name 1`, with the counters first.

    Any word may stand before a number, so these count only on a line that has an objective or a counter. A whole
    number counts only for those two.
    """
    counters: list[Match] = []
    candidates: list[Match] = []
    for match in _pair_pattern(objectives, VALUE_AFTER_SPACE).finditer(line):
        name = match["name"]
        if not _is_metric(match, objectives):
            continue
        if name.lower() in COUNTERS:
            counters.append(match)
        elif name in objectives or not SMALL_WORD.fullmatch(name):
            candidates.append(match)

    metrics: list[Match] = []
    for match in candidates:
        is_whole_number = match["number"].rstrip(".").isdigit()
        if not is_whole_number or (match["name"] in objectives and _ends_at_its_number(match, counters + candidates)):
            metrics.append(match)
    if metrics and (counters or any(match["name"] in objectives for match in metrics)):
        return counters + metrics
    return []


def _ends_at_its_number(match: Match, all_matches: list[Match]) -> bool:
    """Tell whether a whole number is a value, and not the start of something like `3 files`."""
    line = match.string
    end = match.end()
    if any(other.start() >= end and line[end : other.start()].isspace() for other in all_matches):
        return True  # the next word is another metric's name
    next_character = line[end:].strip()[:1]
    if next_character in ("%", "|"):
        return True
    if len(all_matches) > 1 and not next_character.isalpha():
        return True
    return line.strip() == match[0]


def _phase_words(line: str) -> list[Match]:
    """Return the words for a phase in a line, except in a phrase such as `initial eval`, which is of no curve."""
    words: list[Match] = []
    for word in PHASE_WORD.finditer(line):
        just_before = line[max(word.start() - 20, 0) : word.start()]
        if not UNTRAINED.search(just_before):
            words.append(word)
    return words


def _unclaimed(phase_words: list[Match], match: Match, matches: list[tuple[Match, str]]) -> list[Match]:
    """Return the words for a phase, without those that belong to an earlier value of the same name in the line."""
    namesakes = [other for other, _ in matches if other["name"] == match["name"] and other.start() < match.start()]
    claimed_until = max((other.end() for other in namesakes), default=0)
    unclaimed = [word for word in phase_words if word.start() >= claimed_until]
    words_between = match.string[claimed_until : match.start()]
    is_same_measure = re.search(r"(?i)\b(?:best|avg|mean|average|running|std)\b", words_between) is not None
    return phase_words if is_same_measure else unclaimed


def _phase_of_match(match: Match, phase_words: list[Match], end_of_numbers: int) -> str:
    """Return the phase of a metric, or "" if the line gives it none.

    A phase in brackets at the line's end counts first, as in `loss=0.3 (val)`. Then comes the nearest word for a phase
    before the metric, and then one that follows all numbers.

    `end_of_numbers` is the position at which the line's last metric ends.
    """
    closing_words = [
        word
        for word in phase_words
        if word.start() >= end_of_numbers and not re.search(r"\d", word.string[word.end() :])
    ]
    if closing_words:
        in_brackets = PHASE_IN_BRACKETS.match(closing_words[0].string, match.end())
        if in_brackets:
            return str(in_brackets.lastgroup)
    words_before = [word for word in phase_words if word.start() < match.start("number")]
    if words_before:
        return str(words_before[-1].lastgroup)
    return str(closing_words[0].lastgroup) if closing_words else ""
