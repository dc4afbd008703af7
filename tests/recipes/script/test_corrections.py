"""Stored trials are stale if, and only if, the first release misread them."""

import types

import pytest

from orchestrator.core.history import History
from orchestrator.core.records import Definition, Report, Start, StateChange
from orchestrator.core.scoring.objective import Objective
from orchestrator.outcomes.staleness import Staleness

BAR = "epochs:  33%|###  | 1/3 [00:01<00:02,  1.00it/s]"


def reasons(output, reports, starts=1, state="completed", recipe="script", revision=0, **config):
    """`reports` are what was stored: the objective's values, or whole reports."""
    history, inputs = History(), dict.fromkeys(config.keys() & {"script", "function"}, "")
    history.apply(Definition("t", "t", None, 0, {}, {}, 0, config, inputs))
    for start in range(starts):
        history.apply(Start("t", 0, 0, start > 0, None, 0, None, None, revision=revision))
    for count, report in enumerate(reports, 1):
        metrics = report if isinstance(report, dict) else {"loss": report}
        history.apply(Report("t", metrics.get("step", count), count, metrics, 0, False, None))
    history.apply(StateChange("t", state))
    objective = Objective(minimize="loss")
    store = types.SimpleNamespace(output=lambda _: output)
    return Staleness(recipe, [objective], store, history).reasons(history.trials["t"])


@pytest.mark.parametrize(
    ("output", "stored"),
    [
        (f"loss=3.0\n{BAR}epoch 1 loss=1.0", [3.0]),
        ("saved loss=0.20.ckpt", [0.2]),
        ("loss=0.1\nloss=0.3\nbest loss: 0.1", [0.1, 0.3, 0.1]),
        ("train loss: 0.1\nval loss: 0.5", [0.1, 0.5]),
        ("Test: [0/1] loss: 0.4 (0.4)\nTest: [1/1] loss: 0.6 (0.5)", [0.4, 0.6]),
        ("loss=0.25\nsaved to logs/epoch=1-x/loss=0.2.ckpt", [0.25, 0.2]),
    ],
)
def test_misread_lines(output, stored):
    assert reasons(output, stored) == ["they ran before a fix: their printed lines were misread"]
    assert not reasons(output, stored, revision=5)


def test_what_was_read_rightly_is_not_stale():
    output = "epoch=1 loss=3.0\nsaved\nepoch=2 loss=2.0\nepoch=3 loss=1.0"
    assert not reasons(output, [3.0, 2.0, 1.0]) and not reasons(output, [3.0], state="pruned")
    assert not reasons(output, [{"loss": 4.0 - x, "epoch": x} for x in (1, 2, 3)], starts=2)


def test_a_step_that_stood_still_and_curves_that_were_joined():
    assert "at one step" in reasons("", [{"loss": x, "step": 390} for x in (2, 1)])[0]
    assert "joined" in reasons("", [{"loss": 1 / x, "epoch": x} for x in (1, 2, 3, 1, 2)], starts=2)[0]


def test_what_only_the_code_shows(folder):
    file = str(folder.write("train.py", "wandb.config = {'lr': 1}\nwandb.init()\ntune.report({})"))
    assert "stand-in" in reasons("", [1.0], script=file, wandb=True)[0]
    assert "tune.report" in reasons("", [1.0], recipe="function", function=f"{file}:main")[0]
    folder.write("train.py", "wandb.init()")
    assert not reasons("", [1.0], script=file, wandb=True)


@pytest.mark.parametrize("recipe", ["script", "function"])
def test_a_folder_that_was_not_filled_in(recipe):
    assert "not filled in" in reasons("", [1.0], recipe=recipe, params={"out": "{trial.folder}/a"})[0]


def test_a_trial_that_was_pruned_by_its_training_loss():
    assert reasons("train loss: 0.1", [0.1], state="pruned") and not reasons("train loss: 0.1", [0.1])
