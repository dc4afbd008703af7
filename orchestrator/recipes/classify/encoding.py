"""Turns texts into the tokens that calling the tokenizer gives, without the work that changes no token."""

import copy
import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy

from orchestrator.recipes.classify.reading import Texts

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer
    from transformers import PreTrainedTokenizerBase

TOKEN_TYPE = "int32"
SEGMENT_TYPE = "int8"
MAX_ADDED_TOKENS = 200  # searching each text for more of them would cost what the shortcut saves


class Encoded(NamedTuple):
    """The tokens of some examples, end to end."""

    lengths: numpy.ndarray
    tokens: numpy.ndarray
    segments: numpy.ndarray


class Encoder:
    """Encodes rows as `tokenizer(..., truncation=True, max_length=max_length)` does.

    That call also works out each token's offsets, and builds a mapping for each row. Where it does nothing else, the
    texts go straight to its backend, which is a tokenizer of the library `tokenizers`.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_length: int) -> None:
        self._tokenizer = tokenizer
        self._options = {"truncation": "longest_first", "max_length": max_length, "return_token_type_ids": True}
        self._backend: Tokenizer | None = None
        self._shortcut: _AsciiShortcut | None = None
        if _only_calls_backend(tokenizer):
            tokenizer([""], **self._options)  # this leaves the backend set up for the options
            self._backend = tokenizer.backend_tokenizer
            if _AsciiShortcut.applies_to(self._backend):
                self._shortcut = _AsciiShortcut(self._backend)

    def encode(self, rows: Sequence[Texts]) -> Encoded:
        """Return the tokens of these rows."""
        if self._backend is None:
            columns = [list(column) for column in zip(*rows, strict=True)]
            encoded = self._tokenizer(*columns, **self._options)
            tokens = encoded["input_ids"]
            segments = encoded["token_type_ids"]
        else:
            encodings = self._shortcut.encode(rows) if self._shortcut else _encode_with(self._backend, rows)
            tokens = [encoding.ids for encoding in encodings]
            segments = [encoding.type_ids for encoding in encodings]
        return Encoded(
            lengths=numpy.fromiter(map(len, tokens), "int64"),
            tokens=numpy.fromiter(itertools.chain.from_iterable(tokens), TOKEN_TYPE),
            segments=numpy.frombuffer(b"".join(map(bytes, segments)), SEGMENT_TYPE),
        )


class _AsciiShortcut:
    """Skips BERT's normalizer, which is slow, for printable ASCII. All that it does there is to lower-case."""

    def __init__(self, backend: "Tokenizer") -> None:
        self._backend = backend
        self._lower_cases = backend.normalizer.lowercase
        self._without_normalizer = copy.deepcopy(backend)
        self._without_normalizer.normalizer = None
        # Added tokens, such as [SEP], are looked for before the normalizer runs, so their texts take the long way.
        self._added_token = re.compile("|".join(re.escape(token.lower()) for token in _added_tokens(backend)))

    @staticmethod
    def applies_to(backend: "Tokenizer") -> bool:
        """Tell whether a backend has BERT's normalizer, and added tokens that are easy to look for."""
        from tokenizers.normalizers import BertNormalizer

        added_tokens = _added_tokens(backend)
        are_easy_to_find = 0 < len(added_tokens) <= MAX_ADDED_TOKENS and all(map(_is_printable_ascii, added_tokens))
        return isinstance(backend.normalizer, BertNormalizer) and are_easy_to_find

    def encode(self, rows: Sequence[Texts]) -> list["Encoding"]:
        """Return each row's encoding, in order."""
        is_plain = [self._is_plain(texts) for texts in rows]
        plain_rows = list(itertools.compress(rows, is_plain))
        if self._lower_cases:
            plain_rows = [tuple(map(str.lower, texts)) for texts in plain_rows]
        other_rows = [texts for texts, plain in zip(rows, is_plain, strict=True) if not plain]
        plain_encodings = iter(_encode_with(self._without_normalizer, plain_rows))
        other_encodings = iter(_encode_with(self._backend, other_rows))
        return [next(plain_encodings if plain else other_encodings) for plain in is_plain]

    def _is_plain(self, texts: Texts) -> bool:
        joined = " ".join(texts)
        return _is_printable_ascii(joined) and not self._added_token.search(joined.lower())


def _encode_with(backend: "Tokenizer", rows: Sequence[Texts]) -> list["Encoding"]:
    inputs = [texts[0] if len(texts) == 1 else texts for texts in rows]
    return list(backend.encode_batch_fast(inputs))


def _added_tokens(backend: "Tokenizer") -> list[str]:
    return [token.content for token in backend.get_added_tokens_decoder().values()]


def _is_printable_ascii(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _only_calls_backend(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Tell whether the tokenizer hands texts to its backend as they are, with no steps of its own."""
    from transformers import PreTrainedTokenizerFast

    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        return False
    own_class = type(tokenizer)
    methods = ("__call__", "_encode_plus", "_convert_encoding")
    return all(getattr(own_class, name, None) is getattr(PreTrainedTokenizerFast, name, None) for name in methods)
