"""The printed lines that came nearest to giving an objective, for the error when none did."""

import re

from orchestrator.recipes.capture.choice import advice, as_setting, shorten
from orchestrator.recipes.script.output import split_bar

SHOWN = 3
SAME = {"valid": "val", "validation": "val", "eval": "val", "accuracy": "acc", "training": "train"}


def _words(text: str) -> set[str]:
    return {SAME.get(word, word) for word in re.findall(r"[^\W_]+", text.lower())}


class NearMisses:
    def __init__(self, objective: str) -> None:
        self._objective, self._wanted = objective, _words(objective)
        self._lines: dict[str, tuple[int, str]] = {}  # the latest of each form, with how many words it shares
        self._heading: str | None = None
        self._table: tuple[str, str] | None = None

    def note(self, line: str) -> None:
        line = line[:1000]
        if self._heading and len(cells := line.split()) > 1 and re.fullmatch(r"[-+.\deE]+", cells[-1]):
            self._table = self._heading, line
        shared = len(self._wanted & _words(line))
        self._heading = line if shared == len(self._wanted) and self._objective in line else None
        if shared and (self._heading or re.search(r"\d", line)):
            self._lines[re.sub(r"[\d.]+", "", line)] = shared, line
            if len(self._lines) > SHOWN:
                del self._lines[min(self._lines, key=lambda form: self._lines[form][0])]

    def __str__(self) -> str:
        if not (lines := [line for _, line in sorted(self._lines.values(), key=lambda item: -item[0])]):
            return ""
        text = "\n".join(["These lines came nearest:", *(f"  {shorten(line)}" for line in lines)])
        words = [x for x in re.finditer(r"[^\W\d_]+", lines[0]) if _words(x[0]) & self._wanted]
        if self._table:
            return (
                f"{text}\n  {shorten(self._table[1])}\nTo read that column: {as_setting(self._column(*self._table))}\n"
            )
        return f"{text}\n{advice(lines[0], self._objective, words[-1][0], any_gap=True)}\n" if words else f"{text}\n"

    def _column(self, heading: str, row: str) -> str:
        heading = re.sub(r"\s*\d+%\|.*", "", heading) if split_bar(heading)[0] else heading
        after = len(heading.partition(self._objective)[2].partition(" ")[2].split())
        label = row.split()[0]
        start = rf"^\s*{label}\s.*" if label.isalpha() else ""
        return rf"{start}\s(?P<{self._objective}>[-+.\deE]+)" + rf"(?:\s+\S+){{{after}}}" * bool(after) + r"\s*$"
