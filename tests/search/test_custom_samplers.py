"""Optuna samplers and Tune searchers that a spec names by their class."""

import statistics

import pytest

import orchestrator
from orchestrator.core.errors import SweepError
from tests.search.test_samplers import SPACE, bowl, sweep
from tests.support.simulation import Simulation

HYPEROPT = {"class": "ray.tune.search.hyperopt.HyperOptSearch", "args": {"n_initial_points": 8}}
CLASSES = [
    HYPEROPT,
    {"class": "ray.tune.search.optuna.OptunaSearch"},
    {"class": "optuna.samplers.TPESampler", "args": {"n_startup_trials": 8}},
]
every_class = pytest.mark.parametrize("sampler", CLASSES, ids=lambda x: x["class"].rpartition(".")[2])
OWN = """
import optuna
from ray.tune import Callback
from ray.tune.search import Searcher

class Counts(Searcher):
    '''Gives the listed values, each only once it has heard of the one before.'''
    def __init__(self, values, metric=None, mode=None):
        super().__init__(metric, mode)
        self.values, self.waits = list(values), False
    def suggest(self, trial_id):
        if self.waits:
            return None
        self.waits = bool(self.values)
        return {"params.x": self.values.pop(0)} if self.values else Searcher.FINISHED
    def on_trial_complete(self, trial_id, result=None, error=False):
        self.waits = False
        print(self.mode, result[self.metric], file=open("heard", "a"), flush=True)

class Low(optuna.samplers.RandomSampler):
    def sample_independent(self, study, trial, name, distribution):
        return distribution.low + trial.number

class Refused(Counts):
    def suggest(self, trial_id):
        raise OSError(f"401 for {self.values[0]}")

class Wraps(Callback):
    def __init__(self, inner):
        raise AssertionError("a plan builds no callback")

class Neither:
    pass
"""


@every_class
def test_it_is_repeatable_and_a_restart_runs_only_the_rest(tmp_path, sampler):
    before, _ = sweep(tmp_path / "a", sampler, slots=3, die_after=11)
    assert before == sweep(tmp_path / "b", sampler, slots=3, die_after=11)[0]
    after, second = sweep(tmp_path / "a", sampler, slots=3)
    assert after[: len(before)] == before and len({str(point) for point in after}) == 14
    assert len(second.evaluated) <= 14 - 11 + 3


@every_class
@pytest.mark.parametrize("goal", ["minimize", "maximize"])
def test_it_learns_from_an_earlier_run_in_the_objectives_direction(tmp_path, sampler, goal):
    options = {"space": {"params.x": {"uniform": [1, 3]}}, "spec": {"objective": {goal: "loss"}}}
    sweep(tmp_path, "random", trials=30, **options)
    later = statistics.median(x["params.x"] for x in sweep(tmp_path, sampler, trials=38, **options)[0][30:])
    assert later < 1.6 if goal == "minimize" else later > 2.4


@every_class
def test_it_keeps_to_every_kind_of_axis(tmp_path, sampler):
    space = {"params.n": {"int": [1, 9], "step": 2}, "params.c": {"choice": ["a", [1, 2], None]}}
    points = sweep(tmp_path, sampler, {**SPACE, **space, "params.z": {"normal": [100, 1]}})[0]
    assert len(points) == 14 and {x["params.n"] for x in points} <= {1, 3, 5, 7, 9}
    assert all(x["params.c"] in ("a", [1, 2], None) and 90 < x["params.z"] < 110 for x in points)


def test_optunas_grid_ends_the_search_when_it_is_used_up(tmp_path):
    grid = {"class": "optuna.samplers.GridSampler", "args": {"search_space": {"params.x": [-1, 0.5, 2]}}}
    assert sorted(x["params.x"] for x in sweep(tmp_path, grid, {"params.x": SPACE["params.x"]})[0]) == [-1, 0.5, 2]


def test_a_users_own_optuna_sampler(folder):
    folder.write("own.py", OWN)
    points = sweep(folder.folder, {"class": "own.py:Low"}, {"params.x": {"int": [10, 20]}}, trials=3)[0]
    assert points == [{"params.x": x} for x in (10, 11, 12)]


def counting(folder, values, name="Counts"):
    folder.write("own.py", OWN)
    search = {"sampler": {"class": f"own.py:{name}", "args": {"values": values}}}
    spec = {"space": {"params.x": {"uniform": [0, 5]}}, "search": search, "objective": {"maximize": "loss"}}
    return Simulation(folder.folder, bowl, steps=1).run(spec, slots=2)


def test_a_users_own_searcher_may_wait_for_results_and_finish_early(folder):
    assert [x.params["params.x"] for x in counting(folder, [3, 4, 1]).outcome.records] == [3, 4, 1]
    assert folder.lines("heard") == ["max 4.0", "max 9.0", "max 0.0"]


def test_a_searchers_error_is_shown_without_secrets(folder, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2-hunter2")
    with pytest.raises(SweepError, match=r"Refused failed: 401 for \${env:KEY}$"):
        counting(folder, ["${env:KEY}"], "Refused")


def test_a_point_outside_the_space_is_never_run(folder):
    with pytest.raises(SweepError, match="Counts failed: it gave params.x = 7, which is not on that axis"):
        counting(folder, [3, 7])


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"search": {"sampler": {"class": "nowhere.Sampler"}}}, "No module named 'nowhere'"),
        ({"search": {"sampler": {"class": "own.py:Neither"}}}, "neither an Optuna sampler nor"),
        ({"search": {"sampler": {"class": "own.py:Low", "args": {"sede": 1}}}}, "unexpected keyword argument 'sede'"),
        ({"search": {"sampler": {**HYPEROPT, "args": {"metric": "acc"}}}}, "its metric comes from the spec"),
        ({"tune": {"callbacks": [{"class": "own.py:Neither"}]}}, "not a subclass of ray.tune.Callback"),
        ({"tune": {"callbacks": [{"class": "ray.tune.logger.CSVLoggerCallback", "args": {"x": 1}}]}}, "argument 'x'"),
        ({"tune": {"callbacks": [{"class": "own.py:Wraps", "args": {"inner": {"class": "no.Such"}}}]}}, "named 'no'"),
        ({"search": {"sampler": {"class": "optuna.samplers.BruteForceSampler"}}}, "step"),
        ({"search": {"sampler": HYPEROPT}, "objective": [{"minimize": "a"}, {"minimize": "b"}]}, "several objectives"),
    ],
)
def test_a_plan_names_a_class_that_cannot_be_used(folder, keys, said):
    folder.write("own.py", OWN)
    with pytest.raises(orchestrator.SpecError, match=rf"^sweep.yaml:\d+: .* cannot be used: .*{said}"):
        orchestrator.plan(folder.function("def main(params, trial): pass", space=SPACE, **keys).name)


@pytest.mark.parametrize(
    "keys",
    [
        {"search": {"sampler": HYPEROPT["class"]}},
        {"search": {"sampler": {"class": HYPEROPT["class"], "n_initial_points": 3}}},
        {"tune": {"callbacks": ["ray.tune.logger.CSVLoggerCallback"]}},
        {"tune": {"callbacks": [{"class": "own.py"}]}},
    ],
)
def test_a_class_in_another_form_is_shown_the_right_one(folder, keys):
    with pytest.raises(orchestrator.SpecError, match=r"^sweep.yaml:\d+: .* must be {class: .* under `args`.$"):
        orchestrator.plan(folder.function("def main(params, trial): pass", space=SPACE, **keys).name)
