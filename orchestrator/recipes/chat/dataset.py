"""Opens a trial's tokenizer and its prepared data. This needs neither a device nor the model's weights."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from orchestrator.core.errors import TrialError
from orchestrator.core.values import digest
from orchestrator.recipes.chat import base, prepared, splits, starting_model, templates
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.chat.sections import TOKENIZER_OPTIONS, Data, EosAfter
from orchestrator.training import pretrained
from orchestrator.training.chunks import ChunkRunner, prepared_folder
from orchestrator.training.sections.data import FINGERPRINT
from orchestrator.training.splits import Source, held_out_fold
from orchestrator.trial.trial import Trial

FINGERPRINT_LENGTH = 32
FINGERPRINT_MAX_LENGTH = 512  # stands for an unset `data.max_length` in the fingerprints that checkpoints hold


class Dataset:
    """A trial's conversations as tokens, with all that decides them.

    Attributes:
        config: The trial's keys, with those that the weights it starts from have settled.
        model_limit: The most tokens that the model takes, or None if its config names no limit.
        fingerprint: The digest by which a checkpoint knows its data.
    """

    def __init__(self, config: Config, trial: Trial) -> None:
        """Open the model's config and tokenizer, and prepare the data unless the shared cache already has it."""
        self._trial = trial
        written_data = config.data
        config, self._ignored_keys = config.reset_inactive_multi_turn_keys()
        self.start = starting_model.find(config, trial)
        self.config = self.start.config
        data = self.config.data
        self.architecture = base.load_architecture(self.config, self.start.base, trial)
        self.model_limit = model_limit(self.architecture)
        if self.model_limit and data.max_length and data.max_length > self.model_limit:
            raise TrialError(
                f"data.max_length is {data.max_length}, but the model takes at most {self.model_limit} tokens."
            )

        tokenizer_options = TOKENIZER_OPTIONS | data.tokenizer_kwargs
        tokenizer_folder, tokenizer_key = pretrained.tokenizer_folder(trial, self.start.tokenizer, tokenizer_options)
        self.template = templates.build(self._open_tokenizer(tokenizer_folder, tokenizer_key), data)
        sources = {name: Source(data, name, trial) for name in splits.NAMES}
        self._data_digest = _fingerprint(written_data, list(sources.values()), tokenizer_key)
        fold = held_out_fold(trial)
        self.fingerprint = digest([self._data_digest, *fold], FINGERPRINT_LENGTH) if fold else self._data_digest
        self._inputs = prepared.Inputs(
            sources=sources,
            data=data,
            tokenizer_folder=tokenizer_folder,
            trust_remote_code=config.model.trust_remote_code,
            model_limit=self.model_limit,
        )
        build = functools.partial(prepared.prepare, self._inputs, fold)
        self._folder = self._entry([self.fingerprint, data.max_length, self.model_limit], build)
        self.train = prepared.Prepared(self._folder, "train")
        self.validation = prepared.Prepared(self._folder, "validation")

    def prepare_test(self) -> Path:
        """Return the entry of the shared cache that holds the test rows, which is built if need be."""
        source = Source(self.config.data, "test", self._trial)
        build = functools.partial(prepared.prepare_test, self._inputs, source)
        return self._entry([self._data_digest, "test", source.identity, self.model_limit], build)

    def _entry(self, contents: list[object], build: Callable[[ChunkRunner, Path], None]) -> Path:
        return prepared_folder(self._trial, f"chat-{prepared.FORMAT}-{digest(contents, FINGERPRINT_LENGTH)}", build)

    def _open_tokenizer(self, folder: Path, tokenizer_key: str) -> PreTrainedTokenizerBase:
        """Return the tokenizer with its pad and marker tokens, from the worker's cache if an earlier trial used it."""
        data = self.config.data

        def open_tokenizer() -> PreTrainedTokenizerBase:
            tokenizer = pretrained.open_tokenizer(folder, self.config.model.trust_remote_code)
            return templates.configure_tokenizer(tokenizer, data)

        added_tokens = (data.template, *data.markers) if data.add_marker_tokens else ()
        return self._trial.cached(("chat", tokenizer_key, added_tokens), open_tokenizer)

    def report(self) -> None:
        """Pass on the warnings about the data, and log how many examples there are."""
        for message in prepared.warnings(self._folder):
            self._trial.warn(message)
        self._warn_of_keys_without_effect()
        self._report_example_counts()

    def _warn_of_keys_without_effect(self) -> None:
        """Warn of keys that turn out to have no effect, now that the data and the template are known."""
        data = self.config.data
        has_undeclared_turns = self.train.has_turns and not data.has_turns and not data.system
        if self._ignored_keys and has_undeclared_turns:
            keys = ", ".join(self._ignored_keys)
            self._trial.warn(f"Lists of messages outside data.messages are not affected by {keys}.")
        auto_chose_model_template = data.template == "auto" and isinstance(self.template, templates.ModelTemplate)
        sets_marker_options = data.add_marker_tokens or data.eos_after.model_dump() != EosAfter().model_dump()
        if auto_chose_model_template and sets_marker_options:
            self._trial.warn(
                "data.add_marker_tokens and data.eos_after have no effect under the model's chat template. "
                + templates.USE_MARKERS
            )

    def warn_of_cuts(self, name: str, split: prepared.Prepared) -> None:
        """Warn if any examples of a split have lost tokens to the limit on their length."""
        if split.cut:
            limit = "the model's limit" if split.max_length == self.model_limit else "data.max_length"
            self._trial.warn(
                f"{split.cut:,} of {len(split):,} {name} examples were cut to {limit}, {split.max_length}."
            )

    def _report_example_counts(self) -> None:
        """Log how many examples each split has, and how many were cut or skipped. Warn if any were cut."""
        counts: dict[str, int] = {}
        for name, split in {"train": self.train, "validation": self.validation}.items():
            counts[f"data/{name}_examples"] = len(split)
            counts[f"data/{name}_cut"] = split.cut
            if self.config.data.skip_invalid:
                counts[f"data/{name}_skipped"] = split.skipped
            self.warn_of_cuts(name, split)
        if not self._trial.context.resume.parent:  # a trial that continues another inherits its logs
            self._trial.log(counts, step=0)


def model_limit(architecture: PretrainedConfig) -> int | None:
    """Return the most tokens that a model takes, or None if its config names no limit."""
    text_config = architecture.get_text_config()
    return getattr(text_config, "max_position_embeddings", None) or getattr(text_config, "max_seq_len", None)


def _fingerprint(data: Data, sources: Sequence[Source], tokenizer_key: str) -> str:
    """Return a hash of the tables, the tokenizer and the `data` keys."""
    deciding_keys = type(data).model_fields.keys() - prepared.KEYS_OUTSIDE_FINGERPRINT
    key_values = data.shaping(deciding_keys, ("history", "text", "ignore_columns"))
    key_values["max_length"] = data.max_length or FINGERPRINT_MAX_LENGTH
    identities = [source.identity for source in sources]
    return digest([FINGERPRINT, identities, tokenizer_key, key_values], FINGERPRINT_LENGTH)


def prepare(config: Config, trial: Trial) -> None:
    """Fill the store's cache with a trial's data."""
    Dataset(config, trial)
