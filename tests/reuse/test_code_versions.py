"""A trial runs the code that its id names, and starts only from checkpoints that today's code would give."""

import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.core.errors import InputChanged
from orchestrator.driver.code_copy import CodeCopy
from orchestrator.spec.writing import to_yaml
from orchestrator.trial import overlay
from orchestrator.trial.inputs import InputGuard
from orchestrator.trial.reads import Access
from tests.support import piped

BASE = {"recipe": "function", "params": {"x": 0}, "objective": {"minimize": "loss"}, "tracking": False}
STEPS = """
import helper
def main(params, trial):
    step, total = map(int, (trial.checkpoint / "w").read_text().split()) if trial.checkpoint else (0, 0)
    for step in range(step + 1, 7):
        total += helper.GAIN + params["x"] * (step > params["from"])
        trial.report({"loss": total}, step=step, save=lambda folder: (folder / "w").write_text(f"{step} {total}"))
"""


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_later_stage_runs_the_code_that_was_there_when_the_chain_began(tmp_path):
    editing = "import os\ndef main(params, trial):\n    os.system('sed -i s/=1/=3/ b.py')\n    return 0"
    Path("a.py").write_text(editing)
    Path("b.py").write_text("TARGET=1\ndef main(params, trial): return abs(params['x'] - TARGET)")
    Path("c.py").write_text("def main(params, trial): return params['x']")
    Path("a.yaml").write_text(to_yaml(BASE | {"function": "a.py:main"}))
    Path("b.yaml").write_text(to_yaml(BASE | {"function": "b.py:main", "space": {"params.x": [1, 3]}}))
    last = {"function": "c.py:main", "needs": {"a": "a.yaml", "b": "b.yaml"}, "params": {"x": 0, "y": "${best:a,x}"}}
    Path("c.yaml").write_text(to_yaml(BASE | last))
    piped.run_chain(tmp_path, "c.yaml")
    Path("b.py").write_text(Path("b.py").read_text().replace("=3", "=1"))
    assert [(trial["params"], trial["score"]) for trial in orchestrator.results("b.yaml").trials] == [
        ({"params.x": 1}, 0),
        ({"params.x": 3}, 2),
    ]


def test_a_program_that_an_update_adds_replaces_its_draft_in_the_copy(tmp_path):
    Path("a.py").write_text("def main(params, trial): return 5")
    Path("b.py").write_text("def main(params, trial): return 0")
    code = CodeCopy.of(piped.spec_in(tmp_path, BASE | {"function": "a.py:main"}))
    sent = len(code.files_after(0))
    Path("b.py").write_text("def main(params, trial): return 9")
    code.add(piped.spec_in(tmp_path, BASE | {"function": "b.py:main"}).cells[0].first)
    newest = {str(tmp_path / "b.py"): Path("b.py").read_bytes()}
    assert dict(code.files_after(sent)) == newest and newest.items() <= dict(code.files_after(0)).items()


def test_a_worker_that_has_run_another_version_than_the_id_names_stops(tmp_path):
    path = str(tmp_path / "b.py")
    Path(path).write_bytes(b"new")
    guard = InputGuard(code={path: overlay.content_of(b"new")})
    guard.check()
    guard.reads.replay([Access(overlay.RAN, path, overlay.content_of(b"old"))])
    with pytest.raises(InputChanged):
        guard.check()


def branching(folder, values, **keys):
    space = {"function": f"{folder}/train.py:main", "params": {"x": 0, "from": 4}, "space": {"params.x": values}}
    return BASE | space | {"branch": {"params.x": 4}, "objective": {"minimize": "loss", "at": "last"}} | keys


def scores(tmp_path, keys):
    return [trial["score"] for trial in piped.run_sweep(tmp_path, keys).trials]


@pytest.fixture
def checkout():
    Path("v1").mkdir()
    Path("v1/train.py").write_text(STEPS)
    Path("v1/helper.py").write_text("GAIN = 1")


@pytest.mark.parametrize(("gain", "shares"), [(100, False), (1, True)])
def test_a_fork_point_of_another_checkout_is_used_only_if_its_code_is_the_same(tmp_path, checkout, gain, shares):
    assert scores(tmp_path, branching("v1", [1, 2])) == [8, 10]
    shutil.copytree("v1", "v2")
    Path("v2/helper.py").write_text(f"GAIN = {gain}")
    trials = piped.run_sweep(tmp_path, branching("v2", [3])).trials
    assert [(trial["score"], "shared" in trial) for trial in trials] == [(6 * gain + 6, shares)]


def test_taking_a_wrong_claim_out_of_branch_runs_its_branches_again(tmp_path, checkout):
    wrong = branching("v1", [1, 2], params={"x": 0, "from": 0})
    assert scores(tmp_path, wrong) == [12, 14]
    del wrong["branch"]
    assert scores(tmp_path, wrong) == [12, 18]
