"""What the Hydra importer makes of groups, experiments, references and plug-ins that are not installed."""

import json
import sys

import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from omegaconf.basecontainer import BaseContainer

from orchestrator.core.errors import SpecError
from orchestrator.importers.hydra.converting import convert
from tests.recipes.script.conftest import Scripts

APP = """
    import hydra, json, omegaconf

    @hydra.main(version_base=None, config_path="conf", config_name="config")
    def main(config):
        json.dump(omegaconf.OmegaConf.to_container(config), open("seen", "w"))
        return 1

    main()
"""
GLOBAL = "# @package _global_\n"
OPTUNA = {"override /hydra/sweeper": "optuna"}
AXIS = {"lr": "interval(0.1, 0.4)"}


@pytest.fixture
def app(folder):
    folder.write("app.py", APP)
    folder.write("conf/config.yaml", {"defaults": ["_self_", {"experiment": None}], "lr": 1, "seed": 7, "mode": "max"})
    return folder


def write_global(app, name, config):
    app.write(f"conf/{name}.yaml", GLOBAL + yaml.safe_dump(config))


def write_search(app, name="experiment/tune", **sweeper):
    write_global(app, name, {"defaults": [OPTUNA], "hydra": {"sweeper": {"params": AXIS, **sweeper}}})


def imported(*overrides, config="conf/config.yaml", script=None):
    return yaml.safe_load(convert(config, overrides, script).text)


def test_a_sweeper_in_a_group_of_the_users_that_extends_the_plugins(app):
    tuned = {"defaults": ["optuna"], "direction": "maximize", "n_trials": 50, "sampler": {"seed": 3}, "params": AXIS}
    app.write("conf/hydra/sweeper/tuned.yaml", tuned)
    for spec in imported("hydra/sweeper=tuned"), imported(config="conf/hydra/sweeper/tuned.yaml"):
        assert spec["objective"] == {"maximize": "result"}
        assert spec["search"] == {"sampler": "tpe", "trials": 50, "seed": 3}
        assert spec["space"] == {"params.lr": {"uniform": [0.1, 0.4]}}


def test_the_command_line_sets_the_sweepers_keys_and_its_sampler(app):
    write_search(app, direction="minimize")
    overrides = ["hydra.sweeper.direction=maximize", "hydra/sweeper/sampler=random", "hydra.sweeper.sampler.seed=4"]
    spec = imported(*overrides, "experiment=tune", "+hydra.sweeper.params.seed='1,2'")
    assert (spec["objective"], spec["search"]) == (
        {"maximize": "result"},
        {"sampler": "random", "trials": 20, "seed": 4},
    )
    assert spec["space"]["params.seed"] == {"choice": [1, 2]} and spec["params"] == {"experiment": "tune"}


def test_an_experiment_in_a_subfolder_selects_a_search(app):
    write_search(app, "search/wide", direction="maximize")
    write_global(app, "experiment/vision/small", {"defaults": [{"/search": "wide"}], "optimized_metric": "${mode}/acc"})
    spec = imported(config="conf/experiment/vision/small.yaml")
    assert (spec["params"], spec["objective"]) == ({"experiment": "vision/small"}, {"maximize": "max/acc"})


def test_references_are_resolved(app, monkeypatch):
    monkeypatch.setenv("TRIALS", "9")
    params = {"lr": "choice(${seed}, 2)"}
    references = {"direction": "${mode}imize", "n_trials": "${oc.env:TRIALS}", "sampler": {"seed": "${seed}"}}
    write_search(app, params=params, study_name="${of_the_app:x}", **references)
    spec = imported("experiment=tune", "seed=8")
    assert (spec["objective"], spec["search"]) == ({"maximize": "result"}, {"sampler": "tpe", "trials": 9, "seed": 8})
    assert spec["space"] == {"params.lr": {"choice": [8, 2]}}


