"""The weights that a sweep exports give the score that it shows, whenever and wherever the program saves them."""

import json
import textwrap
import warnings

import pytest

from tests.support.piped import run_sweep

# The second curve has the best value of all, and ends worst.
CURVES = "CURVES = [[0.9, 0.6, 0.45, 0.4, 0.38, 0.35], [0.9, 0.8, 0.1, 0.3, 0.2, 1.5]]\n"
SCRIPT = """
import json, os, sys, time
curve = CURVES[int(sys.argv[1].partition("=")[2])]
folder, checkpoint = os.environ["SWEEP_TRIAL_FOLDER"], os.environ["SWEEP_TRIAL_CHECKPOINT"]
def save(path):
    with open(path, "w") as file:
        json.dump(loss, file)
for epoch, loss in enumerate(curve, 1):
    time.sleep({pause})
    print(f"epoch {{epoch}}: val_loss={{loss}}")
    {each}
{end}
"""
FUNCTION = """
import json
def main(params, trial):
    curve = CURVES[params["curve"]]
    def save(folder, name="model.json"):
        (folder / name).write_text(json.dumps(loss))
    for epoch, loss in enumerate(curve, 1):
        {each}
    {end}
"""
REPORT = 'trial.report({"val_loss": loss})'
BASE = {"space": {"params.curve": [0, 1]}, "objective": {"minimize": "val_loss"}}


def run_script(folder, each="pass", end="", pause=0, **keys):
    (folder / "train.py").write_text(CURVES + SCRIPT.format(each=each, end=end, pause=pause))
    return run_sweep(folder, {**BASE, "recipe": "script", "command": ["python", str(folder / "train.py")], **keys})


def run_function(folder, each=REPORT, end="", source=None, **keys):
    (folder / "train.py").write_text(CURVES + textwrap.dedent(source or FUNCTION.format(each=each, end=end)))
    return run_sweep(folder, {**BASE, "recipe": "function", "function": f"{folder}/train.py:main", **keys})


def scores(results):
    return [row["score"] for row in results.trials]


