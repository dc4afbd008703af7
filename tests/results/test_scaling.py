"""Scaling laws, on tables and on sweeps."""

import csv
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestrator
from orchestrator.analysis.scaling.fit import Fit
from orchestrator.analysis.scaling.ladder import Ladder, Run, amount
from orchestrator.reporting import summary
from tests.results import ledgers
from tests.support import samples

SIZES, LENGTHS, RATES = [10**7, 3 * 10**7, 10**8, 3 * 10**8], [10**8, 10**9, 10**10], [0.0005 * 2**n for n in range(7)]


def loss(size, tokens):
    return 1.8 + 480 / size**0.35 + 2100 / tokens**0.37


def best_rate(size, tokens):
    return 0.2 * size**-0.5 * tokens**0.25


def train(params, seed):
    place = params["size"], params["tokens"]
    return loss(*place) * (1 + 0.004 * math.log(params["lr"] / best_rate(*place)) ** 2)


def ladder_spec(folder, **keys):
    space = {"params.size": SIZES, "params.tokens": LENGTHS, "params.lr": RATES}
    return ledgers.function_spec(folder, **{"space": space, **keys})


def table(folder, rows, header=("size", "tokens", "loss")):
    with open(folder / "runs.csv", "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return folder / "runs.csv"


def exact(sizes=SIZES, lengths=LENGTHS):
    return [(size, tokens, loss(size, tokens)) for size in sizes for tokens in lengths]


def read(path):
    with open(path) as file:
        return [{key: x if key == "corpus" else float(x) for key, x in row.items()} for row in csv.DictReader(file)]


def test_a_known_law_comes_back_with_its_best_size(folder):
    found = folder.sweep("fit", table(folder.folder, exact()), "--at", "1B,2e10", "--compute=1e20", "--json").json
    assert found["loss"] == pytest.approx({"E": 1.8, "A": 480, "B": 2100, "alpha": 0.35, "beta": 0.37}, rel=1e-4)
    assert found["held_out_error"] < 1e-6 and found["settings"] == {} and found["warnings"] == []
    low, high = found["at"]["interval"]
    assert low < found["at"]["loss"] == pytest.approx(loss(1e9, 2e10)) and found["at"]["loss"] < high
    size = found["compute"]["size"]
    assert min((size / 1.02, size, size * 1.02), key=lambda x: loss(x, 1e20 / 6 / x)) == size
    assert found["best_size"]["scale"] * 1e20 ** found["best_size"]["exponent"] == pytest.approx(size)


@settings(max_examples=4)
@given(st.lists(st.floats(0.97, 1.03), min_size=12, max_size=12), st.floats(0.3, 30))
def test_an_interval_includes_the_held_out_error(noise, reach):
    runs = [Run(n, d, x * factor, {}) for (n, d, x), factor in zip(exact(), noise, strict=True)]
    fit = Fit(Ladder("made", "loss", runs, [], ("size", "tokens")))
    at = fit.predict(SIZES[-1] * reach, 1e10)
    assert at["interval"][0] <= at["loss"] * (1 - fit.held_out_error) <= at["loss"] / (1 - fit.held_out_error)
    assert at["loss"] / (1 - fit.held_out_error) <= at["interval"][1]


def test_a_largest_size_that_leaves_the_law_shows_in_the_error(tmp_path):
    rows = [(n, d, x * (1.08 if n == SIZES[-1] else 1)) for n, d, x in exact()]
    found = orchestrator.fit(table(tmp_path, rows))
    assert (
        found["held_out_error"] == pytest.approx(1 - 1 / 1.08, rel=1e-3) and "misses that by 7.4%" in found.warnings[-1]
    )


def test_too_few_sizes_and_too_long_a_reach(tmp_path):
    with pytest.raises(orchestrator.SpecError, match="at 2 sizes"):
        orchestrator.fit(table(tmp_path, exact(SIZES[:2])))
    assert "only 3 sizes" in orchestrator.fit(table(tmp_path, exact(SIZES[:3]))).warnings[0]
    assert "100 times beyond" in orchestrator.fit(table(tmp_path, exact()), at=(3e10, 1e11)).warnings[0]
    with pytest.raises(orchestrator.SpecError, match="10,000 times beyond"):
        orchestrator.fit(table(tmp_path, exact()), at=(3e12, 1e11))


def test_one_length_for_each_size_says_nothing_of_other_lengths(tmp_path):
    path = table(tmp_path, [(n, 20 * n, loss(n, 20 * n)) for n in SIZES])
    found = orchestrator.fit(path, at=(1e9, 2e10))
    assert found["at"]["loss"] == pytest.approx(loss(1e9, 2e10), rel=1e-3) and found["best_size"] is None
    for question in ({"at": (1e9, 2e11)}, {"compute": 1e20}):
        with pytest.raises(orchestrator.SpecError, match="length"):
            orchestrator.fit(path, **question)


def test_a_table_as_people_keep_it(tmp_path):
    rows = [(f"{n // 10**6}M", f"{d:,}", str(x).replace(".", ","), "web") for n, d, x in exact()]
    rows += [("10M", "1B", "NaN", "web"), ("10M", "1B", "", "web"), ("10M", "1B", 1.0, "code")]
    path, keys = (
        table(tmp_path, rows, ("N", "D", "Final loss", "corpus")),
        {"size": "N", "tokens": "D", "score": "Final loss"},
    )
    found = orchestrator.fit(path, ["corpus=web"], **keys)
    assert found["loss"]["alpha"] == pytest.approx(0.35, rel=1e-4) and "2 rows without" in found.warnings[0]
    assert "rows differ in corpus" in orchestrator.fit(path, **keys).warnings[1]
    with pytest.raises(orchestrator.SpecError, match=r"no column size.*--size"):
        orchestrator.fit(path)
    with pytest.raises(orchestrator.SpecError, match=r"runs.csv:14: size is `large`"):
        orchestrator.fit(table(tmp_path, [*exact(), ("large", 1, 1)]))


def test_a_sweep_counts_each_size_at_its_own_best_settings(tmp_path):
    def with_early_luck(params, seed):
        return ([0.1], "pruned", None) if params["lr"] == RATES[0] else train(params, seed)

    results = ledgers.write(ladder_spec(tmp_path), with_early_luck)
    found = orchestrator.fit(results.outcome.store.address, at=(1e9, 2e10))
    assert found["at"]["loss"] == pytest.approx(loss(1e9, 2e10), rel=0.005)
    assert found["at"]["settings"]["params.lr"] == pytest.approx(best_rate(1e9, 2e10), rel=0.5)
    assert [cell["runs"] for cell in found["cells"]] == [len(RATES) - 1] * 12
    text = summary.full(results.outcome)
    assert "the law misses it by" in text and "The best params.lr = " in text and "moves by" in text


def test_other_keys_can_be_named(tmp_path):
    def reported(params, seed):
        return [{"accuracy": 0.5, "nll": loss(params["width"] ** 2, params["steps"]), "weights": params["width"] ** 2}]

    space = {"params.width": [100, 200, 400, 800], "params.steps": LENGTHS}
    address = ledgers.write(
        ledgers.function_spec(tmp_path, space=space, objective={"maximize": "accuracy"}), reported
    ).outcome.store.address
    assert orchestrator.fit(address, size="weights", tokens="steps", score="nll")["loss"]["alpha"] == pytest.approx(
        0.35, rel=1e-3
    )
    with pytest.raises(orchestrator.SpecError, match="--size"):
        orchestrator.fit(address)
    with pytest.raises(orchestrator.SpecError, match="minimized"):
        orchestrator.fit(address, size="weights", tokens="steps")


def test_whether_the_best_value_stays_put(tmp_path):
    def crossed(params, seed):
        best = 0.008 if params["form"] == "mup" else 0.008 * 32 / params["width"]
        return 2 + 1 / params["width"] + math.log2(params["lr"] / best) ** 2 / 50

    space = {"params.form": ["mup", "standard"], "params.width": [256, 32, 64], "params.lr": RATES}
    text = summary.full(ledgers.write(ledgers.function_spec(tmp_path, space=space), crossed).outcome)
    assert "width=32 to params.width=256, with params.form=mup, the best params.lr stays put at 0.008." in text
    assert "moves by 3 steps of its grid, between 0.001 and 0.008. The smallest's value costs the largest 9.0%." in text


def test_the_olmo_ladders_published_prediction(real_data):
    at = orchestrator.fit(real_data / "data/scaling/olmo_ladder.csv", at=(13_202_396_160, 5e12))["at"]
    assert at["loss"] == pytest.approx(2.3444, abs=0.005) and at["interval"][0] < 2.438 < at["interval"][1]


@pytest.mark.parametrize("corpus", ["c4_original", "rpj", "rw_original"])
def test_intervals_from_small_models_hold_larger_ones(real_data, tmp_path, corpus):
    rows = [
        (x["size"], x["tokens"], x["loss"])
        for x in read(real_data / "data/scaling/overtraining.csv")
        if x["corpus"] == corpus
    ]
    fit = orchestrator.fit(table(tmp_path, [row for row in rows if row[0] < 5e8]))
    larger = [row for row in rows if row[0] > 5e8]
    assert len(larger) == 3
    for size, tokens, true in larger:
        at = fit.predict(size, tokens)
        low, high = at["interval"]
        assert low < true < high and (size > 2e9 or 0.95 * at["loss"] <= low < high <= 1.05 * at["loss"])


def test_the_advice_for_a_size_that_was_held_out(real_data, tmp_path):
    rows = read(real_data / "data/scaling/step_law.csv")
    largest = max(row["size"] for row in rows)
    path = table(tmp_path, [x.values() for x in rows if x["size"] < largest], rows[0])
    fit = orchestrator.fit(path, tuned=["lr", "batch_size"])
    for tokens in {x["tokens"] for x in rows if x["size"] == largest}:
        cell, advice = (
            [x for x in rows if (x["size"], x["tokens"]) == (largest, tokens)],
            fit.predict(largest, tokens)["settings"],
        )
        chosen = min(cell, key=lambda row: sum(math.log(row[key] / value) ** 2 for key, value in advice.items()))
        low, high = fit.interval(largest, tokens)
        assert low < min(x["loss"] for x in cell) < high and chosen["loss"] <= 1.003 * min(x["loss"] for x in cell)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *((text, 1_300_000) for text in ("1.3M", "1,300,000", "1.300.000", "1\xa0300\xa0000", "1.3e6", "1300k tokens")),
        *(("1.300", 1.3), ("1,300.5", 1300.5), ("0,001", None), ("1,3M", None), ("0", None), ("1.2.3", None)),
    ],
)
def test_counts_as_people_write_them(text, number):
    assert amount(text) == number


