"""Whole outputs as curves, with their warnings. No process runs."""

import json
import re
import textwrap
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.core.assignment import Assignment, Judging
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.metrics import MetricReader


class Read:
    """A line is printed, and a tuple (source, step, values) is given to a library."""

    def __init__(self, said, objective="loss", after=None, was_read=None, **metrics):
        assignment = Assignment("trial", judging=Judging((objective,), every_report=True))
        if after:
            assignment.resume.source, assignment.resume.step = ("trial", "saved"), after.curve[-1][0]
            assignment.resume.reports = len(after.curve)
            assignment.resume.reader_state = json.loads(
                json.dumps(after.reader.curve.reader_state() | {"unreported": []})
            )
        warnings, self.logs = [], {}
        context = SimpleNamespace(**vars(assignment), position=assignment.resume, tell=lambda _: None)
        context.forks = SimpleNamespace(logs=0)
        trial = SimpleNamespace(id="trial", context=context)
        trial.warn, trial.log = lambda text, topic="": warnings.append(text), lambda x, _: self.logs.update(x)
        self.reader = MetricReader(Config(command=["train"], metrics=metrics), trial, lambda: was_read)
        for item in textwrap.dedent(said).splitlines() if isinstance(said, str) else said:
            if isinstance(item, str):
                self.reader.read_line(item, False)
            else:
                self.reader.read_event(
                    {"kind": "metrics", **dict(zip(("source", "step", "values"), item, strict=True))}
                )
        self.reader.finish(1.0)
        self.curve = [(x.step, x.metrics[objective]) for x in self.reader.curve.waiting]
        self.values, self.warnings = [value for _, value in self.curve], "\n".join(warnings)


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
        ("reward", "Episode 1 reward 12.5\nEpisode 2 reward 200\nepoch 3 reward 1 lr 0.1\nepoch 3 reward 2 of 5", [12.5, 200, 1]),
        ("acc", "is_best=True acc=0.9\nis_best=False acc=0.9\nbest=0 acc=0.9", [0.9] * 3),
        ("loss", "1/2 [==>...] - loss: 0.9\n1/2 ━━━━ 0s - loss: 0.8\n2/2 [======] - loss: 0.5", [0.5]),
        ("loss", "Initial evaluation: loss=2.3\nepoch 1 loss=0.9\nepoch 2 loss=0.7 (eval took 3s)", [2.3, 0.9, 0.7]),
    ],
)  # fmt: skip
def test_evident_shapes_are_read_without_a_warning(objective, output, values):
    read = Read(output, objective)
    assert (read.values, read.warnings) == (values, "")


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
    assert Read(output).logs == {}


def test_of_several_phases_validation_counts_and_the_pattern_in_the_warning_settles_it():
    output = "train Loss: 0.1 Acc: 0.99\nval Loss: 0.4 Acc: 0.6\n" * 2
    read = Read(output, "Acc")
    assert read.values == [0.6, 0.6] and "several phases" in read.warnings and "`val Loss: 0.4" in read.warnings
    settled = Read(output, "Acc", patterns=pasted(read.warnings))
    assert (settled.values, settled.warnings) == ([0.6, 0.6], "")


def test_beside_a_running_mean_the_mean_of_each_pass_counts():
    one_pass = ["Test: [1/3] Acc@1 90.00 (90.00)", "Test: [2/3] Acc@1 60.00 (75.00)", "Test: [3/3] Acc@1 66.00 (72.00)"]
    read = Read(one_pass * 2, "Acc@1")
    assert read.values == [72, 72] and "two values of Acc@1" in read.warnings
    assert Read([*one_pass, " * Acc@1 72.125 Acc@5 99.0"], "Acc@1").values == [72.125]
    assert Read(one_pass, "Acc@1", patterns=pasted(read.warnings)).values == [90, 75, 72]


@pytest.mark.parametrize(
    ("output", "values", "said", "settled"),
    [
        ("generator loss=1 critic loss=2", [2], "holds loss twice", [2]),
        (
            "fit loss=1\nholdout loss=2\nfit loss=0.5\nholdout loss=1.5",
            [1, 2, 0.5, 1.5],
            "lines of two kinds",
            [2, 1.5],
        ),
        ("step=1 loss=3\nstep=2 loss=2\nstep=1 loss=5", [3, 2, 5], "does not advance", [3, 2, 5]),
        ("loss=3 avg_loss=2", [3], "running mean", [2]),
    ],
)
def test_a_doubtful_reading_has_a_warning_with_the_line_and_a_pattern(output, values, said, settled):
    read = Read(output)
    assert read.values == values and said in read.warnings and "The line: `" in read.warnings
    assert Read(output, patterns=pasted(read.warnings)).values == settled


