import random

import pytest
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer

from orchestrator.recipes.chat.token_offsets import TextTokenizer
from orchestrator.training import encoders

pytestmark = pytest.mark.slow
FRAGMENTS = [
    *"ab1 .'\n\r\t",
    "  ",
    "é",
    "e\u0301",
    "→",
    "😀",
    "\xa0",
    "'s",
    "the",
    "2027",
    "<|im_end|>",
    "<|endoftext|>",
]


@pytest.mark.parametrize("pattern", [None, *encoders._WORD_PATTERNS], ids=["its own", "Llama 3's", "Qwen 2's"])
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"])
def test_tokens_and_offsets_are_the_tokenizers_own(hub_model, name, pattern):
    tokenizer = AutoTokenizer.from_pretrained(hub_model(name))
    backend = tokenizer.backend_tokenizer
    backend.post_processor = None  # it may leave the spaces out of a token's offsets
    if pattern:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    assert encoders.encodes_words_alone(backend)
    ours = TextTokenizer(tokenizer)
    generator = random.Random(0)
    for _ in range(1000):
        text = "".join(generator.choices(FRAGMENTS, k=generator.randrange(20)))
        expected = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        found = ours.with_offsets(text)
        assert found.tokens == expected["input_ids"]
        assert list(zip(found.starts, found.ends, strict=True)) == expected["offset_mapping"]
