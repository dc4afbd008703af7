"""Loads a trial's corpus as examples of equal length. The first trial that needs it has it tokenized."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.core.values import digest
from orchestrator.data import copies
from orchestrator.data.folds import Fold
from orchestrator.recipes.gpt import folds, overlap, spans, token_files, tokenizing
from orchestrator.recipes.gpt.config import Config, Data
from orchestrator.recipes.gpt.token_files import TokenFile
from orchestrator.recipes.gpt.windows import TokenWindows
from orchestrator.training import pretrained
from orchestrator.training.chunks import prepared_folder
from orchestrator.training.sections.data import FINGERPRINT
from orchestrator.training.splits import Source, held_out_fold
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
    files: dict[str, TokenFile]  # all the tokens that those two are taken from, by split


@dataclass
class TestText:
    """The tokens of `data.test`, without the documents that occur in the corpus."""

    windows: TokenWindows
    document_sizes: numpy.ndarray  # in tokens, of those that are left
    counts: overlap.Counts


def load(config: Config, trial: Trial) -> Corpus:
    """Return the trial's corpus, or raise TrialError if it does not suit the model."""
    data = config.data
    sources = {split: Source(data, split, trial) for split in ("train", "validation")}
    folder, key = _tokenized_folder(data, sources, trial)
    summary: tokenizing.Summary = json.loads((folder / tokenizing.SUMMARY_FILE).read_text())
    vocabulary = config.model.vocab_size or summary["size"]
    files = _open_token_files(folder, sources, vocabulary, trial)

    fold = held_out_fold(trial)
    if fold:
        train, validation = _hold_out_fold(config, files, key, fold, trial)
    else:
        train, validation = _hold_out_validation(config, files, key, sources, trial)
    if config.train.eval_every != "never":
        _require_an_example(validation, "validation", trial.folds)
    return Corpus(
        key=key,
        tokenizer=folder / "tokenizer",
        vocabulary=vocabulary,
        end_of_text=summary["end_of_text"],
        train=train,
        validation=validation,
        files=files,
    )


def _hold_out_fold(
    config: Config, files: dict[str, TokenFile], files_key: str, fold: Fold, trial: Trial
) -> tuple[TokenWindows, TokenWindows]:
    """Return the examples of the other folds, and those of this one. All folds share one entry of the cache."""
    key = f"folds-{digest([files_key, fold.folds, _token_types(files)], 32)}"
    folder = prepared_folder(trial, key, functools.partial(folds.write, files, fold.folds))
    trained, scored = folds.hold_out(folder, files, fold)
    train = TokenWindows(trained, config.sequence_length)
    _require_an_example(train, "train", fold.folds)
    return train, TokenWindows([scored], config.sequence_length)


def _hold_out_validation(
    config: Config, files: dict[str, TokenFile], files_key: str, sources: dict[str, Source], trial: Trial
) -> tuple[TokenWindows, TokenWindows]:
    """Return the training examples, and the validation examples without the documents that occur in those."""
    data = config.data
    whole = spans.whole_files(files)
    division = spans.hold_out_validation(whole, data.validation_fraction)
    trained = whole if data.train_on_validation else division.trained
    train = TokenWindows(spans.tokens_of(trained, files), config.sequence_length)
    _require_an_example(train, "train")
    [scored] = spans.tokens_of(division.scored, files)
    if config.train.eval_every != "never" and not data.train_on_validation and len(scored):
        counts, comparison = _compare(files, division, files_key, trial)
        if counts["copies"]:
            trial.warn(_describe_copies(counts, sources, has_validation="validation" in files))
            scored = overlap.open_kept(files, comparison)
    return train, TokenWindows([scored], config.sequence_length)


def load_test(config: Config, corpus: Corpus, trial: Trial) -> TestText:
    """Return the text of `data.test`, which is cached apart from the corpus. Raises TrialError if none is left."""
    source = Source(config.data, "test", trial)
    key = f"gpt-test-{digest([corpus.key, source.identity], 32)}-{tokenizing.FORMAT}"
    build = functools.partial(tokenizing.prepare_test, source, config.data, corpus.tokenizer)
    test_file = _open_token_files(prepared_folder(trial, key, build), {"test": source}, corpus.vocabulary, trial)

    files = corpus.files | test_file
    division = spans.Division(trained=spans.whole_files(corpus.files), scored=spans.whole_files(test_file))
    counts, comparison = _compare(files, division, key, trial)
    tokens = test_file["test"].open()
    if counts["copies"]:
        [warning] = copies.describe_test_overlap(counts["copies"], counts["documents"], source.table().name)
        trial.warn(warning)
        tokens = overlap.open_kept(files, comparison)
    windows = TokenWindows([tokens], config.sequence_length)
    _require_an_example(windows, "test")
    sizes = numpy.fromfile(comparison / overlap.SIZES_FILE, token_files.END_TYPE)
    return TestText(windows=windows, document_sizes=sizes, counts=counts)


def _open_token_files(folder: Path, sources: dict[str, Source], vocabulary: int, trial: Trial) -> dict[str, TokenFile]:
    """Return the tokens of a prepared folder's splits. Raises TrialError if the model's vocabulary lacks any."""
    summary: tokenizing.Summary = json.loads((folder / tokenizing.SUMMARY_FILE).read_text())
    for message in summary.get("warnings", ()):
        trial.warn(message)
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
    return files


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


def _compare(
    files: dict[str, TokenFile], division: spans.Division, files_key: str, trial: Trial
) -> tuple[overlap.Counts, Path]:
    """Return how many scored documents also occur in training, and the folder that `overlap.compare` has filled."""
    key = f"scored-{digest([files_key, division, _token_types(files)], 32)}"
    folder = prepared_folder(trial, key, functools.partial(overlap.compare, files, division))
    return json.loads((folder / overlap.COUNTS_FILE).read_text()), folder


def _token_types(files: dict[str, TokenFile]) -> list[str]:
    return [token_files.token_dtype(file.vocabulary) for file in files.values()]


def _describe_copies(counts: overlap.Counts, sources: dict[str, Source], has_validation: bool) -> str:
    """Return the warning about validation documents with a copy in training. Raise TrialError if all have one."""
    if has_validation:
        [warning] = copies.describe_overlap(counts["copies"], counts["documents"], sources["validation"].table().name)
        return warning
    finding = (
        f"{counts['copies']:,} of {counts['documents']:,} rows that are held out at the end of "
        f"{sources['train'].table().name} also occur in the part that is trained on"
    )
    if counts["copies"] == counts["documents"]:
        raise TrialError(f"{finding}, so none is left to score. Remove the copies, or give data.validation other rows.")
    return f"{finding}. They are left out of the score."


def _require_an_example(windows: TokenWindows, split: str, fold_count: int | None = None) -> None:
    """Raise TrialError if a split has too few tokens for even one example."""
    if len(windows) == 0:
        or_folds = f" or folds, which is {fold_count}" if fold_count else ""
        raise TrialError(
            f"The {split} data has {windows.token_count:,} tokens, but one example needs {windows.length + 1:,}. "
            f"Lower data.sequence_length{or_folds}, or give more text."
        )
