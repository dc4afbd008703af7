"""Loads a trial's corpus as examples of equal length. The first trial that needs it has it tokenized."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.core.values import digest
from orchestrator.data import copies
from orchestrator.recipes.gpt import overlap, token_files, tokenizing
from orchestrator.recipes.gpt.config import Config, Data
from orchestrator.recipes.gpt.token_files import TokenFile
from orchestrator.recipes.gpt.windows import TokenWindows
from orchestrator.training import pretrained
from orchestrator.training.chunks import prepared_folder
from orchestrator.training.sections.data import FINGERPRINT
from orchestrator.training.splits import Source
from orchestrator.trial.trial import Trial


@dataclass
class Corpus:
    """A trial's tokenized data."""

    key: str  # names the text and its tokenizer. Checkpoints know their data by it
    tokenizer: Path  # the folder that holds the tokenizer's files
    vocabulary: int  # the model's, which may be larger than the tokenizer's
    end_of_text: int | None
    train: TokenWindows
    validation: TokenWindows


def load(config: Config, trial: Trial) -> Corpus:
    """Return the trial's corpus, or raise TrialError if it does not suit the model."""
    sources = {split: Source(config.data, split, trial) for split in ("train", "validation")}
    folder, key = _tokenized_folder(config.data, sources, trial)
    summary: tokenizing.Summary = json.loads((folder / tokenizing.SUMMARY_FILE).read_text())
    for message in summary.get("warnings", ()):
        trial.warn(message)

    vocabulary = config.model.vocab_size or summary["size"]
    highest_id = summary["highest"]
    files: dict[str, TokenFile] = {}
    for split in summary["splits"]:
        if token_files.has_token_files(sources[split]):
            files[split], highest_in_split = _given_tokens(sources[split], vocabulary, summary["end_of_text"], trial)
            highest_id = max(highest_id, highest_in_split)
        else:
            files[split] = TokenFile(
                path=folder / f"{split}.bin",
                vocabulary=summary["size"],
                end_of_text=summary["end_of_text"],
                ends_path=folder / f"{split}.ends",
            )
    if highest_id >= vocabulary:
        raise TrialError(
            f"The data holds the token id {highest_id}, but the vocabulary has {vocabulary}. Raise model.vocab_size."
        )
    tokens = {split: file.open() for split, file in files.items()}
    all_stretches = list(tokens.values())
    if "validation" not in tokens:
        tokens = _hold_out_end(tokens["train"], config.data.validation_fraction)

    trains_on_all = config.data.train_on_validation
    train = TokenWindows(all_stretches if trains_on_all else [tokens["train"]], config.sequence_length)
    validation = TokenWindows([tokens["validation"]], config.sequence_length)
    _require_an_example(train, "train")
    if config.train.eval_every != "never":
        kept_tokens = (
            None if trains_on_all else _validation_without_copies(files, sources, train.token_count, key, trial)
        )
        if kept_tokens is not None:
            validation = TokenWindows([kept_tokens], config.sequence_length)
        _require_an_example(validation, "validation")
    return Corpus(
        key=key,
        tokenizer=folder / "tokenizer",
        vocabulary=vocabulary,
        end_of_text=summary["end_of_text"],
        train=train,
        validation=validation,
    )


def prepare(config: Config, trial: Trial) -> None:
    """Fill the store's cache with the trial's corpus."""
    load(config, trial)


def _tokenized_folder(data: Data, sources: dict[str, Source], trial: Trial) -> tuple[Path, str]:
    """Return the store's folder with the tokenized text, which is built if need be, and the corpus's key."""
    tokenizer_folder = None
    tokenizer_key = "char"
    if data.tokenizer != "char":
        tokenizer_source = pretrained.ModelSource(trial, "data.tokenizer", data.tokenizer, data.tokenizer_revision)
        tokenizer_folder, tokenizer_key = pretrained.tokenizer_folder(trial, tokenizer_source, {})
    identity = [FINGERPRINT, [source.identity for source in sources.values()], tokenizer_key, data.text]
    if data.skip_invalid:
        identity.append("skip")
    key = f"gpt-{digest(identity, 32)}"
    build = functools.partial(tokenizing.prepare, sources, data.text, data.skip_invalid, tokenizer_folder)
    return prepared_folder(trial, f"{key}-{tokenizing.FORMAT}", build), key


def _given_tokens(source: Source, vocabulary: int, end_of_text: int | None, trial: Trial) -> tuple[TokenFile, int]:
    """Return the tokens of a split that the user gave as token files, and their highest id.

    Only the first trial checks the files and joins several into one. The store keeps the result for later trials.
    """
    key = f"tokens-{digest([source.identity, token_files.token_dtype(vocabulary)], 32)}-{tokenizing.FORMAT}"
    folder = prepared_folder(trial, key, functools.partial(token_files.check_and_join, source.files, vocabulary))
    highest_id = int((folder / token_files.HIGHEST_ID_FILE).read_text())
    path = folder / token_files.JOINED_FILE if len(source.files) > 1 else Path(source.files[0])
    ends_path = folder / token_files.ENDS_FILE
    return TokenFile(path=path, vocabulary=vocabulary, end_of_text=end_of_text, ends_path=ends_path), highest_id


def _validation_without_copies(
    files: dict[str, TokenFile], sources: dict[str, Source], train_tokens: int, corpus_key: str, trial: Trial
) -> numpy.ndarray | None:
    """Return the validation tokens without the documents that occur in training, or None if there are no such.

    Raises TrialError if none would be left.
    """
    is_given = "validation" in files
    if is_given:
        compare = functools.partial(overlap.compare_splits, files["train"], files["validation"])
    else:
        compare = functools.partial(overlap.compare_with_end, files["train"], train_tokens)
    types = [token_files.token_dtype(file.vocabulary) for file in files.values()]
    folder = prepared_folder(trial, f"scored-{digest([corpus_key, train_tokens, types], 32)}", compare)
    counts: overlap.Counts = json.loads((folder / overlap.COUNTS_FILE).read_text())
    if not counts["copies"]:
        return None
    if is_given:
        [warning] = copies.describe_overlap(counts["copies"], counts["documents"], sources["validation"].table().name)
    else:
        warning = _describe_held_out_copies(counts, sources["train"].table().name)
    trial.warn(warning)
    return token_files.open_tokens(folder / overlap.KEPT_FILE, files["validation" if is_given else "train"].vocabulary)


def _describe_held_out_copies(counts: overlap.Counts, table_name: str) -> str:
    """Return the warning about held-out documents with a copy in training. Raise TrialError if all have one."""
    finding = (
        f"{counts['copies']:,} of {counts['documents']:,} rows that are held out at the end of {table_name} "
        "also occur in the part that is trained on"
    )
    if counts["copies"] == counts["documents"]:
        raise TrialError(f"{finding}, so none is left to score. Remove the copies, or give data.validation other rows.")
    return f"{finding}. They are left out of the score."


def _hold_out_end(tokens: numpy.ndarray, validation_fraction: float) -> dict[str, numpy.ndarray]:
    """Split tokens into a `train` part, and a `validation` part at their end."""
    cut = len(tokens) - round(len(tokens) * validation_fraction)
    return {"train": tokens[:cut], "validation": tokens[cut:]}


def _require_an_example(windows: TokenWindows, split: str) -> None:
    """Raise TrialError if a split has too few tokens for even one example."""
    if len(windows) == 0:
        raise TrialError(
            f"The {split} data has {windows.token_count:,} tokens, but one example needs {windows.length + 1:,}. "
            "Lower data.sequence_length, or give more text."
        )
