"""Stored trials are stale if, and only if, an earlier release misread them."""

import types

import pytest

from orchestrator.core.history import History
from orchestrator.core.records import Definition, Report, Start, StateChange
from orchestrator.core.scoring.objective import Objective
from orchestrator.outcomes.staleness import Staleness

BAR = "epochs:  33%|###  | 1/3 [00:01<00:02,  1.00it/s]"


def reasons(output, reports, starts=1, state="completed", recipe="script", revision=0, saves=(), changes=(), **config):
    """`reports` are what was stored: the objective's values, or whole reports."""
    history, inputs = History(), dict.fromkeys(config.keys() & {"script", "function"}, "")
    history.apply(Definition("t", "t", None, 0, {}, {}, 0, config, inputs))
    for start in range(starts):
        history.apply(Start("t", 0, 0, start > 0, None, 0, None, None, revision=revision))
    for count, report in enumerate(reports, 1):
        metrics = report if isinstance(report, dict) else {"loss": report}
        history.apply(Report("t", metrics.get("step", count), count, metrics, 0, count in saves, None))
    history.apply(StateChange("t", state))
    history.trials["t"].changes = list(changes)
    objective = Objective(minimize="loss")
    store = types.SimpleNamespace(output=lambda _: output)
    return Staleness(recipe, [objective], store, history).reasons(history.trials["t"])


@pytest.mark.parametrize(
    ("output", "stored"),
    [
        (f"loss=3.0\n{BAR}epoch 1 loss=1.0", [3.0]),
        ("saved loss=0.20.ckpt", [0.2]),
        ("train loss: 0.1\nval loss: 0.5", [0.1, 0.5]),
        ("Test: [0/1] loss: 0.4 (0.4)\nTest: [1/1] loss: 0.6 (0.5)", [0.4, 0.6]),
        ("loss=0.25\nsaved to logs/epoch=1-x/loss=0.2.ckpt", [0.25, 0.2]),
    ],
)
def test_misread_lines(output, stored):
    assert reasons(output, stored) == ["they ran before a fix: their printed lines were misread"]
    assert not reasons(output, stored, revision=7)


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


FORMAT_2 = {"script": 6, "function": 2}  # the revisions of that release


@pytest.mark.parametrize(
    ("output", "stored", "is_stale"),
    [
        ("Fold 1 loss: 0.1\nFold 2 loss: 0.9\nMean loss: 0.5", [0.1, 0.9, 0.5], True),
        ("[rank 0] loss=0.5\n[rank 1] loss=0.2", [0.5, 0.2], True),
        ("fit loss=0.1\nholdout loss=0.5", [0.1, 0.5], True),
        ("{'loss': '0.64', 'epoch': '3'}\n{'loss': '0.0025', 'epoch': '3'}", [0.64, 0.0025], True),
        ("[rank 0] loss=0.5\n[rank 1] loss=0.5", [0.5, 0.5], False),
        ("loss=0.1\nloss=0.3\nFinal loss=0.3", [0.1, 0.3, 0.3], False),
        ("train loss: 0.1\nval loss: 0.5", [0.5], False),
        ("a loss 0.12\nb loss 0.5", [0.123456], False),
    ],
    ids=["folds", "ranks", "two-kinds", "test", "equal-ranks", "closing-repeat", "phases", "from-a-library"],
)
def test_a_trial_is_stale_where_its_log_shows_another_score(output, stored, is_stale):
    assert bool(reasons(output, stored, revision=FORMAT_2["script"])) == is_stale


def test_a_resumed_trial_whose_log_repeats_an_epoch_stays_fresh():
    output = "epoch 1 loss=3.0\nepoch 2 loss=2.0\nepoch 3 loss=1.6\nepoch 2 loss=2.1\nepoch 3 loss=1.5"
    assert not reasons(output, [3.0, 2.0, 1.5], starts=2, revision=FORMAT_2["script"])


def test_a_functions_reports_show_a_mean_a_test_or_an_exit_status(folder):
    def of_function(reports, source="def main(config): pass"):
        file = folder.write("train.py", source)
        return reasons("", reports, recipe="function", function=f"{file}:main", revision=FORMAT_2["function"])

    evaluations = [{"loss": loss, "epoch": epoch, "eval_runtime": 1} for loss, epoch in [(0.7, 1), (0.6, 2), (0.01, 2)]]
    assert of_function([0.1, 0.9, 0.8, 0.6]) and of_function(evaluations)
    assert "exit status" in of_function([0.5, 0.4, 0.0], "def main(config):\n    return 0")[0]
    assert not of_function([0.9, 0.1, 0.5, 0.6]) and not of_function(evaluations[:2]) and not of_function([0.5, 0.0])


@pytest.mark.parametrize(
    ("stored", "saves", "is_stale"),
    [([0.9, 0.3, 1.5], [3], True), ([0.9, 0.5, 0.3], [3], False), ([0.9, 0.3, 1.5], [1, 2, 3], False), ([0.9, 0.3, 1.5], [], False)],
)  # fmt: skip
def test_a_score_from_before_the_only_save(stored, saves, is_stale):
    assert bool(reasons("", stored, saves=saves, revision=FORMAT_2["script"])) == is_stale


@pytest.mark.parametrize(
    ("source", "changes", "is_stale"),
    [
        ("def main(params, trial): optimizer.load_state_dict(saved)", [{"step": 1}], True),
        ("def main(params, trial): optimizer.load_state_dict(saved)", [], False),
        ("def main(params, trial): model.load_state_dict(saved)", [{"step": 1}], False),
        ("def main(config, quick=False): pass", [], True),
        ("def main(params: dict, trial: Trial = None): pass", [], False),
    ],
)
def test_a_restored_optimizer_and_a_second_argument(folder, source, changes, is_stale):
    function = f"{folder.write('train.py', source)}:main"
    found = reasons("", [1.0], recipe="function", function=function, changes=changes, revision=FORMAT_2["function"])
    assert bool(found) == is_stale


@pytest.mark.parametrize(("use", "is_stale"), [("config['opt']['lr']", True), ("config.opt['lr']", True), ("config['opt.lr']", False)])  # fmt: skip
def test_a_nested_param_that_lost_to_the_scripts_default(folder, use, is_stale):
    file = str(folder.write("train.py", f"wandb.init(config=DEFAULTS)\nwandb.{use}"))
    assert (
        bool(reasons("", [1.0], script=file, wandb=True, params={"opt": {"lr": 1}}, revision=FORMAT_2["script"]))
        == is_stale
    )
