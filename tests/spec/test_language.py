import json

import pytest
from omegaconf import OmegaConf

import orchestrator
from tests.spec.conftest import GPT, HEAD


@pytest.mark.parametrize(
    ("axis", "values"),
    [
        ("[1, 2, 2, 2.0]", [1, 2, 2.0]),
        ("{grid: [a, b]}", ["a", "b"]),
        ("{range: [2, 8], step: 2}", [2, 4, 6, 8]),
        ("{range: [1, 3]}", [1, 2, 3]),
        ("{range: [0, 1], step: 0.33333333333333337}", [0.0, 0.33333333333333337, 0.6666666666666667, 1.0]),
        ("{range: [0.1, 0.7], step: 0.2}", [0.1, 0.3, 0.5, 0.7]),
        ("{logrange: [1e-5, 1e-3], count: 3}", [1e-5, 1e-4, 1e-3]),
        ("{logrange: [16, 128], count: 4}", [16, 32, 64, 128]),
        ("{value: [64, 32]}", [[64, 32]]),
        ("[[1, 2], {a: 1}, null]", [[1, 2], {"a": 1}, None]),
        ("7", [7]),
        ("[no, on, 1:30, 010, 3.10, 1_000, 3E-4, True, '5']", ["no", "on", "1:30", 10, 3.1, 1000, 3e-4, True, "5"]),
    ],
)
def test_grid_forms(specs, axis, values):
    trials = specs.plan(f"space:\n  params.x: {axis}\n").trials
    assert json.dumps([trial["config"]["params"]["x"] for trial in trials]) == json.dumps(values)


def test_variants_pair_values_and_nest(specs):
    text = """
space:
  method:
    grid:
      full: {params.lr: 1}
      lora-1.5:
        params.r: [8, 32]
        params.alpha: "${calc:2 * params.r}"
        kind: {grid: {plain: , dora: {params.dora: true}}}
where: [params.r < 32 or kind == 'plain']
"""
    assert specs.params(text) == [
        {"method": "full", "params.lr": 1},
        {"method": "lora-1.5", "params.r": 8, "params.alpha": 16, "kind": "plain"},
        {"method": "lora-1.5", "params.r": 8, "params.alpha": 16, "kind": "dora", "params.dora": True},
        {"method": "lora-1.5", "params.r": 32, "params.alpha": 64, "kind": "plain"},
    ]
    assert specs.params(text, "method=full") == [{"method": "full", "params.lr": 1}]


def test_each_cell_has_a_search_and_a_finite_one_is_counted(specs):
    text = "space:\n  params.a: [1, 2]\n  params.b: {uniform: [0, 1]}\nsearch.trials: 5\n"
    planned = specs.plan(text)
    assert (planned.total, len(planned.trials)) == (10, 2)
    assert specs.plan(text, "space.params.b={choice: [x, y, z]}").total == 6
    assert specs.plan(text, "seeds=3").total == 30
    assert specs.plan(text, "seeds={count: 3, top: 2}").total == 14
    assert specs.plan(text, "limits.trials=4").total == 4


def test_merge_rules(specs, folder):
    base = "name: base\nparams: {a: 1, b: {c: 2, d: 3}, items: [1, 2], x: 0, y: 0, z: 0}\nwhere: params.y != 2\n"
    base += "scheduler: {name: asha, reduction: 2}\nspace: {params.x: {uniform: [0, 1]}, params.y: [1, 2, 3], params.z: [5, 6]}"
    folder.write("bases/base.yml", HEAD.replace("train.py", "../train.py") + base)
    folder.write("bases/more.json", '{\n\t"params.b.c": 20\n}')
    text = "extends: [bases/base.yml, bases/more.json]\nparams: {items: [9], z: 7}\nwhere: params.y != 3\n"
    text += "scheduler: median\nobjective: {maximize: score}\nspace: {params.x: [4]}\n"
    planned = specs.plan(text, head="")
    assert planned.name == "sweep"
    assert [trial["config"]["params"] for trial in planned.trials] == [
        {"a": 1, "b": {"c": 20, "d": 3}, "items": [9], "x": 4, "y": 1, "z": 7}
    ]
    assert planned.details.spec.settings.objective[0].metric == "score"
    amended = specs.plan(text, "space.params.y=null", "scheduler.grace=2", "objective.at=last", head="")
    assert amended.trials[0]["params"] == {"params.x": 4}
    settings = amended.details.spec.settings
    assert (settings.scheduler.name, settings.scheduler.grace, settings.objective[0].at) == ("median", 2, "last")


def test_references_see_defaults_and_axes(specs):
    planned = specs.gpt(
        "model.heads: ${calc:(model.width + 0) // 64}\noptimizer.lr: ${calc:'3 * 0.1 / model.depth'}\nspace.model.width: [128, 256]"
    )
    assert [(x["config"]["model"]["heads"], x["config"]["optimizer"]["lr"]) for x in planned.trials] == [
        (2, 0.025),
        (4, 0.025),
    ]


