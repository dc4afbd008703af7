"""The entry of the shared cache that holds both splits, as text and as tokens."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.core.recipe import Level
from orchestrator.recipes.chat import conversations, splits, templates
from orchestrator.recipes.chat.sections import Data, Personalize
from orchestrator.training import pretrained
from orchestrator.training.sources import Source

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


FORMAT = 1
UNSHAPING = {"path", "train", "validation", "padding_quantile", "tokenizer_kwargs"}  # or counted in another way


def prepare(sources: Mapping[str, Source], data: Data, tokenizer_folder: Path, trust: bool, folder: Path) -> None:
    readings = {name: conversations.read(source, data, name) for name, source in sources.items() if source.exists()}
    findings = [finding for reading in readings.values() for finding in reading.findings]
    if errors := [finding.message for finding in findings if finding.level is Level.ERROR]:
        raise TrialError("\n".join(errors))
    template = templates.build(templates.complete(pretrained.open_tokenizer(tokenizer_folder, trust), data), data)
    personalize = personalizer(data.personalize)
    for name, split in splits.split(readings, data).items():
        for turn in split.turns:
            turn.prompt, turn.answer = personalize(turn.prompt), personalize(turn.answer)
        _write_tokens(split, template, folder / name)
        _write_text(split, folder / name)
    # `sweep plan` has already shown those of local files.
    unseen = [x.message for name, reading in readings.items() if not sources[name].file for x in reading.findings]
    (folder / "warnings.json").write_text(json.dumps(unseen))


def _write_tokens(split: splits.Split, template: templates.Template, stem: Path) -> None:
    lengths, cut = [], 0
    with open(f"{stem}.tokens", "wb") as tokens, open(f"{stem}.labelled", "wb") as labelled:
        for example in range(len(split.examples)):
            chain = split.chain(example)
            encoded = template.encode(chain[0].system, chain)
            tokens.write(numpy.array(encoded.tokens, "int32").tobytes())
            labelled.write(bytes(encoded.labelled))
            lengths.append(len(encoded.tokens))
            cut += encoded.cut
    numpy.savez(f"{stem}.npz", ends=numpy.cumsum([0, *lengths]), cut=cut)


def _write_text(split: splits.Split, stem: Path) -> None:
    """Only the predictions table needs the source rows."""
    columns = split.columns if stem.name == "validation" else []
    turns = [
        [x.prompt, x.answer, x.system, x.parent, x.cells and {k: conversations.text_of(x.cells[k]) for k in columns}]
        for x in split.turns
    ]
    Path(f"{stem}.json").write_text(json.dumps({"columns": columns, "turns": turns, "examples": split.examples}))


def warnings(folder: Path) -> list[str]:
    return list(json.loads((folder / "warnings.json").read_text()))


class Prepared:
    """One split of the entry."""

    def __init__(self, folder: Path, name: str) -> None:
        self._stem = folder / name
        self._tokens = numpy.memmap(f"{self._stem}.tokens", "int32", "r")
        self._labelled = numpy.memmap(f"{self._stem}.labelled", "bool", "r")
        with numpy.load(f"{self._stem}.npz") as index:
            self._ends, self.cut = index["ends"], int(index["cut"])
        self.lengths = numpy.diff(self._ends)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, example: int) -> templates.Encoded:
        span = slice(self._ends[example], self._ends[example + 1])
        return templates.Encoded(self._tokens[span].tolist(), self._labelled[span].tolist())

    @functools.cached_property
    def text(self) -> splits.Split:
        stored = json.loads(Path(f"{self._stem}.json").read_text())
        return splits.Split(stored["columns"], [conversations.Turn(*x) for x in stored["turns"]], stored["examples"])
