"""A result belongs to the code that its id names, whatever is edited during a run or after it."""

import json
import textwrap
from pathlib import Path

import pytest

from tests.support.project import Project
from tests.support.servers import wait_for

SCRIPT = {"recipe": "script", "objective": {"minimize": "loss"}, "tracking": False, "limits": {"concurrency": 1}}
THREE = {"params.x": [1, 2, 3]}
# The first trial waits while the test edits.
WAIT = """
def wait():
    import os, time
    open("waiting", "w").close()
    while not os.path.exists("edited"):
        time.sleep(0.02)
"""
PROGRAM = (
    WAIT
    + """
import inspect, json, multiprocessing, pathlib, sys
OWN = 0

def own():
    return OWN

def loss(x):
    wait()
    import helper
    from pkg import unlisted
    here = pathlib.Path(__file__).parent
    assert "return 0" in inspect.getsource(helper.value)
    relative = int((here / "beside.txt").read_text()) + int(open("working.txt").read())
    (here / "written.txt").write_text(__file__)
    return x + OWN + helper.value() + unlisted.VALUE + json.load(open(here / "config.json"))["add"] + relative

def main(params, trial):
    return loss(params["x"])

if __name__ == "__main__":
    assert __spec__ is None and sys.path[0] == str(pathlib.Path(__file__).parent) and sys.argv[0] == __file__
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(f"loss={loss(int(sys.argv[1].partition('=')[2])) + pool.apply(own)}")
"""
)


def scores(finished):
    return {x: (trial["state"], trial["score"]) for x, trial in finished.by("params.x").items()}


def edited_during_a_run(project, edits, status=0):
    """`edits` gives each file its new text, or None to remove it. They are undone afterwards."""
    driver = project.start("run", "sweep.yaml", "--json")
    wait_for(lambda: (project.folder / "waiting").exists() or driver.poll() is not None, "the first trial")
    before = {name: (project.folder / name).read_text() for name in edits}
    for name, text in edits.items():
        (project.folder / name).unlink() if text is None else project.write(name, text)
    project.write("edited", "")
    finished = project.finish(driver, status)
    for name, text in before.items():
        project.write(name, text)
    return finished


@pytest.mark.parametrize("recipe", ["script", "function"])
def test_trials_run_the_copy_from_the_start_with_paths_as_they_were(project, recipe):
    files = {"train.py": PROGRAM, "helper.py": "def value():\n    return 0\n", "pkg/unlisted.py": "VALUE = 0"}
    files |= {"config.json": '{"add": 0}', "beside.txt": "10"}
    for name, text in files.items():
        project.write(f"src/{name}", text)
    project.write("working.txt", "100")
    own = {"command": ["python", "src/train.py"]} if recipe == "script" else {"function": "src/train.py:main"}
    spec = {**SCRIPT, "recipe": recipe, **own, "code": ["src/helper.py", "src/*.json"], "space": THREE}
    project.write("sweep.yaml", {**spec, "resources": {"reuse": recipe == "script"}})
    edits = {"src/train.py": PROGRAM.replace("OWN = 0", "OWN = -9"), "src/helper.py": "def value():\n    return -7\n"}
    finished = edited_during_a_run(project, {**edits, "src/config.json": '{"add": -5}', "src/pkg/unlisted.py": None})
    assert scores(finished) == {x: ("completed", 110 + x) for x in (1, 2, 3)}
    assert "helper.py has been edited" in finished.err
    assert project.lines("src/written.txt") == [str(project.folder / "src/train.py")]
    again = project.run()
    assert "Nothing to run" in again.err and again.json["warnings"] == [] and scores(again) == scores(finished)


@pytest.mark.parametrize("file", ["run.sh", "add.txt"])
def test_an_edit_that_no_copy_can_hide_stops_the_sweep_and_stores_nothing(project, file):
    shell = 'touch waiting; until [ -e edited ]; do sleep 0.02; done; echo "loss=$((${1#*=} + $(cat add.txt)))"\n'
    project.write("run.sh", shell)
    project.write("add.txt", "10")
    project.write("sweep.yaml", {**SCRIPT, "command": ["bash", "run.sh"], "code": ["add.txt"], "space": THREE})
    finished = edited_during_a_run(project, {file: "-50" if file == "add.txt" else shell.replace("+", "-")}, status=1)
    assert f"{file} was changed or removed during the run" in finished.err
    assert {score for _, score in scores(finished).values()} == {None}
    assert scores(project.run()) == {x: ("completed", 10 + x) for x in (1, 2, 3)}


