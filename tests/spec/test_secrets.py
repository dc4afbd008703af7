"""Secrets in specs: what is refused, what counts in ids, and what is stored."""

import json

import pytest

from orchestrator import api
from orchestrator.commands import debug, lookup, slurm
from orchestrator.core.errors import SpecError
from orchestrator.spec import edits, written_secrets
from orchestrator.spec.loading import load
from orchestrator.spec.merging import read_document
from orchestrator.spec.trial_draft import TrialDraft
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.mlflow.target import require_password, target
from tests.support import piped, simulation
from tests.support.simulation import Simulation

FUNCTION = {
    "name": "sim",
    "recipe": "function",
    "function": f"{simulation.__file__}:main",
    "objective": {"minimize": "loss"},
}
SCRIPT = {"name": "s", "recipe": "script", "command": ["echo"], "objective": {"minimize": "loss"}}
ADDRESS = "postgresql://me:made-up-1@host/db"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name, value in {"MY_TOKEN": "made-up-2", "PIN_SECRET": "7", "DATABASE": ADDRESS, "MAX_TOKENS": "64"}.items():
        monkeypatch.setenv(name, value)


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "keys",
    [
        {"params.a": "${env:MY_TOKEN}"},
        {"params.a": "${env:PIN_SECRET}"},
        {"params.a": ["Bearer ${oc.env:MY_TOKEN}"], "arguments": "hydra"},
        {"params.a": "${env:DATABASE}", "arguments": "json"},
        {"params.a": "made-up-2"},
        {"params.a": "${env:UNSET_TOKEN,made-up-3}"},
        {"params.a": "${env:UNSET_TOKEN, 123}"},
        {"params.a": "${oc.env:UNSET_TOKEN,'made-up-3'}"},
        {"params.a": "https://made-up-3@host/repository"},
        {"space": {"params.a": ["plain", "x://me:made-up-3@host"]}},
        {"params.a": "${resources.env.B_TOKEN}", "resources.env.B_TOKEN": "made-up-3"},
        {"params.a": "${env:MY_TOKEN}", "arguments": "env", "command": ["echo", "{params:space}"]},
        {"command": "echo --token ${env:MY_TOKEN}"},
        {"resume": ["--from=${env:DATABASE}"]},
    ],
)
def test_a_secret_on_a_command_line_is_refused(keys):
    with pytest.raises(SpecError, match=r"command line\. Pass it as a variable, with resources\.env") as refusal:
        load(SCRIPT | keys)
    assert "made-up" not in str(refusal.value)


@pytest.mark.parametrize(
    "keys",
    [
        {"params.a": "${env:MAX_TOKENS}", "resources.env.MY_TOKEN": "${env:MY_TOKEN}"},
        {"params.a": "${env:UNSET_TOKEN,none}"},
        {"params.a": ["${env:UNSET_TOKEN,}", "${oc.env:UNSET_TOKEN,null}", "${env:UNSET_TOKEN,'UNSET_TOKEN'}"]},
        {"params.a": ["${env:UNSET_NAME,any-text-1}", "https://account@host/account/repository"]},
        {"params.a": "${env:MY_TOKEN}", "arguments": "env"},
        {"params.a": "${env:DATABASE}", "arguments": "json_file"},
    ],
)
def test_ordinary_values_and_safe_ways_are_taken(keys):
    assert "made-up" not in json.dumps(load(SCRIPT | keys).cells[0].first.shown())


@pytest.mark.parametrize(
    ("value", "variable", "renewed", "is_same_trial"),
    [
        ("${env:MY_TOKEN}", "MY_TOKEN", "made-up-9", True),
        ("${env:PIN_SECRET}", "PIN_SECRET", "8", True),
        ("${env:MAX_TOKENS}/${env:MY_TOKEN}", "MY_TOKEN", "made-up-9", True),
        ("${env:MAX_TOKENS}/${env:MY_TOKEN}", "MAX_TOKENS", "65", False),
        ("${env:DATABASE}", "DATABASE", ADDRESS.replace("made-up-1", "x"), True),
        ("${env:DATABASE}", "DATABASE", ADDRESS.replace("host", "other"), False),
        ("x://me:${env:MAX_TOKENS}@host", "MAX_TOKENS", "65", True),
    ],
)
def test_only_ordinary_values_count_in_the_id(monkeypatch, value, variable, renewed, is_same_trial):
    before = load(FUNCTION | {"params.a": value}).cells[0].first
    monkeypatch.setenv(variable, renewed)
    after = load(FUNCTION | {"params.a": value}).cells[0].first
    assert before.config.params != after.config.params
    assert (before.id == after.id) == is_same_trial


