"""A trial on a used worker cannot be told from one in a new process, and cannot speak for another."""

import json
import sqlite3

import psutil
import pytest

ONE_BY_ONE = {"space": {"params.x": [1, 2, 3]}, "limits": {"concurrency": 1}}


def workers(trials):
    return len({trial["metrics"]["pid"] for trial in trials})


def test_a_thread_left_behind_cannot_report_for_the_next_trial(project):
    project.function(
        """
        import os, threading, time

        def haunt(trial):
            while not os.path.exists("second"):
                time.sleep(0.01)
            trial.report({"loss": -100})

        def main(params, trial):
            if params["x"] == 1:
                threading.Thread(target=haunt, args=[trial], daemon=True).start()
            else:
                open("second", "w").close()
                time.sleep(0.5)
            return params["x"]
        """,
        **ONE_BY_ONE,
    )
    assert [(x["params"]["params.x"], x["score"]) for x in project.run().trials] == [(1, 1), (2, 2), (3, 3)]


def test_every_call_on_an_ended_trial_raises(project):
    project.function(
        """
        def main(params, trial):
            old, refused = trial.cached("first", lambda: trial), 0
            calls = [("report", {"loss": -1}), ("log", {"a": 1}), ("heartbeat", 1), ("warn", "w"), ("cancel", "c")]
            for name, argument in [*calls, ("log_artifact", "train.py")] if old is not trial else ():
                try:
                    getattr(old, name)(argument)
                except Exception as error:
                    refused += "has ended" in str(error)
            return {"loss": params["x"], "refused": refused}
        """,
        **ONE_BY_ONE,
    )
    found = [(x["state"], x["score"], x["metrics"]["refused"]) for x in project.run().trials]
    assert found == [("completed", 1, 0), ("completed", 2, 6), ("completed", 3, 6)]


def test_what_can_be_reset_is_and_the_worker_stays(project):
    project.write("lazy.py", "import os, random\nX, DRAW = int(os.environ['X']), random.random()")
    project.function(
        """
        import argparse, atexit, builtins, decimal, gc, json, logging, multiprocessing, os, sys, threading, warnings
        import numpy, sklearn, torch, torch.nn.functional as F
        logging.getLogger("mine").addHandler(logging.NullHandler())

        def state():
            mask = os.umask(0o077)
            return repr([
                sys.argv, sys.path, sys.excepthook, sys.getrecursionlimit(), sys.stdin, threading.excepthook, mask,
                logging.root.handlers, logging.root.level, logging.root.manager.disable, warnings.filters[0],
                logging.getLogger("mine").handlers, logging.getLogger("new").handlers, gc.isenabled(),
                decimal.getcontext().prec, numpy.geterr(), sklearn.get_config(), builtins.print, F.relu,
                torch.nn.Linear.forward, torch.nn.Identity()(torch.ones(1)), torch.backends.cuda.math_sdp_enabled(),
            ])

        def main(params, trial):
            argparse.ArgumentParser().parse_args()
            seen, os.environ["X"] = state(), str(params["x"])
            import lazy
            print(json.dumps([seen, lazy.DRAW]), file=open("seen", "a"), flush=True)
            multiprocessing.set_start_method("spawn")
            logging.basicConfig(filename=trial.folder / "own.log", level=logging.INFO)
            logging.info("x is %s", params["x"])
            for name in ("mine", "new"):
                logging.getLogger(name).addHandler(logging.FileHandler(trial.folder / name))
            logging.disable(logging.ERROR), warnings.simplefilter("error"), gc.disable(), sys.setrecursionlimit(5000)
            sys.argv.append("--leak"), sys.path.insert(0, os.path.abspath("more")), numpy.seterr(all="raise")
            sys.excepthook = threading.excepthook = builtins.print = lambda *_: None
            sys.stdin, decimal.getcontext().prec = None, 3
            F.relu, torch.nn.Linear.forward = F.gelu, lambda self, x: x
            torch.nn.modules.module.register_module_forward_hook(lambda module, _, output: 2 * output)
            torch.backends.cuda.enable_math_sdp(False), sklearn.set_config(assume_finite=True)
            atexit.register((trial.folder / "exited").touch)
            return {"loss": lazy.X, "pid": os.getpid()}
        """,
        **ONE_BY_ONE,
    )
    finished = project.run()
    assert [(x["score"], x["attempts"]) for x in finished.trials] == [(1, 1), (2, 1), (3, 1)]
    first, *others = map(json.loads, project.lines("seen"))
    assert others == [first] * 2 and workers(finished.trials) == 1 and finished.json["warnings"] == []
    for trial in finished.trials:
        outputs = project.folder / "runs/sweep/trials" / trial["id"] / "outputs"
        assert (outputs / "own.log").read_text() == f"INFO:root:x is {trial['score']:g}\n" and (
            outputs / "exited"
        ).exists()


