"""Whole outputs as curves, with their warnings. No process runs."""

import json
import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.reading.reader import Reader
from orchestrator.core.assignment import Resume


def read(said, objective="loss", after=None, **options):
    """Read a whole trial. `after` is an attempt that was paused, and that this one goes on from."""
    resume = None
    if after:
        state = json.loads(json.dumps(after.metrics.curve.reader_state() | {"unreported": []}))
        resume = Resume(
            source=("trial", "saved"), step=after.curve[-1][0], reports=len(after.curve), reader_state=state
        )
    lines = textwrap.dedent(said).splitlines() if isinstance(said, str) else said
    return Reader(objective, resume=resume, **options).read(lines).finish()


def pasted(text):
    return [re.search(r"metrics\.patterns: \['(.*?)'\]`", text)[1].replace("''", "'")]


BAR = "\r 40%|████      | 4/10 [00:01<00:01, 4.00it/s, loss=9.1]"


@pytest.mark.parametrize(
    ("objective", "output", "values"),
    [
        ("loss", f"{BAR[1:]}INFO:root:loss=0.5", [0.5]),
        ("val loss", "step 0: train loss 4.1, val loss 4.2\niter 0: loss 4.3, time 9.1ms\nstep 9: train loss 2.0, val loss 2.1", [4.2, 2.1]),
        ("ppl", "| epoch 002 | valid on 'valid' subset | loss 4.5 | ppl 22.6 | num_updates 80", [22.6]),
        ("val Acc", "train Loss: 0.2 Acc: 0.99\nval Loss: 0.4 Acc: 0.7", [0.7]),
        ("eval/mean_reward", "| eval/         |    |\n|    mean_reward | 12.5 |", [12.5]),
        ("test/acc", "│   test/acc   │   0.875   │", [0.875]),
        ("loss", "loss=0.5\nsaved to runs/epoch=1-loss=0.20.ckpt\nwrote /tmp/loss=0.1/model", [0.5]),
        ("loss", "loss=0.5\nloss=0.7\nbest loss: 0.5", [0.5, 0.7]),
        ("loss", "Epoch 1: loss improved from inf to 0.25000\nloss：0.3", [0.3]),
        ("loss", "Namespace(loss=2, lr=0.1)\nloss=0.3", [0.3]),
        ("reward", "Episode 1 reward 12.5\nEpisode 2 reward 200\nEpisode 3 reward 2 of 5", [12.5, 200]),
        ("reward", "epoch 3 reward 1 lr 0.1", [1]),
        ("acc", "is_best=True acc=0.9\nis_best=False acc=0.8", [0.9, 0.8]),
        ("loss", "1/2 [==>...] - loss: 0.9\n1/2 ━━━━ 0s - loss: 0.8\n2/2 [======] - loss: 0.5", [0.5]),
        ("loss", "Initial evaluation: loss=2.3\nepoch 1 loss=0.9\nepoch 2 loss=0.7 (eval took 3s)", [2.3, 0.9, 0.7]),
    ],
)  # fmt: skip
def test_evident_shapes_are_read_without_a_warning(objective, output, values):
    found = read(output, objective)
    assert (found.values, found.warnings, found.refusal) == (values, [], None)


def test_paths_and_prose_are_no_metrics():
    output = """
        Note: 3 files were skipped
        Loading from https://example.com/data?page=2 onto cuda:0
        model.py:12: UserWarning: slow
        TPU available: False, using: 0 TPU cores
        To turn them off, set `TF_ENABLE_ONEDNN_OPTS=0`.
        Using 4 workers with torch 2.1
        wrote out/lr=0.1/seed=2/weights.pt
    """
    assert read(output).logs == {}


def test_beside_a_running_mean_the_mean_of_each_pass_counts():
    one_pass = ["Test: [1/3] Acc@1 90.00 (90.00)", "Test: [2/3] Acc@1 60.00 (75.00)", "Test: [3/3] Acc@1 66.00 (72.00)"]
    found = read(one_pass * 2, "Acc@1")
    assert found.values == [72, 72]
    assert read([*one_pass, " * Acc@1 72.125 Acc@5 99.0"], "Acc@1").values == [72.125]