@pytest.mark.parametrize(
    ("sweeper", "said"),
    [
        ({"sampler": {"seed": "${nowhere}"}}, r"tune.yaml:\d+: hydra.sweeper.sampler.seed is \${nowhere}"),
        ({"params": {"model.lr": "${of_the_app:x}"}}, r"hydra.sweeper.params.model.lr is \${of_the_app:x}"),
        ({"n_trials": "many"}, "must be a whole number"),
        ({"direction": "max"}, "must be minimize or maximize"),
        ({"params": {"model": {"lr": "1,2"}}}, "joined by dots"),
    ],
)
def test_settings_that_cannot_be_read(app, sweeper, said):
    write_search(app, **sweeper)
    with pytest.raises(SpecError, match=said):
        imported("experiment=tune")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["experiment=one,two"], "experiment=one brings its own hydra.sweeper.params"),
        (["experiment=plain,tree"], "Could not find 'experiment/tree'"),
        (["lr=1,2", "sead=1"], "Could not override 'sead'"),
        (["lr=1,2", "hydra/sweeper=nevergrad", "hydra.sweeper.optim.budget=3"], "Only basic and optuna"),
        (["lr=1,2", "experiment=broken"], "broken.yaml"),
    ],
)
def test_refusals(app, overrides, said):
    write_global(app, "experiment/one", {"hydra": {"sweeper": {"params": {"lr": "1,2"}}}})
    write_global(app, "experiment/two", {"hydra": {"sweeper": {"params": {"seed": "1,2,3"}}}})
    write_global(app, "experiment/plain", {"lr": 2})
    app.write("conf/experiment/broken.yaml", "a: [")
    with pytest.raises(SpecError, match=said):
        imported(*overrides)


@pytest.mark.parametrize(
    ("stated", "study", "direction", "is_noted"),
    [
        ({}, "", "minimize", True),
        ({}, "optuna.create_study(direction='maximize')", "maximize", False),
        ({"direction": "minimize"}, "optuna.create_study(direction='maximize')", "minimize", False),
    ],
)
def test_the_direction(app, stated, study, direction, is_noted):
    write_search(app, **stated)
    app.write("app.py", f"{APP}\n    import optuna\n    {study}")
    result = convert("conf/config.yaml", ["experiment=tune"])
    assert yaml.safe_load(result.text)["objective"] == {direction: "result"}
    assert any("No direction is stated" in str(note) for note in result.notes) == is_noted


@pytest.mark.parametrize("selects_in_config", [True, False])
def test_a_trial_runs_without_the_plugins(app, selects_in_config):
    plugins = [OPTUNA, {"override /hydra/sweeper/sampler": "grid"}, {"override /hydra/launcher": "submitit_slurm"}]
    sweeper = {"direction": "maximize", "params": {"lr": "3,4"}}
    settings = {"mode": "MULTIRUN", "sweeper": sweeper, "launcher": {"partition": "gpu"}}
    write_global(app, "experiment/tune", {"defaults": plugins if selects_in_config else [], "hydra": settings})
    overrides = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra/launcher=submitit_slurm"]
    result = convert("conf/config.yaml", ["experiment=tune", *([] if selects_in_config else overrides)])
    app.write("sweep.yaml", result.text)
    assert Scripts(app).run().curve("result")[0][1] == 1
    assert json.loads((app.folder / "seen").read_text()) == {"lr": 3, "seed": 7, "mode": "max"}
    assert "The launcher is left out" in result.text


def test_no_code_of_the_apps_runs_and_hydra_is_left_as_it_was(app, monkeypatch):
    monkeypatch.syspath_prepend(app.folder)
    app.write("app.py", APP.replace("import hydra,", "1 / 0; from hydra.core.config_store import ConfigStore; import"))
    app.write("shared_configs/__init__.py", "1 / 0")
    app.write(
        "shared_configs/search/wide.yaml", GLOBAL + yaml.safe_dump({"hydra": {"sweeper": {"params": {"a": "1,2"}}}})
    )
    defaults = ["schema", {"search": "wide"}, {"override hydra/job_logging": "colorlog"}]
    app.write("conf/config.yaml", {"defaults": defaults, "hydra": {"searchpath": ["pkg://shared_configs"]}})

    def state():
        return dict(Singleton._instances), dict(BaseContainer._resolvers), repr(ConfigStore.instance().repo)

    before = state()
    spec = imported("in_schema=1")
    assert spec["space"] == {"params.a": [1, 2]} and spec["code"][1] == "shared_configs/search/wide.yaml"
    assert state() == before and "shared_configs" not in sys.modules


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ("from hydra import main\nNAME = 'config'\nmain('conf', NAME)", []),
        ("import hydra\nOPTIONS = {'config_path': str(ROOT), 'config_name': 'config'}\nhydra.main(**OPTIONS)", []),
        ("import hydra\nhydra.main(version_base=None)", ["--config-path=conf", "--config-name=config"]),
    ],
)
def test_the_ways_to_write_hydra_main(app, source, arguments):
    app.write("app.py", source)
    assert imported("lr=1,2")["command"][1:-1] == ["app.py", *arguments]


def test_several_scripts_that_load_the_config(app):
    app.write("evaluate.py", APP)
    with pytest.raises(SpecError, match="app.py, evaluate.py. Choose one with --script"):
        imported("lr=1,2")
    assert imported("lr=1,2", script="app.py")["command"][1] == "app.py"
    app.write("train.py", APP)
    assert imported("lr=1,2")["command"][1] == "train.py"
