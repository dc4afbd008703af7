"""The tokens and labels of each layout. What is learned stands in brackets."""

import json

import pytest

from orchestrator.core.errors import TrialError
from orchestrator.data.tables import Files
from orchestrator.recipes.chat import prepared, scores
from orchestrator.recipes.chat.examples import Augmenter, Conversations
from orchestrator.recipes.chat.sections import Augment
from orchestrator.training.padding import Layout
from tests.recipes.chat.conftest import TEMPLATE, make_tokenizer
from tests.recipes.chat.test_tokens import SHORT, spelled, template

# As those of current models do, it shows reasoning only after the last prompt.
WITH_TOOLS = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set ns.last = loop.index %}{% endif %}{% endfor %}"
    "{% if tools %}T:{{ tools | map(attribute='function.name') | join(',') }} {% endif %}{{ '!' if loud }}"
    "{% for m in messages %}<s>{{ m.role[0] }}{{ '=' + m.name if m.name and m.role == 'user' }}:"
    "{% if m.reasoning_content and loop.index > ns.last %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content | trim }}{% for c in m.tool_calls or [] %}@{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)
CALL = {"name": "add", "arguments": '{"a": 1}'}
TOOL = {"name": "add", "parameters": {}}
USED_TOOL = 'T:add <s>u:q<end><s>a:[@add{"a": 1}<end>]<s>t:2<end><s>a:[two<end>]'
M, TRL = {"messages": "messages"}, {"prompt": "prompt", "answer": "completion"}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


