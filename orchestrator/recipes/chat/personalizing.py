"""Replaces the names of well-known assistants and their makers."""

import re
from collections.abc import Callable

from orchestrator.recipes.chat.sections import Personalize
from orchestrator.recipes.chat.turns import REASONING, Turn

MISSPELLINGS = "assistant assistand assitant assistent assisstant assitent assitiant assistiant assitan assistan"
MISSPELLINGS += " asistant assiant"
NAMES = [
    *(
        spell(f"open{gap}{word}")
        for word in MISSPELLINGS.split()
        for gap in " -"
        for spell in (str.lower, str.title, str.capitalize)
    ),
    *(f"Open{word.title()}" for word in MISSPELLINGS.split()),
    *("Assistant", "ChatGPT"),
]
AUTHORS = [
    *(name + ending for name in ("LAION", "Laion") for ending in ("", " AI", "-AI", ".ai", ".AI")),
    *("OpenAI", "OpenAi", "Open AI", "Open-AI"),
]


def personalizer(options: Personalize) -> Callable[[str], str]:
    """One pass, so that a new name which holds an old one is not replaced again."""
    new = {old: name for olds, name in ((NAMES, options.name), (AUTHORS, options.author)) if name for old in olds}
    if not new:
        return lambda text: text
    pattern = re.compile(rf"\b(?:{'|'.join(map(re.escape, sorted(new, key=len, reverse=True)))})\b")
    return lambda text: pattern.sub(lambda found: new[found[0]], text)


def personalize(turn: Turn, replace: Callable[[str], str]) -> None:
    turn.prompt, turn.answer = replace(turn.prompt), replace(turn.answer)
    for message in turn.context or ():
        message["content"] = replace(message["content"]) if message["role"] == "user" else message["content"]
    turn.extras |= {key: replace(turn.extras[key]) for key in REASONING if key in turn.extras}
