"""Hydra multiruns and the Optuna sweeper's configs."""

import json
import subprocess
import sys

import pytest
import yaml

from orchestrator.core.errors import SpecError
from orchestrator.importers.hydra.converting import convert
from orchestrator.spec.loading import load

APP = """
    import hydra, json, omegaconf

    @hydra.main(version_base="1.3", config_path="../conf", config_name="train")
    def main(config):
        print(json.dumps(omegaconf.OmegaConf.to_container(config), sort_keys=True), file=open("seen", "a"))
        return config.lr

    main()
"""
SEARCH = """
    # @package _global_
    defaults:
      - override /hydra/sweeper: optuna
    optimized_metric: val/acc
    hydra:
      mode: MULTIRUN
      sweeper:
        direction: maximize
        n_trials: 7
        n_jobs: 2
        sampler: {_target_: optuna.samplers.RandomSampler, seed: 3}
        params:
          lr: tag(log, interval(1e-4, 0.1))
          model.depth: range(1, 4)
          drop: range(0.0, 0.55, 0.1)
          batch: int(interval(8, 64))
          model.act: choice(relu, "a,b")
"""


@pytest.fixture
def app(folder):
    folder.write("src/train.py", APP)
    defaults = ["_self_", {"model": "small"}, {"search": None}]
    folder.write("conf/train.yaml", {"defaults": defaults, "lr": 1, "note": "a", "sizes": [1], "gone": 1})
    folder.write("conf/model/small.yaml", {"depth": 1})
    folder.write("conf/model/large.yaml", {"depth": 9})
    folder.write("conf/search/wide.yaml", SEARCH)
    return folder


def test_trials_get_the_configs_that_hydras_own_multirun_makes(project, app):
    overrides = ["model=glob(*)", "lr=range(1,3)", "sizes=[1,2]", "note='1,${lr}',null", "+new={a:1e-3}", "~gone"]
    subprocess.run([sys.executable, "src/train.py", "-m", *overrides], check=True, capture_output=True)
    expected = sorted(app.lines("seen"))
    (app.folder / "seen").unlink()
    app.write("sweep.yaml", app.sweep("import", "hydra", "conf/train.yaml", *overrides).out)
    assert [trial["score"] for trial in project.run("tracking=false").trials] == [1] * 4 + [2] * 4
    assert sorted(app.lines("seen")) == expected and json.loads(expected[0])["new"] == {"a": 0.001}


@pytest.mark.parametrize("arguments", [["conf/search/wide.yaml"], ["conf/train.yaml", "-m", "search=wide"]])
def test_the_optuna_sweepers_config(app, arguments):
    imported = convert(arguments[0], arguments[1:])
    spec = yaml.safe_load(imported.text)
    assert spec["space"] == {
        "params.lr": {"loguniform": [1e-4, 0.1]},
        "params.model.depth": {"int": [1, 4]},
        "params.drop": {"uniform": [0, 0.5], "step": 0.1},
        "params.batch": {"int": [8, 64]},
        "params.model.act": {"choice": ["relu", "a,b"]},
    }
    assert (spec["objective"], spec["search"]) == (
        {"maximize": "val/acc"},
        {"sampler": "random", "trials": 7, "seed": 3},
    )
    assert spec["command"][:2] == ["python", "src/train.py"] and "n_jobs" in str(imported.notes[0])
    assert load(str(app.write("sweep.yaml", imported.text))).total == 7


def test_the_sweepers_older_form_and_several_directions(app):
    space = {"lr": {"type": "float", "low": 0.1, "high": 1, "log": True}, "n": {"type": "categorical", "choices": [1]}}
    sweeper = {"direction": ["minimize", "maximize"], "search_space": space}
    app.write("conf/train.yaml", {"defaults": [{"override hydra/sweeper": "optuna"}], "hydra": {"sweeper": sweeper}})
    spec = yaml.safe_load(convert("conf/train.yaml", ["hydra.sweeper.n_trials=4"]).text)
    assert spec["space"] == {"params.lr": {"loguniform": [0.1, 1]}, "params.n": {"choice": [1]}}
    assert spec["objective"] == [{"minimize": "result_1"}, {"maximize": "result_2"}] and spec["search"]["trials"] == 4


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["lr=choice(1"], "Hydra cannot read lr=choice"),
        (["lr=interval(0,1)"], "needs a search"),
        (["model=glob(huge*)"], "matches no config"),
        (["lr=range(0,1000000000)"], "from 1 to 100,000"),
        (["hydra/sweeper=ax", "lr=1,2"], "Only basic and optuna"),
    ],
)
def test_mistakes(app, overrides, said):
    with pytest.raises(SpecError, match=said):
        convert("conf/train.yaml", overrides)


def test_the_command_line_beats_the_sweepers_params_and_those_beat_its_config(app):
    app.write("conf/search/wide.yaml", SEARCH.replace("optimized_metric:", "note: b\n    lr: 5\n    optimized_metric:"))
    spec = yaml.safe_load(convert("conf/train.yaml", ["note=c", "search=wide", "gone=range(5,0,-2)"]).text)
    assert spec["params"] == {"note": "c", "search": "wide"} and "params.lr" in spec["space"]
    assert spec["space"]["params.gone"] == {"choice": [5, 3, 1]}
