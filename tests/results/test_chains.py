"""What a spec takes from the sweeps that it needs. Their ledgers are written directly."""

import contextlib
import json
import math

import pytest

import orchestrator
from orchestrator.core.records import Start
from orchestrator.planning.summary import plan_summary
from orchestrator.store.journal import Journal
from orchestrator.store.requests import Requests
from tests.results import ledgers, test_scaling
from tests.support import samples

HEAD = "recipe: function\nfunction: train.py:main\nobjective: {minimize: loss}\ntracking: false\n"
FIRST = (
    HEAD + "params: {lr: 1, units: 1, note: plain}\nspace: {params.lr: [0.001, 0.01, 0.1], params.units: [10, 20]}\n"
)
SECOND = "extends: first.yaml\nneeds: {first: first.yaml}\n"


def score(params, seed):
    return abs(math.log10(params["lr"]) + 2.1) + 1 / params["units"]


@pytest.fixture
def specs(folder):
    folder.write("train.py", "def main(params, trial): return 0\n")
    folder.write("first.yaml", FIRST)
    return folder


def plan(specs, text, *overrides, head=SECOND):
    specs.write("second.yaml", head + text)
    return orchestrator.plan("second.yaml", overrides)


def params(planned):
    return [trial["config"]["params"] for trial in planned.trials]


def test_before_it_has_run_the_plan_shows_what_is_unknown(specs):
    planned = plan(specs, "params: {lr: '${best:first,params.lr}', units: 5, note: '${calc:params.lr * 2}'}\nseeds: 2")
    unknown = {"params.lr": "${best:first,params.lr}", "params.note": "${calc:params.lr * 2}"}
    assert planned["unknown"] == unknown and planned.total == 2
    assert planned["needs"] == [{"name": "first", "total": 6, "done": 0, "finished": False, "unknown": {}}]
    assert planned.trials[0]["id"] is None and params(planned)[0]["lr"] == unknown["params.lr"]
    assert "not known yet" in plan_summary(planned.details) and not (specs.folder / "runs").exists()
    assert orchestrator.results("second.yaml").trials == []


def test_an_id_covers_the_resolved_values_and_nothing_else(specs):
    ledgers.write("first.yaml", score)
    found = plan(
        specs,
        "params: {lr: '${best:first,params.lr}', units: '${best:first,units}', note: '${best:first,params.note}'}",
    )
    written = plan(specs, "params: {lr: 0.01, units: 20}", head="extends: first.yaml\n")
    assert found.trials == written.trials and found["unknown"] == {} and found.warnings == []


def test_near_searches_around_the_winner_in_its_own_type(specs):
    ledgers.write("first.yaml", score)
    space = plan(
        specs, "space: {params.lr: {near: first, factor: 4}, params.units: {near: first}}"
    ).details.spec.document.space
    assert [str(axis) for axis in space.values()] == ["loguniform 0.0025 to 0.04", "logint 7 to 60"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("space: {pick: {top: first, count: 3}}", [(0.01, 20), (0.01, 10), (0.001, 20)]),
        ("params.units: 99\nspace: {pick: {top: first, count: 2}}", [(0.01, 99), (0.001, 99)]),
        ("space: {pick: {top: first, count: 1}, params.units: [1, 2]}", [(0.01, 1), (0.01, 2)]),
        ("params.units: 5\nspace: {params.lr: {top: first, count: 2}}", [(0.01, 5), (0.001, 5)]),
    ],
)
def test_top_takes_the_place_of_inherited_axes_and_yields_to_its_own(specs, text, expected):
    assert plan(specs, text).total == len(expected)
    ledgers.write("first.yaml", score)
    assert [(x["lr"], x["units"]) for x in params(plan(specs, text))] == expected


