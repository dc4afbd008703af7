"""The headline, the differences from a baseline and the tables to paste, from sweeps that the real planner runs."""

import json
import math
import random
import statistics
from html import escape

import pytest
from markdown_it import MarkdownIt
from scipy import stats

from benchmarks import answers
from orchestrator.analysis.baseline import cell_results
from orchestrator.analysis.held_out import held_out
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import Table
from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring import intervals
from orchestrator.core.scoring.pairs import CLAIM_ERROR_RATE, PairedComparisons
from orchestrator.reporting import markup, summary
from tests.results.ledgers import HOSTILE
from tests.support.in_process import sweep
from tests.support.simulation import Simulation

COMPARISON = {
    "space": {"params.data": ["easy", HOSTILE], "params.method": ["full", "lora", "twin"]},
    "blocks": ["params.data"],
    "baseline": {"params.method": "full"},
    "seeds": {"count": 4, "top": 1},
}


def noise(params, scale=0.01):
    return random.Random(str(sorted(params.items()))).gauss(0, scale)


def run(folder, loss, spec, **options):
    return Simulation(folder, lambda params, *_: loss(params), steps=1).run(spec, **options)


def method_loss(params):
    """LoRA is better by 0.2. A seed's own effect is far larger, so only pairs can show that."""
    return (1 if params["data"] == "easy" else 50) - 0.2 * (params["method"] == "lora") + params["seed"] + noise(params)


def test_a_selecting_score_is_called_that_with_the_key_that_gives_better(tmp_path):
    results = run(tmp_path, lambda params: params["x"], {"space": {"params.x": [1, 2]}})
    answer = results.answer
    assert (answer["trial"], answer["selected_on"], answer["estimate"]) == (results.best, 1, None)
    assert (answer["ties"], answer["lead"], answer["stopped"]) == ([], None, "trials")
    assert "the score that selected it" in answer["text"] and "`seeds: auto`" in answer["text"]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_estimate_leaves_out_the_luck_that_chose_the_winner(tmp_path, sign):
    losses = {1: [-10, 2.0, 2.2, 1.8], 2: [3, 3.1, 3, 3]}
    spec = {"space": {"params.x": [1, 2]}, "seeds": {"count": 4, "top": 1}}
    spec["objective"] = {"minimize" if sign == 1 else "maximize": "loss"}
    answer = run(tmp_path, lambda params: sign * losses[params["x"]][params["seed"]], spec).answer
    assert answer["selected_on"] == pytest.approx(-sign)
    assert (answer["estimate"]["value"], answer["estimate"]["from"]) == (pytest.approx(2 * sign), "seeds")
    low, high = answer["estimate"]["interval"]
    assert low < 2 * sign < high


@pytest.mark.parametrize(("repeats", "winner"), [([2.5, 0.5], 1), ([9, 9.1], 2)])
def test_a_configuration_outside_the_top_wins_only_by_more_than_the_noise(tmp_path, repeats, winner):
    losses = {1: [0, *repeats], 2: [0.1]}
    spec = {"space": {"params.x": [1, 2]}, "seeds": {"count": 3, "top": 1}, "checkpoints.keep": 1}
    best = run(tmp_path, lambda params: losses[params["x"]][params["seed"]], spec).trials[0]
    assert best["params"] == {"params.x": winner} and best["checkpoint"]


def test_each_replicate_is_scored_on_the_choice_of_the_others():
    contenders = {"late": {0: 5, 1: 1, 2: 0, 3: 2}, "early": {0: 0, 1: 9, 2: 9, 3: 9}}
    assert held_out(contenders, first_has_chosen=True).losses == {1: 9, 2: 0, 3: 2}
    assert held_out(contenders, first_has_chosen=False).losses == {0: 5, 1: 9, 2: 0, 3: 2}


def test_two_configurations_get_the_paired_t_interval():
    first, second = [1.0, 5.2, 9.1, 3.3], [1.5, 5.5, 9.8, 3.7]
    rows = [dict(enumerate(first)), dict(enumerate(second))]
    gap = PairedComparisons(rows, 1, Replicates(seeds=(0, 1, 2, 3))).gap(rows[1], rows[0])
    assert gap == pytest.approx(stats.ttest_rel(second, first).confidence_interval(1 - CLAIM_ERROR_RATE))


