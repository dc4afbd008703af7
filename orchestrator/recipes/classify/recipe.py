"""Describes the recipe `classify`."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.core import paths
from orchestrator.core.assignment import InputFile
from orchestrator.core.findings import Finding
from orchestrator.core.paths import PathResolver
from orchestrator.core.trial_record import TrialRecord
from orchestrator.recipes.classify import baseline, local_data, priors, serving
from orchestrator.recipes.classify.config import Config
from orchestrator.recipes.prior import Prior
from orchestrator.recipes.recipe import Runner
from orchestrator.recipes.serving import ServedModel
from orchestrator.recipes.shorter_runs import fewer_rows, shorter_runs
from orchestrator.recipes.training_recipe import TrainingRecipe

if TYPE_CHECKING:
    from orchestrator.training.dry_run import Outline

FEWEST_PROXY_STEPS = 30  # a new head needs about so many to leave the most frequent class behind
OBJECTIVE_BY_TASK = {"multi_label": {"maximize": "eval/f1_micro"}, "regression": {"minimize": "eval/rmse"}}


class ClassifyRecipe(TrainingRecipe[Config]):
    """Fine-tunes a pretrained model to predict classes or a number from text."""

    config_class = Config
    revision = 5
    data_revision = 1
    serves_model = True
    starter = {
        "model": {"name": "distilbert/distilbert-base-uncased"},
        "data": {"train": "train.csv", "text": "text", "label": "label"},
        "train": {"duration": "2 epochs"},
        "space": {"optimizer.lr": {"search": "recommended"}},
        "proxy": "auto",
    }

    def evaluation_objective(self, written: Mapping[str, Any]) -> dict[str, str]:
        return OBJECTIVE_BY_TASK.get(str(written.get("data.task")), {"maximize": "eval/accuracy"})

    def priors(self, values: Mapping[str, Any]) -> dict[str, Prior]:
        return priors.priors(values)

    def cheaper_versions(self, values: Mapping[str, Any], axes: Collection[str]) -> list[dict[str, Any]]:
        """Return shorter runs, or runs on fewer rows where the number of epochs is an axis."""
        return shorter_runs(values, axes, FEWEST_PROXY_STEPS) or fewer_rows(values, axes)

    def path_keys(self, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        yield from super().path_keys(values)
        yield "model.name", paths.folder_or_hub_name
        yield "data.tokenizer", paths.folder_or_hub_name

    def check_inputs(self, config: Config, inputs: Mapping[str, InputFile]) -> Iterable[Finding]:
        return local_data.check(config)

    def doubts_about_winner(self, metrics: Mapping[str, float]) -> Iterable[str]:
        return baseline.doubts(metrics)

    def data_preparer(self) -> Runner[Config]:
        from orchestrator.recipes.classify.run import prepare_data

        return prepare_data

    def runner(self) -> Runner[Config]:
        from orchestrator.recipes.classify.run import run

        return run

    def tester(self) -> Runner[Config]:
        from orchestrator.recipes.classify.tester import score_test_rows

        return score_test_rows

    def served_model(self, record: TrialRecord, weights: Path) -> ServedModel:
        return serving.served_model(record, weights)

    def outline(self, config: Config) -> "Outline":
        from orchestrator.recipes.classify.outline import outline

        return outline(config)