def test_a_third_stage_may_extend_the_second(specs):
    ledgers.write("first.yaml", score)
    plan(specs, "space: {params.lr: {near: first}}\nsearch.trials: 3")
    specs.write(
        "third.yaml", "extends: second.yaml\nneeds: {second: second.yaml}\nspace: {pick: {top: second, count: 2}}"
    )
    assert [x["name"] for x in orchestrator.plan("third.yaml")["needs"]] == ["first", "second"]
    best = ledgers.write("second.yaml", score).trials[:2]
    assert [x["id"] for x in orchestrator.plan("third.yaml").trials] == [x["id"] for x in best]
    specs.write("third.yaml", "extends: second.yaml")
    with pytest.raises(orchestrator.SpecError, match="first is not in needs, which is not inherited"):
        orchestrator.plan("third.yaml")


def test_near_and_top_are_ordinary_keys_where_they_name_no_need(specs):
    planned = plan(
        specs, "space: {params.camera: {near: [0.1, 0.2], top: left}}", head=HEAD + "needs: {first: first.yaml}\n"
    )
    assert params(planned) == [{"camera": {"near": x, "top": "left"}} for x in (0.1, 0.2)]


def test_inline_needs_and_overrides(specs):
    inline = "needs: {quick: {extends: first.yaml}}\nparams.lr: ${best:quick,params.lr}\nstore: kept\n"
    planned = plan(specs, inline, "needs.quick.params.units=3", head=HEAD)
    assert (planned.needs[0].details.store.address, planned.needs[0].total) == (
        str(specs.folder / "kept/second-quick"),
        3,
    )
    assert plan(specs, "", "store=other").needs[0].details.store.address == str(specs.folder / "other/first")
    assert "needs" not in plan(specs, "", "needs=null").to_json()


def test_a_sweep_that_two_others_need_runs_once(specs):
    specs.write("side.yaml", SECOND)
    planned = plan(specs, "needs: {first: ./first.yaml, side: side.yaml}", head=HEAD)
    assert [x.name for x in planned.needs] == ["first", "side"]


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("", ["needs.first.needs.back=second.yaml"], "cycle: second.yaml -> first.yaml -> second.yaml"),
        ("", ["needs.me=second.yaml"], "cycle"),
        ("", ["needs.first=none.yaml"], "none.yaml"),
        ("", ["needs.first=3"], "takes the path of a spec"),
        ("", ["needs.first.search.trails=3"], "search.trials"),
        ("", ["needs.deeper.search.trials=3"], "needs.OTHER.needs.deeper.KEY=VALUE"),
        ("name: s", ["needs=null", "needs.a={extends: first.yaml, name: s}"], "two sweeps of this chain are named s"),
        ("name: first", [], "two sweeps of this chain are named first"),
        ("params.lr: ${best:frist,params.lr}", [], "frist is not in needs"),
        ("params.lr: ${best:first,params.rl}", [], "has no key params.rl"),
        ("params.lr: ${best:first}", [], "write ${best:NAME,KEY}"),
        ("search.trials: ${best:first,units}", [], "steers the sweep"),
        ("params.lr: {near: first, factor: 3}", [], "only under `space`"),
        ("space: {params.lr: {near: frist, factor: 3}}", [], "frist is not in needs"),
        ("space: {params.lr: {near: first, factor: 1}}", [], "above 1"),
        ("space: {params.note: {near: first}}", [], "needs a number above zero"),
        ("params.lr: ${best:first,lr}", ["needs.first.objective=[{minimize: a}, {minimize: b}]"], "Pareto front"),
        ("params.note: ${weights:first}", ["needs.first.checkpoints.save=none"], "keeps no weights"),
        ("params.lr: ${fit:first,params.note}", [], "does not tune params.note"),
        ("params.lr: ${fit:first,params.lr}", [], "cannot be told before it runs"),
        ("params.lr: ${fit:first,params.lr,params.units,100}", [], "has 2 sizes"),
    ],
)
def test_mistakes_surface_before_anything_has_run(specs, text, overrides, message):
    with pytest.raises(orchestrator.SpecError) as raised:
        plan(specs, text, *overrides)
    assert message in str(raised.value)


