"""Params are laid over a config file, and all else in it means to its reader what it did before."""

import copy
import json
import random
import textwrap
import tomllib

import pytest
import yaml
from omegaconf import OmegaConf

from orchestrator.core.redaction import Redactor
from orchestrator.core.values import nest
from orchestrator.recipes.script.config_files.config_file import ConfigFile, parse
from orchestrator.recipes.script.config_files.formats import BrokenFile
from orchestrator.recipes.script.config_files.json_format import to_json
from orchestrator.spec.reading import read_text

AWKWARD = [1e-5, 1e16, -3e-300, 0.1, 2.0, 7, True, "1e-5", "no", "on", "null", "010", "1:30", "2001-01-01", "", " a"]
AWKWARD += ["e5", "_1", "a: b #c", 'it\'s "so"\n\\', "é😀", "<<", "~", [1e-5, "1e-5"], [{"a b": [False]}], []]


def laid(name, text, params):
    file = ConfigFile(name, textwrap.dedent(text))
    assert not list(file.check(nest(params)))
    return file.for_trial(nest(params), {"seed": "3", "folder": "/out"})


def omegaconf(text):
    return OmegaConf.to_container(OmegaConf.create(text))


def core_schema(text):
    return read_text(text, "", None).data()


@pytest.mark.parametrize("reader", [yaml.safe_load, omegaconf, core_schema])
def test_our_values_have_one_type_for_every_yaml_reader(reader):
    params = {f"k{index}": value for index, value in enumerate([*AWKWARD, None, float("inf")])} | {"on": 1}
    assert repr(json.loads(json.dumps(reader(laid("c.yaml", "", params))))) == repr(params)


@pytest.mark.parametrize("reader", [json.loads, yaml.safe_load, core_schema])
def test_our_json_is_read_alike_as_yaml(reader):
    values = {"a": [value for value in AWKWARD if value != "é😀"], "b": {}}
    assert reader(to_json(values)) == reader(to_json(values, margin="")) == values


@pytest.mark.parametrize("reader", [yaml.safe_load, omegaconf])
def test_what_is_not_touched_keeps_its_meaning(reader):
    text = """
        lr: 0.1
        spellings: [2e-5, '2e-5', !!str 3e-5, !!float 1, on, 'on', 010, 1_000, 1:30, 0x1f, ~, .5]
        empty: {a: , b: [x y, 'http://a']}
        reference: ${lr}
        7: seven
        folded: >-
          one
          two

          three
        literal: |+
          kept

        long: a bare text

          over lines
    """
    assert reader(laid("c.yml", text, {"lr": 0.2})) == reader(textwrap.dedent(text)) | {"lr": 0.2}


def test_tags_dates_and_the_header_survive():
    text = """\
        # @package _global_
        day: 2001-01-01
        data: !include data.yaml
        size: !!python/tuple [1, 2]
        opt: !new:torch.optim.Adam {lr: 1}
    """
    assert laid("c.yaml", text, {"opt.lr": 2, "size": [3]}).splitlines() == [
        "# @package _global_",
        "day: 2001-01-01",
        "data: !include 'data.yaml'",
        "size: !!python/tuple [3]",
        "opt: !new:torch.optim.Adam {lr: 2}",
    ]


def test_a_change_to_one_alias_leaves_the_others():
    text = """
        base: &base {lr: &lr 1, inner: {a: 1, b: 2}}
        alias: *base
        merged: {<<: [*base, {lr: 9, c: 3}], own: *lr}
    """
    before = json.loads(json.dumps(yaml.safe_load(textwrap.dedent(text))))
    for path in (["base", "lr"], ["alias", "inner", "a"], ["merged", "inner", "b"], ["merged", "lr"]):
        assert yaml.safe_load(laid("c.yaml", text, {".".join(path): 5})) == with_value(before, path, 5)
    assert "alias: {a: 1, b: 5}" in laid("c.yaml", "{base: &base {a: 1, b: 2}, alias: *base}", {"alias.b": 5})


def test_json_keeps_the_spelling_of_numbers():
    assert laid("c.json", '{"a": 2e-5, "b": 1.10, "c": 1}', {"c": 1e-5}).split() == (
        ["{", '"a":', "2e-5,", '"b":', "1.10,", '"c":', "1.0e-05", "}"]
    )


def test_indexes_dotted_keys_new_sections_and_placeholders():
    text = "{layers: [{size: 1}, {size: 2}], model.lr: 1, unset: null, out: {trial.folder}, seed: '{trial.seed}'}"
    params = {"layers.0.size": 3, "layers[1].act": "relu", "model.lr": 2, "model.depth": 4, "unset.a.b": 1}
    params |= {"unset.a.c": 2, "new.log": "{trial.folder}/log", "x%2Ey": 1}
    assert yaml.safe_load(laid("c.yaml", text, params)) == {
        "layers": [{"size": 3}, {"size": 2, "act": "relu"}],
        "model.lr": 2,
        "model.depth": 4,
        "unset": {"a": {"b": 1, "c": 2}},
        "out": "/out",
        "seed": 3,
        "new": {"log": "/out/log"},
        "x.y": 1,
    }


TOML = """
top = 1  # a comment
day = 2001-01-01
dotted.a = 1
inline = {a = 1, b = {c = 2}}
dotted.b.c = 2
[model.encoder]
depth = 2
[[stages]]
lr = 1e-3
[data]
sizes = [1, 2]
[[stages]]
lr = 1e-4
[stages.extra]
a = 1
[model.decoder]
depth = 3
[only.deep.table]
a = 1
"""


