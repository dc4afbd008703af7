import csv
import io
import math
import shlex
import subprocess
import sys

import pytest
from scipy import stats

import orchestrator
from orchestrator.analysis.failures import failure_groups
from orchestrator.analysis.importance import importance
from orchestrator.analysis.range_advice import edges
from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.analysis.time_use import time_use
from orchestrator.reporting import summary, tables, tabular
from tests.results import ledgers
from tests.results.ledgers import HOSTILE, function_spec
from tests.support import samples


def made(folder, train, **keys):
    return ledgers.write(function_spec(folder, **keys), train)


def test_cells_are_compared_at_their_own_best_settings(tmp_path):
    """`sharp` is the worse on average and the better at its best."""
    space = {"params.kind": ["flat", "sharp"], "params.x": {"uniform": [0, 1]}}

    def train(params, seed):
        return 1.0 + params["x"] / 100 if params["kind"] == "flat" else 50 * (params["x"] - 0.5) ** 2

    results = made(tmp_path, train, space=space)
    cells = Analysis(results.outcome).cells
    assert [cell.fixed for cell in cells] == [{"params.kind": "sharp"}, {"params.kind": "flat"}]
    assert [len(cell.configurations) for cell in cells] == [20, 20]
    tried = [trial["params"]["params.x"] for trial in results.trials if trial["params"]["params.kind"] == "flat"]
    assert cells[1].tuned == {"params.x": min(tried)}
    assert "params.kind=sharp leads params.kind=flat by" in summary.full(results.outcome)


def test_a_grid_inside_a_variant_makes_cells(tmp_path):
    search = {"params.lr": {"loguniform": [0.1, 1]}}
    variants = {"full": {**search, "params.rank": 0}, "lora": {**search, "params.rank": [8, 32]}}
    results = made(tmp_path, lambda p, _: p["lr"] + p["rank"], space={"method": {"grid": variants}})
    assert [cell.fixed for cell in Analysis(results.outcome).cells] == [
        {"method": "full"},
        {"method": "lora", "params.rank": 8},
        {"method": "lora", "params.rank": 32},
    ]


@pytest.mark.parametrize("goal", ["minimize", "maximize"])
@pytest.mark.parametrize(("gap", "apart"), [(0.01, False), (5, True)])
def test_it_says_whether_the_leaders_can_be_told_apart(tmp_path, goal, gap, apart):
    keys = {"space": {"params.x": [0, 1]}, "seeds": 3, "objective": {goal: "loss"}}
    text = summary.full(made(tmp_path, lambda p, seed: gap * p["x"] + (seed + p["x"]) % 3 / 10, **keys).outcome)
    assert ("cannot be told apart" in text) != apart
    assert ("is ahead of the runner-up" in text) == apart
    assert f"± {stats.t.ppf(0.975, 2) * 0.1 / math.sqrt(3):.3g}" in text


def test_the_pareto_front_lists_what_nothing_beats(tmp_path):
    points = {"a": (1, 9), "b": (5, 5), "c": (6, 6), "d": (9, 1)}
    keys = {"space": {"params.n": list(points)}, "objective": [{"minimize": "loss"}, {"minimize": "time"}]}
    results = made(tmp_path, lambda p, _: dict(zip(("loss", "time"), points[p["n"]], strict=True)), **keys)
    assert [row[1:] for row in tables.pareto(Analysis(results.outcome), 20).rows] == [
        ["1", "9", "a"],
        ["5", "5", "b"],
        ["9", "1", "d"],
    ]
    assert list(results.to_dataframe().query("not pareto")["params.n"]) == ["c"]


def test_failures_are_grouped_by_cause_and_compute_is_summed(tmp_path):
    def train(params, seed):
        if params["batch"] == 64:
            return [], "failed", f"Traceback\nMemoryError: asked for {params['x']} GiB"
        return ([math.nan], "diverged", "loss was nan at step 1.") if params["x"] == 3 else [2.0, 1.0]

    space = {"params.batch": [8, 64], "params.x": [1, 2, 3]}
    analysis = Analysis(made(tmp_path, train, space=space, resources={"workers": 2}).outcome)
    assert [(x.state, len(x.trials), x.common) for x in failure_groups(analysis)] == [
        ("failed", 3, {"params.batch": 64}),
        ("diverged", 1, {"params.x": 3}),
    ]
    used = time_use(analysis.outcome)
    assert (used.trial_seconds, used.worker_seconds) == (8, {"cpu": 16})
    assert used.wall_seconds == 2


