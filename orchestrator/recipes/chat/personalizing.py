"""Replaces the names of well-known assistants and their makers."""

import re
from collections.abc import Callable

from orchestrator.recipes.chat.sections import Personalize
from orchestrator.recipes.chat.turns import REASONING_KEYS, Turn

ASSISTANT_SPELLINGS = (
    *("assistant", "assistand", "assitant", "assistent", "assisstant", "assitent"),
    *("assitiant", "assistiant", "assitan", "assistan", "asistant", "assiant"),
)
AUTHOR_NAMES = [
    *(name + ending for name in ("LAION", "Laion") for ending in ("", " AI", "-AI", ".ai", ".AI")),
    *("OpenAI", "OpenAi", "Open AI", "Open-AI"),
]


def _assistant_names() -> list[str]:
    """Return the assistants' names that are replaced, with the many ways in which people write Open Assistant."""
    names = ["Assistant", "ChatGPT"]
    for word in ASSISTANT_SPELLINGS:
        names.append(f"Open{word.title()}")
        for name in (f"open {word}", f"open-{word}"):
            names += [name, name.title(), name.capitalize()]
    return names


def personalizer(options: Personalize) -> Callable[[str], str]:
    """Return a function that puts the user's names in place of the well-known ones in a text.

    It makes one pass, so that a new name which holds an old one is not replaced again.
    """
    replacements: dict[str, str] = {}
    if options.name:
        replacements |= dict.fromkeys(_assistant_names(), options.name)
    if options.author:
        replacements |= dict.fromkeys(AUTHOR_NAMES, options.author)
    if not replacements:
        return lambda text: text
    longest_first = sorted(replacements, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first))
    pattern = re.compile(rf"\b(?:{alternatives})\b")
    return lambda text: pattern.sub(lambda match: replacements[match[0]], text)


def personalize(turn: Turn, replace_names: Callable[[str], str]) -> None:
    """Replace the names in what the user and the assistant say in a turn, in place."""
    turn.prompt = replace_names(turn.prompt)
    turn.answer = replace_names(turn.answer)
    for message in turn.context or ():
        if message["role"] == "user":
            message["content"] = replace_names(message["content"])
    for key in REASONING_KEYS:
        if key in turn.extras:
            turn.extras[key] = replace_names(turn.extras[key])
