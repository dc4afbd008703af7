import random
import textwrap

import optuna
import pytest
import yaml

from orchestrator.core.errors import SpecError
from orchestrator.core.values import flatten
from orchestrator.importers.optuna.converting import convert
from orchestrator.importers.optuna.study import stated_directions
from orchestrator.recipes.function.optuna.values import suggested_value
from orchestrator.spec.loading import load
from orchestrator.spec.space import at_random

OBJECTIVE = """
def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    trial.report(x, 0)
    trial.should_prune()
    return x
"""


@pytest.fixture
def imported(folder):
    """Gives the spec that a source becomes as plain data, with its notes, and checks that it plans."""

    def read(source, name="objective", directions=()):
        folder.write("train.py", "import optuna\n" + textwrap.dedent(source))
        found = convert(f"train.py:{name}", directions)
        assert not load(folder.write("spec.yaml", found.text)).warnings
        return yaml.safe_load(found.text), "\n".join(map(str, found.notes))

    return read


class CheckingTrial:
    """Gives a real objective the spec's values, and checks that each lies in the range of its call."""

    def __init__(self, params):
        self.given = params
        self.params = {}

    def _suggest(self, name, distribution):
        value = self.params.setdefault(name, suggested_value(self.given, name, distribution))
        assert distribution._contains(distribution.to_internal_repr(value))
        return value

    def suggest_float(self, name, *bounds, **options):
        return self._suggest(name, optuna.distributions.FloatDistribution(*bounds, **options))

    def suggest_int(self, name, *bounds, **options):
        return self._suggest(name, optuna.distributions.IntDistribution(*bounds, **options))

    def suggest_categorical(self, name, choices):
        return self._suggest(name, optuna.distributions.CategoricalDistribution(choices))


def assert_exact(folder, draws=25):
    """Each trial of the imported spec has all the params that the objective asks for, and no others."""
    spec = load(folder.folder / "spec.yaml")
    namespace = {"__name__": "train"}
    exec((folder.folder / "train.py").read_text(), namespace)
    [planned] = spec.cells
    pick = at_random(random.Random(0))
    for _ in range(draws):
        point = planned.cell.draw(pick)
        params = spec.trial(planned.cell, point).config.params
        trial = CheckingTrial(params)
        namespace["objective"](trial)
        assert set(trial.params) == {name.replace("%2E", ".") for name in flatten(params)}
        assert planned.cell.find({key: setting.value for key, setting in planned.cell.fill(point).fixed.items()})


PROGRAMS = {
    "loops and helpers": """
    LOW, SIZES = 1e-4, [2**n for n in range(4, 7)]
    def layer(t, index, *, prefix="units"):
        return t.suggest_categorical("%s_%d" % (prefix, index), SIZES)
    def objective(trial):
        depth = trial.suggest_int("depth", 1, 4, log=True)
        sizes = [layer(trial, i) for i in range(depth)]
        for epoch in range(10_000 if False else 2):
            trial.suggest_float("lr", LOW, LOW * 100, log=True)
        count = 0
        while count < depth - 2:
            trial.suggest_float(f"drop/{count:02d} rate", 0, 0.5, step=0.25)
            count += 1
    """,
    "nested conditions and early returns": """
    def optimizer(trial):
        name = trial.suggest_categorical("scheduler", ["sgd", "a,b", None, 1, "1"])
        if name is None:
            return {}
        if name in ("sgd", 1) and trial.suggest_categorical("nesterov", [True, False]):
            return {"momentum": trial.suggest_float("opt/momentum", 0.5, 0.9)}
        return {"eps": trial.suggest_float("eps", 0, 1 if name == "sgd" else 2)}
    def objective(trial):
        config = {"kind": trial.suggest_categorical("model.kind", ["cnn", "mlp"]), **optimizer(trial)}
        match config["kind"].upper():
            case "CNN":
                trial.suggest_int("model.kind.kernel", 3, 7, step=2)
        if trial.params["model.kind"] == "mlp" and "eps" in config:
            trial.suggest_int("both", 1, 1000)
    """,
    "classes and tables": """
    import dataclasses, fractions
    @dataclasses.dataclass
    class Bounds:
        low: int = 1
        high: int = 2
    class Base:
        def __init__(self, trial):
            self.trial = trial
        def tree(self):
            return self.trial.suggest_int("leaves", self.bounds.low, self.bounds.high)
    class Model(Base):
        def __init__(self, trial):
            super().__init__(trial)
            self.bounds = Bounds(high=500)
        def linear(self):
            return self.trial.suggest_categorical("type", [fractions.Fraction, (1, 2), {"a": 1}, "${x}"])
    SPACE = {"a": ("float", 0, 1), "b": ("int", 2, 4)}
    def objective(trial):
        getattr(Model(trial), trial.suggest_categorical("kind", ["tree", "linear"]))()
        values = {name: getattr(trial, "suggest_" + kind)(name, low, high) for name, (kind, low, high) in SPACE.items()}
        trial.suggest_int("c", 1, values["b"])
    """,
}


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_the_axes_are_those_that_the_objective_asks_for(imported, folder, source):
    _, notes = imported(source, directions=["minimize"])
    assert not notes
    assert_exact(folder, draws=60)


