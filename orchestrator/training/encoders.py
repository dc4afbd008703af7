"""Encodes batches of text as fast as each kind of tokenizer allows, into exactly the ids of its own `encode`."""

import functools
import itertools
import json
import re
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

ID_TYPE = "I"  # 32 bits without a sign, for both `array` and NumPy
MAX_REMEMBERED_WORDS = 200_000
MAX_REMEMBERED_CHARACTERS = 4_000_000
_WORD_END = re.compile(r"(?= )(?<=\S)")  # before a space that follows anything but white space
# The patterns by which the tokenizers of Llama 3, OLMo 2 and Qwen 2 split a text. No match goes on past a word's end,
# and none looks behind. The same holds for GPT-2's, which the byte-level step has built in.
_WORD_PATTERNS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]

EncodeBatch = Callable[[list[str]], list[bytes]]  # returns each text's ids, as the bytes of an array of ID_TYPE


def for_tokenizer(tokenizer: "PreTrainedTokenizerBase") -> EncodeBatch:
    """Return the encoder for a transformers tokenizer. It adds no special tokens."""
    from transformers import PreTrainedTokenizerFast

    # Some classes have no backend in Rust, and a few change the text before they hand it to theirs.
    is_plain_backend = type(tokenizer)._encode_plus is PreTrainedTokenizerFast._encode_plus
    if not is_plain_backend:
        return functools.partial(_encode_one_by_one, tokenizer)
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    if encodes_words_alone(backend):
        return _WordEncoder(backend).encode
    return functools.partial(_encode_with_backend, backend)


def for_alphabet(alphabet: list[str]) -> EncodeBatch:
    """Return the encoder that gives each character its index in a sorted alphabet."""
    sorted_code_points = numpy.array([ord(character) for character in alphabet])

    def encode(text: str) -> bytes:
        code_points = numpy.frombuffer(text.encode("utf-32-le"), "<u4")
        return numpy.searchsorted(sorted_code_points, code_points).astype(ID_TYPE).tobytes()

    return lambda texts: [encode(text) for text in texts]


def _encode_one_by_one(tokenizer: "PreTrainedTokenizerBase", texts: list[str]) -> list[bytes]:
    all_ids = (tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts)
    return [array(ID_TYPE, ids).tobytes() for ids in all_ids]


def _encode_with_backend(backend: "Tokenizer", texts: list[str]) -> list[bytes]:
    encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    return [array(ID_TYPE, encoding.ids).tobytes() for encoding in encodings]


def encodes_words_alone(backend: "Tokenizer") -> bool:
    """Tell whether a text's ids are those of its words, each encoded alone, as for most byte-level tokenizers."""
    from tokenizers import models, normalizers

    if backend.pre_tokenizer is None or not _splits_at_word_ends(json.loads(backend.pre_tokenizer.__getstate__())):
        return False
    if not isinstance(backend.model, models.BPE) or backend.model.dropout:
        return False
    if backend.normalizer is not None and not isinstance(backend.normalizer, normalizers.NFC):
        return False
    added_tokens = backend.get_added_tokens_decoder().values()
    return not any(token.rstrip or token.single_word or _WORD_END.search(token.content) for token in added_tokens)


def _splits_at_word_ends(pre_tokenizer: dict[str, Any]) -> bool:
    """Tell whether a pre-tokenizer, given by its settings, is byte-level and is known to split at each word's end."""
    *earlier_steps, last_step = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    if last_step["type"] != "ByteLevel" or last_step["add_prefix_space"]:
        return False
    if last_step["use_regex"]:
        return all(step["type"] == "Digits" for step in earlier_steps)
    known_splits = [
        [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]
        for pattern in _WORD_PATTERNS
    ]
    return earlier_steps in known_splits


class _WordEncoder:
    """Encodes each distinct word once. Looking a word up takes a fraction of the time that the backend needs for it."""

    def __init__(self, backend: "Tokenizer") -> None:
        self._backend = backend
        self._ids_by_word: dict[str, bytes] = {}
        self._characters = 0  # in all remembered words

    def encode(self, texts: list[str]) -> list[bytes]:
        """Return the ids of each text. A word includes the white space before it."""
        if len(self._ids_by_word) > MAX_REMEMBERED_WORDS or self._characters > MAX_REMEMBERED_CHARACTERS:
            self._ids_by_word.clear()
            self._characters = 0
        words_by_text = [_WORD_END.split(text) for text in texts]
        new_words = list(set(itertools.chain.from_iterable(words_by_text)).difference(self._ids_by_word))
        if new_words:
            self._ids_by_word.update(zip(new_words, _encode_with_backend(self._backend, new_words), strict=True))
            self._characters += sum(map(len, new_words))
        return [b"".join(map(self._ids_by_word.__getitem__, words)) for words in words_by_text]
