"""Tune's callbacks and searchers, named in a spec."""

import csv
import json
import signal
import time

from tests.support.servers import wait_for

CURVE = """
import os, time

def main(params, trial):
    start = int((trial.checkpoint / "step").read_text()) if trial.checkpoint else 0
    for step in range(start + 1, params.get("steps", 3) + 1):
        while step == params.get("waits") and not os.path.exists("release"):
            trial.heartbeat(step - 1, lambda folder: (folder / "step").write_text(str(step - 1)), due=False)
            time.sleep(0.02)
        if params["x"] < 0:
            raise ValueError("negative")
        trial.report({"loss": params["x"] + 1 / step, "done": 1, "pid": 7}, step, save=lambda x: (x / "step").write_text(str(step)))
"""
CALLBACKS = """
import json, os, time
from ray import tune

class Notes(tune.Callback):
    def __init__(self, file):
        self.file = file
    def note(self, *line):
        print(json.dumps(line), file=open(self.file, "a"), flush=True)
    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.note("result", trial.trial_id, trial.config, result["loss"])
    def on_trial_complete(self, iteration, trials, trial, **info):
        self.note("complete", trial.trial_id, trial.config, trial.last_result["loss"])
    def on_trial_error(self, iteration, trials, trial, **info):
        self.note("error", trial.trial_id, trial.config, None)

class Raises(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        raise KeyError("a mistake")

class Hangs(tune.Callback):
    def on_trial_start(self, iteration, trials, trial, **info):
        while not os.path.exists("release"):
            time.sleep(0.02)

class Blocks(tune.search.Searcher):
    asked = 0
    def suggest(self, trial_id):
        self.asked += 1
        if self.asked > 1:
            open("blocked", "w").close()
            time.sleep(3600)
        return {"params.x": 0.5}
    def on_trial_complete(self, trial_id, result=None, error=False):
        pass
"""
CSV = {"class": "ray.tune.logger.CSVLoggerCallback"}
NOTES = {"class": "callbacks.py:Notes", "args": {"file": "notes"}}


def logged(project, trial):
    with open(project.folder / "runs/sweep/trials" / trial["id"] / "tune/progress.csv") as file:
        return list(csv.DictReader(file))


def test_hyperopt_searches_and_tunes_loggers_write_what_each_trial_reported(project):
    sampler = {"class": "ray.tune.search.hyperopt.HyperOptSearch", "args": {"n_initial_points": 4}}
    project.function(
        CURVE,
        space={"params.x": {"uniform": [0, 1]}},
        search={"sampler": sampler, "trials": 9},
        scheduler="auto",
        tune={"callbacks": [CSV, {"class": "ray.tune.logger.JsonLoggerCallback"}]},
    )
    finished = project.run()
    assert len({x["params"]["params.x"] for x in finished.trials}) == 9 and "Warning" not in finished.err
    assert {trial["state"] for trial in finished.trials} == {"completed", "pruned"}
    for trial in finished.trials:
        x, rows = trial["params"]["params.x"], logged(project, trial)
        assert [float(row["loss"]) for row in rows] == [x + 1 / step for step in range(1, trial["step"] + 1)]
        assert {(float(row["metrics/done"]), float(row["metrics/pid"])) for row in rows} == {(1, 7)}
        params = project.folder / "runs/sweep/trials" / trial["id"] / "tune/params.json"
        assert json.loads(params.read_text()) == trial["params"]


def test_a_callback_hears_of_results_and_errors_though_another_raises(project):
    project.write("callbacks.py", CALLBACKS)
    project.function(CURVE, space={"params.x": [-1, 1]}, tune={"callbacks": [{"class": "callbacks.py:Raises"}, NOTES]})
    finished = project.run()
    good, bad = (finished.by("params.x")[x]["id"] for x in (1, -1))
    notes = [json.loads(line) for line in project.lines("notes")]
    assert [x for x in notes if x[1] == bad] == [["error", bad, {"params.x": -1}, None]]
    kinds = [("result", 1), ("result", 2), ("result", 3), ("complete", 3)]
    assert [x for x in notes if x[1] == good] == [[kind, good, {"params.x": 1}, 1 + 1 / step] for kind, step in kinds]
    assert finished.err.count("Raises.on_trial_result raised KeyError('a mistake')") == 1