def export(results, folder):
    """Gives what the exported model holds, and the export's notes about it."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        results.export(folder / "winner")
    texts = [str(note.message) for note in notes if not str(note.message).startswith("`outputs` has all else")]
    return json.loads((folder / "winner/model.json").read_text()), texts


@pytest.mark.parametrize(("where", "delay"), [("checkpoint", 0), ("checkpoint", 0.4), ("folder", 0)])
def test_a_script_that_saves_once_is_scored_by_its_last_value(tmp_path, where, delay):
    results = run_script(tmp_path, end=f"time.sleep({delay}); save({where} + '/model.json')")
    assert scores(results) == [0.35, 1.5]
    assert export(results, tmp_path) == (0.35, [])


def test_dropping_weights_changes_no_score(tmp_path):
    results = run_script(tmp_path, end="save(checkpoint + '/model.json')", checkpoints={"save": "none"})
    assert scores(results) == [0.35, 1.5]
    assert not any(row["checkpoint"] for row in results.trials)


def test_a_written_at_is_obeyed_and_the_export_says_what_it_holds(tmp_path):
    objective = {"minimize": "val_loss", "at": "best"}
    results = run_script(tmp_path, end="save(checkpoint + '/model.json')", objective=objective)
    assert scores(results) == [0.1, 0.35]
    model, [note] = export(results, tmp_path)
    assert model == 1.5
    assert note.startswith("These weights are of step 6, with val_loss = 1.5. The score is of step 3")


@pytest.mark.parametrize(
    "program",
    [
        {},
        {"end": "save(checkpoint + '/summary.json'); save(folder + '/losses.json')"},
        {"each": "save(checkpoint + '/model.json')"},
        {"each": "loss == min(curve[:epoch]) and save(checkpoint + '/model.json')"},
        {"each": "loss == min(curve[:epoch]) and save(folder + '/model.json')"},
        {"each": "epoch == 1 and save(checkpoint + '/vocab.json')", "pause": 0.1},
    ],
)
def test_other_scripts_are_scored_by_their_best_value(tmp_path, program):
    assert scores(run_script(tmp_path, **program)) == [0.1, 0.35]


def test_a_fast_script_cannot_overwrite_the_weights_of_a_report_before_they_are_copied(tmp_path):
    results = run_script(tmp_path, each="save(checkpoint + '/model.json')", pause=0.02, space={"params.curve": [1]})
    assert (scores(results), export(results, tmp_path)[0]) == ([0.1], 0.1)


def test_a_script_that_saves_every_other_epoch(tmp_path):
    each = "epoch % 2 or save(checkpoint + '/model.json')"
    results = run_script(tmp_path, each=each, pause=0.5, space={"params.curve": [1]})
    assert scores(results) == [0.3]
    assert export(results, tmp_path)[0] == 0.3


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ({"end": "save(trial.folder)"}, [0.35, 1.5]),
        ({"end": "save(trial.folder); return loss"}, [0.35, 1.5]),
        ({"each": "pass", "end": "save(trial.folder); return loss"}, [0.35, 1.5]),
        ({"each": 'trial.report({"val_loss": loss}, save=save if epoch == 6 else None)'}, [0.35, 1.5]),
        ({"each": 'trial.report({"val_loss": loss}, save=None if epoch % 2 else save)'}, [0.3, 0.35]),
        ({"each": 'trial.report({"val_loss": loss}, save=save)'}, [0.1, 0.35]),
        ({"end": "loss = min(curve); save(trial.folder); return loss"}, [0.1, 0.35]),
    ],
)
def test_a_function_is_scored_by_what_it_saves(tmp_path, program, expected):
    results = run_function(tmp_path, **program)
    assert scores(results) == expected
    assert export(results, tmp_path) == (expected[0], [])


TORCH = """
    import copy, torch

    def main(params, trial):
        model = torch.nn.Linear(1, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        curve = CURVES[params["curve"]]
        for epoch, loss in enumerate(curve, 1):
            model.weight.grad = model.weight.detach() - loss  # so that the step sets the weight to the loss
            optimizer.step()
            trial.report({{"val_loss": loss}})
            if loss == min(curve[:epoch]):
                best = {keep}
        path = trial.folder / "model.pt"
        {end}
"""
RELOAD = "model.load_state_dict(best); torch.save(model.state_dict(), path)"


@pytest.mark.parametrize(
    ("keep", "end", "expected"),
    [
        ("copy.deepcopy(model.state_dict())", RELOAD, 0.1),
        ("copy.deepcopy(model.state_dict())", "torch.save(best, path)", 0.1),
        ("copy.deepcopy(model)", "torch.save(best, path)", 0.1),
        ("model.state_dict()", RELOAD, 0.35),  # that is no copy
        ("loss", "torch.save(model.state_dict(), path); return best", 0.35),
    ],
)
def test_a_best_state_that_is_kept_in_memory(tmp_path, keep, end, expected):
    import torch

    results = run_function(tmp_path, source=TORCH.format(keep=keep, end=end))
    assert scores(results)[0] == expected
    saved = torch.load(f"{results.trials[0]['checkpoint']}/model.pt", weights_only=False)
    weight = saved["weight"] if isinstance(saved, dict) else saved.weight
    assert weight.item() == pytest.approx(expected, abs=1e-6)


def test_a_pruned_trial_s_early_best_does_not_beat_a_finished_trial(tmp_path):
    end = "save(trial.folder)"
    source = FUNCTION.format(each=REPORT, end=end).replace("CURVES[", "[CURVES[0], [0.01, 2, 2, 2, 2, 2]][")
    results = run_function(tmp_path, source=source, scheduler={"name": "asha", "reduction": 2})
    assert [(row["state"], row["score"]) for row in results.trials] == [("completed", 0.35), ("pruned", 2)]


def test_reports_after_a_resume_from_a_heartbeat_still_count(tmp_path):
    source = """
        def main(params, trial):
            done = 2 if trial.checkpoint else 0
            for epoch in range(done + 1, 7):
                trial.report({"val_loss": CURVES[0][epoch - 1]}, epoch)
                trial.heartbeat(epoch, lambda folder: (folder / "state").touch(), due=epoch == 2)
                if epoch == 3 and not done:
                    raise RuntimeError("once")
    """
    assert run_function(tmp_path, source=source, space={"params.curve": [0]}).trials[0]["state"] == "failed"
    assert scores(run_function(tmp_path, source=source, space={"params.curve": [0]})) == [0.35]


def test_fabrics_one_save_beside_the_script_is_kept(tmp_path):
    end = "import lightning.fabric, torch; lightning.fabric.Fabric().save('model.pt', {'model': torch.nn.Linear(1, 1)})"
    (tmp_path / "train.py").write_text(f"for loss in (0.9, 0.1, 1.5): print(f'val_loss={{loss}}')\n{end}")
    command = {"recipe": "script", "command": ["python", str(tmp_path / "train.py")], "folder": str(tmp_path)}
    results = run_sweep(tmp_path, {**BASE, **command, "space": {"params.curve": [1]}})
    assert scores(results) == [1.5] and results.trials[0]["checkpoint"]
