"""`{trial.folder}` and its like, which only the worker can fill in."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.core.values import flatten

if TYPE_CHECKING:
    from orchestrator.trial.trial import Trial

PLACEHOLDER = re.compile(r"\{trial\.(\w+)\}")
OUTPUT_NAME = re.compile(
    r"(?:.*[._-])?(?:out|output|save|log|logging|ckpt|checkpoint|work|result|run|default_root)s?[._-]?(?:dir|folder)"
    r"|(?:.*[._-])?(?:out|output|save)[._-]?path|out|output",
    re.IGNORECASE,
)


def of(trial: "Trial") -> dict[str, str]:
    return {"id": trial.id, "seed": str(trial.seed), "folder": str(trial.folder)}


def in_text(text: str, facts: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda found: facts.get(found[1], found[0]), text)


def is_in(value: Any) -> bool:
    """In a path or a name. A sentence, such as a prompt, stays as it is."""
    if isinstance(value, dict | list):
        return any(map(is_in, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(PLACEHOLDER.search(value.split(None, 1)[0] if value.strip() else ""))


def in_params(value: Any, facts: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {name: in_params(item, facts) for name, item in value.items()}
    if isinstance(value, list):
        return [in_params(item, facts) for item in value]
    return int(facts["seed"]) if value == "{trial.seed}" else in_text(value, facts) if is_in(value) else value


def fixed_outputs(params: dict[str, Any], command: list[str]) -> Iterator[tuple[str, str]]:
    """The keys that name an output folder with no placeholder, and the folders."""
    given = [(f"params.{name}", name, value) for name, value in flatten(params).items()]
    for word, following in zip(command, [*command[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        given += [("command", name.lstrip("-+"), value if equals else following)] * (bool(equals) or word[:2] == "--")
    for key, name, value in given:
        if isinstance(value, str) and value and OUTPUT_NAME.fullmatch(name) and not re.search(r"\{|^-|^/dev/", value):
            if name not in ("out", "output") or re.search(r"[/.]|^out", value):
                yield key, value
