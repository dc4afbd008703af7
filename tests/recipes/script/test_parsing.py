import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.recipes.script.line_forms import Context, FormBuilder
from orchestrator.recipes.script.line_labels import Vocabulary
from orchestrator.recipes.script.output import OutputReader
from orchestrator.recipes.script.output_pipes import LineDecoder
from orchestrator.recipes.script.parsed_lines import ParsedLines


def metrics(line, objectives=("score",)):
    readings = OutputReader(objectives, []).read(line, is_stderr=False)
    pairs = (zip(reading.layout.fields, reading.numbers, strict=True) for reading in readings)
    return {field.name: number for of_reading in pairs for field, number in of_reading}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"loss": 0.5, "eval": {"acc": 1}, "name": "a", "done": true, "lr": null}', {"loss": 0.5, "eval/acc": 1}),
        ("{'eval_loss': '0.6931', 'lr': '5e-05', 'epoch': '1'}", {"eval_loss": 0.6931, "lr": 5e-5, "epoch": 1}),
        ("{'a': np.float64(0.5), 'b': tensor(-2., device='cuda:0'), 'c': -inf}", {"a": 0.5, "b": -2, "c": -math.inf}),
        ('12:30:01 INFO step=3 {"loss": 2}', {"step": 3, "loss": 2}),
        ("epoch 3 | loss=0.25, val/acc=93.5% lr=1e-3", {"loss": 0.25, "val/acc": 93.5, "lr": 0.001}),
        ("Epoch: 3/10 - loss: .5 - val_loss: -1.25.", {"Epoch": 3, "loss": 0.5, "val_loss": -1.25}),
        ("a=1,b=2;c = 3", {"a": 1, "b": 2, "c": 3}),
        ("loss=tensor(0.25, grad_fn=<Mean>)", {"loss": 0.25}),
        ("done...loss=2", {"loss": 2}),
        ("date: 2024-01-02 time: 12:30 took: 3.5s size: 1,234 version=1.2.3 level: info id=3fa", {}),
        (" 50%|#####     | 5/10 [00:01<00:01,  4.00it/s, loss=0.3]", {}),
        ("{'loss': __import__('os').getpid()}", {}),
        ("{" * 5000 + "}" * 5000, {}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_metrics_of_a_line(line, expected):
    assert metrics(line) == expected


@pytest.mark.parametrize("line", ["loss=nan", "loss: NaN", '{"loss": NaN}', "{'loss': nan}", "{'loss': 'nan'}"])
def test_nan_is_a_value(line):
    assert math.isnan(metrics(line)["loss"])


def test_an_objective_is_found_by_its_whole_name():
    assert metrics("val loss: 1, acc (top 1)=2", ("val loss", "acc (top 1)")) == {"val loss": 1, "acc (top 1)": 2}
    assert metrics("val_loss=1 train/loss=2 a.loss=3", ("loss",)) == {"val_loss": 1, "train/loss": 2, "a.loss": 3}
    assert metrics('{"val": {"loss": 1}}', ("val.loss",)) == {"val.loss": 1}


PIECES = [
    "loss",
    "Acc@#",
    "top #",
    "val ",
    "valid_#'s ",
    "fold #",
    "[rank #] ",
    "epoch #",
    "[#/#] ",
    "=",
    ": ",
    " ",
    "#.#",
    "#e-#",
    " (#.#)",
]
PIECES += ["loss=#.#", "Acc@# #.#", "top #: #.#", '{"a#": #, "loss": #.#}', "class # ", "step=#", "| k # | #.# |"]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=7), st.randoms(use_true_random=False))
def test_a_line_is_read_alike_after_others_that_differ_only_in_their_digits(pieces, chance):
    def described(reader, line):
        parsed, _ = reader.parse(line)
        form = FormBuilder(objectives, set(), Vocabulary(), 0).build(parsed, parsed.pairs, Context())
        return parsed.heading, form and (form.layout.fields, form.cut_numbers(line), form.cut_position(line), form.run)

    objectives = ("loss", "Acc@1", "top 1")
    used = ParsedLines(objectives, str)
    for _ in range(8):
        line = "".join(chance.choice("015") if character == "#" else character for character in "".join(pieces))
        assert described(used, line) == described(ParsedLines(objectives, str), line)


def test_lines_are_what_a_terminal_would_show():
    data = "10%\r50%\r\x1b[1mloss=1\x1b[0m\r\né\n".encode() + b"\xff\nend"
    lines = LineDecoder()
    found = [line for at in range(len(data)) for line in lines.feed(data[at : at + 1])] + lines.feed(b"")
    assert found == ["loss=1", "é", "\ufffd", "end"]
