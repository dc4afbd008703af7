"""Nothing is cut that fits the model, and each text starts with the special tokens that its model expects."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from orchestrator.core.errors import TrialError
from orchestrator.core.records import Warned
from orchestrator.recipes.chat.turns import Turn
from tests.recipes.chat.conftest import TEMPLATE, make_tokenizer
from tests.recipes.chat.test_tokens import SHORT, spelled, template
from tests.support.local import run_trial

texts = st.text("abc ", min_size=1, max_size=30).map(lambda text: f"x{text}x")
conversations = st.lists(st.builds(Turn, texts, texts), min_size=1, max_size=4)


def with_bos(jinja=None):
    tokenizer = make_tokenizer(jinja, bos_token="<s>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "$A $B", [("<s>", 2)])
    return tokenizer


OPENINGS = [(template(with_bos(), **SHORT), "<s>SRULE</s>P"), (template(with_bos(TEMPLATE)), "<s>s:RULE<end>\n<s>u:")]


@given(conversations, st.integers(2, 200), st.sampled_from(OPENINGS))
def test_a_cut_example_keeps_its_opening_and_as_many_of_its_newest_turns_as_fit(turns, limit, case):
    own, opening = case
    endings = [own.encode("RULE", turns[first:]) for first in range(len(turns))]
    fitting = [ending for ending in endings if len(ending.tokens) <= limit]
    encoded = own.encode("RULE", turns, limit)
    assert encoded.cut == (len(endings[0].tokens) > limit)
    if fitting:
        assert encoded[:2] == fitting[0][:2]
    else:
        assert len(encoded.tokens) == len(encoded.labelled) == limit and encoded.labelled[-1]
    prompt = own.prompt("RULE", turns, limit)
    assert len(prompt) <= limit
    for tokens in (encoded.tokens, prompt):
        assert own.tokenizer.decode(tokens).startswith(opening if limit >= 20 else "<s>")


def test_a_long_question_loses_its_middle_and_a_long_answer_its_end():
    own = template(with_bos(), **SHORT)
    long = "first" + "." * 50 + "last"
    assert spelled(own.tokenizer, own.encode("be", [Turn(long, "ok")], 21)) == "<s>Sbe</s>Pfirst.last</s>A[ok</s>]"
    assert spelled(own.tokenizer, own.encode("be", [Turn("why", long)], 17)) == "<s>Sbe</s>Pwhy</s>A[first.]"


def test_several_system_messages_and_the_tools_outlast_the_first_turn():
    own = template(make_tokenizer("{{ tools[0]['type'] if tools }}" + TEMPLATE))
    context = [{"role": role, "content": role} for role in ("system", "user")]
    first = Turn("", "old", context=context, options={"tools": [{"type": "T"}]})
    encoded = own.encode("be", [first, Turn("q", "a")], 40)
    assert spelled(own.tokenizer, encoded) == "T<s>s:be<end>\n<s>s:system<end>\n<s>u:q<end>\n<s>a:[a<end>]"


@pytest.mark.parametrize("text", ["hi", "<s>hi", "<s><s>hi</s>"])
def test_a_whole_text_gets_one_bos_and_one_eos(text):
    own = template(with_bos(), text="text")
    assert own.tokenizer.decode(own.encode("", [Turn("", text, raw=True)]).tokens) == "<s>hi</s>"


@pytest.mark.parametrize("system", ["", "be"])
@pytest.mark.parametrize("keys", [SHORT, {**SHORT, "prompt_start": "<s>P"}])
@pytest.mark.parametrize("adds_bos", [True, False])
def test_markers_begin_as_the_saved_template_does(system, keys, adds_bos):
    own = template(with_bos() if adds_bos else make_tokenizer(), **keys)
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    tokens = own.encode(system, [Turn("hi", "yo")]).tokens
    assert tokens == own.tokenizer.apply_chat_template(messages, chat_template=own.jinja)["input_ids"]
    marker_has_bos = not system and "<s>" in keys["prompt_start"]
    assert (tokens[0] == 2) == (adds_bos or marker_has_bos) and tokens[1] != 2


def test_a_template_without_an_end_gets_the_eos_or_is_refused():
    own = template(make_tokenizer(TEMPLATE.replace("<end>", "")))
    assert spelled(own.tokenizer, own.encode("", [Turn("q", "a")])) == "<s>u:q\n<s>a:[a\n</s>]"
    assert own.tokenizer.decode(own.prompt("", [Turn("q", "a")])) == "<s>u:q\n<s>a:"
    with pytest.raises(TrialError, match="could not learn to stop.*data.template"):
        template(make_tokenizer(TEMPLATE.replace("<end>", "<eot>")))


def test_by_default_only_the_model_limits_an_example(tmp_path, spec, table):
    rows = [("instruction", "output"), ("Q" + "." * 100, "fits"), ("Q" + "." * 200, "too long")]
    spec["data"] = {"train": table(rows), "validation": table([rows[0], ("a", "b")], "validation.csv")}
    outcome = run_trial(tmp_path, spec, {"train.duration": 1})
    path = outcome.store.files.local(outcome.store.trial_folder("trial", "artifacts", "first-batch.csv"))
    with open(path, newline="") as file:
        lengths = {row["learned"]: int(row["tokens"]) for row in csv.DictReader(file) if "u:Q." in row["text"]}
    assert lengths == {"fits<end>": 114, "too long<end>": 128}
    assert "1 of 2 train examples were cut to the model's limit, 128." in [said.text for said in outcome.of(Warned)]


def test_every_max_length_is_scored_on_the_same_tokens(tmp_path, spec):
    spec["train"]["duration"] = 0
    spec |= {"evaluation.metric": "bleu", "generation.max_new_tokens": 4}
    short, long = (run_trial(tmp_path, spec, {"data.max_length": length}).metrics for length in (8, 96))
    assert short == long