def test_a_search_over_addresses_is_found_again_with_new_passwords(tmp_path):
    def keys(password):
        return {"space": {"params.a": {"choice": [f"x://me:{password}@{host}" for host in "ab"]}}}

    sweep = Simulation(tmp_path, lambda params, *_: float(params["a"].endswith("made-up-3@b")), steps=1)
    assert sorted(trial["score"] for trial in sweep.run(keys("made-up-3")).trials) == [0, 1]
    assert len(sweep.run(keys("made-up-4")).trials) == len(sweep.evaluated) == 2
    assert b"made-up" not in stored_bytes(tmp_path)
    spec = load(FUNCTION | {"store": str(tmp_path)} | keys("made-up-4"))
    assert debug.choose(spec, "best").config.params == {"a": "x://me:made-up-4@a"}


def test_the_default_of_a_credential_is_not_stored_and_does_not_count(tmp_path, monkeypatch):
    keys = {
        "params": {"a": "${env:A_SECRET,made-up-3}", "b": "${env:MY_TOKEN,made-up-4}"},
        "resources.env": {"C_SECRET": "${env:UNSET_NAME,made-up-5}"},
    }
    sweep = Simulation(tmp_path, lambda params, *_: float(params["a"] + params["b"] == "made-up-3made-up-2"), steps=1)
    assert [trial["score"] for trial in sweep.run(keys).trials] == [1]
    assert b"made-up" not in stored_bytes(tmp_path) and b"${env:A_SECRET}" in stored_bytes(tmp_path)
    monkeypatch.setenv("A_SECRET", "made-up-6")
    assert len(sweep.run(keys).trials) == len(sweep.evaluated) == 1
    with pytest.raises(SpecError, match=r"UNSET_TOKEN is not set\. Set it\.$"):
        load(FUNCTION | {"params.a": "${env:UNSET_TOKEN}"})


def test_what_a_trial_puts_into_its_own_environment_stays_hidden(folder):
    train = """
        import os, dotenv

        def main(params, trial):
            for file in (".env", "code/.env", "specs/.env"):
                print("loaded", *dotenv.dotenv_values(file).values())
            os.environ["VAULT_TOKEN"] = "-".join(["made", "up", "6"])  # the store keeps this code
            raise RuntimeError("refused " + os.environ["VAULT_TOKEN"])
    """
    folder.write("code/train.py", train)
    folder.write(".env", "export MY_TOKEN='made-up-3'\nMODEL=model-1\nno assignment")
    folder.write("code/.env", "MY_TOKEN=made-up-4  # a comment")
    folder.write("specs/.env", "DATABASE=x://me:made-up-5@host")
    spec = folder.write("specs/s.yaml", FUNCTION | {"function": "../code/train.py:main", "tracking": False})
    piped.run_chain(folder.folder, spec)
    stored = stored_bytes(folder.folder / "runs")
    assert b"loaded *** model-1" in stored and b"refused ${env:VAULT_TOKEN}" in stored
    assert b"made-up" not in stored


def run_as_earlier_release(sweep, keys, monkeypatch):
    """Return the ids of a run in which the values of secrets count."""
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(TrialDraft, "counted_values", lambda self, validated: validated)
        return {trial["id"] for trial in sweep.run(keys).trials}


@pytest.mark.parametrize("space", [{"params.x": [1, 1.0]}, {"params.x": {"uniform": [0, 1]}}])
def test_an_earlier_releases_trials_are_found_after_a_renewal(tmp_path, monkeypatch, space):
    def keys(password, **changes):
        params = {"x": 0, "token": "Bearer ${env:MY_TOKEN}", "database": f"x://me:{password}@host"}
        search = {"search.trials": 2} if isinstance(space["params.x"], dict) else {}
        return {"params": params, "space": space, "seeds": 2} | search | changes

    sweep = Simulation(tmp_path, lambda params, *_: params["x"] + params["seed"], steps=1)
    ids = run_as_earlier_release(sweep, keys("made-up-3"), monkeypatch)
    monkeypatch.setenv("MY_TOKEN", "made-up-9")
    assert {trial["id"] for trial in sweep.run(keys("made-up-4")).trials} == ids and len(sweep.evaluated) == 4
    for password in ("made-up-5", "made-up-3"):
        monkeypatch.setenv("MY_TOKEN", "made-up-2")
        results = sweep.run(keys(password, seeds=3))
        assert (len(results.trials), len(results.groups), len(sweep.evaluated)) == (6, 2, 6)
    assert ids.isdisjoint(trial["id"] for trial in sweep.run(keys("made-up-3") | {"params.y": 1}).trials)


def test_one_run_with_the_old_values_lets_a_password_in_a_variable_be_renewed(tmp_path, monkeypatch):
    keys = {"params": {"x": 0, "database": "${env:DATABASE}"}, "space": {"params.x": [1, 1.0]}, "seeds": 2}
    sweep = Simulation(tmp_path, lambda params, *_: params["x"] + params["seed"], steps=1)
    ids = run_as_earlier_release(sweep, keys, monkeypatch)
    sweep.run(keys)
    monkeypatch.setenv("DATABASE", ADDRESS.replace("made-up-1", "made-up-9"))
    assert {trial["id"] for trial in sweep.run(keys).trials} == ids and len(sweep.evaluated) == 4
    monkeypatch.setenv("DATABASE", ADDRESS.replace("host", "other"))
    assert ids.isdisjoint(trial["id"] for trial in sweep.run(keys).trials)


