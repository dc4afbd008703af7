"""Settles all that a trial needs before its model is built: the tokenizer, the length, the head and the data."""

import copy
import functools
from pathlib import Path

import torch.distributed.checkpoint as dcp
from transformers import AutoConfig, PretrainedConfig, PreTrainedTokenizerBase

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import TrialError
from orchestrator.core.values import digest
from orchestrator.recipes.classify import data, lower_casing, saved
from orchestrator.recipes.classify.config import FALLBACK_MAX_LENGTH, Config
from orchestrator.training import chunks, pretrained, starting_point
from orchestrator.training.checkpoints.files import MODEL_PREFIX
from orchestrator.training.sections.data import FINGERPRINT
from orchestrator.training.splits import Source, held_out_fold
from orchestrator.trial.trial import Trial

DIGEST_LENGTH = 32
# The `data` keys that change the prepared data, besides those of the tables, the tokenizer and the length.
FINGERPRINT_KEYS = {
    *("text", "text_pair", "label", "labels", "task", "unlabelled"),
    *("skip_invalid", "validation_fraction", "sample", "split_seed", "train_on_validation"),
}


class Preparation:
    """A trial's tokenizer and prepared data. Making one needs no device and no weights, and fills the shared cache.

    Attributes:
        architecture: The trial's own copy of the model's transformers config, with `model.overrides` applied.
        load_folder: What `train.load.path` holds, if anything is loaded from there.
        head: The trained head that the trial starts from. `data.Facts` says whether it is kept.
        fingerprint: The digest by which a checkpoint knows its data. Only the spec's own keys go into it.
        folder: The entry of the shared cache that holds the data.
    """

    def __init__(self, config: Config, trial: Trial, follows_saved: bool = True) -> None:
        """Prepare the data unless the cache has it. Without `follows_saved`, only the spec and the data count."""
        self._config = config
        self._trial = trial
        model = config.model
        self.source = self._model_source(saved.NAME_KEY, model.name, model.revision)
        self.load_folder = config.train.load.folder() if follows_saved else None
        self.architecture = self._load_architecture()
        self.sources = {split: Source(config.data, split, trial) for split in data.SPLITS}

        self._use_tokenizer(self._tokenizer_source())
        self.max_length = self._resolve_max_length()
        identities = [source.identity for source in self.sources.values()]
        key_values = config.data.shaping(FINGERPRINT_KEYS, ["task", "unlabelled", "train_on_validation"])
        self._data_digest = digest(
            [FINGERPRINT, identities, self._tokenizer_key, self.max_length, key_values], DIGEST_LENGTH
        )
        self.fold = held_out_fold(trial)
        self.fingerprint = digest([self._data_digest, *self.fold], DIGEST_LENGTH) if self.fold else self._data_digest
        if self.load_folder:
            self._follow_saved_inputs(self.load_folder)
        if self.tokenizer.pad_token_id is None:
            raise TrialError(f"{model.name} has no pad token. Name one in data.tokenizer_kwargs.pad_token.")
        self.architecture.pad_token_id = self.tokenizer.pad_token_id
        self.head = self._find_head() if follows_saved else None
        self.folder = self._prepare_data()

    @property
    def tokenizer_digest(self) -> str:
        """A digest of the vocabulary and of whether capitals are kept, which is the same wherever the files lie."""

        def compute() -> str:
            return digest([sorted(self.tokenizer.get_vocab().items()), self.tokenizer.tokenize("The Café")])

        return self._trial.cached(("digest", self._tokenizer_key), compute)

    def _model_source(self, key: str, name: str, revision: str = "main") -> pretrained.ModelSource:
        return pretrained.ModelSource(self._trial, key, name, revision, self._config.model.trust_remote_code)

    def _tokenizer_source(self) -> pretrained.ModelSource:
        """Return where the spec says that the tokenizer comes from: `data.tokenizer`, or else the model."""
        options = self._config.data
        if not options.tokenizer:
            return self.source
        return self._model_source("data.tokenizer", options.tokenizer, options.tokenizer_revision)

    def _use_tokenizer(self, source: pretrained.ModelSource) -> None:
        folder, key = pretrained.tokenizer_folder(self._trial, source, self._config.data.tokenizer_kwargs)
        open_tokenizer = functools.partial(pretrained.open_tokenizer, folder, self._config.model.trust_remote_code)
        self.tokenizer_folder = folder
        self.tokenizer: PreTrainedTokenizerBase = self._trial.cached(key, open_tokenizer)
        self._tokenizer_key = key

    def _original_architecture(self) -> PretrainedConfig:
        return self._trial.cached(("config", self.source.identity), lambda: self.source.load(AutoConfig))

    def _load_architecture(self) -> PretrainedConfig:
        architecture = copy.deepcopy(self._original_architecture())
        for name, value in self._config.model.overrides.items():
            if not hasattr(architecture, name):
                suggestion = did_you_mean(name, architecture.to_dict())
                raise TrialError(f"model.overrides.{name} is not in the model's config.{suggestion}")
            setattr(architecture, name, value)
        return architecture

    def _resolve_max_length(self) -> int:
        """Return `data.max_length`, or else the most tokens that both the model and the tokenizer take."""
        max_positions = getattr(self.architecture, "max_position_embeddings", None) or FALLBACK_MAX_LENGTH
        model_limit = min(self.tokenizer.model_max_length, max_positions)
        requested = self._config.data.max_length
        if requested is None:
            return int(model_limit)
        if requested > model_limit:
            message = f"data.max_length is {requested}, but the model takes at most {model_limit} tokens."
            if requested <= max_positions:
                message += (
                    " That is the limit which its tokenizer was saved with. "
                    f"To lift it, set `data.tokenizer_kwargs.model_max_length: {requested}`."
                )
            raise TrialError(message)
        return requested

    def _follow_saved_inputs(self, folder: Path) -> None:
        """Take the length and the tokenizer of `train.load.path`, unless the spec sets its own.

        Raises TrialError if the loaded weights would be run in another way than they were saved with.
        """
        options = self._config.data
        inputs = saved.inputs_to_load(folder)
        for name, value in inputs.behaviour.items():
            own_value = getattr(self.architecture, name, value)
            if own_value != value:
                raise TrialError(
                    f"{saved.LOAD_KEY} was saved with {value!r} as its {name}, but the model has {own_value!r}. "
                    f"Check model.name, or set `model.overrides.{name}: {value}`."
                )
        if options.max_length is None and inputs.max_length:
            self.max_length = int(min(self.max_length, inputs.max_length))
        if options.tokenizer:
            return
        if inputs.has_tokenizer:
            self._use_tokenizer(self._model_source(saved.LOAD_KEY, str(folder)))
            return
        if inputs.tokenizer_digest:
            has_other_tokenizer = inputs.tokenizer_digest != self.tokenizer_digest
        else:
            has_other_tokenizer = bool(inputs.tokenizer_keys) and not options.tokenizer_kwargs
        if has_other_tokenizer:
            its_keys = "".join(f" It had data.{name}: {value}." for name, value in inputs.tokenizer_keys.items())
            raise TrialError(
                f"{saved.LOAD_KEY} was trained with another tokenizer. "
                f"Give that one with data.tokenizer and data.tokenizer_kwargs.{its_keys}"
            )

    def _find_head(self) -> saved.SavedHead | None:
        """Return the trained head under `train.load.path`, or else the one under `model.name`."""
        config = self._config
        if self.load_folder:
            return saved.head_to_load(self.load_folder, config) or self._unnamed_head(self.load_folder)
        if not saved.uses_head_of_model(config):
            return None
        if Path(config.model.name).is_absolute():
            return saved.head_in_export(Path(config.model.name), saved.NAME_KEY, config)
        return saved.head_in_config(self._original_architecture().to_dict(), None, saved.NAME_KEY, config)

    def _unnamed_head(self, folder: Path) -> saved.SavedHead | None:
        """Return the head of a checkpoint that does not record its classes, or None if this data gave it its order."""
        if not starting_point.is_checkpoint(folder) or starting_point.read_manifest(folder)["data"] == self.fingerprint:
            return None
        stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        sizes = [tensor.size[0] for key, tensor in stored.items() if saved.HEAD_TENSOR.match(key, len(MODEL_PREFIX))]
        if not sizes:
            return None
        classes = saved.generic_classes(min(sizes))  # a head's other layers are as wide as the encoder
        return saved.SavedHead(key=saved.LOAD_KEY, classes=classes, task=None, is_required=True)

    def prepare_test(self) -> Path:
        """Return the entry of the shared cache that holds the test rows, which is built if need be."""
        source = Source(self._config.data, "test", self._trial)
        build = functools.partial(data.prepare_test, self._inputs(), source)
        return chunks.prepared_folder(self._trial, self._entry_key("test", source.identity), build)

    def _inputs(self) -> data.Inputs:
        return data.Inputs(
            sources=self.sources,
            data=self._config.data,
            head=self.head,
            tokenizer_folder=self.tokenizer_folder,
            max_length=self.max_length,
            trust_remote_code=self._config.model.trust_remote_code,
        )

    def _entry_key(self, *details: object) -> str:
        """Return the key in the shared cache of what is built from `_inputs` and from these further values."""
        options = self._config.data
        # The last two keys change no example, but a warning or a refusal depends on them.
        contents = [self._tokenizer_key, self.max_length, self.head, options.unlabelled, options.ignore_columns]
        return f"classify-{data.FORMAT}-{digest([self._data_digest, contents, *details], DIGEST_LENGTH)}"

    def _prepare_data(self) -> Path:
        folds = self._trial.folds
        key = self._entry_key("folds", folds) if folds else self._entry_key()
        folder = chunks.prepared_folder(self._trial, key, functools.partial(data.prepare, self._inputs(), folds))
        keeps_capitals = functools.partial(lower_casing.keeps_unknown_capitals, self.tokenizer)
        if self._trial.cached(("keeps capitals", self._tokenizer_key), keeps_capitals):
            self._trial.warn(lower_casing.WARNING)
        return folder