@pytest.mark.parametrize("step", [0, 1, 390])
def test_reports_at_one_step_are_counted(step):
    read = Read([f"epoch: {epoch}, step: {step}, loss: {6 / epoch}" for epoch in (1, 2, 3)])
    assert read.curve == [(1, 6), (2, 3), (3, 2)] and f"always comes at step {step}" in read.warnings


@pytest.mark.parametrize(
    ("objective", "output", "value"),
    [
        ("val_loss", "The validation loss was about 0.25 today", 0.25),
        ("mAP50", "   Class  Images  mAP50  mAP50-95\n   all  100  0.95  0.6", 0.95),
    ],
)
def test_an_objective_that_never_comes_gets_the_nearest_lines_and_a_pattern(objective, output, value):
    said = Read(output, objective).reader.explain_missing_objective()
    assert output.splitlines()[0].strip() in said
    assert Read(output, objective, patterns=pasted(said)).values == [value]


def test_the_error_names_what_each_source_gave():
    said = Read([("tensorboard", 1, {"val/loss": 1.0}), "lr=0.1"], "val_loss").reader.explain_missing_objective()
    assert "From tensorboard: val/loss." in said and "From output: lr." in said


def test_the_objective_comes_from_one_source():
    said = [("tensorboard", 10, {"loss": 0.123456}), "loss=0.12", ("tensorboard", 20, {"loss": 0.061}), "loss=0.06"]
    assert Read(said).curve == [(1, 0.12), (2, 0.06)]
    assert Read(said, **{"from": "tensorboard"}).curve == [(10, 0.123456), (20, 0.061)]
    assert Read([x if isinstance(x, tuple) else f"epoch 1 {x}".replace("=", " ") for x in said]).values[0] == 0.123456
    assert "In mlflow it ends at 7" in Read(["loss=0.12", ("mlflow", 1, {"loss": 7.0})]).warnings


def epochs(first, last, worse=0):
    return [f"epoch={epoch} loss={10 - epoch + worse}" for epoch in range(first, last + 1)]


@given(st.integers(2, 5), st.integers(0, 3), st.sampled_from([True, None]))
def test_a_script_that_goes_on_from_an_earlier_save_repeats_no_report(paused, back, was_read):
    start = max(paused + 1 - back, 2)
    read = Read(epochs(start, 8), after=Read(epochs(1, paused)), was_read=was_read)
    assert read.curve == [(epoch, 10 - epoch) for epoch in range(paused + 1, 9)] and not read.warnings


@given(st.integers(2, 5), st.sampled_from([0, 0.5]), st.sampled_from([True, False, None]))
def test_a_script_that_starts_again_gets_a_new_curve(paused, worse, was_read):
    read = Read(epochs(1, 8, worse), after=Read(epochs(1, paused)), was_read=was_read)
    assert read.curve == [(epoch, 10 - epoch + worse) for epoch in range(1, 9)]
    assert read.reader.curve.retraction is True and "does not resume" in read.warnings


@pytest.mark.parametrize(("was_read", "curve"), [(True, [(3, 2.5)]), (False, [(1, 2.5)])])
def test_without_a_counter_the_disk_tells_whether_it_resumed(was_read, curve):
    assert Read(["loss=2.5"], after=Read(["loss=3", "loss=2"]), was_read=was_read).curve == curve


@given(st.lists(st.text("loss=: 1.(/)[]{}'|%e-valtrin\t", max_size=40), max_size=8))
def test_any_output_gives_a_curve_that_never_goes_back(lines):
    steps = [step for step, _ in Read(lines).curve]
    assert steps == sorted(steps)


@pytest.mark.parametrize(
    ("output", "values", "said"),
    [
        ("loss: 0.5 (train) loss: 0.9 (val)", [0.9], "several phases"),
        ("step=3 [train] loss=0.5 [val] loss=0.9", [0.9], "several phases"),
        ("train_inner | loss=9.0\nvalid | epoch 001 | loss 5.0", [5], "several phases"),
        ("loss=0.1\nValidation: 100%|██| 2/2 [00:01<00:00, 2.00it/s, loss=0.5]", [0.1], "several phases"),
        ("From the baseline, loss: 9\nepoch 1 loss 0.5\nepoch 2 loss 0.4", [9], "others give a curve"),
        ("Epoch 1 [1/3] loss: 5\nEpoch 1 loss: 4\nEpoch 2 [1/3] loss: 3\nEpoch 2 loss: 2", [5, 4, 3, 2], "two kinds"),
        ("loss: 4 391/391\nloss: 5 100/100\nloss: 2 391/391\nloss: 3 100/100", [4, 5, 2, 3], "two kinds"),
        ("01/15 10:01:00 epoch 1 loss: 0.7 (0.6)", [0.7], "running mean"),
    ],
)
def test_lines_that_rival_each_other_get_a_warning(output, values, said):
    read = Read(output)
    assert read.values == values and said in read.warnings


def test_nan_is_not_two_values():
    assert not Read("epoch 2 loss=nan").warnings
