"""Runs one evaluation: the loss always, then the chosen metric, and the predictions table."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat import artifacts, forward, generation, rubrics, scores
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.chat.examples import Conversations
from orchestrator.training.protocols import EvaluationContext
from orchestrator.trial.trial import Trial

if TYPE_CHECKING:
    from orchestrator.recipes.chat.judge import Client

MAX_EXPLANATION_CHARACTERS = 500
MAX_FAILED_SHARE = 0.5  # of the calls to a judge


class Results(NamedTuple):
    """What a model has made of a split's examples."""

    losses: numpy.ndarray  # a row for each example, with its summed loss and its number of labels
    predictions: list[str]  # empty unless the metric needs generated answers
    loss_scores: scores.Scores
    metric_scores: scores.Scores  # of `evaluation.metric`

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of both kinds of scores."""
        return self.loss_scores.metrics | self.metric_scores.metrics


class Validation:
    """Evaluates a model on the validation split, or on the test rows."""

    def __init__(
        self, config: Config, examples: Conversations, max_positions: int | None, split: str = "validation"
    ) -> None:
        """Read the split's examples, and raise TrialError now for settings that would fail only after training.

        `max_positions` is the most tokens that the model takes, or None if its config names no limit.
        """
        self.config = config
        self.examples = examples
        self.records = [examples.prepared.text.example(index) for index in range(len(examples))]
        self.references = [examples.template.reference(record.turns[0].system, record.turns) for record in self.records]
        self.generates = config.evaluation.metric != "perplexity"
        self.max_prompt_tokens: int | None = None
        if self.generates and max_positions:
            new_tokens = config.generation.max_new_tokens
            if new_tokens >= max_positions:
                raise TrialError(
                    f"generation.max_new_tokens is {new_tokens}, but the model takes {max_positions} tokens in all."
                )
            self.max_prompt_tokens = max_positions - new_tokens
        if config.uses_judge:
            columns = examples.prepared.columns
            errors = list(rubrics.check_against_data(config.evaluation.judge, len(examples), columns, split))
            if errors:
                raise TrialError("\n".join(error.message for error in errors))

    @functools.cached_property
    def prompts(self) -> list[list[int]]:
        """The tokens from which each final answer is generated. An empty prompt becomes the EOS token."""
        template = self.examples.template
        prompts: list[list[int]] = []
        for record in self.records:
            tokens = template.prompt(record.turns[0].system, record.turns, self.max_prompt_tokens)
            prompts.append(tokens or [template.tokenizer.eos_token_id])
        return prompts

    def run(self, trainer: EvaluationContext) -> dict[str, float]:
        """Return the metrics of the model as it is now, and log its predictions. Every rank must call this."""
        trial = trainer.trial
        results = self.predict(trainer)
        if trial.rank == 0:
            rows = artifacts.prediction_rows(self.records, self.references, results.predictions, results.metric_scores)
            artifacts.log_predictions(trial, trainer.step, rows, higher_is_better=self.generates)
        report_failed_judge_calls(results.metric_scores, trial)
        return results.metrics

    def predict(self, trainer: EvaluationContext) -> Results:
        """Run the model on all examples, and score them. Every rank must call this."""
        trial = trainer.trial
        shortest_first = numpy.argsort(self.examples.prepared.lengths, kind="stable").tolist()
        losses = trainer.predict(self.examples, forward.example_losses, shortest_first)
        loss_scores = scores.perplexities(losses.tolist())
        if self.generates:
            predictions = generation.predict(trainer, self.examples.template, self.prompts, self.config.generation.stop)
            # Only rank 0 scores, since calls to a judge cost money. The others get its result.
            scores_by_rank = trainer.peers.gather(self._score(predictions) if trial.rank == 0 else None)
            metric_scores = scores_by_rank[0]
        else:
            predictions = []
            metric_scores = loss_scores
        return Results(
            losses=losses.numpy(), predictions=predictions, loss_scores=loss_scores, metric_scores=metric_scores
        )

    def _score(self, predictions: list[str]) -> scores.Scores:
        """Score the generated answers by BLEU or by the judge."""
        if self.config.evaluation.metric == "bleu":
            return scores.bleu(predictions, self.references)
        examples = list(map(scores.rubric_fields, self.records, self.references, predictions))
        return scores.judge_grades(self._judge, examples)

    @functools.cached_property
    def _judge(self) -> "Client":
        from orchestrator.recipes.chat.judge import Client  # a stock GPU image lacks its libraries

        options = self.config.evaluation.judge
        return Client(options, rubrics.load(options.template))

    def try_judge(self, trial: Trial) -> None:
        """Have the judge, if any, grade one reference answer before training, and raise TrialError if the call fails.

        This also sets the request fields that the judge accepts, for all later calls. Only rank 0 acts, and a worker
        asks the same question only once.
        """
        if not self.config.uses_judge or trial.rank != 0:
            return
        judge = self._judge
        reference = self.references[0]
        question = judge.rubric.fill(scores.rubric_fields(self.records[0], reference, prediction=reference))
        cache_key = ("judge", self.config.evaluation.judge.model_dump_json(), question)
        judge.request = dict(trial.cached(cache_key, lambda: judge.negotiate_request(question, trial.warn)))


def report_failed_judge_calls(metric_scores: scores.Scores, trial: Trial) -> None:
    """Raise TrialError if too many calls to the judge failed for its mean to be compared, and warn if a few did."""
    failed = metric_scores.metrics.get("eval/judge_failed")
    if not failed:
        return
    calls = len(metric_scores.per_example)
    if failed > MAX_FAILED_SHARE * calls:
        first_reason = metric_scores.explanations[metric_scores.per_example.index(None)][:MAX_EXPLANATION_CHARACTERS]
        count = f"All {failed}" if failed == calls else f"{failed} of {calls}"
        raise TrialError(f"{count} calls to the judge failed. The first: {first_reason}")
    trial.warn("Some calls to the judge failed, and are left out of its mean. See eval/judge_failed.")
