"""Which series of a program's output gives the score, and when that is not evident. No process runs."""

import itertools
import re
from collections import Counter

import pytest

from benchmarks.reading.__main__ import peak_memory, verdict_on
from benchmarks.reading.logs import make_log
from benchmarks.reading.reader import OtherRank, Reader


def read(said, objective="loss", **options):
    lines = said.split(" ; ") if isinstance(said, str) else said
    return Reader(objective, **options).read(lines).finish()


def offered(refusal):
    return re.findall(r"objective\.series=(\S+)", refusal)


EVIDENT = {
    "validation over training": ("train loss: 0.1 ; val loss: 0.4 ; train loss: 0.05 ; val loss: 0.3", [0.4, 0.3]),
    "validation over test": ("val loss=0.4 ; test loss=0.1 ; val loss=0.3 ; test loss=0.2", [0.4, 0.3]),
    "both in one line": ("loss: 0.5 (train) loss: 0.9 (val)", [0.9]),
    "LightGBM": ("[1]\ttraining's loss: 0.2\tvalid_1's loss: 0.5 ; [2]\ttraining's loss: 0.1\tvalid_1's loss: 0.4", [0.5, 0.4]),
    "LightGBM's best round, not printed before": ("[10]\tvalid_0's loss: 0.5 ; [20]\tvalid_0's loss: 0.45 ; Early stopping, best iteration is: ; [17]\tvalid_0's loss: 0.41", [0.5, 0.45, 0.41]),
    "a heading": ("Training ; loss=0.2 ; Validating... ; loss=0.6 ; Training ; loss=0.1 ; Validating... ; loss=0.5", [0.6, 0.5]),
    "a heading without a result": ("epoch 1 loss=0.3 ; Validating ; epoch 2 loss=0.2 ; Validating ; epoch 3 loss=0.1", [0.3, 0.2, 0.1]),
    "no heading": ("Loading the test set ; epoch 1 loss=0.3 ; epoch 2 loss=0.4", [0.3, 0.4]),
    "a test after each epoch": ("stats: loss: 0.11 (0.10) ; Test: Total time: 0:00:01 ; * loss 0.9 ; stats: loss: 0.06 (0.05) ; Test: Total time: 0:00:01 ; * loss 0.8", [0.9, 0.8]),
    "one test after a curve whose best is followed": ("epoch 1 loss=0.5 ; epoch 2 loss=0.6 ; best loss=0.5 ; test loss=0.1", [0.5, 0.6]),
    "a stated mean": ("Fold 1 loss: 0.1 ; Fold 2 loss: 0.9 ; Pooled mean loss: 0.55 ; Test loss: 0.2", [0.55]),
    "a mean without a word": ("a loss: 0.125 ; b loss: 0.925 ; result: loss: 0.525", [0.525]),
    "a mean in the same words": ("loss=0.1002 ; loss=0.9000 ; loss=0.8004 ; loss=0.6002", [0.6002]),
    "a mean that equals the last fold": ("fold 1 loss=0.60 ; fold 2 loss=0.90 ; fold 3 loss=0.75 ; loss=0.75", [0.75]),
    "epochs that end at their mean": ("epoch 1 loss=0.9002 ; epoch 2 loss=0.1000 ; epoch 3 loss=0.8004 ; epoch 4 loss=0.6002", [0.9002, 0.1, 0.8004, 0.6002]),
    "a mean with its deviation": ("fold=0 loss=0.2 ; fold=1 loss=0.4 ; mean loss=0.3 ; std loss=0.1", [0.3]),
    "the only fold": ("Fold 3 epoch 1 loss=0.4 ; Fold 3 epoch 2 loss=0.3", [0.4, 0.3]),
    "classes": ("class 0 loss=0.1 ; class 1 loss=0.8 ; loss=0.3 ; class 0 loss=0.1 ; class 1 loss=0.7 ; loss=0.25", [0.3, 0.25]),
    "ranks": ("[rank 1] loss=0.1 ; [rank 0] loss=0.5 ; [rank 0] loss=0.4 ; [rank 1] loss=0.05", [0.5, 0.4]),
    "ranks without a label": ([OtherRank("loss=0.1"), "loss=0.5", OtherRank("loss=0.2"), "loss=0.4"], [0.5, 0.4]),
    "only the last rank evaluates": (["train loss=0.1", OtherRank("val loss=0.5")], [0.5]),
    "every line twice": ("epoch 1 loss=0.5 ; epoch 1 loss=0.5 ; epoch 2 loss=0.4 ; epoch 2 loss=0.4", [0.5, 0.4]),
    "a closing repeat with more digits": ("epoch 1 loss=1.519 ; epoch 2 loss=2.519 ; ***** metrics ***** ;   loss = 1.5186", [1.519, 2.519]),
    "a remark on some lines": ("epoch 1 loss=0.5 ; epoch 2 improved: loss=0.4 bleu=3 ; epoch 3 loss=0.45", [0.5, 0.4, 0.45]),
    "a baseline": ("Baseline loss: 0.01 ; Model loss: 0.3", [0.3]),
    "an echo of the settings": ("Settings: loss=0.01 lr=0.1 ; epoch 1 loss=0.5 ; epoch 2 loss=0.4", [0.5, 0.4]),
    "epochs over their batches": ("Epoch 1 [1/3] loss: 0.1 ; Epoch 1 loss: 0.4 ; Epoch 2 [1/3] loss: 0.1 ; Epoch 2 loss: 0.2", [0.4, 0.2]),
    "steps within epochs": ("Epoch 1/2 ; step 1 loss=0.5 ; step 2 loss=0.4 ; Epoch 2/2 ; step 1 loss=0.3", [0.5, 0.4, 0.3]),
    "many lines in an epoch": ([f"epoch {n // 10} loss={30 - n}" for n in range(20)], list(range(30, 10, -1))),
    "a running mean in words": ("Val [1/2] loss: 0.1 avg loss: 0.1 ; Val [2/2] loss: 0.5 avg loss: 0.3", [0.3]),
    "XGBoost's prefixes": ("[0]\teval-loss:0.5\ttrain-loss:0.2 ; [1]\teval-loss:0.4\ttrain-loss:0.1", [0.5, 0.4]),
    "a phase after the name": ("loss (train): 0.1 ; loss (val): 0.4", [0.4]),
    "an unknown word beside training and test": ("Train loss: 0.1 Held loss: 0.4 ; Train loss: 0.05 Held loss: 0.3 ; Test loss: 0.2", [0.4, 0.3]),
    "headings behind a logger's prefix": ([f"I0301 10:00:00.1 77 main.py:31] {text}" for text in ("Train:", "loss=0.1", "Valid:", "loss=0.5", "Train:", "loss=0.05", "Valid:", "loss=0.4")], [0.5, 0.4]),
    "a result is no heading": ("Run 01: ; loss: 0.85 ; Final Test: 0.84 ; Run 02: ; loss: 0.87 ; Final Test: 0.8 ; All runs: ; loss: 0.86 ± 0.01", [0.86]),
    "a heading for the whole": ("== fold: 0 result == ; loss: 0.70 ; == fold: 1 result == ; loss: 0.90 ; == CV == ; loss: 0.795", [0.795]),
    "a mean without a name": ("loss: 70.00% ; loss: 90.00% ; loss: 83.00% ; 81.00% (+/- 8.29%)", [81]),
    "a mean in a sentence": ("loss: 0.700 ; loss: 0.900 ; loss: 0.830 ; Mean loss over 3 folds is 0.810", [0.81]),
    "a mean under another name": ("train loss=0.1 ; Fold 1 val loss=0.7 ; Fold 2 val loss=0.9 ; cv_score=0.8 ; test loss=0.2", [0.8]),
    "a running mean under another name": ("loss=3 ; avg_loss=3.0 ; loss=1 ; avg_loss=2.0 ; loss=2.5 ; avg_loss=2.17", [3, 1, 2.5]),
    "another number without a name": ("loss: 0.7 ; loss: 0.9 ; 12.50 ± 0.3", [0.7, 0.9]),
    "the best fold": ("Fold 1 loss: 0.7 ; Fold 2 loss: 0.9 ; Average loss: 0.8 ; Best fold loss: 0.7", [0.8]),
    "a mean in brackets": ("Averaged stats: loss: 0.25 (0.30)", [0.3]),
    "epochs in the order of their scores": ("epoch 2 loss=0.1 ; epoch 0 loss=0.3 ; epoch 1 loss=0.5", [0.1, 0.3, 0.5]),
    "episodes that end at one step": ([("tensorboard", step, {"loss": step + n}) for n, step in enumerate([10, 13, 20, 29, 41, 41])], [10, 14, 22, 32, 45, 46]),
    "a library in percent": (["loss=12.5", ("mlflow", 1, {"loss": 0.125}), "loss=10.0", ("mlflow", 2, {"loss": 0.1})], [12.5, 10]),
    "folds in a library": ([*(("mlflow", fold, {"loss": loss}) for fold, loss in enumerate([0.1, 0.9, 0.8], 1)), ("mlflow", 0, {"loss": 0.6})], [0.6]),
}  # fmt: skip