def with_value(tree, path, value):
    changed = copy.deepcopy(tree)
    container = changed
    for key in path[:-1]:
        container = container[key]
    container[path[-1]] = value
    return changed


def random_path(generator, node):
    """Leads to a value, or to a new key of a section."""
    if isinstance(node, dict) and generator.random() < 0.25:
        return [f"q{generator.randrange(99)}"]
    if not isinstance(node, dict | list) or not node:
        return []
    key = generator.choice(list(node) if isinstance(node, dict) else range(len(node)))
    return [key, *(random_path(generator, node[key]) if generator.random() < 0.9 else [])]


@pytest.mark.parametrize("name", ["c.toml", "c.json", "c.yaml"])
def test_any_changes_give_the_merged_values(name):
    tree = tomllib.loads(TOML)
    text, reader = {
        "c.toml": (TOML, tomllib.loads),
        "c.json": (json.dumps(tree, default=str), json.loads),
        "c.yaml": (yaml.safe_dump(tree), yaml.safe_load),
    }[name]
    generator = random.Random(0)
    for _ in range(200):
        expected, params = reader(text), {}
        for path in [random_path(generator, reader(text)) for _ in range(3)]:
            key = ".".join(map(str, path))
            if not any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in params):
                is_new = str(path[-1]).startswith("q")
                params[key] = generator.choice([*AWKWARD, {"z": {"y": 1}}] if is_new else AWKWARD)
                expected = with_value(expected, path, params[key])
        assert reader(laid(name, text, params)) == expected, params


def test_toml_keeps_its_comments():
    assert laid("c.toml", "# first\n[a]\nb = 1  # last\n", {"a.b": 2}) == "# first\n[a]\nb = 2  # last\n"


KEYS = "{learning_rate: 1, save_steps: 1, top_k: 1, bf16: 1, beta1: 1, optimizer: {lr: 1}, name: a, sizes: [1], per_device_train_batch_size: 1}"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("learning_rte", "Did you mean params.learning_rate?"),
        ("learningRate", "Did you mean params.learning_rate?"),
        ("optimiser.lr", "Did you mean params.optimizer.lr?"),
        ("optimizer.lrr", "Did you mean params.optimizer.lr?"),
        ("lr", "Did you mean params.optimizer.lr?"),
        ("name.first", "lies inside name, which is a single value in c.yaml."),
        ("sizes.1", "lies inside sizes, which is a list in c.yaml. Set it by an index from 0 to 0, or as a whole."),
        *((name, None) for name in ("eval_steps", "top_p", "fp16", "beta2", "per_device_eval_batch_size", "model.lr")),
    ],
)
def test_a_param_that_misses_its_key(name, words):
    messages = [finding.message for finding in ConfigFile("c.yaml", KEYS).check(nest({name: 1}))]
    assert [words in message for message in messages] == [True] if words else not messages


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MERGE_BOMB = "a0: &a0 {x: 1}\nb0: &b0 {y: 1}\n" + "".join(
    f"{name}{n + 1}: &{name}{n + 1} {{<<: [*a{n}, *b{n}]}}\n" for n in range(40) for name in "ab"
)


@pytest.mark.parametrize(
    ("name", "data", "line", "words"),
    [
        ("c.yaml", b"a: 1\nb: [\nc", 3, "expected ','"),
        ("c.yaml", b"a: 1\n---\nb: 2", 2, "expected a single document"),
        ("c.yaml", b"a: 1\nb: \x01", 2, "special characters"),
        ("c.yaml", b"- 1", 1, "must be a mapping"),
        ("c.yaml", b"a: &a [*a]", 1, "levels deep"),
        ("c.yaml", BOMB.encode(), None, "expands to more than"),
        ("c.json", b'{\n"a": 1,\n}', None, "Expecting property name|trailing comma"),
        ("c.json", b"[" * 100_000, 1, "levels deep"),
        ("c.toml", b"a = 1\nb = = 2", 2, "Invalid value"),
        ("c.toml", b"[t]\na = 1\na = 2\n", 3, "overwrite"),
        ("c.toml", b" " * (2**20 + 1), 1, "larger than 1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_broken_files(name, data, line, words):
    with pytest.raises(BrokenFile, match=words) as caught:
        parse(name, data)
    assert line in (None, caught.value.line)


def test_merges_of_merges_take_no_exponential_time():
    assert parse("c.yaml", MERGE_BOMB.encode()).untouched_texts({})["a40.y"] == "1"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_from_windows(encoding):
    file = parse("c.yaml", "# über\r\nname: é\r\nlr: 1\r\n".encode(encoding))
    assert yaml.safe_load(file.for_trial({"lr": 2}, {})) == {"name": "é", "lr": 2}


def test_secrets_are_taken_out():
    text = """
        base: &base {hf_token: hf_abcdef123}  # known-value-9
        merged: {<<: *base, db: 'postgresql://me:pass-w0rd@host/db', sort_key: input_ids, eos_token: <|im_end|>}
    """
    kept = ConfigFile("c.yaml", text).without_secrets(Redactor({"${env:A}": "known-value-9"}))
    assert kept == text.replace("hf_abcdef123", "REDACTED").replace("pass-w0rd", "REDACTED").replace(
        "known-value-9", "REDACTED"
    )
    assert ConfigFile("c.json", r'{"api_key": "abc\/def123"}').without_secrets(Redactor()) is None