def random_block(generator, deciders, names, depth):
    """Returns the lines of a random piece of an objective. `deciders` are the small integers that are in scope."""
    lines = []
    deciders = list(deciders)
    for _ in range(generator.randint(1, 3)):
        name = f"p{next(names)}"
        kind = generator.choice(["float", "int", "int", "if", "if", "for", "return"][: 7 if deciders and depth else 2])
        if kind == "float":
            lines.append(f"trial.suggest_float(f'{name}{{tag}}', 0, 1)")
        elif kind == "int":
            lines.append(f"{name} = trial.suggest_int(f'{name}{{tag}}', 0, {generator.randint(1, 2)})")
            deciders.append(name)
        elif kind == "for":
            lines += [
                f"for i in range({generator.choice(deciders)}):",
                f"    trial.suggest_int(f'{name}_{{i}}', 0, 99)",
            ]
        else:
            first, second = generator.choice(deciders), generator.choice(deciders)
            lines.append(generator.choice([f"if {first}:", f"if {first} > {second}:", f"if not {first} or {second}:"]))
            body = ["return"] if kind == "return" else random_block(generator, deciders, names, depth - 1)
            lines += [f"    {line}" for line in body]
            if generator.random() < 0.5:
                lines += ["else:", f"    tag = '{generator.choice('ab')}'"]
    return lines


@pytest.mark.parametrize("seed", range(30))
def test_random_objectives(imported, folder, seed):
    generator = random.Random(seed)
    names = iter(range(1000))
    lines = ["tag = ''", "a = trial.suggest_int('a', 0, 2)", "b = trial.suggest_int('b', 0, 1)"]
    lines += random_block(generator, ["a", "b"], names, 2) + random_block(generator, ["a", "b"], names, 1)
    imported("def objective(trial):\n" + "".join(f"    {line}\n" for line in lines))
    assert_exact(folder, draws=15)


def test_independent_conditions_stay_separate_axes(imported):
    source = """
    def objective(trial):
        for name in "ab":
            if trial.suggest_categorical(name, ["x", "y"]) == "x":
                trial.suggest_float(name + "_rate", 0, 1)
    """
    variants = {"x": {"params.a": "x", "params.a_rate": {"uniform": [0, 1]}}, "y": {"params.a": "y"}}
    space = imported(source)[0]["space"]
    assert list(space) == ["a_case", "b_case"]
    assert space["a_case"] == {"choice": variants}


def test_many_switches_stay_plain_axes(imported):
    source = """
    def objective(trial):
        columns = [name for name in "abcdefghijklmnopqrst" if trial.suggest_categorical(name, [True, False])]
        if not columns:
            return 0
        return trial.suggest_float("rate", 0, 1)
    """
    assert list(imported(source)[0]["space"]) == [f"params.{name}" for name in [*"abcdefghijklmnopqrst", "rate"]]