def test_folds_widen_an_interval_by_nadeau_and_bengios_correction():
    values = [0.8, 0.82, 0.79, 0.85, 0.81]
    expected = stats.t.ppf(0.975, 4) * statistics.stdev(values) * math.sqrt(1 / 5 + 1 / 4)
    assert intervals.interval(values, folds=5).half_width == pytest.approx(expected)


def test_folds_with_equal_scores_all_count(tmp_path):
    results = run(tmp_path, lambda params: params["x"], {"space": {"params.x": [1, 2]}, "folds": 3})
    assert [group["runs"] for group in results.groups] == [3, 3]
    assert sorted(trial["fold"] for trial in results.trials[:3]) == [0, 1, 2]
    assert (results.answer["estimate"]["from"], results.answer["estimate"]["interval"]) == ("folds", [1, 1])
    assert not results.warnings


def test_ties_are_named_and_a_clear_loser_is_not(tmp_path):
    spec = {"space": {"params.x": [0, 0.0001, 5]}, "seeds": 4}
    results = run(tmp_path, lambda params: params["x"] + noise(params), spec)
    assert (results.answer["ties"], results.answer["lead"]) == ([results.groups[1]["trials"][0]], None)
    assert "It is tied with 1 other" in results.answer["text"]


def test_a_race_spends_its_seeds_on_the_close_contenders(tmp_path):
    spec = {"space": {"params.x": [0, 0.002, 3, 4, 5, 6]}, "seeds": "auto", "search.tolerance": 1e-6}
    simulation = Simulation(tmp_path, lambda params, *_: params["x"] + noise(params), steps=1)
    results = simulation.run(spec, slots=3)
    runs = {group["params"]["params.x"]: group["runs"] for group in results.groups}
    assert runs == {0: 10, 0.002: 10, 3: 3, 4: 1, 5: 1, 6: 1}
    assert simulation.run(spec).trials == results.trials and len(simulation.evaluated) == 26
    tolerant = run(tmp_path / "other", lambda params: params["x"] + noise(params), spec | {"search.tolerance": 0.5})
    assert [group["runs"] for group in tolerant.groups] == [3, 3, 3, 1, 1, 1]


def test_a_race_over_blocks_ends_alike_after_a_kill_anywhere(tmp_path):
    spec = COMPARISON | {"seeds": {"most": 4}}
    whole = Simulation(tmp_path / "whole", lambda params, *_: method_loss(params), steps=1)
    expected = whole.run(spec)
    for records in range(5, whole.coordinator.journal.count, 17):
        killed = Simulation(tmp_path / str(records), whole.curve, steps=1)
        killed.run(spec, slots=2, kill_after=records)
        results = killed.run(spec, slots=2)
        assert (results.cells, results.blocks) == (expected.cells, expected.blocks)


def test_each_cell_is_compared_by_pairs_with_the_baseline_of_its_block(tmp_path):
    results = run(tmp_path, method_loss, COMPARISON | {"checkpoints.keep": 1})
    assert [group["runs"] for group in results.groups] == [4] * 6
    kept = {trial["id"] for trial in results.trials if trial["checkpoint"]}
    assert kept == {cell["trial"] for cell in results.cells}
    for cell in results.cells:
        method = cell["params"]["params.method"]
        assert cell["baseline"] == (method == "full") == (cell["difference"] is None)
        if method != "full":
            low, high = cell["difference"]["interval"]
            assert low < (-0.2 if method == "lora" else 0) < high < low + 0.15
    assert results.methods[0] == {"params": {"params.method": "lora"}, "mean_rank": 1, "wins": 2}
    assert "beyond the noise in 2 of them" in results.answer["text"]


