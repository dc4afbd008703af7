"""Trials on real warm groups."""

import json
from pathlib import Path

import pytest


def test_two_workers_all_reduce_and_their_checkpoints_merge(project):
    project.function(
        """
        import os, torch, torch.distributed as dist

        def main(params, trial):
            total = torch.tensor([params["x"] * (trial.rank + 1.0)])
            dist.all_reduce(total)
            def save(folder):
                (folder / f"rank-{trial.rank}").write_text(os.environ["LOCAL_RANK"])
                (folder / "both").write_text(str(trial.rank))
            trial.report({"loss": total + trial.rank, "pid": os.getpid(), "size": trial.world_size}, save=save)
            dist.destroy_process_group()
        """,
        space={"params.x": [1, 2, 3]},
        resources={"workers": 2},
        limits={"concurrency": 1},
    )
    trials = project.run().trials
    assert [(x["state"], x["score"], x["metrics"]["size"]) for x in trials] == [("completed", x, 2) for x in (3, 6, 9)]
    assert len({trial["metrics"]["pid"] for trial in trials}) == 1
    assert {x.name: x.read_text() for x in Path(trials[0]["checkpoint"]).iterdir()} == {
        "rank-0": "0",
        "rank-1": "1",
        "both": "0",
    }


def test_a_used_group_gives_what_a_new_one_does(project):
    project.function(
        """
        import os, random, weakref, numpy, torch
        os.environ["SET_ON_IMPORT"] = "1"
        random.random()
        earlier = []

        def main(params, trial):
            table = trial.cached("table", lambda: torch.rand(3) + os.getpid() * 0)
            seen = {"loss": random.random() + numpy.random.rand() + torch.rand(1).item() + table.sum().item()}
            seen |= {"double": torch.ones(1).dtype == torch.float64, "grad": torch.is_grad_enabled()}
            seen |= {"env": "LEAK" in os.environ, "import": "SET_ON_IMPORT" in os.environ, "folder": os.path.exists("train.py")}
            seen |= {"alive": sum(tensor() is not None for tensor in earlier), "given": os.environ["GIVEN"] == "yes"}
            cycle = [torch.ones(1000)]
            cycle.append(cycle)
            earlier.append(weakref.ref(cycle[0]))
            torch.set_default_dtype(torch.float64), torch.set_grad_enabled(False), os.chdir("/")
            os.environ["LEAK"] = os.environ["GIVEN"] = "no"
            return {**seen, "pid": os.getpid()}
        """,
        space={"params.x": [1, 2, 3]},
        resources={"env": {"GIVEN": "yes"}},
        limits={"concurrency": 1},
    )
    warm = [trial["metrics"] for trial in project.run().trials]
    cold = [trial["metrics"] for trial in project.run("name=cold", "resources.reuse=false", "limits.trials=2").trials]
    assert [len({metrics.pop("pid") for metrics in trials}) for trials in (warm, cold)] == [1, 2]
    clean = {"double": 0, "grad": 1, "env": 0, "import": 1, "folder": 1, "alive": 0, "given": 1}
    assert [*warm, *cold] == [{"loss": cold[0]["loss"], **clean}] * 5


def test_a_score_and_its_checkpoint_come_from_one_report(project):
    project.function(
        """
        def main(params, trial):
            for step, accuracy in enumerate([0.2, 0.9, 0.7, 0.4], start=1):
                value = accuracy * params["x"]
                trial.report({"accuracy": value, "at": step}, save=lambda folder: (folder / "w").write_text(str(value)))
            if params["x"] == 0.1:
                raise ValueError("no good")
        """,
        space={"params.x": [0.5, 0.1, 1, 0.25]},
        objective={"maximize": "accuracy"},
        checkpoints={"keep": 2},
    )
    finished = project.run()
    best, second, third, failed = finished.trials
    assert (best["score"], best["step"], best["metrics"]["at"], finished.json["best"]) == (0.9, 2, 2, best["id"])
    assert [Path(x["checkpoint"], "w").read_text() for x in (best, second)] == ["0.9", "0.45"] and third[
        "checkpoint"
    ] is None
    assert not list(project.folder.glob(f"runs/sweep/trials/{third['id']}/checkpoints/*"))
    assert (
        failed["state"] == "failed"
        and 'train.py", line 7' in failed["error"]
        and failed["error"].endswith("ValueError: no good")
    )
    assert project.sweep("results", "sweep.yaml", "--json").trials == finished.trials
    assert project.sweep("plan", "sweep.yaml", "--json").json["done"] == 3


def test_as_many_run_as_fit_and_shapes_take_turns(project):
    project.function(
        """
        import os, time

        def main(params, trial):
            if trial.world_size == 1:  # these end only once all four are running
                open(f"here-{params['x']}", "w").close()
                while sum(name.startswith("here") for name in os.listdir()) < 4:
                    time.sleep(0.05)
            return trial.world_size
        """,
        space={"params.x": [1, 2, 3, 4], "resources.workers": [1, 3, 2]},
        limits={"trial_time": "60s"},
    )
    trials = project.run().trials
    assert [(trial["state"], trial["score"]) for trial in trials] == [
        ("completed", size) for size in (1, 2, 3) for _ in range(4)
    ]


def test_a_request_that_can_never_fit_is_refused(project):
    project.function("def main(params, trial): return 1", resources={"workers": 2, "accelerator": "gpu"})
    error = project.run(status=2).err
    assert "2 workers with 1 CPU, 1 GPU each" in error and "has 1 node with 4 CPU" in error


