import json
import math
import re

import pytest
import yaml

from orchestrator.core.errors import SpecError
from orchestrator.importers.wandb.converting import convert
from orchestrator.recipes.script.arguments import named
from orchestrator.spec.loading import load
from orchestrator.spec.writing import forms

GRID = "method: grid\nmetric: {name: loss}\nparameters:\n  x: {values: [1, 2]}\n"


@pytest.fixture
def imported(folder):
    """The spec that a W&B file becomes, and the notes."""

    def read(text):
        found = convert(str(folder.write("wandb.yaml", text)))
        return load(folder.write("spec.yaml", found.text)), "\n".join(map(str, found.notes))

    return read


def given(spec):
    """What the script is given in each cell's first trial."""
    configs = [cell.first.config for cell in spec.cells]
    return [named(config.params, config.arguments.groups, config.spelling) for config in configs]


def one(parameter, method="random"):
    return f"program: train.py\nmethod: {method}\nmetric: {{name: loss}}\nparameters:\n  x: {parameter}\n"


def exp(power):
    return pytest.approx(math.exp(power), rel=1e-10)


@pytest.mark.parametrize(
    ("parameter", "form"),
    [
        ("{values: [a, null, [1]]}", {"choice": ["a", None, [1]]}),
        ("{values: [1, 2], probabilities: [0.25, 0.75]}", {"choice": [1, 2], "weights": [0.25, 0.75]}),
        ("{min: 0, max: 1}", {"int": [0, 1]}),
        ("{min: 0, max: 1.0}", {"uniform": [0, 1]}),
        ("{min: 1e-5, max: '1e-3'}", {"uniform": [1e-5, 1e-3]}),
        ("{distribution: log_uniform, min: -9, max: -2}", {"loguniform": [exp(-9), exp(-2)]}),
        ("{distribution: inv_log_uniform, min: 2, max: 9}", {"loguniform": [exp(-9), exp(-2)]}),
        ("{distribution: log_uniform_values, min: !!float 1e-5, max: 1}", {"loguniform": [1e-5, 1]}),
        ("{distribution: inv_log_uniform_values, min: 0.1, max: 2}", {"loguniform": [0.1, 2]}),
        ("{distribution: normal}", {"normal": [0, 1]}),
        ("{distribution: q_normal, mu: 8, sigma: 2, q: 2}", {"normal": [8, 2], "step": 2}),
        ("{distribution: q_log_normal, mu: 3}", {"lognormal": [3, 1], "step": 1.0}),
        ("{distribution: q_uniform, min: 1, max: 10, q: 4}", {"int": [0, 8], "step": 4}),
        ("{distribution: q_uniform, min: 0.1, max: 0.7, q: 0.1}", {"uniform": [0.1, 0.7], "step": 0.1}),
        ("{distribution: q_log_uniform_values, min: 30, max: 256, q: 8}", {"logint": [32, 256], "step": 8}),
        ("{distribution: q_log_uniform, min: 0, max: 3, q: 1}", {"logint": [1, 20]}),
        ("{distribution: q_log_uniform_values, min: 1, max: 4, q: 4}", {"choice": [0, 4], "weights": [0.5, 0.5]}),
        ("{distribution: q_log_uniform_values, min: 1, max: 4000, q: 4}", {"logint": [4, 4000], "step": 4}),
        ("{distribution: beta}", {"uniform": [0, 1]}),
        ("{distribution: q_beta, a: 2, q: 0.5}", {"choice": [0, 0.5, 1], "weights": [0.0625, 0.5, 0.4375]}),
    ],
)
def test_searched_distributions(imported, parameter, form):
    assert forms(imported(one(parameter))[0].document.space) == {"params.x": form}


def test_beta_becomes_its_quantiles(imported):
    spec, notes = imported(one("{distribution: beta, a: 2, b: 6}"))
    values = forms(spec.document.space)["params.x"]["choice"]
    assert sum(values) / len(values) == pytest.approx(0.25, abs=0.002)
    assert "quantiles" in notes


@pytest.mark.parametrize(("q", "kind"), [(", q: 1", int), (", q: 1.0", float), ("", float)])
def test_only_a_whole_q_gives_integers(imported, q, kind):
    assert type(given(imported(one(f"{{distribution: q_uniform, min: 1, max: 9{q}}}"))[0])[0]["x"]) is kind


