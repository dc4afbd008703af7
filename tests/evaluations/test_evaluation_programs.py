"""What a function and a command of `evaluate` are given, and how their results are read."""

from orchestrator.outcomes.surplus_weights import SurplusWeights
from tests.support import in_process

ONE_TRIAL = {"space": {"params.x": [1]}}
EVERY_TRIAL = {"objective": {"maximize": "bench/accuracy"}}


def test_a_function_gets_a_copy_of_the_weights_and_the_params_and_has_a_log_of_its_own(sweep, folder):
    source = """
        import pathlib, numpy

        def score(weights, params):
            assert isinstance(weights, pathlib.Path) and params == {"x": 1, "width": 8, "seed": 7}
            print("scoring", (weights / "weights.txt").read_text())
            (weights / "weights.txt").unlink()
            return {"accuracy": numpy.float32(0.5), "by_class": {"cat": 1}, "undefined": float("nan")}
    """
    folder.write("bench.py", source)
    results = sweep.run({"params": {"x": 0, "width": 8, "seed": "{trial.seed}"}, "seed": 7})
    assert sweep.metrics(1) == {"bench/accuracy": 0.5, "bench/by_class/cat": 1}
    assert not sweep.record(2).evaluations
    trial_folder = folder.folder / "runs/s/trials" / results.best
    assert [path.read_text() for path in trial_folder.glob("checkpoints/*/weights.txt")] == ["1"]
    assert [path.read_text() for path in trial_folder.glob("evaluations/bench/logs/*")] == ["scoring 1\n"]
    assert "--evaluation bench" in in_process.sweep("logs", "runs/s", "best").err


def test_a_function_and_the_trials_of_one_worker_see_nothing_of_each_other(sweep, folder):
    train = """
        import json, os, random, torch
        import helper

        os.environ["OF_TRAINING"] = "1"

        def main(params, trial):
            import helper as again
            assert again is helper and helper.STATE == [] and json.dumps(1) == "1"
            assert "OF_BENCH" not in os.environ and os.environ["OF_TRAINING"] and torch.is_grad_enabled()
            with open("calls", "a") as calls:
                print(os.getpid(), random.random(), trial.cached("first", lambda: params["x"]), file=calls)
            (trial.folder / "model.pt").write_text("weights")
    """
    bench = """
        import json, os, torch
        import helper

        def score(weights, params):
            assert helper.STATE == [] and "OF_TRAINING" not in os.environ and not torch.distributed.is_initialized()
            helper.STATE.append(1)
            os.environ["OF_BENCH"] = "1"
            os.chdir(weights)
            json.dumps = lambda value: "patched"
            torch.set_grad_enabled(False)
            return {"accuracy": params["x"], "process": os.getpid()}
    """
    folder.write("helper.py", "STATE = []")
    folder.write("train.py", train)
    folder.write("bench.py", bench)
    sweep.run(EVERY_TRIAL)
    assert len(sweep.calls) == 3 and len(set(sweep.calls)) == 1
    assert {sweep.metrics(x)["bench/process"] for x in (1, 2, 3)} == {int(sweep.calls[0].split()[0])}


def test_each_mistake_of_an_evaluation_is_named(sweep, folder):
    source = """
        import sys

        def number(weights, params): return 0.5
        def text(weights, params): return {"accuracy": 0.5, "model": "bert"}
        def no_params(weights): return {}
        def exits(weights, params): sys.exit(0)
        def misnamed(weights, params): return {"acuracy": 0.5}
    """
    folder.write("bench.py", source)
    errors = {
        "number": "must return a mapping of numbers",
        "text": "model is",
        "no_params": "must take (weights, params)",
        "exits": "exited with 0",
        "misnamed": "did not give accuracy, which `objective` needs as misnamed/accuracy. It gave acuracy.",
    }
    evaluate = {name: {"function": f"bench.py:{name}"} for name in errors}
    evaluate["silent"] = {"command": ["sh", "-c", "echo nothing to say", "{weights}"]}
    evaluate["broken"] = {"command": ["sh", "-c", "echo accuracy=1; echo no such model >&2; exit 3", "{weights}"]}
    errors |= {"silent": "gave no metric", "broken": "no such model"}
    keys = ONE_TRIAL | {"evaluate": evaluate, "limits.failures": 9}
    sweep.run(keys | {"objective": {"minimize": "loss", "constraints": {"misnamed/accuracy": {"min": 0}}}})
    assert errors.pop("misnamed") in sweep.result(1, "misnamed")["error"]
    sweep.run(keys)
    for name, error in errors.items():
        assert error in sweep.result(1, name)["error"]


def test_a_command_is_read_as_a_script_is(sweep, folder):
    source = """
        import pathlib, sys

        x = int(pathlib.Path(sys.argv[1].removeprefix("pretrained="), "weights.txt").read_text())
        print("Config: batch_size=8 temperature=0.7")
        print(f"accuracy=0.1 arguments={len(sys.argv) - 1} given={sys.argv[2]}")
        print(f"accuracy={x / 4}")
        print("it took 12 ms")
    """
    folder.write("bench.py", source)
    bench = {"command": ["python", "bench.py", "pretrained={weights}", "${params.x}"], "top": 2}
    sweep.run({"evaluate": {"bench": bench | {"metrics": {"patterns": [r"took (?P<latency>\d+) ms"]}}}})
    assert sweep.metrics(2) == {"bench/accuracy": 0.5, "bench/arguments": 2, "bench/given": 2, "bench/latency": 12}
    assert sweep.metrics(1)["bench/accuracy"] == 0.25 and not sweep.record(3).evaluations


def test_of_several_ranks_only_the_first_evaluates_and_the_group_goes_on(sweep, folder):
    source = """
        import os, torch

        def score(weights, params):
            assert "WORLD_SIZE" not in os.environ and not torch.distributed.is_initialized()
            with open("calls", "a") as calls:
                print("bench", params["x"], file=calls)
            return {"accuracy": 1 / (params["x"] - 2), "process": os.getpid()}
    """
    folder.write("bench.py", source)
    sweep.run(EVERY_TRIAL | {"resources.workers": 2, "checkpoints.keep": 1}, cpus=2)
    assert [call for call in sweep.calls if call.startswith("bench")] == ["bench 1", "bench 2", "bench 3"]
    assert "ZeroDivisionError" in sweep.result(2)["error"] and sweep.winner == 3
    assert sweep.with_weights == [2, 3] and not SurplusWeights(sweep.results.outcome).trials
    assert sweep.metrics(1)["bench/process"] == sweep.metrics(3)["bench/process"]


def test_a_function_may_be_given_as_an_object_as_in_a_notebook(sweep):
    class Scale:
        factor = 2

    def score(weights, params):
        Scale.factor += 1
        return {"accuracy": Scale.factor * int((weights / "weights.txt").read_text())}

    sweep.run(EVERY_TRIAL | {"evaluate": {"bench": {"function": score}}})
    assert [trial["score"] for trial in sweep.results.trials] == [9, 6, 3]