@pytest.mark.parametrize("step", [0, 1, 390])
def test_reports_at_one_step_are_counted(step):
    found = read([f"epoch: {epoch}, step: {step}, loss: {6 / epoch}" for epoch in (1, 2, 3)])
    assert found.curve == [(1, 6), (2, 3), (3, 2)] and f"always comes at step {step}" in found.warnings[0]


@pytest.mark.parametrize(
    ("objective", "output", "value"),
    [
        ("val_loss", "The validation loss was about 0.25 today", 0.25),
        ("mAP50", "   Class  Images  mAP50  mAP50-95\n   all  100  0.95  0.6", 0.95),
    ],
)
def test_an_objective_that_never_comes_gets_the_nearest_lines_and_a_pattern(objective, output, value):
    said = read(output, objective).metrics.explain_missing_objective()
    assert output.splitlines()[0].strip() in said
    assert read(output, objective, patterns=pasted(said)).values == [value]


def test_the_error_names_what_each_source_gave():
    said = read([("tensorboard", 1, {"val/loss": 1.0}), "lr=0.1"], "val_loss").metrics.explain_missing_objective()
    assert "From tensorboard: val/loss." in said and "From output: lr." in said


def test_the_objective_comes_from_one_source():
    said = [("tensorboard", 10, {"loss": 0.123456}), "loss=0.12", ("tensorboard", 20, {"loss": 0.061}), "loss=0.06"]
    assert read(said).curve == [(1, 0.12), (2, 0.06)]
    assert read(said, **{"from": "tensorboard"}).curve == [(10, 0.123456), (20, 0.061)]
    assert read([x if isinstance(x, tuple) else f"now {x}".replace("=", " ") for x in said]).values[0] == 0.123456
    assert "objective.series=mlflow" in read(["loss=0.12", ("mlflow", 1, {"loss": 7.0})]).refusal


def epochs(first, last, worse=0):
    return [f"epoch={epoch} loss={10 - epoch + worse}" for epoch in range(first, last + 1)]


@given(st.integers(2, 5), st.integers(0, 3), st.sampled_from([True, None]))
def test_a_script_that_goes_on_from_an_earlier_save_repeats_no_report(paused, back, was_read):
    start = max(paused + 1 - back, 2)
    found = read(epochs(start, 8), after=read(epochs(1, paused)), was_read=was_read)
    assert found.curve == [(epoch, 10 - epoch) for epoch in range(paused + 1, 9)] and not found.warnings


@given(st.integers(2, 5), st.sampled_from([0, 0.5]), st.sampled_from([True, False, None]))
def test_a_script_that_starts_again_gets_a_new_curve(paused, worse, was_read):
    found = read(epochs(1, 8, worse), after=read(epochs(1, paused)), was_read=was_read)
    assert found.curve == [(epoch, 10 - epoch + worse) for epoch in range(1, 9)]
    assert found.evaluations.retraction is True and "does not resume" in found.warnings[0]


@pytest.mark.parametrize(("was_read", "curve"), [(True, [(3, 2.5)]), (False, [(1, 2.5)])])
def test_without_a_counter_the_disk_tells_whether_it_resumed(was_read, curve):
    assert read(["loss=2.5"], after=read(["loss=3", "loss=2"]), was_read=was_read).curve == curve


@given(st.lists(st.text("loss=: 1.(/)[]{}'|%e-valtrin\t", max_size=40), max_size=8))
def test_any_output_gives_a_curve_that_never_goes_back(lines):
    steps = [step for step, _ in read(lines).curve]
    assert steps == sorted(steps)


def test_nan_is_a_value_of_its_series():
    assert len(read("epoch 1 loss=1.5\nepoch 2 loss=nan").choice["series"]) == 1
