"""Text to flat token files, in pieces, so that memory does not grow with the text."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch

from orchestrator.core.errors import TrialError
from orchestrator.core.values import digest
from orchestrator.data import tables
from orchestrator.recipes.gpt.config import TOKEN_FILES, Config
from orchestrator.training import pretrained
from orchestrator.training.sources import Source
from orchestrator.training.task import Batch
from orchestrator.trial import Trial

FORMAT = 1
PIECE = 1 << 16  # characters
LINE_END = re.compile(r".*\S(?=\n\S)", re.DOTALL)  # no token spans a cut here


class Tokens:
    """Example i is tokens iT to (i + 1)T, both included."""

    def __init__(self, tokens: numpy.ndarray, length: int) -> None:
        self.tokens, self.length = tokens, length

    def __len__(self) -> int:
        return max(len(self.tokens) - 1, 0) // self.length

    def batch(self, indices: Sequence[int]) -> Batch:
        rows = numpy.stack([self.tokens[index * self.length : (index + 1) * self.length + 1] for index in indices])
        window = torch.from_numpy(rows.astype(numpy.int64))
        return {"input_ids": window[:, :-1], "labels": window[:, 1:]}


@dataclass
class Corpus:
    key: str
    tokenizer: Path
    vocabulary: int
    end_of_text: int | None
    train: Tokens
    validation: Tokens


def _is_tokens(source: Source) -> bool:
    return tables.suffix(source.file or "") in TOKEN_FILES


def _pieces(source: Source, column: str) -> Iterator[tuple[str, bool]]:
    """Each with whether a document ends there. A text file is one document."""
    if not source.file or tables.suffix(source.file) in tables.SUFFIXES:
        yield from ((str(row[column]), True) for _, row in source.rows([column]) if row[column] is not None)
        return
    with tables.open_text(source.file) as file:
        held = ""
        while more := file.read(PIECE):
            held += more
            cut = found.end() if (found := LINE_END.match(held)) else len(held.rpartition(" ")[0].rstrip()) or len(held)
            yield held[:cut], False
            held = held[cut:]
        yield held, True


def _dtype(vocabulary: int) -> str:
    return "uint16" if vocabulary <= 2**16 else "uint32"


def _open_tokens(path: str | Path, vocabulary: int) -> numpy.ndarray:
    try:
        if str(path).lower().endswith(".npy"):
            return numpy.load(path, mmap_mode="r").reshape(-1)
        return numpy.memmap(path, _dtype(vocabulary), "r") if Path(path).stat().st_size else numpy.zeros(0, "uint16")
    except ValueError as error:
        raise TrialError(f"{path} is not a file of {_dtype(vocabulary)} tokens: {error}.") from None


def _characters(sources: list[Source], column: str, folder: Path) -> tuple[Callable[[str], Sequence[int]], int]:
    """Writes a tokenizer that transformers loads, and gives a quicker way to the same ids."""
    from tokenizers import Tokenizer, decoders, models

    seen: set[str] = set()
    for source in sources:
        for text, _ in _pieces(source, column):
            seen.update(text)
    alphabet = sorted(seen)
    tokenizer = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.Fuse()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    codes = numpy.array([ord(character) for character in alphabet])
    return lambda text: numpy.searchsorted(codes, numpy.frombuffer(text.encode("utf-32-le"), "<u4")), len(alphabet)


def _prepare(sources: dict[str, Source], column: str, tokenizer_folder: Path | None, folder: Path) -> None:
    sources = {split: source for split, source in sources.items() if source.exists()}
    end = None
    if tokenizer_folder is None:
        encode, size = _characters(list(sources.values()), column, folder / "tokenizer")
    else:
        shutil.copytree(tokenizer_folder, folder / "tokenizer")
        tokenizer = pretrained.open_tokenizer(tokenizer_folder)
        size, end = len(tokenizer), tokenizer.eos_token_id

        def encode(text: str) -> Sequence[int]:
            return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    highest = 0
    for split, source in sources.items():
        if _is_tokens(source):
            continue
        with open(folder / f"{split}.bin", "wb") as file:
            for text, ends in _pieces(source, column):
                tokens = numpy.append(encode(text), [end] if ends and end is not None else []).astype(_dtype(size))
                highest = max(highest, int(tokens.max(initial=0)))
                file.write(tokens.tobytes())
    facts = {"size": size, "end_of_text": end, "highest": highest, "splits": list(sources)}
    (folder / "facts.json").write_text(json.dumps(facts))


def _highest(path: str, vocabulary: int, folder: Path) -> None:
    count, highest = len(_open_tokens(path, vocabulary)), 0
    for start in range(0, count, 1 << 24):  # mapped anew each time, so that the pages do not pile up
        part = _open_tokens(path, vocabulary)[start : start + (1 << 24)]
        if part.dtype.kind not in "iu" or part.min() < 0:
            raise TrialError(f"{path} must hold whole numbers from 0 up.")
        highest = max(highest, int(part.max()))
    (folder / "highest").write_text(str(highest))


def load(config: Config, trial: Trial) -> Corpus:
    data, tokenizer, tokenizer_key = config.data, None, "char"
    if data.tokenizer != "char":
        origin = pretrained.ModelSource(trial, "data.tokenizer", data.tokenizer, data.tokenizer_revision)
        tokenizer, tokenizer_key = pretrained.tokenizer_folder(trial, origin, {})
    sources = {split: Source(data, split, trial) for split in ("train", "validation")}
    key = f"gpt-{digest([FORMAT, [source.identity for source in sources.values()], tokenizer_key, data.text], 32)}"
    folder = trial.shared(key, lambda target: _prepare(sources, data.text, tokenizer, target))
    facts = json.loads((folder / "facts.json").read_text())
    vocabulary, highest, tokens = config.model.vocab_size or facts["size"], facts["highest"], {}
    for split in facts["splits"]:
        if _is_tokens(sources[split]) and (path := sources[split].file):
            name = f"tokens-{digest([sources[split].identity, _dtype(vocabulary)], 32)}"
            checked = trial.shared(name, lambda target, path=path: _highest(path, vocabulary, target))  # type: ignore[misc]
            highest = max(highest, int((checked / "highest").read_text()))
            tokens[split] = _open_tokens(path, vocabulary)
        else:
            tokens[split] = _open_tokens(folder / f"{split}.bin", facts["size"])
    if highest >= vocabulary:
        raise TrialError(
            f"The data holds the token id {highest}, but the vocabulary has {vocabulary}. Raise model.vocab_size."
        )
    if "validation" not in tokens:
        cut = len(tokens["train"]) - round(len(tokens["train"]) * data.validation_fraction)
        tokens = {"train": tokens["train"][:cut], "validation": tokens["train"][cut:]}
    splits = {split: Tokens(part, config.length) for split, part in tokens.items()}
    for split, part in splits.items():
        if not len(part) and (split == "train" or config.train.eval_every != "never"):  # type: ignore[attr-defined]
            raise TrialError(
                f"The {split} data has {len(part.tokens):,} tokens, but one example needs {config.length + 1:,}. "
                "Lower data.sequence_length, or give more text."
            )
    return Corpus(key, folder / "tokenizer", vocabulary, facts["end_of_text"], **splits)