def test_a_baseline_may_be_one_configuration_outside_the_search(tmp_path):
    spec = {"space": {"params.x": {"uniform": [0, 1]}}, "search.trials": 4, "baseline": {"params.x": 2}}
    results = run(tmp_path, lambda params: params["x"] + noise(params), spec | {"seeds": {"count": 4, "top": 1}})
    tuned, baseline = results.cells
    assert (baseline["params"], baseline["baseline"]) == ({"params.x": 2}, True)
    assert tuned["difference"]["value"] == pytest.approx(tuned["score"] - baseline["score"])
    assert tuned["difference"]["interval"][1] < 0


@pytest.mark.parametrize("scheduler", ["asha", "median", "auto"])
def test_a_harder_block_is_not_pruned_against_an_easier_one(tmp_path, scheduler):
    spec = {"space": {"params.level": [0, 100], "params.x": [5, 4, 3, 2, 1, 0]}, "blocks": ["params.level"]}
    simulation = Simulation(tmp_path, lambda params, step, _: params["level"] + params["x"] + 1 / step)
    results = simulation.run(spec | {"scheduler": scheduler})
    winners = {trial["id"]: trial for trial in results.trials}
    for block in results.blocks:
        winner = winners[block["trial"]]
        assert (winner["params"]["params.x"], winner["state"], bool(winner["checkpoint"])) == (0, "completed", True)
    assert list(results.to_dataframe()["rank"]) == [1, 2, 3, 4, 5, 6] * 2


def constrained(most):
    return {"objective": {"minimize": "loss", "constraints": {"latency": {"max": most}}}}


def with_latency(params):
    return {"loss": -params["x"], "latency": params["x"]}


def test_a_trial_that_breaks_a_constraint_cannot_win_and_the_sampler_learns_that(tmp_path):
    spec = {"space": {"params.x": {"uniform": [0, 1]}}, "search.trials": 40} | constrained(0.3)
    results = run(tmp_path, with_latency, spec)
    assert 0.28 < results.trials[0]["params"]["params.x"] <= 0.3 and results.trials[0]["checkpoint"]
    latest = [record.params["params.x"] for record in results.outcome.history.trials.values()][20:]
    assert statistics.median(latest) < 0.4
    assert all(trial["feasible"] == (trial["params"]["params.x"] <= 0.3) for trial in results.trials)


def test_where_no_trial_meets_the_constraints_the_nearest_is_shown(tmp_path):
    results = run(tmp_path, with_latency, {"space": {"params.x": [3, 2, 4]}} | constrained(1))
    assert (results.best, results.answer["nearest"]) == (None, results.trials[0]["id"])
    text = sweep("results", tmp_path / "sim", status=1).out
    assert "(params.x=2), where latency is 2 and must be at most 1" in text


def test_a_baseline_that_breaks_a_constraint_is_still_compared_with(tmp_path):
    spec = {"space": {"params.x": [1, 5]}, "baseline": {"params.x": 5}, "seeds": {"count": 3, "top": 1}}
    results = run(tmp_path, lambda p: {"loss": noise(p) - p["x"], "latency": p["x"]}, spec | constrained(2))
    small, large = results.cells
    assert (small["trial"], large["trial"], [group["runs"] for group in results.groups]) == (results.best, None, [3, 3])
    assert large["score"] == pytest.approx(statistics.fmean(trial["score"] for trial in results.trials[3:]))
    assert small["difference"]["interval"][0] < 4 < small["difference"]["interval"][1]
    assert results.answer["ties"] == []


def test_the_headline_and_the_table_of_differences_agree():
    sweeps = answers.Sweeps(3, {"seeds": {"count": 3, "top": 2}} | answers.BASELINE)
    for seed in range(30):
        analysis = sweeps.run(answers.World(seed, rivals=3, spread=5, noise="normal"))
        leading, *others = cell_results(analysis)
        for result in others:
            if leading.is_baseline or result.is_baseline:
                assert (result.difference or leading.difference).is_clear != analysis.is_tied(result.cell.best)


