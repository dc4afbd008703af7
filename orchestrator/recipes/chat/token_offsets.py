"""Tokenizes a text, and tells which characters each token stands for."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy

from orchestrator.training import encoders

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CONTINUATION_MASK = 0b1100_0000  # these bits of a byte of UTF-8 say whether it continues a character
CONTINUATION_BITS = 0b1000_0000


class TokenizedText(NamedTuple):
    """A text's tokens, with the index of each one's first character and the index after its last."""

    tokens: list[int]
    starts: numpy.ndarray
    ends: numpy.ndarray


class TextTokenizer:
    """Tokenizes without adding special tokens."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._encode_batch = encoders.for_tokenizer(tokenizer)

    def tokens(self, text: str) -> numpy.ndarray:
        """Return a text's tokens."""
        [encoded] = self._encode_batch([text])
        return numpy.frombuffer(encoded, encoders.ID_TYPE)

    def with_offsets(self, text: str) -> TokenizedText:
        """Return a text's tokens with their places. This needs a fast tokenizer.

        Having the tokenizer track offsets takes most of its time. Where tokens are runs of bytes, their lengths tell.
        """
        bytes_per_token = _bytes_per_token(self._tokenizer)
        if bytes_per_token is not None:
            tokens = self.tokens(text)
            lengths = bytes_per_token[tokens]
            text_bytes = numpy.frombuffer(text.encode(), numpy.uint8)
            if lengths.sum() == len(text_bytes):  # otherwise the tokenizer has normalized the text
                character_of_byte = ((text_bytes & CONTINUATION_MASK) != CONTINUATION_BITS).cumsum() - 1
                byte_ends = lengths.cumsum()
                starts = character_of_byte[byte_ends - lengths]
                return TokenizedText(tokens=tokens.tolist(), starts=starts, ends=character_of_byte[byte_ends - 1] + 1)
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = numpy.array(encoding["offset_mapping"]).reshape(-1, 2)
        return TokenizedText(tokens=encoding["input_ids"], starts=offsets[:, 0], ends=offsets[:, 1])


@functools.lru_cache(maxsize=2)  # a warm worker's trials share a tokenizer
def _bytes_per_token(tokenizer: "PreTrainedTokenizerBase") -> numpy.ndarray | None:
    """Return the length of each token of a byte-level tokenizer, or None for any other."""
    if not encoders.encodes_words_alone(tokenizer.backend_tokenizer):
        return None
    vocabulary = tokenizer.get_vocab()
    lengths = numpy.zeros(max(vocabulary.values()) + 1, int)
    lengths[list(vocabulary.values())] = list(map(len, vocabulary))  # it spells each byte as one character
    for token, added in tokenizer.added_tokens_decoder.items():
        lengths[token] = len(added.content.encode())
    return lengths
