"""W&B's `program` and `command` to our `command` and `arguments`."""

import re
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.errors import Problem, SpecError
from orchestrator.spec.reading import Node, Origin
from orchestrator.spec.references import escape

DEFAULT = ("${env}", "${interpreter}", "${program}", "${args}")
STAND_IN_PROGRAM = "train.py"
STYLES = {
    "${args}": "equals",
    "${args_no_boolean_flags}": "equals",
    "${args_no_equals}": "space",
    "${args_no_hyphens}": "hydra",
    "${args_append_hydra}": "hydra_append",
    "${args_override_hydra}": "hydra_override",
    "${args_json}": "json",
    "${args_json_file}": "json_file",
}
VARIABLE = re.compile(r"\$\{envvar:([A-Z0-9_]+)\}")
MACRO = re.compile(r"\$\{[^{}]*\}")


@dataclass
class Command:
    words: list[str] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    notes: list[Problem] = field(default_factory=list)


def _word(node: Node, what: str) -> str:
    if isinstance(node.value, list | dict):
        raise SpecError(f"{what} must be one argument. Quote it if it holds a colon or a bracket.", node.origin)
    return getattr(node.value, "text", None) or str(node.value)


def _program(node: Node | None, origin: Origin, notes: list[Problem]) -> str:
    if node is None:
        notes.append(origin.problem(f"The file names no program. Put your script in place of {STAND_IN_PROGRAM}."))
        return STAND_IN_PROGRAM
    program = _word(node, "program")
    if "\\" in program:
        notes.append(node.origin.problem("The backslashes in program became slashes."))
    if re.search(r"\.py\s|^python3?\s|^-m\s", program):
        notes.append(node.origin.problem("As in W&B, program is one argument. Split it if it holds several."))
    return escape(program.replace("\\", "/"))


def _with_variables(word: str, origin: Origin, notes: list[Problem]) -> str:
    """W&B gives the variable's name where it is not set."""
    parts = VARIABLE.split(word)
    if left := [macro for text in parts[::2] for macro in MACRO.findall(text)]:
        fix = "For a param write ${params.NAME}, and for a variable ${env:NAME}."
        notes.append(origin.problem(f"As in W&B, {left[0]} inside an argument is passed as it is. {fix}"))
    spelled = ""
    for text, name in zip(parts[::2], [*parts[1::2], ""], strict=True):
        if name and not name[0].isdigit():
            spelled += re.sub(r"\\+\Z", lambda found: found[0] * 2, escape(text)) + f"${{env:{name},'{name}'}}"
        else:
            spelled += escape(text + name)
    return spelled


def read(node: Node | None, program: Node | None, origin: Origin) -> Command:
    if node and not isinstance(node.value, list):
        raise SpecError("command must be a list with one argument on each line, such as `- ${program}`.", node.origin)
    items = node.value if node and node.value else [Node(word, origin) for word in DEFAULT]
    written = [(_word(item, "each item of command"), item.origin) for item in items]
    # `env` only matters where it is given options or variables.
    if written[0][0] in ("${env}", "/usr/bin/env") and written[1:] and not re.match(r"-|\w+=", written[1][0]):
        del written[0]
    command, styles = Command(), [STYLES[word] for word, _ in written if word in STYLES]
    for word, place in written:
        if word in STYLES:
            command.words.append("{params}" if STYLES[word] == styles[0] else f"{{params:{STYLES[word]}}}")
        elif word == "${program}":
            command.words.append(_program(program, origin, command.notes))
        elif word in ("${env}", "${interpreter}"):
            command.words.append("env" if word == "${env}" else "python")
        elif MACRO.fullmatch(word) and not VARIABLE.fullmatch(word):
            command.notes.append(place.problem(f"{word} is not a macro. As in W&B, it is left out."))
        else:
            command.words.append(_with_variables(word, place, command.notes))
    if command.words[:1] in ([], ["{params}"]):
        raise SpecError("command must start with a program, such as ${interpreter} and ${program}.", items[0].origin)
    if len(styles) == 1 and command.words[-1] == "{params}":
        command.words.pop()
    command.arguments = {"style": styles[0] if styles else "none"}
    if any(word == "${args_no_boolean_flags}" for word, _ in written):
        command.arguments["flags"] = True
    if not styles:
        command.notes.append(items[0].origin.problem("command has no ${args}, so the script must read wandb.config."))
    return command