def test_the_environment_is_never_shown_and_counts_in_ids_unless_it_is_secret(specs, monkeypatch):
    def trial(text, secret):
        monkeypatch.setenv("TOKEN", secret)
        monkeypatch.setenv("DATA", secret.upper())
        planned = specs.plan(text)
        assert secret not in json.dumps(planned.to_json())
        return planned.trials[0]

    text = "params:\n  key: x-${env:TOKEN}\n  copy: ${params.key}\n  other: ${env:UNSET_NAME,0.5}\n"
    assert trial(text, "hunter2")["config"]["params"] == {
        "key": "x-${env:TOKEN}",
        "copy": "${params.key}",
        "other": 0.5,
    }
    assert trial(text, "hunter2")["id"] == trial(text, "hunter3")["id"]
    text = text.replace("TOKEN", "DATA")
    assert trial(text, "hunter2")["id"] != trial(text, "hunter3")["id"]
    text = "resources.env.TOKEN: ${env:TOKEN}"
    assert trial(text, "hunter2")["id"] == trial(text, "hunter3")["id"]
    for key in ("seed", "function", "limits.retries", "search.sampler"):
        (error,) = specs.errors("", f"{key}=${{env:TOKEN}}")
        assert "${env:TOKEN}" in error and "hunter3" not in error


def test_text_and_numbers_follow_the_key(specs, folder):
    folder.write("odd.csv", "010,no\nx,on\ny,3.10\n")
    text = (
        "data: {train: odd.csv, text: 010, label: no, labels: [on, 3.10, 1:30]}\ntrain: {batch_size: 1e3, shuffle: no}"
    )
    config = specs.plan(text, head="recipe: classify\n").trials[0]["config"]
    assert [config["data"][key] for key in ("text", "label", "labels")] == ["010", "no", ["on", "3.10", "1:30"]]
    assert json.dumps([config["train"]["batch_size"], config["train"]["shuffle"]]) == "[1000, false]"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_files_as_editors_save_them(specs, folder, encoding):
    clean = specs.plan("params: {a: {lr: 0.001, n: é}, b: {lr: 0.001, n: 2}}").trials
    text = f"---\n{HEAD}# café\nparams:\n  a: &base {{lr: 1E-3, n: é}}\n  b:\n    <<: *base\n    n: 2\n...\n"
    (folder.folder / "other.yml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert orchestrator.plan("other.yml").trials == clean


def test_inactive_keys_run_once_and_warn(specs):
    planned = specs.gpt("space:\n  optimizer.schedule: [cosine, constant]\n  optimizer.min_lr_ratio: [0, 0.5]\n")
    assert (planned.total, planned.warnings) == (3, [])
    planned = specs.gpt("optimizer.schedule: constant\nspace:\n  optimizer.min_lr_ratio: {uniform: [0, 1]}\n")
    assert planned.total == 1
    assert planned.warnings == [
        "sweep.yaml:5: space.optimizer.min_lr_ratio is inactive in every cell, so it varies nothing."
    ]


def test_ways_to_give_a_spec(specs, folder):
    expected = specs.plan("params.x: 😀").trials[0]["id"]
    spec = {
        "name": "n",
        "recipe": "function",
        "function": "train.py:main",
        "objective.minimize": "loss",
        "params.x": "😀",
    }
    assert folder.sweep("plan", json.dumps(spec), "--json").trials[0]["id"] == expected
    assert folder.sweep("plan", "-", "--json", stdin=json.dumps(spec)).trials[0]["id"] == expected
    assert orchestrator.plan(OmegaConf.create(spec)).trials[0]["id"] == expected
    assert "name is required" in folder.sweep("plan", "-", stdin=HEAD, status=2).err


def test_plan_writes_nothing_and_imports_nothing_heavy(specs, folder):
    specs.plan("space: {optimizer.lr: {loguniform: [1e-5, 1e-3]}}\nscheduler: auto", head=GPT)
    before = set(folder.folder.rglob("*"))
    folder.env["PYTHONPROFILEIMPORTTIME"] = "1"
    finished = folder.sweep("plan", "sweep.yaml")
    imported = {line.rpartition("|")[2].strip() for line in finished.err.splitlines()}
    assert "pydantic" in imported and not imported & {"ray", "torch", "mlflow", "optuna", "pandas"}
    assert "loguniform 1e-05 to 0.001" in finished.out
    assert "0 done, and more to run until more is not worth it, at most 20 whole runs for each cell" in finished.out
    assert set(folder.folder.rglob("*")) == before


def test_numbers_inside_text_stay_as_typed(specs, monkeypatch):
    monkeypatch.setenv("COMMIT", "1234e56")
    (trial,) = specs.plan("params: {v: 3.10, text: 'py${params.v}-${env:COMMIT}'}").details.listed
    assert trial.config.params["text"] == "py3.10-1234e56"


def test_pinning_and_conditions_with_variants(specs):
    assert specs.params("space: {params.x: [1, 2], params.y: [1, 2]}", "params.x=1") == [
        {"params.y": 1},
        {"params.y": 2},
    ]
    text = "space: {m: {grid: {a: {params.r: 1}, b: {}}}, params.x: [1, 2]}\nwhere: params.r < 5 and params.x == 1"
    assert [params["params.x"] for params in specs.params(text)] == [1, 1]
    assert specs.plan("space: {params.x: {int: [1, 100]}}\nwhere: params.x <= 5").total == 5
    assert "lies inside the axis" in specs.errors("space: {params.o: [{a: 1}, {a: 2}]}", "params.o.a=9")[0]


def test_a_store_is_not_code_and_a_folder_from_the_environment_stays_hidden(specs, folder, monkeypatch):
    folder.write("lib/helper.py", "")
    before = specs.plan("code: lib").trials[0]["id"]
    for name in ("lib/runs/format.json", "lib/runs/s/claims/1.json", "lib/.git/HEAD"):
        folder.write(name, "{}")
    assert specs.plan("code: lib").trials[0]["id"] == before
    monkeypatch.setenv("DATA", str(folder.write("private/train.txt", "text").parent))
    assert "private" not in json.dumps(specs.gpt("", "data={path: '${env:DATA}', train: train}").trials)