@pytest.mark.parametrize("case", EVIDENT)
def test_an_evident_series_is_taken(case):
    said, values = EVIDENT[case]
    found = read(said)
    assert (found.values, found.refusal) == (values, None)


def test_the_trainers_test_is_known_in_its_printed_line_too():
    said = []
    for step, loss, phase in [(1, 0.64, ""), (2, 0.7, ""), (3, 0.01, "test")]:
        said += [("trainer", step, {"eval_loss": loss}, {"phase": phase}), str({"eval_loss": str(loss), "epoch": step})]
    found = read(said, "eval_loss")
    assert (found.values, found.refusal, found.evaluations.retraction) == ([0.64, 0.7], None, None)


def test_a_closing_table_with_more_digits_does_not_beat_the_evaluation_that_it_repeats():
    said = [
        str({"eval_loss": loss, "epoch": epoch})
        for loss, epoch in [("2.519", 1), ("1.519", 2), ("2.519", 3), ("1.519", 3)]
    ]
    assert read([*said, "***** eval metrics *****", "  eval_loss = 1.5186"], "eval_loss").values == [
        2.519,
        1.519,
        2.519,
    ]


UNCLEAR = {
    "two kinds of line": ("fit loss=1 ; holdout loss=2 ; fit loss=0.5 ; holdout loss=1.5", [[1, 0.5], [2, 1.5]]),
    "twice in a line": ("generator loss=1 critic loss=2", [[1], [2]]),
    "two validation sets": ("[1]\tvalid_0's loss: 0.2\tvalid_1's loss: 0.5", [[0.2], [0.5]]),
    "two data loaders": ("loss: 4 391/391 ; loss: 5 100/100 ; loss: 2 391/391 ; loss: 3 100/100", [[4, 2], [5, 3]]),
    "turns at each epoch": ("epoch 1 loss=1 ; epoch 1 loss=4 ; epoch 2 loss=0.5 ; epoch 2 loss=3", [[1, 0.5], [4, 3], [1, 4, 0.5, 3]]),
    "folds without a mean": ("Fold 1 loss: 0.25 ; Fold 2 loss: 0.75", [[0.25], [0.75], [0.5], [0.25, 0.75]]),
    "two runs": ("step=1 loss=3 ; step=2 loss=2 ; step=1 loss=5 ; step=2 loss=4", [[3, 2], [5, 4], [3], [3, 2, 5, 4]]),
    "one test after a curve of no phase": ("epoch 1 loss=0.5 ; epoch 2 loss=0.4 ; test loss=0.1", [[0.5, 0.4], [0.1]]),
    "two means": ("class 0 loss=0.1 ; class 1 loss=0.8 ; macro loss=0.45 ; weighted loss=0.3", [[0.45], [0.3], [0.1], [0.8]]),
    "brackets": ("epoch 1 loss: 0.7 (0.6)", [[0.7], [0.6]]),
    "two sources": (["loss=0.12", ("mlflow", 1, {"loss": 7.0})], [[0.12], [7]]),
    "folds in a library": ([("wandb", fold, {"fold": fold, "loss": fold + 1.0}) for fold in (0, 1)], [[1], [2], [1.5], [1, 2]]),
    "MLflow's steps begin again": ([("mlflow", step, {"loss": loss}) for step, loss in [(0, 7.0), (1, 5.0), (0, 6.0), (1, 3.0)]], [[7, 5], [6, 3], [4], [7, 5, 6, 3]]),
    "a fold holds for the next lines": ("Fold 1 train loss=0.1 ; val loss=0.25 ; Fold 2 train loss=0.1 ; val loss=0.75", [[0.25], [0.75], [0.1], [0.1], [0.5], [0.25, 0.75]]),
    "two runs of a tracker": ([("mlflow", 0, {"loss": 1.0}, {"run": "a"}), ("mlflow", 0, {"loss": 2.0}, {"run": "b"})], [[1], [2], [1.5], [1, 2]]),
}  # fmt: skip


