"""Values that all give identical curves are tied, and none of them wins."""

import pytest

from orchestrator.outcomes import tied_axes
from orchestrator.reporting import html, summary
from tests.results.ledgers import function_spec, write

SCRIPT = {"recipe": "script", "function": None, "command": "python train.py"}


def sweep(folder, train, space, **keys):
    return write(function_spec(folder, space=space, **keys), train)


def test_a_boolean_that_the_script_misreads(tmp_path):
    space = {"params.amp": [True, False], "params.x": [1, 2]}
    results = sweep(tmp_path, lambda params, seed: [9, params["x"]], space, **SCRIPT)
    assert results["tied_axes"] == {"params.amp": [True, False]}
    assert results["ties"] == [results["trials"][1]["id"]]
    (warning,) = results["warnings"]
    assert "params.amp" in warning and "type=bool" in warning
    text = summary.full(results.outcome)
    assert "params.amp=(tied)" in text and "The runner-up, params.x=2, is behind by 1." in text
    verdict = "The values of params.amp are tied, with identical curves: true, false."
    assert verdict in text and verdict in html.notebook(results.outcome) and "is shared with" not in text


GRID = {"params.a": [1, 2, 3], "params.b": [1, 2]}
SEARCH = {"params.a": {"uniform": [0, 1]}, "params.b": {"uniform": [0, 1]}}
VARIANTS = {"size": {"grid": {"small": {"params.w": 1}, "large": {"params.w": 2}}}, "params.b": [1, 2]}


@pytest.mark.parametrize(
    ("space", "keys", "train", "tied"),
    [
        (GRID, {}, lambda p, seed: 1, ["params.a", "params.b"]),
        (GRID, {}, lambda p, seed: (p["a"] - 2) ** 2 + p["b"], []),
        (GRID, {}, lambda p, seed: [p["a"] + 9, p["b"]], []),
        (GRID, {}, lambda p, seed: p["b"] if p["b"] == 1 else p["a"] + 1, []),
        (GRID, {}, lambda p, seed: ([7], "pruned", None) if p["a"] == 3 else [9, p["b"]], []),
        (GRID, {"seeds": 2}, lambda p, seed: p["b"] + seed, ["params.a"]),
        (SEARCH, {}, lambda p, seed: 1, ["params.a", "params.b"]),
        (SEARCH, {}, lambda p, seed: p["a"], []),
        (SEARCH | {"params.c": [1, 2]}, {}, lambda p, seed: p["c"], ["params.a", "params.b"]),
        (VARIANTS, {}, lambda p, seed: p["b"], ["size"]),
        ({"seed": [1, 2], "params.b": [1, 2]}, {}, lambda p, seed: p["b"], ["seed"]),
    ],
)
def test_which_axes_are_tied(tmp_path, space, keys, train, tied):
    results = sweep(tmp_path, train, space, **keys)
    assert list(results.to_json().get("tied_axes", ())) == tied
    assert [warning.split()[4] for warning in results["warnings"] if "no effect" in warning] == tied
    assert summary.full(results.outcome).count("are tied") == len(tied)


def test_tuned_cells_that_are_tied_have_no_leader(tmp_path):
    space = {"params.c": ["a", "b"], "params.x": {"choice": [1, 2, 3]}}
    text = summary.full(sweep(tmp_path, lambda params, seed: params["x"], space).outcome)
    assert "params.c are tied" in text and "leads" not in text and "ranks before" not in text


def test_each_trial_is_compared_once_for_an_axis(tmp_path, monkeypatch):
    results = sweep(tmp_path, lambda params, seed: 1, {"params.a": {"range": [1, 200]}})
    calls = []
    monkeypatch.setattr(tied_axes, "have_identical_curves", lambda *arguments: calls.append(1) or True)
    assert len(results.outcome.tied_axes["params.a"]) == 200 and len(calls) < 200