@pytest.mark.parametrize(
    ("parameter", "values"),
    [
        ("{min: 2, max: 4}", [2, 3, 4]),
        ("{distribution: q_uniform, min: 1, max: 7, q: 2}", [1, 3, 5]),
        ("{distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1}", [0.1, 0.2, 0.3]),
        ("{distribution: q_uniform, min: 1, max: 3}", [1.0, 2.0]),
        ("{values: [3, 3.0, 1, true]}", [3, 1, True]),
        ("{values: [1e-5, '1e-4', !!str 1e-3, None, ~, 010, 08]}", [1e-5, "1e-4", "1e-3", "None", None, 8, "08"]),
        (
            "{values: [on, no, 'yes', y, 2024-01-02, 12e3456, '']}",
            [True, False, "yes", "y", "2024-01-02", "12e3456", ""],
        ),
        (r"""{values: ['${env:HOME}', '\${a}', "a\nb # c", é]}""", ["${env:HOME}", r"\${a}", "a\nb # c", "é"]),
        ('{value: "a\\n\\n b\\n"}', ["a\n\n b\n"]),
        ("{value: [1, 2]}", [[1, 2]]),
        ("{value: {range: [1, 2]}}", [{"range": [1, 2]}]),
        (
            "{values: [{a.b: 1, c: null}, {}, {'%2E': [{d.e: 2}]}, 3]}",
            [{"a.b": 1, "c": None}, {}, {"%2E": [{"d.e": 2}]}, 3],
        ),
        ("{parameters: {values: {values: [1]}, g: {parameters: {min: {value: 2}}}}}", [{"g": {"min": 2}, "values": 1}]),
    ],
)
def test_grid_values_keep_their_types(imported, parameter, values):
    assert json.dumps([cell["x"] for cell in given(imported(one(parameter, "grid"))[0])]) == json.dumps(values)


def test_a_grid_runs_in_the_order_of_sorted_names(imported):
    spec, _ = imported(GRID + "  a.b: {values: [3, 4]}")
    assert [(cell["a.b"], cell["x"]) for cell in given(spec)] == [(3, 1), (3, 2), (4, 1), (4, 2)]


def test_anchors_merges_and_repeated_keys(imported):
    spec, notes = imported(GRID + "  x: &one {value: 1e-5}\n  y: *one\n  z: {<<: *one, distribution: constant}\n---\n")
    assert given(spec) == [{"x": 1e-5, "y": 1e-5, "z": 1e-5}]
    assert "wandb.yaml:5: x is also on line 4" in notes


@pytest.mark.parametrize(
    ("options", "grace", "reduction"),
    [
        ("min_iter: 3", 3, 3),
        ("min_iter: 2, eta: 2, extra: 1", 2, 2),
        ("max_iter: 27, s: 2, min_iter: 5", 3, 3),
        ("max_iter: 27, s: 9", 1, 3),
        ("max_iter: 100, s: 2, eta: 4", 6, 4),
    ],
)
def test_hyperband_starts_at_its_first_band(imported, options, grace, reduction):
    scheduler = imported(GRID + f"early_terminate: {{type: hyperband, {options}}}")[0].settings.scheduler
    assert (scheduler.name, scheduler.grace, scheduler.reduction) == ("asha", grace, reduction)


def test_steering(imported):
    text = one("{min: 0.0, max: 1}", "bayes").replace("name: loss", "name: acc, goal: maximize, target: 0.9")
    spec, _ = imported(text + 'run_cap: 7\nname: ../a/b\ndescription: "two\\nstore: lines"')
    [objective] = spec.settings.objective
    assert (objective.maximize, objective.target, spec.total) == ("acc", 0.9, 7)
    assert (spec.settings.search.sampler, spec.settings.name, spec.settings.store) == ("tpe", "-a-b", None)
    assert imported(GRID + "run_cap: 1")[0].total == 1