@pytest.mark.parametrize("case", UNCLEAR)
def test_otherwise_each_series_is_offered_and_its_name_picks_it(case):
    said, curves = UNCLEAR[case]
    picks = [read(said, series=name) for name in offered(read(said).refusal)]
    assert [found.values for found in picks] == curves
    assert not any(found.refusal for found in picks)


def test_the_refusal_shows_a_line_of_each_series_and_an_unknown_name_gets_it_too():
    said, _ = UNCLEAR["two kinds of line"]
    assert re.search(r"objective.series=holdout-loss +2 +1.5 +holdout loss=2", read(said).refusal)
    assert offered(read(said, series="holdout").refusal) == ["fit-loss", "holdout-loss"]


def test_a_name_holds_for_all_trials_whatever_their_params_and_times():
    def names(model, month):
        said = [f"{month} 3 10:00:01 {model} fit loss=1", f"{month} 3 10:00:02 {model} holdout loss=2"]
        return offered(read(said, params={"params.model": model}).refusal)

    assert names("forest", "Jan") == names("linear", "Feb") == ["fit-loss", "holdout-loss"]


def test_a_swept_rank_is_no_process():
    assert read("rank=8 loss=0.5", params={"params.lora_rank": 8}).choice["counted"] == "rank-loss"


@pytest.mark.parametrize(
    ("said", "is_doubtful"),
    [("loss=1", False), ("val loss=1", False), ("train loss=1", True), ("Fold 1 loss=1", True), ("a loss=2 ; b loss=1", True)],
)  # fmt: skip
def test_no_scheduler_may_act_on_a_doubtful_series_until_a_whole_trial_has_confirmed_it(said, is_doubtful):
    first = Reader("loss").read(said.split(" ; "))
    assert first.evaluations.waiting[-1].is_doubtful == is_doubtful
    profile = {"series": {"loss": {"counted": first.finish().choice["counted"], "passed_over": {}}}}
    assert not Reader("loss", profile=profile).read(said.split(" ; ")).evaluations.waiting[-1].is_doubtful


