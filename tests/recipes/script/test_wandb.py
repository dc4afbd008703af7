"""Scripts that were written for the W&B agent, run from an imported sweep file."""

import json
import os
import subprocess
import sys

import pytest

from orchestrator.core.errors import TrialError
from orchestrator.core.records import Log, Report, SeriesRead
from orchestrator.importers.wandb.converting import convert

PARAMETERS = """
metric: {name: loss}
method: grid
program: train.py
parameters:
  lr: {value: 1e-5}
  fast: {values: [yes]}
  slow: {value: false}
  model: {values: [vit]}
  model.depth: {values: [[1, 2]]}
  none: {values: [null]}
  opt: {parameters: {a.b: {values: [0.0]}}}
"""
VALUES = {"fast": True, "lr": 1e-5, "model": "vit", "model.depth": [1, 2], "none": None, "opt": {"a.b": 0}}
VALUES |= {"slow": False}
PAIRS = ["fast=True", "lr=1e-05", "model=vit", "model.depth=[1, 2]", "none=None", "opt={'a.b': 0}", "slow=False"]


@pytest.fixture
def agent(scripts, folder):
    def run(text, source=None):
        folder.write("train.py", source) if source else scripts.echo()
        folder.write("imported.yaml", convert(str(folder.write("wandb.yaml", text))).text)
        return scripts.run(file="imported.yaml")

    return run


@pytest.mark.parametrize(
    ("macro", "expected"),
    [
        ("args", [f"--{pair}" for pair in PAIRS]),
        ("args_no_hyphens", PAIRS),
        ("args_append_hydra", [f"+{pair}" for pair in PAIRS]),
        ("args_override_hydra", [f"++{pair}" for pair in PAIRS]),
        ("args_no_equals", [word for pair in PAIRS for word in f"--{pair}".split("=")]),
        ("args_no_boolean_flags", ["--fast", *(f"--{pair}" for pair in PAIRS[1:-1])]),
        ("args_json", [json.dumps(VALUES)]),
        ("unknown", []),
    ],
)
def test_values_arrive_as_the_agent_passes_them(agent, scripts, macro, expected):
    agent(PARAMETERS + f"command: ['${{env}}', '${{interpreter}}', '${{program}}', '${{{macro}}}', last]")
    assert scripts.seen()["argv"] == [*expected, "last"]


def test_variables_and_other_words(agent, scripts, monkeypatch):
    monkeypatch.setenv("SET", "1e-5")
    words = ["${env}", "A=b", "python", "${program}", "${envvar:SET}", "x${envvar:UNSET}y", "--lr=${lr}", 5]
    agent(PARAMETERS + f"command: {words}")
    assert scripts.seen()["argv"] == ["1e-5", "xUNSETy", "--lr=${lr}", "5"]
    assert scripts.seen()["env"]["A"] == "b"


def test_the_files_of_values(agent, folder):
    source = """
        import json, os, sys, yaml
        written = yaml.safe_load(open(os.environ["WANDB_SWEEP_PARAM_PATH"]))
        json.dump([json.load(open(sys.argv[1])), written["lr"], sys.argv[2]], open("seen", "w"))
        print("loss=1")
    """
    agent(PARAMETERS + "command: [python, train.py, '${args_json_file}', '${args}']", source)
    assert json.loads(folder.lines("seen")[0]) == [VALUES, {"value": 1e-5}, "--fast=True"]


def test_a_wandb_script_runs_unchanged_even_with_wandb_installed(agent, folder, monkeypatch):
    folder.write("site/wandb/__init__.py", "raise SystemExit('the installed package')")
    monkeypatch.setenv("PYTHONPATH", str(folder.folder / "site"))
    source = """
        import argparse, copy, importlib.metadata, json, pickle
        import wandb
        from wandb.sdk.lib import RunDisabled
        from wandb.wandb_run import Run

        assert wandb.run is None and importlib.metadata.version("wandb") == wandb.__version__
        wandb.login(key="none")
        with wandb.init(project="p", config=argparse.Namespace(lr=1, epochs=2, opt={"c": 1})) as run:
            assert isinstance(wandb.run, (RunDisabled, Run))
            wandb.config.update({"lr": 2, "extra": 3}, allow_val_change=True)
            wandb.config.lr = 3
            json.dump(dict(pickle.loads(pickle.dumps(copy.deepcopy(wandb.config)))), open("seen", "w"))
            wandb.watch(object())
            wandb.define_metric("loss", summary="min")
            for epoch in range(run.config.epochs):
                print(f"loss={9 + epoch}")
                wandb.log({"train": {"loss": 5}}, commit=False)
                wandb.log({"loss": epoch, "image": wandb.Image("a.png"), "text": "1"}, step=100 * epoch)
            run.summary["loss"] = 0
            run.summary["best"] = 7
            artifact = wandb.Artifact("model", type="model")
            artifact.add_file("model.pt")
            run.log_artifact(artifact).wait()
        assert wandb.run is None
    """
    driver = agent(PARAMETERS, source)
    assert json.loads(folder.lines("seen")[0]) == VALUES | {"epochs": 2, "extra": 3, "opt": {"a.b": 0, "c": 1}}
    assert driver.curve() == [(1, 0), (2, 1)]
    assert driver.of(Report)[0].metrics == {"train.loss": 5, "loss": 0}
    assert driver.curve("best", Log) == [(100, 7)]