def test_an_mlflow_run_ends_with_its_trial(project):
    project.function(
        """
        import os, mlflow

        def main(params, trial):
            mlflow.set_tracking_uri("sqlite:///own.db")
            mlflow.log_param("x", params["x"])
            mlflow.start_run(nested=True)
            return {"loss": params["x"], "pid": os.getpid()}
        """,
        **ONE_BY_ONE,
    )
    trials = project.run().trials
    assert [(x["state"], x["attempts"]) for x in trials] == [("completed", 1)] * 3 and workers(trials) == 1
    assert (
        sqlite3.connect(project.folder / "own.db").execute("SELECT status FROM runs").fetchall() == [("FINISHED",)] * 6
    )


LEAVING = """
    import os, subprocess, threading, time, torch
    HELD = {}

    def main(params, trial):
        left = params["left"] if trial.rank == trial.world_size - 1 else ""
        if left == "thread":
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        if left == "child":
            print(subprocess.Popen(["sleep", "600"]).pid, file=open("children", "a"))
        if left == "orphan":
            os.system("sleep 600 & echo $! >> children")
        if left == "file":
            HELD["file"] = open(trial.folder / "held", "w")
        if left == "priority":
            os.nice(1)
        if left == "kept":
            trial.cached("thread", lambda: threading.Thread(target=time.sleep, args=[600], daemon=True).start())
            list(torch.utils.data.DataLoader(range(4), num_workers=1))
        return {"loss": 1, "pid": os.getpid()}
"""


def test_the_worker_is_replaced_after_what_cannot_be_reset(project):
    kinds = ["kept", "thread", "child", "orphan", "file", "priority", "nothing"]
    project.function(LEAVING, space={"params.left": kinds}, limits={"concurrency": 1})
    finished = project.run()
    pids = [finished.by("params.left")[kind]["metrics"]["pid"] for kind in kinds]
    assert pids[0] == pids[1] and len(set(pids)) == 6 and "left a thread running" in finished.err
    children = [int(pid) for pid in project.lines("children")]
    assert len(children) == 2 and not [
        x for x in children if psutil.pid_exists(x) and psutil.Process(x).status() != "zombie"
    ]


def test_what_one_rank_leaves_replaces_the_group_and_costs_no_result(project):
    project.function(LEAVING, params={"left": "thread", "x": 0}, resources={"workers": 2}, **ONE_BY_ONE)
    trials = project.run("limits.trials=2").trials
    assert [(x["state"], x["attempts"]) for x in trials] == [("completed", 1)] * 2 and workers(trials) == 2


def test_what_works_once_in_a_process_gets_a_new_one(project):
    source = "from omegaconf import OmegaConf\ndef main(params, trial):\n    OmegaConf.register_new_resolver('twice', abs)\n    return params['x']"
    project.function(source, **ONE_BY_ONE)
    assert [(x["state"], x["score"]) for x in project.run("limits.retries=0").trials] == [
        ("completed", x) for x in (1, 2, 3)
    ]


def test_no_global_carries_over(project):
    project.function(
        """
        import argparse, os
        best, data, cache, args, nested = 9, None, {}, argparse.Namespace(wd=0), {"opt": {"wd": 0}}
        class Settings:
            dropout = 0

        def main(params, trial):
            global best, data
            found = [best, data, len(cache), args.wd, nested["opt"]["wd"], Settings.dropout]
            assert found == [9, None, 0, 0, 0, 0]
            best = data = cache[params["x"]] = args.wd = nested["opt"]["wd"] = Settings.dropout = params["x"]
            return {"loss": best, "pid": os.getpid()}
        """,
        **ONE_BY_ONE,
    )
    finished = project.run()
    assert [(x["score"], x["attempts"]) for x in finished.trials] == [(1, 1), (2, 1), (3, 1)]
    assert workers(finished.trials) == 1 and finished.json["warnings"] == []


def test_returned_values(project):
    project.function(
        """
        import collections, dataclasses, numpy, pandas
        Scores = dataclasses.make_dataclass("Scores", ["loss", "name"])

        def main(params, trial):
            if params["kind"] in ("model", "history"):
                trial.report(pandas.Series({"loss": 0.25}))
            return {
                "series": pandas.Series({"acc": 0.9, "loss": 0.25}), "named": collections.namedtuple("N", "acc loss")(0.9, 0.25),
                "dataclass": Scores(0.25, "x"), "array": numpy.array([0.25]), "model": (object(), 1), "history": [0.01],
                "tuple": (0.25, 0.9), "other": pandas.Series({"acc": 0.9}), "text": "0.25",
            }[params["kind"]]
        """,
        space={"params.kind": ["series", "tuple", "named", "other", "dataclass", "text", "array", "model", "history"]},
    )
    finished = project.run()
    trials = finished.by("params.kind")
    assert "Last result" not in finished.err
    assert [trials[kind]["score"] for kind in ("series", "named", "dataclass", "array", "model", "history")] == [
        0.25
    ] * 6
    assert "It returned a tuple of 2 numbers, (0.25, 0.9). Return a number, or a dict" in trials["tuple"]["error"]
    assert "a Series with acc" in trials["other"]["error"] and "of type str" in trials["text"]["error"]