def test_an_edit_that_is_undone_within_one_trial_makes_it_repeat(project):
    once = "if [ ! -e done ]; then touch done; echo -50 > add.txt; ADD=$(cat add.txt); printf 10 > add.txt; fi"
    project.write("run.sh", f'ADD=$(cat add.txt); {once}; echo "loss=$ADD"\n')
    project.write("add.txt", "10")
    project.write("sweep.yaml", {**SCRIPT, "command": ["bash", "run.sh"], "code": ["add.txt"]})
    assert [(x["score"], x["attempts"]) for x in project.run().trials] == [(10, 2)]


def test_data_that_is_edited_during_a_run_is_not_prepared_under_its_old_name(project):
    text = "to be or not to be, that is the question. " * 50
    project.write("text.txt", text)
    callback = (
        "import orchestrator\nclass Wait(orchestrator.Callback):\n    def after_train(self, trainer):\n        wait()"
    )
    project.write("waits.py", WAIT + callback)
    model = {"depth": 1, "width": 8, "heads": 1, "context": 8}
    train = {"duration": "2 steps", "batch_size": 2, "callbacks": {"wait": {"class": "waits.py:Wait"}}}
    spec = {"recipe": "gpt", "data": {"train": "text.txt", "tokenizer": "char"}, "model": model, "train": train}
    project.write("sweep.yaml", {**spec, "space": {"seed": [1, 2]}, "tracking": False, "limits": {"concurrency": 1}})
    finished = edited_during_a_run(project, {"text.txt": text.upper()}, status=1)
    assert "text.txt was changed" in finished.err and finished.trials[-1]["score"] is None


STALE = """
    import os, sys
    import always

    def loss(x, folder):
        assert not os.listdir(folder) or os.listdir(folder) == ["checkpoint"]
        open(f"{folder}/note", "w").write(str(always.BASE))
        if x == 1:
            return x + always.BASE
        from lib import sometimes
        return x + always.BASE + sometimes.ADD

    def main(params, trial):
        return loss(params["x"], trial.folder)

    if __name__ == "__main__":
        print(f"loss={loss(int(sys.argv[1][-1]), os.environ['SWEEP_TRIAL_FOLDER'])}")
"""


@pytest.mark.parametrize("recipe", ["script", "function"])
def test_a_changed_module_makes_its_trials_stale_until_they_are_refreshed(project, recipe):
    project.write("train.py", STALE)
    project.write("always.py", "BASE = 10")
    project.write("lib/sometimes.py", "ADD = 0")
    project.write("unused.py", "")
    own = {"command": ["python", "train.py"]} if recipe == "script" else {"function": "train.py:main"}
    project.write("sweep.yaml", {**SCRIPT, "recipe": recipe, **own, "space": THREE})
    first = project.run()
    project.write("unused.py", "X = 1")
    assert not any(trial["stale"] for trial in project.run().trials)
    project.write("lib/sometimes.py", "ADD = -5")

    said = "2 of 3 trials are stale: lib/sometimes.py changed since"
    again = project.run("--no-refresh")
    assert said in again.err and said in again.json["warnings"][0] and scores(again) == scores(first)
    planned = project.sweep("plan", "sweep.yaml", "--json")
    for finished in (again, planned, project.sweep("results", "runs/sweep", "--json")):
        assert {x: trial["stale"] for x, trial in finished.by("params.x").items()} == {1: False, 2: True, 3: True}
    assert said in planned.json["warnings"][0] and said in project.sweep("results", "sweep.yaml").out
    project.sweep("report", "sweep.yaml", "--to", "report.html")
    assert said in (project.folder / "report.html").read_text()
    exported = project.sweep("export", "sweep.yaml", "--to", "out", "--trial", first.by("params.x")[2]["id"])
    assert "is stale" in exported.err and json.loads((project.folder / "out/provenance.json").read_text())["stale"]

    fresh = project.run()
    assert scores(fresh) == {1: ("completed", 11), 2: ("completed", 7), 3: ("completed", 8)}
    assert fresh.json["warnings"] == [] and "1 reused, 2 refreshed" in fresh.err
    assert {x["id"] for x in fresh.trials} == {x["id"] for x in first.trials}
    (aside,) = project.folder.glob("runs/sweep.*")
    assert scores(project.sweep("results", aside, "--json")) == scores(first)
    assert len(list(aside.glob("trials/*/outputs/note"))) == 2
    assert "Nothing to run" in project.run("--refresh").err and len(list(project.folder.glob("runs/sweep.*"))) == 1


def test_two_functions_each_get_the_module_that_lies_beside_them(project):
    for name, value in (("a", 1), ("b", 2)):
        project.write(f"{name}/model.py", f"VALUE = {value}")
        source = "import model\ndef main(params, trial):\n    return model.VALUE"
        project.write(f"{name}/train.py", f"{source}  # {name}")
    functions = {"function": ["a/train.py:main", "b/train.py:main"]}
    project.write("sweep.yaml", {**SCRIPT, "recipe": "function", "space": functions})
    assert [trial["score"] for trial in project.run().trials] == [1, 2]


