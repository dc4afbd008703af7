"""References, with OmegaConf itself as the judge."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import orchestrator
from tests.support.simulation import Simulation

ENV = {"LR": "0.010", "WORDS": "[a, 'b c', 3]", "MAP": "{a: 1, b: [2.5, null]}", "EMPTY": "", "KEY": "params.a"}
AROUND = {"a": 3, "name": "a", "none": None, "b": {"c": [5, 6], "d": "${.c[1]}", "e": "${..a}"}}
ACCEPTED = [
    "n${params.a}-${params.b.c.0}",
    r"\${a} {x}",
    "${params.b.c}",
    "${params.${params.name}}",
    [1, "${.0}", {"x": 2, "y": "${.x}", "z": "${...a}"}],
    "${oc.env:LR}",
    "${oc.env:EMPTY,unused}",
    "${oc.env:UNSET,12}",
    "${oc.env:UNSET,null}",
    "${oc.env:UNSET,''}",
    "${oc.env:UNSET,'a, {b} c'}/data",
    "${oc.env:UNSET,/data/x-1.csv}",
    "${oc.env:UNSET,${oc.env:ALSO_UNSET,${params.a}}}",
    "${ oc.env : LR }",
    "${oc.select:params.a}",
    "${oc.select:'params.b.c[1]',0}",
    "${oc.select:.b.d}",
    "${oc.select:params.b}",
    "${oc.select:params.absent}",
    "${oc.select:params.absent,1e-3}",
    "${oc.select:params.absent,[1, two]}",
    "${oc.select:params.none,7}",
    "${oc.select:${oc.env:KEY},7}",
    "${oc.decode:${oc.env:LR}}",
    "${oc.decode:${oc.env:WORDS}}",
    "${oc.decode:${oc.env:MAP}}",
    "${oc.decode:${oc.env:UNSET,null}}",
    "${oc.decode:${oc.env:UNSET,True}}",
    "${oc.decode:'${params.a}'}",
    "${oc.create:{x: 1, y: [${params.a}]}}",
    "${oc.create:${oc.env:MAP}}",
    "${oc.dict.keys:params.b}",
    "${oc.dict.values:params.b}",
]
REFUSED = ["${oc.env:UNSET}", "${oc.env:}", "${oc.env:A,b,c}", "${oc.decode:3}", "${oc.nothing:1}", "${oc.select:a[1]}"]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in ENV.items():
        monkeypatch.setenv(name, value)


def theirs(value):
    return OmegaConf.to_container(OmegaConf.create({"params": AROUND | {"value": value}}), resolve=True)["params"]


def ours(specs, value):
    """What the function would be given."""
    return specs.plan(f"params: {json.dumps(AROUND | {'value': value})}").details.spec.cells[0].first.config.params


@pytest.mark.parametrize("value", ACCEPTED, ids=str)
def test_it_gives_the_same_value_of_the_same_type(specs, value):
    assert json.dumps(ours(specs, value), sort_keys=True) == json.dumps(theirs(value), sort_keys=True)


@pytest.mark.parametrize("value", REFUSED)
def test_what_it_refuses_is_a_mistake_at_its_line(specs, value):
    with pytest.raises(OmegaConfBaseException):
        theirs(value)
    with pytest.raises(orchestrator.SpecError, match="^sweep.yaml:4: params.value"):
        ours(specs, value)


ATOMS = st.sampled_from(["1", "-2.5e3", "null", "true", "word", "a b", "'x,}'", "${params.a}", "${oc.env:LR}"])
FORMS = ["${oc.env:UNSET,%s}", "${oc.select:params.absent,%s}", "${oc.decode:${oc.env:UNSET,%s}}", "[%s, 0]", "a%s"]
NESTED = st.recursive(ATOMS, lambda inner: st.builds(str.__mod__, st.sampled_from(FORMS), inner), max_leaves=3)


@given(NESTED)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_nested_resolvers_agree(specs, inner):
    value = f"${{oc.select:params.absent,{inner}}}"
    try:
        expected = theirs(value)
    except OmegaConfBaseException:
        with pytest.raises(orchestrator.SpecError):
            ours(specs, value)
    else:
        assert json.dumps(ours(specs, value), sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize(
    "value",
    [
        "${oc.env:TOKEN}",
        "${oc.decode:${oc.env:TOKEN}}",
        "${oc.create:${oc.env:TOKEN}}",
        "${oc.select:params.absent,${oc.env:TOKEN}}",
        ["${oc.env:UNSET,${oc.env:TOKEN}}"],
    ],
    ids=str,
)
@pytest.mark.parametrize(("name", "trials"), [("TOKEN", 1), ("SETTINGS", 2)])
def test_a_variable_is_never_stored_and_counts_in_the_id_unless_it_is_secret(
    tmp_path, monkeypatch, value, name, trials
):
    value = json.loads(json.dumps(value).replace("TOKEN", name))
    ids = set()
    for secret in ("hunter2-hunter2", "hunter3-hunter3"):
        monkeypatch.setenv(name, f"{{key: {secret}}}")
        simulation = Simulation(tmp_path, lambda params, *_: float(secret in str(params["copy"])), steps=1)  # noqa: B023
        (trial,) = simulation.run({"params": {"value": value, "copy": "${oc.select:params.value}"}}).trials
        ids.add(trial["id"])
        assert trial["score"] == 1
    assert len(ids) == trials and not any(b"hunter" in x.read_bytes() for x in tmp_path.rglob("*") if x.is_file())


def test_an_error_about_a_secret_does_not_quote_it(specs, monkeypatch):
    monkeypatch.setenv("TOKEN", "[hunter2-hunter2")
    for resolver in ("oc.decode", "oc.create", "oc.dict.keys", "oc.deprecated"):
        assert "hunter2" not in str(specs.errors(f"params.x: ${{{resolver}:${{oc.env:TOKEN}}}}"))
