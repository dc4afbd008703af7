"""`branch`, for functions and scripts."""

import os
import shutil
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from orchestrator.commands import steering
from orchestrator.core.errors import SpecError
from orchestrator.core.records import Checkpoint
from orchestrator.planning.plan import SweepPlan
from orchestrator.planning.summary import plan_summary
from orchestrator.store.repair import repair
from tests.support.piped import run_chain, run_sweep, spec_in
from tests.support.servers import wait_for

FUNCTION = """
    import json, os
    from pathlib import Path

    def main(params, trial):
        first, value = 1, params["start"]
        if params.get("resumes", True) and trial.checkpoint:
            first, value = json.loads((trial.checkpoint / "state.json").read_text())
        for step in range(first, 9):
            if [step, params["a"]] == params.get("fails"):
                raise ValueError("on cue")
            value = value * 0.5 if step <= 3 else value + params["a"] + params["b"] * (step > 6)
            with open(os.environ["TRAINED"], "a") as trained:
                print(step, file=trained)
            with open(trial.folder / "history.txt", "a") as history:
                print(value, file=history)
            trial.log({"inner": value}, step=100 * step)
            trial.log_artifact(trial.folder / "history.txt", f"samples/{step}.txt")
            if step == 2 and not (trial.folder / "link").is_symlink():
                (trial.folder / "link").symlink_to(trial.folder / "history.txt")
            save = lambda folder: (folder / "state.json").write_text(json.dumps([step + 1, value]))
            if step % params.get("every", 1) == 0:
                trial.report({"loss": value}, step, save if params.get("saves", True) else None)
"""
SCRIPT = """
    import json, os, sys, time
    from pathlib import Path

    late, state = float(sys.argv[1].partition("=")[2]), Path(os.environ["SWEEP_TRIAL_CHECKPOINT"], "state.json")
    first, value = json.loads(state.read_text()) if state.exists() else (1, 8.0)
    for epoch in range(first, 5):
        time.sleep(0.5 if epoch <= 3 else 0.1)
        value = value / 2 if epoch <= 2 else value - late
        with open(os.environ["TRAINED"], "a") as trained:
            print(epoch, file=trained)
        state.write_text(json.dumps([epoch + 1, value]))
        print(f"epoch={epoch} loss={value}")
        print(f"noise={late * (epoch >= 2)}")
"""
TREE = {"space": {"params.a": [1, 2], "params.b": [0, 5]}, "branch": {"params.a": 3, "params.b": 6}}


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Runs the function, and gives the results and the steps that this run trained."""
    (tmp_path / "train.py").write_text(textwrap.dedent(FUNCTION))
    monkeypatch.setenv("TRAINED", str(trained := tmp_path / "trained"))
    base = {"recipe": "function", "function": f"{tmp_path}/train.py:main", "objective": {"minimize": "loss"}}
    base |= {"params": {"start": 64, "a": 1, "b": 0}, "checkpoints.keep": "all"}

    def run(keys, **options):
        trained.write_text("")
        results = run_sweep(tmp_path, {k: v for k, v in (base | keys).items() if v is not None}, **options)
        return results, sorted(map(int, trained.read_text().split()))

    run.spec = lambda keys: spec_in(tmp_path, base | keys)
    return run


def curve(params, every=1):
    values = [32, 16, 8]
    for step in range(4, 9):
        values.append(values[-1] + params.get("params.a", 1) + params.get("params.b", 0) * (step > 6))
    return list(enumerate(values, start=1))[every - 1 :: every]


def assert_whole(results, every=1):
    for record in results.outcome.records:
        assert [(x.step, x.metrics["loss"]) for x in record.reports] == curve(record.params, every)


@pytest.mark.parametrize("cpus", [1, 3])
def test_a_tree_is_trained_once_and_each_trial_has_all_that_it_would_have_alone(sweep, cpus):
    assert "sharing saves 15" in plan_summary(SweepPlan(sweep.spec(TREE)))
    results, trained = sweep(TREE, cpus=cpus)
    assert trained == [1, 2, 3, 4, 4, 5, 5, 6, 6, *[7] * 4, *[8] * 4]
    assert results.compute["steps"] == len(trained)
    assert {x.id for x in results.outcome.records} == {
        x.id for x in SweepPlan(sweep.spec({"space": TREE["space"]})).listed
    }
    assert_whole(results)
    for row in results.trials:
        values, own = curve(row["params"]), Path(results.outcome.store.address, "trials", row["id"])
        assert (row["step"], Path(row["checkpoint"], "state.json").read_text()) == (3, "[4, 8.0]")
        assert results.logs(row["id"])[["step", "value"]].values.tolist() == [[100 * x, y] for x, y in values]
        assert list(map(float, (own / "outputs/history.txt").read_text().split())) == [y for _, y in values]
        assert (own / "outputs/link").resolve() == own / "outputs/history.txt"
        samples = {int(x.stem): float(x.read_text().split()[-1]) for x in own.glob("artifacts/samples/*")}
        assert samples == dict(values)
    later, trained = sweep(TREE | {"space": {"params.a": [1, 3], "params.b": [7]}})
    assert trained == [4, 5, 6, 7, 7, 8, 8]
    assert_whole(later)
    corrected = SweepPlan(sweep.spec(TREE | {"branch": {"params.a": 3, "params.b": 4}}))
    assert set(corrected.stale) == {x.id for x in results.outcome.records if x.shared_steps == 6} != set()
    corrected = SweepPlan(sweep.spec(TREE | {"branch": {"params.a": 1, "params.b": 6}}))
    assert set(corrected.stale) == {x.id for x in results.outcome.records if x.params["params.a"] == 2}


def test_a_search_over_a_late_key_forks_at_the_last_report_before_it(sweep):
    search = {"space": {"params.a": {"uniform": [1, 2]}}, "search.trials": 6, "branch": {"params.a": 3}}
    results, trained = sweep(search | {"params.every": 2, "checkpoints.forks": 0}, cpus=3)
    assert trained == [1, 2, *sorted([3, 4, 5, 6, 7, 8] * 6)]
    assert_whole(results, every=2)
    assert {name for x in results.outcome.records for name in x.checkpoints if x.checkpoints[name].step == 2} == set()


@pytest.mark.parametrize(("fails", "first_steps"), [([2, 1], 2), ([5, 1], 1)])
def test_a_failed_trunk_strands_nothing(sweep, fails, first_steps):
    results, trained = sweep(TREE | {"space": {"params.a": [1, 2, 3]}, "params.fails": fails}, cpus=2)
    assert [x.state for x in results.outcome.records] == ["failed", "completed", "completed"]
    assert trained.count(1) == first_steps
    assert all(
        [x.metrics["loss"] for x in y.reports] == [z for _, z in curve(y.params)] for y in results.outcome.records[1:]
    )


def test_a_lost_fork_point_is_trained_again(sweep, tmp_path):
    def lose(message):
        if isinstance(message, Checkpoint) and message.step == 3 and not lost:
            lost.append(shutil.rmtree(tmp_path / f"runs/s/trials/{message.id}/checkpoints/{message.name}"))

    lost = []
    results, trained = sweep({"space": {"params.a": [1, 2, 3]}, "branch": {"params.a": 3}}, kills=lose)
    assert trained.count(1) == 2
    assert_whole(results)


@pytest.mark.parametrize("repaired", [False, True])
def test_a_trunk_that_has_lost_its_logs_keeps_its_weights_and_the_branch_its_whole_curve(sweep, tmp_path, repaired):
    first, _ = sweep({"branch": {"params.a": 3}})
    shutil.rmtree(tmp_path / "runs/s/metrics")
    if repaired:
        assert repair(first.outcome.store)
    results, trained = sweep({"space": {"params.a": [1, 2]}, "branch": {"params.a": 3}})
    assert trained == list(range(1, 9)) == [x // 100 for x in results.logs(results.outcome.records[1].id)["step"]]
    assert all(row["checkpoint"] for row in results.trials)


def test_a_pruned_trunk_takes_its_branches_with_it_for_no_further_step(sweep):
    space = {"params.start": [1, 64], "params.a": [1, 2, 3]}
    results, trained = sweep({"space": space, "branch": {"params.a": 3}, "scheduler": "asha"})
    poor = [x for x in results.outcome.records if x.params["params.start"] == 64]
    assert [(x.state, len(x.reports)) for x in poor] == [("pruned", 1)] * 3
    assert trained.count(1) == 2


@pytest.mark.parametrize(
    ("habit", "warning"), [("resumes", "go on from trial.checkpoint"), ("saves", "Give `save` to trial.report")]
)
def test_a_function_that_cannot_resume_is_trained_alone(sweep, caplog, habit, warning):
    results, _ = sweep({"space": {"params.a": [1, 2]}, "branch": {"params.a": 3}, f"params.{habit}": False})
    assert_whole(results)
    assert warning in caplog.text
    assert not any(record.origin for record in results.outcome.records)
    for record in results.outcome.records:
        assert results.logs(record.id)["value"].tolist() == [value for _, value in curve(record.params)]


def test_a_script(sweep, tmp_path, caplog):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    keys = {"recipe": "script", "function": None, "params": None, "command": ["python", f"{tmp_path}/script.py"]}
    results, trained = sweep(keys | {"space": {"params.late": [0.25, 0.5]}, "branch": {"params.late": 2}})
    for record in results.outcome.records:
        late = record.params["params.late"]
        assert [(x.step, x.metrics["loss"]) for x in record.reports] == list(
            enumerate([4, 2, 2 - late, 2 - 2 * late], 1)
        )
        assert set(results.logs(record.id, "noise")["value"]) == {0, late}
    # On a busy machine it may be in doubt which epoch a copy holds. Then it must say so, and share nothing.
    assert trained == ([1, 1, 2, 2] if "known to be from step 2" in caplog.text else [1, 2]) + [3, 3, 4, 4]


@pytest.mark.parametrize("saves", ["True", "epoch == 2"])
def test_a_script_that_saves_the_next_epoch_just_after_its_report_is_trained_alone(sweep, tmp_path, saves):
    source = textwrap.dedent(SCRIPT).replace("time.sleep(0.5 if epoch <= 3 else 0.1)", "time.sleep(0.02)")
    source = source.replace("epoch <= 2", "epoch <= 1").replace("first, 5", "first, 4")
    source = source.replace("    state.write", f"    ({saves}) and state.write")
    (tmp_path / "script.py").write_text(source.replace('    print(f"epoch', '    time.sleep(0.3)\n    print(f"epoch'))
    keys = {"recipe": "script", "function": None, "params": None, "command": ["python", f"{tmp_path}/script.py"]}
    results, _ = sweep(keys | {"space": {"params.late": [0.25, 0.5]}, "branch": {"params.late": 1}})
    assert [[x.metrics["loss"] for x in y.reports] for y in results.outcome.records] == [[4, 3.75, 3.5], [4, 3.5, 3]]


def test_on_ray_with_two_workers_each_branch_has_its_whole_curve_and_weights_in_mlflow(project):
    from mlflow import MlflowClient

    project.write(
        "train.py",
        FUNCTION.replace("import json, os", "import json, os, tempfile")
        .replace("trial.folder", "(trial.folder if trial.rank == 0 else Path(tempfile.mkdtemp()))")
        .replace("trial.log_artifact(", "trial.rank or trial.log_artifact("),
    )
    spec = {"recipe": "function", "function": "train.py:main", "objective": {"minimize": "loss"}}
    spec |= {"params": {"start": 64, "a": 1, "b": 0}, "space": {"params.a": [1, 2]}, "branch": {"params.a": 3}}
    project.write("sweep.yaml", spec | {"resources": {"workers": 2, "env": {"TRAINED": os.devnull}}})
    document = project.run().json
    trunk, branch = sorted(document["trials"], key=lambda row: "shared" in row)
    assert (document["compute"]["steps"], branch["shared"]) == (13, {"trial": trunk["id"], "steps": 3})
    client, run = MlflowClient(f"sqlite:///{project.folder}/runs/mlflow.db"), branch["mlflow_run_id"]
    for metric, scale in (("loss", 1), ("inner", 100)):
        points = sorted((x.step // scale, x.value) for x in client.get_metric_history(run, metric))
        assert points == curve(branch["params"])
    assert client.get_run(run).data.tags["sweep.shared"] == f"3 steps from {trunk['id']}"
    assert [x.path for x in client.list_artifacts(run, "checkpoint")] == ["checkpoint/state.json"]
    assert len(client.list_artifacts(run, "samples")) == 8


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"branch": {"params.aa": 3}}, "branch.params.aa is not among the spec's params. Did you mean params.a"),
        ({"branch": {"start": 3}}, "Did you mean params.start"),
        ({"branch": {"params.a": -1}}, "branch.params.a is -1"),
        ({"branch": {"params.a": "10%"}}, "must be a whole number"),
        ({"branch": ["params.a"]}, "must be a mapping"),
    ],
)
def test_mistakes(sweep, keys, message):
    with pytest.raises(SpecError, match=message):
        sweep.spec(keys)


def test_a_trunk_goes_on_through_an_update_and_serves_the_new_branches(folder):
    gate = "if step == 2 and params['a'] == 1: wait()\n            value = value"
    waiting = "\n    def wait():\n        import time\n        while not Path('go').exists(): time.sleep(0.05)\n"
    keys = {"params": {"start": 8, "a": 0, "b": 0}, "branch": {"params.a": 3}, "resources.env": {"TRAINED": "trained"}}
    folder.function(FUNCTION.replace("value = value", gate) + waiting, space={"params.a": [1, 2]}, **keys)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_chain, folder.folder, "sweep.yaml", cpus=2)
        try:
            wait_for(lambda: folder.lines("trained"), "the trunk's first step")
            steering.update("sweep.yaml", ["space.params.a=[1,3,4]"])
        finally:
            folder.write("go", "")
        results = running.result()[0].results
    assert [record.reports[-1].metrics["loss"] for record in results.records] == [1 + 5 * a for a in (1, 3, 4)]
    assert len(folder.lines("trained")) == 3 + 3 * 5