def test_a_scripts_own_sitecustomize_and_generated_modules_still_work(project):
    project.write("site/sitecustomize.py", "import builtins; builtins.OFFSET = 100")
    project.write("made.py", "X = 0")
    source = """
        import sys
        open("made.py", "w").write("X = " + sys.argv[1][-1])
        import made
        print(f"loss={made.X + OFFSET}")
    """
    project.write("train.py", textwrap.dedent(source))
    command = ["env", f"PYTHONPATH={Path(project.folder, 'site')}", "python", "train.py"]
    project.write("sweep.yaml", {**SCRIPT, "command": command, "space": THREE})
    assert scores(project.run()) == {x: ("completed", 100 + x) for x in (1, 2, 3)}


def test_a_functions_own_children_run_the_copy_too(project):
    source = """
import subprocess, sys, joblib

def main(params, trial):
    wait()
    import helper
    pooled = joblib.Parallel(2)(joblib.delayed(helper.value)() for _ in range(2))
    return params["x"] + sum(pooled) + int(subprocess.check_output([sys.executable, "helper.py"]))
"""
    helper = "def value():\n    return 0\nif __name__ == '__main__':\n    print(value())\n"
    project.write("helper.py", helper)
    project.function(WAIT + source, code="helper.py", space=THREE, limits={"concurrency": 1})
    finished = edited_during_a_run(project, {"helper.py": helper.replace("0", "-9")})
    assert scores(finished) == {x: ("completed", x) for x in (1, 2, 3)}


def test_under_a_shell_script_an_edited_module_is_refused(project):
    project.write("helper.py", "X = 1")
    wait = "touch waiting; until [ -e edited ]; do sleep 0.02; done"
    project.write(
        "run.sh", f"python helper.py; {wait}; PYTHONPATH=. python -c 'import helper; print(f\"loss={{helper.X}}\")'"
    )
    project.write("sweep.yaml", {**SCRIPT, "command": ["bash", "run.sh"], "code": ["*.py"]})
    assert edited_during_a_run(project, {"helper.py": "X = -1"}, status=1).trials[0]["score"] is None


def test_a_module_that_a_trial_writes_reaches_its_child_and_is_not_stale(project):
    project.write("made.py", "X = 9")
    project.write("fit.py", "import made; print(f'loss={made.X}')")
    source = "import os, sys\nopen('made.py', 'w').write('X = ' + sys.argv[1][-1])\nos.system('python fit.py')"
    project.write("train.py", source)
    project.write("sweep.yaml", {**SCRIPT, "command": ["python", "train.py"], "space": THREE})
    finished = project.run()
    assert scores(finished) == {x: ("completed", x) for x in (1, 2, 3)} and finished.json["warnings"] == []


def test_a_module_beside_a_linked_project_counts(project):
    project.write("ml-packages/common/shared.py", "X = 1")
    source = "import sys\nsys.path.append(sys.path[0] + '/../common')\nimport shared\nprint(f'loss={shared.X}')"
    project.write("ml-packages/project/train.py", source)
    (project.folder / "link").symlink_to("ml-packages/project")
    project.write("sweep.yaml", {**SCRIPT, "command": ["python", "link/train.py"]})
    assert not project.run().trials[0]["stale"]
    project.write("ml-packages/common/shared.py", "X = 2")
    assert project.run().trials[0]["score"] == 2


def test_an_update_reaches_a_job_through_s3_and_keeps_its_workers(project, s3, tmp_path_factory):
    project.function(
        """
        import os, time

        def main(params, trial):
            open(f"began-{params['x']}", "a").write(f"{os.getpid()}\\n")
            while params["x"] < 3 and not os.path.exists("began-3"):
                trial.heartbeat(1, lambda folder: (folder / "state").touch(), due=False)
                time.sleep(0.05)
            return params["x"]
        """,
        space={"params.x": [1, 2]},
        limits={"concurrency": 2},
        store=s3,
    )
    job = project.start("run", "sweep.yaml", "--json", prefix=["env", "RAY_JOB_CONFIG_JSON_ENV_VAR={}"])
    wait_for(lambda: project.lines("began-1") and project.lines("began-2"), "both trials")
    laptop = Project(tmp_path_factory.mktemp("laptop"))  # it has the spec, and none of the code
    laptop.write("sweep.yaml", (project.folder / "sweep.yaml").read_text())
    assert "<override>:1" in laptop.sweep("update", "sweep.yaml", "limits.trials=0", status=2).err
    assert "1 running on and 1 pausing" in laptop.sweep("update", "sweep.yaml", "space.params.x=[1,3]").out
    done = project.finish(job)
    assert [(x["score"], x["attempts"]) for x in done.trials] == [(1, 1), (3, 1)]
    assert project.lines("began-3") == project.lines("began-2") and len(project.lines("began-1")) == 1