def test_a_misspelt_constraint_or_baseline_stops_the_sweep_early(tmp_path):
    spec = {"space": {"params.x": list(range(20)), "params.method": ["full"]}} | constrained(1)
    simulation = Simulation(tmp_path, lambda params, *_: {"loss": 1, "latence": 1}, steps=1)
    assert len(simulation.run(spec).trials) < 10
    assert "no trial has given latency" in simulation.coordinator.failure
    with pytest.raises(SpecError, match="Did you mean full"):
        simulation.run(spec | {"baseline": {"params.method": "ful"}})


def test_every_view_gives_the_same_answer(tmp_path):
    results = run(tmp_path, method_loss, COMPARISON | {"description": HOSTILE})
    page = results.report(tmp_path / "report.html").read_text()
    assert HOSTILE not in page and escape(HOSTILE) in page
    assert json.loads(sweep("results", tmp_path / "sim", "--json").out)["answer"] == results.answer
    assert json.loads(sweep("list", tmp_path, "--json").out)["sweeps"][0]["description"] == HOSTILE
    terminal = summary.full(results.outcome)
    for block in results.blocks:
        for sentence in block["text"].split(". "):
            assert sentence in results.answer["text"] and sentence in terminal
            assert escape(sentence) in page and escape(sentence) in results._repr_html_()


def rendered_cells(markdown):
    """Return the text that a reader of the rendered table sees. Anything but plain text fails."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    pieces = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in pieces for child in children} == {"text"}
    return ["".join(child.content for child in children) for children in pieces]


def test_the_table_to_paste_has_a_row_for_each_cell(tmp_path):
    results = run(tmp_path, lambda params: {"loss": method_loss(params), "size": 7}, COMPARISON)
    markdown = sweep("results", tmp_path / "sim", "--format", "markdown", "--columns", "size, loss").out
    cells = rendered_cells(markdown)
    assert cells[:5] == ["data", "method", "size", "loss", "loss against the baseline"]
    assert cells.count(HOSTILE) == cells.count("easy") == 3 and cells.count("7.000") == 6
    assert any(cell.startswith(f"{results.cells[0]['score']:#.4g} ± ") for cell in cells)
    assert "mean rank" in cells
    assert "Did you mean size" in sweep("results", tmp_path / "sim", "--format=latex", "--columns=sise", status=2).err
    assert "--format" in sweep("results", tmp_path / "sim", "--columns=size", status=2).err


def test_any_text_stays_text_in_markdown():
    draws = random.Random(0)
    alphabet = "a1 _*`[]()<>|\\~&#!:$@-;"
    texts = ["".join(draws.choices(alphabet, k=8)).strip() or "a" for _ in range(500)] + ["&amp;", "val_loss"]
    markdown = markup.markdown(Table(title="Title", header=["x"], rows=[[text] for text in texts], total=len(texts)))
    assert rendered_cells(markdown) == ["x", *texts, "Title"]
    assert "val_loss" in markdown


def test_any_text_stays_text_in_latex():
    table = Table(title="a\n\\b", header=["50% & $"], rows=[["[x]_1 \\input{a} --f ^~#"]], total=1)
    lines = markup.latex(table).splitlines()
    assert lines[0] == r"% a\textbackslash{}n\textbackslash{}b"
    assert lines[3] == r"50\% \& \$ \\"
    assert lines[5] == r"{[}x{]}\_1 \textbackslash{}input\{a\} -{}-f \textasciicircum{}\textasciitilde{}\# \\"


@pytest.mark.parametrize("design", ["seeds: 3", "seeds: auto", "folds: 5"])
def test_where_nothing_differs_few_sweeps_claim_a_win_and_the_interval_holds(design):
    keys = answers.DESIGNS[design]
    assert answers.share(answers.claims_a_win, 100, rivals=2, keys=keys, spread=0, noise="skewed") <= 0.05
    assert answers.share(answers.holds_the_truth, 40, rivals=6, keys=keys, spread=1, noise="skewed") >= 0.93


def test_a_race_is_about_as_right_as_ten_seeds_for_far_fewer_runs():
    race = answers.race(sweeps=30, rivals=10, spread=2, noise="normal")
    assert race.share_of_runs <= 0.4 and race.right >= race.right_with_ten - 0.05