Q, A = say("user", "q"), say("assistant", "a")
CALLING = say("assistant", None, tool_calls=[{"id": "c", "type": "function", "function": CALL}])
OPENAI_TOOLS = {
    "messages": [Q, CALLING, say("tool", "2", tool_call_id="c"), say("assistant", "two")],
    "tools": [{"type": "function", "function": TOOL}],
}
LAYOUTS = {
    "alpaca": (
        {"instruction": "q", "input": "i", "output": "a", "system": "s", "history": [["h", "r"]]},
        {"system": "system", "history": "history", "prompt_separator": " "},
        "<s>s:s<end><s>u:h<end><s>a:[r<end>]<s>u:q i<end><s>a:[a<end>]",
    ),
    "openai": (
        {"messages": [say("developer", "s"), Q | {"name": "ann"}, A | {"weight": 0}, Q, Q, A | {"weight": 1}]},
        M,
        "<s>s:s<end><s>u=ann:q<end><s>a:a<end><s>u:q<end><s>u:q<end><s>a:[a<end>]",
    ),
    "openai parts and refusal": (
        {"messages": [say("user", [{"type": "text", "text": x} for x in "qr"]), say("assistant", None, refusal="no")]},
        M,
        "<s>u:qr<end><s>a:[no<end>]",
    ),
    "openai greeting": ({"messages": [A, Q, A]}, M, "<s>a:[a<end>]<s>u:q<end><s>a:[a<end>]"),
    "openai last weight": ({"messages": [Q, A, Q, A | {"weight": 0}]}, M, "<s>u:q<end><s>a:[a<end>]"),
    "tools that datasets has filled": (
        {
            "messages": [Q, say("assistant", "", tool_calls=[{"name": "add", "args": {"b": None, "a": 1}}])],
            "tools": [{"name": "add", "parameters": {"properties": {"a": {}, "b": None}}}],
        },
        M,
        'T:add <s>u:q<end><s>a:[@add{"a": 1}<end>]',
    ),
    "a result that is data": (
        {"messages": [Q, CALLING, say("tool", [{"url": "u", "text": "t"}]), A]},
        M,
        '<s>u:q<end><s>a:[@add{"a": 1}<end>]<s>t:[{"url": "u", "text": "t"}]<end><s>a:[a<end>]',
    ),
    "a message as an answer's text": (
        {"prompt": "q", "completion": json.dumps(Q)},
        TRL,
        f"<s>u:q<end><s>a:[{json.dumps(Q)}<end>]",
    ),
    "openai tools": (OPENAI_TOOLS, M, USED_TOOL),
    "openai functions": (
        {
            "messages": [
                Q,
                say("assistant", None, function_call=CALL),
                say("function", "2", name="add"),
                A | {"content": "two"},
            ],
            "functions": [TOOL],
        },
        M,
        USED_TOOL,
    ),
    "sharegpt": (
        {"messages": shared(("human", "q"), ("gpt", "a")), "system": "s"},
        {**M, "system": "system"},
        "<s>s:s<end><s>u:q<end><s>a:[a<end>]",
    ),
    "sharegpt tools": (
        {
            "messages": shared(
                ("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "2"), ("gpt", "two")
            ),
            "tools": json.dumps([TOOL]),
        },
        M,
        USED_TOOL,
    ),
    "trl": (
        {"prompt": [say("system", "s"), Q, A, Q], "completion": [A], "chat_template_kwargs": {"loud": True}},
        TRL,
        "!<s>s:s<end><s>u:q<end><s>a:a<end><s>u:q<end><s>a:[a<end>]",
    ),
    "trl as text": ({"prompt": repr([Q]), "completion": json.dumps([A])}, TRL, "<s>u:q<end><s>a:[a<end>]"),
    "trl with the prompt repeated": ({"prompt": "q", "completion": [Q, A]}, TRL, "<s>u:q<end><s>a:[a<end>]"),
    "trl texts": ({"text": "all of it"}, {"text": "text"}, "[all of it</s>]"),
    "json as an answer": (
        {"prompt": "q", "completion": '{"role": "cook"}'},
        TRL,
        '<s>u:q<end><s>a:[{"role": "cook"}<end>]',
    ),
    **{
        key: ({"messages": [Q, A | {key: "hm"}]}, M, "<s>u:q<end><s>a:[(hm)a<end>]")
        for key in ("reasoning_content", "thinking", "reasoning")
    },
}


@pytest.fixture
def prepare(tmp_path, table):
    def prepare(rows, keys, jinja=WITH_TOOLS):
        tokenizer, files = make_tokenizer(jinja), Files(table(rows, "rows.jsonl"))
        own = template(tokenizer, **keys, train_on_validation=True, validation_fraction=0.999)
        prepared.write({"train": files}, own, tmp_path)
        split = prepared.Prepared(tmp_path, "train")
        split.spelled, split.template = [spelled(tokenizer, split[at]) for at in range(len(split))], own
        split.said = list(dict.fromkeys(text.replace(f"{tmp_path}/", "") for text in prepared.warnings(tmp_path)))
        return split

    return prepare


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(prepare, name):
    row, keys, expected = LAYOUTS[name]
    split = prepare([row], keys)
    assert (split.spelled, split.said) == ([expected], [])


def test_markers_spell_any_order_as_the_saved_template_does(prepare):
    messages = [A, say("system", "s"), Q, Q, A]
    split = prepare([{"messages": messages}], M | SHORT)
    assert split.spelled == ["A[a</s>]Ss</s>Pq</s>Pq</s>A[a</s>]"]
    rendered = split.template.tokenizer.apply_chat_template(
        messages, chat_template=split.template.jinja, tokenize=False
    )
    assert rendered == split.spelled[0].replace("[", "").replace("]", "")


@pytest.mark.parametrize(
    ("row", "keys", "jinja", "said"),
    [
        ({"messages": [Q, A | {"reasoning_content": "hm"}]}, M, TEMPLATE, "template leaves out this row's reasoning"),
        ({"messages": [Q, A | {"reasoning_content": "hm"}]}, M, None, "markers leave out this row's reasoning"),
        ({"messages": [Q, A | {"thinking": "hm"}, Q, A]}, M, WITH_TOOLS, "in earlier turns"),
        ({"messages": [Q, say("assistant", "<think>x</think>a")]}, M, TEMPLATE, None),
        (
            {"messages": [Q, say("assistant", "<think>x</think>a")]},
            M,
            TEMPLATE.replace("m['content']", "m['content'].split('</think>')[-1]"),
            "leaves out this row's reasoning",
        ),
        ({"messages": [Q | {"name": "ann"}, A]}, M, TEMPLATE, "leaves out this row's name"),
        ({"messages": [Q, A | {"train_detail": [1]}]}, M, TEMPLATE, "leaves out this row's train_detail"),
        ({"messages": [Q | {"train": True}, A]}, M, TEMPLATE, "only data.mask_prompt: false"),
        ({"messages": [Q, A], "tools": [TOOL]}, M, TEMPLATE, "leaves out this row's tools"),
        ({"messages": [Q, A], "chat_template_kwargs": {"loud": 1}}, M, TEMPLATE, "leaves out this row's loud"),
        ({"messages": [Q, A], "system": "s"}, M, TEMPLATE, "does not use: system (to use it, set data.system)"),
        ({"messages": [say("system", "t"), Q, A], "s": "s"}, {**M, "system": "s"}, TEMPLATE, "another system text"),
        ({"messages": [Q, A], "sample_weight": 2, "rejected": "b"}, M, TEMPLATE, "use: sample_weight, rejected."),
        ({"messages": [Q, A], "id": 1, "source": "x", "prompt_id": 2, "history": []}, M, TEMPLATE, None),
        ({"messages": [Q, A], "tools": "hammer, saw"}, M, TEMPLATE, "holds no definitions of functions"),
        ({"messages": [Q, A], "kto_tag": False}, M, TEMPLATE, "marks as bad are learned too"),
        ({"instruction": "q", "output": 4}, {}, TEMPLATE, "output is a number"),
        ({"instruction": "q", "output": ""}, {}, TEMPLATE, "an empty answer"),
    ],
)
def test_what_is_left_out_is_named_once(prepare, row, keys, jinja, said):
    assert [said in text for text in prepare([row] * 3, keys, jinja).said] == [True] * bool(said)


@pytest.mark.parametrize(
    ("row", "keys", "jinja", "said"),
    [
        (OPENAI_TOOLS, M, TEMPLATE, "leaves out this row's tool call"),
        (OPENAI_TOOLS, M, None, "markers cannot spell"),
        ({"messages": [{"role": "user", "text": "q"}, A]}, M, None, "without the key content"),
        ({"messages": [Q | {"name": "\ud83d"}, A]}, M, WITH_TOOLS, "not valid Unicode"),
        ({"messages": [Q, A, Q]}, M, None, "must end with an answer"),
        ({"messages": shared(("human", "q"), ("human", "q"), ("gpt", "a"))}, M, None, "must alternate"),
        ({"messages": [Q, say("critic", "x"), A]}, M, None, "the role 'critic'"),
        ({"messages": [Q, A | {"weight": 0.5}]}, M, None, "neither 0 nor 1"),
        ({"messages": [say("user", [{"type": "image_url", "image_url": {}}]), A]}, M, None, "of the type image_url"),
        ({"messages": [Q, say("assistant", {"a": 1})]}, M, None, "is a mapping with the keys a"),
        ({"messages": [Q, A | {"function_call": CALL | {"arguments": "{"}}]}, M, WITH_TOOLS, "not a JSON object"),
        ({"messages": [Q, A], "chat_template_kwargs": {"chat_template": "x"}}, M, TEMPLATE, "sets chat_template"),
        ({"prompt": "q", "completion": ["a", "b"]}, TRL, None, "completion is a list of texts"),
        ({"prompt": "q", "completion": {"text": ["a"], "answer_start": [1]}}, TRL, None, "SQuAD"),
        ({"prompt": {"messages": [Q]}, "completion": "a"}, TRL, None, "which data.messages reads"),
        ({"prompt": [1, 2], "completion": "a"}, TRL, None, "seem to be tokens"),
    ],
)
def test_a_bad_row_is_refused_or_skipped(prepare, row, keys, jinja, said):
    rows = [{"messages": [Q, A]} if keys is M else {"prompt": "q", "completion": "a"}, row]
    with pytest.raises(TrialError, match=f"rows.jsonl:2: .*{said}.*data.skip_invalid"):
        prepare(rows, keys, jinja)
    split = prepare(rows, keys | {"skip_invalid": True}, jinja)
    assert (len(split), split.skipped) == (1, 1) and ["1 row is left out" in x for x in split.said] == [True]


def test_a_missing_column_names_the_layout(prepare):
    with pytest.raises(TrialError, match="ShareGPT: set data.messages to conversations"):
        prepare([{"conversations": []}], {})


def test_a_skipped_turn_takes_its_replies_along(prepare):
    links = [(1, None, "a"), (2, 1, None), (3, 2, "b"), (4, 1, "c"), (5, 6, "d"), (6, 5, "e")]
    rows = [{"id": own, "up": up, "instruction": "q", "output": answer} for own, up, answer in links]
    split = prepare(rows, {**SHORT, "parent_id": "up", "skip_invalid": True})
    assert (split.spelled, split.skipped) == (["Pq</s>A[a</s>]", "Pq</s>A[a</s>]Pq</s>A[c</s>]"], 4)


def test_a_call_is_the_reference_and_stays_with_its_result(prepare):
    split = prepare([OPENAI_TOOLS | {"messages": [*OPENAI_TOOLS["messages"], Q, CALLING]}], M)
    turns = split.text.example(0).turns
    assert split.template.reference("", turns) == '@add{"a": 1}'
    assert 'Assistant: [{"name": "add", "arguments": {"a": 1}}]\n\nTool: 2' in scores.transcript(turns)
    augmenter = Augmenter(Conversations(split, split.template, Layout()), Augment(skip_parent=0.5), 1, 0)
    last = '<s>u:q<end><s>a:[@add{"a": 1}<end>]'
    seen = {spelled(split.template.tokenizer, augmenter.example(epoch, 0)) for epoch in range(12)}
    assert seen == {USED_TOOL + last, f"T:add {last}"}


def test_a_template_that_joins_arguments_to_text_is_given_text(prepare):
    jinja = WITH_TOOLS.replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert prepare([OPENAI_TOOLS], M, jinja).spelled == [USED_TOOL]