@pytest.mark.parametrize(
    ("axis", "sign", "wider"),
    [
        ({"loguniform": [1e-5, 1e-3]}, -1, [1e-5, 1e-2]),
        ({"loguniform": [1e-5, 1e-3]}, 1, [1e-6, 1e-3]),
        ({"uniform": [0.5, 0.9]}, -1, [0.5, 0.95]),
        ({"uniform": [0.3, 0.9], "step": 0.1}, 1, [0.2, 0.9]),
        ({"int": [2, 6]}, -1, [2, 10]),
        ({"int": [2, 6]}, 1, [1, 6]),
        ({"choice": [16, 32, 64]}, -1, [16, 32, 64, 128]),
        ([0.001, 0.01, 0.1], 1, [0.0001, 0.001, 0.01, 0.1]),
        ([2, 4, 6], -1, [2, 4, 6, 8]),
    ],
)
def test_the_override_widens_the_range_and_keeps_every_trial(tmp_path, axis, sign, wider):
    spec = function_spec(tmp_path, space={"params.x": axis}, search={"trials": 40})
    results = ledgers.write(spec, lambda p, _: sign * p["x"])
    (edge,) = edges(Analysis(results.outcome))
    assert edge.wider == pytest.approx(wider)
    plan = orchestrator.plan(spec, shlex.split(edge.arguments))
    assert plan.done == len(results.trials) < plan.total


def test_an_axis_in_a_variant_is_widened_without_touching_the_others(tmp_path):
    variants = {"it's $(here)": {"params.x": [1, 2, 4]}, "other": {"params.x": 0, "params.text": "1e-5\n`x`"}}
    spec = function_spec(tmp_path, space={"method": {"grid": variants}})
    (edge,) = edges(Analysis(ledgers.write(spec, lambda p, _: -p["x"]).outcome))
    through_shell = subprocess.run(["sh", "-c", f"printf %s {edge.arguments}"], capture_output=True, text=True).stdout
    plan = orchestrator.plan(spec, [through_shell])
    assert (plan.done, plan.total) == (4, 5)


@pytest.mark.parametrize(
    ("axis", "train"),
    [
        ({"uniform": [1, 3]}, lambda p, _: abs(p["x"] - 2)),
        ([1, 2, 3], lambda p, _: 1.0),
        ([1, 2, 3], lambda p, _: p["x"]),
        ([0.0, 0.1, 0.2], lambda p, _: p["x"]),
        (["a", "b", "c"], lambda p, _: ord(p["x"])),
    ],
    ids=["inside", "flat", "one is the least count", "zero is off", "text"],
)
def test_no_widening_is_offered_where_it_would_not_help(tmp_path, axis, train):
    assert list(edges(Analysis(made(tmp_path, train, space={"params.x": axis}).outcome))) == []


def test_a_winner_at_the_edge_of_a_recommended_search_gets_a_wider_range(tmp_path):
    spec = {**samples.gpt(tmp_path), "name": "gpt", "store": str(tmp_path), "model": {"width": 100, "heads": 1}}
    spec |= {"space": {"optimizer.lr": {"search": "recommended"}}, "search.start": [{"optimizer.lr": 0.3}]}
    results = ledgers.write(spec, lambda p, _: {"eval/loss": -p["optimizer.lr"]})
    (edge,) = edges(Analysis(results.outcome))
    assert edge.overrides[0] == "space.optimizer.lr={loguniform: [0.00033, 0.65]}"


def test_a_recipes_own_bounds_are_respected(tmp_path):
    space = {"model.dropout": {"uniform": [0, 0.5]}, "optimizer.lr": {"loguniform": [1e-4, 1e-2]}}
    spec = {**samples.gpt(tmp_path), "name": "gpt", "store": str(tmp_path), "space": space}
    spec["search"] = {"start": [{"model.dropout": 0, "optimizer.lr": 1e-2}]}
    results = ledgers.write(spec, lambda p, _: {"eval/loss": p["model.dropout"] - p["optimizer.lr"]})
    assert [edge.axis.key for edge in edges(Analysis(results.outcome))] == ["optimizer.lr"]


def test_importance_finds_the_axis_that_matters(tmp_path):
    space = {"params.idle": {"uniform": [0, 1]}, "params.lr": {"loguniform": [1e-5, 1]}, "params.c": {"choice": [1, 2]}}
    results = made(tmp_path, lambda p, _: abs(math.log10(p["lr"]) + 3), space=space, search={"trials": 100})
    shares = importance(Analysis(results.outcome))
    assert shares["params.lr"] > 0.7
    assert sum(shares.values()) == pytest.approx(1)


def test_csv_keeps_formulas_as_text_and_numbers_as_numbers(folder):
    texts = ["=1+1", "+x", "-x", "@x", " =x", 'a,"b"\nc', "naïve", [1, 2]]
    keys = {"space": {"params.text": texts}, "objective": {"minimize": "=loss"}}
    results = made(folder.folder, lambda p, _: {"=loss": texts.index(p["text"]) - 1.5, "state": 7}, **keys)
    printed = folder.sweep("results", results.outcome.store.address, "--csv").out
    assert printed.startswith("\ufeff")
    rows = list(csv.DictReader(io.StringIO(printed[1:])))
    assert [row["params.text"] for row in rows] == [*("'" + text for text in texts[:5]), *texts[5:7], "[1, 2]"]
    assert (rows[0]["score"], rows[0]["'=loss"]) == ("-1.5", "-1.5")
    assert (rows[0]["id"], rows[0]["state"], rows[0]["metric:state"]) == (results.best, "completed", "7.0")
    assert "not both" in folder.sweep("results", results.outcome.store.address, "--csv", "--json", status=2).err


