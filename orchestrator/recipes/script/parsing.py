"""Finds the metrics in one printed line."""

import ast
import contextlib
import functools
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestrator.recipes.capture.readings import ANY_PHASE, COUNTERS, LOOSE, PLAIN, names_a_phase, phase_of

LONGEST = 100_000
NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"
WRAPPER = r"(?:(?:tensor|Array|array|np\.\w+)\(\[?)?"
# A unit, a date, a clock or a thousands mark after the digits means that they are not the whole value.
AFTER_A_SIGN = rf"""["']?[ \t]*[=:][ \t]*{WRAPPER}["']?((?>{NUMBER}))(?!\w|[-.,:]\d)"""
AFTER_A_SPACE = rf"[ \t]+{WRAPPER}((?>{NUMBER}))(?!\w|[-.,:/]\d|\s*(?:-+>|→|to \d))"
NAME = r"[^\W\d](?:[\w/@-]|\.\w){0,100}+"
WIDE = str.maketrans("：，＝（）％", ":,=()%")
PHASE = re.compile(rf"(?<![\w/.-])(?:{ANY_PHASE})(?![\w/-]|\.\w|\s*=|:\s*(?>{NUMBER})(?!%\|))", re.IGNORECASE)
UNTRAINED = re.compile(r"\b(?:initial|baseline|untrained|zero-shot)\s+$", re.IGNORECASE)  # not the phase of a curve
TRAILING = re.compile(rf"%?\s*[(\[](?:{ANY_PHASE})[)\]]", re.IGNORECASE)
IN_BRACKETS = re.compile(rf"%?\s*\(\s*(?:(?:avg|mean|average)\W*?)?({NUMBER})%?\s*\)", re.IGNORECASE)
ROW = re.compile(rf"\s*[|│┃]\s*([^|│┃]{{1,200}}?)\s*[|│┃]\s*({NUMBER})\s*[|│┃]\s*")
SUFFIX = r"\.(?:ckpt|pt[hx]?|bin|safetensors|h(?:df)?5|keras|pkl|np[yz]|onnx|jsonl?|ya?ml|csv|txt|log|png|jpe?g|pdf|"
SUFFIX += r"tar|zip|gz|py|cpp|cc|cu)\b"
REST_OF_A_FILE = re.compile(rf"[^\s,;|]{{0,200}}?{SUFFIX}")
START_OF_A_PATH = re.compile(r"""(?:(?:^|[\s'"=(])(?:~|\.\.?)?/|://)[^\s,;|'"]*$""")
NO_METRIC = re.compile(rf".*{SUFFIX}|cuda|xla|mps|cpu|gpu|localhost|using")
PROSE = re.compile(r" [a-z]+(?: [a-z]+\b(?!\s*[=:])|\.?$)")  # as in "Note: 3 files were skipped"
SMALL_WORDS = re.compile(r"to|from|in|of|by|at|on|is|was|for|and|with|than|after|took|version|python|torch", re.I)
POSITION = r"""(?<![\w/])(?:{})\b["']?[\s=:#(\["']{{0,5}}(\d+(?:\.\d+)?)"""
EPOCH, STEP = (re.compile(POSITION.format(x), re.IGNORECASE) for x in (COUNTERS[0], "|".join(COUNTERS[1:])))


class Pair(NamedTuple):
    name: str
    number: float
    shape: str = PLAIN
    phase: str = ""
    lead: str = ""  # the text before it
    bracket: float | None = None  # a second number, as in `0.3 (0.4)`


@functools.cache
def _pattern(objectives: tuple[str, ...], value: str) -> re.Pattern[str]:
    """An objective is found whatever its name holds, spaces too."""
    names = [re.escape(name) for name in sorted(objectives, key=len, reverse=True)]
    return re.compile(rf"(?<![\w/@-])(?<!\w\.)({'|'.join([*names, NAME])}){value}")


def _literal(node: ast.AST) -> Any:
    """As much of a printed dict as can be a metric. Nothing is evaluated."""
    match node:
        case ast.Dict(names, items):
            return {x.value: _literal(y) for x, y in zip(names, items, strict=True) if isinstance(x, ast.Constant)}
        case ast.Constant(value):
            return value
        case ast.Call(_, [first, *_]):  # tensor(0.3), np.float64(0.3)
            return _literal(first)
        case ast.Name() | ast.UnaryOp():  # nan, -inf, -0.3
            return ast.unparse(node)
    return None