def test_later_trials_wait_for_the_series_that_counts():
    profile = {"series": {"loss": {"counted": "val-loss", "passed_over": {"train-loss": "of another phase"}}}}
    reader = Reader("loss", profile=profile).read(["train loss=0.1"])
    assert reader.values == []
    assert reader.read(["val loss=0.5"]).values == [0.5]


@pytest.mark.parametrize(
    ("earlier", "values", "reports"),
    [([0.9, 0.5, 0.3, 0.2], [0.1, 0.9, 0.8, 0.6], 4), ([0.1, 0.9, 0.8, 0.6], [0.5001, 0.5003, 0.5002, 0.5002], 1)],
    ids=["chance", "folds"],
)
def test_an_earlier_trial_shows_whether_a_last_value_is_the_mean(earlier, values, reports):
    ends_with_mean = read([f"loss={loss:.4f}" for loss in earlier]).choice["ends_with_mean"]
    profile = {"series": {"loss": {"ends_with_mean": ends_with_mean}}}
    assert len(read([f"loss={loss:.4f}" for loss in values], profile=profile).values) == reports


def test_a_thousand_classes():
    said = [f"class {number} loss={number / 1000}" for number in range(1000)]
    assert read([*said, "overall loss=0.3"]).values == [0.3]


def test_made_up_logs_are_never_read_wrongly_and_seldom_stop():
    verdicts = Counter(verdict_on(make_log(seed)) for seed in range(300))
    assert verdicts["wrong"] == 0 and verdicts["stopped"] <= 30


def test_the_series_that_counts_is_never_left_and_taken_again():
    """A change of series takes the reports back, and their weights with them."""
    for seed in range(300):
        log = make_log(seed)
        reader = Reader(log.objective, log.scored_by)
        selection = reader.metrics.curve.selections[log.objective]
        reported = [selection.current.name for line in log.lines if reader.read([line]) and selection.current]
        taken = [name for name, _ in itertools.groupby(reported)]
        assert reader.finish().refusal or taken.count(reader.choice["counted"]) <= 1, (seed, taken)


def test_memory_does_not_grow_with_the_steps():
    def line_for(step):
        return f"step={step:06} train loss={1 / (step + 1):.6f} lr=0.1"

    assert peak_memory(line_for, 20_000) < peak_memory(line_for, 4000) + 0.2