def test_several_metrics(imported):
    spec, _ = imported("method: custom\nmetrics: [{name: a}, {name: b, goal: maximize}]\nparameters: {x: {value: 1}}")
    assert [(objective.metric, objective.sign) for objective in spec.settings.objective] == [("a", 1), ("b", -1)]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (GRID, ":1: The file names no program"),
        (GRID + "count: 3", ":5: count is left out"),
        (GRID + "controller: {type: local}", ":5: controller is left out"),
        (GRID + "early_terminate: {type: envelope}", ":5: early_terminate is left out"),
        (GRID.replace("loss", "loss, goal: maximise"), ":2: The goal 'maximise' is not valid, so W&B minimizes"),
        (GRID.replace("loss", "loss, impute: best"), ":2: metric.impute is left out"),
        (GRID.replace("name: loss", "goal: minimize") + "early_terminate: {min_iter: 1}", "needs exactly one metric"),
        (one("{distribution: log_uniform, min: 0.0001, max: 0.1}"), ":5: x: The bounds .* 1.0001 to 1.10517. If you"),
        (one("{distribution: q_log_uniform_values, min: 1e-5, max: 0.1}"), "every draw rounds to 0"),
    ],
)
def test_notes(imported, text, note):
    assert re.search(note, imported(text)[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1: this is not a W&B sweep file"),
        ("recipe: script", "1: this is a spec already"),
        ("method: grid\nparameter: {}", "2: parameters is required"),
        ("method: grid\nparameters: {}", "2: parameters must map"),
        ("method: custom\nscheduler: {job: a}", "2: scheduler leaves the space"),
        ("parameters: {x: {value: 1}}", "1: method is required"),
        ("method: grid\nparameters:\n\tx: 1", "3: this line is indented with a tab"),
        ("a: &a [*a]", "1: with its aliases expanded"),
        (one("{value: 1}", "bayesian"), "2: method is bayesian.*Did you mean bayes"),
        (one("[1, 2]"), r"5: x needs .* Write \{values: \[1, 2\]\}"),
        (one("{values: []}"), "5: x has values: .*must be a list"),
        (one("{valeus: [1]}"), "5: x needs .*Did you mean values"),
        (one("{value: !!python/name:os.getcwd x}"), "5: the tag python/name:os.getcwd is not supported"),
        (one("{min: 2, max: 1}"), "5: x has min 2 and max 1"),
        (one("{min: a, max: 1}"), "5: x has min: a"),
        (one("{min: 1}"), "5: x needs max"),
        (one("{distribution: loguniform, min: 1, max: 2}"), "5: .*Did you mean log_uniform"),
        (one("{distribution: normal, min: 1, max: 2}"), "5: x is normal, which does not take min"),
        (one("{distribution: log_uniform_values, min: 0, max: 2}"), "5: x has min: 0, but that must be above zero"),
        (one("{distribution: log_uniform, min: 32, max: 1024}"), "5: .*Use log_uniform_values"),
        (one("{distribution: int_uniform, min: 0.5, max: 2}"), "5: .*must be whole"),
        (one("{values: [1, 2], probabilities: [1]}"), "5: .*needs 2 probabilities"),
        (one("{values: [1], probabilities: [1]}", "grid"), "5: .*a grid runs every value once"),
        (one("{min: 0.1, max: 1}", "grid"), "5: x is uniform, but a grid needs a list"),
        (GRID + "run_cap: 0", "5: run_cap is 0"),
        (GRID + "command: python train.py", "5: command must be a list"),
        (GRID + "early_terminate: {type: hyperband, max_iter: 9}", "5: early_terminate needs min_iter"),
    ],
)
def test_mistakes(folder, text, message):
    with pytest.raises(SpecError, match=f"^wandb.yaml:{message}"):
        convert(str(folder.write("wandb.yaml", text)))


def test_the_command(folder):
    done = folder.sweep("import", "wandb", "-", stdin=GRID + "count: 3")
    assert "<stdin>:5: count is left out" in done.err
    assert "# count is left out" in done.out
    plan = folder.sweep("plan", "-", "--json", stdin=done.out)
    assert [trial["params"] for trial in plan.trials] == [{"params.x": 1}, {"params.x": 2}]
    assert "train.py" in plan.json["warnings"][0]
    refused = folder.sweep("import", "wandb", "-", stdin=one("{min: 1}") + "  y: 2", status=2)
    assert (refused.out, [line[:10] for line in refused.err.splitlines()]) == ("", ["<stdin>:5:", "<stdin>:6:"])


@pytest.mark.parametrize(
    ("name", "total", "key", "form"),
    [
        ("allennlp-bayes.yaml", 20, "trainer.optimizer.lr", {"loguniform": [exp(-11.51), exp(-5.23)]}),
        ("benchmarl-bayes.yaml", 20, "experiment.lr", {"uniform": [0.000025, 0.003]}),
        ("dm-math-grid.yaml", 60, "sweep_id_for_grid_search", [1, 2, 3, 4, 5]),
        ("local-hyperband-grid.yaml", 27, "direction", [-1, 0.1, 1]),
        ("nested-grid.yaml", 8, "optimizer.nadam.beta", [0.9, 0.95]),
        ("platalea-grid.yaml", 3, "cyclic_lr_max", [0.001, 0.005, 0.0005]),
        ("polyp-bayes.yaml", 50, "training.optimizer.lr", {"loguniform": [0.0001, 0.01]}),
        ("sheaf-random.yml", 20, "sheaf_decay", {"loguniform": [exp(-11), exp(-6.8)]}),
        ("udtube-random.yaml", 20, "model.encoder_optimizer.init_args.lr", {"loguniform": [1e-6, 0.001]}),
        ("vibe-bayes.yaml", 20, "pred_layers", {"int": [1, 5]}),
        ("yaib-grid.yml", 72, "use_pretrained_imputation", ["None"]),
        ("yoyodyne-bayes.yaml", 20, "data.batch_size", {"int": [16, 512], "step": 16}),
    ],
)
def test_published_files(real_data, folder, name, total, key, form):
    file = real_data / "cases" / "wandb" / name
    spec = load(folder.write("spec.yaml", convert(str(file)).text))
    assert (spec.total, forms(spec.document.space)[f"params.{key}"]) == (total, form)
    assert list(given(spec)[0]) == sorted(yaml.safe_load(file.read_bytes())["parameters"])