def test_no_verdict_waits_for_tune(project):
    project.write("callbacks.py", CALLBACKS)
    callbacks = [{"class": "callbacks.py:Hangs"}, NOTES]
    project.function(CURVE, space={"params.x": [1, 2, 3, 4]}, scheduler="asha", tune={"callbacks": callbacks})
    driver, ended = project.start("run", "sweep.yaml", "--json"), 0
    while ended < 4:
        line = driver.stderr.readline()
        assert line
        ended += " completed " in line or " pruned " in line
    assert project.lines("notes") == []
    project.write("release", "")
    trials = project.finish(driver).trials
    assert sorted(x[1] for x in map(json.loads, project.lines("notes")) if x[0] == "complete") == sorted(
        x["id"] for x in trials
    )


def test_a_running_trial_reaches_the_callbacks_and_its_log_goes_on_after_a_restart(project):
    project.write("callbacks.py", CALLBACKS)
    project.function(CURVE, params={"x": 0, "steps": 4, "waits": 3}, tune={"callbacks": [CSV, NOTES]})
    driver = project.start("run", "sweep.yaml", "--json")
    wait_for(lambda: len(project.lines("notes")) == 2, "two results")
    driver.send_signal(signal.SIGINT)
    assert project.finish(driver, 130).trials[0]["state"] == "paused"
    project.write("release", "")
    assert [float(row["loss"]) for row in logged(project, project.run().trials[0])] == [1, 1 / 2, 1 / 3, 1 / 4]


def test_tunes_actors_serve_one_lasting_trial_after_another(project):
    code = "import time\ndef main(params, trial):\n    time.sleep(3)\n    trial.report({'loss': 1}, 1)"
    project.function(code, space={"params.x": list(range(16))}, limits={"concurrency": 4}, tune={"callbacks": [CSV]})
    actors = {logged(project, trial)[0]["pid"] for trial in project.run().trials}
    assert len(actors) <= 6  # one for each slot, and Tune drops one when two fall idle together


def test_sigterm_while_callbacks_catch_up_loses_no_result(project):
    project.write("callbacks.py", CALLBACKS)
    project.function(CURVE, params={"x": 0}, tune={"callbacks": [{"class": "callbacks.py:Hangs"}, NOTES]})
    driver = project.start("run", "sweep.yaml", "--json")
    assert any("Waiting for Tune" in line for line in driver.stderr)
    driver.send_signal(signal.SIGTERM)
    project.write("release", "")
    assert project.finish(driver, 143).trials[0]["state"] == "completed"
    assert [json.loads(line)[0] for line in project.lines("notes")] == ["result"] * 3 + ["complete"]


def test_a_second_signal_interrupts_a_searcher_that_blocks(project):
    project.write("callbacks.py", CALLBACKS)
    keys = {"search": {"sampler": {"class": "callbacks.py:Blocks"}}, "limits": {"concurrency": 1}}
    project.function(CURVE, space={"params.x": {"uniform": [0, 1]}}, **keys)
    driver = project.start("run", "sweep.yaml", "--json")
    wait_for((project.folder / "blocked").exists, "the searcher")
    driver.send_signal(signal.SIGINT)
    time.sleep(1)  # while one is pending, Linux gives the next to another thread, and that wakes no sleep
    driver.send_signal(signal.SIGTERM)
    finished = project.finish(driver, 130)
    assert [x["state"] for x in finished.trials] == ["completed"] and "it was interrupted" in finished.err
