"""A recipe that another package adds through the entry point `sweep.recipes`."""

import shutil
import subprocess
import sys

import numpy
import pytest

from tests.support.servers import ROOT

SPEC = {"recipe": "ridge", "table": "rows.csv", "tracking": False, "space": {"penalty": [0, 1, 10]}}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder into which pip has installed the example."""
    home = tmp_path_factory.mktemp("ridge")
    source = shutil.copytree(ROOT / "examples/ridge-recipe", home / "source")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", home / "site", source], check=True)
    return home / "site"


@pytest.fixture
def user(folder, installed):
    """A project with its own copy of the installed package, a table, and a spec."""
    folder.env["PYTHONPATH"] = str(shutil.copytree(installed, folder.folder / "site-packages"))
    features = numpy.random.default_rng(0).normal(size=(200, 3))
    numpy.savetxt(folder.folder / "rows.csv", numpy.c_[features, features @ [1, -2, 3]], delimiter=",")
    folder.write("sweep.yaml", SPEC)
    return folder


def edit_package(user, old, new):
    module = user.folder / "site-packages/ridge_recipe.py"
    module.write_text(module.read_text().replace(old, new))


@pytest.mark.slow
def test_it_runs_a_sweep_whose_results_outlive_the_package(user):
    best, *others = user.run("scheduler=asha", "epochs=60").trials
    assert best["params"] == {"penalty": 0} and best["score"] < 0.01
    assert "pruned" in {trial["state"] for trial in others}

    user.sweep("export", "sweep.yaml", "epochs=60", "--to", "winner")
    assert numpy.load(user.folder / "winner/state.npz")["weights"] == pytest.approx([1, -2, 3], abs=0.1)
    assert user.sweep("plan", "winner/spec.yaml", "--json").trials[0]["id"] == best["id"]

    edit_package(user, "    config_class =", "    revision = 1\n    config_class =")
    revised = user.sweep("results", "runs/sweep", "--json")
    assert all(trial["stale"] for trial in revised.trials)
    assert "from revision 0 to 1" in revised.json["warnings"][0]

    del user.env["PYTHONPATH"]
    assert best["id"] in user.sweep("results", "runs/sweep").out
    user.sweep("report", "runs/sweep", "--to", "report.html")
    assert "ridge" in user.sweep("plan", "sweep.yaml", status=2).err


def test_its_keys_are_checked_and_its_table_counts_in_the_id(user):
    refusal = user.sweep("plan", "sweep.yaml", "epocs=3", "lr=-1", status=2).err
    assert "Did you mean epochs?" in refusal and "lr" in refusal
    before = user.sweep("plan", "sweep.yaml", "--json").trials[0]["id"]
    with open(user.folder / "rows.csv", "a") as table:
        table.write("0,0,0,0\n")
    assert user.sweep("plan", "sweep.yaml", "--json").trials[0]["id"] != before


def test_init_and_schema_know_it(user):
    user.write("started.yaml", user.sweep("init", "ridge").out)
    assert "of ridge in 1 cell, by the auto scheduler, to minimize mse" in user.sweep("plan", "started.yaml").out
    assert "The weight of the L2 penalty." in user.sweep("schema").out


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("from pydantic import Field", "import no_such_library", "No module named 'no_such_library'"),
        ("(Recipe[RidgeConfig])", "", "must be a subclass of orchestrator.Recipe"),
    ],
)
def test_a_broken_package_is_named_and_harms_no_other_recipe(user, old, new, said):
    edit_package(user, old, new)
    refusal = user.sweep("plan", "sweep.yaml", status=2).err
    assert said in refusal and "ridge_recipe:RidgeRecipe" in refusal and "Traceback" not in refusal
    user.function("def main(params): return 1")
    user.sweep("plan", "sweep.yaml")
