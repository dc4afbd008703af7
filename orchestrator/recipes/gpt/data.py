"""Text to flat token files, in pieces, so that memory does not grow with the text."""

import functools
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
from orchestrator.data import streams, tables
from orchestrator.data.faults import Faults
from orchestrator.recipes.gpt.config import TOKEN_FILES, Config
from orchestrator.training import pretrained
from orchestrator.training.splits import Source
from orchestrator.training.task import Batch
from orchestrator.trial.trial import Trial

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
    kinds = {streams.suffix(file) in TOKEN_FILES for file in source.files}
    if len(kinds) > 1:
        raise TrialError(f"{source.table().name}: a split holds either token files or text, not both.")
    return True in kinds


def _pieces(source: Source, column: str, faults: Faults) -> Iterator[tuple[str, bool]]:
    """Each with whether a document ends there. A text file is one document."""
    if not source.files:
        yield from ((text, True) for text in tables.texts(source.table(), column, faults))
        return
    for path in tables.Files(source.files).parts:
        if streams.suffix(path) in tables.SUFFIXES:
            yield from ((text, True) for text in tables.texts(tables.Files(path), column, faults))
        else:
            yield from _pieces_of_text(path)


def _pieces_of_text(path: str) -> Iterator[tuple[str, bool]]:
    with streams.open_text(path) as file:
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
    if streams.codec(str(path)):
        raise TrialError(f"{path} is compressed, but token files are mapped into memory. Unpack it.")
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
        for text, _ in _pieces(source, column, Faults()):  # the next reading tells of its faults
            seen.update(text)
    alphabet = sorted(seen)
    tokenizer = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.Fuse()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    codes = numpy.array([ord(character) for character in alphabet])
    return lambda text: numpy.searchsorted(codes, numpy.frombuffer(text.encode("utf-32-le"), "<u4")), len(alphabet)


def _prepare(sources: dict[str, Source], column: str, skip: bool, tokenizer_folder: Path | None, folder: Path) -> None:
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

    highest, faults = 0, Faults(skip)
    for split, source in sources.items():
        if _is_tokens(source):
            continue
        with open(folder / f"{split}.bin", "wb") as file:
            for text, ends in _pieces(source, column, faults):
                tokens = numpy.append(encode(text), [end] if ends and end is not None else []).astype(_dtype(size))
                highest = max(highest, int(tokens.max(initial=0)))
                file.write(tokens.tobytes())
    facts = {"size": size, "end_of_text": end, "highest": highest, "splits": list(sources), "warnings": faults.settle()}
    (folder / "facts.json").write_text(json.dumps(facts))


def _check_tokens(files: list[str], vocabulary: int, folder: Path) -> None:
    """Notes the highest id. Several files are joined, since an example may span two."""
    highest = 0
    for path in files:
        for start in range(0, len(_open_tokens(path, vocabulary)), 1 << 24):
            part = _open_tokens(path, vocabulary)[start : start + (1 << 24)]  # mapped anew, so that no pages pile up
            if part.dtype.kind not in "iu" or part.min() < 0:
                raise TrialError(f"{path} must hold whole numbers from 0 up.")
            highest = max(highest, int(part.max()))
            if files[1:]:
                with open(folder / "joined.bin", "ab") as joined:
                    part.astype(_dtype(vocabulary)).tofile(joined)
    (folder / "highest").write_text(str(highest))


def load(config: Config, trial: Trial) -> Corpus:
    data, tokenizer, tokenizer_key = config.data, None, "char"
    if data.tokenizer != "char":
        origin = pretrained.ModelSource(trial, "data.tokenizer", data.tokenizer, data.tokenizer_revision)
        tokenizer, tokenizer_key = pretrained.tokenizer_folder(trial, origin, {})
    sources = {split: Source(data, split, trial) for split in ("train", "validation")}
    shaping = [FORMAT, [source.identity for source in sources.values()], tokenizer_key, data.text]
    key = f"gpt-{digest(shaping + ['skip'] * data.skip_invalid, 32)}"
    folder = trial.shared(key, lambda target: _prepare(sources, data.text, data.skip_invalid, tokenizer, target))
    facts = json.loads((folder / "facts.json").read_text())
    for message in facts.get("warnings", ()):
        trial.warn(message)
    vocabulary, highest, tokens = config.model.vocab_size or facts["size"], facts["highest"], {}
    for split in facts["splits"]:
        if _is_tokens(sources[split]):
            files = sources[split].files
            name = f"tokens-{digest([sources[split].identity, _dtype(vocabulary)], 32)}"
            checked = trial.shared(name, functools.partial(_check_tokens, files, vocabulary))
            highest = max(highest, int((checked / "highest").read_text()))
            tokens[split] = _open_tokens(checked / "joined.bin" if files[1:] else files[0], vocabulary)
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
