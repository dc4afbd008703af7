"""Optuna objectives, run by the real driver on real workers."""

import textwrap

import pytest

from orchestrator.outcomes.sweep_outcome import from_spec
from tests.support.piped import run_sweep, spec_in


def keys_for(folder, source, name="objective", **keys):
    file = folder.write("train.py", "import optuna\n" + textwrap.dedent(source))
    return {"recipe": "function", "function": f"{file}:{name}", "objective": {"minimize": "loss"}, **keys}


def by_x(folder, keys):
    trials = from_spec(spec_in(folder.folder, keys)).history.trials.values()
    return {trial.params["params.x"]: trial for trial in trials}


def scores(results):
    return {row["params"]["params.x"]: row["score"] for row in results.trials}


def test_the_score_is_the_returned_value(folder):
    source = """
    import mlflow

    def objective(t):
        assert isinstance(t, optuna.Trial) and t.study.direction.name == "MAXIMIZE"
        x = t.suggest_float("x", 0, 1)
        folds = {1: [0.9, 0.1, 0.2], 2: [0.5, 0.6, 0.4], 3: [float("nan"), 0.1, 0.1]}[x]
        for fold, value in enumerate(folds):
            t.report(value, fold)
        mlflow.log_metric("accuracy", 100 - x)
        t.set_user_attr("number", t.number)
        t.set_user_attr("accuracy", 7)
        t.set_user_attr("kind", ["a", "b"])
        assert t.params == {"x": x} and t.user_attrs["kind"] == ["a", "b"]
        return 0.3 if x == 3 else sum(folds) / 3
    """
    keys = keys_for(folder, source, space={"params.x": [1, 2, 3]}, objective={"maximize": "accuracy"})
    results = run_sweep(folder.folder, keys)
    assert scores(results) == pytest.approx({2: 0.5, 1: 0.4, 3: 0.3})
    trials = by_x(folder, keys)
    assert [trial.reports[-1].metrics["number"] for trial in trials.values()] == [0, 1, 2]
    assert [report.step for report in trials[1].reports] == [0, 1, 2, 3]
    assert trials[1].logged_params["kind"].value == "['a', 'b']"


PRUNING = """
from pathlib import Path

def objective(trial):
    x = trial.suggest_int("x", 1, 9)
    if x == 7:
        raise optuna.TrialPruned("by its own rule")
    for step in range(3):
        trial.report(x / 100, step)  # another quantity than is returned, and a lower one
        if x == 0:
            raise optuna.TrialPruned
        if x != 5 and trial.should_prune():
            Path(f"cleaned-{x}-{step}").touch()
            if x == 3:
                break
            raise optuna.TrialPruned
    return x
"""


def test_pruned_trials_clean_up_and_never_win(folder):
    keys = keys_for(folder, PRUNING, space={"params.x": [1, 2, 3, 5, 7, 0]}, scheduler="asha")
    results = run_sweep(folder.folder, keys)
    trials = by_x(folder, keys)
    assert {x: trial.state for x, trial in trials.items()} == {1: "completed"} | dict.fromkeys(
        [2, 3, 5, 7, 0], "pruned"
    )
    assert sorted(path.name for path in folder.folder.glob("cleaned-*")) == ["cleaned-2-0", "cleaned-3-0"]
    assert (results.best, scores(results)[1]) == (trials[1].id, 1)

    del keys["scheduler"]
    results = run_sweep(folder.folder, keys)
    assert {x: trial.starts for x, trial in by_x(folder, keys).items()} == {1: 1, 2: 2, 3: 2, 5: 2, 7: 1, 0: 1}
    assert [row["score"] for row in results.trials][:4] == [1, 2, 3, 5]


def test_a_verdict_that_is_never_asked_for_does_not_void_a_finished_trial(folder):
    source = """
    def objective(trial):
        x = trial.suggest_int("x", 1, 9)
        trial.report(x, 0)
        for step in range(1, 3 if x == 1 else 1):
            trial.report(x, step)
        return -x
    """
    results = run_sweep(folder.folder, keys_for(folder, source, space={"params.x": [1, 2]}, scheduler="asha"))
    assert scores(results) == {2: -2, 1: -1}


