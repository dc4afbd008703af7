"""Notices a tokenizer that keeps capitals although its vocabulary has none, which turns words into unknown tokens."""

import itertools
from typing import TYPE_CHECKING

from orchestrator.data.cells import display_text
from orchestrator.data.faults import Faults
from orchestrator.data.tables import Table
from orchestrator.recipes.classify.config import Data
from orchestrator.recipes.classify.refusal import Refusal

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CASED_TOKENS = ("A", "The", "▁The", "ĠThe")  # a cased vocabulary has one of these
SAMPLED_ROWS = 1000
MAX_LOST_SHARE = 0.01  # of the tokens. A Chinese vocabulary, say, lacks capitals and loses next to nothing
WARNING = "The vocabulary is uncased, but the text is not lower-cased. Set data.tokenizer_kwargs.do_lower_case."


def keeps_unknown_capitals(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Tell whether the tokenizer has an uncased vocabulary, and does not lower-case the text."""
    if tokenizer.tokenize("The") == tokenizer.tokenize("the"):
        return False
    vocabulary = tokenizer.get_vocab()
    return not any(token in vocabulary for token in CASED_TOKENS)


def refuse_lost_words(tokenizer: "PreTrainedTokenizerBase", table: Table, data: Data) -> None:
    """Raise Refusal if the first rows lose words for their capitals, unless the spec says whether to lower-case."""
    if "do_lower_case" in data.tokenizer_kwargs or not keeps_unknown_capitals(tokenizer):
        return
    rows = itertools.islice(table.rows(data.text_columns, faults=Faults()), SAMPLED_ROWS)
    texts = [display_text(cell) for _, cells in rows for cell in cells.values()]
    as_written = [token for text in texts for token in tokenizer.tokenize(text)]
    lower_cased = [token for text in texts for token in tokenizer.tokenize(text.lower())]
    lost = as_written.count(tokenizer.unk_token) - lower_cased.count(tokenizer.unk_token)
    if lost > MAX_LOST_SHARE * len(as_written):
        raise Refusal(
            f"The vocabulary is uncased, but the text is not lower-cased, so {lost / len(as_written):.0%} of the "
            f"tokens in the first rows of {table.name} are unknown. Set `data.tokenizer_kwargs.do_lower_case: true`, "
            "or false to train on them as they are.",
            key="data.tokenizer_kwargs",
        )
