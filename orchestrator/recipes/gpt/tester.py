"""Scores a stored GPT on `data.test`."""

import numpy

from orchestrator.core.evaluation import Measurements
from orchestrator.data import copies
from orchestrator.recipes.gpt import data
from orchestrator.recipes.gpt.config import Config
from orchestrator.recipes.gpt.run import Pretraining, loss_metrics
from orchestrator.training import intervals
from orchestrator.training.losses import perplexity, token_losses
from orchestrator.training.tester import UnloggedTrial, score_weights
from orchestrator.trial.trial import Trial

MAX_BLOCKS = 50  # neighbouring examples are alike, so the interval resamples long blocks of them


def score_test_rows(config: Config, trial: Trial) -> Measurements | None:
    """Return the loss and the perplexity of the weights in `trial.checkpoint`, on rank 0."""
    unlogged = UnloggedTrial(trial)
    task = Pretraining(config, unlogged)
    text = data.load_test(config, task.corpus, unlogged)
    losses = score_weights(config, task, unlogged, lambda trainer: trainer.predict(text.windows, token_losses))
    if trial.rank != 0:
        return None
    blocks = blocks_of_examples(len(text.windows), config.sequence_length, text.document_sizes)
    totals, tokens = losses.numpy().T
    loss_interval = intervals.GroupedRows(blocks).mean(totals, tokens)
    by_metric = {"eval/loss": loss_interval, "eval/perplexity": intervals.transformed(loss_interval, perplexity)}
    return intervals.measurements(loss_metrics(losses), by_metric, _describe_sample(text, blocks))


def blocks_of_examples(examples: int, length: int, document_sizes: numpy.ndarray) -> numpy.ndarray:
    """Return for each example its block of consecutive text. Blocks hold whole documents, if there are enough."""
    example_starts = numpy.arange(examples) * length
    document_starts = document_sizes.cumsum() - document_sizes
    starts_of_their_documents = document_starts[document_starts.searchsorted(example_starts, "right") - 1]
    token_count = examples * length
    by_documents = starts_of_their_documents * MAX_BLOCKS // token_count
    if len(numpy.unique(by_documents)) >= intervals.MIN_GROUPS:
        return by_documents
    return example_starts * MAX_BLOCKS // token_count


def _describe_sample(text: data.TestText, blocks: numpy.ndarray) -> str:
    """Return the number of documents or, for a few long ones of which none is left out, the number of blocks."""
    documents = text.counts["documents"]
    if text.counts["copies"] or documents >= intervals.MIN_GROUPS:
        return copies.describe_test_sample(documents - text.counts["copies"], documents, "documents")
    block_count = len(numpy.unique(blocks))
    return f"{copies.describe_test_sample(block_count, block_count, 'blocks')} of text"
