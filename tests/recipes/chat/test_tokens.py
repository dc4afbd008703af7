import numpy
import pytest
import torch
from transformers import AutoTokenizer

from orchestrator.data.tables import Files
from orchestrator.recipes.chat import forward, generation, prepared, templates
from orchestrator.recipes.chat.examples import Augmenter, Conversations
from orchestrator.recipes.chat.sections import Augment, Data
from orchestrator.recipes.chat.turns import Turn
from orchestrator.training.padding import Layout

SHORT = {"system_start": "S", "prompt_start": "P", "answer_start": "A"}
TURNS = [Turn("hi", "yo", "be"), Turn("why", "so")]


def template(tokenizer, **keys):
    return templates.build(templates.configure_tokenizer(tokenizer, data := Data(**keys)), data)


def spelled(tokenizer, encoded):
    """The text, with what is learned in brackets."""
    pairs = zip(tokenizer.convert_ids_to_tokens(encoded.tokens), encoded.labelled, strict=True)
    return "".join(f"[{token}]" if learned else token for token, learned in pairs).replace("][", "")


@pytest.fixture
def examples(tmp_path, tokenizer, table):
    rows = Files(
        table([("id", "up", "s", "instruction", "output"), (1, "", "be", "hi", "yo"), (2, 1, "", "why", "so")])
    )
    markers = template(tokenizer, **SHORT, system="s", parent_id="up", train_on_validation=True)
    prepared.write({"train": rows}, markers, tmp_path)
    return Conversations(prepared.Prepared(tmp_path, "train"), markers, Layout())


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (SHORT, "Sbe</s>Phi</s>A[yo</s>]Pwhy</s>A[so</s>]"),
        ({**SHORT, "only_last_answer": True}, "Sbe</s>Phi</s>Ayo</s>Pwhy</s>A[so</s>]"),
        ({**SHORT, "mask_prompt": False}, "[Sbe</s>Phi</s>Ayo</s>Pwhy</s>Aso</s>]"),
        ({**SHORT, "eos_after": {"system": False, "prompt": False}}, "SbePhiA[yo</s>]PwhyA[so</s>]"),
        ({**SHORT, "max_length": 20}, "Sbe</s>Pwhy</s>A[so</s>]"),
        ({**SHORT, "max_length": 11}, "Sbe</s>Pw</s>A[so</s>]"),
        ({"max_length": 24}, "<s>s:be<end>\n<s>u:why<end>\n<s>a:[so<end>]"),
        ({}, "<s>s:be<end>\n<s>u:hi<end>\n<s>a:[yo<end>]\n<s>u:why<end>\n<s>a:[so<end>]"),
    ],
)
def test_tokens_and_labels(tokenizer, keys, expected):
    encoded = template(tokenizer, **keys).encode("be", TURNS, keys.get("max_length"))
    assert spelled(tokenizer, encoded) == expected
    assert encoded.cut == ("max_length" in keys)


def test_a_template_that_trims_and_an_answer_that_repeats_the_prompt(tokenizer):
    encoded = template(tokenizer).encode("", [Turn("a", " a "), Turn("b", "")])
    assert spelled(tokenizer, encoded) == "<s>u:a<end>\n<s>a:[a<end>]\n<s>u:b<end>\n<s>a:[<end>]"


def test_smollm_gets_the_tokens_of_its_own_template(hub_model):
    tokenizer = AutoTokenizer.from_pretrained(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    own = template(tokenizer)
    encoded = own.encode("Be", [Turn("Hi", "Hello there")])
    assert spelled(tokenizer, encoded) == (
        "<|im_start|>systemĊBe<|im_end|>Ċ<|im_start|>userĊHi<|im_end|>Ċ<|im_start|>assistantĊ[HelloĠthere<|im_end|>]"
    )
    assert own.prompt("Be", [Turn("Hi", "Hello there")]) == encoded.tokens[:-3]


def test_padding_with_eos_leaves_the_real_eos_its_label(examples, tokenizer):
    batch = examples.batch([0, 1])
    assert tokenizer.decode(batch["input_ids"][0]) == "</s>" * 9 + "Sbe</s>Phi</s>Ayo</s>"
    assert batch["labels"][0].tolist() == [-100] * 17 + tokenizer.encode("yo</s>") + [-100]
    assert batch["position_ids"][0].tolist() == [0] * 9 + list(range(12))
    assert batch["attention_mask"][0].tolist() == [0] * 9 + [1] * 12


def test_parents_are_skipped_and_replaced_whole(examples, tokenizer):
    skipped = Augmenter(examples, Augment(skip_parent=1), 1, 0).example(0, 1)
    assert spelled(tokenizer, skipped) == "Sbe</s>Pwhy</s>A[so</s>]"
    random = Augmenter(examples, Augment(random_parent=1), 1, 0)
    assert {spelled(tokenizer, random.example(epoch, 0)) for epoch in range(20)} == {
        f"Sbe</s>{first}Phi</s>A[yo</s>]" for first in ("Phi</s>A[yo</s>]", "Pwhy</s>A[so</s>]")
    }


def test_masked_tokens_are_hidden_and_lose_their_labels(examples):
    plain, [masked] = examples.batch([1]), Augmenter(examples, Augment(token_mask=0.5), 1, 0).batches([[1]], [1], 0)
    hidden = masked["attention_mask"] == 0
    assert 0 < hidden.sum() < hidden.numel()
    assert torch.equal(masked["input_ids"], plain["input_ids"].masked_fill(hidden, examples.mask_token))
    assert torch.equal(masked["labels"], plain["labels"].masked_fill(hidden.roll(-1), -100))


def test_the_quantile_is_that_of_the_global_batch(examples):
    [batch] = Augmenter(examples, Augment(), 0.5, 0).batches([[1]], [0, 1], 0)
    assert batch["input_ids"].shape == (1, 13)  # without the first turn, since 21 tokens are more than 17


def test_noise_is_scaled_by_the_unpadded_length():
    noise = forward.neftune_noise(torch.zeros(2, 100, 400), [[1, 96, 4], [2, 100, 100]], 5)
    numpy.testing.assert_allclose(noise.abs().amax((1, 2)), [5 / 40, 5 / 200], rtol=0.01)
    assert not noise[0, :96].any()


def test_each_row_stops_on_its_own(tokenizer):
    stops = generation.StopStrings(template(tokenizer, **SHORT), ["##"], prompt_width=3)
    rows = [tokenizer.encode(text) for text in ("##A a##", "##A abc", "##A b P", "##Ac</s>dd")]
    assert stops(torch.tensor(rows), None).tolist() == [True, False, True, False]
    assert [stops.answer_text(row) for row in rows] == ["a", "abc", "b", "c"]
