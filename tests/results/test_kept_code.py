"""The store keeps what ran, so that exports work once the project's folder has changed or gone."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

import orchestrator
from orchestrator.api import retraining
from orchestrator.core import git_commits
from orchestrator.core.redaction import Redactor
from orchestrator.driver import project_files
from orchestrator.driver.secret_files import may_hold_secret
from orchestrator.spec import loading
from orchestrator.spec.project_folder import uploaded_folder
from tests.support import piped, samples
from tests.support.in_process import sweep
from tests.support.project import Project

TRAIN = """
    import os
    import helper
    from package import sizes

    def main(params, trial):
        loss = helper.offset() + sizes.SIZE + len(os.listdir("data")) + params["x"]
        trial.report({"loss": loss}, save=lambda folder: (folder / "model.txt").write_text(str(loss)))
"""
SCRIPT = """
    import json, sys
    config = json.load(open(sys.argv[1]))
    with open(sys.argv[2] + "/model.txt", "w") as model:
        model.write(str(config["x"] + config["shift"] + int(open("data/offset.txt").read())))
"""
JUDGE = """
    import sys
    print("score:", int(open(sys.argv[1] + "/model.txt").read()) + int(open("data/bonus.txt").read()))
"""
UPLOADS = "session/runtime_resources/working_dir_files"


@pytest.fixture
def source(folder, monkeypatch):
    """A project whose winner has a loss of 112, in a folder beside the store."""
    monkeypatch.setenv("SWEEP_STORE", str(folder.folder / "store"))
    monkeypatch.setattr(retraining, "run_to_end", lambda spec, address: run(folder.folder, spec))
    project = Project(folder.folder / "source")
    project.function(TRAIN, space={"params.x": [0, 1]}, checkpoints={"keep": 1})
    project.write("helper.py", "def offset(): return int(open('data/offset.txt').read())")
    project.write("package/__init__.py", "")
    project.write("package/sizes.py", "SIZE = 100")
    project.write("data/offset.txt", "10")
    project.write("data/only_listed.txt", "")
    project.write("notes.txt", "No trial reads this.")
    return project


def run(working_folder, spec):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_folder)
        outcome, _ = piped.run_chain(working_folder, spec)
    assert outcome.status == 0, [record.error for record in outcome.results.records]
    return outcome.results


def run_as_job(project, upload="first"):
    """Runs the sweep in a copy such as Ray makes, and throws that away."""
    copy = project.folder.parent / UPLOADS / upload
    shutil.copytree(project.folder, copy)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
        results = run(copy, "sweep.yaml")
    shutil.rmtree(copy)
    return results


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def best_score(results):
    return results.score(results.ranking.best.losses)


def test_each_trial_is_exported_and_retrained_with_the_code_that_it_ran(source, tmp_path):
    first = run_as_job(source)
    winner, loser = (scored.trial.id for scored in first.ranking.order)
    contents = tmp_path / "store/sweep/code/files"
    stored_before = set(files_in(contents))
    source.write("train.py", TRAIN + "        print('edited')\n")
    source.write("data/offset.txt", "20")
    assert best_score(run_as_job(source, "second")) == 122
    assert len(set(files_in(contents)) - stored_before) == 2
    shutil.rmtree(source.folder)

    sweep("export", "store/sweep", "--to", "old", "--trial", winner)
    expected = ["data/offset.txt", "data/only_listed.txt", "helper.py", "package/__init__.py", "package/sizes.py"]
    assert files_in(tmp_path / "old/code") == [*expected, "train.py"]
    assert str(tmp_path) not in (tmp_path / "old/spec.yaml").read_text()
    again = run(tmp_path, "old/spec.yaml")
    assert (again.best, best_score(again)) == (winner, 112)

    sweep("export", "store/sweep", "--to", "loser", "--trial", loser, "--retrain")
    assert (tmp_path / "loser/model.txt").read_text() == "113"
    sweep("delete", "store/sweep", "--yes")
    assert not (tmp_path / "store/sweep").exists()


def test_an_edit_to_data_makes_a_jobs_trials_stale_and_the_archive_keeps_the_old(source, tmp_path):
    run_as_job(source)
    source.write("data/offset.txt", "20")
    assert best_score(run_as_job(source, "second")) == 122
    [archive] = (tmp_path / "store").glob("sweep.*")
    for address, offset in ((archive, "10"), ("store/sweep", "20")):
        sweep("export", address, "--to", offset)
        assert (tmp_path / offset / "code/data/offset.txt").read_text() == offset


def test_a_script_with_a_config_file_and_an_evaluation_runs_from_an_s3_address(source, tmp_path, s3):
    source.write("tools/fit.py", SCRIPT)
    source.write("tools/base.json", '{"x": 0, "shift": 5}')
    source.write("judge.py", JUDGE)
    source.write("data/bonus.txt", "100")
    keys = {"recipe": "script", "command": "python tools/fit.py {trial.config} {trial.checkpoint}", "store": s3}
    keys |= {"config": "tools/base.json", "params": {"x": 1}, "tracking": False}
    keys |= {"evaluate": {"judge": {"command": "python judge.py {weights}"}}, "objective": {"minimize": "judge/score"}}
    source.write("sweep.yaml", keys)
    run_as_job(source)
    shutil.rmtree(source.folder)

    sweep("export", f"{s3}/sweep", "--to", "out")
    assert str(tmp_path) not in (tmp_path / "out/spec.yaml").read_text()
    assert best_score(run(tmp_path, "out/spec.yaml")) == 116


def test_a_built_in_recipe_is_refitted_on_the_data_of_its_job(source, tmp_path):
    keys = samples.classify(source.folder) | {"tracking": False, "data": {"train": "train.csv"}}
    keys["model"]["name"] = "bert"
    source.write("sweep.yaml", keys)
    winner = run_as_job(source).best
    shutil.rmtree(source.folder)
    sweep("export", "store/sweep", "--to", "out")
    assert files_in(tmp_path / "out/code") == ["bert/config.json", "bert/vocab.txt", "train.csv"]
    assert loading.load(tmp_path / "out/spec.yaml").cells[0].first.id == winner
    sweep("export", "store/sweep", "--to", "whole", "--refit")
    assert (tmp_path / "whole/model.safetensors").read_bytes() != (tmp_path / "out/model.safetensors").read_bytes()


def test_secrets_stay_out_of_the_store(source, tmp_path):
    source.write(".env", "SERVICE_TOKEN=s3cr3t-0f-the-project\n")
    source.write("old_notebook.py", "login('s3cr3t-0f-the-project')")
    source.write("data/only_listed.txt", "a copy of s3cr3t-0f-the-project")
    source.write("package/__init__.py", "open('.env').read()")
    loser = run_as_job(source).ranking.order[-1].trial.id
    assert not any(b"s3cr3t" in path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file())
    notes = sweep("export", "store/sweep", "--to", "out").err
    assert "`code` lacks" in notes and ".env (may hold a secret)" in notes
    refusal = sweep("export", "store/sweep", "--to", "other", "--trial", loser, "--retrain", status=2).err
    assert "The store lacks data/only_listed.txt (may hold a secret)." in refusal

    (tmp_path / "data").mkdir()
    shutil.copy(source.folder / "data/only_listed.txt", tmp_path / "data")
    shutil.copy(source.folder / ".env", tmp_path)
    sweep("export", "store/sweep", "--to", "other", "--trial", loser, "--retrain")
    assert (tmp_path / "other/model.txt").read_text() == "113"
    kept = [*(tmp_path / "store").rglob("*"), *(tmp_path / "other").rglob("*")]
    assert not any(b"s3cr3t" in path.read_bytes() for path in kept if path.is_file())


@pytest.mark.parametrize(
    ("name", "content", "is_secret"),
    [
        (".env.local", "A=1", True),
        ("deploy/id_rsa", "", True),
        ("account.json", '{"private_key": "-----BEGIN PRIVATE KEY-----"}', True),
        ("credentials", "aws_secret_access_key = abcdefgh", True),
        ("train.py", "os.environ['DB_PASSWORD'] = 'hunter22'", True),
        ("train.py", "login(token='" + "4f" * 20 + "')", True),
        ("train.py", "login('hf_" + "a" * 34 + "')", True),
        ("run.sh", "psql postgresql://me:hunter22@host/db", True),
        ("base.yaml", "wandb:\n  api_key: abcdefgh\n", True),
        ("__pycache__/sweep_function_0a.py", "", True),
        ("train.py", "token = '<|endoftext|>'; key = 'val_acc_top1'; api_key = os.environ['API_KEY']", False),
        ("base.yaml", "api_key: ${oc.env:API_KEY}\npassword: null\neos_token: abcdefgh\n", False),
        ("pages.jsonl", '{"text": "see ftp://guest:visitor@example.org"}', False),
    ],
)
def test_which_files_may_hold_a_secret(name, content, is_secret):
    assert may_hold_secret(f"/project/{name}", content.encode(), Redactor()) is is_secret


def test_outside_a_job_an_export_names_the_project_only_for_what_the_store_lacks(source, tmp_path, monkeypatch):
    source.function(TRAIN, code="**/*.py", params={"x": 0})
    winner = run(source.folder, "sweep.yaml").best
    assert "lacks" not in sweep("export", "store/sweep", "--to", "source/out").err
    assert loading.load(source.folder / "out/spec.yaml").cells[0].first.id == winner
    assert loading.load(source.folder / "sweep.yaml").cells[0].first.id == winner  # the export is no part of its code

    monkeypatch.setattr(project_files, "ALLOWANCE", project_files.Allowance(files=10, bytes=1))
    source.function(TRAIN, params={"x": 5})
    run(source.folder, "sweep.yaml")
    notes = sweep("export", "store/sweep", "--to", "large").err
    assert f"runs the files in {source.folder}, since the store lacks data/" in notes
    assert files_in(tmp_path / "large/code") == ["helper.py", "package/__init__.py", "package/sizes.py", "train.py"]
    assert best_score(run(tmp_path, "large/spec.yaml")) == 117


def test_damaged_or_missing_code_and_the_commit(source, tmp_path):
    commit = commit_all(source.folder)
    source.write("notes.txt", "Edited.")
    run_as_job(source)
    assert sweep("results", "store/sweep", "--json").json["git"] == {"commit": commit, "dirty": True}
    sentence = f"It ran from git commit {commit}, with uncommitted changes."
    assert sentence in sweep("results", "store/sweep").out
    assert sentence in orchestrator.results("store/sweep").report(tmp_path / "report.html").read_text()

    code = tmp_path / "store/sweep/code"
    [manifest] = code.glob("runs/*")
    stored = json.loads(manifest.read_text())
    [digest] = stored["files"]["helper.py"]
    (code / "files" / digest).write_text("other content")
    assert "not the content that helper.py had" in sweep("export", "store/sweep", "--to", "out", status=1).err
    for name in ("../escaped.py", str(tmp_path / "escaped.py")):
        manifest.write_text(json.dumps({"files": {name: stored["files"]["train.py"]}}))
        assert "is no path inside a folder" in sweep("export", "store/sweep", "--to", "out", status=1).err
    assert sorted(os.listdir(tmp_path)) == ["report.html", "session", "source", "store"]

    shutil.rmtree(code)  # as in the store of an earlier release
    assert "will not reproduce it here" in sweep("export", "store/sweep", "--to", "out").err
    written = (tmp_path / "out/spec.yaml").read_text()
    assert sentence in written
    assert yaml.safe_load(written)["function"] == f"{tmp_path}/{UPLOADS}/first/train.py:main"


def commit_all(folder):
    def git(*arguments):
        command = ["git", "-c", "user.name=Tester", "-c", "user.email=tester@example.org", *arguments]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()

    git("init")
    git("add", ".")
    git("commit", "--allow-empty", "--message", "Begin")
    return git("rev-parse", "HEAD")


def test_a_repository_above_a_jobs_folder_is_not_its_own(tmp_path):
    commit = commit_all(tmp_path)
    specs = tmp_path / UPLOADS / "upload" / "specs"
    specs.mkdir(parents=True)
    assert git_commits.describe(specs) == commit
    for folder in (specs, specs.parent):
        assert git_commits.describe(folder, top=uploaded_folder(str(folder))) is None