@pytest.mark.parametrize(
    "sizes", [["7B", "125M"], {"grid": {"large": {"params.width": 64}, "small": {"params.width": 8}}}]
)
def test_sizes_in_words_are_ordered_too(tmp_path, sizes):
    def crossed(params, seed):
        large = params["size"] in ("7B", "large")
        return 2 - large + (params["lr"] != (0.001 if large else 0.004)) / 10

    results = ledgers.write(ledgers.function_spec(tmp_path, space={"params.size": sizes, "params.lr": RATES}), crossed)
    assert "costs the largest 10.0%" in summary.full(results.outcome)


def test_what_a_thin_table_cannot_tell(tmp_path):
    noise = random.Random(3)
    rows = [(n, d, loss(n, d) * noise.gauss(1, 0.02), 0.001) for n in SIZES for d in (20 * n, 40 * n)]
    found = orchestrator.fit(table(tmp_path, rows, ("size", "tokens", "loss", "lr")), tuned=["lr"])
    assert "Too few values of lr" in found.warnings[0] and "poorly known" in found.warnings[1]


def test_a_table_with_seeds_counts_their_mean(tmp_path):
    rows = [(n, d, x + luck, seed) for n, d, x in exact() for seed, luck in enumerate((-0.05, 0.05))]
    assert orchestrator.fit(table(tmp_path, rows, ("size", "tokens", "loss", "Seed")))["loss"]["E"] == pytest.approx(
        1.8
    )


def test_gpt_trials_that_reported_no_size_are_measured_by_their_keys(tmp_path):
    spec = samples.gpt(tmp_path) | {
        "name": "old",
        "store": str(tmp_path / "runs"),
        "space": {"model.width": [8, 16, 32]},
    }
    results = ledgers.write(spec, lambda params, seed: [{"eval/loss": 2 + 8 / params["model.width"]}])
    largest = orchestrator.fit(results.outcome.store.address)["cells"][-1]
    assert (largest["size"], largest["tokens"]) == (orchestrator.plan(spec)["parameters"], 6 * 7 * 16)
