import contextlib
import math
import shutil

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import orchestrator
from orchestrator.chains.chain import Chain
from orchestrator.core.values import nest
from orchestrator.spec import expressions
from tests.spec.conftest import GPT, HEAD

shared_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
BASE = {"name": "n", "recipe": "gpt", "data.train": "text.txt", "data.tokenizer": "char"}
RESULT_KEYS = {
    "seed": st.integers(0, 99),
    "model.depth": st.integers(1, 40),
    "model.bias": st.booleans(),
    "optimizer.lr": st.integers(1, 999).map(lambda n: n / 1000),
    "optimizer.betas": st.sampled_from([[0.9, 0.95], [0.8, 0.9]]),
    "train.duration": st.integers(1, 5000),
    "train.batch_size": st.integers(4, 2000),
}
configurations = st.fixed_dictionaries(RESULT_KEYS)


def id_of(spec):
    return orchestrator.plan(spec).trials[0]["id"]


@shared_folder
@given(configurations, st.randoms())
def test_an_id_ignores_order_and_spelling(specs, values, generator):
    items = list((BASE | values).items())
    generator.shuffle(items)
    respelled = "".join(f"{key}: {f'{x:.6E}' if type(x) in (int, float) else x}\n" for key, x in items)
    neutral = {
        "train.micro_batch_size": 2,
        "resources.workers": 2,
        "limits.retries": 9,
        "model.width": 768,
        "name": "m",
    }
    assert id_of(BASE | values) == id_of(nest(dict(items))) == id_of(BASE | values | neutral)
    assert id_of(BASE | values) == specs.plan(respelled, head="").trials[0]["id"]


@shared_folder
@given(configurations, configurations, st.sampled_from(sorted(RESULT_KEYS)))
def test_an_id_changes_with_any_value_that_counts(specs, values, others, key):
    assert (id_of(BASE | values) == id_of(BASE | values | {key: others[key]})) == (values[key] == others[key])


@pytest.mark.parametrize(
    ("head", "file"), [(GPT, "text.txt"), (HEAD, "train.py"), (HEAD + "code: ['*.csv']", "train.csv")]
)
def test_an_id_follows_content_and_not_place(specs, folder, tmp_path_factory, head, file):
    before = specs.plan("", head=head).trials[0]["id"]
    moved = shutil.copytree(folder.folder, tmp_path_factory.mktemp("moved") / "project")
    assert id_of(moved / "sweep.yaml") == before
    (moved / file).write_text((moved / file).read_text() + "\n# more")
    assert id_of(moved / "sweep.yaml") != before


def test_a_neutral_key_counts_when_it_is_an_axis(specs):
    assert specs.gpt("space: {train.micro_batch_size: [1, 2], resources.workers: [1, 2]}").total == 4
    assert specs.plan("").trials[0]["id"] != specs.plan("resources.workers: 2").trials[0]["id"]


@shared_folder
@given(st.lists(st.sets(st.integers(0, 6), min_size=1), min_size=2, max_size=3), st.integers(0, 12))
def test_a_grid_is_its_product_less_the_exclusions(specs, axes, banned):
    text = "space:\n" + "".join(f"  params.a{at}: {sorted(values)}\n" for at, values in enumerate(axes))
    excluded = sum(a + b == banned for a in axes[0] for b in axes[1]) * math.prod(map(len, axes[2:]))
    text += f"where: params.a0 + params.a1 != {banned}"
    if expected := math.prod(map(len, axes)) - excluded:
        assert len({trial["id"] for trial in specs.plan(text).trials}) == expected
    else:
        assert "leaves no trial" in specs.errors(text)[0]


KEYS = (
    "space where params seed seeds objective scheduler search search.start extends name recipe function code resources "
)
KEYS += "tracking limits.time store model model.depth data.path data.train train.duration train.evaluators.a.tasks "
KEYS += "train.callbacks optimizer.groups grid choice range logrange uniform logint normal lognormal value step count "
KEYS += "weights minimize params.x resources.env resources.memory train.load.path top"
TEXTS = [
    "${seed}",
    "${params}",
    "${calc:2**9999}",
    "${env:A,1}",
    "${",
    "${calc:${name}}",
    "${..}",
    "gpt",
    "pbt",
    "5%",
    "",
]
keys = st.sampled_from(KEYS.split())
scalars = st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | st.sampled_from(TEXTS) | st.text(max_size=5)
trees = st.recursive(scalars, lambda x: st.lists(x, max_size=3) | st.dictionaries(keys, x, max_size=3), max_leaves=8)


@settings(shared_folder, max_examples=600)
@given(st.sampled_from([HEAD, GPT]), st.dictionaries(keys | keys.map("space.{}".format), trees, max_size=3))
def test_any_tree_gives_a_plan_or_a_spec_error(specs, folder, head, tree):
    folder.write("sweep.yaml", head)
    with contextlib.suppress(orchestrator.SpecError):
        assert orchestrator.plan("sweep.yaml", tree).to_json()["total"] >= 1


@settings(shared_folder, max_examples=400)
@given(
    st.binary()
    | st.lists(keys | st.sampled_from([*"\n\n\n:[]{},-&*!|>'\"#?<\t1", ": ", "  ", "<<"])).map("".join).map(str.encode)
)
def test_any_text_gives_a_plan_or_a_spec_error(specs, folder, data):
    for start in (b"", HEAD.encode()):
        (folder.folder / "sweep.yaml").write_bytes(start + data)
        with contextlib.suppress(orchestrator.SpecError):
            assert orchestrator.plan("sweep.yaml").total >= 1


class Trap:
    def __getattribute__(self, name):
        assert name == "__class__", f"reached the attribute {name}"  # isinstance asks for it
        return Trap

    def __call__(self, *arguments):
        raise AssertionError("was called")

    def __getitem__(self, index):
        raise AssertionError("was indexed")


PIECES = [
    "a",
    ".",
    "__class__",
    "(",
    ")",
    "()",
    "[0]",
    "__import__('os')",
    "lambda: a",
    " if ",
    " for a in ",
    "min",
    "1",
    "'x'",
]
PIECES += ["*", "**", ",", "f'{a.b}'", ":=", "open", " in ", " or ", "[", "]"]


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
@example("a.__class__.__mro__[0]")
@example("a()")
@example("().__class__")
@example("min(1, key=a)")
@example("9**9**9**9")
@example("'x' * 10**12")
def test_an_expression_reaches_nothing_beyond_its_list(text):
    with contextlib.suppress(expressions.ExpressionError):
        result = expressions.evaluate(text, lambda name: Trap())
        assert type(result) in (Trap, int, float, str, bool, list)


def test_the_priority_counts_in_no_id_and_is_no_axis(specs):
    assert specs.plan("").trials[0]["id"] == specs.plan("resources.priority: 3").trials[0]["id"]
    assert "steers the whole sweep" in specs.errors("space: {resources.priority: [1, 3]}")[0]
    assert "resources.priority" in specs.errors("resources.priority: 0")[0]


def test_an_override_of_the_priority_holds_for_a_whole_chain(specs, folder):
    folder.write("first.yaml", HEAD + "space: {params.x: [1, 2]}")
    folder.write("sweep.yaml", HEAD + "needs: {first: first.yaml}")
    stages = Chain("sweep.yaml", ["resources.priority=3"]).stages
    assert [stage.spec.cells[0].first.resources.priority for stage in stages] == [3, 3]
