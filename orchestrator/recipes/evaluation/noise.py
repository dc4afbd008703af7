"""Tells a command's printed results from the other numbers in its output, such as its settings.

These rules apply only to metrics that no pattern, objective or constraint names.
"""

import re

SETTINGS_WORD = r"(?:config(?:uration)?|arg(?:ument)?s|kwargs|settings|options|(?:hyper-?|h)?param(?:eter)?s)"
# As in `Config: lr=0.1`, `BertConfig {`, `TrainingArguments(` and `--- Settings ---`. No result comes before it.
SETTINGS_HEADING = re.compile(rf"""{SETTINGS_WORD}["']?\s*(?:[:=]\s*(?![\s\d])|[({{]|[-=*#\]]*\s*$)""", re.IGNORECASE)
PAIR_WITH_FRACTION = re.compile(r"""[^\W\d]["']?\s*[=:]\s*-?\d*\.\d""")
SETTING_NAME = re.compile(
    r"(?:.*[_/-])?(?:seed|batch[_-]?size|limit|num_fewshot|workers|threads|rank|world_size|pid|port|version|device)",
    re.IGNORECASE,
)
OPENING_BRACKETS = "({["
CLOSING_BRACKETS = ")}]"
MAX_DUMP_LINES = 1000  # a bracket that stays open for longer was never meant to be closed


class SettingsDump:
    """Follows the lines in which a program prints its settings: a heading, and what is indented or bracketed below."""

    def __init__(self) -> None:
        self._heading_indent: int | None = None  # is None outside a dump
        self._is_in_brackets = False
        self._length = 0

    def holds(self, line: str) -> bool:
        """Take in the next line, and tell whether it belongs to such a dump."""
        text = line.strip()
        indent = len(line) - len(line.lstrip())
        if self._heading_indent is not None and self._length < MAX_DUMP_LINES:
            self._length += 1
            is_indented = indent > self._heading_indent
            if self._is_in_brackets and not is_indented and text.startswith(tuple(CLOSING_BRACKETS)):
                self._heading_indent = None
                return True
            if is_indented or self._is_in_brackets:
                return True
        heading = SETTINGS_HEADING.search(line)
        if heading is None or PAIR_WITH_FRACTION.search(line[: heading.start()]):
            self._heading_indent = None
            return False
        self._heading_indent = indent
        self._is_in_brackets = text.endswith(tuple(OPENING_BRACKETS))
        self._length = 0
        return True


def is_incidental_number(name: str, line: str, is_stderr: bool) -> bool:
    """Tell whether a printed number is a usual setting, or a whole number in a log message, such as a line's number."""
    if SETTING_NAME.fullmatch(name):
        return True
    as_whole_number = rf"""{re.escape(name)}["']?[\s=:]+\d+(?![\d%]|\.\d|e-)"""
    return is_stderr and re.search(as_whole_number, line) is not None
