import pytest

from orchestrator.core.errors import Problem
from orchestrator.spec import loading
from tests.spec.conftest import GPT

BOMB = "a: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
GROWTH = "params:\n  a0: xxxxxxxxxx\n" + "".join(f"  a{n}: '{f'${{params.a{n - 1}}}' * 9}'\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("model:\n  widht: 3", 4, "model.widht is not a key. Did you mean model.width?"),
        ("optimiser.lr: 3", 3, "Did you mean optimizer.lr?"),
        ("lr: 3", 3, "Did you mean optimizer.lr?"),
        ("search: {trails: 3}", 3, "Did you mean search.trials?"),
        ("seed: 1\nseed: 2", 4, "seed is given twice, here and on line 3"),
        ("model.depth: 1\nmodel:\n  depth: 2", 5, "model.depth is given twice, here and on line 3"),
        ("space:\n  model.depth: [1]\n  model: {depth: [2]}", 5, "given twice"),
        ("model:\n\tdepth: 2", 4, "indented with a tab"),
        ("model.depth: [1, 2]", 3, "move the key under `space`"),
        ("model.depth: true", 3, "must be a number"),
        ("model.depth: 2.5", 3, "must be a whole number"),
        ("optimizer.lr: {loguniform: [1e-5, 1e-3]}", 3, "works only under `space`"),
        ("space:\n  optimizer.lr: {uniform: [2, 1]}", 4, "reversed, so write [1, 2]"),
        ("space:\n  optimizer.lr: {loguniform: [0, 1]}", 4, "must lie above zero"),
        ("space:\n  optimizer.lr: {log_uniform: [1, 2]}", 4, "Write {loguniform: [lo, hi]}"),
        ("space:\n  optimizer.lr: {unifrom: [1, 2]}", 4, "Write {uniform: [lo, hi]}"),
        ("space:\n  optimizer.lr: {values: [1, 2]}", 4, "Write {grid: [a, b]}"),
        ("space:\n  optimizer.lr: {min: 0.1, max: 2}", 4, "Write {uniform: [lo, hi]}"),
        ("space:\n  model.depth: {randint: [1, 2]}", 4, "Write {int: [lo, hi]}"),
        ("space:\n  model.depth: {choice: [1, 2], weights: [1]}", 4, "weights must be 2 numbers"),
        ("space:\n  model.depth: []", 4, "has no values"),
        ("space:\n  model.depth: {grid: recommended}", 4, "no recommended values"),
        ("space:\n  optimizer.betas: [0.9]", 4, "{value: [a, b]}"),
        ("space:\n  model.depth:\n    - 1\n    - 0", 6, "model.depth is 0, but must be greater than 0"),
        ("space:\n  model.dropout: {uniform: [0, 1]}", 4, "model.dropout is 1"),
        ("space:\n  limits.retries: [1, 2]", 4, "cannot be an axis"),
        ("space:\n  model.depth: [1, 2]\nwhere: model.depth > 2", 5, "where leaves no trial"),
        ("where: model.dept > 2", 3, "Did you mean model.depth?"),
        ("where: model.depth", 3, "must be true or false"),
        ("model.depth: ${model.depth}", 3, "cycle: model.depth -> model.depth"),
        ("model.depth: ${calc:1 / 0}", 3, "division by zero"),
        ("model.depth: ${env:NOT_SET_ANYWHERE}", 3, "NOT_SET_ANYWHERE is not set"),
        ("model.depth: ${oc.env:HOME}", 3, "must be a whole number"),
        ("extends: sweep.yaml", 3, "cycle: sweep.yaml -> sweep.yaml"),
        ("extends: nowhere.yaml", 3, "cannot read nowhere.yaml"),
        ("data.validation: nowhere.txt", 3, "does not exist"),
        ("data.validation: train.csv\ndata.text: txet", 4, "has no column txet"),
        ("objective: {maximize: eval/accuracy}", 3, "gpt does not report eval/accuracy"),
        ("train.duration: 2 weeks", 3, "must be a duration"),
        ("train.batch_size: 1\nresources.workers: 2", 3, "each of the 2 workers needs an example"),
        ("scheduler: {name: median, reduction: 2}", 3, "cannot have reduction"),
        ("space: {optimizer.lr: {uniform: [0, 1]}}\nsearch.start: [{optimizer.lr: 2}]", 4, "point 1"),
        ("name: ../elsewhere", 3, "no slash"),
        ("space:\n  seed: {range: [1, 1000]}\n  model.depth: {range: [1, 1000]}", 4, "limit of 100,000"),
        ("space:\n  seed: {range: [1, 1e12]}", 4, "limit of 100,000"),
        (BOMB, 8, "at most 200,000 values"),
        ("a: " + "[" * 1000, 3, "at most 50 levels"),
        ("#" * 5_000_000, 1, "at most 4 MiB"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_is_named_with_its_line(specs, text, line, said):
    (error,) = specs.errors(text, head=GPT)
    assert error.startswith(f"sweep.yaml:{line}: ") and said in error


@pytest.mark.parametrize(
    ("text", "override", "said"),
    [
        ("params: {lr: 1}\nspace: {params.rl: [1]}", "seed=0", "not among the spec's params"),
        ("params: {sizes: [1, 2]}\nspace: {params.sizes: [1, 2]}", "seed=0", "the key holds a list"),
        ("", "function=train.py:mian", "defines no mian. Did you mean main?"),
        ("", "function=other.py:main", "does not exist"),
        ("", "code=lib/*.py", "matches no file"),
        ("", "objective=null", "objective is required"),
        ("", "seed", "an override is KEY=VALUE"),
        (GROWTH, "seed=0", "expand past the limit"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_mistakes_about_your_own_code(specs, text, override, said):
    assert said in specs.errors(text, override)[0]


def test_an_empty_file(specs):
    assert "the spec is empty" in specs.errors("# nothing\n", head="")[0]


def test_a_missing_sampler_package_is_named(specs, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install cmaes" in specs.errors("space: {params.x: {uniform: [0, 1]}}\nsearch.sampler: cmaes")[0]


def test_all_mistakes_come_at_once_and_each_only_once(specs, folder):
    folder.write("base.yaml", GPT + "model.heads: 5\ntrain.batch: 3\n")
    folder.write(
        "sweep.yaml",
        "extends: base.yaml\nlimits.time: soon\nspace:\n  seed: {range: [1, 50]}\n  model.depth: {int: [3, 1]}\n",
    )
    finished = folder.sweep("run", "sweep.yaml", "optimizer.lr=fast", status=2)
    places = sorted(line.partition(": ")[0] for line in finished.err.splitlines())
    assert places == ["<override>:1", "base.yaml:3", "base.yaml:4", "sweep.yaml:2", "sweep.yaml:5"]
    assert finished.out == "" and not (folder.folder / "runs").exists()


@pytest.mark.parametrize(
    ("text", "form"),
    [
        ("range(0, 5)", "{range: [0, 4]}"),
        ("tune.loguniform(1e-4, 1e-1)", "{loguniform: [1e-4, 1e-1]}"),
        ("interval(0.0, 0.1)", "{uniform: [0.0, 0.1]}"),
        ("tag(log, interval(1e-4, 1))", "{loguniform: [1e-4, 1]}"),
        ("int(interval(1, 8))", "{int: [1, 8]}"),
        ("choice(a, b)", "{choice: [a, b]}"),
        ("tune.grid_search([16, 32])", "{grid: [16, 32]}"),
        ("trial.suggest_float('lr', 1e-4, 1, log=True)", "{loguniform: [lo, hi]}"),
        ("np.logspace(-4, -1, 4)", "{logrange: [1e-5, 1e-3], count: 3}"),
        ("['range(1, 3)']", "{range: [1, 2]}"),
        ("scipy.stats.uniform(1, 4)", "{uniform: [lo, hi]}"),
        ("[2**i for i in range(5)]", "{grid: [a, b]}"),
        ("adam,sgd", "[adam, sgd]"),
        ("1e-4..1e-2", "{uniform: [1e-4, 1e-2]}"),
    ],
)
def test_another_tools_axis_as_text_gets_a_warning(specs, text, form):
    plan = specs.plan(f"space:\n  params.x: {text}\n")
    (warning,) = plan.warnings
    assert (
        plan.total == 1
        and warning.startswith("sweep.yaml:5: space.params.x is one fixed value")
        and f"write {form}." in warning
    )
    assert specs.plan(f"space:\n  params.x: {text}\n", "params.x=1").warnings == []


@pytest.mark.parametrize(
    "text",
    [
        "{value: 'range(0, 5)'}",
        "adam",
        "Linear(3)",
        "a cat, a dog",
        "['normal(0, 1)', 'uniform(0, 1)']",
        "{grid: {a: {params.y: '1,2'}}}",
    ],
)
def test_text_that_is_meant_gets_none(specs, text):
    assert specs.plan(f"space:\n  params.x: {text}\n").warnings == []


def test_a_stray_colon_after_values_suggests_a_grid(specs):
    assert "Write {grid: [a, b]}" in specs.errors('space: {params.lr: {"values:": [1, 2]}}')[0]


def test_a_replays_changes_are_checked(specs):
    errors = " ".join(
        specs.errors(
            "scheduler: {name: replay, changes: [{step: 5, values: {model.depth: 1, optimizer.rl: 1}}]}", head=GPT
        )
    )
    assert "model.depth cannot change in mid-run" in errors and "optimizer.rl is not a key" in errors


def test_recommended_values_for_a_param_that_only_the_script_knows(specs):
    head = "recipe: script\ncommand: python train.py\nobjective: {minimize: loss}\n"
    [error] = specs.errors("params: {depth: 2}\nspace: {params.lr: {grid: recommended}}", head=head)
    assert "space.params.lr has no recommended values" in error


def test_a_problem_without_a_line_is_listed_with_the_others():
    problems = [Problem("a.yaml:10", "later"), Problem("", "the weights are gone"), Problem("a.yaml:9", "earlier")]
    assert str(loading._error_for(problems)).splitlines() == [
        "a.yaml:9: earlier",
        "a.yaml:10: later",
        "the weights are gone",
    ]
