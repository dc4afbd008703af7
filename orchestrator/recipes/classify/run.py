"""Runs one `classify` trial: prepares its data, builds its model, and hands both to the trainer."""

import copy
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from orchestrator.core.errors import TrialError
from orchestrator.core.values import canonical_json
from orchestrator.recipes.classify import data, layers, packing, saved, scores
from orchestrator.recipes.classify.config import PROBLEM_TYPES, Config
from orchestrator.recipes.classify.preparation import Preparation
from orchestrator.training import base_models, devices, pretrained, starting_point
from orchestrator.training.examples import Batch
from orchestrator.training.layers import Layered
from orchestrator.training.padding import Layout
from orchestrator.training.protocols import EvaluationContext
from orchestrator.training.task import Task
from orchestrator.training.trainer import train
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.trial import Trial

MAX_CLASSES_DRAWN = 200  # in a confusion matrix
DEFAULT_INITIALIZER_RANGE = 0.02


class Classification(Task):
    """The task of fine-tuning an encoder, under its trained head or a new one, to predict classes or a number."""

    examples: data.Labelled

    def __init__(self, config: Config, trial: Trial) -> None:
        """Open the model's config and tokenizer, and prepare the data unless the shared cache already has it."""
        self.config = config
        self.trial = trial
        self._follows_saved = _follows_saved(trial.checkpoint)
        prepared = Preparation(config, trial, self._follows_saved)
        self.prepared = prepared
        self.source = prepared.source
        self.tokenizer = prepared.tokenizer
        self.architecture = prepared.architecture
        self.max_length = prepared.max_length
        self.fingerprint = prepared.fingerprint
        data_folder = prepared.folder

        layout = self._choose_layout()
        self.layout = layout
        self.examples, self.validation = data.open_splits(data_folder, prepared.fold, self.tokenizer, layout)
        self.mean_tokens = float(self.examples.lengths.mean())
        facts = data.read_facts(data_folder)
        self._report_data_facts(facts)
        self.kind = facts.task
        self.classes = facts.classes
        # `train.load.path` brings its own head, which the trainer loads over a new one.
        self._keeps_head_of_model = facts.keeps_head and not prepared.load_folder
        self.architecture.problem_type = PROBLEM_TYPES[self.kind]
        self.architecture.id2label = dict(enumerate(self.classes))
        self.architecture.label2id = {name: index for index, name in enumerate(self.classes)}

    def _choose_layout(self) -> Layout:
        """Decide whether examples may be packed into shared rows, and which widths a batch may have."""
        config = self.config
        architecture = self.architecture
        can_pack = (
            pretrained.is_stock(architecture, config.model, packing.SEPARABLE)
            and architecture.num_hidden_layers > 0
            and not getattr(architecture, "is_decoder", False)
            and architecture._attn_implementation in (None, "sdpa", "eager")
        )
        fixed_widths = [self.max_length] if config.data.padding == "max_length" else []
        device = devices.of(self.trial.device)
        return Layout.choose(architecture, can_pack, self.max_length, fixed_widths, config.train, device)

    def _report_data_facts(self, facts: data.Facts) -> None:
        """Pass on the warnings about the data, and log how many rows were skipped if any could be."""
        shown_by_plan = all(source.is_planned for source in self.prepared.sources.values())
        overlap_warnings = [] if shown_by_plan else facts.overlap_warnings
        for message in [*facts.warnings, *overlap_warnings]:
            self.trial.warn(message)
        may_have_skipped = self.config.data.skip_invalid or any(facts.skipped.values())
        inherits_logs = bool(self.trial.context.resume.parent)  # from the trial that this one continues
        if may_have_skipped and not inherits_logs:
            self.trial.log({f"data/{split}_skipped": count for split, count in facts.skipped.items()}, step=0)

    def _load_pretrained(self) -> PreTrainedModel:
        """Load the model. List the weights that it lacks as `missing_names`, and its head as `head_names`."""
        model, loading_info = self.source.model(
            AutoModelForSequenceClassification,
            self.architecture,
            self.config.train.sharded,
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
        )
        encoder_prefix = f"{model.base_model_prefix}."
        for name, *_shapes in loading_info["mismatched_keys"]:
            if name.startswith(encoder_prefix):
                raise TrialError(f"model.overrides changes the shape of {name}. Set model.pretrained to false.")
        names = {name for name, _ in model.named_parameters()}
        mismatched_names = {name for name, *_shapes in loading_info["mismatched_keys"]}
        model.missing_names = names & {*loading_info["missing_keys"], *mismatched_names}
        model.head_names = {name for name in names if not name.startswith(encoder_prefix)}
        return model

    def _new_parameter_names(self, model: PreTrainedModel) -> set[str]:
        """Return the names of the weights to draw. Raises TrialError if the model lacks some that should be trained."""
        new_names: set[str] = model.missing_names | (set() if self._keeps_head_of_model else model.head_names)
        if self.prepared.load_folder or self.trial.checkpoint:  # all weights are about to be replaced
            return new_names
        # A pooler only feeds the head, and models that were pretrained without one are common.
        top_names = {name for name in model.missing_names if name in model.head_names or ".pooler." in name}
        if self._keeps_head_of_model and top_names:
            raise TrialError(
                f"model.name has a trained head, but no {min(top_names)} that fits its config. "
                "For a new head, set `model.head: new`."
            )
        encoder_names = model.missing_names - top_names
        if encoder_names:
            finding = f"model.name lacks {len(encoder_names):,} of the encoder's tensors, such as {min(encoder_names)}."
            may_add_weights = any("drop" not in name for name in self.config.model.overrides)
            if not may_add_weights:
                raise TrialError(
                    f"{finding} Check that its config goes with its weights, or set model.pretrained to false."
                )
            self.trial.warn(f"{finding} They are drawn at random, as model.overrides seems to add them.")
        return new_names

    def _copy_of_pretrained(self) -> PreTrainedModel:
        """Return the trial's own copy of the pretrained model, which the worker loads only once unless sharded."""
        if self.config.train.sharded:  # there is nothing to cache: its weights are still in their files
            with separate_randomness(0):
                return self._load_pretrained()
        settings = [self.config.model.overrides, self.kind, self.classes, self.tokenizer.pad_token_id]
        key = (self.source.identity, canonical_json(settings))
        return copy.deepcopy(base_models.base_model(self.trial, key, self._load_pretrained))

    def build_model(self) -> nn.Module:
        """Return the pretrained model, with its head kept or freshly drawn, or else a model with random weights."""
        if self.config.model.pretrained:
            model = self._copy_of_pretrained()
            _initialize_new_parameters(model, self._new_parameter_names(model))
        else:
            model = AutoModelForSequenceClassification.from_config(
                self.architecture, trust_remote_code=self.config.model.trust_remote_code, dtype=torch.float32
            )
        self.architecture = model.config
        self.architecture.architectures = [type(model).__name__]
        self._blocks = self.blocks(model)
        return model

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return pretrained.layers_of(model)

    def layers(self, model: nn.Module) -> Layered:
        longest_first = numpy.argsort(-self.examples.lengths, kind="stable")
        return Layered(
            layers=layers.split(model),
            signature=model.config.to_json_string(),
            sample=lambda size: self.examples.batch(longest_first[:size].tolist()),
        )

    def lengths(self, global_batch: Sequence[int], epoch: int) -> Sequence[int]:
        return list(self.examples.lengths[list(global_batch)])

    def outputs(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        is_packed = "slots" in batch
        if is_packed:
            return packing.logits(model, self.architecture, self._blocks[-1], batch)
        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
        return model(**inputs).logits

    def loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        return scores.losses(self.kind, outputs, batch["labels"]).sum()

    def count(self, batch: Batch) -> int:
        return len(batch["labels"])

    def describe(self) -> dict[str, object]:
        return {
            "task": self.kind,
            "classes": self.classes,
            "max_length": self.max_length,
            "tokenizer": self.prepared.tokenizer_digest,
            "behaviour": saved.behaviour_of(self.architecture.to_dict()),
            "follows_saved": self._follows_saved,
        }

    def evaluate(self, trainer: EvaluationContext) -> dict[str, float]:
        """Return the validation loss and the task's metrics. For single labels, also log the confusion matrix."""
        results = self.predict(trainer, self.validation)
        if self.kind == "single_label" and self.trial.rank == 0 and len(self.classes) <= MAX_CLASSES_DRAWN:
            self._log_confusion_matrix(results.confusion(), trainer.step)
        return scores.metrics_of(results)

    def predict(self, trainer: EvaluationContext, examples: data.Labelled) -> scores.Results:
        """Return the loss and the prediction for each of these examples. Every rank must call this."""
        shortest_first = numpy.argsort(examples.lengths, kind="stable").tolist()
        rows = trainer.predict(examples, self._loss_and_predictions, shortest_first).numpy()
        return scores.Results(
            task=self.kind,
            class_count=len(self.classes),
            labels=examples.labels(slice(None)),
            losses=rows[:, 0],
            predictions=rows[:, 1:],
        )

    def _loss_and_predictions(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return a row for each example, with its loss in the first column and its predictions in the others."""
        losses = scores.losses(self.kind, logits, batch["labels"])
        return torch.cat([losses[:, None], scores.predictions(self.kind, logits)], dim=1)

    def _log_confusion_matrix(self, confusion: numpy.ndarray, step: int) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"confusion-step-{step}.html")
            scores.write_confusion_page(confusion, self.classes, step, path)
            self.trial.log_artifact(path)

    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """Write the model and its tokenizer as transformers saves them."""
        shutil.copytree(self.prepared.tokenizer_folder, folder, dirs_exist_ok=True)
        settings_path = folder / "tokenizer_config.json"
        settings = json.loads(settings_path.read_text(encoding="utf-8"))
        settings["model_max_length"] = self.max_length  # so that plain truncation=True cuts texts where training did
        settings["padding_side"] = "right"  # as in training, since padding on the left would shift the positions
        settings_path.write_text(json.dumps(settings, indent=1))
        self.architecture.save_pretrained(folder)
        contiguous = {name: tensor.contiguous() for name, tensor in weights.items()}
        save_file(contiguous, folder / "model.safetensors", metadata={"format": "pt"})

    def read_own_export(self, folder: Path) -> dict[str, torch.Tensor]:
        """Return the export's tensors. Raises TrialError if its head's outputs stand for other classes."""
        saved_classes = starting_point.read_settings(folder / "config.json").get("id2label")
        if saved_classes and saved_classes != {str(index): name for index, name in enumerate(self.classes)}:
            raise TrialError("The weights were saved with other classes than the data has now. Train the trial again.")
        return self.read_export(folder)


def _follows_saved(resume_folder: Path | None) -> bool:
    """Tell whether the trial takes its classes and its length from the model that it starts from.

    It does, unless it resumes from a checkpoint that does not say so. That was trained with the data's own classes.
    """
    if resume_folder is None or not starting_point.is_checkpoint(resume_folder):  # a test is given an export
        return True
    described = starting_point.read_manifest(resume_folder).get("task") or {}
    return bool(described.get("follows_saved"))


def _initialize_new_parameters(model: PreTrainedModel, new_names: set[str]) -> None:
    """Draw the weights that are not pretrained again, so that they follow this trial's seed and not the cache's."""
    std = getattr(model.config, "initializer_range", DEFAULT_INITIALIZER_RANGE)
    for name, parameter in model.named_parameters():
        if name not in new_names:
            continue
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=std)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)


def prepare_data(config: Config, trial: Trial) -> None:
    """Fill the shared cache with a trial's tokenizer and data."""
    Preparation(config, trial)


def run(config: Config, trial: Trial) -> None:
    """Run one trial on this rank."""
    train(config, Classification(config, trial), trial)
