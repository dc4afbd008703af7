"""Functions that no worker could import: those of a notebook's cell, and of `__main__`."""

import importlib
import json
import os
import runpy
import subprocess
import sys

import pytest

from orchestrator import SpecError
from orchestrator.spec.loading import load

CELL = """
import dataclasses, numpy, torch
@dataclasses.dataclass
class Shape:
    depth: int = 2
scale, names, unused = 3, {"a", "b", "c"}, 1
rows, model = numpy.arange(3), torch.ones(2)
def helper(x):
    return x * scale + Shape().depth
def make(shift):
    return lambda config: helper(config["x"]) + shift + len(names) + rows.sum() + model.sum().item()
train = make(1)
"""


def spec(cell, file="<cell 1>"):
    exec(compile(cell, file, "exec"), names := {"__name__": "__main__"})
    base = {"name": "cell", "recipe": "function", "params": {"x": 1}, "objective": {"minimize": "loss"}}
    return base | {"function": names["train"]}


def trial_id(*cell):
    return load(spec(*cell)).cells[0].first.id


@pytest.mark.parametrize(
    "edit",
    [("= 3,", "= 4,"), ("x * scale", "x + scale"), ("make(1)", "make(2)"), ("int = 2", "int = 3"), ("arange(3)", "arange(4)"), ("ones(2)", "zeros(2)")],
)  # fmt: skip
def test_the_id_follows_the_code_and_what_it_closes_over(folder, edit):
    assert trial_id(CELL.replace(*edit)) != trial_id(CELL)


def test_the_id_does_not_follow_the_cell_its_lines_or_what_is_unused(folder):
    assert trial_id("# moved\n\n" + CELL.replace("}, 1", "}, 2"), "<cell 9>") == trial_id(CELL)


def test_what_cannot_be_sent_is_named(folder):
    with pytest.raises(SpecError, match=r"train refers to something that cannot be sent.*lock"):
        load(spec("import threading\nlock = threading.Lock()\ndef train(config): return lock"))


def test_a_function_of_main_runs_and_another_session_reuses_its_trials(project):
    run = """
import json, orchestrator
spec = {"recipe": "function", "function": train, "space": {"params.x": [1, 2]}, "objective": {"minimize": "loss"}}
trials = orchestrator.run(spec | {"name": "cell", "tracking": False}).trials
print(json.dumps({trial["id"]: trial["score"] for trial in trials}))
"""
    project.write(
        "main.py", CELL.replace("    return x *", "    print(x, file=open('calls', 'a'))\n    return x *") + run
    )
    first, second = (
        subprocess.check_output([sys.executable, "main.py"], env=os.environ | project.env | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert list(json.loads(first).values()) == [14, 17] and second == first and len(project.lines("calls")) == 2


@pytest.mark.parametrize(
    "cell",
    [
        "class P: 'OLD'\ndef train(config): return P.__doc__",
        "def f(x: 'OLD'): pass\ndef train(config): return f",
        "import types; m = types.ModuleType('m'); m.x = 'OLD'\ndef train(config): return m.x",
        "class M(type): x = 'OLD'\nclass P(metaclass=M): pass\ndef train(config): return P.x",
    ],
)
def test_the_id_follows_what_code_can_read_of_itself(folder, cell):
    assert trial_id(cell) == trial_id(cell) != trial_id(cell.replace("OLD", "NEW"))


@pytest.mark.parametrize("module", ["random", "numpy.random"])
def test_the_shared_generators_are_not_copied(folder, module):
    cell, generator = (
        f"from {module} import random\ndef train(config): return random()",
        importlib.import_module(module),
    )
    before = trial_id(cell)
    generator.random()
    assert trial_id(cell) == before
    [file] = folder.folder.rglob("*.py")
    assert runpy.run_path(str(file))["function"].__globals__["random"] is generator.random


def test_a_cached_function_of_a_cell_is_sent_and_counts_in_the_id(folder):
    cells = [
        f"import functools\n@functools.cache\ndef rows(): return {value}\ntrain = lambda config: rows()"
        for value in (1, 2)
    ]
    references = [load(spec(cell)).cells[0].first.config.function for cell in cells]
    assert [runpy.run_path(reference.rpartition(":")[0])["function"]({}) for reference in references] == [1, 2]
