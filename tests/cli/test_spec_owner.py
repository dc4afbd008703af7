"""Two specs with one file name never share a sweep, and a project that has moved finds its own."""

import contextlib
import shutil

import pytest

from orchestrator import api
from orchestrator.core.errors import SpecError
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.support.in_process import sweep
from tests.support.piped import run_chain

SPEC = {
    "recipe": "function",
    "function": "train.py:main",
    "params": {"x": 1},
    "objective.minimize": "loss",
    "tracking": False,
}


def project(folder, name, loss=1, **keys):
    folder.write(f"{name}/train.py", f"def main(params, trial):\n    return {{'loss': {loss}}}\n")
    return folder.write(f"{name}/sweep.yaml", SPEC | keys)


def run(folder, spec, *overrides):
    """Return the winner's loss, and whether anything ran."""
    outcome, groups = run_chain(folder.folder, spec, overrides)
    return outcome.results.ranking.best.losses[0], groups > 0


def test_every_command_tells_the_second_spec_to_set_a_name(folder):
    first, second = project(folder, "a"), project(folder, "b", loss=2)
    run(folder, first)
    count = SweepStore("runs", "sweep").history().count
    commands = [["delete", "-y"], ["delete", "--weights", "-y"], ["reset"], ["stop"], ["update"], ["plan"], ["results"]]
    for command, *options in [*commands, ["export", "--to", "out"], ["repair"], ["sync"], ["slurm"]]:
        error = sweep(command, "b/sweep.yaml", *options, status=2).err
        assert "belongs to a/sweep.yaml" in error and "set `name`" in error, command
    later = SPEC | {"name": "later", "function": "a/train.py:main"}
    for spec in (second, later | {"needs.up": str(second)}, later | {"search.learn_from": str(second)}):
        with pytest.raises(SpecError, match="set `name`"):
            run(folder, spec)
    assert SweepStore("runs", "sweep").history().count == count
    assert run(folder, second, "name=other") == (2, True) and run(folder, first) == (1, False)


def test_a_name_is_the_users_word_and_hands_the_sweep_over(folder):
    first, second = project(folder, "a"), project(folder, "b")
    run(folder, first)
    assert run(folder, second, "name=sweep") == (1, False)
    assert api.results(first).best == api.results(second).best


@pytest.mark.parametrize("how", ["moved alone", "moved with its store", "copied with its store"])
def test_a_project_finds_its_sweep_elsewhere(folder, monkeypatch, how):
    project(folder, "a")
    store = str(folder.folder / "runs") if how == "moved alone" else "runs"
    monkeypatch.setenv("SWEEP_STORE", store)
    monkeypatch.chdir("a")
    run(folder, "sweep.yaml")
    shutil.copytree(folder.folder / "a", folder.folder / "renamed")
    monkeypatch.chdir(folder.folder / "renamed")
    if how.startswith("moved"):
        shutil.rmtree(folder.folder / "a")
    assert run(folder, "sweep.yaml") == (1, False)
    project(folder, "renamed", loss=3)
    assert run(folder, "sweep.yaml") == (3, True)


@pytest.mark.parametrize("moved_to", ["v1", "attic/v1"])
def test_an_unrelated_project_at_the_recorded_path_is_not_the_owner(folder, moved_to):
    run(folder, project(folder, "a"))
    (folder.folder / "attic").mkdir()
    shutil.move("a", moved_to)
    folder.write("a/other.py", "def main(params, trial):\n    return 1\n")
    newcomer = folder.write("a/sweep.yaml", SPEC | {"function": "other.py:main"})
    for command in (["delete", newcomer, "-y"], ["delete", newcomer, "--weights", "-y"], ["plan", newcomer]):
        assert "set `name`" in sweep(*command, status=2).err
    shutil.copytree(moved_to, "copy")
    assert api.results("copy/sweep.yaml").best == api.results(f"{moved_to}/sweep.yaml").best
    assert run(folder, f"{moved_to}/sweep.yaml") == (1, False)


def test_a_similar_project_gives_way_to_the_renamed_folder(folder):
    run(folder, project(folder, "a"))
    shutil.move("a", "v1")
    assert "belongs to v1/sweep.yaml" in sweep("plan", project(folder, "a", loss=2), status=2).err
    assert run(folder, "v1/sweep.yaml") == (1, False)


def test_a_new_checkout_keeps_its_sweep_through_any_edit_in_place(folder):
    run(folder, project(folder, "a"))
    project(folder, "new", loss=2)
    shutil.rmtree("a")
    shutil.move("new", "a")
    assert "nothing shows" in sweep("delete", "a/sweep.yaml", "-y", status=2).err
    assert run(folder, project(folder, "a")) == (1, False)
    folder.write("a/other.py", "def main(params, trial):\n    return 5\n")
    assert run(folder, folder.write("a/sweep.yaml", SPEC | {"function": "other.py:main"})) == (5, True)


def test_from_another_machine_what_was_run_decides_and_a_doubt_deletes_nothing(folder, monkeypatch):
    run(folder, project(folder, "ann/model"))
    monkeypatch.setattr("platform.node", lambda: "another")
    shutil.rmtree(folder.folder / "ann")
    with pytest.raises(SpecError, match="set `name`"):
        api.results(project(folder, "bob/other", loss=2))
    edited = project(folder, "bob/model", loss=2)
    assert api.results(edited).trials == []
    assert "nothing shows" in sweep("delete", edited, "-y", status=2).err
    sweep("delete", project(folder, "bob/unedited"), "-y")
    assert not (folder.folder / "runs/sweep").exists()


def test_each_ray_job_has_a_copy_of_the_project(folder, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("SWEEP_STORE", str(folder.folder / "runs"))

    def submit(job, spec="a/sweep.yaml", **keys):
        project(folder, f"{job}/a", **keys)
        project(folder, f"{job}/b")
        monkeypatch.chdir(folder.folder / job)
        return run(folder, spec)

    assert [submit("first"), submit("again"), submit("edited", loss=2)] == [(1, True), (1, False), (2, True)]
    for arguments in ({"spec": "b/sweep.yaml"}, {"loss": 3, "params": {"depth": 1}}):
        with pytest.raises(SpecError, match="set `name`"):
            submit("unrelated", **arguments)


def test_a_sweep_without_a_recorded_owner_is_judged_by_its_trials(folder):
    first, second = project(folder, "a"), project(folder, "b", loss=2)
    run(folder, first)
    history = SweepStore("runs", "sweep").history()
    history.runs[0].owner = {}
    with contextlib.closing(Journal(SweepStore("runs", "sweep"), replace=lambda _: history)):
        pass
    assert "belongs to a/sweep.yaml" in sweep("delete", second, "-y", status=2).err
    assert run(folder, first) == (1, False)
    assert run(folder, project(folder, "a", loss=3)) == (3, True)
    assert SweepStore("runs", "sweep").history().runs[-1].owner["path"] == str(first)