def test_a_spec_and_its_folder_give_the_same_text(tmp_path):
    spec = function_spec(tmp_path, space={"params.a": [1, 2], "params.x": {"uniform": [1, 2]}}, seeds=2)
    from_folder = ledgers.write(spec, lambda p, seed: p["a"] * p["x"] + seed)
    assert summary.full(orchestrator.results(spec).outcome) == summary.full(from_folder.outcome)


def test_a_sweep_without_trials_still_shows(tmp_path):
    results = orchestrator.results(function_spec(tmp_path))
    assert "No trial has a score" in summary.full(results.outcome)
    assert "No trial has a score" in results._repr_html_()
    assert results.to_dataframe().empty
    assert tabular.to_csv(results.outcome).startswith("rank,id,state,score")


def test_results_are_a_mapping_of_the_json_fields(tmp_path):
    results = made(tmp_path, lambda p, seed: p["x"] + seed, space={"params.x": [1, 2]}, seeds=2)
    assert "best" in results and "pareto" not in results
    fields = ["name", "best", "warnings", "compute", "disk", "trials", "groups", "answer", "cells", "git"]
    assert list(results) == list(results.keys()) == fields
    assert dict(results) == results.to_json() == {key: getattr(results, key) for key in results}


def test_notebook_views(tmp_path):
    results = ledgers.mixed(tmp_path, 50)
    frame = results.to_dataframe()
    assert list(frame["id"]) == [trial["id"] for trial in results["trials"]]
    assert frame["score"].dtype == frame["params.lr"].dtype == float
    assert HOSTILE in set(frame["params.note"])
    curve = results.curves().query("id == @results.best and metric == 'loss'")
    assert (len(curve), curve["value"].min()) == (9, frame["score"][0])
    page = results._repr_html_()
    assert results.best in page and "&lt;/script&gt;" in page
    assert "<script" not in page and "<img" not in page


def test_the_ranking_needs_no_heavy_library(tmp_path):
    address = ledgers.mixed(tmp_path, 10).outcome.store.address
    code = "import sys, orchestrator.cli; from orchestrator import api; from orchestrator.reporting import summary\n"
    code += "summary.full(api.results(sys.argv[1]).outcome); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code, address], capture_output=True, text=True, check=True).stdout
    assert not {"pandas", "plotly", "optuna", "scipy", "torch", "ray", "mlflow"} & set(loaded.split())


@pytest.mark.parametrize(
    ("key", "advised"),
    [
        ("params.epochs", False),
        ("params.model.n_layer", False),
        ("params.hiddenSize", False),
        ("params.n_estimators", False),
        ("params.passes", False),
        ("params.batch_size", True),
        ("params.warmup_steps", True),
        ("params.lr", True),
    ],
)
def test_advice_does_not_buy_a_score_with_size_or_length(tmp_path, key, advised):
    def train(params, seed):
        (value,) = params.values()
        return [1 / value] * (value if key == "params.passes" else 1)

    assert bool(list(edges(Analysis(made(tmp_path, train, space={key: [2, 4, 8]}).outcome)))) == advised
    smaller = made(tmp_path, lambda params, _: sum(params.values()), name="small", space={key: [2, 4, 8]})
    assert [edge.is_upper for edge in edges(Analysis(smaller.outcome))] == [False]


def test_advice_leaves_a_built_in_models_size_alone(tmp_path):
    (tmp_path / "text.txt").write_text("words")
    spec = {"name": "gpt", "recipe": "gpt", "data": {"train": str(tmp_path / "text.txt")}, "store": str(tmp_path)}
    space = {"model.depth": [1, 2, 3], "train.duration": [10, 20, 30], "optimizer.lr": [0.1, 0.2, 0.3]}
    results = ledgers.write({**spec, "space": space}, lambda params, _: {"eval/loss": -sum(params.values())})
    assert [edge.axis.key for edge in edges(Analysis(results.outcome))] == ["optimizer.lr"]


def test_importance_does_not_take_an_early_stop_for_a_bad_setting(tmp_path):
    """`depth` decides in the end. `x` hardly matters, but decides which trials are pruned before that shows."""

    def train(params, seed):
        losses = [3 + params["x"] / 100, 2 - params["depth"] / 2 + params["x"] / 100]
        return losses if params["x"] < 2 else (losses[:1], "pruned", None)

    for name, axis in (("grid", list(range(8))), ("search", {"int": [0, 7]})):
        results = made(tmp_path, train, name=name, space={"params.depth": [1, 2], "params.x": axis})
        assert importance(Analysis(results.outcome))["params.depth"] == pytest.approx(0.5 / (0.5 + 0.04))
