"""Reads and rewrites TOML."""

import contextlib
import datetime
import json
import re
import tomllib
from collections.abc import Sequence

from orchestrator.recipes.script.config_files.formats import BrokenFile, Change, Format, apply


def _read(text: str) -> object:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        reason, _, place = str(error).partition(" (at ")
        line = re.match(r"line (\d+)", place)
        raise BrokenFile(reason, int(line[1]) if line else text.count("\n") + 1) from None


def _rewrite(text: str, changes: Sequence[Change]) -> str:
    """Return the text with the changes, and with its comments and layout wherever tomlkit can keep those.

    tomlkit fails at some changes, such as those to a table that is written in several places. The file is then written
    anew from its values, which loses no meaning, since all readers of TOML agree on types.
    """
    import tomlkit  # few sweeps need it, and every plan imports this module

    values = tomllib.loads(text)
    apply(changes, values)
    with contextlib.suppress(tomlkit.exceptions.TOMLKitError, ValueError, TypeError, LookupError):
        document = tomlkit.parse(text)
        apply([Change(path=path, value=tomlkit.value(_inline_text(value))) for path, value in changes], document)
        edited = document.as_string()
        if _canonical_text(tomllib.loads(edited)) == _canonical_text(values):
            return edited
    return "".join(f"{_inline_text(name)} = {_inline_text(value)}\n" for name, value in values.items())


def _canonical_text(values: object) -> str:
    return json.dumps(values, sort_keys=True, default=repr)


def _inline_text(value: object) -> str:
    """Return a value as TOML on one line, which is a form that may stand in any kind of table."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline_text(name)} = {_inline_text(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_inline_text(item) for item in value) + "]"
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    # JSON's escapes are also TOML's. Only TOML wants one for the character DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


TOML = Format(name="TOML", read=_read, rewrite=_rewrite, has_null=False)