def test_a_mistake_that_only_some_winners_bring_is_a_warning(specs):
    specs.write("first.yaml", json.dumps(samples.gpt(specs.folder) | {"space": {"model.heads": [2, 8]}}))
    planned = plan(specs, "model: {width: 20, heads: '${best:first,model.heads}'}")
    assert "With some of the possible winners, model.heads is 8" in planned.warnings[0]
    with pytest.raises(orchestrator.SpecError, match="does not divide"):
        plan(specs, "model: {width: 21, heads: '${best:first,model.heads}'}")


def test_a_winner_at_an_edge_and_a_sweep_without_one_are_named(specs):
    text = "params: {lr: '${best:first,params.lr}', units: 1}"
    ledgers.write("first.yaml", lambda params, seed: ([], "failed", "boom"))
    assert "first has no winner" in plan(specs, text).warnings[0]
    ledgers.write("first.yaml", lambda params, seed: params["lr"])
    assert "first: The best params.lr, 0.001, is at the lower edge" in plan(specs, text).warnings[0]
    assert "first: All 2 values of params.units gave identical curves" in plan(specs, text).warnings[1]
    assert plan(specs, text).warnings[0].endswith("'needs.first.space.params.lr=[0.0001, 0.001, 0.01, 0.1]'")
    planned = plan(specs, text, "needs.first.space.params.units=[10, 20, 30]")
    assert "first is unfinished: 6 of its 9 trials" in planned.warnings[0] and planned["unknown"]


def test_a_value_that_changed_in_mid_run_is_no_single_value(specs):
    winner = ledgers.write("first.yaml", lambda params, seed: [9, score(params, seed)]).outcome.ranking.best.trial
    config = winner.config | {"params": winner.config["params"] | {"lr": 0.5}}
    change = {"step": 1, "donor": winner.id, "params": winner.params | {"params.lr": 0.5}, "config": config}
    again = [Start(winner.id, ledgers.START, 1, True, change, 0, "cpu", None), winner.reports[1]]
    again.append(ledgers.StateChange(winner.id, "completed"))
    ledgers.write("first.yaml", lambda params, seed: [9, score(params, seed)], extra=again)
    assert params(plan(specs, "params: {lr: 1, units: '${best:first,units}'}"))[0]["units"] == 20
    for text in ("params.lr: ${best:first,lr}", "space: {pick: {top: first}}"):
        with pytest.raises(orchestrator.SpecError, match="changed in mid-run"):
            plan(specs, text)


