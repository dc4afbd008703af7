"""One evaluation: the loss always, then the chosen metric, and the predictions table."""

import functools
from typing import TYPE_CHECKING

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat import artifacts, forward, generation, rubrics, scores
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.chat.examples import Conversations
from orchestrator.training.trainer import Trainer
from orchestrator.trial.trial import Trial

if TYPE_CHECKING:
    from orchestrator.recipes.chat.judge import Client


class Validation:
    def __init__(self, config: Config, examples: Conversations, positions: int | None) -> None:
        """`positions` is the most tokens that the model takes. What would fail after training fails here."""
        self.config, self.examples = config, examples
        self.records = [examples.prepared.text.example(index) for index in range(len(examples))]
        self.references = [examples.template.reference(x.turns[0].system, x.turns) for x in self.records]
        self.prompt_limit, new = config.data.max_length, config.generation.max_new_tokens
        if positions and config.evaluation.metric != "perplexity":
            if new >= positions:
                raise TrialError(f"generation.max_new_tokens is {new}, but the model takes {positions} tokens in all.")
            self.prompt_limit = min(self.prompt_limit, positions - new)
        columns = examples.prepared.columns
        if config.judged and (faults := list(rubrics.faults(config.evaluation.judge, len(examples), columns))):
            raise TrialError("\n".join(fault.message for fault in faults))

    @functools.cached_property
    def prompts(self) -> list[list[int]]:
        template = self.examples.template
        prompts = (template.prompt(x.turns[0].system, x.turns)[-self.prompt_limit :] for x in self.records)
        return [tokens or [template.tokenizer.eos_token_id] for tokens in prompts]

    def run(self, trainer: Trainer) -> dict[str, float]:
        metric, trial = self.config.evaluation.metric, trainer.trial
        by_length = numpy.argsort(self.examples.prepared.lengths, kind="stable").tolist()
        chosen = losses = scores.perplexities(
            trainer.predict(self.examples, forward.example_losses, by_length).tolist()
        )
        predictions: list[str] = []
        if metric != "perplexity":
            predictions = generation.predict(trainer, self.examples.template, self.prompts, self.config.generation.stop)
            chosen = trainer.peers.gather(self._score(predictions) if trial.rank == 0 else None)[0]
        if trial.rank == 0:
            rows = artifacts.prediction_rows(self.records, self.references, predictions, chosen)
            artifacts.log_predictions(trial, trainer.step, rows, higher_is_better=metric != "perplexity")
        if failed := chosen.metrics.get("eval/judge_failed"):
            if failed == len(predictions):
                raise TrialError(f"All {failed} calls to the judge failed. The first: {chosen.explanations[0][:500]}")
            trial.warn("Some calls to the judge failed, and are left out of its mean. See eval/judge_failed.")
        return losses.metrics | chosen.metrics

    def _score(self, predictions: list[str]) -> scores.Scores:
        if self.config.evaluation.metric == "bleu":
            return scores.bleu(predictions, self.references)
        return scores.judged(self._judge, list(map(scores.case, self.records, self.references, predictions)))

    @functools.cached_property
    def _judge(self) -> "Client":
        from orchestrator.recipes.chat.judge import Client  # a stock GPU image lacks its libraries

        return Client(options := self.config.evaluation.judge, rubrics.load(options.template))

    def try_judge(self, trial: Trial) -> None:
        """With one example, and its reference as the prediction. A judge that cannot grade then costs no training."""
        if not self.config.judged or trial.rank:
            return
        question = self._judge.rubric.fill(scores.case(self.records[0], self.references[0], self.references[0]))
        key = "judge", self.config.evaluation.judge.model_dump_json(), question
        self._judge.request = dict(trial.cached(key, lambda: self._judge.tried(question, trial.warn)))
