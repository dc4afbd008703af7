"""`trial.shared` builds again exactly when the build would give something else."""

import textwrap
from pathlib import Path

import pytest

from tests.support import piped

TRAIN = """
import prep

def main(params, trial):
    name = params["name"]
    folder = trial.shared("data", lambda folder: prep.build(folder, name))
    return int((folder / "value").read_text()) + params["x"]
"""
PREP = """
import os

OFFSET = 100

def scaled(value):
    return value * 1

def build(folder, name):
    print(file=open("builds.txt", "a"))
    value = scaled(int(open(name).read())) + OFFSET + int(os.environ.get("EXTRA", 0))
    (folder / "value").write_text(str(value))

def unused():
    return 1
"""
KEYS = {
    "recipe": "function",
    "function": "train.py:main",
    "params": {"x": 0, "name": "raw.txt"},
    "space": {"params.x": [0, 1]},
    "objective": {"minimize": "loss"},
}


def edit(name, old, new):
    path = Path(name)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Gives a function that runs the sweep, and returns its scores and the number of builds so far."""
    monkeypatch.chdir(tmp_path)
    for name, text in {"train.py": TRAIN, "prep.py": PREP, "raw.txt": "1", "other.txt": "7"}.items():
        Path(name).write_text(text)

    def run(name="s", **keys):
        trials = piped.run_sweep(tmp_path, KEYS | keys, name=name).trials
        return [trial["score"] for trial in trials], len(Path("builds.txt").read_text())

    return run


def test_it_follows_the_code_the_files_and_the_values_of_its_build(sweep, monkeypatch):
    assert sweep() == ([101, 102], 1)
    assert sweep(name="another") == ([101, 102], 1)
    edit("prep.py", "return 1", "return 2  # not part of the build")
    edit("train.py", '+ params["x"]', '+ 2 * params["x"]')
    assert sweep() == ([101, 103], 1)
    edit("prep.py", "value * 1", "value * 2")
    assert sweep() == ([102, 104], 2)
    edit("prep.py", "100", "200")
    assert sweep() == ([202, 204], 3)
    edit("raw.txt", "1", "3")
    assert sweep() == ([206, 208], 4)
    monkeypatch.setenv("EXTRA", "1000")
    assert sweep() == ([1206, 1208], 5)
    monkeypatch.delenv("EXTRA")
    assert sweep() == ([206, 208], 5)
    assert sweep(params={"x": 0, "name": "other.txt"}) == ([214, 216], 6)


def test_a_trial_that_only_finds_the_folder_is_stale_with_the_inputs_of_its_build(sweep):
    edit("train.py", 'params["name"]', '"raw" + ".txt"')
    sweep(name="first", params={"x": 0})
    assert sweep(params={"x": 0}) == ([101, 102], 1)
    edit("raw.txt", "1", "3")
    assert sweep(params={"x": 0}) == ([103, 104], 2)


def test_an_array_that_the_build_uses_counts_by_its_content(sweep):
    source = """
    import numpy
    ROWS = numpy.loadtxt("raw.txt")
    def main(params, trial):
        def build(folder):
            print(params["name"][:0], file=open("builds.txt", "a"))
            (folder / "value").write_text(str(int(ROWS)))
        return int((trial.shared("data", build) / "value").read_text()) + params["x"]
    """
    Path("train.py").write_text(textwrap.dedent(source))
    assert sweep() == ([1, 2], 1)
    edit("raw.txt", "1", "3")
    assert sweep() == ([3, 4], 2)


WAYS = """
import argparse, dataclasses, os, numpy

@dataclasses.dataclass
class Settings:
    size: int
    x: int
    way: str

class Preparer:
    def __init__(self, params):
        self.size, self.rate = params["size"], params["x"]
    def build(self, folder):
        write(folder, self.size)
    def train(self):
        return self.rate

def write(folder, size, **others):
    print(file=open("builds.txt", "a"))
    (folder / "value").write_text(str(size))

def main(params, trial):
    namespace, settings, array = argparse.Namespace(**params), Settings(**params), numpy.full(3, params["size"])
    os.environ["SIZE"] = str(params["size"])
    build = {
        "dict": lambda folder: write(folder, params["size"]),
        "namespace": lambda folder: write(folder, namespace.size),
        "dataclass": lambda folder: write(folder, settings.size),
        "method": Preparer(params).build,
        "keywords": lambda folder: write(folder, **params),
        "array": lambda folder: write(folder, array[0]),
        "variable": lambda folder: write(folder, os.environ["SIZE"]),
    }[params["way"]]
    return int((trial.shared("data", build) / "value").read_text())
"""


def test_a_param_that_the_build_uses_in_any_way_counts_and_no_other_does(tmp_path, sweep):
    Path("train.py").write_text(WAYS)
    ways = ["dict", "namespace", "dataclass", "method", "keywords", "array", "variable"]
    space = {"params.way": ways, "params.size": [1, 2], "params.x": [0, 1]}
    trials = piped.run_sweep(tmp_path, KEYS | {"params": {"way": "", "size": 0, "x": 0}, "space": space}).trials
    assert [trial["params"] for trial in trials if trial["score"] != trial["params"]["params.size"]] == []
    assert (
        len(Path("builds.txt").read_text()) == (len(ways) - 1) * 2
    )  # the namespace and the dataclass give the same build