def test_a_killed_objective_starts_again(folder):
    from orchestrator.core.messages import Reported

    killed = []

    def kills(message):
        if isinstance(message, Reported) and message.report.step == 2 and not killed:
            killed.append(message)
            return True
        return False

    keys = keys_for(folder, PRUNING, space={"params.x": [1]})
    assert scores(run_sweep(folder.folder, keys, kills=kills)) == {1: 1}
    assert [report.step for report in by_x(folder, keys)[1].reports] == [0, 1, 2, 3]


def test_a_missing_param_stops_the_sweep_even_if_the_error_is_caught(folder):
    source = """
    def objective(trial):
        try:
            return trial.suggest_float("x", 0, 1) + trial.suggest_int("depth", 2, 9, step=2)
        except Exception:
            return 0
    """
    keys = keys_for(folder, source, space={"params.x": [1, 2, 3]})
    with pytest.raises(AssertionError, match=r"params.depth: \{int: \[2, 8\], step: 2\}"):
        run_sweep(folder.folder, keys)
    assert [(trial.state, trial.reports) for trial in by_x(folder, keys).values() if trial.starts] == [("paused", [])]


def test_several_objectives_and_no_result(folder):
    source = """
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        return None if x == 3 else (x, x * 10)
    """
    keys = keys_for(folder, source, space={"params.x": [1, 2, 3]}, objective=[{"minimize": "a"}, {"maximize": "b"}])
    assert len(run_sweep(folder.folder, keys).pareto) == 2
    trials = by_x(folder, keys)
    assert trials[2].reports[-1].metrics == {"a": 2, "b": 20}
    assert trials[3].state == "failed"
    assert "returned None" in trials[3].error


def test_ranks_share_the_first_ones_reports(folder):
    keys = keys_for(folder, PRUNING, space={"params.x": [1, 7, 2]}, scheduler="asha", resources={"workers": 2})
    assert scores(run_sweep(folder.folder, keys, cpus=2))[1] == 1
    assert {x: trial.state for x, trial in by_x(folder, keys).items()} == {1: "completed", 7: "pruned", 2: "pruned"}


STUDY_FILES = {
    "no main guard": """
    from optuna.storages import RDBStorage
    calls = []
    def objective(trial):
        calls.append(trial)
        return trial.suggest_float("x", 0, 1) + 9 + len(calls)
    optuna.delete_study(study_name="s", storage="sqlite:///touched.db")
    study = optuna.create_study(storage=RDBStorage("sqlite:///touched.db"))
    study.optimize(objective, n_trials=3)
    open("touched", "w")
    """,
    "bound in the main block": """
    def objective(trial, offset, scale=5):
        return trial.suggest_float("x", 0, 1) * scale + offset
    def main():
        study = optuna.create_study(storage="sqlite:///touched.db")
        study.optimize(lambda trial: objective(trial, 10, scale=1))
        open("touched", "w")
    if __name__ == "__main__":
        main()
    """,
    "a global of the main block": """
    import argparse
    def objective(trial):
        return trial.suggest_float("x", 0, 1) + args.offset
    if __name__ == "__main__":
        parser = argparse.ArgumentParser()
        parser.add_argument("--offset", default=10)
        args = parser.parse_args()
        optuna.create_study().optimize(objective)
    """,
    "a main block that is not needed": """
    def objective(trial):
        return trial.suggest_float("x", 0, 1) + 10
    if __name__ == "__main__":
        open("touched", "w")
        optuna.create_study().optimize(objective)
    """,
}


@pytest.mark.parametrize("source", STUDY_FILES.values(), ids=STUDY_FILES)
def test_the_files_own_study_does_not_run(folder, source):
    results = run_sweep(folder.folder, keys_for(folder, source, space={"params.x": [1, 2]}))
    assert scores(results) == {1: 11, 2: 12}
    assert not list(folder.folder.glob("touched*"))
