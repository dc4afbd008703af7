"""What `plan` says of stale trials, and the three things that a run can do with them."""

from pathlib import Path

import pytest

import orchestrator
from orchestrator.core.records import Imported
from orchestrator.driver import coordinator, stale_trials
from orchestrator.driver.stale_trials import OnStale
from orchestrator.outcomes import spec_owner
from orchestrator.spec.writing import to_yaml
from orchestrator.store.digests import Digests
from tests.support import piped

TRAIN = """
def main(params, trial):
    print(params["x"], file=open("started.txt", "a"))
    return abs(params["x"] - int(open(f"{min(params['x'], 2)}.txt").read()))
"""
KEYS = {
    "recipe": "function",
    "function": "train.py:main",
    "params": {"x": 0},
    "space": {"params.x": [1, 2, 3]},
    "objective": {"minimize": "loss"},
    "resources": {"price": 3600},
    "tracking": False,
}


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """A finished sweep in which x=2 wins, after an edit to the file that x=2 and x=3 have read."""
    monkeypatch.chdir(tmp_path)
    for name, text in {"train.py": TRAIN, "1.txt": "9", "2.txt": "2", "s.yaml": to_yaml(KEYS)}.items():
        Path(name).write_text(text)
    piped.run_sweep(tmp_path, KEYS)
    Path("2.txt").write_text("4")
    Path("started.txt").write_text("")
    return tmp_path


def ranking(results):
    return [(trial["params"]["params.x"], trial["score"], trial["stale"]) for trial in results.trials]


def test_plan_says_which_trials_run_again_why_and_at_what_cost(edited):
    plan = orchestrator.plan("s.yaml")
    seconds = {trial["id"]: trial["seconds"] for trial in orchestrator.results("s.yaml").trials if trial["stale"]}
    assert (plan.done, plan.total) == (1, 3) and plan.estimate["seconds"] > 0
    assert plan["stale"]["reasons"] == {trial_id: ["2.txt changed since they read it"] for trial_id in seconds}
    assert plan["stale"]["cost"] == pytest.approx(sum(seconds.values()), abs=0.01)


def test_by_default_the_stale_trials_run_again(edited):
    assert ranking(piped.run_sweep(edited, KEYS)) == [(3, 1, False), (2, 2, False), (1, 8, False)]
    assert Path("started.txt").read_text().split() == ["2", "3"]


def test_trials_that_are_left_stale_rank_after_the_fresh_ones(edited):
    results = piped.run_sweep(edited, KEYS, on_stale=OnStale.LEAVE)
    assert ranking(results) == [(1, 8, False), (2, 0, True), (3, 1, True)]
    assert not Path("started.txt").read_text()


def test_accepted_trials_are_fresh_until_the_next_change(edited):
    accepted = [(2, 0, False), (3, 1, False), (1, 8, False)]
    assert ranking(piped.run_sweep(edited, KEYS, on_stale=OnStale.ACCEPT)) == accepted
    assert ranking(piped.run_sweep(edited, KEYS)) == accepted
    assert not Path("started.txt").read_text()
    Path("2.txt").write_text("5")
    assert orchestrator.plan("s.yaml").done == 1


def test_leaving_and_accepting_contradict_each_other(edited):
    with pytest.raises(orchestrator.SpecError, match="Give one"):
        orchestrator.run("s.yaml", refresh=False, accept_changes=True)


def test_a_needed_sweep_that_is_stale_runs_again_before_those_that_take_its_winner(edited):
    Path("next.py").write_text("def main(params, trial): return params['x']")
    keys = KEYS | {"function": "next.py:main", "needs": {"s": "s.yaml"}, "params": {"x": "${best:s,x}"}, "space": {}}
    Path("next.yaml").write_text(to_yaml(keys))
    assert not orchestrator.plan("next.yaml")["needs"][0]["finished"]
    piped.run_chain(edited, "next.yaml")
    assert orchestrator.results("next.yaml").trials[0]["score"] == 3


def test_files_that_were_only_touched_are_read_by_one_run_and_by_none_after(edited, monkeypatch):
    monkeypatch.setattr(stale_trials, "MIN_FILES_TO_RESTAMP", 1)
    piped.run_sweep(edited, KEYS)
    opened = []
    of_file = Digests.of_file
    monkeypatch.setattr(Digests, "of_file", lambda self, path: opened.append(Path(path).name) or of_file(self, path))
    Path("1.txt").touch()
    for _ in range(3):
        assert not piped.run_sweep(edited, KEYS).outcome.stale
    assert [name for name in opened if name.endswith(".txt")] == ["1.txt"]


def test_a_trial_of_format_2_follows_its_named_files_from_the_first_rerun_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("def main(params, trial): return int(open(params['data']).read())")
    Path("rows.txt").write_text("1")
    keys = KEYS | {"params": {"x": 0, "data": "rows.txt"}}
    with monkeypatch.context() as format_2:  # which has neither owners nor reads
        format_2.setattr(spec_owner, "owner_of", lambda spec: {})
        format_2.setattr(coordinator, "used_record", lambda trial_id, *_: Imported(trial_id, {}))
        piped.run_sweep(tmp_path, keys)
    assert [trial["attempts"] for trial in piped.run_sweep(tmp_path, keys).trials] == [1, 1, 1]
    assert not list(Path("runs").glob("s.*"))
    Path("rows.txt").write_text("2")
    assert [trial["score"] for trial in piped.run_sweep(tmp_path, keys).trials] == [2, 2, 2]
