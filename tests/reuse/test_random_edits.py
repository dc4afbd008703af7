"""After any sequence of edits, kills and reruns, a sweep gives what an empty store would, and wastes and loses nothing."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from orchestrator.store.sweeps import SweepStore
from tests.support import piped

SEQUENCES = int(os.environ.get("SWEEP_TEST_SEQUENCES", 3))
EDITS = 8

# Odd trials import the helper, large ones ask for the variable, and each reads one of two data files.
TRAIN = """
import json, os, uuid

CODE = {code}

def main(params, trial):
    x = params["x"]
    inputs = [CODE, int(open(f"data{{x // 2 % 2}}.txt").read()), int(os.environ["SHIFT"]) if x > 3 else 0, 0]
    if x % 2:
        import helper
        inputs[3] = helper.VALUE
    print(json.dumps([trial.id, inputs]), file=open("started.jsonl", "a"))
    first = int((trial.checkpoint / "step").read_text()) + 1 if trial.checkpoint else 1
    for step in range(first, 4):
        def save(folder):
            (folder / "step").write_text(str(step))
            (folder / "weights").write_text(uuid.uuid4().hex)
        trial.report(metrics(x, trial.seed, step, inputs), step=step, save=save)

def metrics(x, seed, step, inputs):
    noise = (x * 7919 + seed * 104729 + sum(value * 31 ** index for index, value in enumerate(inputs, 1))) * 2654435761 % 1009
    is_blown = noise % 7 == 0 and step == 3
    return {{"loss": float("nan") if is_blown else noise + 1 / step, "acc": noise * 17 % 1009 + step / 10}}
"""


class Project:
    def __init__(self, generator, monkeypatch, steered):
        self.generator = generator
        self.monkeypatch = monkeypatch
        self.values = {"code": 0, "helper": 0, "data0": 0, "data1": 0, "variable": 0}
        self.keys = {"recipe": "function", "function": "train.py:main", "params": {"x": 0}}
        self.keys |= {"space": {"params.x": [1, 2, 4]}, "objective": {"minimize": "loss"}}
        self.steered = steered
        if steered:
            self.keys |= {"scheduler": "asha", "search": {"trials": 4}, "space": {"params.x": {"int": [1, 8]}}}
        self.write()

    def write(self):
        """Writes every file anew, and gives the helper another comment."""
        Path("train.py").write_text(TRAIN.format(code=self.values["code"]))
        Path("helper.py").write_text(f"VALUE = {self.values['helper']}  # {self.generator.random()}")
        for name in ("data0", "data1"):
            Path(f"{name}.txt").write_text(str(self.values[name]))
        self.monkeypatch.setenv("SHIFT", str(self.values["variable"]))

    def edit(self):
        choose = self.generator.choice
        kind = choose([*self.values, "objective", "space", "seeds", "keep", "nothing"])
        if kind in self.values:
            self.values[kind] = (self.values[kind] + choose([1, 2])) % 3
        elif kind == "objective":
            self.keys["objective"] = choose(
                [{"minimize": "loss"}, {"maximize": "acc"}, {"maximize": "loss", "at": "last"}]
            )
        elif kind == "space" and self.steered:
            self.keys["search"] = {"trials": choose([3, 5, 6])}
        elif kind == "space":
            self.keys["space"] = {"params.x": sorted(self.generator.sample(range(1, 7), 3))}
        elif kind == "seeds":
            self.keys["seeds"] = choose([1, 2, 3])
        elif kind == "keep":
            self.keys["checkpoints"] = {"keep": choose([0, 1, 2, "all"])}
        self.write()
        return kind

    def inputs(self, x):
        values = self.values
        return [values["code"], values[f"data{x // 2 % 2}"], values["variable"] * (x > 3), values["helper"] * (x % 2)]


def take_starts():
    log = Path("started.jsonl")
    lines = log.read_text().splitlines() if log.exists() else []
    log.write_text("")
    return [json.loads(line) for line in lines]


def stored_weights():
    return {path.read_text() for path in Path("runs").glob("s*/trials/*/checkpoints/*/weights")}


def answer(results):
    return [(trial["id"], trial["state"], trial["score"], trial["stale"]) for trial in results.trials]


@pytest.mark.parametrize("steered", [False, True], ids=["grid", "steered"])
@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_random_edits_kills_and_reruns(tmp_path, monkeypatch, seed, steered):
    monkeypatch.chdir(tmp_path)
    generator = random.Random(seed)
    project = Project(generator, monkeypatch, steered)
    completed = {}  # the inputs of each trial that has made all its reports
    kept = set()
    for _ in range(EDITS):
        kind = project.edit()
        if generator.random() < 0.3:
            piped.run_sweep(tmp_path, project.keys, records=generator.randrange(1, 30))
            if generator.random() < 0.5:
                starts_so_far = take_starts()
                # The killed run may have set aside the trials that were stale then, and the next edit may undo that.
                for record in SweepStore("runs", "s").history().trials.values():
                    if record.ledger_status.state != "completed" or record.id in dict(starts_so_far):
                        completed.pop(record.id, None)
                kind = project.edit()
        results = piped.run_sweep(tmp_path, project.keys)
        starts = take_starts()
        assert kept <= stored_weights(), kind
        kept = stored_weights()

        namespace = {}
        exec(Path("train.py").read_text(), namespace)
        for record in results.outcome.records:
            x = record.params["params.x"]
            for report in record.reports:
                assert repr(report.metrics) == repr(
                    namespace["metrics"](x, record.seed, report.step, project.inputs(x))
                )
        assert not results.outcome.stale
        if steered:
            continue

        assert [trial_id for trial_id, inputs in starts if completed.get(trial_id) == inputs] == [], kind
        for record in results.outcome.records:
            if record.ledger_status.state == "completed":
                completed[record.id] = project.inputs(record.params["params.x"])
            else:
                completed.pop(record.id, None)
        assert answer(results) == answer(piped.run_sweep(tmp_path, project.keys, name="empty")), kind
        shutil.rmtree("runs/empty")
        take_starts()