@pytest.mark.parametrize(
    "source",
    [
        "print('loss=2')",
        "import wandb; wandb.init(); wandb.log({'other': 1}); print('loss=2')",
        "import wandb; wandb.init().summary.update({'loss': 2})",
        "import wandb; wandb.init(); wandb.log({'loss': 2}, commit=False)",
        "import wandb; wandb.agent(wandb.sweep({}), function=lambda: wandb.init().log({'loss': 2}), count=9)",
    ],
)
def test_ways_to_give_the_metric(agent, source):
    assert agent(PARAMETERS, source).curve() == [(1, 2)]


def test_the_summary_of_a_metric_as_the_objective(agent):
    text = PARAMETERS.replace("name: loss", "name: loss.min")
    assert agent(text, "import wandb; wandb.init().log({'loss': 2})").curve("loss.min") == [(1, 2)]


def test_a_file_without_a_metric_is_scored_by_time(agent):
    [report] = agent(PARAMETERS.replace("metric: {name: loss}", ""), "print('done')").of(Report)
    assert report.metrics["seconds"] > 0


def test_what_needs_the_servers_says_so(agent):
    with pytest.raises(TrialError, match="use_artifact needs W&B's servers"):
        agent(PARAMETERS, "import wandb; wandb.init().use_artifact('data:latest')")


PROBES = """
    import argparse, json, os
    import wandb

    seen = {}

    def see(name, act):
        try:
            seen[name] = act()
        except Exception as error:
            seen[name] = "refused" if isinstance(error, (wandb.Error, KeyError, AttributeError)) else repr(error)

    see("run before init", lambda: wandb.run)
    see("config before init", lambda: wandb.config.lr)
    see("log before init", lambda: wandb.log({"a": 1}))
    wandb.config = {"lr": "assigned"}
    first = wandb.init(config=argparse.Namespace(lr=1, epochs=2, hidden=3, opt={"c": 1}), config_exclude_keys=["hidden"], id="mine")
    see("config", lambda: dict(wandb.config))
    see("one config", lambda: wandb.config is first.config)
    see("id", lambda: first.id == os.environ["WANDB_RUN_ID"])
    see("a swept value", lambda: (wandb.config.update({"lr": 2}), setattr(wandb.config, "lr", 3), wandb.config.lr))
    see("a change", lambda: wandb.config.update({"epochs": 3}))
    see("an allowed change", lambda: (wandb.config.update({"epochs": 4}, allow_val_change=True), wandb.config["epochs"]))
    see("a new key", lambda: (wandb.config.setdefaults({"epochs": 9, "new": (1, 2)}), wandb.config.as_dict()))
    see("a missing key", lambda: wandb.config.missing)
    see("get", lambda: (wandb.config.get("missing", 5), "lr" in wandb.config, sorted(wandb.config.keys())))
    see("init again", lambda: (wandb.init(config={"late": 1}) is first, "late" in wandb.config))
    beside = wandb.init(reinit="finish_previous", config={"fold": 1})
    see("a second run", lambda: (beside is first, wandb.run is beside, beside.id == first.id, dict(wandb.config)))
    see("log to a finished run", lambda: first.log({"a": 1}))
    wandb.log({"loss": 1})
    wandb.finish()
    see("run after finish", lambda: wandb.run)
    see("config after finish", lambda: wandb.config.lr)
    wandb.teardown()
    for name in ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH"):
        del os.environ[name]
    fold = wandb.init(config={"lr": 7}, id="fold")
    other = wandb.init(reinit="create_new")
    see("runs of its own", lambda: (fold.id, dict(fold.config), other is fold, wandb.run is fold, dict(other.config)))
    json.dump({"real": hasattr(wandb, "__path__") and "standin" not in wandb.__file__, **seen}, open("seen", "w"))
"""


def test_the_stand_in_does_what_the_real_client_does_offline(agent, folder):
    agent(PARAMETERS, PROBES)
    ours = json.loads(folder.lines("seen")[0])
    values = folder.write("values.yaml", {"wandb_version": 1} | {name: {"value": x} for name, x in VALUES.items()})
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SWEEP_PARAM_PATH": str(values)}
    variables |= {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial"}
    subprocess.run([sys.executable, "train.py"], env=os.environ | variables, check=True, capture_output=True)
    real = json.loads(folder.lines("seen")[0])
    assert (ours.pop("real"), real.pop("real")) == (False, True)
    assert ours == real and real["config"]["lr"] == 1e-5


def test_runs_for_folds_are_not_the_trials_run(agent):
    source = """
        import os, wandb
        own = os.environ.pop("WANDB_RUN_ID")
        for fold in (1, 3):
            with wandb.init(reinit=True) as run:
                run.log({"loss": fold})
        wandb.init(id=own, resume="must").log({"loss": 2})
    """
    assert agent(PARAMETERS, source).curve() == [(1, 2)]


def test_folds_in_the_trials_own_run_are_series_of_their_own(agent):
    source = "import wandb\nfor fold in (1, 3): wandb.init(reinit=True).log({'loss': fold})"
    choice = agent(PARAMETERS, source).of(SeriesRead)[0].choices["loss"]
    assert not choice["evident"] and {row["name"]: row["last"] for row in choice["series"]}["wandb.mean"] == "2"


def test_whole_floats_arrive_as_integers(agent, scripts):
    parameters = "{a: {values: [1e3]}, b: {distribution: q_uniform, min: 2, max: 2.4, q: 0.5}, c: {value: 1e21}}"
    agent(f"program: train.py\nmethod: grid\nmetric: {{name: loss}}\nparameters: {parameters}")
    assert scripts.seen()["argv"] == ["--a=1000", "--b=2", "--c=1e+21"]
