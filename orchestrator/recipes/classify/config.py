"""Defines the keys of one `classify` trial."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from orchestrator.core.config import FreeMap, Seed, Text, key, section
from orchestrator.core.findings import Finding
from orchestrator.core.recipe_config import HubName
from orchestrator.training.config import TrainingConfig
from orchestrator.training.pipeline.config import Pipeline
from orchestrator.training.sections.data import Data as BaseData
from orchestrator.training.sections.model import PretrainedModel, is_hub_name

PIPELINE_TYPES = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")
CLASS_METRICS = ("accuracy", "f1", "f1_macro", "f1_micro", "baseline_accuracy", "distinct_predictions")
REGRESSION_METRICS = ("rmse", "mae", "pearson", "spearman", "r2", "baseline_rmse", "distinct_predictions")
FALLBACK_MAX_LENGTH = 512  # for a model whose config names no limit

TaskKind = Literal["single_label", "multi_label", "regression"]
# What transformers calls each task.
PROBLEM_TYPES: dict[TaskKind, str] = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


def pipeline_refusal(model_type: str | None) -> str | None:
    """Return why the pipeline strategy cannot run this type of model, or None if it can or the type is unknown."""
    if model_type is None or model_type in PIPELINE_TYPES:
        return None
    return (
        f"train.strategy: pipeline cannot cut a {model_type} model into stages. "
        f"It knows {', '.join(PIPELINE_TYPES)}. Use one of those, or zero3 or ddp."
    )


@functools.cache
def _local_model_type(name: str) -> str | None:
    """Return the type of a model in a folder, or None for a hub name. A broken folder is reported when it is loaded."""
    try:
        return str(json.loads(Path(name, "config.json").read_bytes())["model_type"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


class Model(PretrainedModel):
    """The pretrained encoder."""

    name: Text = key("bert-base-uncased", "A hub name or a folder, of an encoder or a trained classifier.")
    head: Literal["auto", "new"] = key(
        "auto", "`auto` keeps the model's trained head where it suits the data. `new` always draws a new one."
    )
    overrides: FreeMap = key({}, "Changes to the model's config, such as `num_hidden_layers`.")


class Data(BaseData):
    """How texts and labels are read from the tables, split, and tokenized."""

    text: Text = key("text", "The column of texts.")
    text_pair: Text | None = key(None, "The column of second texts, for pairs.")
    label: Text = key("label", "The column of labels.")
    task: TaskKind | None = key(None, "By default `multi_label` where the labels are lists, else `single_label`.")
    labels: list[Text] | None = key(
        None, "The classes in their order. By default a kept head's, the declared ones, or the sorted training labels."
    )
    unlabelled: list[Text] | None = key(
        None, "The labels, such as -1, whose rows are left out. An empty list says that no label means unlabelled."
    )
    ignore_columns: list[Text] = key([], "Columns such as `split` or `weight` that training is meant to ignore.")
    max_length: PositiveInt | None = key(
        None, "By default the limit that the model was saved with. The longer text is cut first."
    )
    padding: Literal["longest", "max_length"] = key(
        "longest", "`max_length` pads every text to that. By default next to none is padded."
    )
    tokenizer: Text | None = key(None, "By default the model's.")
    tokenizer_revision: Text = key("main", "The branch, tag or commit of `data.tokenizer` on the hub.")
    tokenizer_kwargs: FreeMap = key({}, "Such as `do_lower_case`.")
    sample: float = key(1.0, "The share of rows that is kept.", gt=0, le=1)
    split_seed: Seed = key(1337, "Chooses the held-out and the sampled rows. `seed` never does.")

    @property
    def text_columns(self) -> list[str]:
        """The column of texts, and that of second texts if there is one."""
        return [self.text, self.text_pair] if self.text_pair else [self.text]

    @property
    def has_faulty_labels(self) -> bool:
        """Whether `labels` lists fewer than two classes, or one of them twice."""
        if self.labels is None:
            return False
        return len(self.labels) < 2 or len(set(self.labels)) < len(self.labels)


class Config(TrainingConfig):
    """The keys of one `classify` trial."""

    model: Model = section(Model)
    data: Data = section(Data)
    pipeline: Pipeline = section(Pipeline)

    def reported(self) -> frozenset[str]:
        if self.train.eval_every == "never":
            return super().reported()
        names: tuple[str, ...] = REGRESSION_METRICS if self.data.task == "regression" else CLASS_METRICS
        if self.data.task == "multi_label":
            names += ("baseline_f1_micro",)
        return super().reported() | {f"eval/{name}" for name in names}

    def inactive(self) -> Iterator[str]:
        yield from super().inactive()
        yield from self.pipeline.inactive()
        data = self.data
        if data.task == "regression":
            yield "data.labels"
        if data.validation and data.sample == 1 and not self.planned_folds:
            yield "data.split_seed"
        if not data.tokenizer or not is_hub_name(data.tokenizer):
            yield "data.tokenizer_revision"

    def check(self, workers: int, accelerator: str) -> Iterator[Finding]:
        yield from super().check(workers, accelerator)
        yield from self.pipeline.check(self.train, workers)
        if self.train.strategy == "pipeline":
            refusal = pipeline_refusal(_local_model_type(self.model.name))
            if refusal:
                yield Finding(key="train.strategy", message=refusal)
        data = self.data
        yield from self.check_columns(
            {"data.text": data.text, "data.text_pair": data.text_pair, "data.label": data.label}
        )
        if data.has_faulty_labels:
            yield Finding(key="data.labels", message="data.labels must list at least two classes, each once.")

    def preload(self) -> list[str]:
        modules = ["orchestrator.recipes.classify.run", "transformers.modeling_utils", "transformers.modeling_layers"]
        return modules + self.pipeline.preload(self.train)

    def hub_names(self) -> Iterator[HubName]:
        yield from super().hub_names()
        model = self.model
        data = self.data
        if is_hub_name(model.name):
            yield HubName(key="model.name", kind="model", name=model.name, revision=model.revision)
        if data.tokenizer and is_hub_name(data.tokenizer):
            yield HubName(key="data.tokenizer", kind="model", name=data.tokenizer, revision=data.tokenizer_revision)
