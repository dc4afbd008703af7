"""Turns W&B's `program` and `command` into our `command` and `arguments`."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.core.errors import Problem, SpecError
from orchestrator.spec.nodes import Node, Origin
from orchestrator.spec.reference_syntax import escape

DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
STAND_IN_PROGRAM = "train.py"
FIXED_WORD_BY_MACRO = {"${env}": "env", "${interpreter}": "python"}
# Our style of arguments for each macro by which W&B passes the params.
STYLE_BY_MACRO = {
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
    """The values of our keys `command` and `arguments`, with notes on what may surprise."""

    words: list[str]
    arguments: dict[str, object]
    notes: list[Problem]


class _Word(NamedTuple):
    """One item of W&B's command."""

    text: str
    origin: Origin


def convert_command(command: Node | None, program: Node | None, file_origin: Origin) -> Command:
    """Return our command for W&B's `command` and `program`, either of which may be left out.

    The first macro that passes the params, such as `${args}`, sets the default style and becomes `{params}`. A later
    one of another style becomes `{params:STYLE}`. Raises SpecError if the command does not start with a program.
    """
    written = _read_words(command, file_origin)
    first_origin = written[0].origin
    if _starts_with_needless_env(written):
        del written[0]
    styles = [STYLE_BY_MACRO[word.text] for word in written if word.text in STYLE_BY_MACRO]
    default_style = styles[0] if styles else "none"

    words: list[str] = []
    notes: list[Problem] = []
    for text, origin in written:
        if text in STYLE_BY_MACRO:
            style = STYLE_BY_MACRO[text]
            words.append("{params}" if style == default_style else f"{{params:{style}}}")
        elif text == "${program}":
            words.append(_convert_program(program, file_origin, notes))
        elif text in FIXED_WORD_BY_MACRO:
            words.append(FIXED_WORD_BY_MACRO[text])
        elif MACRO.fullmatch(text) and not VARIABLE.fullmatch(text):
            notes.append(origin.problem(f"{text} is not a macro. As in W&B, it is left out."))
        else:
            words.append(_convert_variables(text, origin, notes))
    if not words or words[0] == "{params}":
        raise SpecError("command must start with a program, such as ${interpreter} and ${program}.", first_origin)
    if len(styles) == 1 and words[-1] == "{params}":  # the params come last by default
        words.pop()

    arguments: dict[str, object] = {"style": default_style}
    if any(word.text == "${args_no_boolean_flags}" for word in written):
        # Despite its name, this macro passes booleans as flags: true is a bare `--name`, and false is left out.
        arguments["flags"] = True
    if not styles:
        notes.append(first_origin.problem("command has no ${args}, so the script must read wandb.config."))
    return Command(words=words, arguments=arguments, notes=notes)


def _read_words(command: Node | None, file_origin: Origin) -> list[_Word]:
    """Return the items of W&B's `command`, or of its default command if that is left out or empty."""
    if command and not isinstance(command.value, list):
        message = "command must be a list with one argument on each line, such as `- ${program}`."
        raise SpecError(message, command.origin)
    if not command or not command.value:
        return [_Word(text=text, origin=file_origin) for text in DEFAULT_COMMAND]
    return [_Word(text=_as_argument(item, "each item of command"), origin=item.origin) for item in command.value]


def _as_argument(node: Node, subject: str) -> str:
    """Return a scalar as it was typed. Raises SpecError about `subject` for a list or a mapping."""
    if isinstance(node.value, list | dict):
        raise SpecError(f"{subject} must be one argument. Quote it if it holds a colon or a bracket.", node.origin)
    return getattr(node.value, "text", None) or str(node.value)


def _starts_with_needless_env(words: list[_Word]) -> bool:
    """Tell whether a command starts with an `env` that is given no options or variables, and so does nothing."""
    if len(words) < 2 or words[0].text not in ("${env}", "/usr/bin/env"):
        return False
    return not re.match(r"-|\w+=", words[1].text)


def _convert_program(program: Node | None, file_origin: Origin, notes: list[Problem]) -> str:
    """Return the argument that `${program}` stands for, and add to `notes` what the user should check."""
    if program is None:
        message = f"The file names no program. Put your script in place of {STAND_IN_PROGRAM}."
        notes.append(file_origin.problem(message))
        return STAND_IN_PROGRAM
    path = _as_argument(program, "program")
    if "\\" in path:
        notes.append(program.origin.problem("The backslashes in program became slashes."))
    looks_like_several_arguments = re.search(r"\.py\s|^python3?\s|^-m\s", path)
    if looks_like_several_arguments:
        notes.append(program.origin.problem("As in W&B, program is one argument. Split it if it holds several."))
    return escape(path.replace("\\", "/"))


def _convert_variables(argument: str, origin: Origin, notes: list[Problem]) -> str:
    """Return an argument with our reference for each `${envvar:NAME}`, and with any other `${` escaped."""
    pieces = VARIABLE.split(argument)
    texts = pieces[::2]  # these lie before, between and after the variables
    names = pieces[1::2]
    other_macros = [macro for text in texts for macro in MACRO.findall(text)]
    if other_macros:
        message = (
            f"As in W&B, {other_macros[0]} inside an argument is passed as it is. "
            "For a param write ${params.NAME}, and for a variable ${env:NAME}."
        )
        notes.append(origin.problem(message))

    converted = ""
    for text, name in zip(texts, names, strict=False):
        if name[0].isdigit():  # no variable has such a name
            converted += escape(text + name)
        else:
            # Backslashes just before the reference would escape it, so they are doubled.
            converted += re.sub(r"\\+\Z", lambda backslashes: backslashes[0] * 2, escape(text))
            converted += f"${{env:{name},'{name}'}}"  # W&B gives the variable's name where it is not set
    return converted + escape(texts[-1])