def test_logs_without_a_step_each_get_their_own_also_across_a_pause(project):
    from mlflow import MlflowClient

    project.function(
        """
        def main(params, trial):
            for epoch in range(int((trial.checkpoint / "epoch").read_text()) if trial.checkpoint else 0, 2):
                for batch in range(3):
                    trial.log({"batch": 3 * epoch + batch})
                trial.log({"same": epoch}, step=9 + epoch), trial.log({"same": 5}, step=9 + epoch)
                trial.report({"loss": 1}, save=lambda folder: (folder / "epoch").write_text(str(epoch + 1)))
        """,
        space={"params.x": {"uniform": [0, 1]}},
        search={"trials": 1},
        scheduler="pbt",
        tracking=True,
    )
    (trial,) = project.run().trials
    client = MlflowClient(f"sqlite:///{project.folder}/runs/mlflow.db")
    batch, same = (
        sorted((x.step, x.value) for x in client.get_metric_history(trial["mlflow_run_id"], name))
        for name in ("batch", "same")
    )
    assert batch == [(step, step) for step in range(6)] and same == [(9, 0), (9, 5), (10, 1), (10, 5)]


def test_a_full_disk_elsewhere_fails_one_trial_and_is_named(project, small_disk):
    small_disk("1m")
    project.function(
        """
        import errno, shutil

        def main(params, trial):
            if params["x"] == 1:
                raise OSError(errno.ENOSPC, "No space left on device", "/dev/shm/torch_1")
            if params["x"] == 2:
                open("disk/big", "wb").write(bytes(2**21))
            return 1
        """,
        **ONE_BY_ONE,
    )
    trials = project.run().by("params.x")
    assert [trials[x]["state"] for x in (1, 2, 3)] == ["failed", "failed", "completed"]
    assert "Shared memory, /dev/shm, is full" in trials[1]["error"] and "No space left" in trials[2]["error"]


@pytest.mark.parametrize(("module", "imports"), [("", 1), ("import random; random.random()", 3)])
def test_a_lazy_import_is_repeated_only_if_it_must_be_and_never_mixes_classes(project, module, imports):
    project.write("data.py", f"{module}\nimport io\nio.FileIO('imports', 'a').write(b'1\\n')\nclass Rows: pass")
    project.function(
        """
        import functools

        @functools.cache
        def rows():
            import data
            return data.Rows()

        def main(params, trial):
            from data import Rows
            return params["x"] * isinstance(rows(), Rows)
        """,
        **ONE_BY_ONE,
    )
    assert [x["score"] for x in project.run().trials] == [1, 2, 3] and len(project.lines("imports")) == imports


def test_a_cached_object_keeps_the_state_that_it_gave_its_library(project):
    source = "def main(params, trial):\n    import accelerate, os\n    kept = trial.cached('a', accelerate.Accelerator)\n    return {'loss': kept.num_processes, 'pid': os.getpid()}"
    project.function(source, **ONE_BY_ONE)
    trials = project.run().trials
    assert [(x["state"], x["attempts"]) for x in trials] == [("completed", 1)] * 3 and workers(trials) == 1


def test_a_leaking_worker_is_replaced(project):
    source = """
        import os, sys

        def main(params, trial):
            sys.__dict__.setdefault("leak", []).append(b"x" * 200_000_000)
            return {"loss": 0, "pid": os.getpid()}
        """
    project.function(source, space={"params.x": list(range(6))}, limits={"concurrency": 1})
    finished = project.run()
    assert len({x["metrics"]["pid"] for x in finished.trials}) == 2 and "keeps growing" in finished.err


def test_what_is_cached_and_no_longer_used_is_let_go(project):
    source = """
        import os, psutil

        def main(params, trial):
            trial.cached("always", lambda: print("built", file=open("builds", "a"), flush=True))
            trial.cached(params["x"], lambda: b"x" * 300_000_000)
            return {"loss": psutil.Process().memory_info().rss, "pid": os.getpid()}
        """
    project.function(source, space={"params.x": list(range(12))}, limits={"concurrency": 1})
    trials = project.run().trials
    assert trials[-1]["score"] - trials[0]["score"] < 1.7e9 and len(project.lines("builds")) == 1
    assert len({x["metrics"]["pid"] for x in trials}) == 1