def test_what_cannot_be_worked_out_is_named_and_nothing_runs(imported, folder):
    source = """
    import no_such_library as lib
    open("touched", "w")
    data = lib.load()
    class Net(lib.Module):
        def __init__(self, trial):
            self.trial = trial
        def configure(self):
            return self.trial.suggest_loguniform("lr", 0.1, 1)
    def unused(trial):
        trial.suggest_int("unused", 1, 2)
    def objective(trial):
        lib.fit(Net(trial), callbacks=[lib.PruningCallback(trial)])
        trial.suggest_int("k", 1, data.shape[1])
        for column in data.columns:
            trial.suggest_int(f"use_{column}", 0, 1)
        if lib.has_gpu():
            trial.suggest_int("batch", 8, 64)
            trial.suggest_int("width", 8, 64)
        else:
            trial.suggest_int("batch", 1, 4)
        lib.sample(trial)
    """
    spec, notes = imported(source)
    assert spec["space"] == {"params.lr": {"loguniform": [0.1, 1]}, "params.width": {"int": [8, 64]}}
    for text in ("values of k", "train.py:17: The name", "values of batch", "when width", "lib.sample", "call unused"):
        assert text in notes
    assert not (folder.folder / "touched").exists()


def test_the_study_is_kept(imported):
    study = """
import argparse
from optuna.samplers import RandomSampler as Sampler
def main(args):
    pruner = optuna.pruners.HyperbandPruner(min_resource=2) if args.prune else None
    optuna.create_study(direction="minimize").optimize(print)
    study = optuna.create_study(direction=optuna.study.StudyDirection.MAXIMIZE, sampler=Sampler(seed=3), pruner=pruner)
    study.optimize(lambda t: objective(t), n_trials=args.n_trials, timeout=10 * 60)
if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("-n", "--n-trials", type=int, default="7")
    parser.add_argument("--no-prune", dest="prune", action="store_false")
    main(parser.parse_args())
"""
    spec, notes = imported(OBJECTIVE + study)
    assert not notes
    assert spec["objective"] == {"maximize": "value"}
    assert spec["search"] == {"sampler": "random", "seed": 3, "trials": 7}
    assert spec["scheduler"] == {"name": "asha", "grace": 3, "reduction": 3}
    assert spec["limits"] == {"time": 600}


def test_a_grid_samplers_values_hold(imported):
    study = "optuna.create_study(sampler=optuna.samplers.GridSampler({'x': [0.5, 3]})).optimize(objective)"
    assert imported(OBJECTIVE + study)[0]["space"] == {"params.x": {"choice": [0.5, 3]}}


def test_without_a_direction_each_returned_value_is_minimized_with_a_note(imported):
    spec, notes = imported("def objective(trial):\n    return trial.suggest_float('x', 0, 1), 2")
    assert spec["objective"] == [{"minimize": "value_0"}, {"minimize": "value_1"}]
    assert "default, minimize" in notes


@pytest.mark.parametrize(
    "study",
    [
        "optuna.create_study(direction=read()).optimize(objective)",
        "optuna.create_study(**read()).optimize(objective)",
        "optuna.load_study(study_name='a', storage='b').optimize(objective)",
        "s = optuna.create_study(direction='maximize') if read() else optuna.create_study()\ns.optimize(objective)",
    ],
)
def test_a_direction_that_cannot_be_read_is_asked_for(imported, study):
    with pytest.raises(SpecError, match="--direction"):
        imported(OBJECTIVE + study)
    assert imported(OBJECTIVE + study, directions=["maximize"])[0]["objective"] == {"maximize": "value"}


def test_stated_directions(folder):
    source = "import optuna\nGOALS = ['maximize', 'minimize']\ndef run(cfg):\n    optuna.create_study(directions=GOALS)"
    assert stated_directions(folder.write("a.py", source)) == ["maximize", "minimize"]
    assert stated_directions(folder.write("b.py", "import optuna\noptuna.create_study()")) is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def objectve(trial): pass", "defines no objective. Did you mean objectve"),
        ("def objective(trial): return 1", "No axis was found"),
        ("def objective(trial, data): trial.suggest_int('a', 1, 2)", "needs more than a trial"),
        ("def objective(trial): return {'a': trial.suggest_int('a', 1, 2)}", "returns a dict"),
        ("def objective(:", "not valid Python"),
    ],
)
def test_refusals(imported, source, message):
    with pytest.raises(SpecError, match=message):
        imported(source)