@pytest.mark.parametrize(("variable", "value"), [("DATABASE", "x://me:made-up-1@other"), ("MAX_TOKENS", "65")])
def test_an_earlier_trial_is_not_taken_for_one_with_other_ordinary_values(tmp_path, monkeypatch, variable, value):
    keys = {"params": {"token": "${env:MY_TOKEN}", "other": f"${{env:{variable}}}"}}
    sweep = Simulation(tmp_path, lambda *_: 1.0, steps=1)
    ids = run_as_earlier_release(sweep, keys, monkeypatch)
    monkeypatch.setenv(variable, value)
    assert sweep.run(keys).best not in ids


@pytest.mark.parametrize("space", [{"params.x": [1, 1.0]}, {"params.x": {"uniform": [0, 1]}}])
def test_what_an_earlier_release_stored_is_found_and_shown_without_secrets(tmp_path, monkeypatch, space):
    keys = {
        "params": {"x": 0, "token": "${env:MY_TOKEN}", "database": "x://me:made-up-3@host"},
        "resources.env.B_TOKEN": "made-up-4",
        "space": space,
        "seeds": 2,
    }
    if isinstance(space["params.x"], dict):
        keys |= {"search.trials": 2}
    sweep = Simulation(tmp_path, lambda params, *_: params["x"] + params["seed"], steps=1)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(TrialDraft, "counted_values", lambda self, validated: validated)
        earlier_release.setattr(written_secrets, "hide", lambda key, value, redact: value)
        ids = {trial["id"] for trial in sweep.run(keys).trials}
    assert b"made-up-3" in stored_bytes(tmp_path) and b"made-up-4" in stored_bytes(tmp_path)

    history = SweepStore(str(tmp_path), "sim").history()
    assert "made-up" not in repr([history.runs, history.trials])
    assert {trial["id"] for trial in sweep.run(keys).trials} == ids
    assert len(sweep.evaluated) == len(ids) == 4


def test_an_update_carries_no_secret_and_the_driver_keeps_its_own():
    keys = FUNCTION | {"params": {"a": ADDRESS, "b": ""}, "resources.env.B_TOKEN": "made-up-3"}
    running = read_document(keys | {"space": {"params.b": [ADDRESS]}})
    edit = edits.of_document(read_document(keys | {"space": {"params.b": [ADDRESS, "other"]}}))
    assert b"made-up" not in edit
    edited = edits.applied(running, edit)
    assert edited.settings == running.settings
    assert [option.value for option in edited.space["params.b"].options] == [ADDRESS, "other"]
    with pytest.raises(SpecError, match="passes through the store"):
        edits.of_overrides(read_document({}, [f"space.params.b=['{ADDRESS}']"]).overrides)


def test_a_mistake_in_a_spec_is_reported_without_its_secrets():
    for overrides in ([ADDRESS], [f"seed={ADDRESS}"], ["seed=made-up-2"], ["resources.env.B_TOKEN=[made-up-3]"]):
        with pytest.raises(SpecError) as refusal:
            api.plan(FUNCTION, overrides)
        assert "made-up" not in str(refusal.value)


def test_an_address_without_its_password_says_how_to_give_it(tmp_path, monkeypatch):
    with pytest.raises(SpecError, match=r"params.a has \*\*\* for the password"):
        api.plan(FUNCTION | {"params.a": "x://me:***@host"})
    Simulation(tmp_path, lambda *_: 1.0, steps=1).run({"tracking": {"enabled": False, "uri": ADDRESS}})
    assert b"made-up" not in stored_bytes(tmp_path)
    tracking = lookup.find_tracked(str(tmp_path / "sim")).tracking
    with pytest.raises(SpecError, match="set MLFLOW_TRACKING_URI"):
        require_password(target(tracking, str(tmp_path)).uri)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", ADDRESS)
    assert target(tracking, str(tmp_path)).uri == ADDRESS


@pytest.mark.parametrize("word", [f"tracking.uri={ADDRESS}", "resources.env.B_TOKEN=abc", "params.a=made-up-2"])
def test_a_slurm_script_takes_no_secret(word):
    with pytest.raises(SpecError, match="would stand in the script") as refusal:
        slurm.script(load(FUNCTION, [word]), ["sweep.yaml", word], [])
    assert "made-up" not in str(refusal.value)
    assert "${env:DATABASE}" in slurm.script(load(FUNCTION), ["sweep.yaml", "tracking.uri=${env:DATABASE}"], [])


def test_a_credential_that_is_written_out_as_a_variable_leaves_the_id_as_it_is():
    def trial_id(name, value):
        return load(FUNCTION | {f"resources.env.{name}": value}).cells[0].first.id

    assert trial_id("B_TOKEN", "made-up-3") == trial_id("B_TOKEN", "made-up-4")
    assert trial_id("MAX_TOKENS", "3") != trial_id("MAX_TOKENS", "4")
