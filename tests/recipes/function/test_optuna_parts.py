"""How a function is called, which objective a file gives, and what a suggestion returns."""

import enum
import sys
import textwrap

import numpy
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from orchestrator.core import usercode
from orchestrator.core.errors import SpecError, UnusableParam
from orchestrator.recipes.function.optuna.loading import load_objective
from orchestrator.recipes.function.optuna.study_file import find_study_file
from orchestrator.recipes.function.optuna.values import suggested_value
from orchestrator.recipes.function.signatures import Takes, what_it_takes
from orchestrator.spec.loading import load


@pytest.fixture
def write(folder, monkeypatch):
    """Writes a module, and forgets it after the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda source: str(folder.write("optuna_case.py", textwrap.dedent(source)))
    sys.modules.pop("optuna_case", None)
    usercode.forget_imported_files()


@pytest.mark.parametrize(
    ("source", "takes"),
    [
        ("def f(): pass", Takes.NOTHING),
        ("def f(config): pass", Takes.PARAMS),
        ("def f(c): print(c)", Takes.PARAMS),
        ("def f(trial): return trial['lr']", Takes.PARAMS),
        ("import optuna\ndef f(space): print(**space)", Takes.PARAMS),
        ("def f(config, quick=False): pass", Takes.PARAMS),
        ("def f(config, checkpoint_dir=None): pass", Takes.PARAMS),
        ("def f(config, data=None): return data.shape", Takes.PARAMS),
        ("def f(config, trial=0): pass", Takes.PARAMS),
        ("import functools\ndef g(config, data): pass\nf = functools.partial(g, data=1)", Takes.PARAMS),
        ("from ray import tune\ndef g(config, data): pass\nf = tune.with_parameters(g, data=1)", Takes.PARAMS),
        ("def f(config, checkpoint_dir): pass", Takes.PARAMS_AND_NONE),
        ("def f(params, trial): pass", Takes.PARAMS_AND_TRIAL),
        ("def f(params, trial=None): pass", Takes.PARAMS_AND_TRIAL),
        ("def f(p, t=None): t.report({})", Takes.PARAMS_AND_TRIAL),
        ("def f(*args): pass", Takes.PARAMS_AND_TRIAL),
        ("def f(trial): pass", Takes.OPTUNA_TRIAL),
        ("def f(trial, epochs=3): pass", Takes.OPTUNA_TRIAL),
        ("def f(t: 'optuna.Trial'): pass", Takes.OPTUNA_TRIAL),
        ("def f(hp): hp.suggest_int('a', 1, 2)", Takes.OPTUNA_TRIAL),
        ("def g(a, b): b.suggest_int('a', 1, 2)\ndef f(t): g(1, t)", Takes.OPTUNA_TRIAL),
        ("class C:\n  def __call__(self, t): t.should_prune()\nf = C()", Takes.OPTUNA_TRIAL),
        ("import functools\ndef g(data, trial): pass\nf = functools.partial(g, 1)", Takes.OPTUNA_TRIAL),
    ],
)
def test_what_a_function_is_given(write, source, takes):
    assert what_it_takes(usercode.load(f"{write(source)}:f")) is takes


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("Goal", "class Goal:\n  def __init__(s, a): s.a = a\n  def __call__(s, trial): return s.a\nRUN(Goal(3))"),
        (
            "goal",
            "class G:\n  def __call__(s, t): return 3\nif __name__ == '__main__':\n  goal = G()\n  RUN(goal)\n  1 / 0",
        ),
        ("goal", "def main():\n  a = 3\n  def goal(trial): return a\n  RUN(goal)\nif __name__ == '__main__': main()"),
        ("make", "def make(a):\n  return lambda trial: a\nRUN(make(3))"),
        ("goal", "import functools\ndef goal(a, b, trial): return a + b\nRUN(functools.partial(goal, 1, 2))"),
        ("goal", "def first(trial): return 1\nRUN(first)\ndef goal(trial): return 3\nRUN(goal)"),
        ("goal", "def goal(trial): return 3\nstudy = optuna.create_study()\nwhile True: study.ask()"),
    ],
)
def test_the_objective_is_what_the_file_gives_to_optimize(write, name, source):
    file = write("import optuna\n" + source.replace("RUN", "optuna.create_study().optimize"))
    assert load_objective(find_study_file(f"{file}:{name}"))(None) == 3


@pytest.mark.parametrize("signature", ["config", "params, trial", "p, trial=None"])
def test_a_function_that_takes_params_is_no_objective_beside_a_study(write, signature):
    study = "optuna.create_study().optimize(lambda t: train({}), n_trials=1)"
    file = write(f"import optuna\ndef train({signature}): 1 / 0\n{study}")
    assert load_objective(find_study_file(f"{file}:train")).__name__ == "train"


def test_arguments_that_nothing_gives_are_refused_by_the_plan(write):
    file = write("import optuna\ndef goal(trial, data): trial.suggest_int('a', 1, 2)\nstudy = optuna.create_study()")
    with pytest.raises(SpecError, match="needs more than a trial"):
        load({"name": "s", "recipe": "function", "function": f"{file}:goal", "objective": {"minimize": "loss"}})


Color = enum.Enum("Color", "RED BLUE")
THING = object()


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
@pytest.mark.parametrize(
    ("value", "choices", "expected"),
    [
        (1, [True, 1.0, 1], 1),
        (1, [1.0, 2.0], 1.0),
        (None, ["a", None], None),
        (0.001, ["0.001", "0.1"], "0.001"),
        ([8, 8], [(8,), (8, 8)], (8, 8)),
        ([4], [(8,), (8, 8)], (4,)),
        ("gelu", ["relu", "tanh"], "gelu"),
        ("dict", [list, dict], dict),
        ("BLUE", list(Color), Color.BLUE),
        ("anything@1", [list, THING], THING),
        (2, list(numpy.arange(3)), numpy.int64(2)),
        ({"a": 1}, [{"a": 2}, {"a": 1}], {"a": 1}),
    ],
)
def test_a_choice_is_found(value, choices, expected):
    found = suggested_value({"c": value}, "c", CategoricalDistribution(choices))
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_names_and_types():
    params = {"model": {"lr": 5}, "model%2Elr%2Eend": 2.0, "a b/c": 2.5, "c": "set"}
    assert repr(suggested_value(params, "model.lr", FloatDistribution(0, 1))) == "5.0"
    assert repr(suggested_value(params, "model.lr.end", IntDistribution(5, 9))) == "2"
    assert suggested_value(params, "only", IntDistribution(4, 4)) == 4
    with pytest.raises(UnusableParam, match="whole number"):
        suggested_value(params, "a b/c", IntDistribution(1, 3))
    with pytest.raises(UnusableParam, match="list@0"):
        suggested_value(params, "c", CategoricalDistribution([list, dict]))