def _mapping(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _numbers(mapping: dict[Any, Any], objectives: tuple[str, ...], path: tuple[str, ...] = ()) -> Iterator[Any]:
    for key, value in mapping.items():
        names = (*path, str(key))
        if isinstance(value, dict) and len(path) < 10:
            yield from _numbers(value, objectives, names)
        # transformers prints its numbers in quotes
        elif type(value) in (int, float) or (isinstance(value, str) and re.fullmatch(NUMBER, value)):
            with contextlib.suppress(OverflowError):
                yield ".".join(names) if ".".join(names) in objectives else "/".join(names), float(value)


def _is_no_metric(found: re.Match[str], objectives: tuple[str, ...]) -> bool:
    name, line, end = found[1], found.string, found.end()
    if REST_OF_A_FILE.match(line, end - found[2].endswith(".")):
        return True
    if START_OF_A_PATH.search(line[max(found.start() - 200, 0) : found.start()]):
        return True
    if name in objectives or name.lower() in COUNTERS:
        return False
    if line.count("`", 0, found.start()) % 2:  # quoted code, in advice
        return True
    in_a_folder = line.startswith("/", end) and "/" in name and not line[end + 1 : end + 2].isdigit()
    counts_things = found[2].isdigit() and "=" not in found[0] and PROSE.match(line, end)
    return bool(in_a_folder or counts_things or NO_METRIC.fullmatch(name))


def _loose(line: str, objectives: tuple[str, ...]) -> list[re.Match[str]]:
    """Any word may stand before a number, so these count only on a line that is about an objective or a step."""
    found = [x for x in _pattern(objectives, AFTER_A_SPACE).finditer(line) if not _is_no_metric(x, objectives)]
    counters = [x for x in found if x[1].lower() in COUNTERS]
    named = [x for x in found if x not in counters and (x[1] in objectives or not SMALL_WORDS.fullmatch(x[1]))]
    others = counters + named
    named = [x for x in named if not x[2].rstrip(".").isdigit() or (x[1] in objectives and _ends(x, others))]
    return counters + named if named and (counters or any(x[1] in objectives for x in named)) else []


def _ends(found: re.Match[str], on_its_line: list[re.Match[str]]) -> bool:
    """Whether a whole number is a value, and not the start of `3 files`."""
    line, rest = found.string, found.string[found.end() :].strip()
    if any(x.start() >= found.end() and line[found.end() : x.start()].isspace() for x in on_its_line):
        return True
    return rest[:1] in ("%", "|") or (len(on_its_line) > 1 and not rest[:1].isalpha()) or line.strip() == found[0]


def _phase_words(line: str) -> list[re.Match[str]]:
    return [x for x in PHASE.finditer(line) if not UNTRAINED.search(line[max(x.start() - 20, 0) : x.start()])]


def _phase(words: list[re.Match[str]], at: int, end: int, last: int) -> str:
    """That of the nearest such word before it, or of one after all numbers, as in `loss=0.3 (val)`."""
    after = [x for x in words if x.start() >= last and not re.search(r"\d", x.string[x.end() :])]
    if after and (own := TRAILING.match(after[0].string, end)):
        return str(own.lastgroup)
    found = [x for x in words if x.start() < at][-1:] or after[:1]
    return str(found[0].lastgroup) if found else ""


def pairs(line: str, objectives: tuple[str, ...] = ()) -> list[Pair]:
    """From a JSON object, a printed dict, a row of a table, and `name=value`, `name: value` or `name value`."""
    if len(line) > LONGEST or line.startswith("Namespace("):
        return []
    line = line if line.isascii() else line.translate(WIDE)
    if row := ROW.fullmatch(line):
        return [Pair(row[1], float(row[2]), LOOSE)]
    # `val Acc` also names the Acc of a line that is about validation.
    phased = {(phase_of(x.partition(" ")[0]), x.partition(" ")[2]): x for x in objectives if " " in x}
    phased = {key: name for key, name in phased.items() if key[0] and name not in line}
    names, found = (*objectives, *(name for _, name in phased)), []
    start, end = line.find("{"), line.rfind("}") + 1
    if 0 <= start < end and isinstance(mapping := _mapping(line[start:end]), dict):
        said = [phase for value in mapping.values() if isinstance(value, str) and (phase := phase_of(value))]
        phase = said[0] if said else _phase(_phase_words(line[:start]), start, start, start)
        lead = " ".join([line[:start], *(x for x in map(str, mapping) if x.lower() in COUNTERS)])
        found = [Pair(name, number, PLAIN, phase, lead) for name, number in _numbers(mapping, names)]
        line = f"{line[:start]} ; {line[end:]}"
    found = _in_text(line, names) + found
    found = [x._replace(name=phased.get((x.phase, x.name), x.name)) for x in found]
    return [x._replace(phase="") if x.phase and names_a_phase(x.name) else x for x in found]


def _in_text(line: str, objectives: tuple[str, ...]) -> list[Pair]:
    signed = list(_pattern(objectives, AFTER_A_SIGN).finditer(line))
    matches = [(x, PLAIN) for x in signed if not _is_no_metric(x, objectives)]
    rest = _pattern(objectives, AFTER_A_SIGN).sub(lambda x: ";" * len(x[0]), line) if signed else line
    matches += [(x, LOOSE) for x in _loose(rest, objectives)]
    words, last, found = _phase_words(line) if matches else [], max([0, *(x.end() for x, _ in matches)]), []
    for match, shape in matches:
        name, at, bracket = match[1], match.start(), IN_BRACKETS.match(line, match.end())
        if shape == LOOSE and name not in objectives:
            name = next((f"{x[0]} {name}" for x in words if x.end() + 1 == at), name)
        lead, phase = line[max(at - 200, 0) : at], _phase(words, at, match.end(), last)
        found.append(Pair(name, float(match[2]), shape, phase, lead, bracket and float(bracket[1])))
    return found


def position(line: str) -> tuple[float, ...]:
    """The epoch and the step, as far as the line has them."""
    return tuple(float(found[1]) for counter in (EPOCH, STEP) if (found := counter.search(line)))