def test_a_finished_sweep_runs_nothing_and_edits_are_explained(project):
    project.write("config.py", "SCALE = 1")  # also the name of a module of ours
    source = "import config\ndef main(params, trial):\n    print('ran', file=open('ran', 'a'))\n    return config.SCALE"
    project.function(source, space={"params.x": [1, 2]})
    first = project.run()
    project.env["PYTHONPROFILEIMPORTTIME"] = "1"
    again = project.run()
    del project.env["PYTHONPROFILEIMPORTTIME"]
    assert again.json == first.json and len(project.lines("ran")) == 2
    assert "2 reused" in again.err and " ray\n" not in again.err and " pydantic\n" in again.err
    project.write("config.py", "SCALE = 22")
    assert "config.py changed since" in project.run("space.params.x=[1,2,3]").err
    assert len(project.lines("ran")) == 5
    project.write("train.py", source + " + 0")
    assert "the content of function has changed" in project.sweep("plan", "sweep.yaml", "--json").json["warnings"][0]
    project.sweep("reset", "sweep.yaml")
    aside = max(project.folder.glob("runs/sweep.*"))  # the earlier one holds the stale trials
    assert len(project.sweep("results", aside, "--json").trials) == 3
    assert project.sweep("plan", "sweep.yaml", "--json").json["warnings"] == []


def test_a_secret_reaches_the_worker_and_nothing_else(project):
    secret = "s3cr3t-" + project.folder.name
    project.env["TOKEN"] = secret
    project.function(
        """
        import os

        def main(params, trial):
            token = os.environ["INNER"]
            print("token:", token[:4], end="", flush=True)
            print(token[4:], params)
            if params["x"]:
                raise RuntimeError(f"refused {params['key']!r}")
            return float(token == params["key"] == "s3cr3t-" + os.path.basename(os.getcwd()))
        """,
        params={"key": "${env:TOKEN}", "x": 0},
        space={"params.x": [0, 1]},
        resources={"env": {"INNER": "${env:TOKEN}"}},
        tracking={"tags": {"kind": "${env:TOKEN}"}},
    )
    finished = project.run()
    assert finished.trials[0]["score"] == 1 and "refused '${env:TOKEN}'" in finished.trials[1]["error"]
    (log,) = project.folder.glob(f"runs/sweep/trials/{finished.trials[0]['id']}/logs/*")
    assert log.read_text().startswith("token: ${env:TOKEN}") and secret not in finished.out + finished.err
    files = [*project.folder.rglob("*"), *Path("/tmp/ray/session_latest/logs").rglob("*")]
    assert project.folder / "runs/mlflow.db" in files
    assert [path for path in files if path.is_file() and secret.encode() in path.read_bytes()] == []


@pytest.mark.parametrize("scheduler", ["auto", "pbt"])
def test_trials_pause_and_continue_through_s3(project, s3, scheduler):
    project.function(
        """
        import json

        def main(params, trial):
            steps = json.loads((trial.checkpoint / "steps").read_text()) if trial.checkpoint else []
            (trial.folder / "note").write_text("kept")
            while len(steps) < 6:
                steps.append(params["x"])
                print(trial.id, len(steps), file=open("steps", "a"))
                trial.report({"loss": sum(steps) / len(steps) ** 2}, save=lambda x: (x / "steps").write_text(json.dumps(steps)))
        """,
        space={"params.x": {"uniform": [1, 2]}},
        search={"trials": 6},
        scheduler=scheduler,
        limits={"concurrency": 2},
        store=s3,
    )
    from orchestrator.store.backends.factory import open_files

    trials = project.run().trials
    assert len(set(project.lines("steps"))) == len(project.lines("steps")) and {x["attempts"] for x in trials} == {1}
    assert (trials[0]["state"], trials[0]["step"]) == ("completed", 6)
    assert any("changes" in x for x in trials) if scheduler == "pbt" else any(x["state"] == "pruned" for x in trials)
    assert len(json.loads(open_files(trials[0]["checkpoint"]).read("steps"))) == 6
    assert open_files(s3).read(f"sweep/trials/{trials[0]['id']}/outputs/note") == b"kept"
    assert project.sweep("results", f"{s3}/sweep", "--json").trials == trials


def test_a_secret_that_goes_through_logging_or_a_child_stays_out_of_rays_logs(project):
    source = """
        import logging, os, pathlib, ray, time

        def main(params, trial):
            for name in ("", "mine", "torch", "ray", "ray.train"):
                logging.getLogger(name).error("the key is %s", params["key"])
            logs = pathlib.Path(ray._private.worker._global_node.get_logs_dir_path())
            os.system(f"echo a child has {params['key']} too >&2")
            text = b""
            while b"a child has" not in text:
                time.sleep(0.05)
                text = b"".join(x.read_bytes() for x in logs.rglob("*worker*") if x.is_file())
            return {"loss": text.count(params["key"].encode()), "hidden": text.count(b"the key is ${env:TOKEN}")}
        """
    project.env["TOKEN"] = "s3cr3t-through-logging"
    project.function(source, params={"key": "${env:TOKEN}"})
    metrics = project.run().trials[0]["metrics"]
    assert metrics["loss"] == 0 and metrics["hidden"] >= 4
