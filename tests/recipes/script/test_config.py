import pytest

from orchestrator.core.errors import SpecError
from orchestrator.spec.loading import load

FILES = ("train.py", "run.sh", "pkg/__init__.py", "pkg/__main__.py", "pkg/fit.py")


def plan(folder, command, under=".", **spec):
    base = {"recipe": "script", "command": command, "objective": {"minimize": "loss"}}
    return load(folder.write(f"{under}/sweep.yaml", {**base, **spec}))


def trial_id(*arguments, **spec):
    return plan(*arguments, **spec).cells[0].first.id


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("python -u -W ignore train.py --out result.py", "train.py"),
        ("python -m pkg.fit --out result.py", "pkg/fit.py"),
        ("python3 -m pkg", "pkg/__main__.py"),
        ("env A=1 python train.py", "train.py"),
        ("bash -e run.sh result.py", "run.sh"),
        ("./run.sh result.py", "run.sh"),
        ("train.py", "train.py"),
        ("torchrun --nproc-per-node 2 train.py result.py", "train.py"),
        ("python -m torch.distributed.run --standalone train.py", "train.py"),
    ],
)
def test_the_script_counts_by_content_and_nothing_else_does(folder, command, script):
    for name in FILES:
        folder.write(f"here/{name}", "# first")
        folder.write(f"there/{name}", "# first")
    first = trial_id(folder, command, "here")
    assert trial_id(folder, command, "there") == first
    folder.write("here/result.py", "an output")
    assert trial_id(folder, command, "here") == first
    assert trial_id(folder, command + " --more", "here") != first
    folder.write(f"here/{script}", "# the second")
    assert trial_id(folder, command, "here") != first


def test_script_names_the_file_that_the_command_hides(folder):
    folder.write("train.py", "# first")
    first = trial_id(folder, ["python", "-c", "import train"], script="train.py")
    folder.write("train.py", "# the second")
    assert trial_id(folder, ["python", "-c", "import train"], script="train.py") != first


@pytest.mark.parametrize("command", ["python gone.py", "python -m gone", "./gone.sh", "gone-program --fast"])
def test_an_absent_script_blocks_a_run_but_not_a_plan(folder, command):
    spec = plan(folder, command, space={"params.x": [1, 2]})
    assert spec.total == 2
    assert ["gone" in problem.message and problem.place for problem in spec.blockers] == ["sweep.yaml:2"]


def test_a_tool_that_the_workers_install_is_only_a_warning(folder):
    spec = plan(folder, "gone-program", resources={"packages": ["gone"]})
    assert not spec.blockers
    assert "no such program" in spec.warnings[0].message


@pytest.mark.parametrize(
    ("command", "spec", "message"),
    [
        ([], {}, "must start with a program"),
        ("python train.py && echo done", {}, "no shell reads it"),
        ("python 'train.py", {}, "never closed"),
        (["python", ["train.py"]], {}, "must be text"),
        (["python", "train.py", "{params:xml}"], {}, "xml is not a style"),
        ("python train.py", {"arguments": "hydar"}, "hydra"),
        ("python train.py", {"arguments": {"style": "json", "flags": True}}, "flags works only"),
        ("python train.py", {"arguments": "env", "params": {"path": "a"}}, "would replace the variable PATH"),
        ("python train.py", {"arguments": "env", "params": {"a-b": 1, "a_b": 2}}, "both be the variable A_B"),
        ("python train.py", {"params": {"a": "x\0"}}, "NUL"),
    ],
)
def test_mistakes(folder, command, spec, message):
    folder.write("train.py", "")
    with pytest.raises(SpecError, match=rf"sweep.yaml:\d+: .*{message}"):
        plan(folder, command, **spec)


@pytest.mark.parametrize(("out", "warned"), [("out", True), ("{trial.folder}", False)])
def test_an_output_folder_that_trials_share_gets_a_warning(folder, out, warned):
    folder.write("train.py", "")
    spec = plan(folder, "python train.py", params={"output_dir": out}, space={"params.x": [1, 2]})
    assert any("{trial.folder}" in str(problem) for problem in spec.warnings) == warned