def test_a_secret_stays_one_in_the_next_sweep(specs, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    specs.write("first.yaml", FIRST.replace("plain", "'${env:TOKEN}'"))
    ledgers.write("first.yaml", score)
    planned = plan(specs, "params.token: ${best:first,note}", head=HEAD + "needs: {first: first.yaml}\n")
    assert planned.details.listed[0].config.params == {"token": "hunter2-hunter2"} and "hunter2" not in json.dumps(
        planned.to_json()
    )


@pytest.mark.parametrize("value", ["${weights:first}", "--from=${weights:first}/w"])
def test_weights_count_by_their_content(specs, value):
    def first_id(store, content):
        specs.write("first.yaml", f"{FIRST}store: {store}")
        ledgers.write("first.yaml", score, weights={"w": content})
        return plan(specs, f"params.note: '{value}'").trials[0]["id"]

    assert first_id("a", "one") == first_id("b", "one") != first_id("c", "two")


def test_a_law_gives_each_trial_its_own_value(specs):
    ledgers.write(ladder := test_scaling.ladder_spec(specs.folder), test_scaling.train)
    keys = {
        "params": {"size": 1, "tokens": 2e10, "lr": "${fit:ladder,params.lr}"},
        "space": {"params.size": [1e9, 4e9]},
    }
    planned = orchestrator.plan(ladder | keys | {"name": "large", "needs": {"ladder": ladder}})
    expected = [orchestrator.fit(ladder, at=(size, 2e10))["at"]["settings"]["params.lr"] for size in (1e9, 4e9)]
    assert [x["lr"] for x in params(planned)] == expected and expected[0] == pytest.approx(2 * expected[1], rel=0.2)
    assert any("13 times beyond the ladder" in text for text in planned.warnings)


def test_stop_reaches_the_stage_that_is_running(specs):
    store = ledgers.write("first.yaml", score).outcome.store
    plan(specs, "")
    with contextlib.closing(Journal(store)) as journal:
        specs.sweep("stop", "second.yaml")
        assert Requests(store, journal.claim.epoch).names() == ["stop"]


def test_top_keeps_what_its_sweep_took_from_another_and_names_what_it_drops(specs):
    ledgers.write("first.yaml", score, weights={"w": "1"})
    plan(specs, "params: {units: '${best:first,units}', note: '${weights:first}', size: 7}")
    best = ledgers.write("second.yaml", lambda params, seed: params["lr"]).outcome.ranking.best.trial
    specs.write("base.yaml", "params: {lr: 1, units: 1, note: plain, size: 7}")
    specs.write(
        "third.yaml", HEAD + "extends: base.yaml\nneeds: {second: second.yaml}\nspace.pick: {top: second, count: 1}"
    )
    assert orchestrator.plan("third.yaml").trials[0]["id"] == best.id
    specs.write("base.yaml", "params: {lr: 1, units: 1, note: plain, size: 8}")
    assert "here params.size is 8, not 7" in orchestrator.plan("third.yaml").warnings[-1]
    assert not any("params.size" in text for text in orchestrator.plan("third.yaml", ["params.size=8"]).warnings)


def test_a_stage_that_a_new_winner_gives_more_trials_is_unfinished(specs):
    ledgers.write("first.yaml", score)
    plan(specs, "params.lr: 1\nspace.params.units: [10, 20, 30]\nwhere: params.units <= ${best:first,units}")
    ledgers.write("second.yaml", lambda params, seed: 1)
    specs.write("first.yaml", FIRST.replace("[10, 20]", "[10, 20, 30]"))
    ledgers.write("first.yaml", score)
    specs.write("third.yaml", HEAD + "needs: {second: second.yaml}")
    assert [x["finished"] for x in orchestrator.plan("third.yaml")["needs"]] == [True, False]


def test_near_reads_a_whole_number_among_fractions_as_a_float(specs):
    specs.write("first.yaml", FIRST.replace("[0.001, 0.01, 0.1]", "[0.1, 1, 10]"))
    ledgers.write("first.yaml", lambda params, seed: abs(params["lr"] - 1))
    assert (
        str(plan(specs, "space.params.lr: {near: first, factor: 2}").details.spec.document.space["params.lr"])
        == "loguniform 0.5 to 2"
    )
    assert "read as ordinary keys" in plan(specs, "space.params.lr: {near: frist}", head=HEAD).warnings[0]


def test_a_law_is_that_of_the_asking_trials_own_optimizer(specs):
    def train(params, seed):
        best, wins = (0.001, params["size"] > 5e7) if params["kind"] == "adam" else (0.016, params["size"] < 5e7)
        return test_scaling.loss(params["size"], 1e9) - 0.01 * wins + math.log(params["lr"] / best) ** 2

    ladder = test_scaling.ladder_spec(specs.folder)
    ladder["space"] |= {"params.kind": ["adam", "sgd"], "params.tokens": [1e9]}
    ledgers.write(ladder, train)
    assert "different params.kind" in orchestrator.fit(ladder).warnings[0]
    keys = {
        "params": {"size": 1e9, "tokens": 1e9, "lr": "${fit:ladder,lr}", "kind": ""},
        "space": {"params.kind": ["adam", "sgd"]},
    }
    planned = orchestrator.plan(ladder | keys | {"name": "large", "needs": {"ladder": ladder}})
    assert [x["lr"] for x in params(planned)] == pytest.approx([0.001, 0.016]) and "0.001, 0.016" in plan_summary(
        planned.details
    )


def test_an_adapter_is_no_model(specs):
    specs.write("first.yaml", json.dumps(samples.chat(specs.folder)))
    with pytest.raises(orchestrator.SpecError, match="LoRA adapter"):
        plan(specs, "model.name: ${weights:first}")
    assert set(plan(specs, "train.load.path: ${weights:first}").unknown) == {"train.load.path"}
